"""The peers, on PyTorch's CPU build: each computes what the kernel says, by the call that a skilled user would make."""

import contextlib
import functools
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from kgen.bench.run import COMPILER_MODES
from kgen.bench.summary import NO_PEER, describe, summary
from kgen.build.tasks import OutOfMemory, open_device
from kgen.check.inputs import make_inputs
from kgen.check.reference import Reference
from kgen.errors import Failure
from kgen.runtime.gpu import Gpu
from kgen.sources import load_text

torch = pytest.importorskip("torch")

from fake_cublaslt import FakeCublasLt  # noqa: E402

from kgen.bench import agreement, cublaslt, measure  # noqa: E402
from kgen.bench.operations import convert, torch_dtype  # noqa: E402
from kgen.bench.peers import Peer, Refusal, configure, peers_of, prepared  # noqa: E402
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
    ("", "x: f16[n]; out y: f16[n] = where(x > 0, x, -2); size n=50"),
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
        if name.isidentifier() and name != "where" and row.kind != "whole"
    ),
    ("", "x: s32[n]; out y: s32[n] = x // 7 % -3 + bit_or(bit_and(x, 5), shift_left(shift_right(x, 2), 3)); size n=50"),
]

AB = "a: f16[m, k]; b: f16[k, n]"
LINEAR = f"{AB}; c: f16[n]; out y: f16[m, n] = relu(matmul(a, b) + c)"
# What one cublasLtMatmul takes in, and the kernel.
DIRECT = [
    *(
        ("", f"a: {t}[{a}]; b: {t}[{b}]; out y: {t}[{y}] = matmul(a, b); {GEMM}")
        for t, a, b, y in [
            ("bf16", "m, k", "k, n", "m, n"),
            ("f16", "k, m", "k, n", "n, m"),
            ("f32", "m stride 48, k", "n, k", "m, n"),
            ("f64", "k, m", "n, k", "m, n"),
        ]
    ),
    *(
        (fused, f"{body}; size m={m}, n={n}, k={k}")
        for m, n, k in [(24, 16, 40), (1, 16, 40), (24, 1, 40), (24, 16, 1), (1, 1, 40), (7, 5, 3)]
        for fused, body in [("bias and relu", LINEAR), ("", f"{AB}; out y: f16[m, n] = matmul(a, b)")]
    ),
    ("bias", f"{AB}; c: f16[1, 1]; out y: f16[m, n] = matmul(a, b) + c; size m=64, n=1, k=256"),
    ("a matrix and bias", f"{AB}; c: f16[1, n]; out y: f16[m, n] = matmul(a, b) + c + 3 * old(y); {GEMM}"),
    (
        "a matrix and bias and gelu_tanh",
        f"{AB}; c: f16[n]; r: f16[m, n]; out y: f16[m, n] = gelu_tanh(0.25 * matmul(a, b) + c + 2 * r); {GEMM}",
    ),
    ("relu", f"{AB}; out y: f16[m, n] = relu(matmul(a, b)); {GEMM}"),
    ("bias", f"{AB}; c: f32[n]; out y: f32[m, n] = 2 * matmul(a, b) + c; {GEMM}"),
    ("bias", f"{AB}; c: f16[n]; r: f16[m]; out y: f16[m, n] = relu(matmul(a, b) + r + c); {GEMM}"),
    ("", f"{AB}; c: f16[n]; out y: f16[m, n] = relu(matmul(a, b) + 2 * c); {GEMM}"),
    ("bias", f"a: f16[i, m, k]; b: f16[i, n, k]; c: f16[n]; out y: f16[i, m, n] = matmul(a, b) + c; {GEMM}, i=3"),
    ("", f"a: f32[i, k, m]; b: f32[k, n]; out y: f32[i, m, n] = matmul(a, b); {GEMM}, i=3"),
    ("bias", f"a: f32[m, k]; b: f32[k, n]; c: f32[n]; out y: f32[m, n] = matmul(a, b) + c; math tf32; {GEMM}"),
]


def spec_of(body):
    return body if body.startswith("kernel ") else "kernel k {\n" + body.replace("; ", "\n") + "\n}"


@np.errstate(all="ignore")
def operands_and_answers(body):
    (problem,) = load_text(spec_of(body)).problems
    program, sizes = problem.program, problem.sizes
    bits = make_inputs(np, program, sizes, problem.scalars, "normal", problem.contents)
    reference = Reference(np, program, sizes, problem.scalars, bits)
    answers = [
        convert(torch.tensor(reference.value(node, {}).aligned(tensor.dims).exact), tensor.dtype)
        for node, tensor in zip(program.results, program.outputs, strict=True)
    ]
    tensors = {name: torch.tensor(x).view(torch_dtype(program.tensors[name].dtype)) for name, x in bits.items()}
    for name, dense in tensors.items():
        strides = [stride(sizes) for stride in program.tensors[name].strides]
        tensors[name] = torch.empty_strided(dense.shape, strides, dtype=dense.dtype).copy_(dense)
    return problem, prepared(program, sizes, tensors), answers


@pytest.mark.parametrize(("calls", "body"), CASES)
def test_a_peer_agrees_with_the_reference(calls, body):
    problem, tensors, answers = operands_and_answers(body)
    program, sample = problem.program, {name: tensor.clone() for name, tensor in tensors.items()}
    whole, *others = peers_of(program, problem.sizes, problem.scalars, sample, modes=())
    assert whole.calls == calls
    assert all(peer.role == "bare" or peer.name == "torch._int_mm" for peer in others)
    results = whole.run(tensors)
    assert [x.shape for x in results] == [x.shape for x in answers]
    assert agreement.difference(program, answers, results) <= agreement.tolerance(program)


def without_inductor(compiler, trace, mode, **options):
    assert mode in torch._inductor.list_mode_options()
    return compiler(trace, backend="aot_eager", **options)


@pytest.mark.parametrize("index", [3, 5, 7, 11, 12, 14, -1])
def test_the_compiler_is_given_a_trace_of_the_same_work(index, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(without_inductor, torch.compile))
    problem, tensors, answers = operands_and_answers(CASES[index][1])
    program, sample = problem.program, {name: tensor.clone() for name, tensor in tensors.items()}
    *_, default, peer = peers_of(program, problem.sizes, problem.scalars, sample, modes=COMPILER_MODES)
    assert (default.name, default.calls, peer.calls) == ("torch.compile", "default", "max-autotune-no-cudagraphs")
    assert agreement.difference(program, answers, peer.run(tensors)) <= agreement.tolerance(program)


@pytest.fixture
def library(monkeypatch):
    fake = FakeCublasLt()
    monkeypatch.setattr(cublaslt, "_library", lambda: fake)
    monkeypatch.setattr(cublaslt, "_handle", lambda: None)
    monkeypatch.setattr(cublaslt, "_winners", {})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    return fake


def later_is_faster(contenders):
    for calls in contenders:
        for call in calls:
            call()
    return [-index for index in range(len(contenders))]


def tried(body):
    problem, tensors, _ = operands_and_answers(body)
    heats = cublaslt.Heats(2, later_is_faster)
    return list(peers_of(problem.program, problem.sizes, problem.scalars, tensors, (), heats))


@pytest.mark.parametrize(("fused", "body"), DIRECT)
def test_the_direct_call_agrees_with_the_reference(library, fused, body):
    direct = tried(body)[1]
    assert direct.calls == "cublasLtMatmul" + f" with {fused}" * bool(fused)
    problem, tensors, answers = operands_and_answers(body)
    library.launched.clear()
    assert agreement.difference(problem.program, answers, direct.run(tensors)) <= agreement.tolerance(problem.program)
    assert library.launched[-1] == 2  # the fastest
    assert library.workspaces == {32 << 20}


def test_strides_that_are_no_gemms_are_left_to_pytorch(library):
    (peer,) = tried(f"a: f32[m stride 80, k stride 2]; b: f32[k, n]; out y: f32[m, n] = matmul(a, b); {GEMM}")
    assert (peer.calls, library.launched) == ("mm", [])


def test_a_contender_that_refuses_is_passed_over(library):
    library.refused = {0, 1, 2}
    peers = tried(f"{LINEAR}; {GEMM}")
    assert [type(peer) for peer in peers] == [Peer, Refusal, Peer, Refusal]
    assert peers[1] == Refusal("cublasLtMatmul", "whole", "cuBLASLt has no algorithm for it")


def raising(error):
    def call(*args, **kwargs):
        raise error

    return call


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_peer_that_lacks_memory_asks_for_the_whole_card(monkeypatch, error):
    """The build runs a task again, with no other worker on the card, when it ends in `OutOfMemory`."""
    monkeypatch.setattr(torch, "mm", raising(error))
    card = Gpu.__new__(Gpu)
    card.name = "card"
    monkeypatch.setattr(measure, "open_device", lambda kind: card)
    monkeypatch.setattr(measure, "shared_stream", lambda gpu: contextlib.nullcontext())
    monkeypatch.setattr(measure, "_race", lambda *_: tried(CASES[0][1]))
    check = SimpleNamespace(device="gpu", program=operands_and_answers(CASES[0][1])[0].program)
    with pytest.raises(OutOfMemory, match=f"^{NO_PEER}"):
        measure.race_peers(check, modes=())


def test_a_peer_that_errs_in_the_race_takes_the_blame():
    call = measure._holding(Peer("cuDNN", "whole", "conv", raising(RuntimeError("no capture\nmore"))), {})
    with pytest.raises(Failure, match=f"^{NO_PEER}cuDNN broke the race: no capture$"):
        call()


def test_cudnn_tries_all_of_its_plans():
    configure(operands_and_answers(CASES[0][1])[0].program)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit) == (True, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("body", [body for _, body in CASES + DIRECT])
def test_every_peer_agrees_on_the_gpu(body):
    problem, tensors, answers = operands_and_answers(body)
    program, gpu = problem.program, open_device("gpu")

    def operands():
        return {name: x.new_empty_strided(x.shape, x.stride(), device="cuda").copy_(x) for name, x in tensors.items()}

    configure(program)
    with measure.shared_stream(gpu):
        answers = [answer.cuda() for answer in answers]
        peers = list(peers_of(program, problem.sizes, problem.scalars, operands(), (), measure.heats_on(gpu, 2)))
        assert [peer for peer in peers if isinstance(peer, Refusal)] == []
        for peer in peers:
            if peer.role == "whole":
                difference = agreement.difference(program, answers, peer.run(operands()))
                assert difference <= agreement.tolerance(program), peer.calls


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "body", "calls"),
    [
        (
            [],
            f"{AB}; c: f16[n]; out y: f16[m, n] = matmul(a, b) + c + old(y); size m=512, n=256, k=1024; "
            "size m=4096, n=1, k=256",
            "cublasLtMatmul with a matrix and bias",
        ),
        (
            ["--compile"],
            "x: f16[t, d]; out y: f16[t, d] = softmax(x over d); size t=64, d=96",
            "max-autotune-no-cudagraphs",
        ),
    ],
    ids=["direct", "compiled"],
)
def test_the_command_races_on_the_gpu(tmp_path, options, body, calls):
    (tmp_path / "k.kgen").write_text(spec_of(body))
    places = [tmp_path / "k.kgen", "--out", tmp_path / "generated", "--json", tmp_path / "results.json"]
    command = [sys.executable, "-m", "kgen", "bench", "--no-edges", *places, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "leaked" not in done.stderr
    for row in json.loads((tmp_path / "results.json").read_text())["problems"]:
        assert (row["reason"], row["refusals"]) == (None, [])
        (peer,) = (peer for peer in row["peers"] if peer["calls"] == calls)
        assert peer["agrees"] and peer["time_us"] > 0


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

    peer = next(peers_of(problem.program, problem.sizes, problem.scalars, tensors, modes=()))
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


FP8 = "x: f8e4m3[m, k]; w: f8e4m3[n, k]; math fp8; size m=32, n=256, k=512"
QUANTISED = {
    "_int_mm": "x: s8[m, k]; w: s8[n, k]; out y: s32[m, n] = matmul(x, w); size m=24, n=16, k=64",
    "_scaled_mm": f"{FP8}; xs: f32[m]; ws: f32[n]; out y: bf16[m, n] = matmul(x, w) * xs * ws",
    "_weight_int4pack_mm": """x: bf16[m, (kg, ki=64)]; w: u4[n, (kg, ki)]; z: u4[n, kg]; s: bf16[n, kg]
      out y: bf16[m, n] = matmul(x, bf16((w - z) * s)); size m=3, n=64, kg=4""",
    "dense weights": """x: f16[m, (kg, k0=8)]; w: s32[kg, n]; s: f16[n, kg]
      out y: f16[m, n] = matmul(x, f16(bit_and(shift_right(w, 4 * index(k0)), 15) * s)); size m=3, n=8, kg=4""",
}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("call", QUANTISED)
def test_quantised_peers_agree_with_the_reference(call, place):
    problem, tensors, answers = operands_and_answers(QUANTISED[call])
    program, tensors = problem.program, {name: x.to(place) for name, x in tensors.items()}
    peers = [x for x in peers_of(program, problem.sizes, problem.scalars, tensors, ()) if x.role == "whole"]
    assert any(isinstance(peer, Peer) and peer.prepares and call in peer.calls for peer in peers), peers
    for peer in peers:
        results = [x.cpu() for x in peer.run(tensors)]
        assert agreement.difference(program, answers, results) <= agreement.tolerance(program), peer.calls
