"""Sizes that change. Most of this only counts instances and compares estimates, and so compiles nothing."""

import json
import statistics
import subprocess
import sys

import numpy as np
import pytest

import kgen
from kgen.api import arrays
from kgen.dispatch.choosing import Chooser
from kgen.dispatch.dispatcher import Dispatcher
from kgen.dispatch.pool import REMEMBERED
from kgen.engines.select import signature
from kgen.engines.tuning import Entry, format_table, table_path
from kgen.errors import NOWHERE
from kgen.lang.parser import parse
from kgen.lang.printer import print_kernels
from kgen.model.problem import complete
from kgen.partition.search import choose
from kgen.sources import load_paths
from kgen.tables.targets import TARGETS
from kgen.tune.search import Search, pending

TARGET = TARGETS["sm_90a"]
LINEAR = "x: bf16[m, k]; w: bf16[n, k]; out y: bf16[m, n] = matmul(x, w)"
DECODE = """q: bf16[b, (g, u), d]; k: bf16[b, j, g, d]; v: bf16[b, j, g, e]
let p = softmax(matmul(q, k over d) * rsqrt(size(d)) over j)
out o: bf16[b, (g, u), e] = matmul(bf16(p), v over j)"""
DOUBLE = "x: f32[m]; out y: f32[m] = 2 * x"
SWEEPS = [(LINEAR, "n=4096, k=4096", "m", 4096), (DECODE, "b=8, g=8, u=4, d=128, e=128", "j", 8192)]


@pytest.fixture
def problem_of(tmp_path):
    def load(body, size):
        (tmp_path / "k.kgen").write_text(f"kernel k {{\n{body}\nsize {size}\n}}")
        return load_paths([tmp_path / "k.kgen"]).problems[0]

    return load


def chooser_of(problem):
    return Chooser(problem.program, TARGET, dict.fromkeys(problem.program.tensors, 0))


def instances(options):
    return {instance.name for option in set(options) for instance in option.choice.instances}


@pytest.mark.parametrize("prepares", [False, True])
@pytest.mark.parametrize(("body", "fixed", "dim", "last"), SWEEPS, ids=["linear", "decode"])
def test_a_dozen_instances_serve_every_size_nearly_as_well(problem_of, body, fixed, dim, last, prepares):
    problem = problem_of(body, f"{dim}=1 to {last}, {fixed}")
    dispatcher = Dispatcher(chooser := chooser_of(problem))
    ready = dispatcher.prepare(problem.sizes, problem.ranges) if prepares else None
    calls = {x: {**problem.sizes, dim: x} for x in range(1, last + 1)}
    options = {x: dispatcher.option(chooser.values(sizes)) for x, sizes in calls.items()}
    assert len(instances(ready or options.values())) <= 12
    assert not prepares or set(options.values()) <= set(ready)
    assert all(options[x].choice.plan.accepts(chooser.values(calls[x])) for x in range(1, last, 37))
    ratios = [
        chooser.estimate_us(options[x].choice, calls[x]) / choose(problem.program, calls[x], TARGET, {}).estimate_us
        for x in range(5, last, last // 40)
    ]
    assert statistics.geometric_mean(ratios) <= 1.1


def test_a_listed_size_gets_what_build_gives_it_whatever_came_before(problem_of):
    problem = problem_of(LINEAR, "m=11, n=4096, k=4096")
    dispatcher = Dispatcher(chooser := chooser_of(problem), [(problem.sizes, {})])
    for m in range(60, 68):
        dispatcher.option(chooser.values({**problem.sizes, "m": m}))
    found = dispatcher.option(chooser.values(problem.sizes)).choice
    assert found.instances == choose(problem.program, problem.sizes, TARGET, {}).instances


def test_a_size_that_changes_is_not_baked_in(problem_of):
    body = "x: f16[n, h, w, c]; f: f16[k, r, s, c]; out y: f16[n, p, q, k] = conv(x, f)"
    problem = problem_of(body, "n=32, h=224, w=224, c=3, k=4, r=3, s=3")
    chooser = chooser_of(problem)
    fewer = chooser.values(complete(problem.program, {**problem.sizes, "c": 2}))
    assert not chooser.best(problem.sizes).choice.plan.accepts(fewer)
    assert chooser.best(problem.sizes, ["c"]).choice.plan.accepts(fewer)


def test_a_tuning_row_helps_the_sizes_near_it(problem_of, tmp_path):
    problem = problem_of(LINEAR, "m=3000, n=3072, k=5120")
    plain, chooser = choose(problem.program, problem.sizes, TARGET, {}), chooser_of(problem)
    stages = next(knob for knob in plain.schedule.split(", ") if knob.startswith("stages="))
    row = plain.schedule.replace(stages, f"stages={int(stages[7:]) - 1}")
    table_path(tmp_path, TARGET).parent.mkdir()
    key = signature(plain.parts[0].region, problem.sizes)
    table_path(tmp_path, TARGET).write_text(format_table({key: Entry("a card", 1, row, NOWHERE)}))
    assert chooser.best({**problem.sizes, "m": 2990}).choice.schedule == row
    assert chooser.best({**problem.sizes, "m": 12000}).choice.schedule != row


def test_what_is_remembered_is_bounded(problem_of):
    problem = problem_of(DOUBLE, "m=8")
    kernel = kgen.Kernel(problem.program)
    memory = np.zeros(4 * (REMEMBERED + 50), np.float32)
    for m in range(4, memory.size, 4):
        kernel(memory[:m])
    (dispatcher,) = kernel._caller._dispatchers.values()
    assert len(kernel._memory.calls) == REMEMBERED
    assert len(dispatcher._exact) + len(dispatcher._cells) + len(dispatcher._seen["m"]) < 64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_call_needs_an_instance_that_prepare_did_not_load(monkeypatch, device):
    xp = pytest.importorskip("cupy") if device == "cuda" else np
    monkeypatch.setattr(arrays, "is_present", lambda: device == "cuda")
    runner, loaded, used = type(arrays.current_runner()), set(), set()
    for name, names in (("load", loaded), ("binder", used)):

        def spy(self, choice, *rest, names=names, original=getattr(runner, name)):  # noqa: B008
            names.update(instance.name for instance in choice.instances)
            return original(self, choice, *rest)

        monkeypatch.setattr(runner, name, spy)
    body, last = (LINEAR.replace("bf16", "f16"), 300) if device == "cuda" else (LINEAR.replace("bf16", "f32"), 12)
    linear, dtype = kgen.loads(f"kernel k {{ {body} }}")["k"], np.float16 if device == "cuda" else np.float32
    linear.prepare(m=range(1, last + 1), n=256, k=256)
    x, w = (np.random.default_rng(rows).integers(-1, 2, (rows, 256)).astype(dtype) for rows in (last, 256))
    wanted, x, w = x.astype(np.float32) @ w.T.astype(np.float32), xp.array(x), xp.array(w)
    for m in range(1, last + 1):
        assert linear(x[:m], w).tolist() == wanted[:m].tolist()
    assert used
    assert used <= loaded


def test_prepare_serves_the_slices_of_a_cache(monkeypatch):
    monkeypatch.setattr(arrays, "is_present", lambda: False)
    total = kgen.loads("kernel k { x: f32[b, j, d]; out y: f32[b, d] = sum(x over j) }")["k"]
    loaded, cache = set(), np.arange(2 * 9 * 4, dtype=np.float32).reshape(2, 9, 4)
    monkeypatch.setattr(arrays._EmulatorRunner, "load", lambda _, choice: loaded.update(choice.instances))
    total.prepare(b=2, j=range(1, 10), d=4)
    used, binder = set(), arrays._EMULATOR.binder
    monkeypatch.setattr(
        arrays._EmulatorRunner, "binder", lambda _, x, rest: used.update(x.instances) or binder(x, rest)
    )
    for length in range(1, 10):
        np.testing.assert_array_equal(total(cache[:, :length]), cache[:, :length].sum(1))
    assert used <= loaded


def test_a_range_reads_alike_in_both_formats_and_prints_back(problem_of, tmp_path):
    problem = problem_of(DOUBLE, "m=1 to 4096 repeat 2")
    assert (problem.name, problem.sizes, problem.ranges) == ("k[m=1 to 4096]", {"m": 4096}, {"m": range(1, 4097)})
    assert parse(print_kernels([problem.program.kernel]), "k.kgen") == [problem.program.kernel]
    text = """kernels:
  - name: k
    inputs: {x: "f32[m]"}
    outputs: {y: "f32[m] = 2 * x"}
    sizes: [{m: 1 to 4096, repeat: 2}]
"""
    (tmp_path / "k.yaml").write_text(text)
    assert load_paths([tmp_path / "k.yaml"]).programs[0].kernel == problem.program.kernel


@pytest.mark.parametrize(
    ("size", "message"),
    [("m=9 to 3", "no range of sizes"), ("m=1 to 2.5", "no range of sizes"), ("m=4, a=1 to 3", "a cannot be a range")],
)
def test_a_bad_range_is_explained(problem_of, size, message):
    with pytest.raises(kgen.Error, match=message):
        problem_of("a: f32; x: f32[m]; out y: f32[m] = a * x", size)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"m": range(0)}, "no range of sizes"), ({}, "pass m="), ({"x": 1}, "only sizes"), ({"mm": 1}, "did you mean m")],
)
def test_a_bad_prepare_is_explained(sizes, message):
    with pytest.raises(kgen.Error, match=message):
        kgen.loads(f"kernel k {{ {DOUBLE} }}")["k"].prepare(**sizes)


def test_build_checks_and_tune_takes_each_instance_of_a_range(problem_of, tmp_path):
    problem = problem_of("x: f32[m, n]; out y: f32[m] = sum(x over n)", "m=4096, n=7 to 8")
    wanted = instances(Dispatcher(chooser_of(problem)).prepare(problem.sizes, problem.ranges))
    options = [
        "--target",
        "sm_90a",
        "--device",
        "cpu",
        "--jobs",
        1,
        "--out",
        tmp_path / "out",
        "--json",
        tmp_path / "r.json",
    ]
    done = run_kgen("build", tmp_path / "k.kgen", *options)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads((tmp_path / "r.json").read_text())["problems"]
    assert len(wanted) > 1
    assert {run["instance"] for run in result["runs"] if run["status"] == "passed"} == wanted
    assert result["instance"] == choose(problem.program, problem.sizes, TARGET, {}).instance.name
    subjects = pending([problem], Search(TARGET, "a card", tmp_path / "none.tsv", 1, 1, 1, 1), again=False)
    assert len(subjects) == len(result["runs"])


def run_kgen(*arguments):
    return subprocess.run([sys.executable, "-m", "kgen", *map(str, arguments)], capture_output=True, text=True)
