"""The choices that are in use. A new one joins them only where none of them is nearly as good."""

import contextlib
import functools
import math
import warnings
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kgen.dispatch.cells import cell_top, changed
from kgen.dispatch.choosing import Best, Chooser
from kgen.errors import Unsupported
from kgen.plan import Choice
from kgen.runtime.evaluator import Evaluator, evaluator
from kgen.symbolic import Values

REMEMBERED = 1024  # of anything that is kept for each size
MOST_OPTIONS = 64  # that a new size is tried on
NEARLY = 1.12  # how much slower than the best an instance may be expected to be, where sizes are planned for
_HOPELESS = 1.4  # so much slower counts as not serving a size at all

_Value = TypeVar("_Value")


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value, most: int = REMEMBERED) -> _Value:
    """The oldest entry gives way."""
    if len(cache) >= most and key not in cache:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


@dataclass(frozen=True, eq=False)
class Option:
    choice: Choice
    is_pinned: bool  # as far as the kernel has schedules, it obeys them

    @functools.cached_property
    def conditions(self) -> Evaluator:
        return evaluator(self.choice.plan.conditions)


class Pool:
    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._options: dict[Hashable, Option] = {}

    def served(self, sizes: Values, changing: Collection[str], slack: float, ahead: Sequence[float] = ()) -> Option:
        """A new instance is chosen for sizes so many times larger too."""
        best = self._chooser.best(sizes, changing)
        if loaded := self.nearly_as_good(best, sizes, slack):
            return loaded
        probes = [(sizes, best)]
        for factor in ahead:
            grown = {dim: cell_top(round(sizes[dim] * factor)) for dim in changing}
            if larger := changed(self._chooser.program, sizes, grown):
                with contextlib.suppress(Unsupported):
                    probes.append((larger, self._chooser.best(larger, changing)))
        return self.adopt(self._most_useful(probes, slack) if probes[1:] else best)

    def _most_useful(self, probes: Sequence[tuple[Values, Best]], slack: float) -> Best:
        """Of the probes' bests that are nearly as good at the first, the one that gains most on the pool at all."""
        chooser = self._chooser

        def slowness(choice: Choice, sizes: Values, best: Best) -> float:
            is_able = choice.plan.accepts(chooser.values(sizes))
            return chooser.estimate_us(choice, sizes) / best.choice.estimate_us if is_able else math.inf

        now = [min(_HOPELESS, self.fastest(sizes)[1] / best.choice.estimate_us) for sizes, best in probes]
        later = (best for _, best in probes[1:] if not best.refusal and slowness(best.choice, *probes[0]) <= slack)
        return min(
            [probes[0][1], *later],
            key=lambda x: sum(min(known, slowness(x.choice, *probe)) for known, probe in zip(now, probes, strict=True)),
        )

    def nearly_as_good(self, best: Best, sizes: Values, slack: float) -> Option | None:
        option, estimate_us = self.fastest(sizes, must_be_pinned=not best.refusal)
        return option if estimate_us <= slack * best.choice.estimate_us else None

    def fastest(self, sizes: Values, must_be_pinned: bool = True) -> tuple[Option | None, float]:
        able = (x for x in self._options.values() if (x.is_pinned or not must_be_pinned) and self.accepts(x, sizes))
        estimates = {option: self._chooser.estimate_us(option.choice, sizes) for option in able}
        for option, estimate_us in sorted(estimates.items(), key=lambda pair: pair[1]):
            with contextlib.suppress(Unsupported):
                if estimate_us < math.inf and not self._chooser.has_needless_launch(option.choice, sizes):
                    return option, estimate_us
        return None, math.inf

    def accepts(self, option: Option, sizes: Values) -> bool:
        return all(option.conditions(self._chooser.values(sizes)))

    def adopt(self, best: Best) -> Option:
        if best.refusal:
            message = f"{self._chooser.program.name}: kgen chooses a schedule for these arrays, since {best.refusal}"
            warnings.warn(message, stacklevel=7)
        return self.add(Option(best.choice, not best.refusal))

    def add(self, option: Option) -> Option:
        """Or its equal, if that is here already."""
        key = (*(instance.name for instance in option.choice.instances), option.choice.plan)
        return remember(self._options, key, self._options.get(key, option), MOST_OPTIONS)
