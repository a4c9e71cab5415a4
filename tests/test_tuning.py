"""The tuner's choices, its table, and `kgen explain`. Times here are made up; validation is real."""

import dataclasses
import json

import pytest
from planting import in_part
from support import region_of
from typer.testing import CliRunner

from kgen.cli import application
from kgen.engines.select import signature, survey
from kgen.engines.tuning import Entry, StaleTuningWarning, format_table, nearest_table, read_table
from kgen.errors import Error, Location
from kgen.partition.search import choose
from kgen.runtime.emulator import Emulator
from kgen.sources import load_paths
from kgen.tables.targets import target_named
from kgen.tune import search, trial
from kgen.tune.shortlist import compiled_shortlist, shortlist

H100 = target_named("sm_90a")
SPEC = """kernel linear {
  x: f16[m, k]; w: f16[n, k]
  out y: f16[m, n] = relu(matmul(x, w))
  size m=40, n=24, k=72
  size m=40, n=24, k=72
  size m=3, n=24, k=72
}
kernel renamed { a: f16[i, l]; b: f16[j, l]; out c: f16[i, j] = relu(matmul(a, b)); size i=40, j=24, l=72 }
kernel decided { a: f16[i, l]; b: f16[j, l]; out c: f16[i, j] = matmul(a, b); size i=8, j=8, l=8; schedule engine=mma }
"""
UNUSUAL = "engine=mma, tile=64x64x32, warps=2x2x1, stages=2, split=1, cluster=1"


@pytest.fixture
def problems(tmp_path):
    (tmp_path / "linear.kgen").write_text(SPEC)
    return load_paths([tmp_path]).problems


@pytest.fixture
def settings(tmp_path):
    return search.Search(H100, "a card", nearest_table(tmp_path, H100), 3, 60, 1, 60)


def write_table(settings, problem, schedule):
    entry = Entry("a card", 1.5, schedule, Location(""))
    settings.table.parent.mkdir(exist_ok=True)
    settings.table.write_text(format_table({signature(region_of(problem), problem.sizes): entry}))


def test_a_table_decides_for_equal_problems_unless_it_is_ignored(problems, settings):
    write_table(settings, problems[0], UNUSUAL)
    chosen = [choose(p.program, p.sizes, H100, {}).schedule == UNUSUAL for p in problems[:4]]
    assert chosen == [True, True, False, True]
    assert choose(problems[0].program, problems[0].sizes, H100, {}, tuned=False).schedule != UNUSUAL


@pytest.mark.parametrize("schedule", ["engine=gone", "engine=mma, tile=7x7x7", "engine=mma, lost=2"])
def test_a_stale_entry_is_reported_and_passed_over(problems, settings, schedule):
    problem = problems[0]
    write_table(settings, problem, schedule)
    with pytest.warns(StaleTuningWarning, match="sm_90a.tsv:3"):
        choice = choose(problem.program, problem.sizes, H100, {})
    assert choice.schedule == choose(problem.program, problem.sizes, H100, {}, tuned=False).schedule
    assert len(search.pending(problems, settings, again=False)) == 2


def test_a_second_run_takes_only_what_is_left(problems, settings):
    assert [x.sizes["m"] for x in search.pending(problems, settings, again=False)] == [40, 3]
    write_table(settings, problems[0], UNUSUAL)
    assert [x.sizes["m"] for x in search.pending(problems, settings, again=False)] == [3]
    assert len(search.pending(problems, settings, again=True)) == 2
    assert len(search.pending(problems, dataclasses.replace(settings, gpu_name="another"), again=False)) == 2


def test_a_table_saved_on_windows_reads_the_same(problems, settings):
    write_table(settings, problems[0], UNUSUAL)
    clean = format_table(read_table(settings.table))
    settings.table.write_bytes(b"\xef\xbb\xbf" + clean.replace("\n", "\t\r\n\r\n").encode())
    assert format_table(read_table(settings.table)) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"), [("format 1", "format 2", "format 1"), ("\t1.50", " 1.50", r"tsv:3:1.*cannot be read")]
)
def test_a_damaged_table_is_refused_with_its_line(problems, settings, old, new, message):
    write_table(settings, problems[0], UNUSUAL)
    settings.table.write_text(settings.table.read_text().replace(old, new))
    with pytest.raises(Error, match=message):
        read_table(settings.table)


def test_the_shortlist_starts_with_the_default_and_spans_engines(problems):
    found = survey(region_of(problems[0]), problems[0].sizes, H100, {})
    picks = shortlist(found.candidates, 8)
    assert picks[0] == found.candidates[0]
    assert len({engine for engine, _ in picks}) > 1


def test_a_fast_but_wrong_schedule_cannot_win(problems, settings, monkeypatch):
    subject = search.pending(problems, settings, again=False)[0]
    slow, right = compiled_shortlist(H100, 2, subject)
    body = right.instance.body.replace("await_previous_kernel();", "return;")
    wrong = dataclasses.replace(
        in_part(right, instance=dataclasses.replace(right.instance, body=body)), schedule="idle"
    )
    times = {slow: 9.0, right: 5.0, wrong: 1.0}
    monkeypatch.setattr(trial, "_time", lambda gpu, program, subject, choices, replays: [times[x] for x in choices])
    verdict = trial.try_out(Emulator(), subject, [slow, wrong, right])
    assert (verdict.winner.schedule, verdict.winner.time_us) == (right.schedule, 5.0)
    assert ["never written" in (timing.reason or "") for timing in verdict.timings] == [False, True, False]


@pytest.mark.gpu
def test_tune_writes_a_table_that_a_second_run_keeps(problems, tmp_path):
    arguments = ["tune", str(tmp_path), "--candidates", "3", "--jobs", "2", "--json", str(tmp_path / "times.json")]
    assert CliRunner().invoke(application(), arguments).exit_code == 0
    winners = {row["winner"]["schedule"] for row in json.loads((tmp_path / "times.json").read_text())["tuned"]}
    (table,) = (tmp_path / "tuning").iterdir()
    assert {entry.schedule for entry in read_table(table).values()} == winners
    assert "nothing to tune" in CliRunner().invoke(application(), arguments).output


def test_explain_says_what_was_chosen_and_what_was_not(problems, settings, tmp_path):
    write_table(settings, problems[0], UNUSUAL)
    result = CliRunner().invoke(application(), ["explain", str(tmp_path), "--only", "renamed", "--target", "sm_90a"])
    assert result.exit_code == 0
    for expected in (UNUSUAL, "sm_90a.tsv:3", " registers", "of shared memory", "engine=direct", "wgmma: "):
        assert expected in result.output


def test_explain_gives_the_reason_for_a_refusal(tmp_path):
    (tmp_path / "a.kgen").write_text(SPEC.replace("engine=mma", "engine=wgmma"))
    result = CliRunner().invoke(application(), ["explain", str(tmp_path), "--only", "decided", "--target", "sm_80"])
    assert result.exit_code == 1
    assert "sm_80 has no wgmma" in result.output


def test_explain_shows_a_loser_whose_text_starts_the_winners(tmp_path):
    (tmp_path / "a.kgen").write_text(SPEC.replace("k=72", "k=65536"))
    problem = load_paths([tmp_path]).problems[0]
    found = survey(region_of(problem), problem.sizes, H100, {})
    texts = [found.schedule(*pair) for pair in found.candidates]
    winner, loser = next((a, b) for a in texts for b in texts if a != b and a.startswith(b))
    write_table(search.Search(H100, "a card", nearest_table(tmp_path, H100), 3, 60, 1, 60), problem, winner)
    arguments = ["explain", str(tmp_path), "--only", problem.name, "--target", "sm_90a", "--alternatives", "9999"]
    assert f"us: {loser}\n" in CliRunner().invoke(application(), arguments).output
