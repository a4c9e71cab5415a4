"""specs/llm/quantised.kgen, on tensors packed as each format's own source packs them.

x picks one weight at a time, and each group has a scale and a zero point of its own: mistakes in the order of nibbles
pass on uniform data.
"""

import re

import ml_dtypes
import numpy as np
import pytest
from support import ROOT

import kgen
from kgen.runtime.gpu import Gpu

N, K, GROUP = 72, 256, 64
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
RANDOM = np.random.default_rng(0)
Q, ZEROS = RANDOM.integers(0, 16, (N, K)), RANDOM.integers(0, 16, (N, K // GROUP))
SCALES = RANDOM.integers(1, 16, ZEROS.shape) / 16
WEIGHTS = (Q - ZEROS.repeat(GROUP, 1)) * SCALES.repeat(GROUP, 1)
WIDEN = "engine=wgmma, loader=widen, tile=64x64x128, stages=2, split=1"


@pytest.fixture
def run(device):
    """Calls a kernel of the spec, under a schedule: with NumPy's arrays, or with PyTorch's on a GPU."""
    text = (ROOT / "specs/llm/quantised.kgen").read_text()
    torch = pytest.importorskip("torch") if isinstance(device, Gpu) else None

    def there(x):
        x = np.ascontiguousarray(x)
        return torch.tensor(x.view("uint8")).cuda().view(getattr(torch, x.dtype.name)) if torch else x

    def back(x):
        name = str(x.dtype).removeprefix("torch.")
        return x.view(torch.uint8).cpu().numpy().view(getattr(ml_dtypes, name, name)) if torch else x

    def call(name, schedule=None, **arrays):
        spec = re.search(rf"kernel {name} {{.*?\n}}", text, re.DOTALL)[0]
        kernel = kgen.loads(spec[:-1] + f"schedule {schedule}\n}}" if schedule else spec)[name]
        outputs = kernel(**{name: there(x) for name, x in arrays.items()})
        return list(map(back, outputs)) if isinstance(outputs, tuple) else back(outputs).astype(float)

    return call


def words(nibbles, order=range(8)):
    """Along the last axis: nibble i of a word holds element order[i] of its eight."""
    return sum(nibbles[..., j::8].astype("uint32") << 4 * i for i, j in enumerate(order)).view("int32")


def two_to_a_byte(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype("uint8")


def bf16(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16)


def gptq_tensors():
    """A zero point of 0 is stored as 15."""
    tensors = {"qweight": words(Q).T, "qzeros": words(ZEROS.T - 1 & 15), "scales": SCALES.T.astype("float16")}
    return {"x": np.eye(K, dtype="float16"), **tensors}


def test_gptq(run):
    np.testing.assert_array_equal(run("gptq", WIDEN, **gptq_tensors()), WEIGHTS.T)


def test_gptq_with_act_order(run):
    groups = np.random.default_rng(1).permutation(K) // GROUP
    y = run("gptq_act_order", g_idx=groups.astype("int32"), **gptq_tensors())
    np.testing.assert_array_equal(y, ((Q - ZEROS[:, groups]) * SCALES[:, groups]).T)


def test_awq(run):
    order, padded = (0, 2, 4, 6, 1, 3, 5, 7), lambda x: np.pad(x.T, ((0, 0), (0, -N % 32)))
    tensors = {"qweight": words(padded(Q), order), "qzeros": words(padded(ZEROS), order)}
    y = run("awq", WIDEN, x=np.eye(K, dtype="float16"), scales=padded(SCALES).astype("float16"), **tensors)
    np.testing.assert_array_equal(y, padded(WEIGHTS))


def test_compressed_tensors(run):
    tensors = {"x": bf16(np.eye(K)), "weight_packed": words(Q), "weight_scale": bf16(SCALES)}
    np.testing.assert_array_equal(run("compressed_tensors", WIDEN, **tensors), ((Q - 8) * SCALES.repeat(GROUP, 1)).T)
    y = run("compressed_tensors_asymmetric", WIDEN, weight_zero_point=words(ZEROS.T).T, **tensors)
    np.testing.assert_array_equal(y, WEIGHTS.T)


def test_mxfp4_with_the_smallest_scale_and_nan(run):
    codes = np.random.default_rng(2).integers(2, 250, (N, K // 32)).astype("uint8")
    codes[0], codes[1, 3] = 0, 255
    y = run("mxfp4", WIDEN, x=bf16(np.eye(K)), blocks=two_to_a_byte(Q.reshape(N, -1, 32)), scales=codes)
    expected = E2M1[Q] * 2.0 ** (codes.repeat(32, 1) - 127.0)
    expected[1] = np.nan
    np.testing.assert_array_equal(y, expected.T)


def test_nvfp4_with_every_scale(run):
    scales = (np.arange(N * K // 16) % 127).astype("uint8").reshape(N, -1).view(ml_dtypes.float8_e4m3fn)
    tensors = {"weight_packed": two_to_a_byte(Q), "weight_scale": scales, "weight_global_scale": np.float32([4])}
    y = run("nvfp4", WIDEN, x=bf16(np.eye(K)), **tensors)
    np.testing.assert_array_equal(y, (E2M1[Q] * scales.astype(float).repeat(16, 1)).T / 4)


def test_deepseek_on_activations_that_kgen_has_quantised(run):
    random = np.random.default_rng(3)
    h = np.eye(K)[::5] * random.choice([1, 2, 4], K) * 448
    x, x_scale = run("quantise_fp8", h=bf16(h))
    np.testing.assert_allclose(x_scale, np.maximum(h.reshape(-1, 2, 128).max(2), 1e-4) / 448, rtol=1e-6)
    weight, scales = random.integers(-8, 9, (144, K)), np.float32([[1, 2], [4, 8]])
    tensors = {"x": x, "x_scale": x_scale, "weight": weight.astype(ml_dtypes.float8_e4m3fn), "weight_scale_inv": scales}
    y = run("deepseek_fp8", "engine=wgmma, loader=scale", **tensors)
    np.testing.assert_array_equal(y, h @ (weight * scales.repeat(128, 0).repeat(128, 1)[:144]).T)
