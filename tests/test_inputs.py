"""The validator fills a tensor as its use asks."""

import numpy as np
import pytest

from kgen.check.data import decode
from kgen.check.inputs import data_kinds, make_inputs
from kgen.check.reference import Reference
from kgen.sources import load_text

PAGED = """q: bf16[b, d]; k: bf16[page, z, d]; v: bf16[page, z, e]; table: s32[b, n]; length: s32[b]
    let p = softmax(matmul(q, k[page=table] over d) over n, z where index(n) * size(z) + index(z) < length)
    out o: bf16[b, e] = matmul(bf16(p), v[page=table] over n, z); size b=60, n=4, z=16, page=300, d=8, e=8"""


@np.errstate(all="ignore")
def drawn(body, kind="normal"):
    (problem,) = load_text(f"kernel k {{ {body} }}").problems
    bits = make_inputs(np, problem.program, problem.sizes, problem.scalars, kind, problem.contents)
    return {name: decode(np, x, problem.program.tensors[name].dtype) for name, x in bits.items()}


def test_pages_and_lengths_are_ordinary_then_awkward_then_wild():
    ordinary, awkward, wild = (drawn(PAGED, kind) for kind in ("normal", "whole", "wild"))
    assert len(np.unique(ordinary["table"])) == 240 > len(np.unique(awkward["table"]))
    assert all(x["table"].min() >= 0 and x["table"].max() < 300 for x in (ordinary, awkward))
    assert 32 < ordinary["length"].min() < ordinary["length"].max() <= 64
    assert {0, 64} <= set(awkward["length"])
    assert {-1, 300, -(2**31), 2**31 - 1} <= set(wild["table"].flat)


def test_just_the_unused_slots_of_pages_hold_nan():
    wild, used = drawn(PAGED, "wild"), np.zeros((300, 16), bool)
    for pages, length in zip(wild["table"].astype(int), wild["length"], strict=True):
        for n, page in enumerate(pages):
            if 0 <= page < 300:
                used[page] |= n * 16 + np.arange(16) < length
    assert used.any()
    assert all((np.isnan(wild[name]) == ~used[..., None]).all() for name in "kv")


def test_a_size_line_says_what_is_timed():
    assert (drawn(f"{PAGED}, length=17")["length"] == 17).all()
    assert (drawn(f"{PAGED}, table=(3, 1, 4, 1)")["table"] == [3, 1, 4, 1]).all()


@pytest.mark.parametrize(("ends", "of"), [("g", lambda x: x), ("cumsum(g over e)", np.cumsum)])
def test_ends_rise_to_the_extent_and_some_groups_are_empty(ends, of):
    body = f"g: s32[e]; out y: s32[t] = segment({ends} over e to t); size e=20, t=1000"
    ordinary, awkward = (np.diff(of(drawn(body, kind)["g"]), prepend=0) for kind in ("normal", "whole"))
    assert (ordinary.min() > 0, ordinary.sum()) == (True, 1000)
    assert (awkward.min(), awkward.sum() < 1000) == (0, True)


def test_positions_are_followed_through_arithmetic():
    ids = drawn("x: f32[p, z]; ids: s64[t]; out y: f32[t] = x[p=ids // size(z), z=ids % size(z)]; size p=9, z=8, t=72")
    assert sorted(ids["ids"]) == list(range(72))


@pytest.mark.parametrize("dtype", ["bool", "u8"])
def test_a_mask_keeps_something_of_every_row_and_then_nothing_of_some(dtype):
    body = f"x: f32[m, n]; keep: {dtype}[m, n]; out y: f32[m] = sum(x over n where keep); size m=50, n=2"
    assert drawn(body)["keep"].any(1).all()
    assert not drawn(body, "whole")["keep"].any(1).all()


@np.errstate(all="ignore")
def test_every_product_of_a_chain_stays_near_1():
    (problem,) = load_text("""kernel k { x: f16[m, a]; u: f16[b, a]; v: f16[c, b]; w: f16[d, c]
        out y: f16[m, d] = matmul(f16(matmul(f16(matmul(x, u over a)), v over b)), w over c)
        size m=8, a=300, b=40, c=700, d=8 }""").problems
    program = problem.program
    judge = Reference(np, program, problem.sizes, {}, make_inputs(np, program, problem.sizes, {}, "normal"))
    assert all(0.5 < judge.value(node, {}).exact.std() < 2 for node in program.products)


@pytest.mark.parametrize(
    ("weights", "has_whole"),
    [("exp(s)", False), ("2 * exp2(s - 1)", False), ("exp(s - logsumexp(s over j))", True), ("relu(s)", True)],
)
def test_whole_numbers_are_left_out_only_where_their_exponentials_would_overflow(weights, has_whole):
    (problem,) = load_text(f"""kernel k {{ q: bf16[i, d]; k: bf16[j, d]; let s = matmul(q, k over d)
        out y: f32[i, d] = matmul(bf16({weights}), k over j); size i=8, j=8, d=264 }}""").problems
    assert ("whole" in data_kinds(problem.program, problem.sizes, {})) == has_whole
