"""Rows on which rounding or an infinity could mislead a reduction, on every kind of schedule."""

import numpy as np
import pytest
from support import choices, compute

from kgen.toolchain.binary import compile_instance

SCHEDULES = {
    "kept": ("t, d", "keep=yes, lanes=64"),
    "swept": ("t, d", "keep=no, lanes=4, split=1"),
    "clustered": ("t, d", "cluster=2, lanes=32, threads=32"),
    "split": ("t, d", "split=3, lanes=32, unroll=1"),
    "across": ("d, t", "keep=no, lanes=2, split=1"),
}


def run(device, schedule, x, statements, dtype="f32", **arrays):
    layout, knobs = SCHEDULES[schedule]
    sizes = f"size t={x.shape[0]}, d={x.shape[1]}; schedule {knobs}"
    ((problem, choice),) = choices(f"kernel k {{ x: {dtype}[{layout}]; {statements}; {sizes} }}")
    for instance in choice.instances:
        compile_instance(instance)
    return compute(device, problem, choice, x=x if layout == "t, d" else x.T, **arrays)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("dtype", "where"), [("f32", ""), ("f32", "where index(d) % 7 > 1"), ("f64", "")])
def test_equal_values_have_no_spread(device, schedule, dtype, where):
    x = np.repeat([[123456.7], [1e30], [-1 / 3], [3e-30]], 764, axis=1)
    statements = f"""let v = x * 1.1; let centred = v - mean(v over d {where})
        out y: f32[t, d] = centred * rsqrt(var(v over d {where}) + 1e-5)
        out spread: f32[t] = var(v over d {where}) + mean(square(centred) over d {where})"""
    found = run(device, schedule, x, statements, dtype)
    assert not found["y"].any()
    assert not found["spread"].any()


@pytest.mark.parametrize("schedule", ["swept", "split", "across"])
def test_a_long_row_of_equal_halves_has_no_spread(device, schedule):
    x = np.repeat([[2047], [-1365]], 12345, axis=1)
    assert not run(device, schedule, x, "out y: f32[t] = amax(x - mean(x over d) over d)", "f16")["y"].any()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_infinities_in_mean_and_logsumexp(device, schedule):
    inf, nan = np.inf, np.nan
    x = np.zeros((8, 300))
    x[:6, [5, 290]] = [(inf, 0), (inf, inf), (inf, -inf), (inf, nan), (nan, inf), (-inf, 0)]
    x[6] = -inf
    statements = """out centre: f32[t] = mean(x over d) - 1; out y: f32[t] = logsumexp(x over d where index(t) < 7)"""
    found = run(device, schedule, x, statements)
    np.testing.assert_array_equal(found["centre"], [inf, inf, nan, nan, nan, -inf, -inf, -1])
    np.testing.assert_allclose(found["y"], [inf, inf, inf, nan, nan, np.log(299), -inf, -inf], rtol=1e-6)


def test_a_mean_that_another_region_subtracts_is_exact(device):
    text = "x: f32[t, d]; out y: f32[d] = amax(x - mean(x over d) over t); size t=2, d=768"
    ((problem, choice),) = choices(f"kernel k {{ {text} }}")
    assert len(choice.parts) == 2
    assert not compute(device, problem, choice, x=np.full((2, 768), 123456.7))["y"].any()
