"""What `kgen generate` does and says."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.build.choosing import choose_all
from kgen.build.drift import drift, folder_for, update
from kgen.build.generate import source_path
from kgen.build.results import listed, write_json
from kgen.build.runs import Chosen, Run, by_instance
from kgen.build.shards import Shard, in_shard
from kgen.build.workers import LocalPool
from kgen.cli import display
from kgen.cli.listing import listed_problems
from kgen.errors import Unsupported
from kgen.sources import Library
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Request:
    target: Target
    out: Path
    jobs: int
    tuned: bool
    shard: Shard | None
    whole: bool
    keep: Sequence[Path]


def generate(library: Library, request: Request, check: bool, json_file: Path | None) -> int:
    """The exit status."""
    with contextlib.closing(LocalPool(request.jobs)) as pool:
        runs = choose_all(library.problems, request.target, request.tuned, pool, display.track)
    runs = in_shard(runs, request.shard) if request.shard else runs
    groups = by_instance(runs)
    folder = folder_for(request.out, request.target, groups, request.whole, request.keep)
    problems = _rows(runs, library, request.shard)
    display.show_troubles(problems)
    sources = f"{display.counted(len(groups), 'source')} in {request.out}"
    if drifted := list(drift(folder)) if check else []:
        display.show_some(drifted)
        display.console.print(f"{request.out} has drifted from the specs; run this command without --check")
    elif check:
        display.console.print(f"{sources}: up to date")
    else:
        written, removed = update(folder)
        changes = f"{written:,} written, {len(groups) - written:,} unchanged, {removed:,} removed"
        display.console.print(f"{sources}: {changes}")
    if json_file:
        instances = [
            {"name": x.name, "engine": x.engine, "file": str(request.out / source_path(request.target, x))}
            for x in groups
        ]
        content = {"target": request.target.name, "device": None, "problems": problems, "instances": instances}
        write_json(json_file, content | {"drift": drifted if check else None})
    return int(bool(drifted) or any(problem["status"] for problem in problems))


def _rows(runs: Sequence[Run], library: Library, shard: Shard | None) -> list[dict[str, Any]]:
    """A problem has a status only if it has a trouble, since nothing was compiled."""
    rows: dict[str, dict[str, Any]] = {}
    blank = dict.fromkeys(("instance", "status", "reason"))
    for run in runs:
        problem, chosen = run.problem, run.chosen
        row = rows.setdefault(
            problem.name, listed(problem.name, problem.program.name, problem.repeat, problem.at) | blank
        )
        if isinstance(chosen, Chosen):
            row["instance"] = row["instance"] or chosen.source.name
        else:
            row |= {"status": "unsupported" if isinstance(chosen, Unsupported) else "failed", "reason": str(chosen)}
    skipped = tuple(item for item in library.skipped if not shard or shard.holds(item.name))
    return [*rows.values(), *(blank | row for row in listed_problems(Library((), (), skipped)))]
