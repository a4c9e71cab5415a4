"""Inputs on which other projects' attention has gone wrong, against NumPy."""

import functools

import numpy as np
import pytest
from support import choices, compute

KERNELS = {
    "hopper": "engine=flash, tile=64x16, split=1",
    "hopper split": "engine=flash, tile=128x16, split=3",
    "portable split": "engine=flash_portable, tile=32x16, split=3",
}
B, I, J, H, D = 3, 70, 56, 2, 16  # noqa: E741
SPEC = f"""kernel attention {{
  q: bf16[b, h, i, d]; k: bf16[page, z, d]; v: bf16[page, z, e]
  table: s32[b, n]; length: s32[b]; reach: s32[b]; scale: f32[b]; bias: f32[b, n, z]
  let j = index(n) * size(z) + index(z)
  let last = index(i) + length - size(i)
  let keep = j <= last and j > last - reach
  let s = (matmul(q, k[page=table] over d) + bias) * scale
  out o: f32[b, h, i, e] = matmul(bf16(softmax(s over n, z where keep)), v[page=table] over n, z)
  out lse: f32[b, h, i] = logsumexp(s over n, z where keep)
  size b={B}, h={H}, i={I}, n={J // 8}, z=8, page={B * J // 8}, d={D}, e={D}
"""


@functools.cache
def built(kernel):
    ((problem, choice),) = choices(f"{SPEC} schedule {KERNELS[kernel]} }}")
    assert len(choice.parts) == 1
    return problem, choice


@pytest.fixture(params=KERNELS)
def agrees(request, device):
    """Runs a kernel on these arrays, and plain ones for the rest. Keys are given in order, and pages are shuffled."""

    def run(table_entries=None, **given):
        random = np.random.default_rng(0)
        shapes = {"q": (B, H, I, D), "k": (B, J, D), "v": (B, J, D)}
        x = {name: random.integers(-4, 5, shape) / 2 for name, shape in shapes.items()}
        x |= {"length": np.full(B, J), "reach": np.full(B, 1000), "scale": np.full(B, 0.25), "bias": np.zeros((B, J))}
        x |= {name: np.broadcast_to(np.asarray(value, float), x[name].shape).copy() for name, value in given.items()}
        j, last = np.arange(J), np.arange(I)[:, None] + x["length"][:, None, None] - I
        keep = (j <= last) & (j > last - x["reach"][:, None, None])
        unused = ~keep.any(axis=1)
        table = random.permutation(B * J // 8)
        pools = {name: np.where(unused[..., None], np.nan, x[name]).reshape(-1, 8, D)[table.argsort()] for name in "kv"}
        if table_entries:
            table = np.where(unused.reshape(-1, 8).all(axis=1), np.resize(table_entries, table.size), table)
        arrays = x | pools | {"table": table.reshape(B, -1), "bias": x["bias"].reshape(B, -1, 8)}
        found = compute(device, *built(request.param), **arrays)
        with np.errstate(all="ignore"):
            s = (x["q"] @ x["k"][:, None].swapaxes(2, 3) + x["bias"][:, None, None]) * x["scale"][:, None, None, None]
            s = np.where(keep[:, None], s, -np.inf)
            top = s.max(axis=-1, keepdims=True)
            weights = np.exp(s - np.where(np.isinf(top), 0, top))
            total = weights.sum(axis=-1, keepdims=True)
            expected = np.where(keep.any(axis=-1)[:, None, :, None], weights / total @ x["v"][:, None], 0)
            np.testing.assert_allclose(found["o"], expected, atol=0.01)
            np.testing.assert_allclose(found["lse"], (top + np.log(total))[..., 0], rtol=1e-6, atol=1e-4)

    return run


def test_empty_rows_tiles_and_splits_with_nan_in_every_unused_slot(agrees):
    agrees(length=[0, 1, 43])


def test_windows_shorter_than_a_tile(agrees):
    agrees(length=[56, 37, 2000], reach=[1, 5, 0])


def test_wild_pages_that_no_row_uses(agrees):
    agrees(length=[9, -(2**20), 30], table_entries=[-1, 2**31 - 1, -(2**31), 1 << 20])


def test_scores_far_below_zero_are_not_taken_for_a_mask(agrees):
    agrees(bias=[[-400000], [-(2.0**127)], [-100]], q=np.array([1, 0, 1])[:, None, None, None], scale=[0.25, 1, 0.25])


def test_huge_equal_scores(agrees):
    agrees(q=133120, k=133120, scale=[0.25, 0.3, 1e-3])


def test_a_scale_of_zero_and_a_negative_one(agrees):
    agrees(scale=[0, -0.5, 2.0**-120])


def test_scores_that_rise_by_just_under_the_lazy_margin_and_far_over_it(agrees):
    agrees(bias=np.outer([5.5, 11, 200], np.arange(J)[::-1] // 16) * 4)


def test_one_sharp_key_first_or_last(agrees):
    agrees(bias=np.eye(J)[[0, J - 1, 17]] * 200)


def test_a_row_of_minus_infinity_is_nan_and_an_empty_one_is_zero(agrees):
    agrees(bias=np.where(np.arange(J) < [[J], [20], [0]], -np.inf, 0))


@pytest.mark.parametrize(
    ("kernel", "keep"),
    [
        ("hopper", "index(j) // 16 % 2 == 0 and abs(index(j) - index(i)) < 99"),
        ("portable split", "group == group[i to j]"),
    ],
)
def test_empty_tiles_are_never_loaded(device, kernel, keep):
    """Under -inf a tile that is loaded brings its NaN along."""
    group = "group: s32[i];" * ("group" in keep)
    ((problem, choice),) = choices(f"""kernel skipping {{
      q: f16[i, d]; k: f16[j, d]; v: f16[j, e]; {group}
      out o: f32[i, e] = matmul(f16(softmax(matmul(q, k over d) + where({keep}, 0, -inf) over j)), v over j)
      size i=64, j=64, d=16, e=16; schedule {KERNELS[kernel]}
    }}""")
    is_left_out = np.arange(64) // (32 if group else 16) % 2
    arrays = {
        "q": np.ones((64, 16)),
        "k": np.ones((64, 16)),
        "v": np.where(is_left_out, np.nan, 3)[:, None] * np.ones(16),
    }
    found = compute(device, problem, choice, **arrays, **({"group": is_left_out} if group else {}))["o"]
    assert (found[: 32 if group else 64] == 3).all()
