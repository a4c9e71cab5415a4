"""Problems, paired with the instances that compute them."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kgen.check.floor import Work
from kgen.errors import Error, suggest
from kgen.model.problem import Problem
from kgen.sources import Library
from kgen.symbolic import Values


@dataclass(frozen=True)
class Source:
    """An instance's file."""

    name: str
    engine: str
    text: str
    digest: str  # of this text and the emulator's
    schedule: str = field(compare=False)  # that of a region which it computes


@dataclass(frozen=True)
class Chosen:
    """What the build's own process needs of a `Choice`. Only workers unpack the choice itself."""

    sources: tuple[Source, ...]  # first, that of the region that should take longest
    schedule: str
    work: Work
    launches: int
    workspace_bytes: int
    advice: tuple[str, ...]
    key: str  # the same for equal problems on one instance, whatever their kernels are called
    packed: bytes
    within: Values | None = None  # where it is checked, if it serves a part of a range below its upper end

    @property
    def source(self) -> Source:
        return self.sources[0]


@dataclass(frozen=True, eq=False)
class Run:
    """One problem on its instances, or the reason why a schedule has none."""

    problem: Problem
    chosen: Chosen | Error


Groups = dict[Source, list[tuple[Run, Chosen]]]


def by_instance(runs: Iterable[Run]) -> Groups:
    """A run of several regions is in the group of each."""
    groups: Groups = {}
    for run in runs:
        if isinstance(run.chosen, Chosen):
            for source in run.chosen.sources:
                groups.setdefault(source, []).append((run, run.chosen))
    return groups


def matches(patterns: Sequence[str], *names: str) -> bool:
    """Globs in which brackets are literal, since problems' names have them."""
    return not patterns or any(fnmatch.fnmatchcase(name, p.replace("[", "[[]")) for p in patterns for name in names)


def only(library: Library, patterns: Sequence[str]) -> Library:
    problems = tuple(p for p in library.problems if matches(patterns, p.name, p.program.name))
    skipped = tuple(item for item in library.skipped if matches(patterns, item.name))
    names = [name for p in problems for name in (p.name, p.program.name)] + [item.name for item in skipped]
    for pattern in patterns:
        if not matches([pattern], *names):
            known = [program.name for program in library.programs]
            hint = suggest(pattern, known)
            short = hint if len(hint) < 400 else "`kgen list` shows their names"
            raise Error(f"no kernel or problem matches {pattern}", hint=short)
    return Library(tuple(dict.fromkeys(problem.program for problem in problems)), problems, skipped)
