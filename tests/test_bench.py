"""What `kgen bench` makes of a build's results."""

import json
import runpy
from pathlib import Path

import pytest

from kgen.bench import run
from kgen.bench.summary import NO_PEER, describe_refusals
from kgen.build.settings import Machine, Settings
from kgen.sources import load_paths, load_text
from kgen.tables.targets import DEFAULT_TARGET

ROOT = Path(__file__).resolve().parents[1]
SPEC = """
kernel k {
  x: f32[n]
  a: f32 = 1
  b: f32 = 1
  out y: f32[n] = a * x + b * old(y)
  size n=8, a=2
  size n=8, a=3 repeat 5
  size n=8, b=0
  size n=9
}
"""


def row_of(problem, status="passed", reason=None, peers=None):
    result = {"status": status, "reason": reason, "peers": peers}
    return {"name": problem.name, **result, "runs": [result]}


def test_equal_problems_are_raced_once_and_a_disagreement_fails(monkeypatch):
    def build(library, settings, track, measure):
        def row(problem):
            peer = {"name": "PyTorch", "agrees": problem.sizes["n"] == 8, "difference": 0.5}
            return row_of(problem, peers=[peer])

        return {"problems": list(map(row, library.problems))}

    monkeypatch.setattr(run, "build", build)
    rows = run.bench(load_text(SPEC), None, None, modes=())["problems"]
    assert [(row["name"], row["repeat"], row["same_as"], row["status"]) for row in rows] == [
        ("k[n=8,a=2]", 1, None, "passed"),
        ("k[n=8,a=3]", 5, "k[n=8,a=2]", "passed"),
        ("k[n=8,b=0]", 1, None, "passed"),
        ("k[n=9]", 1, None, "failed"),
    ]
    assert "kgen and PyTorch disagree" in rows[-1]["reason"]


@pytest.mark.parametrize(
    ("status", "reason", "alone"),
    [
        ("unsupported", f"{NO_PEER}the race does not fit", True),
        ("failed", f"{NO_PEER}cuDNN broke the race\nto repeat it: kgen build", True),
        ("failed", "y[n=3] is wrong", False),
    ],
)
def test_kgen_is_timed_alone_only_when_the_trouble_is_a_peers(monkeypatch, tmp_path, status, reason, alone):
    def build(library, settings, track, measure=None):
        if not measure:
            assert [problem.sizes["n"] for problem in library.problems] == [9]
        rows = (row_of(x, status, reason) if measure and x.sizes["n"] == 9 else row_of(x) for x in library.problems)
        return {"problems": list(rows)}

    monkeypatch.setattr(run, "build", build)
    settings = Settings(Machine(DEFAULT_TARGET, "gpu"), tmp_path, 1, 1)
    row = run.bench(load_text(SPEC), settings, None, modes=())["problems"][-1]
    assert (row["status"], row["reason"]) == ("passed" if alone else status, reason.splitlines()[0])


def test_a_refusal_is_recorded_apart_from_the_timed_peers(monkeypatch):
    timed, refusal = {"name": "cuBLASLt", "time_us": 2}, {"way": "cublasLtMatmul", "role": "whole", "error": "no"}
    monkeypatch.setattr(
        run, "build", lambda library, *_: {"problems": [row_of(x, peers=[timed, refusal]) for x in library.problems]}
    )
    rows = run.bench(load_text(SPEC), None, None, modes=())["problems"]
    for result in (rows[0], *rows[0]["runs"]):
        assert (result["status"], result["peers"], result["refusals"]) == ("passed", [timed], [refusal])
    assert list(describe_refusals(rows)) == ["cublasLtMatmul was passed over on 3 of 3 problems: no"]


def test_the_tables_of_models_take_the_best_peer_and_add_up_the_parts(tmp_path, capsys):
    def row(kernel, time_us, repeat=1):
        times = {"whole": 30, "compiled": 20, "copy": 1}
        peers = [{"role": role, "calls": "", "time_us": time} for role, time in times.items()]
        fields = {"status": "passed", "same_as": None, "floor_us": 5, "peer": "PyTorch", "peer_us": 30, "peers": peers}
        return {"name": kernel, "kernel": kernel, "time_us": time_us, "repeat": repeat, **fields}

    files = {"models-compiled-graphs": [row("whole_bert", 10)], "parts": [row("bert_a", 4, 2), row("bert_b", 3)]}
    for name, rows in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"problems": rows}))
    runpy.run_path(str(ROOT / "benchmarks" / "figures.py"))["main"](tmp_path)
    printed = capsys.readouterr().out
    assert "as one kernel | PyTorch, eager or compiled | 1 | **2.00**" in printed
    assert "| `whole_bert` | as separate kernels | 10.0 | 11.0 | 1.10 |" in printed


def test_the_script_makes_every_row_of_the_published_table():
    groups = runpy.run_path(str(ROOT / "benchmarks" / "figures.py"))["GROUPS"]
    section = (ROOT / "docs" / "performance.md").read_text().partition("## Single operators")[2]
    tables = [part.partition("\n\n")[0] for part in section.split("| problems | peer |")[1:3]]
    titles = [[" | ".join(line[2:].split(" | ")[:2]) for line in table.splitlines()[2:]] for table in tables]
    assert sum(map(len, titles)) > 10
    for published in titles:
        assert published == [x.title for x in groups if x.title in published]


def test_a_draw_of_shapes_follows_from_its_seed_and_can_be_read(tmp_path):
    draw, texts = runpy.run_path(str(ROOT / "benchmarks" / "shapes.py"))["main"], []
    for seed in (1, 2, 1):
        draw(tmp_path, seed, 40, 30)
        texts.append([path.read_text() for path in sorted(tmp_path.iterdir())])
    assert texts[0] == texts[2] != texts[1]
    assert [len(load_paths([path]).problems) for path in sorted(tmp_path.iterdir())] == [30, 40]
