"""The reference is the judge of every kernel, so it is pinned to NumPy, SciPy and literal values."""

import math

import ml_dtypes
import numpy as np
import pytest
from scipy import signal, special

from kgen.check import reference
from kgen.check.data import Distribution, decode, encode, random_bits
from kgen.check.inputs import make_inputs
from kgen.check.reference import Reference
from kgen.runtime.device import numpy_dtype
from kgen.sources import load_text
from kgen.tables.dtypes import DTYPES, F32
from kgen.tables.functions import FUNCTIONS
from kgen.tables.numbers import round_to

INF, NAN = math.inf, math.nan


@np.errstate(all="ignore")
def evaluate(body, **given):
    """The inputs, which are random unless given, and the first output."""
    (problem,) = load_text(f"kernel k {{ {body} }}").problems
    program, dtypes = problem.program, {name: t.dtype for name, t in problem.program.tensors.items()}
    bits = make_inputs(np, program, problem.sizes, problem.scalars, "normal")
    bits |= {name: encode(values, dtypes[name]) for name, values in given.items()}
    value = Reference(np, program, problem.sizes, problem.scalars, bits).value(program.results[0], {})
    inputs = {name: decode(np, array, dtypes[name]) for name, array in bits.items()}
    return inputs, value.aligned(program.outputs[0].dims).exact


@pytest.mark.parametrize(
    ("a", "b", "y"),
    [("mk", "kn", "mn"), ("km", "nk", "nm"), ("bmk", "kn", "mbn"), ("bmjk", "kbnj", "bnm"), ("k", "k", "")],
)
def test_matmul_is_einsum(a, b, y):
    sizes = ", ".join(f"{dim}={'bmnjk'.index(dim) + 2}" for dim in sorted({*a, *b}))
    layouts = [f"f64[{', '.join(dims)}]" for dims in (a, b, y)]
    x, got = evaluate("a: {}; b: {}; out y: {} = matmul(a, b); size ".format(*layouts) + sizes)
    np.testing.assert_allclose(got, np.einsum(f"{a},{b}->{y}", x["a"], x["b"]), rtol=1e-12)


def test_post_ops_broadcast_by_name_and_see_the_old_output():
    x, got = evaluate("""a: f64[m, k]; u: f64[m]; v: f64[n]; alpha: f32 = 0.5
        out y: f64[m, n] = relu(alpha * matmul(a, a[n, k]) + u) * v - old(y); size m=4, k=3""")
    np.testing.assert_allclose(got, np.maximum(0.5 * x["a"] @ x["a"].T + x["u"][:, None], 0) * x["v"] - x["y"])


GEOMETRY = "size n=2, h=9, w=8, c=3, k=2, r=3, s=2, stride=(2, 3), dilation=(1, 2), pad=((1, 2), (0, 1))"
IMAGE, FILTER, CONVOLVED = "f64[n, h, w, c]", "f64[k, r, s, c]", "f64[n, p, q, k]"


def correlate(x, f):
    dilated = np.zeros((2, 3, 3, 3))
    dilated[:, :, ::2] = f
    padded = np.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)])
    return np.concatenate([signal.correlate(padded, one[None], "valid", "direct") for one in dilated], 3)[:, ::2, ::3]


def test_convolution_is_scipys_correlation():
    x, got = evaluate(f"x: {IMAGE}; f: {FILTER}; out y: {CONVOLVED} = conv(x, f); {GEOMETRY}")
    np.testing.assert_allclose(got, correlate(x["x"], x["f"]), rtol=1e-12)


def test_the_backward_convolutions_are_its_gradients():
    """The forward one is linear, so a gradient's element is the response to a single 1."""

    def gradient(shape, response):
        return np.reshape([response(one.reshape(shape)) for one in np.eye(math.prod(shape))], shape)

    x, got = evaluate(f"dy: {CONVOLVED}; f: {FILTER}; out dx: {IMAGE} = conv_bwd_data(dy, f); {GEOMETRY}")
    np.testing.assert_allclose(got, gradient(got.shape, lambda one: np.vdot(correlate(one, x["f"]), x["dy"])))
    x, got = evaluate(f"x: {IMAGE}; dy: {CONVOLVED}; out df: {FILTER} = conv_bwd_weight(x, dy); {GEOMETRY}")
    np.testing.assert_allclose(got, gradient(got.shape, lambda one: np.vdot(correlate(x["x"], one), x["dy"])))


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        *((name, getattr(np, name)) for name in ("sum", "mean", "var", "min", "max", "argmin", "argmax")),
        ("norm2", np.linalg.norm),
        ("amax", lambda x, axis: np.abs(x).max(axis)),
        ("softmax", special.softmax),
        ("log_softmax", special.log_softmax),
    ],
)
def test_reductions_are_numpys_and_scipys(name, peer):
    output = "f64[a, b, c]" if "softmax" in name else "s32[a, c]" if name.startswith("arg") else "f64[a, c]"
    x, got = evaluate(f"x: f64[a, b, c]; out y: {output} = {name}(x over b); size a=3, b=7, c=2")
    np.testing.assert_allclose(got, peer(x["x"], axis=1), rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "peer"),
    [
        ("erf(x)", special.erf),
        ("logistic(x)", special.expit),
        ("gelu_erf(x)", lambda x: x * special.ndtr(x)),
        ("gelu_tanh(x)", lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("silu(x)", lambda x: x * special.expit(x)),
        ("swish(x, 2)", lambda x: x * special.expit(2 * x)),
        ("soft_relu(x, 2)", lambda x: -special.log_expit(-2 * x) / 2),
        ("mish(x)", lambda x: x * np.tanh(np.log1p(np.exp(x)))),
    ],
)
def test_activations_are_scipys(call, peer):
    x = np.linspace(-9, 9, 181)
    got = evaluate(f"x: f64[n]; out y: f64[n] = {call}; size n={x.size}", x=x)[1]
    np.testing.assert_allclose(got, peer(x), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("gelu_erf", [1], 0.8413447460685429),
        ("gelu_tanh", [1], 0.8411919906082768),
        ("mish", [1], 0.8650983882673103),
        ("elu", [-1, 2], -1.2642411176571153),
        ("leaky_relu", [-4, 0.25], -1),
        ("hardsigmoid", [1.5, 1 / 6, 0.5], 0.75),
        ("hardswish", [-1.5, 1 / 6, 0.5], -0.375),
        ("clamp", [7, 0, 6], 6),
        ("clamp", [NAN, 0, 6], NAN),
        ("relu", [NAN], NAN),
        ("max", [1, NAN], NAN),
        ("fmax", [NAN, 1], 1),
        ("round", [2.5], 2),
        ("trunc", [-2.7], -2),
        ("rsqrt", [0.25], 2),
        ("where", [0, 1, 2], 2),
    ],
)
def test_literal_values_of_functions(name, arguments, expected):
    np.testing.assert_allclose(FUNCTIONS[name].reference(np, *np.array(arguments, float)), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("output", "values", "expected"),
    [
        ("s8[n] = x", [0.5, 1.5, -2.5, 127.5, -1e9, INF, NAN], [0, 2, -2, 127, -128, 127, 0]),
        ("u8[n] = x", [-3, 254.5, 300], [0, 254, 255]),
        ("s8[n] = wrap(s8(s32(x)))", [128, 300, -129], [-128, 44, 127]),
        ("f16[n] = x", [2049, 2051, 65519, 65520, 2**-25, 1.5 * 2**-24], [2048, 2052, 65504, INF, 0, 2**-23]),
        ("bf16[n] = x", [257, 259, NAN], [256, 260, NAN]),
        ("f8e4m3[n] = x", [17, 19, 1e9, -INF], [16, 20, 448, -448]),
        ("f8e5m2[n] = x", [9, 11, 1e9], [8, 12, 57344]),
        ("s32[n] = s32(x) * 65536", [65537, 32768], [65536, -(2**31)]),
    ],
)
def test_literal_conversions(output, values, expected):
    got = evaluate(f"x: f32[n]; out y: {output}; size n={len(values)}", x=values)[1]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", [x for x in DTYPES.values() if x.is_float and x.bits < 32], ids=str)
def test_rounding_is_ml_dtypes_at_and_beside_every_tie(dtype):
    values = np.unique(decode(np, np.arange(1 << dtype.bits), dtype))
    values = values[np.isfinite(values)]
    assert values[-1] == ml_dtypes.finfo(numpy_dtype(dtype)).max
    ties = ((values[:-1] + values[1:]) / 2).astype("float32")
    x = np.concatenate([ties, np.nextafter(ties, INF), np.nextafter(ties, -INF)])
    x = x[x >= ties[0]] if dtype.is_exponent else x  # ml_dtypes rounds up all that lies between its two least values
    np.testing.assert_array_equal(round_to(np, x.astype(float), dtype), x.astype(numpy_dtype(dtype)).astype(float))


def test_the_chunks_of_a_large_reference_make_up_the_whole(monkeypatch):
    text = "kernel k { a: f32[m, k]; b: f32[k, n]; out y: f32[m, n] = tanh(matmul(a, b)); size m=37, n=29, k=5 }"
    (problem,) = load_text(text).problems
    bits = make_inputs(np, problem.program, problem.sizes, {}, "normal")
    judge, (node,) = Reference(np, problem.program, problem.sizes, {}, bits), problem.program.results
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 100)
    pieces, windows = np.zeros((37, 29)), list(judge.windows(("m", "n")))
    for window in windows:
        pieces[window["m"], window["n"]] += judge.value(node, window).exact
    assert len(windows) > 10
    np.testing.assert_allclose(pieces, judge.value(node, {}).exact, rtol=1e-13)


def test_data_is_the_same_on_every_device_and_has_no_pattern(device):
    drawn = [random_bits(xp, (512, 256), F32, Distribution("normal"), "seed") for xp in (np, device.xp)]
    assert drawn[0].tobytes() == drawn[1].tobytes()
    x = decode(np, drawn[0], F32)
    assert np.abs(x.T @ x / 512 - np.eye(256)).max() < 0.3
