"""The peers, on PyTorch's CPU build: each computes what the kernel says, by the call that a skilled user would make."""

import functools

import numpy as np
import pytest

from kgen.bench.summary import describe, summary
from kgen.check.inputs import make_inputs
from kgen.check.reference import Reference
from kgen.sources import load_text

torch = pytest.importorskip("torch")

from kgen.bench import agreement  # noqa: E402
from kgen.bench.operations import convert, torch_dtype  # noqa: E402
from kgen.bench.peers import configure, peers_of, prepared  # noqa: E402
from kgen.tables.functions import FUNCTIONS, REDUCTIONS  # noqa: E402

GEMM = "size m=24, n=16, k=40"
CONV = "size n=2, h=9, w=8, g=2, c=3, k=4, r=3, s=2"
IMAGE, FILTER, CONVOLVED = "f32[n, h, w, g, c]", "f32[g, k, r, s, c]", "f32[n, p, q, g, k]"
ROWS = "x: f16[t, d]; g: f16[d]; b: f16[d]; size t=6, d=40"
ABC = "size a=3, b=4, c=5"
CASES = [
    ("mm", f"a: bf16[m, k]; b: bf16[n, k]; out y: bf16[m, n] = matmul(a, b); {GEMM}"),
    ("mm", f"a: f32[k, m]; b: f32[k, n]; out y: f32[n, m] = elu(matmul(a, b)); {GEMM}"),
    ("addmm", f"a: f32[m stride 48, k]; b: f32[k, n]; c: f32[n]; out y: f32[m, n] = matmul(a, b) + c; {GEMM}"),
    ("addmm with relu", f"a: f16[m, k]; b: f16[k, n]; c: f16[n]; out y: f16[m, n] = relu(matmul(a, b) + c); {GEMM}"),
    ("addmm", f"a: f32[m, k]; b: f32[k, n]; c: f32[n]; out y: f32[m, n] = gelu_tanh(2 * matmul(a, b) + c); {GEMM}"),
    ("addmm", f"a: f32[m, k]; b: f32[k, n]; c: f32[n]; out y: f32[m, n] = matmul(a, b) + c + 3 * old(y); {GEMM}"),
    ("baddbmm", f"a: f16[i, m, k]; b: f16[i, k, n]; out y: s8[i, m, n] = 9 * matmul(a, b) - 2; {GEMM}, i=3"),
    ("bmm", f"a: f32[i, k, m]; b: f32[k, n]; out y: f32[m, i, n] = matmul(a, b); {GEMM}, i=3"),
    ("mm, f16 stands in for s8", f"a: s8[m, k]; b: s8[k, n]; out y: f16[m, n] = matmul(a, b); {GEMM}"),
    (
        "addmm, bf16 stands in for u8, bf16 stands in for s8",
        f"a: u8[m, k]; b: s8[k, n]; z: f32[]; out y: s8[m, n] = matmul(a, b) * z + z; {GEMM}",
    ),
    ("mm", f"a: f16[m, k]; b: f16[k, n]; out y: f32[m, n] = matmul(a, b); {GEMM}"),
    ("addmm", f"a: f32[m, k]; b: f32[k, n]; c: f32[1, n]; out y: f32[m, n] = (matmul(a, b) + c) * (1 / 2); {GEMM}"),
    ("einsum", f"a: f32[i, k, m, l]; b: f32[l, n, k]; out y: f32[m, n, i] = matmul(a, b); {GEMM}, i=3, l=2"),
    (
        "mm",
        "a: f16[m, k]; b: f16[k, n]; let v = matmul(a, b); out y: f16[m, n] = v; "
        f"out sq: f32[m] = mean(v * v over n); {GEMM}",
    ),
    ("conv", f"x: {IMAGE}; f: {FILTER}; b: f32[g, k]; out y: {CONVOLVED} = relu(conv(x, f) + b); {CONV}, pad=1"),
    ("conv", f"x: {IMAGE}; f: {FILTER}; b: f32[k]; out y: {CONVOLVED} = clamp(conv(x, f) + b, 0, 1); {CONV}"),
    ("conv", f"x: {IMAGE}; f: {FILTER}; out y: {CONVOLVED} = conv(x, f); {CONV}, pad=((0, 2), (1, 0)), dilation=2"),
    (
        "conv_bwd_data",
        f"dy: {CONVOLVED}; f: {FILTER}; out dx: {IMAGE} = conv_bwd_data(dy, f); {CONV}, stride=2, pad=((0, 1), (2, 1))",
    ),
    (
        "conv_bwd_weight",
        f"x: {IMAGE}; dy: {CONVOLVED}; out df: {FILTER} = conv_bwd_weight(x, dy); {CONV}, stride=2, pad=((0, 1), 1)",
    ),
    ("conv", "x: f32[n, c, w]; f: f32[k, c, s]; out y: f32[n, k, q] = conv(x, f); size n=2, c=3, w=9, k=4, s=3"),
    ("", f"x: bf16[a, b, c]; out y: bf16[c, a, b] = x; {ABC}"),
    ("", f"x: f16[a, b, c]; m: f16[b, c]; out y: f16[a, b, c] = softmax(x * 0.5 + m over a, c); {ABC}"),
    ("", "x: f16[n]; hi: f32 = 3e38; out y: f16[n] = clamp(x, 0, hi); size n=50"),
    ("rms_norm", f"{ROWS}; out y: f16[t, d] = x * rsqrt(mean(x * x over d) + 1e-6) * g + b"),
    ("layer_norm", f"{ROWS}; out y: f16[t, d] = (x - mean(x over d)) * rsqrt(var(x over d) + 1e-5) * g + b"),
    ("layer_norm", f"{ROWS}; let c = x - mean(x over d); out y: f16[t, d] = b + g * c / sqrt(mean(c * c over d) + 1)"),
    *(
        (
            "",
            f"x: f32[a, b, c]; out y: f32[{'a, b, c' if row.keeps_dims else 'b'}] = {name}(x over c, a); {ABC}",
        )
        for name, row in REDUCTIONS.items()
    ),
    *(
        ("", f"x: f32[n]; out y: f32[n] = {name}({', '.join(['abs(x)', '0.3', '0.7'][: row.arity])}); size n=50")
        for name, row in FUNCTIONS.items()
        if not row.is_operator and name != "where"
    ),
]


@np.errstate(all="ignore")
def operands_and_answers(body):
    (problem,) = load_text("kernel k {\n" + body.replace("; ", "\n") + "\n}").problems
    program, sizes = problem.program, problem.sizes
    bits = make_inputs(np, program, sizes, problem.scalars, "normal")
    reference = Reference(np, program, sizes, problem.scalars, bits)
    answers = [
        convert(torch.tensor(reference.value(node, {}).aligned(tensor.dims).exact), tensor.dtype)
        for node, tensor in zip(program.results, program.outputs, strict=True)
    ]
    tensors = {name: torch.tensor(x).view(torch_dtype(program.tensors[name].dtype)) for name, x in bits.items()}
    return problem, prepared(program, tensors), answers


@pytest.mark.parametrize(("calls", "body"), CASES)
def test_a_peer_agrees_with_the_reference(calls, body):
    problem, tensors, answers = operands_and_answers(body)
    program, sample = problem.program, {name: tensor.clone() for name, tensor in tensors.items()}
    whole, *others = peers_of(program, problem.sizes, problem.scalars, sample, compiled=False)
    assert whole.calls == calls
    assert all(peer.role == "bare" for peer in others)
    results = whole.run(tensors)
    assert [x.shape for x in results] == [x.shape for x in answers]
    assert agreement.difference(program, answers, results) <= agreement.tolerance(program)


@pytest.mark.parametrize("index", [3, 5, 7, 11, 12, 14, -1])
def test_the_compiler_is_given_a_trace_of_the_same_work(index, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    problem, tensors, answers = operands_and_answers(CASES[index][1])
    program, sample = problem.program, {name: tensor.clone() for name, tensor in tensors.items()}
    *_, peer = peers_of(program, problem.sizes, problem.scalars, sample, compiled=True)
    assert peer.name == "torch.compile"
    assert agreement.difference(program, answers, peer.run(tensors)) <= agreement.tolerance(program)


@pytest.mark.gpu
@pytest.mark.parametrize("body", [body for _, body in CASES])
def test_every_peer_agrees_on_the_gpu(body):
    problem, tensors, answers = operands_and_answers(body)
    program, answers = problem.program, [answer.cuda() for answer in answers]

    def operands():
        return {name: tensor.cuda() for name, tensor in tensors.items()}

    configure(program)
    for peer in peers_of(program, problem.sizes, problem.scalars, operands(), compiled=False):
        if peer.role == "whole":
            assert agreement.difference(program, answers, peer.run(operands())) <= agreement.tolerance(program)


@pytest.mark.parametrize("spoil", [lambda y: y * 1.05, lambda y: y.roll(1, 0), lambda y: y.where(y < 1, torch.nan)])
def test_a_different_result_disagrees(spoil):
    problem, _, (answer,) = operands_and_answers(CASES[0][1])
    assert agreement.difference(problem.program, [answer], [spoil(answer)]) > agreement.tolerance(problem.program)


def test_a_fused_gemm_is_one_call_with_no_copy():
    problem, tensors, _ = operands_and_answers(
        f"a: f32[k, m]; b: f32[n, k]; c: f32[m]; out y: f32[n, m] = relu(matmul(a, b) + c); {GEMM}"
    )
    made = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            made.extend([] if function.is_view else [function.__name__.split(".")[0]])
            return function(*args, **kwargs or {})

    peer = next(peers_of(problem.program, problem.sizes, problem.scalars, tensors, compiled=False))
    with Recorder():
        peer.run(tensors)
    assert made == ["promote_types", "new_empty", "_addmm_activation"]


def test_the_summary_counts_equal_problems_once_and_takes_the_fastest_peer():
    def row(name, peer_us, same_as=None):
        peers = [{"name": "PyTorch", "role": "whole", "time_us": time} for time in (peer_us, 99)]
        fields = {"status": "passed", "repeat": 1, "time_us": 2, "peer": "PyTorch"}
        return {"name": name, "peers": peers, "same_as": same_as, **fields}

    figures = summary([row("a", 16), row("b", 1), row("c", 1, same_as="b")])
    expected = {"problems": 2, "geometric_mean": pytest.approx(2), "median": 4.25, "weighted": 3, "slower": {"b": 0.5}}
    assert figures == {"PyTorch": expected}
    assert list(describe(figures))[-1] == "  0.50  b"
