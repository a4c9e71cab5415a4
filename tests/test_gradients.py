"""Every derivative against PyTorch's autograd in f64. The reference evaluates kgen's side, so nothing is compiled."""

import functools
import itertools
import math
import random

import numpy as np
import pytest
import random_graphs
from support import check

from kgen.check.data import encode
from kgen.check.reference import Reference
from kgen.errors import Error
from kgen.gradient import formulas
from kgen.gradient.backward import gradient
from kgen.gradient.rules import RULES
from kgen.gradient.saving import saving, worth_storing
from kgen.lang.printer import print_kernels
from kgen.model import graph
from kgen.normal.precision import operand_types
from kgen.sources import load_text
from kgen.tables.functions import FUNCTIONS, REDUCTIONS
from kgen.tables.targets import DEFAULT_TARGET

torch = pytest.importorskip("torch")
F = torch.nn.functional
INF, NAN = math.inf, math.nan


def problem_of(body):
    return load_text(f"kernel k {{ {body} }}").problems[0]


def derived(program, *wanted):
    """Through its text, as a user would keep it."""
    return load_text(print_kernels([gradient(program, wanted).kernel])).problems[0]


@np.errstate(all="ignore")
def evaluated(program, sizes, arrays, scalars=None):
    bits = {name: encode(arrays[name], program.tensors[name].dtype) for name in program.loaded}
    reference = Reference(np, program, sizes, scalars or {}, bits)
    return {
        t.name: np.broadcast_to(reference.value(x, {}).aligned(t.dims).exact, [sizes[dim] for dim in t.dims])
        for t, x in zip(program.outputs, program.results, strict=True)
    }


def agree(body, peer, wanted=(), **given):
    """`peer` takes the inputs, each with an axis for each dimension. Those that are not given are random."""
    problem, draw = problem_of(body), np.random.default_rng(0)
    program, backward = problem.program, derived(problem.program, *wanted)
    arrays = {
        t.name: np.array(given[t.name], float)
        if t.name in given
        else draw.normal(size=[*map(problem.sizes.get, t.dims)])
        for t in backward.program.inputs
    }
    leaves = {
        name: torch.tensor(arrays[name], requires_grad=True) if t.dtype.is_float else torch.tensor(arrays[name]).long()
        for name, t in program.tensors.items()
        if name in program.loaded
    }
    outputs = outputs if isinstance(outputs := peer(*leaves.values()), tuple) else (outputs,)
    for ours, theirs in zip(evaluated(program, problem.sizes, arrays, problem.scalars).values(), outputs, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-10, atol=1e-12)
    floats = {t.name: y for t, y in zip(program.outputs, outputs, strict=True) if t.dtype.is_float}
    torch.autograd.backward(list(floats.values()), [torch.tensor(arrays[f"d{name}"]) for name in floats])
    for name, ours in evaluated(backward.program, backward.sizes, arrays, backward.scalars).items():
        theirs = leaves[name[1:].rstrip("_")].grad
        np.testing.assert_allclose(ours, 0 if theirs is None else theirs, rtol=1e-9, atol=1e-11, err_msg=name)


def test_every_function_reduction_and_node_has_a_row():
    functions = {name: row.arity for name, row in FUNCTIONS.items() if row.kind not in ("test", "logic", "whole")}
    assert {name: len(row) for name, row in formulas.FUNCTIONS.items()} == functions
    assert set(formulas.REDUCTIONS) == {name for name, row in REDUCTIONS.items() if row.kind != "index"}
    kinds = {x for x in vars(graph).values() if isinstance(x, type) and issubclass(x, graph.Node)}
    without = {graph.Node, graph.Collective, graph.Const, graph.Param, graph.Extent, graph.Index, graph.Segment}
    assert kinds - set(RULES) == {*without, graph.Sort, graph.Load}


def hardsigmoid(x, a, b):
    return F.hardtanh(a * x + b, 0, 1)


PEERS = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "where": lambda c, x, y: torch.where(c != 0, x, y),
    "max": torch.maximum,
    "min": torch.minimum,
    "logistic": torch.sigmoid,
    "swish": lambda x, a: x * torch.sigmoid(a * x),
    "leaky_relu": F.prelu,
    "elu": lambda x, a: torch.where(x > 0, x, a * F.elu(x)),
    "soft_relu": lambda x, a: F.softplus(a * x) / a,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x, a, b: x * hardsigmoid(x, a, b),
    "gelu_erf": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
POINTS = [-3, -1, -0.5, 0, 0.25, 0.5, 1, 2, 3]


@pytest.mark.parametrize("name", formulas.FUNCTIONS)
def test_a_function_on_a_grid_of_ties_and_kinks(name):
    params = FUNCTIONS[name].params.split()
    points = POINTS + [NAN] * (name in ("fmax", "fmin", "max", "min", "relu"))
    grid = np.array(list(itertools.product(points, repeat=len(params))))
    if name in ("/", "soft_relu"):
        grid = grid[grid[:, 1] != 0]
    if name in ("log", "log2", "log1p"):
        grid = grid[grid[:, 0] > -1]
    call = f" {name} ".join(params) if not name.isidentifier() else f"{name}({', '.join(params)})"
    inputs = "; ".join(f"{param}: f64[n]" for param in params)
    peer = PEERS.get(name) or getattr(torch, name, None) or getattr(F, name)
    if name == "leaky_relu":
        peer = lambda x, a: F.prelu(x[None], a)[0]  # noqa: E731
    agree(f"{inputs}; out y_: f64[n] = {call}; size n={len(grid)}", peer, **dict(zip(params, grid.T, strict=True)))


@pytest.mark.parametrize("name", ["hardsigmoid", "hardswish", "elu", "leaky_relu"])
def test_default_arguments_meet_pytorchs_kinks(name):
    x = [-4, -3, 0, 3, 4]
    body = f"x: f64[n]; out y: f64[n] = {name}(x); size n=5"
    # PyTorch's own backward of hardsigmoid has 1/6 in f32.
    agree(body, (lambda x: F.relu6(x + 3) / 6) if name == "hardsigmoid" else getattr(F, name), x=x)


def skipping(reduction):
    return lambda row: reduction(row[~row.isnan()])


ROW_PEERS = {
    "max": torch.amax,
    "min": torch.amin,
    "amax": lambda row: row.abs().amax(),
    "nanmax": skipping(torch.amax),
    "nanmin": skipping(torch.amin),
    "nanamax": skipping(lambda row: row.abs().amax()),
    "var": lambda row: row.var(correction=0),
    "norm2": torch.linalg.vector_norm,
    **{name: functools.partial(getattr(torch, name), dim=0) for name in ("logsumexp", "softmax", "log_softmax")},
}


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", formulas.REDUCTIONS)
def test_a_reduction_of_rows_with_ties(name, is_masked):
    x = np.array([[2, -2, 2, 1, -2], [0, 0, 0, 0, 0], [0.3, -1, 5, 0.1, 7], [1, 2, 3, -4, 4]])
    x[3, 1] = NAN if name.startswith("nan") else x[3, 1]
    lengths = [4, 3, 1, 5] if is_masked else [5] * 4
    x[np.arange(5) >= np.array(lengths)[:, None]] = NAN
    reduction, keeps = ROW_PEERS.get(name) or getattr(torch, name), REDUCTIONS[name].keeps_dims

    def peer(x, _=None):
        rows = [reduction(row[:length]) for row, length in zip(x, lengths, strict=True)]
        outside = -INF if name == "log_softmax" else 0
        return torch.stack([F.pad(row, (0, 5 - len(row)), value=outside) for row in rows] if keeps else rows)

    length, where = ("l: s32[m];", "where index(n) < l") if is_masked else ("", "")
    body = f"x: f64[m, n]; {length} out y: f64[m{', n' * keeps}] = {name}(x over n {where}); size m=4, n=5"
    agree(body, peer, x=x, l=lengths)


def scattered(base, x, i):
    rows = list(base)
    for row, at in zip(x, i, strict=True):
        if 0 <= at < len(rows):
            rows[at] = row
    return torch.stack(rows)


def taken(x, i):
    inside = (i >= 0) & (i < len(x))
    return x[i * inside] * inside.reshape(*i.shape, *[1] * (x.ndim - 1))


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


X, I = "x: f64[m, n]; size m=4, n=5", {"i": [3, -1, 1, 3, 9, 0]}  # noqa: E741
IMAGES = "size n=2, c=3, k=4, h=7, w=6, r=3, s=2, stride=(2, 1), pad=(1, 0), dilation=(1, 2)"
IMAGE, FILTER, CONVOLVED = "f64[n, c, h, w]", "f64[k, c, r, s]", "f64[n, k, p, q]"
GEOMETRY = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
CASES = {
    "broadcasts": (f"{X}, b=3; c: f64[]; out y: f64[b, m, n] = x * c + 1", lambda x, c: (x * c + 1).expand(3, 4, 5)),
    "a sum of a broadcast": (f"{X}; b: f64[n]; out y: f64[] = sum(x + b over m, n)", lambda x, b: (x + b).sum()),
    "a mask with more dimensions": (
        f"{X}; out y: f64[] = mean(x[m=1] over m, n where index(n) < index(m))",
        lambda x: x[1].expand(4, 5).tril(-1).sum() / 6,
    ),
    "several outputs": (
        f"{X}; out a: f64[m, n] = exp(x); out i: s32[m] = argmax(x over n); out b: f64[m] = sum(a * x over n)",
        lambda x: (x.exp(), x.argmax(1), (x.exp() * x).sum(1)),
    ),
    "a scalar and a previous value": (
        f"{X}; beta: f64 = 0.5; out y: f64[m, n] = x * old(y) + beta * old(y)",
        lambda x, y: x * y + 0.5 * y,
    ),
    "batches": (
        "a: f64[b, m, k]; w: f64[k, n]; out y: f64[m, b, n] = matmul(a, w); size b=2, m=3, n=4, k=5",
        lambda a, w: (a @ w).transpose(0, 1),
    ),
    "a vector": (f"{X}; v: f64[n]; out y: f64[m] = matmul(x, v)", torch.mv),
    "the sum of a gram matrix": (f"{X}; out y: f64[] = sum(matmul(x, x[j, n]) over m, j)", lambda x: (x @ x.T).sum()),
    "a transpose": (
        "x: f64[m, n]; out y: f64[m, n] = x[n, m] * exp(x)[m to n, n to m]; size m=3",
        lambda x: x.T * x.exp().T,
    ),
    "attention": (
        """q: f64[(g, u), i, d]; k: f64[g, j, d]; v: f64[g, j, e]; size g=2, u=2, i=3, j=3, d=4, e=2
        let p = softmax(matmul(q, k over d) * rsqrt(size(d)) over j where index(j) <= index(i))
        out o: f64[(g, u), i, e] = matmul(p, v over j)""",
        lambda q, k, v: attention(q.flatten(0, 1), k, v).unflatten(0, (2, 2)),
    ),
    "loss": (
        f"{X}, v=3; w: f64[v, n]; i: s32[m]; let z = matmul(x, w over n); out y: f64[m] = logsumexp(z over v) - z[v=i]",
        lambda x, w, i: F.cross_entropy(x @ w.T, i, reduction="none"),
        {"i": [0, 2, 2, 1]},
    ),
    "conv": (
        f"x: {IMAGE}; f: {FILTER}; out y: {CONVOLVED} = conv(x, f); {IMAGES}",
        lambda x, f: F.conv2d(x, f, **GEOMETRY),
    ),
    "conv, stored transposed": (
        f"x: {IMAGE}; f: {FILTER}; out y: f64[n, k, q, p] = conv(x, f over c, r, s to p, q); {IMAGES}",
        lambda x, f: F.conv2d(x, f, **GEOMETRY).mT,
    ),
    "conv_bwd_data": (
        f"d: {CONVOLVED}; f: {FILTER}; out y: {IMAGE} = conv_bwd_data(d, f); {IMAGES}",
        lambda d, f: torch.nn.grad.conv2d_input((2, 3, 7, 6), f, d, **GEOMETRY),
    ),
    "conv_bwd_weight": (
        f"x: {IMAGE}; d: {CONVOLVED}; out y: {FILTER} = conv_bwd_weight(x, d); {IMAGES}",
        lambda x, d: torch.nn.grad.conv2d_weight(x, (4, 3, 3, 2), d, **GEOMETRY),
    ),
    "a pooled depthwise conv": (
        f"{X}, s=2; f: f64[m, s]; out y: f64[m] = mean(conv(x, f, stride=2, pad=(2, 1) over n, s to q) over q)",
        lambda x, f: F.conv1d(F.pad(x, (2, 1)), f[:, None], stride=2, groups=4).mean(1),
    ),
    "max pooling, with ties": (
        "x: f64[c, h, w]; out y: f64[c, p, q] = max(window(x, -inf over h, w to p, q, r, s) over r, s)\n"
        "size c=2, h=5, w=6, r=3, s=2, stride=2, pad=(1, 0)",
        lambda x: F.max_pool2d(x, (3, 2), 2, (1, 0)),
        {"x": np.random.default_rng(0).integers(0, 2, (2, 5, 6))},
    ),
    "a window and its fill": (
        f"{X}, r=2; c: f64[m]; out y: f64[m, p, r] = window(x, c, pad=(2, 0), dilation=2 over n to p, r)",
        lambda x, c: torch.cat([c[:, None].expand(4, 2), x], 1).unfold(1, 3, 1)[..., ::2],
    ),
    "a gather": (f"{X}, t=6; i: s32[t]; out y: f64[t, n] = x[m=i]", taken, I),
    "a gather in place": (f"{X}; i: s32[m]; out y: f64[m, n] = x[m=i]", taken, {"i": [1, 1, 7, 0]}),
    "a sum of a gather": (f"{X}, t=6; i: s32[t]; out y: f64[] = sum(x[m=i] over t, n)", lambda *a: taken(*a).sum(), I),
    "two picks": (f"{X}, t=6; i: s32[t]; out y: f64[t] = x[m=i % 4, n=i % 5]", lambda x, i: x[i % 4, i % 5], I),
    "crossed picks": (
        f"{X}; out y: f64[m, n] = x[m=index(n) % 4, n=index(m) + 1]",
        lambda x: x[torch.arange(5) % 4, torch.arange(4)[:, None] + 1],
    ),
    "a diagonal": (f"{X}; out y: f64[m] = x[n=index(m)]", lambda x: x.diagonal()),
    "a slice and a flip": (
        f"{X}, e=2; out y: f64[m, e] = x[n=index(e) + 1, m=3 - index(m)]",
        lambda x: x.flip(0)[:, 1:3],
    ),
    "a sum of a slice": (f"{X}, e=2; out y: f64[m] = sum(x[n=-(1 - index(e)) + 3] over e)", lambda x: x[:, 2:4].sum(1)),
    "a sliding pick": (f"{X}, e=4, r=2; out y: f64[m, e, r] = x[n=index(e) + index(r)]", lambda x: x.unfold(1, 2, 1)),
    "upsampling": (f"{X}, e=10; out y: f64[m, e] = x[n=index(e) // 2]", lambda x: x.repeat_interleave(2, 1)),
    "experts": (
        f"{X}, e=2, o=3; w: f64[e, o, n]; i: s32[e]; out y: f64[m, o] = matmul(x, w[e=segment(i over e to m)] over n)",
        lambda x, w, i: torch.cat([x[:1] @ w[0].T, x[1:3] @ w[1].T, torch.zeros(1, 3)]),
        {"i": [1, 3]},
    ),
    "concat": (
        f"{X}, j=2; b: f64[j]; out y: f64[m, e] = concat(x, b, 2 * x over n, j, n to e)",
        lambda x, b: torch.cat([x, b.expand(4, 2), 2 * x], 1),
    ),
    "cumsum": (f"{X}; out y: f64[m, n] = cumsum(x over m, n)", lambda x: x.flatten().cumsum(0).view(4, 5)),
    "a sum of a cumsum": (f"{X}; out y: f64[m] = sum(cumsum(x over n) over n)", lambda x: x.cumsum(1).sum(1)),
    "topk, with ties": (
        f"{X}, r=2; out y: f64[m, r] = topk(x over n to r)",
        lambda x: x.sort(dim=1, descending=True, stable=True).values[:, :2],
        {"x": np.random.default_rng(0).integers(0, 3, (4, 5))},
    ),
    "topk of a matrix": (f"{X}, r=3; out y: f64[r] = topk(x over m, n to r)", lambda x: x.flatten().topk(3).values),
    "scatter": (f"{X}, t=6; u: f64[t, n]; i: s32[t]; out y: f64[m, n] = scatter(x, u, i over t to m)", scattered, I),
    "a scatter of a broadcast": (
        f"{X}, t=6; u: f64[]; i: s32[t]; out y: f64[m, n] = scatter(x, u, i over t to m)",
        lambda x, u, i: scattered(x, u.expand(6, 5), i),
        I,
    ),
    "scatter_sum": (
        "u: f64[t, n]; i: s32[t]; out y: f64[m, n] = scatter_sum(u, i over t to m); size t=6, m=4, n=2",
        lambda u, i: (i == torch.arange(4)[:, None]).double() @ u,
        I,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_graph(name):
    body, peer, *given = CASES[name]
    agree(body, peer, **(given[0] if given else {}))


def test_a_gradient_has_a_gradient():
    problem = problem_of("x: f64[n]; b: f64[n]; a: f64 = 1; out y: f64[n] = sin(x) + a * b; size n=1")
    second = derived(gradient(problem.program, ["x"]), "x")
    found = evaluated(second.program, second.sizes, {"x": [0.5], "dy": [2], "ddx": [3]})
    assert found["dx_"] == pytest.approx(-6 * math.sin(0.5))


def test_what_a_mask_leaves_out_may_be_nan():
    backward = derived(problem_of("x: f32[n]; out y: f32[] = sum(sqrt(x) over n where index(n) < 1); size n=3").program)
    assert evaluated(backward.program, backward.sizes, {"x": [4, NAN, -1], "dy": 2})["dx"].tolist() == [0.5, 0, 0]


def linear(dtype="bf16", value="gelu_tanh(z)", sizes="m=4096, n=4096, k=1024"):
    return problem_of(f"""x: {dtype}[m, k]; w: {dtype}[n, k]; b: f32[n]; let z = matmul(x, w over k) + b
        out y: bf16[m, n] = {value}; size {sizes}""")


@pytest.mark.parametrize(("dtype", "expected"), [("f16", "f16"), ("bf16", "bf16"), ("f8e4m3", "bf16"), ("f32", "f32")])
def test_backward_products_are_as_narrow_as_the_forwards(dtype, expected):
    program = gradient(linear(dtype, "z").program)
    assert [x.name for node in program.products for x in operand_types(node)] == [expected] * 4


def test_only_what_is_wanted_is_computed_and_the_signature_stays():
    problem = problem_of(f"x: {IMAGE}; f: {FILTER}; dy: f64[k]; out y: {CONVOLVED} = conv(x, f) + dy; {IMAGES}")
    backward = derived(problem.program, "dy")
    assert (list(backward.program.tensors), backward.program.loaded) == (["x", "f", "dy", "dy_", "ddy"], {"dy_"})
    assert backward.sizes == problem.sizes


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("i", "i has no gradient: it is s32"),
        ("a", "a has no gradient: it is a scalar"),
        ("c", "c has no gradient: it reaches the outputs only through integers"),
        ("y", "k reads no input called y"),
        (["x"], "must be a str, not list"),
    ],
)
def test_what_has_no_gradient_says_so(name, message):
    program = problem_of("x: f32[n]; i: s32[n]; c: f32[n]; a: f32; out y: f32[n] = a * x[n=i] * (c > 0)").program
    with pytest.raises(Error, match=message):
        gradient(program, [name])


@pytest.mark.parametrize(
    ("problem", "stored", "read", "products"),
    [
        (linear(), 1, {"saved0"}, 2),
        (linear(sizes="m=4096, n=4096, k=64"), 0, {"b"}, 3),
        (linear(value="relu(z)"), 0, {"y"}, 2),
        (linear(value="z"), 0, set(), 2),
    ],
)
def test_what_is_saved_follows_the_cost(problem, stored, read, products):
    program, wanted = problem.program, ["x", "w", "b"]
    chosen = saving(program, wanted, worth_storing(program, problem.sizes, DEFAULT_TARGET))
    backward = chosen.backward(wanted, ["y"])
    assert [tensor.dtype.name for tensor in chosen.forward.outputs[1:]] == ["bf16"] * stored
    assert (backward.loaded, len(backward.products)) == ({"x", "w", "dy", *read}, products)


def test_hidden_values_are_saved_beside_what_they_follow_from():
    problem = problem_of("""x: bf16[t, c]; up: bf16[f, c]; down: bf16[o, f]; size t=4096, c=4096, f=4096, o=4096
        out y: bf16[t, o] = matmul(bf16(gelu_erf(matmul(x, up over c))), down over f)""")
    chosen = saving(problem.program, ["up", "down"], [True, True])
    assert chosen.backward(["down"], ["y"]).loaded == {"dy", "saved1"}
    assert chosen.backward(["up"], ["y"]).loaded == {"dy", "down", "x", "saved0"}


def test_what_a_choice_follows_from_is_stored_unrounded():
    problem = linear(value="sum(topk(z over n to r) over r) * b", sizes="m=4096, n=256, k=4096, r=8")
    chosen = saving(problem.program, ["x"], [True])
    assert [tensor.dtype.name for tensor in chosen.forward.outputs[1:]] == ["f32"]


@pytest.mark.parametrize("seed", range(6))
def test_saving_changes_no_gradient_of_a_random_graph(seed):
    text = random_graphs.graph(random.Random(seed))
    for dtype in ("bf16", "f16", "f32"):
        text = text.replace(dtype, "f64")
    (problem,), draw = load_text(text).problems, np.random.default_rng(seed)
    program, plain = problem.program, gradient(problem.program)
    wanted = [tensor.name[1:] for tensor in plain.outputs]
    chosen = saving(program, wanted, [True] * len(program.products))
    arrays = {t.name: draw.normal(size=[problem.sizes[dim] for dim in t.dims]) / 4 for t in plain.inputs}
    arrays |= evaluated(chosen.forward, problem.sizes, arrays)
    backward = chosen.backward(wanted, [tensor.name for tensor in program.outputs])
    for name, expected in evaluated(plain, problem.sizes, arrays).items():
        np.testing.assert_allclose(evaluated(backward, problem.sizes, arrays)[name], expected, rtol=1e-7, atol=1e-9)


def test_a_gradient_is_validated_like_any_kernel(device):
    check(device, print_kernels([gradient(linear(sizes="m=24, n=16, k=32").program).kernel]), edges=False)


@pytest.mark.parametrize("shared", ["q", "k", "v", "qk", "kv"])
def test_attention_whose_operands_are_shared_by_a_batch(shared):
    q, k, v = ("" if name in shared else "b, " for name in "qkv")
    body = f"""q: f64[{q}i, d]; k: f64[{k}j, d]; v: f64[{v}j, e]
        out o: f64[b, i, e] = matmul(softmax(matmul(q, k over d) over j), v over j); size b=2, i=3, j=4, d=5, e=6"""
    agree(body, lambda q, k, v: (q @ k.mT).softmax(-1) @ v)
