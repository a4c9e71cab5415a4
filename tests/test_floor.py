"""The floor counts only the bytes and the products that a kernel cannot do without."""

import pytest

from kgen.check.floor import work_of
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET

ROWS = "size v=1000, d=16, t=10"
SENT = "x: f16[t, d]; at: s32[t]"


def work(body):
    (problem,) = load_text(f"kernel k {{ {body} }}").problems
    return work_of(problem.program, problem.sizes, DEFAULT_TARGET, problem.contents)


@pytest.mark.parametrize(
    ("body", "rows", "positions"),
    [
        ("x: f16[v, d]; at: s32[t]; out y: f16[t, d] = x[v=at]", 20, 10),
        ("x: f16[v, d]; at: s32[t]; out y: f16[t, d] = relu(x)[v=at] + x[v=index(t)]", 30, 10),
        ("x: f16[v, d]; at: s32[t]; out y: f16[t, d] = x[v=at] - mean(x over v)", 1010, 10),
        ("x: f16[t, d]; out y: f16[v, d] = x[t=index(v) // 100]", 1010, 0),
        (f"{SENT}; out y: f16[v, d] = scatter(old(y), x, at over t to v)", 20, 10),
        (f"{SENT}; out y: f16[v, d] = old(y) + scatter_sum(x, at over t to v)", 30, 10),
        (f"{SENT}; out y: f16[v, d] = scatter_sum(x, at over t to v)", 1010, 10),
        (f"{SENT}; out y: f16[v, d] = scatter(2 * old(y), x, at over t to v)", 2010, 10),
        (f"{SENT}; base: f16[v, d]; out y: f16[v, d] = scatter(base, x, at over t to v)", 2010, 10),
    ],
)
def test_only_touched_rows_count(body, rows, positions):
    assert work(f"{body}; {ROWS}").bytes == rows * 32 + positions * 4


@pytest.mark.parametrize(
    ("weights", "length", "share"),
    [
        ("softmax(s over j where index(j) <= index(i))", 4, 10 / 16),
        ("softmax(where(index(j) <= index(i), s, -inf) over j)", 4, 10 / 16),
        ("softmax(s over j where index(j) <= index(i) and index(i) - index(j) < 1024)", 8192, 0.117),
        ("softmax(s over j where index(j) <= index(i) and s > 0)", 8192, 0.5),
        ("softmax(s over j where index(j) <= index(i) or s > 0)", 8192, 1),
    ],
)
def test_only_kept_scores_count(weights, length, share):
    found = work(f"""q: f16[i, d]; k: f16[j, d]; v: f16[j, e]; let s = matmul(q, k over d) * 0.1
        out o: f16[i, e] = matmul(f16({weights}), v over j); size i={length}, j={length}, d=64, e=64""")
    if "s > 0" in weights:  # the mask itself needs every score
        share = (1 + share) / 2
    assert found.flops == pytest.approx(share * 4 * 64 * length**2, rel=0.02)
    assert found.bytes == 4 * 2 * 64 * length
