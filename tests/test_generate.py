"""`kgen generate`, its lock, and shards."""

import random
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from commands import Checkout, kgen, project, small_kernel
from support import ROOT

from kgen.build.shards import Load, assign

LOCK = Path("generated/kgen.lock")


def generate(*more):
    return kgen("generate", "specs", "--jobs", 1, *more)


def files(folder="generated"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def file_of(kernel):
    outcome = generate("--check", "--only", kernel, "--json", "results.json")
    return Path(outcome.results["instances"][0]["file"])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with project(
        tmp_path_factory.mktemp("generated"), small_kernel("single") + small_kernel("double", "f64")
    ) as folder:
        Path("specs/b.kgen").write_text(small_kernel("half", "f16"))
        assert generate().output == "3 sources in generated: 3 written, 0 unchanged, 0 removed\n"
        return folder


@pytest.fixture(autouse=True)
def generated(first, tmp_path, monkeypatch):
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "cache"))


def test_output_is_the_same_in_any_order_place_and_process(tmp_path, monkeypatch):
    examples = sorted((ROOT / "specs/examples").iterdir())
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    kgen("generate", *examples, "--out", "one", "--jobs", 1, "--no-tuning")
    shutil.copytree(ROOT / "specs/examples", "moved")
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "other"))
    backwards = [f"moved/{path.name}" for path in reversed(examples)]
    Checkout(tmp_path).kgen("generate", *backwards, "--out", "two", "--jobs", "2", "--no-tuning")
    assert len(files("one")) > len(examples)
    assert files("one") == files("two")


def test_nothing_is_written_twice():
    stamps = {path: path.stat().st_mtime_ns for path in Path("generated").rglob("*")}
    assert "0 written, 3 unchanged" in generate().output
    assert generate("--check").status == 0
    assert stamps == {path: path.stat().st_mtime_ns for path in Path("generated").rglob("*")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: file_of("half").write_text("// mine"), "edited, for half"),
        (lambda: file_of("half").unlink(), "missing, for half"),
        (lambda: Path("specs/b.kgen").unlink(), "stale: no spec asks for it"),
        (lambda: Path("specs/b.kgen").write_text(small_kernel("half", "bf16")), "new, for half"),
        (lambda: LOCK.unlink(), "kgen.lock: missing"),
        (lambda: LOCK.write_text(LOCK.read_text() + "<<<<<<< HEAD\n"), "kgen.lock:5:1: not a line of a lock"),
        (lambda: LOCK.write_text(LOCK.read_text() + f"{0:012} sm_90a/{file_of('half').name}\n"), "changed, for half"),
    ],
)
def test_drift_is_named_and_generating_mends_it(change, message):
    change()
    before = files()
    outcome = generate("--check")
    assert (outcome.status, message in outcome.output, files()) == (1, True, before), outcome.output
    assert generate().status == generate("--check").status == 0


def test_a_checkout_with_other_line_ends_has_not_drifted():
    for path in (LOCK, file_of("half")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert generate("--check").status == 0


def test_only_stale_files_of_its_own_are_removed():
    stale = file_of("half")
    theirs = {"notes.txt": b"mine", "sm_90a/mine_0123456789.cu": b"// mine", "sm_90a/copy.cu": stale.read_bytes()}
    for name, content in theirs.items():
        Path("generated", name).write_bytes(content)
    LOCK.write_text(LOCK.read_text() + f"{0:012} sm_90a/../notes.txt\n")
    Path("specs/b.kgen").unlink()
    assert "0 removed" in generate("--only", "single").output
    assert "1 removed" in generate().output
    assert not stale.exists()
    assert files().items() >= theirs.items()


@pytest.mark.parametrize(
    ("text", "message"), [("mine\n", "kgen did not write this file"), ("# kgen lock, format 2.\n", "of format 2")]
)
def test_another_lock_is_left_alone(text, message):
    LOCK.write_text(text)
    outcome = generate()
    assert (outcome.status, message in outcome.output, LOCK.read_text()) == (2, True, text)


def test_targets_share_a_folder_and_a_lock():
    assert generate("--target", "sm_80").status == 0
    assert generate("--check").status == generate("--check", "--target", "sm_80").status == 0
    assert Counter(name.split("/")[0] for name in files()) == {"sm_80": 3, "sm_90a": 3, "kgen.lock": 1}


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_git_keeps_some_sources_and_the_lock_stands_for_the_rest():
    assert generate("--keep", "specs/b.kgen").status == 0
    for command in ("init -q", "clean -qfX generated"):
        subprocess.run(["git", *command.split()], check=True, env={"HOME": "."})
    assert set(files()) == {"kgen.lock", ".gitignore", f"sm_90a/{file_of('half').name}"}
    assert generate("--check").status == 0
    file_of("half").unlink()
    Path("specs/a.kgen").write_text(small_kernel("single"))
    output = generate("--check").output
    assert "missing, for half" in output
    assert "stale" in output


def test_an_instance_is_in_one_shard():
    counts = [generate("--shard", f"{index}/2", "--out", "parts").output for index in (1, 2)]
    assert sum(int(line.split()[0]) for line in counts) == 3
    assert files("parts") == {name: content for name, content in files().items() if name != "kgen.lock"}


def test_shards_are_even_and_a_new_instance_moves_few():
    draw, kinds = random.Random(0), ["matmul", "conv", ""]
    loads = {f"x{index}": Load(draw.choice(kinds), int(draw.lognormvariate(6, 0.6))) for index in range(600)}
    places = assign(loads, 8)
    for counted in (kinds, ["conv"]):
        costs = Counter()
        for name, load in loads.items():
            costs[places[name]] += load.cost * (load.kind in counted)
        assert max(costs.values()) <= 1.15 * costs.total() / 8
    assert assign(dict(reversed(loads.items())), 8) == places
    for index in range(6):
        after = assign(loads | {f"new{index}": Load("conv", 900)}, 8)
        assert sum(after[name] != place for name, place in places.items()) <= 0.05 * len(loads)
