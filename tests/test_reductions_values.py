"""Reductions on data that have broken other kernels, and whether the reference's bounds would notice a wrong one."""

import numpy as np
import pytest
from support import choices, compute

from kgen.check.bounds import Value
from kgen.check.reductions import reduce
from kgen.model.graph import Reduce
from kgen.sources import load_text

INF, NAN = np.inf, np.nan
SCHEDULES = ["lanes=1", "lanes=64", "lanes=2, width=1, unroll=1, split=2"]


def run(device, outputs, x, schedule):
    rows, columns = np.shape(x)
    text = f"kernel k {{ x: f32[m, n]; {outputs}; size m={rows}, n={columns}; schedule {schedule} }}"
    ((problem, choice),) = choices(text)
    return compute(device, problem, choice, x=x)


@pytest.mark.parametrize("schedule", ["keep=yes", "keep=no, lanes=2, width=1", SCHEDULES[2]])
def test_softmax_of_offset_masked_and_infinite_rows(device, schedule):
    x = [[2e7] * 4, [-INF] * 4, [-INF, 0, -INF, 0], [1, INF, 2, 3], [1, NAN, 2, 3], [-3e38, 3e38, 0, 3e38]]
    y = run(device, "out p: f32[m, n] = softmax(x over n); out l: f32[m, n] = log_softmax(x over n)", x, schedule)
    expected = [[0.25] * 4, [NAN] * 4, [0, 0.5, 0, 0.5], [NAN] * 4, [NAN] * 4, [0, 0.5, 0, 0.5]]
    np.testing.assert_allclose(y["p"], expected, rtol=1e-6)
    np.testing.assert_allclose(y["l"][:3], [[-1.386294] * 4, [NAN] * 4, [-INF, -0.693147] * 2], rtol=1e-6)


@pytest.mark.parametrize("keep", ["yes", "no"])
def test_a_scale_is_rounded_before_the_peak_is_taken_off(device, keep):
    y = run(
        device, "out p: f32[m, n] = softmax(x * 0.3 over n)", [[1.2345678e12] * 4, [7.654321e13] * 4], f"keep={keep}"
    )
    np.testing.assert_allclose(y["p"], 0.25, rtol=1e-6)


@pytest.mark.parametrize("schedule", ["keep=yes", "keep=no", "lanes=4, split=3"])
def test_variance_does_not_cancel_under_an_offset(device, schedule):
    x = (1e5 + np.random.default_rng(0).standard_normal((3, 400))).astype("f4")
    y = run(device, "out v: f32[m] = var(x over n)", x, schedule)
    np.testing.assert_allclose(y["v"], x.astype(float).var(axis=1), rtol=1e-3)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_ties_and_nan(device, schedule):
    x = np.array([[1, 5, -5, 5, 0, -5], [2, NAN, -7, NAN, 3, 3], [NAN] * 6, [-INF] * 6])
    expected = {
        "max": [5, NAN, NAN, -INF],
        "nanmax": [5, 3, NAN, -INF],
        "nanmin": [-5, -7, NAN, -INF],
        "nanamax": [5, 7, NAN, INF],
        "nansum": [1, 1, 0, -INF],
        "argmax": [1, 1, 0, 0],
        "argmin": [2, 1, 0, 0],
        "nanargmax": [1, 4, 0, 0],
        "nanargamax": [1, 2, 0, 0],
    }
    y = run(device, "; ".join(f"out {name}: f32[m] = {name}(x over n)" for name in expected), x, schedule)
    for name, values in expected.items():
        np.testing.assert_array_equal(y[name], values, err_msg=name)
        np.testing.assert_array_equal(reference(name, x).exact, values, err_msg=f"the reference of {name}")


def reference(name, x):
    text = f"kernel k {{ x: f32[m, n]; out y: f32[{'m, n' if 'softmax' in name else 'm'}] = {name}(x over n) }}"
    (node,) = (node for node in load_text(text).programs[0].nodes if isinstance(node, Reduce))
    with np.errstate(all="ignore"):
        return reduce(np, node, Value(x.astype(float), ("m", "n")), whole=False)


def in_f16(x):
    return x.astype("f2").astype(float)


@pytest.mark.parametrize(
    ("name", "offset", "right", "wrong"),
    [
        ("sum", 0, lambda x: x.sum(1), lambda x: x[:, 1:].sum(1)),
        ("mean", 1, lambda x: x.mean(1), lambda x: x.sum(1) / 299),
        ("var", 0, lambda x: x.var(1), lambda x: x.var(1, ddof=1)),
        ("var", 1e3, lambda x: x.var(1), lambda x: (x * x).mean(1) - x.mean(1) ** 2),
        ("norm2", 0, lambda x: np.sqrt((x * x).sum(1)), lambda x: np.sqrt((x * x).astype("f2").sum(1))),
        (
            "softmax",
            0,
            lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
            lambda x: in_f16(np.exp(x)) / np.exp(x).sum(1, keepdims=True),
        ),
    ],
)
def test_the_bounds_admit_f32_and_nothing_much_worse(name, offset, right, wrong):
    x = (offset + np.random.default_rng(1).standard_normal((64, 300))).astype("f4")
    value = reference(name, x)
    assert (np.abs(right(x) - value.exact) <= value.slack.worst).all()
    assert np.linalg.norm(right(x) - value.exact) <= np.linalg.norm(value.slack.typical)
    assert np.linalg.norm(wrong(x) - value.exact) > 3 * np.linalg.norm(value.slack.typical)
