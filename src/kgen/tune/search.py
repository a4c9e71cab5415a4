"""Works through a library's problems within a budget, and writes the table after each."""

import functools
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kgen.build.tasks import open_device
from kgen.build.workers import run_tasks
from kgen.dispatch.ranges import each_once, range_variants
from kgen.engines.pins import pinned
from kgen.engines.select import signature
from kgen.engines.tuning import Entry, Table, format_table, read_table
from kgen.errors import Error, Failure, Location, Unsupported
from kgen.files import clear_partials, write_atomically
from kgen.model.problem import Problem
from kgen.partition import search as partition
from kgen.plan import Choice
from kgen.runtime.gpu import Gpu
from kgen.tables.targets import Target
from kgen.tune.shortlist import Subject, compiled_shortlist
from kgen.tune.trial import Verdict, try_out

Shortlisted = tuple[Subject, list[Choice] | Error]


@dataclass(frozen=True)
class Search:
    target: Target
    gpu_name: str
    table: Path
    candidates: int
    budget_s: float
    jobs: int
    limit_s: float


def pending(problems: Iterable[Problem], search: Search, again: bool) -> list[Subject]:
    """One region for each signature that the table lacks. A kernel with a `schedule` line has made its choice."""
    table = {} if again else _table(search)
    subjects: dict[str, Subject] = {}
    free = (problem for problem in problems if {} in pinned(problem.program.kernel, search.target))
    for problem in (each for listed in free for each in _within(listed, search.target)):
        covers = partition.Search(problem.program, problem.sizes, search.target)
        whole, _ = covers.whole_entry() or (None, None)
        if whole and whole in table and table[whole].gpu == search.gpu_name:
            continue
        for number, region in enumerate(regions := covers.cover({}).regions, start=1):
            key, name = (
                signature(region, problem.sizes),
                f"{problem.name}, region {number}" if regions[1:] else problem.name,
            )
            entry = table.get(key)
            is_known = entry and entry.gpu == search.gpu_name and covers.survey(region, entry.knobs).candidates
            if key not in subjects and not is_known:
                subjects[key] = Subject(name, key, region, problem.sizes, problem.scalars, problem.contents, whole)
    return list(subjects.values())


def _within(problem: Problem, target: Target) -> Iterator[Problem]:
    """A range is tuned at its upper end, and at the largest sizes that each of its other instances serves."""
    yield problem
    for variant in each_once(range_variants(problem.program, problem.sizes, problem.ranges, target, tuned=False))[1:]:
        where = ",".join(f"{dim}={variant.sizes[dim]}" for dim in problem.ranges)
        yield replace(problem, name=f"{problem.name} at {where}", sizes=variant.sizes, contents={}, ranges={})


def _table(search: Search) -> Table:
    return read_table(search.table) if search.table.is_file() else {}


def tune(subjects: Sequence[Subject], search: Search) -> Iterator[tuple[Subject, Verdict | Error]]:
    """Each subject that the budget reaches, with its outcome."""
    deadline = time.monotonic() + search.budget_s
    for (subject, _), verdict in run_tasks(_try_out, _shortlists(subjects, search, deadline), 1, search.limit_s):
        if isinstance(verdict, Verdict) and (winner := verdict.winner):
            entry = Entry(search.gpu_name, winner.time_us, winner.schedule, Location(str(search.table)))
            kept = {key: row for key, row in _table(search).items() if key != subject.replaces}
            clear_partials(search.table.parent)
            write_atomically(search.table, format_table({**kept, subject.signature: entry}).encode())
        yield subject, verdict


def _shortlists(subjects: Sequence[Subject], search: Search, deadline: float) -> Iterator[Shortlisted]:
    """A thread keeps the compilers busy while the GPU times what they have made."""
    ready: queue.SimpleQueue[Shortlisted | None] = queue.SimpleQueue()

    def compile_all() -> None:
        wanted = (subject for subject in subjects if time.monotonic() < deadline)
        task = functools.partial(compiled_shortlist, search.target, search.candidates)
        try:
            for shortlisted in run_tasks(task, wanted, max(1, search.jobs - 1), search.limit_s):
                ready.put(shortlisted)
        finally:
            ready.put(None)

    threading.Thread(target=compile_all, daemon=True).start()
    while (shortlisted := ready.get()) and time.monotonic() < deadline:
        yield shortlisted


def _try_out(shortlisted: Shortlisted) -> Verdict:
    subject, choices = shortlisted
    if isinstance(choices, Failure) or not choices:
        raise Unsupported(f"no schedule could be compiled{f': {choices}' if choices else ''}")
    if isinstance(choices, Error):
        raise choices
    gpu = open_device("gpu")
    assert isinstance(gpu, Gpu)
    return try_out(gpu, subject, choices)
