"""Products in groups: sorted rows, rows that choose, sums over groups, and whole layers of experts."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, check, choices, compute

import kgen
from kgen.check.advice import advice
from kgen.check.data import decode, encode
from kgen.check.floor import work_of
from kgen.check.inputs import make_inputs
from kgen.check.reference import Reference
from kgen.errors import Unsupported
from kgen.gradient.backward import gradient
from kgen.partition.search import choose
from kgen.sources import load_text
from kgen.tables.dtypes import BF16
from kgen.tables.targets import DEFAULT_TARGET

MODELS = (ROOT / "specs/llm/experts.kgen").read_text()
SMALL = (ROOT / "tools/templates.kgen").read_text()
LARGEST = 2**31 - 1
# Of 5 groups in 200 rows.
ENDS = [
    (0, 0, 0, 0, 0),
    (0, 0, 200, 200, 200),
    (1, 16, 33, 160, 200),
    (64, 64, 193, 193, 199),
    (90, 20, -7, 120, 100),
    (-LARGEST, 17, 201, LARGEST, 3),
]


def kernel(name, text=SMALL, **lines):
    """With its `size` line, or all of its `schedule` lines, replaced."""
    found = re.search(rf"(?ms)^kernel {name} .*?^}}", text)[0]
    for word, line in lines.items():
        found = re.sub(rf"  {word} .*\n", "", found).removesuffix("}") + f"  {word} {line}\n" * bool(line) + "}"
    return found + "\n"


@functools.cache
def instances(name, target="sm_90a"):
    return choices(kernel(name) if target == "sm_90a" else kernel(name, schedule="tile=32x32x32, split=1"), target)


def whole(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(float)


def rounded(x):
    return decode(np, encode(x, BF16), BF16)


def groups_of(ends, rows=200):
    return np.searchsorted(np.maximum.accumulate(ends), np.arange(rows), side="right")


@pytest.mark.parametrize("ends", ENDS)
def test_a_row_has_its_groups_weights_or_none(device, ends):
    x, w, bias, group = whole(200, 136), whole(5, 40, 136), whole(5, 40), groups_of(ends)
    expected = np.zeros((200, 40))
    for own in range(5):
        expected[group == own] = x[group == own] @ w[own].T + bias[own]
    x[group == 5], w[~np.isin(range(5), group)] = np.nan, np.nan
    for problem, choice in instances("grouped") + instances("grouped", "gfx942") * (device.kind != "gpu"):
        assert len(choice.launches) == 1
        assert np.array_equal(compute(device, problem, choice, x=x, w=w, ends=ends, bias=bias)["y"], rounded(expected))


@pytest.mark.parametrize("ends", ENDS)
def test_a_group_sums_its_own_rows_and_no_others(device, ends):
    x, dy, group = whole(200, 40), whole(200, 72), groups_of(ends)
    x[group % 3 == 2] = dy[group % 3 == 2] = np.nan
    expected = np.stack([dy[group == own].T @ x[group == own] for own in range(5)])
    ((problem, choice),) = instances("summed_by_group")
    assert len(choice.launches) == 1
    found = compute(device, problem, choice, x=x, dy=dy, ends=ends)["dw"]
    assert np.array_equal(found, rounded(expected), equal_nan=True)


@pytest.mark.parametrize("chosen", [[-1], [2], [0, 1, 2, 3, -1, LARGEST, 1]])
def test_a_choice_outside_gives_zeros(device, chosen):
    x, w, choice = whole(9, 200), whole(3, 72, 200), np.resize(chosen, (9, 2))
    expected = np.einsum("tk,trnk->trn", x, w[choice % 3]) * np.isin(choice, range(3))[..., None]
    assert [len(plan.launches) for _, plan in instances("routed")] == [3, 1]
    for problem, plan in instances("routed"):
        assert np.array_equal(compute(device, problem, plan, x=x, w=w, expert=choice)["y"], rounded(expected))


def test_an_epilogue_sees_the_choice_as_it_was_before_the_sort(device):
    text = kernel("routed", schedule="engine=mma, tile=32x32x32, stages=1, sort=yes")
    check(device, text.replace("over k)", "over k) + (expert >= 0)"), edges=False)


def test_a_layer_of_mxfp4_experts_is_right(device):
    schedule = "engine=wgmma, loader=widen, tile=64x8x64, stages=2, split=1, gather=yes, sort=yes, fuse=yes"
    text = kernel("gpt_oss_experts", MODELS, size="t=7, r=2, e=3, cg=3, fg=2, o=24", schedule=schedule)
    (choice,) = check(device, text, edges=False)
    assert len(choice.launches) == 4


@pytest.mark.parametrize(("name", "target"), [("qwen3_experts", "sm_90a"), ("mixtral_experts", "gfx942")])
def test_a_layer_sorts_once_and_copies_nothing(name, target):
    ((_, choice),) = choices(kernel(name, MODELS), target)
    kinds = [instance.label.split("_")[0] for instance, _ in choice.launches]
    assert kinds == ["count", "grouped", "grouped", "reduce"]


def test_rows_that_depend_on_their_group_are_stored_first():
    ((_, choice),) = choices(kernel("grouped", schedule="").replace("matmul(x,", "matmul(bf16(x * group),"))
    assert [instance.label.split("_")[0] for instance, _ in choice.launches] == ["reduce", "elementwise", "grouped"]


def test_only_rows_that_choose_can_be_sorted():
    with pytest.raises(Unsupported, match="no product here has rows that choose"):
        choices(kernel("grouped", schedule="sort=yes"))


def test_the_gradient_is_two_products_in_groups():
    (problem,) = load_text(kernel("grouped", size="t=4096, e=64, n=512, k=1024", schedule="")).problems
    forward = work_of(problem.program, problem.sizes, DEFAULT_TARGET)
    backward = replace(problem, program=gradient(problem.program, ["x", "w"]))
    choice = choose(backward.program, backward.sizes, DEFAULT_TARGET, {}, tuned=False)
    assert [instance.label.split("_")[0] for instance, _ in choice.launches] == ["grouped", "grouped"]
    assert work_of(backward.program, backward.sizes, DEFAULT_TARGET).flops == 2 * forward.flops


@pytest.mark.parametrize(("ends", "used"), [("", 4), (", ends=(0, 3, 1, 3, 4, 9, 9, 9)", 2)])
def test_the_floor_counts_the_groups_in_use(ends, used):
    (problem,) = load_text(kernel("grouped", size=f"t=4, e=8, n=1000, k=2000{ends}")).problems
    work = work_of(problem.program, problem.sizes, DEFAULT_TARGET, problem.contents)
    assert work.bytes // (2 * 1000 * 2000) == used


@pytest.mark.parametrize("over", ["k", "r, k"])
def test_the_reference_is_the_same_group_by_group(over):
    text = kernel("routed", schedule="").replace("over k", f"over {over}")
    text = text.replace("[t, r, n]", "[t, n]").replace("[t, k]", "[t, r, k]") if "r" in over else text
    (problem,) = load_text(text).problems
    program, sizes = problem.program, problem.sizes
    reference = Reference(np, program, sizes, {}, make_inputs(np, program, sizes, {}, "wild"))
    for window in ({}, {"t": slice(2, 7), "n": slice(5, 9)}):
        one, other = (replace(reference, most_copied=x).value(program.products[0], window) for x in (1, LARGEST))
        np.testing.assert_allclose(one.exact, other.exact, atol=1e-12)
        np.testing.assert_allclose(one.slack.worst, other.slack.worst)


@pytest.mark.gpu
def test_a_graph_replays_with_new_choices():
    torch = pytest.importorskip("torch")
    layer = kgen.loads(kernel("routed", schedule="sort=yes"))["routed"]
    x, w = (torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in ((300, 128), (7, 256, 128)))
    choice, graph = torch.zeros(300, 2, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    layer(x, choice, w)
    with torch.cuda.graph(graph):
        y = layer(x, choice, w)
    for _ in range(3):
        choice.random_(0, 7)
        graph.replay()
        assert torch.equal(y.float(), torch.einsum("tk,trnk->trn", x.float(), w[choice.long()].float()))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["wgmma", "mma"])
def test_weights_may_pass_32_bits(most_of_the_gpu, engine):
    torch = pytest.importorskip("torch")
    grouped = kgen.loads(kernel("grouped", schedule=f"engine={engine}"))["grouped"]
    x, w = (
        torch.ones(66, 8192, device="cuda").bfloat16(),
        torch.zeros(66, 8192, 8192, dtype=torch.bfloat16, device="cuda"),
    )
    ends = torch.arange(1, 67, dtype=torch.int32, device="cuda")
    w[:, -1, -1] = ends
    assert torch.equal(grouped(x, w, ends, torch.zeros(66, 8192, device="cuda"))[:, -1].int(), ends)


@pytest.mark.parametrize(
    ("weights", "is_grouped"),
    [
        ("book[z=w][e=c]", True),
        ("bf16(book[z=w[e=c]] * book[z=w][e=c])", True),
        ("book[z=w[e=c]]", False),
        ("bf16(book[z=w][e=c] - 8)", False),
    ],
)
def test_weights_that_vanish_outside_are_grouped_and_others_get_advice(weights, is_grouped):
    ((problem, choice),) = choices(f"""kernel k {{ x: bf16[t, k]; c: s32[t]; w: u4[e, n, k]; book: bf16[z=16]
        out y: bf16[t, n] = matmul(x, {weights} over k); size t=4096, e=32, n=2048, k=2048 }}""")
    assert any(instance.label.startswith("grouped") for instance in choice.instances) == is_grouped
    assert any("whole expression" in text for text in advice(problem.program, problem.sizes, choice)) != is_grouped


def test_a_cast_of_rows_that_were_stored_in_another_order(device):
    text = """kernel k { c: s32[t, r]; x: s8[r, k, t]; w: s8[n, k, e]; b: f32[r, t]
        let v = matmul(x, w[e=c] over k)
        out y: u8[n, t, r] = v
        out z: f32[t, r, n] = v + b
        size t=8, r=3, e=2, n=16, k=32; schedule sort=yes }"""
    check(device, text, edges=False)
