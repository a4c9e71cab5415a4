"""What every engine shares: knobs, the request that it answers, and its answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kgen.engines.draft import Draft
from kgen.errors import Unsupported
from kgen.model.graph import Node
from kgen.model.program import Program
from kgen.model.syntax import KnobValue, format_knob
from kgen.normal.outline import Claim, Outline
from kgen.symbolic import Int, Values
from kgen.tables.targets import Target

Knobs = Mapping[str, KnobValue]
# What a knob takes: that many positive numbers (1 is a plain number, 3 a shape such as 64x64x32), or one of some words.
KnobKind = int | tuple[str, ...]
YES_NO = ("no", "yes")
AUTO = "auto"  # as an engine: kgen's own choice, beside the kernel's other schedules
# What every engine takes. `offsets=wide` gives offsets 64 bits, so that one instance serves tensors of any size.
COMMON_KNOBS: Mapping[str, KnobKind] = {"offsets": ("wide",)}
FUSE = "fuse"  # no engine's knob, but the search's: whether a region may own more collectives than its anchor
SORT = "sort"  # the search's too: whether rows that choose their weights are first sorted by their choice
SEARCH_KNOBS = (FUSE, SORT)


def format_knobs(knobs: Knobs) -> str:
    return ", ".join(f"{name}={format_knob(value)}" for name, value in knobs.items())


@dataclass(frozen=True)
class Request:
    target: Target
    values: Values  # of every variable that a plan may use
    pins: Knobs = field(default_factory=dict)  # what a `schedule` line has fixed

    def options(self, knob: str, menu: Iterable[Any]) -> Iterable[Any]:
        """The values to try: the pinned one, whether the menu has it or not, or else the menu."""
        return (self.pins[knob],) if knob in self.pins else menu

    def holds(self, conditions: Iterable[Int]) -> bool:
        return all(condition(self.values) for condition in conditions)


@dataclass(frozen=True)
class Candidate:
    knobs: Knobs  # all of the engine's, so that pinning them gives this candidate again
    estimate_us: float
    lower: Callable[[Draft], None]
    terms: Mapping[str, float] = field(default_factory=dict)  # what the estimate is made of, for fitting its weights
    model: str = ""  # which set of weights


@dataclass(frozen=True)
class Rejection:
    knobs: Knobs
    reason: str
    matters: bool = True  # false if the engine is for other chips or another kind of problem, and `explain` is silent


Answers = Iterator[Candidate | Rejection]


def fastest(answers: Answers) -> Candidate:
    listed = list(answers)
    if candidates := [answer for answer in listed if isinstance(answer, Candidate)]:
        return min(candidates, key=lambda candidate: candidate.estimate_us)
    raise Unsupported(f"no schedule fits ({'; '.join({x.reason: 0 for x in listed if isinstance(x, Rejection)})})")


@dataclass(frozen=True)
class Engine:
    name: str
    knobs: Mapping[str, KnobKind]
    propose: Callable[[Any, Request], Answers]  # takes its shape's normal form
    features: frozenset[str] = frozenset()  # that a target needs for it


@dataclass(frozen=True)
class Shape:
    """A kind of region: which parts of a graph are of it, their normal form, and the engines that can compute that."""

    name: str
    normalise: Callable[[Program, Values], Any]
    signature: Callable[[Any, Values], str]  # a normal form at some sizes, on one line, as a tuning table's key
    engines: tuple[Engine, ...]
    claims: Callable[[Outline, Node], Iterable[Claim]] = lambda outline, anchor: ()  # the plainest first

    def best(self, program: Program, request: Request) -> Candidate:
        """For an engine whose steps are regions of other shapes."""
        form = self.normalise(program, request.values)
        return fastest(answer for engine in self.engines for answer in engine.propose(form, request))
