"""Pairs problems with the instances that compute them."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

from kgen.engines.pins import pinned
from kgen.engines.select import choose
from kgen.errors import Error, Unsupported, suggest
from kgen.model.problem import Problem
from kgen.plan import Choice
from kgen.sources import Library
from kgen.tables.targets import Target


@dataclass(frozen=True, eq=False)
class Run:
    """One problem on one instance, or the reason why a schedule has none."""

    problem: Problem
    choice: Choice | Unsupported


def matches(patterns: Sequence[str], *names: str) -> bool:
    """Globs in which brackets are literal, since problems' names have them."""
    return not patterns or any(fnmatch.fnmatchcase(name, p.replace("[", "[[]")) for p in patterns for name in names)


def only(library: Library, patterns: Sequence[str]) -> Library:
    problems = tuple(p for p in library.problems if matches(patterns, p.name, p.program.name))
    skipped = tuple(item for item in library.skipped if matches(patterns, item.name))
    if patterns and not problems and not skipped:
        names = [program.name for program in library.programs]
        raise Error(f"no kernel or problem matches {' or '.join(patterns)}", hint=suggest(patterns[0], names[:200]))
    return Library(tuple(dict.fromkeys(problem.program for problem in problems)), problems, skipped)


def runs_of(problem: Problem, target: Target, tuned: bool = True) -> list[Run]:
    runs: dict[str, Run] = {}
    for pins in pinned(problem.program.kernel, target):
        try:
            choice = choose(problem.program, problem.sizes, target, pins, tuned=tuned)
            runs.setdefault(choice.schedule, Run(problem, choice))
        except Unsupported as refusal:
            runs.setdefault(str(refusal), Run(problem, refusal))
    return list(runs.values())
