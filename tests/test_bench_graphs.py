"""The peers of graphs with positions, several products and attention, on PyTorch's CPU build."""

import functools

import pytest

torch = pytest.importorskip("torch")

from test_bench_peers import later_is_faster, library, operands_and_answers, spec_of, without_inductor  # noqa: E402, F401

from kgen.bench import agreement, attention, cublaslt  # noqa: E402
from kgen.bench.eager import Eager  # noqa: E402
from kgen.bench.peers import Refusal, configure, peers_of, plain_rules  # noqa: E402
from kgen.gradient.backward import gradient  # noqa: E402
from kgen.lang.printer import print_kernels  # noqa: E402
from kgen.sources import load_text  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

TABLE = "x: f16[v, d]; at: s32[t]; size v=9, d=8, t=5"
SENT = "x: f16[t, d]; at: s32[t]; size v=9, d=8, t=3"
ROW = "x: f32[m, n]; size m=3, n=12"
IMAGE = "size n=2, h=7, w=8, c=3, r=3, s=3, stride=2, pad=1"
TAPS = "over h, w to p, q, r, s"
NHWC, POOLED = "x: f32[n, h, w, c]", "out y: f32[n, p, q, c]"
# The calls of each peer that does all the work, and the kernel.
INDICES = [
    (["embedding", "index"], f"{TABLE}; out y: f16[t, d] = x[v=at]"),
    (["embedding", "index"], f"{TABLE}, at=(0, -1, 9, 3, 3); out y: f16[t, d] = x[v=at]"),
    (["index_select", "index"], f"{TABLE}; out y: f16[v, t] = x[d=at]"),
    (["gather", "index"], "x: f32[t, e]; at: s32[t, r]; out y: f32[t, r] = x[e=at]; size t=4, e=6, r=3"),
    (["index", "index"], f"{TABLE}; out y: f16[t] = x[v=at, d=index(t) % 3]"),
    ([""], f"{ROW}, j=4; out y: f32[j] = x[m=1, n=2 * index(j) + 3]"),
    (["pad, flip"], f"{ROW}, j=9; out y: f32[m, j] = x[n=13 - 2 * index(j)]"),
    (["index_select", "index", "interpolate"], f"{ROW}, j=24; out y: f32[m, j] = x[n=index(j) // 2]"),
    (["cat"], f"{ROW}, j=2; z: f32[j]; out y: f32[m, k] = concat(x, z, x * 2 over n, j, n to k)"),
    (
        ["flip", "rotate_half"],
        "x: bf16[t, h, (half=2, r)]; pos: s32[t]; let angle = pos * pow(100, -index(r) / size(r)); "
        "let other = x[half = 1 - index(half)] * (2 * index(half) - 1); "
        "out y: bf16[t, h, (half, r)] = x * cos(angle) + other * sin(angle); size t=5, h=2, r=4",
    ),
    (["index_copy_", "index_put_"], f"{SENT}; out y: f16[v, d] = scatter(old(y), x, at over t to v)"),
    (["index_copy_", "index_put_"], f"{SENT}, at=(9, 2, -1); out y: f16[d, v] = scatter(7, x, at over t to v)"),
    (["scatter_"], f"{SENT}; out y: f16[v, d] = scatter(0, x, (at + index(d)) % size(v) over t to v)"),
    (
        ["index_add_", "embedding_dense_backward"],
        f"{SENT}, at=(4, 1, 4); out y: f32[v, d] = scatter_sum(x, at over t to v)",
    ),
    (["index_add_"], f"{SENT}; out y: f16[v, d] = old(y) + scatter_sum(x, at over t to v)"),
    (["max_pool2d"], f"{NHWC}; {POOLED} = max(window(x, -inf {TAPS}) over r, s); {IMAGE}"),
    (["max_pool2d"], f"{NHWC}; {POOLED} = max(window(x, 0 {TAPS}) over r, s); {IMAGE}"),
    (["avg_pool2d"], f"x: f32[n, c, h, w]; out y: f32[n, c, p, q] = mean(window(x, 0 {TAPS}) over r, s); {IMAGE}"),
    (["unfold"], f"{NHWC}; {POOLED} = var(window(x, 1 {TAPS}) over r, s); {IMAGE}, dilation=2"),
    (["cumsum"], f"{ROW}; out y: f32[m, n] = cumsum(x over n)"),
    (["topk"], f"{ROW}, r=4; out i: s32[m, r] = argtopk(round(x) over n to r)"),
    (["topk"], f"{ROW}, r=4; out i: s32[m, r] = argtopk(x over n to r); out y: f32[m, r] = softmax(x[n=i] over r)"),
    (["searchsorted"], "e: s32[g]; out y: s32[t] = segment(e over g to t); size g=4, t=9, e=(2, 1, 5, 7)"),
    *(
        ([""], f"{ROW}; out y: f32[{dims}] = {name}(x over n where index(n) < 5 * index(m) + {least})")
        for name, dims, least in [("softmax", "m, n", 0), ("sum", "m", 0), ("var", "m", 1), ("argmin", "m", 1)]
    ),
    (
        ["mm, gather", "mm, index", "mm, cross_entropy"],
        f"{TABLE}; h: f16[t, d]; let z = matmul(h, x over d); out y: f32[t] = logsumexp(z over v) - z[v=at]",
    ),
    (
        ["mm"],
        "x: f16[t, c]; a: f16[f, c]; b: f16[f, c]; w: f16[o, f]; size t=5, c=8, f=12, o=8; "
        "out y: f16[t, o] = matmul(f16(silu(matmul(x, a over c)) * matmul(x, b over c)), w over f)",
    ),
    (
        ["conv"],
        f"{NHWC}; f: f32[k, r, s, c]; g: f32[o, r, s, k]; size n=2, h=5, w=6, c=4, k=3, r=3, s=3; "
        "let a = relu(conv(x, f, pad=1 over r, s, c to p, q)); "
        "out y: f32[n, u, v, o] = relu(conv(a, g, pad=1) + x[h to u, w to v, c to o])",
    ),
]

QKV = "q: bf16[b, i, (g, u), d]; k: bf16[b, j, g, d]; v: bf16[b, j, g, e]; size b=2, i=6, j=6, g=2, u=2, d=16, e=16"
FLASH, FLEX, UNFUSED = "Flash attention", "FlexAttention", "PyTorch"
CAUSAL = "index(j) <= index(i)"


def attending(weights, more=""):
    scores = "let s = matmul(q, k over d) * rsqrt(size(d))"
    return f"{QKV}; {scores}; out o: bf16[b, i, (g, u), e] = matmul(bf16({weights}), v over j); {more}"


ATTENTION = [
    ([FLASH, UNFUSED], attending("softmax(s over j)")),
    ([FLASH, UNFUSED], attending(f"softmax(where({CAUSAL}, s, -inf) over j)")),
    ([FLASH, FLEX, UNFUSED], attending(f"softmax(where({CAUSAL} and index(i) - index(j) < 3, s, -inf) over j)")),
    ([FLASH, FLEX, UNFUSED], attending("softmax(s + mask over j)", "mask: bf16[b, j]")),
    ([FLEX, UNFUSED], attending(f"softmax(2 * tanh(s / 2) over j where {CAUSAL})")),
    (
        [FLEX, UNFUSED, UNFUSED],
        attending("softmax(tanh(s) - exp2(-index(g) - index(u)) * index(j) + t[n=index(i) - index(j)] over j)")
        + "t: f32[g, n=4]",
    ),
    (
        [FLASH, FLEX, UNFUSED],
        attending("softmax(s over j where segment(z over n to i) == segment(z over n to j))", "z: s32[b, n=3]"),
    ),
    ([FLASH, FLEX, UNFUSED], attending("softmax(s over j)", "out l: f32[b, g, u, i] = logsumexp(s over j)")),
    (
        [FLASH, FLASH, UNFUSED, UNFUSED],
        "q: f16[b, (g, u), d]; k: f16[p, z, g, d]; v: f16[p, z, g, e]; at: s32[b, n]; length: s32[b]; "
        "let w = softmax(matmul(q, k[p=at] over d) over n, z where index(n) * size(z) + index(z) < length); "
        "out o: f16[b, (g, u), e] = matmul(f16(w), v[p=at] over n, z); "
        "size b=2, n=3, z=4, p=7, g=2, u=3, d=8, e=8, length=12",
    ),
]


def checked_peers(body, modes=(), heats=None, place="cpu"):
    problem, tensors, answers = operands_and_answers(body)
    tensors, answers = {name: x.to(place) for name, x in tensors.items()}, [x.to(place) for x in answers]
    program, arguments = problem.program, (problem.program, problem.sizes, problem.scalars)

    def fresh():
        return {name: tensor.clone() for name, tensor in tensors.items()}

    configure(program)
    peers = [peer for peer in peers_of(*arguments, fresh(), modes, heats) if peer.role != "bare"]
    assert [peer for peer in peers if isinstance(peer, Refusal)] == [], peers
    untied = functools.partial(agreement.untied, Eager(*arguments, tensors, plain_rules()))
    for peer in peers:
        results = peer.run(fresh())
        assert [x.shape for x in results] == [x.shape for x in answers]
        assert agreement.difference(program, untied(answers), untied(results)) <= agreement.tolerance(program), peer
    return peers


@pytest.fixture
def uncompiled(monkeypatch):
    """FlexAttention also runs as it is, slowly. Its compiler for the CPU takes a minute."""
    monkeypatch.setattr(torch, "compile", functools.partial(without_inductor, torch.compile))


@pytest.mark.parametrize(("calls", "body"), INDICES)
def test_each_operator_is_pytorchs_own(calls, body):
    assert [peer.calls for peer in checked_peers(body)] == calls


@pytest.mark.parametrize("index", [1, 9, 10, 15, 21, -3])
def test_the_compiler_gets_the_same_work(uncompiled, index):
    assert checked_peers(INDICES[index][1], ["default"])[-1].name == "torch.compile"


SORTED = "x: bf16[t, k]; ends: s32[e]; let g = segment(ends over e to t); size t=24, e=3, n=16, k=8"
GROUPED = [
    f"{SORTED}, ends=(9, 2, 20); w: bf16[e, n, k]; b: f32[e]; out y: bf16[t, n] = matmul(x, w[e=g] over k) + b[e=g]",
    f"{SORTED}; w: s8[e, k, n]; s: bf16[e, n]; out y: bf16[t, n] = matmul(x, bf16(w[e=g] * s[e=g]) over k)",
    f"{SORTED}, ends=(8, 8, 24); z: bf16[t, n]; let own = g == index(e); "
    "out y: bf16[e, n, k] = matmul(where(own, z, 0), where(own, x, 0) over t)",
    "x: bf16[t, c]; at: s32[t, r]; weight: f32[t, r]; up: bf16[e, two=2, f, c]; down: bf16[e, o, f]; b: bf16[e, o]; "
    "let z = matmul(x, up[e=at] over c); let h = bf16(silu(z[two=0]) * z[two=1]); size t=5, r=2, e=3, c=8, f=8, o=16; "
    "out y: bf16[t, o] = sum(weight * bf16(matmul(h, down[e=at] over f) + b[e=at]) over r)",
]


@pytest.mark.parametrize("body", GROUPED)
def test_products_in_groups_race_grouped_mm(uncompiled, body):
    first, *_, last = checked_peers(body, ["default"] * ("weight" in body))
    assert (first.name, last.name == "torch.compile") == ("torch._grouped_mm", "weight" in body)


@pytest.mark.parametrize(("names", "body"), ATTENTION)
def test_attention_is_raced_by_all_that_can_do_it(uncompiled, names, body):
    assert [peer.name for peer in checked_peers(body)] == names


def gradient_of(body):
    return print_kernels([gradient(load_text(spec_of(body)).problems[0].program).kernel])


def test_the_gradient_of_attention_is_raced_against_both_passes():
    peers = checked_peers(gradient_of(ATTENTION[1][1]))
    assert [peer.calls for peer in peers] == [f"{FLASH}, autograd", "einsum, autograd"]


@pytest.mark.gpu
def test_flex_attention_has_a_backward_pass_on_the_gpu():
    peers = checked_peers(gradient_of(ATTENTION[4][1]), place="cuda")
    assert [peer.name for peer in peers] == [FLEX, UNFUSED, UNFUSED]  # on cuBLAS, and on cuBLASLt


@pytest.mark.usefixtures("library")
def test_each_of_several_products_goes_to_cublaslt():
    peers = checked_peers(INDICES[-2][1], heats=cublaslt.Heats(2, later_is_faster))
    assert [peer.calls for peer in peers] == ["mm", "cublasLtMatmul"]


@pytest.mark.gpu
@pytest.mark.parametrize("body", [body for _, body in INDICES + ATTENTION[:2]])
def test_every_peer_agrees_on_the_gpu(body):
    assert checked_peers(body, place="cuda")


def test_many_scores_are_never_held(monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 10)
    assert [peer.name for peer in checked_peers(ATTENTION[1][1])] == [FLASH]


def operators(body):
    """Those that the first peer runs, views apart, once it has run before."""
    problem, tensors, _ = operands_and_answers(body)
    peer, made = next(peers_of(problem.program, problem.sizes, problem.scalars, tensors, ())), []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            made.extend([] if function.is_view else [function.__name__.split(".")[0]])
            return function(*args, **kwargs or {})

    with Recorder():
        peer.run(tensors)
    return [name for name in made if name not in ("promote_types", "new_empty", "_unsafe_view")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (INDICES[0][1], ["embedding"]),
        (INDICES[10][1], ["index_copy_"]),
        (INDICES[14][1], ["index_add_"]),
        (INDICES[15][1], ["max_pool2d_with_indices"]),
        (INDICES[21][1], ["topk", "_softmax"]),
        (INDICES[-1][1], ["convolution", "relu", "convolution", "add", "relu"]),
        (ATTENTION[1][1], ["_scaled_dot_product_flash_attention_for_cpu"]),
    ],
)
def test_a_peer_does_nothing_that_the_timed_data_does_not_need(body, expected):
    assert operators(body) == expected
