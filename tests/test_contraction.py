"""Each matmul engine, in each layout and with each of its options."""

import re

import pytest
from support import check, choices

from kgen.emit.source import source
from kgen.toolchain.binary import compile_instance

LAYOUTS = [("m, k", "n, k"), ("m, k", "k, n"), ("k, m", "n, k"), ("k, m", "k, n")]


def linear(schedule, types="f16 f16 f16", layout=LAYOUTS[0], size="b=2, m=72, n=80, k=144", math=""):
    a, w, y = types.split()
    return f"""kernel linear {{
      a: {a}[b, {layout[0]}]; w: {w}[b, {layout[1]}]; bias: f32[n]; alpha: f32 = 0.5
      out y: {y}[b, m, n] = relu(alpha * matmul(a, w) + bias)
      size {size}
      schedule {schedule}
      {math and "math " + math}
    }}"""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("engine", "types", "math"),
    [
        ("mma", "bf16 bf16 bf16", ""),
        ("mma", "u8 s8 s8", ""),
        ("mma", "f32 f32 f32", "tf32"),
        ("fma", "f32 f32 f32", ""),
    ],
)
def test_tiled_engines_take_every_layout(device, engine, types, math, layout):
    check(device, linear(f"engine={engine}, tile=32x32x32", types, layout, math=math))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_streaming_takes_every_layout(device, layout):
    check(device, linear("engine=direct", layout=layout, size="b=2, m=4, n=80, k=144"))


@pytest.mark.parametrize("parts", [2, 3])
def test_rows_that_two_tiles_have_get_the_same_bits_from_both(device, parts):
    text = f"""kernel k {{
      x: f16[m, k]; w: f16[n, k]; out y: f32[m, n] = matmul(x, w); size m=96, n=96, k=576
      schedule engine=wgmma, tile=64x64x64, swap=no, combine=cluster, split={parts}
    }}"""
    check(device, text)


@pytest.mark.parametrize("narrow", ["f16", "bf16", "f8e4m3", "f8e5m2"])
def test_sums_that_are_rounded_and_widened_again_compile(device, narrow):
    text = f"""kernel k {{
      x: f16[m, k]; w: f16[n, k]; out y: f32[m, n] = {narrow}(matmul(x, w)); size m=72, n=40, k=128
      schedule engine=wgmma, tile=64x32x64, split=1, swap=no | yes
    }}"""
    for choice in check(device, text, edges=False):
        assert compile_instance(choice.instance).spill_bytes == 0


@pytest.mark.parametrize(
    ("layout", "blocks"),
    [
        (("m, k", "n, k"), "cluster=2, across=2, split=1"),
        (("k, m", "k, n"), "cluster=2, across=4, split=2"),
        (("m, k", "k, n"), "across=2, split=1"),
    ],
)
def test_blocks_along_both_sides_share_their_loads(device, layout, blocks):
    text = f"""kernel k {{
      x: f16[{layout[0]}]; w: f16[{layout[1]}]; bias: f16[n]; out y: f16[m, n] = matmul(x, w) + bias
      size m=200, n=216, k=520; schedule engine=wgmma, tile=64x48x64, swap=no, stages=3, {blocks}
    }}"""
    (choice,) = check(device, text)
    assert "steps back" in source(choice.instance)
    # The output may be the very array that is added, so no element is finished twice.
    ((_, choice),) = choices(text.replace("bias: f16[n]", "bias: f16[m, n]"))
    assert "steps back" not in source(choice.instance)


@pytest.mark.parametrize(
    ("w", "out", "knobs"),
    [
        ("n, k", "f16", "tile=64x72x64, swap=yes, across=2"),
        ("k, n", "f16", "tile=128x136x64, swap=no, cluster=2"),
        ("n, k", "f32", "tile=64x88x64, swap=no, pingpong=yes"),
        ("n, k", "f16", "tile=64x104x64, swap=yes, split=2, combine=cluster"),
        ("k, n", "f16", "tile=64x72x64, swap=no, split=2"),
    ],
)
def test_a_tile_is_any_multiple_of_8_wide(device, w, out, knobs):
    text = f"""kernel k {{
      x: f16[m, k]; w: f16[{w}]; bias: f16[n]; out y: {out}[m, n] = matmul(x, w) + bias
      size m=200, n=296, k=520; schedule engine=wgmma, stages=3, {knobs}{", split=1" * ("split" not in knobs)}
    }}"""
    (choice,) = check(device, text)
    assert ("the last steps back" in source(choice.instance)) == (not knobs.endswith("split=2"))
    ((_, choice),) = choices(text.replace("bias: f16[n]", "bias: f16[m, n]"))
    assert "steps back" not in source(choice.instance)


def test_an_instance_for_whole_tiles_steps_back_at_other_sizes(device):
    text = """kernel k {
      x: f16[m, k]; w: f16[n, k]; out y: f16[m, n] = matmul(x, w); size m=128, n=64, k=512
      schedule engine=wgmma, tile=64x32x64, pingpong=yes, cluster=2, swap=no, split=1
    }"""
    (choice,) = check(device, text)
    assert "steps back" in source(choice.instance)


def test_operands_whose_sum_is_scattered_are_copied_first(device):
    text = """kernel k {
      a: f64[b, m0, k0, m1, k1]; w: f64[k0, n, k1, b]; out y: f64[b, m0, m1, n] = matmul(a, w) + old(y)
      size b=2, m0=5, m1=7, n=24, k0=3, k1=6; schedule engine=packed
    }"""
    (choice,) = check(device, text)
    assert len(choice.plan.launches) == 3


@pytest.mark.parametrize("engine", ["mma", "fma", "direct"])
@pytest.mark.parametrize("split", ["split=4, cluster=4", "split=11, cluster=1", "split=6, cluster=2"])
def test_k_is_split_in_clusters_and_through_the_workspace(device, engine, split):
    check(device, linear(f"engine={engine}, {split}", size="b=1, m=19, n=23, k=3001"))


@pytest.mark.parametrize("types", ["f8e4m3 f8e5m2 f8e4m3", "f64 f64 f64", "bf16 s8 bf16", "s32 s8 s32", "f16 bf16 f32"])
def test_other_types(device, types):
    check(device, linear("split=1", types))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("types", "math", "depth"),
    [("bf16 bf16 bf16", "", 64), ("f32 f32 f32", "", 64), ("f32 f32 f32", "tf32", 32), ("u8 s8 s8", "", 128)],
)
def test_wgmma_takes_every_layout(device, types, math, depth, layout):
    check(device, linear(f"engine=wgmma, tile=128x96x{depth}, cluster=2, stages=3", types, layout, math=math))


@pytest.mark.parametrize(
    "schedule",
    [
        "tile=128x256x64, pingpong=no, cluster=1",
        "tile=128x64x64, pingpong=yes, cluster=2, stages=3",
        "tile=256x48x32, stages=4",
        "tile=64x16x16, consumers=1, swap=yes",
        "tile=64x64x64, split=3, stages=2",
        "tile=128x64x32, split=3, combine=cluster",
        "tile=64x16x16, split=8, combine=cluster, swap=yes, resident=4",
        "tile=128x32x64, split=1, resident=2",
    ],
)
def test_wgmma_schedules(device, schedule):
    check(device, linear(f"engine=wgmma, {schedule}"))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(("types", "math"), [("bf16 bf16 bf16", ""), ("f8e4m3 f8e4m3 f32", "fp8")])
def test_a_step_of_several_lines(device, types, math, layout):
    size, schedule = "b=1, m=72, n=48, k=1104", "engine=wgmma, tile=64x32x256, stages=2, split=1"
    check(device, linear(schedule, types, layout, size, math), edges=False)


@pytest.mark.parametrize(
    ("schedule", "size", "held"),
    [
        ("tile=64x32x64, pingpong=yes, stages=3", "m=20000, n=24, k=136", "b"),
        ("tile=128x80x64, pingpong=no, cluster=2, stages=2", "m=20000, n=72, k=128", "b"),
        ("tile=64x48x32, pingpong=no, stages=4", "m=40, n=20000, k=24", "a"),
        ("tile=64x32x64, stages=2", "m=20000, n=24, k=136", None),
    ],
)
def test_an_operand_that_all_tiles_share_is_loaded_once_if_it_fits(device, schedule, size, held):
    operands = "a: bf16[m, k]; b: bf16[n, k]; out y: bf16[m, n] = matmul(a, b)"
    spec = f"kernel tall {{ {operands}; size {size}; schedule engine=wgmma, swap=no, split=1, {schedule} }}"
    (choice,) = check(device, spec)
    assert re.findall(r"first_job\) load_(\w)", choice.instance.body) == [held] * bool(held)


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3]])
@pytest.mark.parametrize("shape", ["tile=96x128x16, warps=2x4x1, stages=4", "tile=32x32x32, warps=2x1x2, stages=3"])
def test_f64_loads_its_fragments_across_the_barrier(device, shape, layout):
    (choice,) = check(device, linear(f"engine=mma, {shape}", "f64 f64 f64", layout))
    assert "Fragments next" in choice.instance.body


def test_cluster_1_means_no_launch_in_clusters():
    ((_, choice),) = choices(linear("cluster=1", size="b=1, m=64, n=1024, k=8192"))
    assert {launch.cluster for launch in choice.plan.launches} == {1}


def test_a_cluster_adds_up_a_split_with_no_second_launch():
    ((_, choice),) = choices(linear("engine=wgmma, tile=64x64x64, split=3, combine=cluster"))
    assert [launch.cluster for launch in choice.plan.launches] == [3]


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3]])
@pytest.mark.parametrize(("types", "math"), [("f16 f16 f16", ""), ("f32 f32 f32", ""), ("f8e4m3 f8e5m2 f32", "")])
def test_wgmma_packs_what_tma_cannot_load(device, types, math, layout):
    check(device, linear("engine=wgmma, tile=64x32x64, stages=2", types, layout, "b=2, m=67, n=35, k=131", math))


def test_fp8_is_multiplied_as_fp8_only_on_request(device):
    spec = [linear("engine=wgmma, stages=2", "f8e4m3 f8e4m3 f32", math=math) for math in ("", "fp8")]
    widened, native = (check(device, text)[0].instance.instructions[0][1] for text in spec)
    assert (widened.a_type.name, native.a_type.name) == ("f16", "f8e4m3")


@pytest.mark.parametrize("shape", ["tile=128x64x16, warps=4x1x1", "tile=128x256x16, warps=2x4x1"])
@pytest.mark.parametrize("k", [40, 42])
def test_large_fma_tiles_turn_operands_that_run_along_k(device, shape, k):
    spec = linear(f"engine=fma, {shape}, split=1", "f32 f32 f32", size=f"b=1, m=130, n=68, k={k}")
    (choice,) = check(device, spec, edges=False)
    assert "all banks to write" in choice.instance.body


@pytest.mark.parametrize("tile", ["128x256x32", "64x48x32"])
def test_wide_outputs_leave_by_tma(device, tile):
    spec = linear(
        f"engine=wgmma, tile={tile}, pingpong=no, split=1, stages=7", "f16 f16 f32", size="b=9, m=72, n=84, k=40"
    )
    assert "tma_store_3d" in check(device, spec, edges=False)[0].instance.body


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3]])
@pytest.mark.parametrize(("tile", "size"), [("128x128x64", "m=132, n=136, k=200"), ("64x32x32", "m=67, n=35, k=131")])
def test_producers_split_f32_themselves(device, layout, tile, size):
    spec = linear(f"engine=wgmma, loader=gather, tile={tile}, split=1, stages=2", "f32 f32 f32", layout, f"b=2, {size}")
    (choice,) = check(device, spec, edges=False)
    assert len(choice.plan.launches) == 1


@pytest.mark.parametrize("size", ["b=2, m=20, n=136, k=400", "b=1, m=7, n=67, k=400"])
def test_a_swapped_split_combines_along_the_output(device, size):
    check(device, linear("engine=wgmma, swap=yes, split=3, stages=2", size=size), edges=False)


@pytest.mark.parametrize("engine", ["wgmma", "mma", "direct"])
def test_scalar_arithmetic_is_done_before_the_stores(device, engine):
    spec = f"""kernel scaled {{
      a: f16[m, k]; w: f16[n, k]; step: f32 = 3; gain: f32[]
      out y: f16[m, n] = matmul(a, w) * (gain / step) + 1 / step
      size m=9, n=21, k=40; schedule engine={engine}
    }}"""
    body = check(device, spec, edges=False)[0].instance.body
    assert "p.scalar" not in body[body.index("INLINE void finish(") :]


def test_subnormal_terms_are_each_rounded(device):
    check(
        device,
        """kernel tiny { a: f32[m, k]; b: f32[n, k]; out y: f32[m, n] = matmul(a * 1e-22, b * 1e-21)
          size m=9, n=9, k=40; schedule engine=direct, split=1 }""",
        edges=False,
    )
