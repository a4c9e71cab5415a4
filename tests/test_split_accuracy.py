"""f32 as six bf16 products counts as f32 only if it is as accurate as the FMA kernel, with f32's range.

The emulator rounds where tensor cores truncate, so only the card can say how accurate it is.
"""

import numpy as np
import pytest
from support import choices, compute

from kgen.tables.targets import TARGETS

SPLIT = "engine=wgmma, split=1"
FMA = "engine=fma, tile=64x64x16, warps=2x2x1, split=1"  # as on large problems: each sum is one chain
SLICED_FMA = "engine=fma, split=1"  # on so few outputs it shares k among warps, and shorter chains err less
LARGEST = float(np.finfo("float32").max)


def multiply(device, schedule, a, b):
    if device.kind == "gpu" and not device.can_run(TARGETS["sm_90a"]):
        pytest.skip("wgmma needs Hopper")
    ((problem, choice),) = choices(f"""kernel product {{
      a: f32[m, k]; b: f32[k, n]; out y: f32[m, n] = matmul(a, b)
      size m={a.shape[0]}, k={a.shape[1]}, n={b.shape[1]}; schedule {schedule}
    }}""")
    assert ("bf16x6" in choice.instance.name) == (schedule == SPLIT)
    return compute(device, problem, choice, a=a, b=b)["y"]


def error(device, schedule, a, b):
    exact = a.astype(float) @ b.astype(float)
    return np.linalg.norm(multiply(device, schedule, a, b) - exact) / np.linalg.norm(exact)


def operands(kind, k):
    random = np.random.default_rng(k)
    draw = {
        "normal": random.standard_normal,
        "same sign": lambda shape: np.abs(random.standard_normal(shape)),
        "wide range": lambda shape: random.standard_normal(shape) * 2.0 ** random.uniform(-20, 20, shape),
    }[kind]
    return draw((256, k)).astype("float32"), draw((k, 256)).astype("float32")


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.gpu
@pytest.mark.parametrize("k", [16, 64, 128, 192, 256, 512, 1024, 4096, 16384])
@pytest.mark.parametrize("kind", ["normal", "same sign", "wide range"])
def test_the_error_is_no_worse_than_the_fma_kernels(device, kind, k):
    split, fma, sliced = (error(device, schedule, *operands(kind, k)) for schedule in (SPLIT, FMA, SLICED_FMA))
    print(f"{kind}, k={k}: split {split:.2e}, FMA {fma:.2e}, sliced FMA {sliced:.2e}")
    assert split <= 2 * sliced
    assert split <= fma * (2 if k <= 128 else 1)


@np.errstate(all="ignore")
def test_infinities_nan_and_the_largest_values_are_right(device):
    """Every special value meets every other, in either operand."""
    values = [0, 1, -1, 0.1, 1 + 2**-23, 3, 2**-100, LARGEST, -LARGEST, LARGEST / 3, np.inf, -np.inf, np.nan]
    a, b = np.zeros((64, 64), "float32"), np.zeros((64, 32), "float32")
    a[: len(values), 5], b[5, : len(values)] = values, values
    expected = a[:, 5:6] * b[5:6]
    got = multiply(device, SPLIT, a, b)
    # Where finite values overflow by far, so do the products of their pieces, and those have either sign.
    far = np.isfinite(a[:, 5:6]) & np.isfinite(b[5:6]) & (np.abs(a[:, 5:6].astype(float) * b[5:6]) > 128 * LARGEST)
    assert not np.isfinite(got[far]).any()
    np.testing.assert_allclose(got[~far], expected[~far], rtol=2**-22, atol=0)
    np.testing.assert_array_equal([got[1], got[:32, 1]], [expected[1], expected[:32, 1]])


def test_opposite_infinities_in_one_sum_give_nan(device):
    a, b = np.ones((64, 128), "float32"), np.ones((128, 32), "float32")
    a[0, 3], a[0, 100], a[1, 3] = np.inf, -np.inf, -np.inf
    np.testing.assert_array_equal(multiply(device, SPLIT, a, b)[:3, 0], [np.nan, -np.inf, 128])


@pytest.mark.parametrize(("exponent", "limit"), [(-110, 2e-7), (-115, 4e-6), (-126, 8e-3)])
@pytest.mark.parametrize("tiny", ["a", "b"])
def test_tiny_operands_lose_no_more_than_the_docs_say(device, tiny, exponent, limit):
    a, b = operands("normal", 64)
    scales = np.float32([2.0**exponent, 2.0**60][:: 1 if tiny == "a" else -1])
    a, b = a[:64] * scales[0], b[:, :32] * scales[1]
    split, fma = (error(device, schedule, a, b) for schedule in (SPLIT, FMA))
    print(f"{tiny} near 2^{exponent}: split {split:.2e}, FMA {fma:.2e}")
    assert split < limit
    assert fma < 3e-7
