"""What the terminal shows."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import rich.progress
import typer
from rich.console import Console
from rich.table import Table

from kgen.build.junit import write_junit
from kgen.build.results import TROUBLED, spoken_rate, spoken_time, write_json

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

_TABLE_ROWS = 20
_TIMED_HEADS = ("problem", "time", "speed", "of floor")
_REASONS = 40
_ALIKE = 5
_LOG_EVERY_S = 20

Row = dict[str, Any]  # a problem, as the results file has it


def track(doing: str, items: Iterable[Any], count: int) -> Iterable[Any]:
    """A progress bar on a terminal; in a log, a line now and then."""
    if not count:
        return items
    if not sys.stderr.isatty():
        return _logged(doing, items, count)
    return rich.progress.track(items, doing, count, console=Console(stderr=True), transient=True)


def _logged(doing: str, items: Iterable[Any], count: int) -> Iterator[Any]:
    started = said = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if (now := time.monotonic()) - said > _LOG_EVERY_S or (done == count and now - started > _LOG_EVERY_S):
            print(f"{doing}: {min(done, count)} of {count} after {now - started:.0f} s", file=sys.stderr, flush=True)
            said = now


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_some(lines: Sequence[str]) -> None:
    for line in lines[:_REASONS]:
        console.print(line)
    if len(lines) > _REASONS:
        console.print(f"... and {len(lines) - _REASONS:,} more; --json lists them all")


def show_troubles(problems: Sequence[Row]) -> None:
    """Failures first. Of many problems with one reason, only the first few are named."""
    alike: dict[tuple[str, str], list[Row]] = {}
    for problem in sorted((p for p in problems if p["reason"]), key=lambda p: p["status"] != "failed"):
        alike.setdefault((problem["status"], problem["reason"].replace("\n", "\n  ")), []).append(problem)
    lines = []
    for (status, reason), group in alike.items():
        lines += [f"{problem['source']}: {problem['name']}: {status}: {reason}" for problem in group[:_ALIKE]]
        if len(group) > _ALIKE:
            lines[-1] += f"\n  and {len(group) - _ALIKE:,} more for the same reason"
    show_some(lines)


def show_results(results: dict[str, Any]) -> None:
    problems, instances = results["problems"], results["instances"]
    _show_table([problem for problem in problems if problem["instance"]])
    show_troubles(problems)
    counts = Counter(problem["status"] for problem in problems)
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    shard = results.get("shard")
    part = f"shard {shard['index']}/{shard['count']}: " if shard else ""
    console.print(f"{part}{counted(len(problems), 'problem')}{statuses and ': '}{statuses}")
    fresh, cached = (sum(instance.get("cached") is flag for instance in instances) for flag in (False, True))
    console.print(
        f"{counted(len(instances), 'instance')} for {results['target']}: {fresh:,} compiled, {cached:,} cached"
    )
    for line in _what_ran(results):
        console.print(line)


def _what_ran(results: dict[str, Any]) -> Iterator[str]:
    passed = [problem for problem in results["problems"] if problem["status"] == "passed"]
    if results["device"] is None:
        yield "Nothing was run: no result was checked, and nothing was timed."
    elif passed and passed[0]["checked_on"] == "cpu":
        reduced = sum(problem["checked_size"] == "reduced" for problem in passed)
        sizes = f", {reduced:,} of them at reduced sizes" if reduced else ""
        yield f"Checked on the CPU emulator{sizes}. Nothing ran on a GPU, so nothing was timed."
    elif timed := [problem for problem in passed if problem["time_us"] and problem["floor_us"]]:
        total = spoken_time(sum(problem["time_us"] * problem["repeat"] for problem in timed))
        share = statistics.geometric_mean(problem["floor_us"] / problem["time_us"] for problem in timed)
        yield f"On the {results['device']}: {total} with repeats, at {share:.0%} of the floor (geometric mean)."
    if reused := sum(bool(problem.get("reused")) for problem in passed):
        yield f"{reused:,} had passed before and were not run again; --recheck runs them."


def _show_table(problems: list[Row]) -> None:
    timed = [problem for problem in problems if problem["time_us"] and problem["floor_us"]]
    if timed:
        longest = sorted(timed, key=lambda p: -p["time_us"] * p["repeat"])[:_TABLE_ROWS]
        shown = timed if len(timed) <= _TABLE_ROWS else longest
        rows = [
            (p["name"], spoken_time(p["time_us"]), spoken_rate(p), f"{p['floor_us'] / p['time_us']:.0%}") for p in shown
        ]
        if any(problem["peer_us"] for problem in shown):
            raced = [(*row, *_race(problem)) for row, problem in zip(rows, shown, strict=True)]
            _print_table((*_TIMED_HEADS, "peer", "its time", "ratio"), raced)
        else:
            _print_table(_TIMED_HEADS, rows)
        if len(shown) < len(timed):
            console.print(f"These {len(shown)} of {len(timed):,} take the most time; --json lists them all.\n")
    elif 0 < len(problems) <= 2 * _TABLE_ROWS:
        rows = [(p["name"], _engine(p["schedule"] or ""), p["status"], p["checked_size"] or "") for p in problems]
        _print_table(("problem", "engine", "status", "size checked"), rows)


def _print_table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column(heads[0], overflow="fold")
    for head in heads[1:]:
        table.add_column(head, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    # A log has no width to keep to.
    Console(markup=False, highlight=False, emoji=False, width=None if console.is_terminal else 400).print(table, "")


def _race(problem: Row) -> tuple[str, str, str]:
    if not problem["peer_us"]:
        return "", "", ""
    return problem["peer"] or "", spoken_time(problem["peer_us"]), f"{problem['peer_us'] / problem['time_us']:.2f}"


def _engine(schedule: str) -> str:
    return schedule.partition(",")[0].removeprefix("engine=")


def present(results: dict[str, Any], json_file: Path | None, junit_file: Path | None = None) -> int:
    """Write the results and show them. Returns the exit status that they call for."""
    try:
        if json_file:
            write_json(json_file, results)
        if junit_file:
            write_junit(junit_file, results)
    finally:
        show_results(results)
    return int(any(problem["status"] in TROUBLED for problem in results["problems"]))


def conclude(results: dict[str, Any], json_file: Path | None, junit_file: Path | None = None) -> NoReturn:
    raise typer.Exit(present(results, json_file, junit_file))
