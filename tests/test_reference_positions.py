"""The reference for positions, picks and masks, against NumPy and literal values."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from test_reference import evaluate

from kgen.check import reference
from kgen.check.data import encode
from kgen.check.inputs import make_inputs
from kgen.check.reference import Reference
from kgen.sources import load_text

INF, NAN = math.inf, math.nan
ROW = "x: f32[n]; size n=4"
SENT = "x: f32[t]; i: s32[t]; size t=5, s=3"


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        (f"{ROW}, t=5; i: s32[t]; out y: f32[t] = x[n=i]", {"i": [3, -1, 4, 0, -(2**31)]}, [8, 0, 0, 5, 0]),
        (f"{ROW}; out y: f32[n] = (x + 1)[n=size(n) - index(n)]", {}, [0, 9, 8, 7]),
        (f"{ROW}; out y: f32[] = x[n=2]", {}, 7),
        (f"{ROW}; out y: f32[m] = concat(x, -x over n to m)", {}, [5, 6, 7, 8, -5, -6, -7, -8]),
        (f"{ROW}; out y: f32[n] = cumsum(x over n)", {}, [5, 11, 18, 26]),
        (f"{ROW}, r=4; out y: s32[r] = argtopk(x over n to r)", {"x": [1, INF, NAN, 1]}, [2, 1, 0, 3]),
        (f"{ROW}, r=2; out y: f32[r] = topk(x over n to r)", {"x": [-INF, 2, -0.0, 3]}, [3, 2]),
        (f"{ROW}; out y: f32[] = logsumexp(x over n)", {"x": [-INF] * 4}, -INF),
        (f"{ROW}; out y: f32[] = logsumexp(x over n)", {"x": [1, INF, 2, 3]}, INF),
        (f"{ROW}; out y: f32[n] = softmax(x over n where x > 9)", {}, [0] * 4),
        (f"{ROW}; out y: f32[n] = log_softmax(x over n where x == 6)", {"x": [NAN, 6, 7, INF]}, [-INF, 0, -INF, -INF]),
        (f"{ROW}; out y: s32[] = argmin(x over n where x > 6)", {}, 2),
        (f"{SENT}; out y: f32[s] = scatter(-1, x, i over t to s)", {"i": [2, 0, 2, 3, -1]}, [6, -1, 7]),
        (f"{SENT}; out y: f32[s] = scatter_sum(x, i over t to s)", {"i": [2, 0, 2, 3, -1]}, [6, 0, 12]),
        ("x: s32[g]; out y: s32[t] = segment(x over g to t); size g=4, t=5", {"x": [-3, 2, 1, 4]}, [1, 1, 3, 3, 4]),
    ],
)
def test_literal_values(body, given, expected):
    x = [5, 6, 7, 8, 9][: 5 if SENT in body else 4]
    np.testing.assert_array_equal(evaluate(body, **{"x": x, **given})[1], expected)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "logsumexp"])
def test_a_masked_reduction_sees_only_its_members(name):
    x, length = np.random.default_rng(0).normal(size=(3, 6)), np.array([6, 1, 4])
    x[np.arange(6) >= length[:, None]] = NAN
    body = f"x: f64[m, n]; l: s32[m]; out y: f64[m] = {name}(x over n where index(n) < l); size m=3, n=6"
    peer = getattr(np, name, special.logsumexp)
    np.testing.assert_allclose(evaluate(body, x=x, l=length)[1], [peer(row[row == row]) for row in x], rtol=1e-12)


def test_windows_are_numpys():
    x, got = evaluate("""x: f32[h, c]; out y: f32[p, c, r] = window(x, -1 over h to p, r)
        size h=9, c=2, r=3, stride=2, pad=(2, 1), dilation=2""")
    padded = np.pad(x["x"], [(2, 1), (0, 0)], constant_values=-1)
    np.testing.assert_array_equal(got, sliding_window_view(padded, 5, axis=0)[::2, :, ::2])


def judge_of(body, **bits):
    (problem,) = load_text(f"kernel k {{ {body} }}").problems
    bits = make_inputs(np, problem.program, problem.sizes, {}, "normal") | bits
    return Reference(np, problem.program, problem.sizes, {}, bits), problem.program.results[0]


@np.errstate(all="ignore")
def test_s64_positions_keep_every_bit():
    at = np.array([2**63 - 1, -(2**63), 2**53 + 1, -1]).view("uint64")
    judge, node = judge_of(
        "i: s64[t]; out y: s32[t] = index(n)[n=i % 8] + 0 * sum(x over n); x: s8[n]; size n=8, t=4", i=at
    )
    assert list(judge.value(node, {}).exact) == [7, 0, 1, 7]


@np.errstate(all="ignore")
def test_only_the_places_that_rounding_could_swap_are_in_doubt():
    body = "x: f32[e]; out y: s32[r] = argtopk(exp(x) over e to r); size e=5, r=4"
    judge, node = judge_of(
        body, x=encode([3, 1, 1 + 2**-23, 0, -1], load_text(f"kernel k {{ {body} }}").programs[0].inputs[0].dtype)
    )
    assert list(judge.value(node, {}).slack.worst) == [0, INF, INF, 0]


@np.errstate(all="ignore")
@pytest.mark.parametrize(
    "result",
    [
        "x[m=i % 23] + index(n)",
        "tanh(x)[n=i % 19, m=22 - index(m)] * x",
        "scatter(x, x[m to t], (i % 23)[m to t] over t to m)",
        "scatter_sum(x[m to t], (i % 23)[m to t] over t to m)",
        "x * segment((i % 30)[m to g] over g to n)",
        "cumsum(x over n) + topk(x over n to r)[r=0]",
        "concat(x, x * 2 over n to c)[c=2 * index(n)]",
    ],
)
def test_chunks_make_up_the_whole(monkeypatch, result):
    size = "size m=23, n=19" + ", r=2" * ("topk" in result)
    judge, node = judge_of(f"x: f32[m, n]; i: s32[m]; out y: f32[m, n] = {result} + 0 * i; {size}")
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 30)
    pieces, windows = np.zeros((23, 19)), list(judge.windows(("m", "n")))
    for window in windows:
        pieces[window["m"], window.get("n", slice(None))] += judge.value(node, window).aligned(("m", "n")).exact
    assert len(windows) > 5
    np.testing.assert_allclose(pieces, judge.value(node, {}).aligned(("m", "n")).exact, rtol=1e-13)
