"""Gated products, and reductions along a product's rows, in the product's own launch."""

import numpy as np
import pytest
from scipy.special import logsumexp
from support import check, choices, compute, launches

from kgen.errors import Unsupported
from kgen.runtime.emulator import Emulator

XGU = "x: bf16[m, k]; g: bf16[n, k]; u: bf16[n, k]"
SWIGLU = f"{XGU}; out y: bf16[m, n] = silu(matmul(x, g over k)) * matmul(x, u over k)"
HALVES = "x: f16[m, k]; w: f16[{}]; let z = matmul(x, w over k); out y: f16[m, n] = relu(z[two=0]) * z[two=1]"
XW = "x: f16[m, k]; w: f16[n, k]; let z = matmul(x, w over k)"
LOSS = f"{XW}; label: s32[m]; out y: f32[m] = logsumexp(z over n) - z[n=label]"
SOFTMAX = f"{XW}; out y: f16[m, n] = softmax(z * 0.125 over n)"


def kernel(body, size, knobs=""):
    return f"kernel k {{ {body}; size {size}; {f'schedule fuse=yes, {knobs}' if knobs else ''} }}"


GATED = {
    "one_wide_instruction": (SWIGLU, "m=130, n=72, k=72", "tile=128x48x64, cluster=2, stages=2, swap=no"),
    "one_row": (SWIGLU, "m=1, n=136, k=72", "tile=64x16x64, stages=2, swap=yes"),
    "picks_of_one_product": (HALVES.format("two=2, n, k"), "m=20, n=72, k=40", "tile=64x32x64, pingpong=yes, swap=yes"),
    "picks_contiguous_along_n": (HALVES.format("k, two=2, n"), "m=20, n=72, k=40", "tile=64x48x64, swap=no"),
    "biased_and_unaligned_with_both_stored": (
        f"""{XGU}; b: f32[n]; c: f32[n]
        out pre: f32[m, n] = matmul(g, x over k) + b
        out y: bf16[m, n] = relu(pre) * (matmul(x, u over k) + c)""",
        "m=9, n=21, k=13",
        "tile=64x16x32, swap=no",
    ),
    "fp8": (
        SWIGLU.replace("bf16[m, k]", "f8e4m3[m, k]").replace("bf16[n", "f8e4m3[n") + "; math fp8",
        "m=9, n=40, k=144",
        "tile=64x32x128, swap=no",
    ),
}


@pytest.mark.parametrize("name", GATED)
def test_two_products_of_one_operand_are_one_pass(device, name):
    (choice,) = check(device, kernel(*GATED[name]), edges=name in ("one_wide_instruction", "one_row"))
    assert [entry for entry in launches(choice) if not entry.startswith("pack")] == ["wgmma"]


@pytest.mark.parametrize(
    ("target", "body", "size", "knobs"),
    [
        ("sm_90a", SWIGLU, "m=1, n=24, k=264", "engine=direct"),
        ("sm_80", SWIGLU, "m=20, n=24, k=72", "engine=mma, tile=16x32x32, split=2"),
        ("gfx942", GATED["biased_and_unaligned_with_both_stored"][0], "m=9, n=21, k=13", "engine=mfma"),
        ("gfx1100", HALVES.format("k, two=2, n"), "m=20, n=24, k=40", "engine=wmma"),
        (
            "sm_80",
            SWIGLU.replace("y: bf16[m, n]", "y: bf16[n, m]").replace("x, u", "x, -u"),
            "m=9, n=8, k=40",
            "engine=fma",
        ),
    ],
    ids=["direct", "mma", "mfma", "wmma", "fma"],
)
def test_the_other_engines_interleave_the_columns_of_a_pair(target, body, size, knobs):
    (choice,) = check(Emulator(), kernel(body, size, knobs), target, edges=body == SWIGLU)
    assert len(choice.parts) == 1


WHOLE_ROWS = {
    "softmax": (SOFTMAX, "m=70, n=40, k=16", "tile=128x48x16, consumers=1"),
    "abreast": (SOFTMAX, "m=70, n=296, k=16", "tile=64x320x16, stages=2"),
    "abreast_with_a_row_output": (
        "x: f16[m, k]; w: f16[k, n]; let z = matmul(x, w); out y: f32[m, n] = log_softmax(z over n)"
        "; out best: s32[m] = argmax(z over n)",
        "m=130, n=264, k=24",
        "tile=64x288x16, cluster=2",
    ),
    "masked": (
        f"{XW}; out y: f16[m, n] = softmax(z over n where index(n) < index(m))",
        "m=30, n=21, k=16",
        "tile=64x32x16",
    ),
    "abreast_and_unaligned": (
        f"{XW}; out peak: f32[m] = max(z over n); out y: f16[m, n] = exp(z - peak)",
        "m=20, n=259, k=16",
        "tile=64x288x16",
    ),
    "layer_norm": (
        f"""{XW}; skip: f16[m, n]; gain: f32[n]; let v = z + skip
        out y: f16[m, n] = (v - mean(v over n)) * rsqrt(var(v over n) + 1e-5) * gain""",
        "m=70, n=24, k=16",
        "tile=64x32x16, pingpong=yes",
    ),
    "a_norm_for_each_head": (
        """x: bf16[m, k]; w: bf16[(h, d), k]; let z = matmul(x, w over k)
        out y: bf16[m, (h, d)] = z * rsqrt(mean(z * z over d) + 1e-6)""",
        "m=20, h=3, d=16, k=16",
        "tile=64x16x16",
    ),
    "down_the_columns": (f"{XW}; out y: f16[m, n] = softmax(z over m)", "m=20, n=72, k=16", "tile=64x32x16"),
}


@pytest.mark.parametrize("name", WHOLE_ROWS)
def test_a_row_that_fits_a_tile_is_reduced_in_one_launch(device, name):
    (choice,) = check(device, kernel(*WHOLE_ROWS[name]), edges=name in ("softmax", "abreast"))
    assert launches(choice) == ["wgmma"]


SPANNING = {
    "logsumexp": f"{XW}; out y: f32[m] = logsumexp(z over n)",
    "greedy": f"{XW}; out token: s32[m] = argmax(z over n); out least: f32[m] = min(z over n)",
    "masked": f"{XW}; on: u8[n]; out y: f32[m] = mean(z over n where on > 100) + logsumexp(z over n where on > 9)",
    "variance_beside_the_product": f"{XW}; out y: f16[m, n] = z; out spread: f32[m] = var(z over n)",
    "integers": "x: s8[m, k]; w: s8[n, k]; out y: s32[m] = amax(matmul(x, w over k) over n)",
}


@pytest.mark.parametrize("name", SPANNING)
def test_a_row_that_spans_tiles_is_folded_by_tile(device, name):
    text = kernel(SPANNING[name], "m=70, n=72, k=32", "tile=64x32x32, stages=2")
    (choice,) = check(device, text, edges=name == "logsumexp")
    assert launches(choice)[-2:] == ["wgmma", "reduce"]
    assert not any("n" in x.dims for part in choice.parts for x in part.region.program.outputs if x.name != "y")


def test_a_loss_works_out_the_picked_logit_apart(device):
    (choice,) = check(device, kernel(LOSS, "m=130, n=4096, k=16", "tile=128x256x16"), edges=False)
    assert launches(choice) == ["reduce", "wgmma", "reduce"]


@pytest.mark.parametrize("size", ["m=0, n=8, k=8", "m=8, n=0, k=8", "m=8, n=8, k=0"])
@pytest.mark.parametrize("body", [SWIGLU, SOFTMAX, SPANNING["logsumexp"]], ids=["gated", "whole", "spanning"])
def test_an_empty_dimension_is_no_obstacle(device, body, size):
    check(device, kernel(body, size), edges=False)


def test_tiles_that_hold_only_infinities_keep_the_logsumexp_right(device):
    body = f"{XW}; bias: f32[m, n]; out y: f32[m] = logsumexp(z + bias over n)"
    ((problem, choice),) = choices(kernel(body, "m=4, n=40, k=16", "tile=64x16x16"))
    x, w, bias = np.ones((4, 16)), np.arange(640).reshape(40, 16) % 3, np.zeros((4, 40))
    bias[0, :32], bias[1], bias[2, 20], bias[3, 35] = -np.inf, -np.inf, np.inf, np.nan
    found = compute(device, problem, choice, x=x, w=w, bias=bias)["y"]
    np.testing.assert_allclose(found, logsumexp(x @ w.T + bias, axis=1), rtol=1e-6)


@pytest.mark.parametrize("m", [1, 64, 4096])
def test_a_gated_layer_keeps_only_its_hidden_values_unasked(m):
    body = f"""{XGU}; down: bf16[o, n]
        out y: bf16[m, o] = matmul(bf16(silu(matmul(x, g over k)) * matmul(x, u over k)), down over n)"""
    ((problem, choice),) = choices(kernel(body, f"m={m}, n=14336, k=4096, o=4096"))
    assert len(choice.parts) == 2
    assert m == 1 or "tma_store" in choice.instances[0].body
    assert choice.workspace_bytes(problem.sizes) - choice.parts[1].plan.workspace_bytes(problem.sizes) == m * 14336 * 2


@pytest.mark.parametrize(("n", "k"), [(128256, 4096), (50304, 768)])
def test_the_logits_stay_on_the_chip_unasked(n, k):
    ((problem, choice),) = choices(kernel(LOSS, f"m=8192, n={n}, k={k}"))
    assert choice.workspace_bytes(problem.sizes) < 8192 * n * 2 / 16


@pytest.mark.parametrize(
    ("body", "size", "fuses"),
    [
        (SOFTMAX, "m=16384, n=512, k=64", True),
        (SOFTMAX, "m=64, n=512, k=16384", False),
        (SWIGLU.replace("g: bf16[n, k]", "g: bf16[k, n]"), "m=4096, n=4096, k=4096", False),
    ],
)
def test_a_fusion_is_passed_over_where_it_would_be_slower(body, size, fuses):
    ((_, choice),) = choices(kernel(body, size))
    assert ("fuse=yes" in choice.schedule) == fuses


@pytest.mark.parametrize(
    ("body", "knobs", "reason"),
    [
        (SWIGLU, "engine=wgmma, split=2", "k is not split"),
        (SWIGLU.replace("bf16", "f32"), "engine=wgmma", "does not pair"),
        (SOFTMAX, "tile=64x32x64", "a tile holds a row"),
        (LOSS, "swap=yes", "keep their places"),
    ],
)
def test_knobs_that_forbid_a_fusion_are_refused_with_the_reason(body, knobs, reason):
    with pytest.raises(Unsupported, match=reason):
        choices(kernel(body, "m=256, n=256, k=256", knobs))
