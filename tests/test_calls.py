"""Calling kernels from Python. The same tests run on NumPy's and PyTorch's arrays and, with a GPU, on CuPy's."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import kgen

SPEC = """
kernel linear {
  x: f16[m, k]
  w: f16[n, k]
  bias: f16[n]
  alpha: f32 = 1
  out y: f16[m, n] = alpha * matmul(x, w) + bias
}
kernel accumulate {
  a: f32[m stride lda, k]
  b: f32[k, n]
  out c: f32[m stride ldc, n] = matmul(a, b) + old(c)
}
kernel both {
  a: f32[m, k]
  b: f32[k, n]
  out c: f32[m, n] = matmul(a, b)
  out d: f32[m stride ldd, n] = relu(matmul(a, b))
}
kernel grouped {
  x: f32[n, (g, c), w]
  f: f32[(g, k), c, s]
  out y: f32[n, (g, k), q] = conv(x, f)
}
kernel backward {
  dy: f32[n, q, k]
  f: f32[k, s, c]
  out dx: f32[n, w, c] = conv_bwd_data(dy, f)
}
kernel packed {
  x: f32[m, k]
  w: u4[n, k]
  out y: f32[m, n] = matmul(x, f32(w))
}
kernel pool {
  x: f32[n, (p, r), (q, s), c]
  out y: f32[n, p, q, c] = max(x over r, s)
  default r=2, s=2
}
kernel scaled {
  w: f32[(nb, ni), k]
  scales: f32[nb]
  out y: f32[(nb, ni), k] = w * scales
  default ni=4, k=3
}
kernel split {
  a: f32[m, k]
  b: f32[n, k]
  out c: f32[m, n] = matmul(a, b)
  schedule engine=fma, split=4
}
"""
KERNELS = kgen.loads(SPEC)
linear = KERNELS["linear"]


@pytest.fixture(
    params=["numpy", "torch-cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cupy", "torch-cuda"))]
)
def library(request):
    name, _, place = request.param.partition("-")
    module = pytest.importorskip(name)
    if name == "torch":
        return SimpleNamespace(put=lambda x: module.tensor(x, device=place), get=lambda x: x.cpu().numpy())
    return SimpleNamespace(put=module.array, get=getattr(module, "asnumpy", np.asarray))


def whole(*shape, dtype=np.float32):
    """Small whole numbers, so that results are exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def operands(m=24, n=16, k=32):
    return [whole(*shape, dtype=np.float16) for shape in ((m, k), (n, k), (n,))]


@pytest.mark.parametrize("sizes", [(24, 16, 32), (3, 5, 7), (0, 16, 32), (24, 16, 0)])
def test_sizes_come_from_the_arrays(library, sizes):
    x, w, bias = operands(*sizes)
    given = [library.put(array) for array in (x, w, bias)]
    y = linear(*given)
    assert type(y) is type(given[0])
    np.testing.assert_array_equal(library.get(y), x @ w.T + bias)


def test_each_call_has_its_own_arrays_and_scalars(library):
    x, w, bias = operands()
    cases = [(x, 1), (-x, 2.0), (x, np.float32(-3)), (2 * x, 1)]
    results = [linear(bias=library.put(bias), x=library.put(a), w=library.put(w), alpha=alpha) for a, alpha in cases]
    for (a, alpha), y in zip(cases, results, strict=True):
        np.testing.assert_array_equal(library.get(y), alpha * (a @ w.T) + bias)


@pytest.mark.parametrize("moved", range(4))
def test_a_view_may_start_at_any_element(library, moved):
    x, w, bias = operands()
    arrays = [library.put(array) for array in (x, w, bias, np.zeros((24, 16), np.float16))]
    longer = np.append(np.float16(0), library.get(arrays[moved]))
    arrays[moved] = library.put(longer)[1:].reshape(arrays[moved].shape)
    assert linear(*arrays[:3], y=arrays[3]) is arrays[3]
    np.testing.assert_array_equal(library.get(arrays[3]), x @ w.T + bias)


def test_named_strides_come_from_the_arrays_and_gaps_are_left_alone(library):
    a, b, c = whole(5, 9), whole(6, 4), whole(5, 7)
    target = library.put(c)
    KERNELS["accumulate"](library.put(a)[:, :6], library.put(b), c=target[:, :4])
    c[:, :4] += a[:, :6] @ b
    np.testing.assert_array_equal(library.get(target), c)


def test_several_outputs_come_as_a_tuple(library):
    a, b = whole(5, 6), whole(6, 4)
    c, d = KERNELS["both"](library.put(a), library.put(b), ldd=8)
    np.testing.assert_array_equal(library.get(c), a @ b)
    np.testing.assert_array_equal(library.get(d), np.maximum(a @ b, 0))


def test_merged_axes_are_solved_and_geometry_is_a_keyword(library):
    x, f = whole(1, 6, 9), whole(2, 3, 3)
    y = KERNELS["grouped"](library.put(x), library.put(f), stride=2, pad=[(1, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 0))), 3, axis=2)[:, :, ::2]
    np.testing.assert_array_equal(library.get(y), np.einsum("ngcqs,gcs->ngq", windows.reshape(1, 2, 3, 4, 3), f))


@pytest.mark.parametrize("shape", [(1, 16), (16,)])
def test_unit_axes_may_be_left_out(shape):
    x, w, bias = operands()
    kernel = kgen.loads(SPEC.replace("bias: f16[n]", "bias: f16[1, n]"))["linear"]
    np.testing.assert_array_equal(kernel(x, w, bias.reshape(shape)), x @ w.T + bias)


def test_four_bit_weights_come_packed(library):
    x, w = whole(3, 16), np.arange(64, dtype=np.uint8).reshape(4, 16) % 13
    y = KERNELS["packed"](library.put(x), library.put(w[:, 0::2] | w[:, 1::2] << 4))
    np.testing.assert_array_equal(library.get(y), x @ w.T)


def test_threads_do_not_share_arguments_or_workspaces(library):
    a, b = whole(16, 512), whole(24, 512)
    inputs, weights = [library.put(a * factor) for factor in range(24)], library.put(b)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: KERNELS["split"](x, weights), inputs))
    for factor, c in enumerate(results):
        np.testing.assert_array_equal(library.get(c), factor * a @ b.T)


def test_an_overlap_is_refused_even_after_a_call_with_the_same_layout(library):
    _, w, bias = map(library.put, operands())
    memory = library.put(np.zeros(24 * 48, np.float16))
    x = memory[: 24 * 32].reshape(24, 32)
    linear(x, w, bias, y=memory[24 * 32 :].reshape(24, 16))
    with pytest.raises(kgen.Error, match="the output y overlaps x"):
        linear(x, w, bias, y=memory[24 * 32 - 8 : -8].reshape(24, 16))


X, W, BIAS = operands()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": W[:, :8].copy()}, "w must be [n, k] = (16, 32), and is (16, 8)"),
        ({"bias": BIAS[None]}, "bias must have the axes [n]"),
        ({"x": X.astype(np.float32)}, "x must be float16"),
        ({"x": X.astype(">f2")}, "x must be float16"),
        ({"y": np.zeros((16, 24), np.float16).T}, "y must have the strides (16, 1)"),
        ({"bias": np.frombuffer(bytes(33), np.float16, offset=1)}, "bias does not start at a multiple"),
        ({"y": np.frombuffer(bytes(768), np.float16).reshape(24, 16)}, "read-only"),
        ({"bias": [1.0] * 16}, "bias must be a NumPy array"),
        ({"x": None}, "x must be an array"),
        ({"bais": BIAS}, "did you mean bias?"),
        ({"m": 7}, "x must be [m, k] = (7, 32)"),
        ({"m": "7"}, "m cannot be '7'"),
        ({"alpha": "two"}, "alpha must be a number"),
        ({"alpha": 1e60}, "is not a value of f32"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(kgen.Error, match=re.escape(message)):
        linear(**{"x": X, "w": W, "bias": BIAS, **change})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(), "needs x"),
        (lambda: linear(X, W), "needs bias"),
        (lambda: linear(X, W, BIAS, x=X), "once"),
        (lambda: linear(X, W, BIAS, 1, X), "once"),
        (lambda: KERNELS["accumulate"](whole(2, 3), whole(3, 4)), "needs c, whose previous value it reads"),
        (lambda: KERNELS["accumulate"](whole(2, 3), whole(3, 4), c=whole(2, 4)[::-1]), "c must have the strides"),
        (lambda: KERNELS["backward"](whole(1, 4, 2), whole(2, 3, 2)), "pass w=..."),
        (lambda: KERNELS["backward"](whole(1, 4, 2), whole(2, 3, 2), w=9), "dy must be [n, q, k] = (1, 7, 2)"),
        (lambda: KERNELS["grouped"](whole(1, 7, 9), whole(2, 3, 3)), "7 is no multiple of c=3"),
        (lambda: KERNELS["lineer"], "did you mean linear?"),
    ],
)
def test_a_wrong_call_is_explained(call, message):
    with pytest.raises(kgen.Error, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda: KERNELS["packed"](whole(3, 16), np.ones((2, 4), np.int32)), "packed already, eight to an element"),
        (lambda: KERNELS["packed"](whole(3, 16), np.ones((4, 8), np.int8)), "if it is packed already, view it as"),
        (lambda: linear(X, W, BIAS, alpha=np.ones(())), "or, to pass an array of one, declare alpha: f32[]"),
        (lambda: KERNELS["pool"](whole(1, 7, 6, 16)), "x has 7 along (p, r), and 7 is no multiple of r=2"),
        (lambda: KERNELS["pool"](whole(1, 6, 8, 16), s=3), "x has 8 along (q, s), and 8 is no multiple of s=3"),
        (lambda: linear(W, whole(32, 32, dtype=np.float16), W[0].copy(), y=W), "write old(y) where the kernel reads x"),
    ],
)
def test_a_hint_leads_to_the_right_values(call, told):
    with pytest.raises(kgen.Error, match=re.escape(told)):
        call()


def test_gptqs_weights_are_right_once_the_hint_is_followed():
    x, w = whole(3, 16), np.arange(64).reshape(4, 16) % 13
    gptq = sum(w.T[i::8] << 4 * i for i in range(8)).astype(np.uint32).view(np.int32)
    np.testing.assert_array_equal(KERNELS["packed"](x, gptq.T.copy().view(np.uint8)), x @ w.T)


@pytest.mark.filterwarnings("error")
def test_a_size_found_by_division_warns_if_it_contradicts_a_default():
    scaled, w, scales = KERNELS["scaled"], whole(8, 3), np.float32([1, 10])
    with pytest.warns(UserWarning, match=r"w has 6 along \(nb, ni\).*ni=3, though the default is 4") as caught:
        y = scaled(w[:6], scales)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(y, scaled(w[:6], scales, ni=3))
    np.testing.assert_array_equal(scaled(w, scales), w * scales.repeat(4)[:, None])
    assert scaled(w[:, :1].copy(), scales).shape == (8, 1)  # an axis of its own overrides a default in silence


def test_a_kernel_can_be_copied_with_the_model_that_holds_it():
    assert isinstance(linear, kgen.Kernel)
    np.testing.assert_array_equal(copy.deepcopy(linear)(X, W, BIAS), X @ W.T + BIAS)


def test_a_schedule_that_cannot_run_gives_way_with_a_warning():
    spec = SPEC.replace("engine=fma, split=4", "engine=wgmma, tile=1x1x1")
    with pytest.warns(UserWarning, match="is refused"):
        np.testing.assert_array_equal(kgen.loads(spec)["split"](whole(2, 3), whole(4, 3)), whole(2, 3) @ whole(4, 3).T)
