"""`kgen build`: what it says and writes, and what it takes from the cache."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import build_arguments, kgen, project, small_kernel

from kgen.build import tasks
from kgen.build.choosing import choose_all
from kgen.build.execution import Execution
from kgen.build.runs import by_instance
from kgen.build.settings import Machine, Settings
from kgen.build.workers import WHOLE_GPU, attempt
from kgen.errors import Failure
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET
from kgen.toolchain.binary import Binary

SPEC = (
    small_kernel("plain", lines="size m=3, n=5, k=7 repeat 4\n size m=3, n=5, k=7")
    + small_kernel("twin")
    + small_kernel("scaled", value="2 * matmul(a, b)")
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with project(tmp_path_factory.mktemp("built"), SPEC) as folder:
        outcome = kgen(*build_arguments())
        return folder, outcome, outcome.results


@pytest.fixture
def built(first, tmp_path, monkeypatch):
    """A copy of a project that has been built once."""
    shutil.copytree(first[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "cache"))


def test_results_have_the_promised_fields(first):
    folder, outcome, results = first
    assert outcome.status == 0, outcome.output
    assert (results["format"], results["target"], results["device"]) == (1, "sm_90a", "emulator")
    problem, repeated, twin, _ = results["problems"]
    expected = {"name": "plain[m=3,n=5,k=7]", "kernel": "plain", "repeat": 4, "source": "specs/a.kgen:5"}
    expected |= {"status": "passed", "reason": None, "checked_on": "cpu", "checked_size": "full", "floor_us": 1.2}
    expected |= {"time_us": None, "peer": None, "peer_us": None, "flops": 210, "bytes": 4 * (21 + 35 + 15)}
    assert problem.items() >= expected.items()
    assert 0 <= problem["error"] <= 1
    assert repeated["name"] == "plain[m=3,n=5,k=7]#2"
    assert [run["instance"] for run in problem["runs"]] == [twin["instance"]]
    assert len(results["instances"]) == 2
    for instance in results["instances"]:
        assert instance["engine"] == "direct"
        assert instance["cached"] is False
        assert instance["compile_s"] > 0
        text = "\n\n".join(results["paragraphs"][index] for index in instance["text"])
        assert (folder / instance["file"]).read_text() == text
    assert "4 problems: 4 passed" in outcome.output
    assert "Nothing ran on a GPU, so nothing was timed" in outcome.output


def test_equal_problems_are_checked_once(first):
    sizes_and_edges_of_two_instances = 4
    assert len(list((first[0] / "cache/passed").glob("*.json"))) == sizes_and_edges_of_two_instances


def test_a_second_build_starts_no_worker_and_writes_no_source(built, monkeypatch):
    monkeypatch.delattr("kgen.build.workers._start")
    stamps = {path: path.stat().st_mtime_ns for path in Path("generated").rglob("*")}
    outcome = kgen(*build_arguments())
    assert (outcome.status, outcome.compiled, set(outcome.of("reused").values())) == (0, set(), {True})
    assert stamps == {path: path.stat().st_mtime_ns for path in Path("generated").rglob("*")}


def test_editing_a_spec_rebuilds_only_what_changed(built):
    edited = SPEC.replace("2 * matmul", "3 * matmul").replace(small_kernel("twin"), "")
    Path("specs/a.kgen").write_text(edited + small_kernel("twin", lines="size m=3, n=5, k=7\n size m=3, n=5, k=6"))
    outcome = kgen(*build_arguments())
    assert "scaled" in outcome.compiled
    assert "plain" not in outcome.compiled
    assert outcome.of("reused") == {"plain": True, "scaled": False, "twin": False}
    assert {str(path) for path in Path("generated").rglob("*.cu")} == {x["file"] for x in outcome.results["instances"]}


def test_a_pass_holds_for_one_device_and_recheck_ignores_it(built, monkeypatch):
    assert kgen(*build_arguments("--only", "plain", "--recheck")).of("reused") == {"plain": False}
    monkeypatch.setattr(
        "kgen.cli.settings.this_machine", lambda _, __: Machine(DEFAULT_TARGET, "cpu", "other", "other")
    )
    assert kgen(*build_arguments("--only", "plain")).of("reused") == {"plain": False}


def test_damaged_entries_are_made_again(built):
    for index, path in enumerate(sorted(Path("cache").glob("[bcp]*/*"))):
        path.write_bytes([path.read_bytes()[:-9] + b"!", b"[]", b"\xff"][index % 3])
    outcome = kgen(*build_arguments("--only", "plain"))
    assert (outcome.status, outcome.compiled, outcome.of("reused")) == (0, {"plain"}, {"plain": False})


def test_without_a_device_nothing_is_claimed(built):
    outcome = kgen(*build_arguments("--only", "plain[m=3,*]", device="none"))
    (problem,) = outcome.results["problems"]
    assert (problem["status"], problem["checked_on"], problem["error"]) == ("compiled", None, None)
    assert outcome.status == 0
    assert "Nothing was run" in outcome.output
    assert len(list(Path("generated").rglob("*.cu"))) == 2


def test_a_refused_schedule_is_unsupported_in_every_output(built):
    refused = small_kernel("refused", "f64").replace("engine=direct", "engine=wgmma")
    Path("specs/<b>&\x01.kgen").write_text(refused)
    outcome = kgen(*build_arguments("--junit", "junit.xml"))
    assert outcome.status == 1
    assert outcome.of("status") == {"plain": "passed", "twin": "passed", "scaled": "passed", "refused": "unsupported"}
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("errors"), suite.get("failures")) == ("5", "1", "0")
    case = suite.find("testcase[error]")
    assert (case.get("name"), case.get("file")) == ("refused[m=3,n=5,k=7]", "specs/<b>&\ufffd.kgen")
    assert "is refused" in case.find("error").text


def test_shards_merge_into_the_whole_build(built):
    for index in (1, 2, 3):
        assert kgen(*build_arguments("--shard", f"{index}/3", "--json", f"{index}.json")).status == 0
    assert kgen("report", "3.json", "1.json", "2.json", "--json", "merged.json").status == 0
    whole, merged = kgen(*build_arguments()).results, json.loads(Path("merged.json").read_text())
    assert (merged["specs"], merged["problems"]) == (whole["specs"], whole["problems"])
    assert sorted(x["name"] for x in merged["instances"]) == sorted(x["name"] for x in whole["instances"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shard", "0/4"], "--shard cannot be 0/4"),
        (["--shard", "5/4"], "--shard cannot be 5/4"),
        (["--shard", ""], "--shard cannot be"),
        (["--only", "plain", "--only", "scalde"], "did you mean scaled?"),
        (["--target", "sm_9"], "unknown target"),
        (["--out", "specs/a.kgen"], "cannot write specs/a.kgen"),
        (["--json", "specs/a.kgen"], "would be overwritten"),
        (["--json", "specs"], "cannot write specs"),
    ],
)
def test_bad_usage_is_named(built, arguments, message):
    outcome = kgen(*build_arguments(*arguments))
    assert (outcome.status, message in outcome.output) == (2, True), outcome.output


@pytest.mark.parametrize(
    "command",
    [
        "list shapes.txt --json ./shapes.txt",
        "build --junit shapes.txt shapes.txt",
        "import shapes.txt --out imported --json shapes.txt",
        "report results.json --html specs/a.kgen",
    ],
)
def test_results_never_replace_an_input(built, command):
    Path("shapes.txt").write_text("4x4:4x4")
    outcome = kgen(*command.split())
    assert (outcome.status, "would be overwritten" in outcome.output) == (2, True), outcome.output
    assert (Path("shapes.txt").read_text(), Path("specs/a.kgen").read_text()) == ("4x4:4x4", SPEC)


def test_results_that_cannot_be_written_stop_a_build_before_it_starts(built):
    outcome = kgen(*build_arguments("--junit", "specs/a.kgen/results.xml", "--out", "elsewhere"))
    assert (outcome.status, "hint:" in outcome.output, Path("elsewhere").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("generate specs --jobs 1 --out specs/a.kgen", "a file stands where"),
        ("init specs/a.kgen", "a file stands where"),
        ("list specs --json loop", "name another file"),
        ("list loop --json results.json", "give a folder of specs"),
        ("report absent.json", "check the path"),
        ("import specs --out imported", "name a file"),
        ("import specs/a.kgen --out imported", "give it to kgen build"),
    ],
)
def test_a_wrong_path_gets_a_hint(built, command, hint):
    Path("loop").symlink_to("loop")
    outcome = kgen(*command.split())
    assert (outcome.status, f"hint: {hint}" in outcome.output) == (2, True), outcome.output


def test_a_missing_compiler_is_named(built, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    outcome = kgen(*build_arguments())
    assert outcome.status == 2
    assert "needs a C++ compiler, and `no-such-compiler` does not run" in outcome.output
    assert kgen(*build_arguments(device="none")).status == 0


def test_the_cache_is_pruned_by_last_use_and_only_of_its_own_files(built):
    others = [Path("cache/notes.txt"), Path("cache/binary/notes.txt"), Path("cache/photos") / ("0" * 32)]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for path in Path("cache").glob("*/*"):
        os.utime(path, (0, 0))
    kgen(*build_arguments("--only", "scaled"))

    def entries(*arguments):
        return {
            row["kind"]: row["entries"] for row in kgen("cache", "--json", "results.json", *arguments).results["kinds"]
        }

    assert entries()["binary"] == 2
    assert entries("--older-than", 1).items() >= {"binary": 1, "passed": 2}.items()
    assert entries("--max-size", 1000)["binary"] == 1
    assert entries("--max-size", 0) == {}
    assert all(path.exists() for path in others)


class ScriptedGpu:
    """A pool that chooses for real, and answers for a GPU with `answer(the step's function, the task)`."""

    def __init__(self, answer):
        self.answer, self.waiting, self.log = answer, [], []

    def submit(self, task):
        self.waiting.append(task)

    def finished(self):
        while self.waiting:
            task = self.waiting.pop(0)
            if task.gpu_share:
                self.log.append((task.function.args[0], task.gpu_share == WHOLE_GPU))
                yield task, self.answer(task.function.args[0], task)
            elif isinstance(task.argument, bytes):
                yield task, tasks.Compiled(Binary(Path("unused"), False, 0.1, 32, 0, 0), ())
            else:
                yield task, attempt(task.function, task.argument)


def execute(answer, **options):
    pool, track = ScriptedGpu(answer), lambda doing, items, count: items
    runs = choose_all(load_text(small_kernel("one")).problems, DEFAULT_TARGET, False, pool, track)
    settings = Settings(Machine(DEFAULT_TARGET, "gpu", "card", "card", 80 << 30), Path(), 4, 10, **options)
    execution = Execution(by_instance(runs), settings, pool, track)
    execution.check()
    execution.measure(tasks.time_check)
    return pool.log


def test_what_runs_out_of_memory_is_tried_alone_and_timing_is_always_alone(built):
    def answer(function, task):
        return tasks.OutOfMemory("") if function is tasks.check_problem and not task.evicts else {}

    checks = [(tasks.check_problem, False), (tasks.check_edges, False), (tasks.check_problem, True)]
    assert execute(answer) == [*checks, (tasks.time_check, True)]
    assert execute(answer) == []


def test_a_failure_is_not_timed_and_withdraws_an_earlier_pass(built):
    execute(lambda function, task: {})
    log = execute(lambda function, task: Failure("") if function is tasks.check_edges else {}, recheck=True)
    assert log == [(tasks.check_problem, False), (tasks.check_edges, False)]
    assert execute(lambda function, task: {}) == [(tasks.check_edges, False)]
