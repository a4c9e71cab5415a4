"""Finds each size that a call brings an instance. docs/python.md says what a caller sees of it."""

import contextlib
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from kgen.dispatch.cells import cell_top, changed
from kgen.dispatch.choosing import Chooser
from kgen.dispatch.pool import MOST_OPTIONS, Option, Pool, remember
from kgen.dispatch.ranges import covering
from kgen.dispatch.variants import Variant, ranked
from kgen.errors import Unsupported
from kgen.model.problem import Ranges
from kgen.symbolic import Values

_MOST_RANGES = 256
_STEADY_VALUES = 6  # a dimension that has had more is changing; the layers of one model give it fewer
_STEADY_SLACK = 1.05  # how much slower than the best a loaded instance may be expected to be
_CHANGING_SLACK = 1.1
_SLACK_GROWTH = 0.008  # with each instance, so that compiling comes to an end
_MOST_GROWN = 32
_AHEAD = (1.25, 1.5, 2, 3, 4)  # a size that changes mostly grows


@dataclass(frozen=True)
class _Span:
    """Sizes that are planned for."""

    top: Values
    ranges: Ranges
    fixed: tuple[tuple[str, int], ...]
    options: dict[Variant, Option] = field(default_factory=dict)  # empty until it is needed

    def holds(self, sizes: Values) -> bool:
        return all([sizes[name] == x for name, x in self.fixed] + [sizes[dim] in x for dim, x in self.ranges.items()])


class Dispatcher:
    """For one kernel, one target and one alignment of its tensors. Threads may share it."""

    def __init__(self, chooser: Chooser, listed: Iterable[tuple[Values, Ranges]] = ()) -> None:
        program = self._program = chooser.program
        self.chooser, self._pool, self._lock = chooser, Pool(chooser), threading.Lock()
        self._names = (*program.free, *program.open_geometry)
        self._extents = [name for name in self._names if name not in program.stride_names]
        taps = {window.tap for window in program.windows}
        self._seen: dict[str, set[int]] = {dim: set() for dim in program.free if dim in {*self._extents} - taps}
        self._changing: frozenset[str] = frozenset()
        self._listed: set[Hashable] = set()
        self._spans: dict[Hashable, _Span] = {}
        self._exact: dict[Hashable, Option] = {}
        self._cells: dict[Hashable, list[Option]] = {}
        self._ranked: dict[Hashable, list[Option]] = {}
        for sizes, ranges in listed:
            self._listed.add(self._key(sizes))
            if ranges:
                self._span(sizes, ranges)

    def option(self, values: Values) -> Option:
        """`values` are a call's, with every variable that a plan may use."""
        with self._lock:
            key = self._key(values)
            if known := self._exact.get(key):
                return known
            if key not in self._listed:
                if planned := self._spans and self._planned(values):
                    return planned
                self._notice(values)
                if self._changing:
                    return self._in_cell(values)
            return self._steady(self._sizes(values))

    def prepare(self, top: Values, ranges: Ranges) -> list[Option]:
        """All that calls within the ranges will get. `top` has the sizes at their upper ends."""
        with self._lock:
            if not ranges:
                return [self._exact.get(self._key(top)) or self._steady(top)]
            return list(dict.fromkeys(self._covered(self._span(top, ranges)).values()))

    def _key(self, sizes: Values) -> tuple[int, ...]:
        return tuple([sizes[name] for name in self._names])

    def _sizes(self, values: Values) -> Values:
        return {name: values[name] for name in (*self._names, *self._program.derived)}

    def _steady(self, sizes: Values) -> Option:
        is_listed = self._key(sizes) in self._listed
        best = self.chooser.best(sizes, is_listed=is_listed)
        loaded = None if is_listed or best.is_measured else self._pool.nearly_as_good(best, sizes, _STEADY_SLACK)
        return remember(self._exact, self._key(sizes), loaded or self._pool.adopt(best))

    def _span(self, top: Values, ranges: Ranges) -> _Span:
        fixed = tuple((name, top[name]) for name in self._extents if name not in ranges)
        key = (self._key(top), *sorted(ranges.items()))
        return remember(self._spans, key, self._spans.get(key) or _Span(top, ranges, fixed), _MOST_RANGES)

    def _covered(self, span: _Span) -> dict[Variant, Option]:
        if not span.options:
            found = covering(self.chooser, span.top, span.ranges)
            own = {option: self._pool.add(option) for option in dict.fromkeys(found.values())}
            span.options.update({variant: own[option] for variant, option in found.items()})
            self._ranked.clear()
        remember(self._exact, self._key(span.top), next(iter(span.options.values())))
        return span.options

    def _planned(self, values: Values) -> Option | None:
        for span in reversed(self._spans.values()):
            if span.holds(values):
                cell = id(span), *[cell_top(values[dim]) for dim in span.ranges]
                if not span.options or (order := self._ranked.get(cell)) is None:
                    variants = ranked(self._covered(span), values, list(span.ranges))
                    order = remember(self._ranked, cell, list(dict.fromkeys(span.options[x] for x in variants)))
                for option in order:
                    if all(option.conditions(values)):
                        return option
        return None

    def _notice(self, sizes: Values) -> None:
        for dim, seen in self._seen.items():
            if dim not in self._changing:
                seen.add(sizes[dim])
                if len(seen) > _STEADY_VALUES:
                    self._changing |= {dim}

    def _in_cell(self, values: Values) -> Option:
        """The instance for the cell's top, or else one for those of its sizes that are ragged."""
        changing = self._changing
        key = tuple([cell_top(values[name]) if name in changing else values[name] for name in self._extents])
        for option in (options := self._cells.get(key, [])):
            if all(option.conditions(values)):
                return option
        sizes = self._sizes(values)
        slack = _CHANGING_SLACK + _SLACK_GROWTH * min(
            len({x for cell in self._cells.values() for x in cell}), _MOST_GROWN
        )
        if not options and (top := changed(self._program, sizes, {dim: cell_top(sizes[dim]) for dim in changing})):
            with contextlib.suppress(Unsupported):
                options.append(self._pool.served(top, changing, slack, _AHEAD))
        if not options or not self._pool.accepts(options[-1], sizes):
            options.append(self._pool.served(sizes, changing, slack))
        return remember(self._cells, key, options[-MOST_OPTIONS:])[-1]
