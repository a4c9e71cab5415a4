"""The fused gradients of attention and of a loss: that they fuse, hold no scores, and are right at their edges."""

import math
import random

import numpy as np
import pytest
import support
from support import commit
from test_attention import CAUSAL, VARIANTS, attention, engines

import kgen
from kgen.check import reference
from kgen.check.edges import edge_sizes
from kgen.check.inputs import make_inputs
from kgen.check.validate import validate
from kgen.engines.attention import claims
from kgen.engines.shapes import SHAPES
from kgen.gradient.backward import gradient, origin
from kgen.gradient.saving import saving, worth_storing
from kgen.partition.search import choose
from kgen.plan import plan_values
from kgen.runtime.gpu import Gpu
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET, target_named
from kgen.toolchain.binary import compile_instance

HOPPER, PORTABLE = {"engine": "weighted", "fuse": "yes"}, {"engine": "weighted_portable", "fuse": "yes"}
LOSS = """kernel loss {{
  x: bf16[t, c]; w: bf16[{layout}]; label: s32[t]
  let z = matmul(x, w over c)
  out y: f32[t] = logsumexp(z over v) - z[v=label]
  size {sizes}
}}"""


def chosen(text, pins, target="sm_90a", wanted=("q", "k", "v")):
    (problem,) = load_text(text).problems
    program = gradient(problem.program, wanted)
    return problem, program, choose(program, problem.sizes, target_named(target), pins, tuned=False)


def check(device, text, pins, target="sm_90a", edges=False, wanted=("q", "k", "v")):
    """The regions of the pinned engine. The others are tested elsewhere, and a GPU runs them here too."""
    problem, program, choice = chosen(text, pins, target, wanted)
    parts = [part for part in choice.parts if part.instance.engine == pins["engine"]]
    assert {tensor.name for part in parts for tensor in part.region.program.outputs} == {f"d{x}" for x in wanted}
    for part in parts:
        if not support.only_emulated:
            compile_instance(part.instance)
        own = part.region.program
        for sizes in (problem.sizes, *(edge_sizes(own, part.plan, problem.sizes) if edges else ())):
            validate(device, own, part.alone, sizes, problem.scalars)
    if device.kind == "gpu":
        validate(device, program, choice, problem.sizes, problem.scalars)
    return parts


def variant(name, sizes="b=1, i=70, j=75, g=1, u=2, d=16, e=16"):
    parts = dict(VARIANTS[name])
    parts["more"], _, more = parts.get("more", "").partition("; size")
    return attention(f"{sizes}{more and ','}{more}", **parts)


def shared_by_a_batch(shared):
    q, k, v = ("" if name == shared else "b, " for name in "qkv")
    return f"""kernel attention {{ q: bf16[{q}i, d]; k: bf16[{k}j, d]; v: bf16[{v}j, e]
      out o: bf16[b, i, e] = matmul(bf16(softmax(matmul(q, k over d) over j)), v over j)
      size b=2, i=16384, j=16384, d=64, e=64 }}"""


def test_hopper_at_its_edges(device):
    text = attention("b=1, i=70, j=70, g=1, u=2, d=16, e=24", keep=CAUSAL)
    assert (
        len(
            check(
                device,
                text,
                HOPPER | {"tile": (128, 16), "queries": "shared", "split": 1},
                edges=True,
                wanted=("k", "v"),
            )
        )
        == 1
    )


def test_a_variant(device):
    """The commit draws one, with a kernel and a chip for it. A GPU runs all."""
    draw = random.Random(commit())
    ways = [
        (HOPPER | {"tile": (64, 16), "queries": "registers", "split": 2}, "sm_90a"),
        (PORTABLE | {"tile": (16, 16), "split": 2}, "sm_80"),
    ]
    if device.kind != "gpu":
        ways = [draw.choice([*ways, (ways[1][0], draw.choice(["gfx942", "gfx1100", "gfx1201"]))])]
    for name in VARIANTS if device.kind == "gpu" else [draw.choice(list(VARIANTS))]:
        for pins, target in ways:
            check(device, variant(name), pins, target)


def test_a_head_that_no_tile_holds_is_cut_up(device):
    text = attention("b=1, i=20, j=20, g=1, u=2, d=40, e=20", keep=CAUSAL, dtype="f32")
    check(device, text, PORTABLE | {"tile": (16, 16), "channels": (16, 16), "split": 1}, wanted=("k", "v"))


@pytest.mark.gpu
@pytest.mark.parametrize("head", [40, 64, 96, 128, 256])
@pytest.mark.parametrize("keep", ["", CAUSAL])
def test_the_schedules_that_long_sequences_get(head, keep):
    text = attention(f"b=2, i=2100, j=2100, g=4, u=2, d={head}, e={head}", keep=keep)
    check(Gpu(), text, {"engine": "weighted"}, edges=True)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (variant("sink", "b=1, i=16384, j=16384, g=1, u=2, d=64, e=64"), "sm_90a"),
        (attention("b=1, i=16384, j=16384, g=2, u=1, d=256, e=256", dtype="f64"), "gfx942"),
        *((shared_by_a_batch(name), "sm_90a") for name in "qkv"),
    ],
    ids=["sink", "f64", "one q", "one k", "one v"],
)
def test_long_sequences_never_store_their_scores(text, target):
    problem, _, choice = chosen(text, {}, target)
    assert choice.workspace_bytes(plan_values(problem.sizes, 132, {})) < 16384**2 * 2


def test_a_recorded_call_saves_its_result_and_its_logsumexp():
    (problem,) = load_text(attention("b=1, i=2048, j=2048, g=4, u=2, d=128, e=128", keep=CAUSAL)).problems
    kept = saving(problem.program, "qkv", worth_storing(problem.program, problem.sizes, DEFAULT_TARGET))
    assert [(x.dtype.name, x.dims) for x in kept.forward.outputs[1:]] == [("f32", ("b", "i", "g", "u"))]
    backward = kept.backward("qkv", ["o"])
    assert backward.loaded == {"q", "k", "v", "do", "o", "saved0"}
    assert engines(choose(kept.forward, problem.sizes, DEFAULT_TARGET, {}, tuned=False)) == ["flash"]
    choice = choose(backward, problem.sizes, DEFAULT_TARGET, {}, tuned=False)
    assert engines(choice) == ["reduce", "weighted", "weighted"]
    assert compile_instance(choice.parts[2].instance).spill_bytes == 0


def test_a_recorded_call_against_autograd_in_f64(monkeypatch):
    """The first queries have no key, and the logsumexp has a gradient of its own."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(claims, "_MOST_STORED_SCORES", 0)
    monkeypatch.setattr(claims, "_MOST_GROWTH", 0)
    more = f"let t = 5 * tanh(s / 5); sink: f64[(g, u)]; let lse = logsumexp(t over j where {CAUSAL})"
    text = attention("b=1", logit="t", keep=CAUSAL, more=more, dtype="f64", result="a * sigmoid(lse - sink)")
    torch.manual_seed(0)
    shapes = (1, 21, 4, 8), (1, 18, 2, 8), (1, 18, 2, 6), (4,)
    q, k, v, sink = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ours = kgen.loads(text.replace("size b=1", ""))["attention"](*inputs)
    logits = 5 * torch.tanh(torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) / math.sqrt(8) / 5)
    logits = logits.masked_fill(~torch.ones(21, 18, dtype=torch.bool).tril(-3), -math.inf)
    weights = torch.cat([logits, sink.view(1, 4, 1, 1).expand(1, 4, 21, 1)], -1).softmax(-1)[..., :-1]
    theirs = torch.einsum("bhij,bjhe->bihe", weights, v.repeat_interleave(2, 2))
    g = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(o, inputs, g) for o in (ours, theirs)), rtol=1e-10, atol=1e-12)


def test_a_loss_in_strips(device, monkeypatch):
    monkeypatch.setattr(claims, "MOST_STORED_WEIGHTS", 0)
    monkeypatch.delitem(SHAPES, "weighted")  # which is quicker at this size
    text = LOSS.format(layout=random.Random(commit()).choice(["v, c", "c, v"]), sizes="t=20, c=264, v=421")
    (part,) = check(device, text, {"engine": "strips", "strips": 3}, "sm_80", wanted=("x", "w"))
    assert len(part.plan.launches) >= 10


def test_a_loss_never_holds_all_its_logits():
    problem, _, choice = chosen(LOSS.format(layout="v, c", sizes="t=8192, c=4096, v=128256"), {}, wanted=())
    assert engines(choice) == ["wgmma", "strips"]
    assert choice.workspace_bytes(plan_values(problem.sizes, 132, {})) < 8192 * 128256 // 3
    kept = saving(problem.program, "xw", worth_storing(problem.program, problem.sizes, DEFAULT_TARGET))
    assert [tensor.dims for tensor in kept.forward.outputs] == [("t",), ("t",)]


def test_the_reference_holds_few_scores_at_once(monkeypatch):
    (problem,) = load_text(attention("b=1, i=40, j=40, g=1, u=2, d=2, e=2", keep=CAUSAL)).problems
    program, sizes, largest = gradient(problem.program, ["k"]), problem.sizes, []

    def measured(node, value):
        largest.append(value.exact.size)
        return value

    tensors, (node,) = make_inputs(np, program, sizes, {}, "normal"), program.results
    with np.errstate(all="ignore"):
        whole = reference.Reference(np, program, sizes, {}, tensors).value(node.args[0], {})
        monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 400)
        judge = reference.Reference(np, program, sizes, {}, tensors, alter=measured)
        for window in judge.windows(node.dims):
            piece, place = judge.value(node.args[0], window), tuple(map(window.get, node.dims))
            np.testing.assert_allclose(piece.exact, whole.exact[place])
            np.testing.assert_allclose(piece.slack.worst, whole.slack.worst[place])
    assert max(largest) <= 4 * 400


def test_a_gradient_is_known_by_its_graph_and_not_by_its_name():
    (problem,) = load_text(attention("b=1, i=4, j=4, g=1, u=2, d=2, e=2")).problems
    assert origin(gradient(problem.program, ["k"])).results == problem.program.results
    (other,) = load_text(
        "kernel k_grad { x: f32[n]; dy: f32[n]; let y = x * x; out dx: f32[n] = y + dy; size n=2 }"
    ).problems
    assert origin(other.program) is None


def test_weights_of_an_odd_width_stay_in_registers():
    (problem,) = load_text(attention("b=1, i=384, j=384, g=4, u=1, d=64, e=64")).problems
    pins = {"engine": "weighted", "tile": (128, 96)}
    choice = choose(gradient(problem.program), problem.sizes, DEFAULT_TARGET, pins, tuned=False)
    assert compile_instance(choice.parts[2].instance).spill_bytes == 0
