"""Scatters, running sums and top-k against NumPy, with none of kgen's own reference in between."""

import numpy as np
import pytest
import support
from support import check, choices, compute

from kgen.dispatch.library import variants_of
from kgen.normal import indexed
from kgen.plan import plan_values
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET
from kgen.toolchain.binary import compile_instance

WILD = [-1, 2**31 - 1, -(2**31), 1 << 20]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run(device, body, target="sm_90a", **arrays):
    if device.kind == "gpu" and target != "sm_90a":
        pytest.skip("it is for another chip")
    ((problem, choice),) = choices(f"kernel k {{ {body} }}", target)
    for instance in () if support.only_emulated else choice.instances:
        compile_instance(instance)
    return compute(device, problem, choice, **arrays), [x.entry.removeprefix("kgen_") for x in choice.plan.launches]


def scattered(base, x, at):
    result = base.astype(float)
    for row, home in zip(x, at, strict=True):
        if 0 <= home < len(base):
            result[home] = row
    return result


def summed(homes, x, at):
    result, inside = np.zeros((homes, *x.shape[1:])), (at >= 0) & (at < homes)
    np.add.at(result, at[inside], x[inside])
    return result


@pytest.mark.parametrize(
    ("schedule", "d", "target", "launches"),
    [
        ("table=no, threads=64, lanes=8", 24, "sm_90a", ["scatter"]),
        ("table=no, threads=64, lanes=32, width=2", 67, "gfx942", ["scatter"]),
        ("table=yes", 5, "sm_90a", ["clear", "mark", "scatter"]),
    ],
)
def test_an_append_works_in_place_and_the_last_row_wins(device, random, schedule, d, target, launches):
    at = np.concatenate([random.integers(0, 40, 41), WILD])
    base, x = random.integers(-9, 9, (50, d)), random.integers(-9, 9, (45, d))
    body = f"""x: f32[t, d]; at: s32[t]; out y: bf16[s, d] = scatter(old(y), x, at over t to s)
        size t=45, s=50, d={d}; schedule {schedule}"""
    found, launched = run(device, body, target, x=x, at=at, y=base)
    assert (found["y"] == scattered(base, x, at)).all()
    assert launched == launches


@pytest.mark.parametrize("table", ["no", "yes"])
def test_a_scatter_with_a_batch_a_base_and_an_epilogue(device, random, table):
    at, x = random.integers(-1, 8, (3, 4, 5)), random.integers(-9, 9, (3, 4, 5, 2))
    at[0, 0, 0] = 2**32 + 1
    body = f"""x: f16[u, t, b, d]; at: s64[u, t, b]
        out y: f32[d, s, b] = 2 * scatter(index(s), x, at over t, u to s) + index(b) * index(s)
        size u=3, t=4, b=5, d=2, s=7; schedule table={table}"""
    base = np.arange(7)[:, None].repeat(2, 1)
    each = [scattered(base, x[:, :, b].swapaxes(0, 1).reshape(12, 2), at[:, :, b].T.ravel()) for b in range(5)]
    assert (run(device, body, x=x, at=at)[0]["y"] == 2 * np.array(each).T + np.outer(range(7), range(5))).all()


def test_what_follows_a_scatter_may_read_the_previous_value(device):
    body = "x: f32[t]; at: s8[t]; out y: f32[s] = scatter(old(y), x, at over t to s) + old(y); size t=2, s=3"
    assert list(run(device, body, x=[10, 20], at=[2, 0], y=[1, 2, 3])[0]["y"]) == [21, 4, 13]


@pytest.mark.parametrize(
    ("schedule", "t", "target"),
    [
        ("schedule sorted=no", 30, "sm_90a"),
        ("schedule run=128, ways=4, width=2", 1100, "sm_90a"),
        ("schedule run=256", 100, "gfx942"),
        ("math atomic; schedule engine=atomic", 100, "sm_90a"),
    ],
)
def test_scatter_sum_with_a_crowded_home(device, random, schedule, t, target):
    at = np.where(random.random(t) < 0.7, 4, random.integers(0, 9, t))
    at[:4] = WILD
    x, before = random.integers(-3, 4, (t, 3)), random.integers(-3, 4, (11, 3))
    body = f"""x: f16[t, d]; at: s32[t]; out y: f32[s, d] = old(y) + scatter_sum(x * 2, at over t to s)
        size t={t}, s=11, d=3; {schedule}"""
    assert (run(device, body, target, x=x, at=at, y=before)[0]["y"] == before + summed(11, 2 * x, at)).all()


@pytest.mark.parametrize(("call", "schedule"), [("scatter(old(y), ", "table=no | yes"), ("scatter_sum(", "run=32")])
def test_homes_may_need_64_bits(device, monkeypatch, call, schedule):
    monkeypatch.setattr(indexed, "_MOST_NARROW_HOMES", 0)
    body = f"x: f32[b, t]; i: s32[b, t]; out y: f32[b, s] = {call}x, i over t to s); size b=2, t=20, s=9"
    for choice in check(device, f"kernel k {{ {body}; schedule {schedule}, offsets=wide }}", edges=False):
        assert "Vec<s64, 1> find_" in choice.instance.body


@pytest.mark.parametrize("schedule", ["sorted=yes", "engine=atomic"])
def test_a_histogram_of_each_column(device, random, schedule):
    at = random.integers(-1, 7, (20, 3))
    body = f"at: s8[t, b]; out y: s32[s, b] = scatter_sum(1, at over t to s); size t=20, b=3, s=6; schedule {schedule}"
    assert ([summed(6, np.ones(20), column) for column in at.T] == run(device, body, at=at)[0]["y"].T).all()


@pytest.mark.parametrize(
    ("dtype", "e", "r", "schedule", "target"),
    [
        ("f32", 256, 8, "engine=select", "sm_90a"),
        ("bf16", 515, 20, "engine=select, threads=64, width=2, unroll=2", "gfx942"),
        ("f64", 70, 70, "engine=sort, run=32, ways=2", "sm_90a"),
        ("f16", 600, 37, "engine=sort, run=32, ways=16, offsets=wide", "sm_90a"),
        ("f64", 130, 5, "engine=select, threads=32, width=1, unroll=2", "sm_90a"),
        ("s32", 9, 9, "engine=select", "sm_90a"),
    ],
)
def test_top_k_falls_and_takes_the_first_of_equals(device, random, dtype, e, r, schedule, target):
    special = [-(2**31), 2**31 - 1] if dtype == "s32" else [np.nan, -np.nan, np.inf, -np.inf]
    x = random.integers(-40, 40, (4, e)).astype(float)
    x[0, random.permutation(e)[: 2 * len(special)]] = special * 2
    x[1], x[2] = random.choice([0.0, -0.0], e), special[0 if dtype == "s32" else -1]
    body = f"""x: {dtype}[t, e]; size t=4, e={e}, r={r}; schedule {schedule}
        out y: {dtype}[t, r] = topk(x over e to r); out at: s64[r, t] = argtopk(x over e to r) + 1"""
    order = np.lexsort((-np.nan_to_num(x, nan=0, posinf=np.inf, neginf=-np.inf), ~np.isnan(x)))[:, :r]
    found, launched = run(device, body, target, x=x)
    assert (order + 1 == found["at"].T).all()
    np.testing.assert_array_equal(found["y"], np.take_along_axis(x, order, 1))
    assert dtype == "s32" or (np.signbit(found["y"][1]) == np.signbit(x[1, :r])).all()
    assert e != 256 or launched == ["select"]


def test_top_k_when_a_few_threads_hold_all_the_best(device, random):
    x = random.permutation(256) - 1000 * (np.arange(256) % 32)
    body = "x: f32[e]; out y: s32[r] = argtopk(x over e to r); size e=256, r=12; schedule threads=32, width=1, unroll=8"
    assert (run(device, body, x=x)[0]["y"] == np.argsort(-x)[:12]).all()


def test_top_k_counts_through_dimensions_as_written(device, random):
    x = random.permutation(60).reshape(4, 5, 3)
    body = "x: s8[a, b, t]; out y: s32[t, r] = argtopk(x over b, a to r); size a=4, b=5, t=3, r=6"
    assert (run(device, body, x=x)[0]["y"] == np.argsort(-x.T.reshape(3, 20))[:, :6]).all()


@pytest.mark.parametrize(
    ("dtype", "n", "schedule", "target"),
    [
        ("f32", 1101, "lanes=64, threads=128, width=4, unroll=2, split=4", "sm_90a"),
        ("s64", 600, "lanes=128, threads=128, unroll=1, split=1", "gfx942"),
        ("f64", 21, "lanes=4, threads=32, unroll=2, split=2", "sm_90a"),
    ],
)
def test_running_sums(device, random, dtype, n, schedule, target):
    x = random.integers(-9, 9, (3, n))
    body = f"x: {dtype}[m, n]; out y: {dtype}[m, n] = cumsum(x + 1 over n) - x; size m=3, n={n}; schedule {schedule}"
    assert (run(device, body, target, x=x)[0]["y"] == np.cumsum(x + 1, 1) - x).all()


def test_a_running_sum_through_slow_dimensions_is_not_spoiled_by_what_comes_later(device, random):
    x = random.integers(-9, 9, (4, 5, 6)).astype(float)
    x[2, 3] = np.inf
    body = "x: f16[a, b, c]; out y: f32[a, b, c] = cumsum(x over b, a); size a=4, b=5, c=6"
    expected = np.cumsum(x.swapaxes(0, 1).reshape(20, 6), 0).reshape(5, 4, 6).swapaxes(0, 1)
    assert (run(device, body, x=x)[0]["y"] == expected).all()


KERNELS = {
    "scatter": "i: s32[t]; out y: f16[s, d] = scatter(old(y), x, i over t to s)",
    "scatter_sum": "i: s32[t]; out y: f16[s, d] = scatter_sum(x, i over t to s)",
    "topk": "out y: f16[s, d] = topk(x over t to s)",
    "cumsum": "out y: f32[t, d] = cumsum(x over t) + size(s); out z: s32[s] = 0",
}


@pytest.mark.parametrize("name", KERNELS)
def test_edges_and_empty_tensors_pass_the_validator(device, name):
    kernel = f"kernel k {{{{ x: f16[t, d]; {KERNELS[name]}; {{}} }}}}"
    check(device, kernel.format("size t=40, d=2, s=5"))
    check(device, kernel.format(f"size t=0, d=2, s={0 if name == 'topk' else 5}; size t=3, d=2, s=0"), edges=False)


@pytest.mark.parametrize("name", KERNELS)
def test_an_export_serves_any_sizes(name):
    (problem,) = load_text(f"kernel k {{ x: f16[t, d]; {KERNELS[name]}; size t=40, d=8, s=5 }}").problems
    variants = variants_of(problem.program, [problem.sizes], DEFAULT_TARGET, tuned=False)
    for t, d, s in ((1, 1, 1), (3001, 7, 3001), (20_000_003, 3, 100_001), (5, 100_001, 2)):
        values = plan_values({"t": t, "d": d, "s": s}, 132, dict.fromkeys(problem.program.tensors, 4))
        assert any(variant.choice.plan.accepts(values) for variant in variants), (t, d, s)
