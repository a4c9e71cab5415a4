"""Positions, fixed sizes and several products, as a caller meets them: in YAML, on NumPy's and PyTorch's arrays."""

import numpy as np
import pytest

import kgen

KERNELS = kgen.loads("""
kernels:
  - name: embed
    inputs: {table: "f32[v, d]", ids: "s64[t]"}
    outputs: {y: "f32[t, d] = table[v=ids]"}
    sizes: [{v: 9, d: 4, t: 3, ids: [8, 0, 8]}]
  - name: append
    inputs: {new: "f32[t, d]", slot: "s64[t]"}
    outputs: {cache: "f32[s, d] = scatter(old(cache), new, slot over t to s)"}
  - name: best
    inputs: {x: "f32[t, e]"}
    outputs: {choice: "s32[t, r] = argtopk(x over e to r)"}
  - name: halves
    inputs: {x: "f32[t, (two=2, c)]", z: "f32[t, j]"}
    let: {joined: "concat(x[two=1] - x[two=0], z over c, j to n)"}
    outputs: {y: "f32[t, n] = joined"}
  - name: pool
    inputs: {x: "f32[w, c]"}
    outputs: {y: "f32[q, c] = max(window(x, -inf, pad=1 over w to q, s) over s)"}
    defaults: {s: 3}
  - name: chain
    inputs: {x: "f32[t, c]", a: "f32[f, c]", b: "f32[o, f]"}
    outputs: {y: "f32[t, o] = matmul(relu(matmul(x, a over c)), b over f) + x[c to o]"}
""")
embed, append, best, halves, pool, chain = KERNELS.values()
X = np.random.default_rng(0).permutation(24).reshape(4, 6).astype(np.float32) - 12


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    return np.array if request.param == "numpy" else pytest.importorskip("torch").tensor


def test_a_call_takes_any_positions(array):
    found = embed(array(X), array([3, -1, 4, 2**40, 0]))
    assert np.array_equal(found, [X[3], *np.zeros((3, 6)), X[0]])


def test_a_cache_is_appended_to_in_place(array):
    cache = array(np.ones((7, 6), np.float32))
    assert append(array(X), array([5, -1, 0, 5]), cache=cache) is cache
    assert np.array_equal(cache, [X[2], *np.ones((4, 6)), X[3], np.ones(6)])


def test_a_size_that_no_input_has_comes_from_a_keyword_or_an_output(array):
    assert np.array_equal(best(array(X), r=2), np.argsort(-X)[:, :2])
    assert np.array_equal(best(array(X), choice=array(np.zeros((4, 2), np.int32))), np.argsort(-X)[:, :2])


def test_fixed_and_derived_sizes(array):
    expected = np.hstack([X[:, 3:] - X[:, :3], X])
    assert np.array_equal(halves(array(X), array(X)), expected)
    assert np.array_equal(halves(array(X), array(X), y=array(0 * expected)), expected)


def test_a_window_takes_from_the_call_what_it_leaves_open(array):
    assert np.array_equal(pool(array(X), stride=2), [X[:2].max(0), X[1:].max(0)])


def test_several_regions(array):
    a, b = X[:3] % 3 - 1, X[:3].T.copy()
    assert np.array_equal(chain(array(X), array(a), array(b)), np.maximum(X @ a.T, 0) @ b.T + X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: best(X), r"leave r open(.|\n)*pass r="),
        (lambda: best(X, r=7), "cannot take r=7 of e=6"),
        (lambda: append(X, np.arange(4)), "needs cache, whose previous value it reads"),
        (lambda: embed(X, np.arange(4, dtype=np.int32)), "ids must be int64"),
        (lambda: halves(X[:, :5].copy(), X), "5 is no multiple of two=2"),
        (lambda: halves(X, X, two=3), "two is fixed at 2"),
        (lambda: halves(X, X, y=np.zeros((4, 8), np.float32)), r"y must be \[t, n\] = \(4, 9\)"),
        (lambda: pool(X, pad=2), "pad"),
        (lambda: chain(X, X, X.T[:5].copy()), r"b must be \[o, f\] = \(6, 4\)"),
    ],
)
def test_a_wrong_call_is_told_why(call, message):
    with pytest.raises(kgen.Error, match=message):
        call()


def test_ops_are_traced_with_the_shapes_that_they_make():
    torch = pytest.importorskip("torch")
    ops = [embed.torch_op(), append.torch_op(), best.torch_op(r=2), halves.torch_op(), pool.torch_op(stride=2)]

    def step(x, ids, cache):
        ops[1](ops[0](x, ids), ids, cache)
        return ops[2](x), ops[3](x, x), ops[4](x)

    x, ids, cache = torch.tensor(X), torch.tensor([3, 1]), torch.zeros(4, 6)
    found = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True)(x, ids, cache)
    assert torch.equal(cache, x * (torch.arange(4) % 2)[:, None])
    assert all(map(torch.equal, found, [best(x, r=2), halves(x, x), pool(x, stride=2)]))
    with torch._subclasses.FakeTensorMode() as mode:
        traced = step(*map(mode.from_tensor, (x, ids, cache)))
    assert [(y.shape, y.dtype) for y in traced] == [(y.shape, y.dtype) for y in found]
