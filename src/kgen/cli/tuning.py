"""What `kgen tune` prints and writes."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from kgen.build.tasks import raise_if_fatal
from kgen.errors import Error
from kgen.files import write_file
from kgen.tune.search import Search
from kgen.tune.shortlist import Subject
from kgen.tune.trial import Verdict

FORMAT = 1


def show(outcomes: Iterable[tuple[Subject, Verdict | Error]], total: int, search: Search, file: Path | None) -> None:
    """A line for each problem as it ends. The exit status is 1 if a problem has no winner or a schedule was wrong."""
    records, gains, troubled = [], [], False
    try:
        for subject, verdict in outcomes:
            raise_if_fatal(verdict)
            records.append(_record(subject, verdict))
            print(f"[{len(records)}/{total}] {subject.name}: {_describe(verdict)}", flush=True)
            if isinstance(verdict, Verdict) and verdict.winner:
                first = next(x for x in verdict.timings if x.schedule == verdict.winner.schedule)
                gains.append(verdict.timings[0].time_us / first.time_us)
            troubled |= isinstance(verdict, Error) or any(timing.reason for timing in verdict.timings)
    finally:
        if file:
            content = {"format": FORMAT, "target": search.target.name, "device": search.gpu_name, "tuned": records}
            write_file(file, json.dumps(content, indent=1).encode())
    if gains:
        gain = statistics.geometric_mean(gains)
        print(f"{len(gains)} tuned into {search.table}: {gain:.2f} times the speed of the cost model's choices")
    if not total:
        print(f"nothing to tune: each problem is in {search.table}, or its kernel has a schedule")
    elif len(records) < total:
        print(f"the budget ended with {total - len(records)} left; the same command goes on with them")
    raise typer.Exit(int(troubled))


def _describe(verdict: Verdict | Error) -> str:
    if isinstance(verdict, Error):
        return str(verdict)
    head = f"{verdict.winner.time_us:.2f} us with {verdict.winner.schedule}" if verdict.winner else "no winner"
    return "\n".join([head, *(f"  wrong with {x.schedule}: {x.reason}" for x in verdict.timings if x.reason)])


def _record(subject: Subject, verdict: Verdict | Error) -> dict[str, Any]:
    outcome = asdict(verdict) if isinstance(verdict, Verdict) else {"winner": None, "timings": []}
    reason = str(verdict) if isinstance(verdict, Error) else None
    return {"name": subject.name, "signature": subject.signature, "reason": reason, **outcome}
