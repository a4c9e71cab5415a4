"""Quantised operands in wgmma's main loop: widened in registers, and scaled after each block of the sum."""

import numpy as np
import pytest
from support import ROOT, check, choices, compute, launches

from kgen import Error
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu

GROUPED = "zero: u4[n, kg]; scale: T[n, kg]"


def linear(half, tensors, value, schedule, size="m=9, n=160, kg=6, ki=64", x="[m, (kg, ki)]", more=""):
    text = f"""kernel linear {{
      x: T{x}; {tensors}
      out y: T[m, n] = {value}
      size {size}
      schedule engine=wgmma, {schedule}
      {more}
    }}"""
    return text.replace("T[", f"{half}[").replace("T(", f"{half}(")


@pytest.mark.parametrize(
    ("half", "tensors", "weights", "tile"),
    [
        ("f16", f"w: u4[n, (kg, ki)]; {GROUPED}", "T((w - zero) * scale)", "128x16x256"),
        ("bf16", f"w: s4[n, (kg, ki)]; {GROUPED}", "T((w - zero) * scale)", "64x16x128"),
        ("bf16", "w: f4e2m1[n, (kg, ki)]; scale: f8e8m0[n, kg]", "T(w * scale)", "256x16x64"),
        ("f16", "w: f4e2m1[(kg, ki), n]; scale: f8e4m3[kg, n]", "T(w * scale)", "128x16x64"),
        ("bf16", "w: u8[n, (kg, ki)]; zero: u8[n]; scale: T[n]", "T((w - zero) * scale)", "64x16x256"),
        ("f16", "w: s8[(kg, ki), n]", "w", "128x16x128"),
        ("bf16", "w: f8e4m3[n, (kg, ki)]; scale: f32[n, kg]", "T(w * scale)", "64x16x64"),
        ("f16", "w: u4[n, (kg, ki)]; low: T[n, kg]; gain: f32", "T(gain / (w * w + 1) + low)", "64x16x256"),
        ("f16", "w: s4[n, (kg, ki)]; zero: s32[kg, n]", "T(w - zero)", "64x16x64"),
        ("bf16", "w: u4[n, (kg, ki)]; book: f32[z=16]; scale: f32[n, kg]", "T(book[z=w] * scale)", "64x16x128"),
        ("f16", "w: s8[(kg, ki), n]; book: T[z=5]; scale: T[n]", "T(book[z=w + 2] * w * scale)", "64x16x64"),
    ],
)
def test_weights_are_widened_in_the_loop(device, half, tensors, weights, tile):
    text = linear(half, tensors, f"matmul(x, {weights})", f"loader=widen, tile={tile}, stages=2, split=1")
    (choice,) = check(device, text, edges=False)
    assert launches(choice) == ["wgmma"]


@pytest.mark.parametrize(
    ("half", "tensors", "weights", "schedule"),
    [
        ("bf16", f"w: u4[n, (kg, ki)]; {GROUPED}", "T((w - zero) * scale)", "tile=1x32x512, warps=2, split=1"),
        ("f16", "w: f4e2m1[n, (kg, ki)]; scale: f8e8m0[n, kg]", "T(w * scale)", "tile=4x16x128, warps=1, split=2"),
        ("bf16", "w: s8[n, (kg, ki)]; scale: T[n]", "T(w * scale)", "tile=16x16x192, warps=3, split=1"),
        ("f16", "w: f8e4m3[n, (kg, ki)]", "w", "tile=8x64x128, warps=1, split=3, cluster=1"),
        ("f16", "w: u4[n, (kg, ki)]; low: T[n, kg]", "T(2 / (w * w + 1) + low)", "tile=8x16x256, warps=2, split=1"),
        ("bf16", "w: u4[n, (kg, ki)]; book: f32[z=16]; scale: f32[kg, n]", "T(book[z=w] * scale)", "split=1"),
    ],
)
def test_threads_read_and_widen_the_weights_of_a_few_rows(device, half, tensors, weights, schedule):
    text = linear(half, f"{tensors}; bias: f32[n]", f"matmul(x, {weights}) + bias", schedule, "m=5, n=41, kg=9, ki=64")
    (choice,) = check(device, text.replace("wgmma", "direct_mma"), edges=weights == "w")
    assert launches(choice)[0] == "direct_mma"


@pytest.mark.parametrize(
    "body",
    [
        "w: u4[b, n, (kg, ki)]; s: f16[b, n, kg]; out y: f32[b, n, m] = matmul(f16(w * s), x)",
        "w: s4[n, (kg, ki)]; u: u4[n, (kg, ki)]; s: f16[n, kg]\n"
        "out y: f16[b, m, n] = silu(matmul(x, f16(w * s))) * matmul(x, f16((u - 8) * s))",
        "w: s32[(kg, kw=2), n]; s: f16[kg, n]\n"
        "out y: f16[b, m, n] = matmul(x, f16(bit_and(shift_right(w, 4 * index(k0)), 15) * s))",
    ],
    ids=["turned", "gated", "words"],
)
def test_other_forms_whose_threads_widen_their_own_weights(device, body):
    k = "kw=2, k0=8" if "k0" in body else "ki=16"
    schedule = "engine=direct_mma, tile=2x32x256, warps=2, split=1" + ", fuse=yes" * ("silu" in body)
    text = f"kernel k {{ x: f16[b, m, (kg, {k})]; {body}; size b=2, m=3, n=36, kg=22; schedule {schedule} }}"
    (choice,) = check(device, text, edges=False)
    assert launches(choice) == ["direct_mma"]


@pytest.mark.parametrize("rows", [1, 7])
def test_a_few_rows_take_the_narrowest_instruction(device, rows):
    value, size = "matmul(x, T((w - zero) * scale))", f"m={rows}, n=96, kg=4, ki=64"
    (choice,) = check(device, linear("f16", f"w: u4[n, (kg, ki)]; {GROUPED}", value, "loader=widen", size), edges=False)
    assert choice.instance.instructions[0][1].n == 8


def test_a_split_with_an_epilogue_at_its_edges(device):
    value, size = "relu(matmul(T((w - zero) * scale), x) + bias)", "m=20, n=72, kg=20, ki=16"
    schedule = "loader=widen, tile=64x32x64, stages=2, split=2"
    (choice,) = check(device, linear("f16", f"w: u4[n, (kg, ki)]; {GROUPED}; bias: f32[n]", value, schedule, size))
    assert launches(choice) == ["wgmma", "combine"]


@pytest.mark.parametrize(
    ("layout", "tile"), [("[n, (kg, ki)]", "64x8x512"), ("[(kg, ki), n]", "128x8x128")], ids=["deep", "along n"]
)
def test_a_split_that_a_cluster_adds_up(device, layout, tile):
    schedule, size = f"loader=widen, tile={tile}, split=2, combine=cluster, resident=2", "m=3, n=160, kg=11, ki=128"
    text = linear("bf16", f"w: u4{layout}; {GROUPED}", "matmul(x, T((w - zero) * scale))", schedule, size)
    (choice,) = check(device, text, edges=False)
    assert launches(choice) == ["wgmma"]


def test_a_gated_product_of_a_turned_x(device):
    tensors = f"w: u4[n, (kg, ki)]; up: s4[n, (kg, ki)]; {GROUPED}"
    value = "silu(matmul(x, T((w - zero) * scale))) * matmul(x, T(up * scale))"
    schedule = "loader=widen, tile=128x32x128, stages=2, cluster=2, fuse=yes"
    text = linear("f16", tensors, value, schedule, "m=24, n=160, kg=6, ki=64", "[(kg, ki), m]")
    (choice,) = check(device, text, edges=False)
    assert launches(choice) == ["wgmma"]


def test_weights_with_no_cast_are_scaled_after_each_group(device):
    text = linear("bf16", f"w: u4[(kg, ki), n]; {GROUPED}", "matmul(x, (w - zero) * scale)", "loader=widen, split=1")
    (choice,) = check(device, text, edges=False)
    assert launches(choice) == ["wgmma"]


BLOCKS = """kernel blocks {{
  x: f8e4m3[m, k]; xs: f32[m, kb]; w: f8e4m3[n, k]; ws: f32[nb, kb]
  let block = index(k) // 128
  out y: f32[m, n] = matmul(x * xs[kb=block], w * ws[nb=index(n) // 128, kb=block] over k)
  math fp8
  size {}
}}"""


@pytest.mark.parametrize(
    "schedule",
    ["tile=128x192x128, swap=no, split=1", "tile=64x16x128, swap=yes, split=2", "tile=64x16x256, swap=yes, split=1"],
    ids=["wide", "swapped", "deep"],
)
def test_block_scales_with_partial_last_blocks(device, schedule):
    text = BLOCKS.format(f"m=40, n=200, k=320, nb=2, kb=3\n schedule engine=wgmma, loader=scale, stages=2, {schedule}")
    (choice,) = check(device, text, edges=False)
    assert launches(choice) in (["wgmma"], ["wgmma", "combine"])


def test_an_operand_that_is_an_f32_is_not_widened():
    with pytest.raises(Error, match="that loader does not take"):
        choices(linear("f16", "w: u4[n, (kg, ki)]; low: f32[n, kg]", "matmul(x, w + low)", "loader=widen"))


def test_a_schedule_that_names_a_tile_and_no_loader_still_copies_the_weights():
    text = linear("f16", f"w: u4[n, (kg, ki)]; {GROUPED}", "matmul(x, T((w - zero) * scale))", "tile=64x16x64, split=1")
    ((_, choice),) = choices(text)
    assert len(launches(choice)) == 2


def test_a_sum_of_scaled_products_is_one_product(device):
    text = """kernel blocks {{
      x: f8e4m3[m, (kb, ki=128)]; xs: f32[m, kb]; w: f8e4m3[(nb, ni=128), (kb, ki)]; ws: f32[nb, kb]
      out y: f32[m, (nb, ni)] = sum(matmul(x, w over ki) * xs * ws over kb)
      math fp8
      size {}
    }}"""
    (small,) = check(device, text.format("m=72, nb=2, kb=3; schedule engine=wgmma, loader=scale"), edges=False)
    ((_, large),) = choices(text.format("m=4096, nb=16, kb=56"))
    assert launches(small) == launches(large) == ["wgmma"]


@pytest.mark.parametrize(("target", "engine"), [("sm_80", "mma"), ("gfx942", "mfma"), ("gfx1100", "wmma")])
def test_other_tensor_cores_widen_after_a_steps_products(target, engine):
    text = linear("f16", f"w: u4[n, (kg, ki)]; {GROUPED}", "matmul(x, T((w - zero) * scale))", "split=1, stages=2")
    (choice,) = check(Emulator(), text.replace("wgmma", engine), target, edges=False)
    assert launches(choice) == [engine]
    assert "widen_b(p, held[i])" in choice.instance.body


def test_wide_offsets_a_batch_and_a_sum_past_the_range_of_f16(device):
    text = """kernel k {
      x: f16[b, m, (kg, ki=32)]; w: u8[b, n, (kg, ki)]; scale: f16[b, kg, n]; gain: f32 = 1e-4
      out y: f16[b, m, n] = matmul(x, f16(w * scale)) * gain
      size b=2, m=8, n=64, kg=6
      schedule engine=wgmma, loader=widen, split=1, offsets=wide
    }"""
    ((problem, choice),) = choices(text)
    scale = np.arange(2 * 6 * 64).reshape(2, 6, 64) % 7 + 1
    y = compute(device, problem, choice, x=np.full((2, 8, 6, 32), 8), w=np.full((2, 64, 6, 32), 255), scale=scale)["y"]
    np.testing.assert_allclose(y, (8 * 255 * 32e-4 * scale.sum(1))[:, None].repeat(8, 1), rtol=1e-3)


@pytest.mark.parametrize(("rows", "engine"), [(1, "direct_mma"), (64, "wgmma")])
def test_the_rows_decide_the_engine(rows, engine):
    value, size = "matmul(x, T((w - zero) * scale))", f"m={rows}, n=5120, kg=40, ki=128"
    text = linear("bf16", f"w: u4[n, (kg, ki)]; {GROUPED}", value, "", size).replace("schedule engine=wgmma, ", "")
    ((_, choice),) = choices(text)
    assert launches(choice)[0] == engine


def test_no_plan_of_the_checkpoints_copies_an_operand():
    for _, choice in choices((ROOT / "specs/llm/quantised.kgen").read_text()):
        assert not any(name.startswith("pack") for name in launches(choice)), choice.schedule


@pytest.mark.parametrize(
    ("tensors", "weights"),
    [
        ("w: u4[n, (kg, ki)]; book: f32[z=16]", "book[z=w]"),
        ("w: u8[n, kg, j=32]; book: f32[z=16]", "book[z=shift_right(w[j=index(ki) // 2], 4 - index(ki) % 2 * 4) % 16]"),
        ("w: s32[n, kg, j=4]", "bit_and(shift_right(w[j=index(ki) // 16], 2 * index(ki) % 32), 3) - 1"),
    ],
    ids=["a codebook", "high nibbles first", "two bits"],
)
def test_no_expression_is_copied_for_a_few_rows(tensors, weights):
    value, size = f"matmul(x, T(({weights}) * scale) over kg, ki)", "m=16, n=4096, kg=64, ki=64"
    text = linear("bf16", f"{tensors}; scale: f32[n, kg]", value, "", size).replace("schedule engine=wgmma, ", "")
    ((_, choice),) = choices(text)
    assert not any(name.startswith("pack") for name in launches(choice)), choice.schedule


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text",
    [
        (ROOT / "specs/llm/quantised.kgen").read_text(),
        BLOCKS.format("m=2100, n=2112, k=2880, nb=17, kb=23"),
        *(
            linear("bf16", f"w: u4[n, (kg, ki)]; {GROUPED}", "matmul(x, T((w - zero) * scale))", "loader=widen", size)
            for size in (f"m={m}, n=28672, kg=9, ki=128" for m in (1, 64, 256, 1100))
        ),
    ],
    ids=["checkpoints", "blocks", "m=1", "m=64", "m=256", "m=1100"],
)
def test_many_tiles_for_each_block(text):
    check(Gpu(), text, edges=False)
