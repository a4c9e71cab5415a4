"""What is best at sizes that nobody listed, and what an instance that was made for others would cost there."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kgen.engines.pins import pinned
from kgen.engines.schedule import Knobs
from kgen.engines.select import Survey, signature, survey
from kgen.engines.tuning import look_up_near, read_knobs
from kgen.errors import Unsupported
from kgen.model.program import Program
from kgen.partition.memory import joined
from kgen.partition.search import Decision, Search
from kgen.plan import Choice, Part, plan_values
from kgen.symbolic import Int, Values
from kgen.tables.targets import Target

_TRUSTED = (
    1.1  # a near row is passed over if the cost model expects it to be more than so much slower than its own pick
)
_MOST_TRIED = 24  # candidates, for one that bakes nothing in


@dataclass(frozen=True)
class Best:
    choice: Choice
    is_measured: bool  # by a tuning row for just these sizes
    refusal: Unsupported | None  # why the kernel's own schedules were passed over


@dataclass(frozen=True)
class Chooser:
    program: Program
    target: Target
    addresses: Values  # their low bits
    tuned: bool = True

    def best(self, sizes: Values, changing: Collection[str] = (), is_listed: bool = False) -> Best:
        """Of the kernel's own schedules, the one that should be fastest here. If none can run, kgen's.

        Listed sizes get just what `kgen build` gives them.
        """
        search, outcomes, refusals = Search(self.program, sizes, self.target, self.addresses), [], []
        for pins in pinned(self.program.kernel, self.target):
            try:
                outcomes.append(search.decide(pins, self.tuned))
            except Unsupported as refusal:
                if not pins:
                    raise
                refusals.append(refusal)
        outcome = min(outcomes or [search.decide({}, self.tuned)], key=lambda x: x.choice.estimate_us)
        choice, loose = outcome.choice, {dim for dim in changing if sizes[dim] > 1}
        if not is_listed:
            parts = [self._part(search, decision, sizes, loose) for decision in outcome.decisions]
            if any(new is not old for new, old in zip(parts, choice.parts, strict=True)):
                schedule = "; ".join(dict.fromkeys(part.schedule for part in parts))
                choice = joined(parts, outcome.cover.temporaries, schedule, self.values(sizes))
        return Best(choice, any(x.entry for x in outcome.decisions), None if outcomes else refusals[0])

    def values(self, sizes: Values) -> Values:
        return plan_values(sizes, self.target.sm_count, self.addresses)

    def estimate_us(self, choice: Choice, sizes: Values) -> float:
        """Infinite if its schedule is not offered at these sizes."""
        try:
            found = [self._survey(part, sizes).candidates for part in choice.parts]
        except Unsupported:
            return math.inf
        return sum(candidates[0][1].estimate_us if candidates else math.inf for candidates in found)

    def has_needless_launch(self, choice: Choice, sizes: Values) -> bool:
        """As when it copies an operand that was ragged, and is not here. Its estimate leaves that out."""
        several = (part for part in choice.parts if len(part.plan.launches) > 1)
        return any(len(x.plan.launches) > len(self._survey(x, sizes).best().plan.launches) for x in several)

    def _survey(self, part: Part, sizes: Values) -> Survey:
        addresses = {name: self.addresses.get(name, 0) for name in part.region.program.tensors}
        return survey(part.region, sizes, self.target, _knobs(part.schedule), addresses)

    def _part(self, search: Search, decision: Decision, sizes: Values, changing: Collection[str]) -> Part:
        """The first that bakes in no size that changes."""
        parts = self._preferences(search, decision, sizes)
        return next((part for part in parts if not _bakes(part, changing, self.program)), decision.part)

    def _preferences(self, search: Search, decision: Decision, sizes: Values) -> Iterator[Part]:
        region = decision.part.region
        is_open = self.tuned and not decision.pins and not decision.entry and not any(self.addresses.values())
        if is_open and (row := look_up_near(self.program, self.target, signature(region, sizes))):
            with contextlib.suppress(Unsupported):
                if (
                    near := search.survey(region, row.knobs).best()
                ).estimate_us <= _TRUSTED * decision.part.estimate_us:
                    yield near
        yield decision.part
        answers = search.survey(region, {} if decision.entry else decision.pins)
        engines = dict(reversed(answers.candidates))
        fastest_of_each = sorted(engines.items(), key=lambda pair: pair[1].estimate_us)
        for engine, candidate in (*answers.candidates[:_MOST_TRIED], *fastest_of_each):
            with contextlib.suppress(Unsupported):
                yield answers.lower(engine, candidate)


@functools.lru_cache(maxsize=1024)
def _knobs(schedule: str) -> Knobs:
    return read_knobs(schedule)


def _bakes(part: Part, dims: Collection[str], program: Program) -> bool:
    """Whether it takes only one value of some of them."""

    def depends(value: Int) -> bool:
        if value.name in program.derived:
            return depends(program.derived[value.name])
        return value.name in dims or (value.op != "%" and any(map(depends, value.args)))

    equations = (x for x in part.plan.conditions if x.op == "==" and any(side.is_const for side in x.args))
    return bool(dims) and any(map(depends, equations))
