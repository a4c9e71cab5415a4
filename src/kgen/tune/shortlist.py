"""Picks the schedules that are worth timing, and compiles them."""

import contextlib
from dataclasses import dataclass

from kgen.engines.schedule import Candidate
from kgen.engines.select import survey
from kgen.errors import Failure, Unsupported
from kgen.model.problem import Contents
from kgen.plan import Choice, Region
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.targets import Target
from kgen.toolchain.binary import compile_instance

_HOPELESS = 2.5  # times the best estimate
_LIKENESS_PENALTY = 0.12


@dataclass(frozen=True)
class Subject:
    """One region of a problem to tune, as plain data."""

    name: str
    signature: str
    region: Region
    sizes: Values
    scalars: Scalars
    contents: Contents
    replaces: str | None = None  # the key of a row for the whole kernel, which would hide this one


def shortlist(candidates: list[tuple[str, Candidate]], count: int) -> list[tuple[str, Candidate]]:
    """The best estimates, with a handicap for being like an earlier pick: the model errs alike on like schedules."""
    least = min((candidate.estimate_us for _, candidate in candidates), default=0)
    handicaps = {index: 1.0 for index, (_, x) in enumerate(candidates) if x.estimate_us <= _HOPELESS * least}
    picks: list[tuple[str, Candidate]] = []
    while handicaps and len(picks) < count:
        best = min(handicaps, key=lambda index: candidates[index][1].estimate_us * handicaps[index])
        del handicaps[best]
        picks.append(candidates[best])
        for index in handicaps:
            handicaps[index] += _LIKENESS_PENALTY * _likeness(candidates[index], candidates[best])
    return picks


def _likeness(one: tuple[str, Candidate], other: tuple[str, Candidate]) -> float:
    if one[0] != other[0]:
        return 0.0
    knobs = one[1].knobs
    equal = sum(other[1].knobs.get(name) == value for name, value in knobs.items())
    return 0.25 + 0.75 * (equal / max(1, len(knobs))) ** 3


def compiled_shortlist(target: Target, count: int, subject: Subject) -> list[Choice]:
    """The cost model's own choice comes first. One that does not compile is left out."""
    found, choices = survey(subject.region, subject.sizes, target, {}), []
    for engine, candidate in shortlist(found.candidates, count):
        with contextlib.suppress(Failure, Unsupported):
            choice = found.lower(engine, candidate).alone
            compile_instance(choice.instance)
            choices.append(choice)
    return choices
