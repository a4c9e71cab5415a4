"""Programs written against a release keep working, and what it stored still opens. See released/README.md."""

import contextlib
import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import typer
from commands import kgen
from support import ROOT

from kgen.cli import application
from kgen.engines.pins import pinned
from kgen.partition.search import choose
from kgen.sources import load_paths
from kgen.tables.targets import target_named

RELEASE = ROOT / "tests/released/0.1.0"
SCHEDULES = json.loads((RELEASE / "schedules.json").read_text())
COMMANDS = json.loads((RELEASE / "commands.json").read_text())
H100 = target_named("sm_90a")


@pytest.fixture
def copy(tmp_path):
    with contextlib.chdir(shutil.copytree(RELEASE, tmp_path / "release")):
        yield


def problems_in(name):
    return load_paths([RELEASE / "specs" / name]).problems


def each_problem(*names):
    return pytest.mark.parametrize("problem", [p for name in names for p in problems_in(name)], ids=lambda p: p.name)


def knobs(schedule):
    """Later releases may add knobs, and spell out those of several launches."""
    return set(re.findall(r"\w+=\w+", schedule))


def test_specs_have_the_same_problems():
    assert sorted(problem.name for problem in problems_in(".")) == sorted(SCHEDULES)


@each_problem("pinned.kgen", "linear.yaml")
def test_schedule_lines_are_obeyed(problem):
    for pins, then in zip(pinned(problem.program.kernel, H100), SCHEDULES[problem.name], strict=True):
        # What a line leaves out is the cost model's to choose anew.
        asked = {knob for knob in knobs(then) if knob.partition("=")[0] in pins}
        assert asked
        assert asked <= knobs(choose(problem.program, problem.sizes, H100, pins).schedule)


@each_problem("tuned.kgen")
@pytest.mark.filterwarnings("error")
def test_tuning_rows_are_found_and_obeyed(problem):
    (then,) = SCHEDULES[problem.name]
    assert f"\t{then}\n" in (RELEASE / "specs/tuning/sm_90a.tsv").read_text()
    assert knobs(then) <= knobs(choose(problem.program, problem.sizes, H100, {}).schedule)


def test_a_lock_is_read_whole_and_brought_up_to_date(copy):
    def locked():
        return {line.split()[1] for line in Path("generated/kgen.lock").read_text().splitlines()[1:]}

    before, command = locked(), ["generate", "specs/called.kgen", "--jobs", "1", "--json", "results.json"]
    drift = "\n".join(kgen(*command, "--check").results["drift"])
    assert "not a line of a lock" not in drift
    assert kgen(*command).status == 0
    assert "specs/called.kgen" in locked()
    assert all(f"{name}: stale" in drift for name in before - locked())
    assert {f"sm_90a/{path.name}" for path in Path("generated/sm_90a").iterdir()} == locked() - {"specs/called.kgen"}
    assert kgen(*command, "--check").status == 0


def test_results_merge_whole_and_serve_as_a_baseline(copy):
    shards = sorted(Path("results").iterdir())
    merged = kgen("report", *shards, "--json", "merged.json", "--html", "page.html", "--junit", "junit.xml")
    assert merged.status == 0, merged.output
    build = ["build", "specs/called.kgen", "--device", "cpu", "--jobs", "1", "--json", "results.json"]
    today, now = kgen(*build).results, json.loads(Path("merged.json").read_text())
    for then in (json.loads(shard.read_text()) for shard in shards):
        assert then.keys() <= today.keys()
        for part in ("problems", "instances"):
            for row in then[part]:
                (kept,) = (x for x in now[part] if x["name"] == row["name"])
                assert all(kept[field] == row[field] for field in row.keys() - {"text", "runs"})
                assert row.keys() <= today[part][0].keys()
                assert row["name"] in Path("page.html").read_text()
    compared = kgen("report", "results.json", "--baseline", "merged.json")
    assert (compared.status, "0 regressions" in compared.output, "gone" in compared.output) == (0, True, False)


def test_a_python_caller_runs():
    runpy.run_path(str(RELEASE / "caller.py"))


def test_a_c_caller_runs_with_the_old_header_and_the_new(copy):
    def declarations(header):
        code = re.sub(r"/\*.*?\*/|^#[^\n]*", "", Path(header).read_text(), flags=re.DOTALL | re.MULTILINE)
        return set(re.findall(r"KERNELS_\w+ = \d+|kernels_\w+\([^)]*\)", " ".join(code.split()).replace("( ", "(")))

    assert kgen("export", "specs/called.kgen", "--out", "c", "--jobs", "1").status == 0
    assert len(old := declarations("kernels.h")) == 15 and old <= declarations("c/include/kernels.h")
    shutil.copy(ROOT / "tests/recording_backend.c", "c/src/cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Ic/include", *Path("c/src").rglob("*.c"), "-o", "lib.so"], check=True)
    for include in ("-I.", "-Ic/include"):
        subprocess.run(["cc", "-Wall", "-Werror", include, "caller.c", "./lib.so", "-o", "caller"], check=True)
        subprocess.run(["./caller"], check=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_take_what_they_took(name):
    then, parameters = COMMANDS[name], typer.main.get_command(application()).commands[name].params
    arguments = [x for x in parameters if x.param_type_name == "argument"]
    options = {spelling: x for x in parameters if x not in arguments for spelling in x.opts}
    assert all(x.nargs in (count, -1) for x, count in zip(arguments, then["arguments"], strict=False))
    assert len(arguments) >= len(then["arguments"]) and not any(x.required for x in arguments[len(then["arguments"]) :])
    assert {spelling for spelling, x in options.items() if x.required} <= set(then["required"])
    for spelling, kind in then["options"].items():
        assert options[spelling].is_flag == (kind == "flag")
        assert options[spelling].multiple or kind != "values"
