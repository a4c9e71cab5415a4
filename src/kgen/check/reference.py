"""Evaluates a kernel as it is written, in float64. It shares no index arithmetic with the generator."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kgen.check import elementwise, positions
from kgen.check.bounds import Slack, Value
from kgen.check.data import decode
from kgen.check.groups import Picked, by_groups, picked_operand
from kgen.check.products import Arithmetic, product, weights_of
from kgen.check.reductions import reduce
from kgen.model import graph
from kgen.model.graph import (
    Apply,
    Collective,
    Concat,
    Dims,
    Load,
    Node,
    Pick,
    Product,
    Scatter,
    Segment,
    Unfold,
    up_to_collectives,
    walk,
)
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import S64, DType
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

Window = Mapping[str, slice]  # the part of each dimension that is wanted; all of any that it leaves out
_Key = tuple[Node, frozenset[tuple[str, range]]]
_CHUNK_ELEMENTS = 1 << 23  # a few dozen such arrays of float64 are alive at once
_FACTOR_ROOM = 4  # a product's factors need few copies


@dataclass(frozen=True)
class Reference:
    xp: Any
    program: Program
    sizes: Values
    scalars: Scalars
    tensors: Mapping[str, Array]  # raw bits, with an axis for each declared dimension
    whole: bool = False  # the data are small whole numbers
    flushed_below: float = 0.0  # the matrix instructions take smaller operands as 0
    # Changes each value as soon as it is worked out.
    alter: Callable[[Node, Value], Value] = lambda node, value: value
    most_copied: int = 1 << 16  # elements of the weights that rows pick; more are multiplied group by group
    _known: dict[_Key, Value] = field(default_factory=dict, init=False)
    _wholes: dict[Node, Value] = field(default_factory=dict, init=False)

    def value(self, node: Node, window: Window) -> Value:
        """What does not change from one window to the next, such as a product's weights, is worked out once."""
        parts = {dim: range(self.sizes[dim])[cut] for dim, cut in window.items()}
        parts = {dim: part for dim, part in parts.items() if len(part) < self.sizes[dim]}
        for key in [key for key in self._known if not key[1] <= parts.items()]:
            del self._known[key]
        # A stack of its own, since a graph may be deeper than Python's.
        pending = [root := _key(node, parts)]
        while pending:
            key = pending[-1]
            if key not in self._known and self._is_pieced(key[0], window):
                self._known[key] = self._part_of_whole(key[0], dict(key[1]))
            needs = [] if key in self._known else self._needs(key[0], dict(key[1]))
            if missing := [need for need in needs if need not in self._known]:
                pending += missing
            elif pending.pop() not in self._known:
                self._known[key] = self._compute(key[0], [self._known[need] for need in needs], dict(key[1]))
        return self._known[root]

    def forget(self) -> None:
        self._known.clear()
        self._wholes.clear()

    def _is_pieced(self, node: Node, cut: Collection[str]) -> bool:
        """Whether it sums very many results of a product along a dimension that is cut, and so needs its own windows.

        So it is with a row's logsumexp, in the gradient of attention's keys.
        """
        if not isinstance(node, Product | graph.Reduce) or not node.dtype.is_float or _whole_dims(node):
            return False
        own, *others = (math.prod(self.sizes[dim] for dim in x.dims) for x in (node, *node.args))
        many = (x for x, count in zip(node.args, others, strict=True) if count > max(_CHUNK_ELEMENTS, 2 * own))
        return not set(node.over).isdisjoint(cut) and any(isinstance(x, Product) for x in walk(many))

    def _part_of_whole(self, node: Node, parts: positions.Ranges) -> Value:
        if node not in self._wholes:
            inner, arrays = replace(self), [self.xp.zeros([self.sizes[dim] for dim in node.dims]) for _ in range(3)]
            has_slack = False
            for window in inner.windows(node.dims, [node]):
                piece = inner.value(node, window).aligned(node.dims)
                has_slack |= piece.slack is not None
                for array, own in zip(arrays, (piece.exact, *vars(piece.slack or Slack(0, 0)).values()), strict=True):
                    array[tuple(window.get(dim, slice(None)) for dim in node.dims)] = own
            self._wholes[node] = Value(arrays[0], node.dims, Slack(*arrays[1:]) if has_slack else None)
        cuts = tuple(_slice(parts[dim]) if dim in parts else slice(None) for dim in node.dims)
        return self._wholes[node].map(lambda array: array[(*cuts, ...)], node.dims)

    def _needs(self, node: Node, parts: positions.Ranges) -> list[_Key]:
        if isinstance(node, Apply) and node.function.name == "where" and not node.args[0].dims:
            # Where scalars alone decide a choice, the other branch need not be worked out.
            if (condition := self._known.get(key := _key(node.args[0], {}))) is None:
                return [key]
            branch = node.args[1 if condition.exact else 2]
            if condition.slack is None and len(branch.dims) == len(node.dims):
                return [_key(branch, parts)]
        return [_key(arg, {dim: parts[dim] for dim in dims}) for arg, dims in _sources(node, parts, self._picked(node))]

    def _picked(self, node: Node) -> Picked | None:
        return picked_operand(node, self.sizes, self.most_copied)

    def _compute(self, node: Node, args: list[Value], parts: positions.Ranges) -> Value:
        whole = _whole_dims(node)
        ranges = {dim: parts[dim] if dim in parts and dim not in whole else range(self.sizes[dim]) for dim in node.dims}
        value = self.alter(node, self._computed(node, args, ranges))
        if not any(dim in parts for dim in whole):
            return value
        cuts = tuple(_slice(parts[dim]) if dim in parts and dim in whole else slice(None) for dim in node.dims)
        return value.map(lambda array: self.xp.broadcast_to(array, value.exact.shape)[cuts], node.dims)

    def _computed(self, node: Node, args: list[Value], ranges: positions.Ranges) -> Value:
        xp, sizes = self.xp, self.sizes
        match node:
            case graph.Const():
                return self._number(node.value, node.dtype)
            case graph.Param():
                return self._number(self.scalars[node.name], node.dtype)
            case graph.Extent():
                return self._number(node.value(sizes), node.dtype)
            case graph.Index():
                count = xp.zeros(())
                for dim in node.dims:
                    count = count * sizes[dim] + positions.counted(xp, ranges, dim)
                return Value(count, node.dims)
            case Load():
                return self._decoded(self._bits(node, ranges), node)
            case graph.Cast():
                return elementwise.cast(xp, node, args[0].aligned(node.dims))
            case Apply():
                args = [arg.aligned(node.dims) for arg in args]
                return args[0] if len(args) < len(node.args) else elementwise.apply(xp, node, args)
            case Pick():
                return self._pick(node, args, ranges)
            case Concat():
                return positions.concat(xp, node, args, sizes, ranges)
            case Unfold():
                return positions.unfold(xp, node, args[0], args[1], sizes, ranges)
            case Segment():
                return positions.segment(xp, node, args[0], sizes, ranges)
            case graph.Sort():
                return positions.sort(xp, node, args[0], sizes, ranges)
            case Scatter():
                return positions.scatter(xp, node, args, sizes, ranges, self.whole)
            case Product():
                return self._product(node, args, ranges)
            case graph.Reduce() | graph.Scan():
                return reduce(xp, node, args[0], self.whole, keep=args[1] if args[1:] else None)
            case graph.Top():
                return reduce(xp, node, args[0], self.whole, top=sizes[node.to])
        raise TypeError(node)

    def _product(self, node: Product, args: list[Value], ranges: positions.Ranges) -> Value:
        def multiply(one: Product, operands: list[Value]) -> Value:
            arithmetic = Arithmetic(self.program.math, self.whole, self.flushed_below)
            return product(self.xp, one, operands, self.sizes, arithmetic)

        if not (picked := self._picked(node)):
            return multiply(node, args)
        alone, parts = replace(self), {dim: ranges.get(dim, range(self.sizes[dim])) for dim in node.space}

        def weights_at(row: Mapping[str, int], position: Array) -> Value:
            own = parts | {dim: parts[dim][at : at + 1] for dim, at in row.items()}
            key = _key(picked.position, {dim: part for dim, part in own.items() if len(part) < self.sizes[dim]})
            alone._known[key] = Value(position.reshape([1] * len(row)), picked.position.dims)
            return alone.value(node.args[picked.place], {dim: _slice(part) for dim, part in own.items()})

        extents = {dim: len(part) for dim, part in parts.items()}
        return by_groups(self.xp, node, picked, (args[0], args[1]), extents, weights_at, multiply)

    def _number(self, number: int | float, dtype: DType) -> Value:
        exact = self.xp.asarray(round_to(np, np.asarray(float(number)), dtype))
        return Value(exact, (), None, self.xp.asarray(np.int64(number)) if dtype == S64 else None)

    def _bits(self, node: Load, ranges: positions.Ranges) -> Array:
        cuts = (_slice(ranges[dim]) if dim in ranges else slice(None) for dim in node.dims)
        return self.tensors[node.tensor][(*cuts, ...)]

    def _decoded(self, bits: Array, node: Node) -> Value:
        integers = bits.view("int64") if node.dtype == S64 else None
        return Value(decode(self.xp, bits, node.dtype), node.dims, None, integers)

    def _pick(self, node: Pick, args: list[Value], ranges: positions.Ranges) -> Value:
        xp, source = self.xp, node.args[0]
        places = [arg.aligned(node.dims) for arg in args[-len(node.picked) :]]
        at = {dim: place.exact for dim, place in zip(node.picked, places, strict=True)}
        fill = Value(xp.asarray(node.dtype.lowest), ()) if node.dtype.is_exponent else None  # it has no zero
        if isinstance(source, Load):  # of a table, only the rows that are picked are decoded
            bits = self._bits(source, {dim: part for dim, part in ranges.items() if dim not in at})
            take, inside = positions.taker(xp, source.dims, bits.shape, at, ranges)
            value = positions.chosen(xp, inside, self._decoded(take(bits), node), fill)
        else:
            value = positions.pick(xp, args[0], at, ranges, fill)
        return positions.doubted(xp, value, places)

    def windows(self, dims: Dims, roots: Iterable[Node] | None = None) -> Iterator[Window]:
        """Pieces of an output with these dimensions, small enough that their float64 values fit in memory."""
        roots = list(self.program.results if roots is None else roots)
        nodes = walk(roots, stop=lambda node: self._is_pieced(node, dims))
        whole = {dim for node in nodes for dim in _whole_dims(node)}
        steps = {dim: max(1, self.sizes[dim]) for dim in dims if dim not in whole}
        factors = set(up_to_collectives(x for node in nodes if isinstance(node, Product) for x in node.args))
        shapes = [(dims, frozenset(steps), 1)] + [
            (
                tuple(dim for dim in node.dims if dim not in single) + (node.over if isinstance(node, Segment) else ()),
                cut,
                room,
            )
            for node, cut, single in _cut_values(roots, steps, self._picked, lambda x: self._is_pieced(x, steps))
            for room in [_FACTOR_ROOM if node in factors and not isinstance(node, Collective) else 1]
        ]

        def cost(trial: Mapping[str, int]) -> tuple[list[int], int]:
            """The sizes of the values that are too large, the largest first, and the size of all."""
            counts = [
                math.prod(trial[dim] if dim in cut else self.sizes[dim] for dim in shape) // room
                for shape, cut, room in shapes
            ]
            return sorted((count for count in counts if count > _CHUNK_ELEMENTS), reverse=True), sum(counts)

        while excess := cost(steps)[0]:
            trials = [steps | {dim: (step + 1) // 2} for dim, step in steps.items() if step > 1]
            if cost(best := min(trials, key=cost, default=steps))[0] == excess:
                break
            steps = best
        for starts in itertools.product(*(range(0, self.sizes[dim], step) for dim, step in steps.items())):
            yield {dim: slice(start, start + steps[dim]) for dim, start in zip(steps, starts, strict=True)}


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)


def _key(node: Node, parts: positions.Ranges) -> _Key:
    return node, frozenset((dim, part) for dim, part in parts.items() if dim in node.dims)


def _whole_dims(node: Node) -> Dims:
    """Those of a node's dimensions that are worked out all at once."""
    if isinstance(node, Product):
        return tuple(dim for w in node.windows for dim in (w.image, w.tap, w.convolved) if dim in node.dims)
    if isinstance(node, Concat | graph.Top):
        return (node.to,)
    return tuple(dim for dim in node.over if dim in node.dims) if isinstance(node, Collective) else ()


def _sources(node: Node, cut: Collection[str], picked: Picked | None) -> Iterator[tuple[Node, frozenset[str]]]:
    """The values that a node is worked out from, each with those of the `cut` dimensions that it is cut along too."""
    for at, arg in enumerate((node.args[1 - picked.place], picked.position) if picked else node.args):
        whole = {*_whole_dims(node), *(node.over if isinstance(node, Collective) else ())}
        if isinstance(node, Pick) and at == 0:
            if isinstance(arg, Load):
                continue
            whole |= set(node.picked)
        elif isinstance(node, Concat):
            whole.add(node.parts[at])
        elif isinstance(node, Product) and (cast := weights_of(arg)):
            arg = cast.args[0]
        yield arg, frozenset(dim for dim in arg.dims if dim in cut and dim not in whole)


def _cut_values(
    roots: Iterable[Node],
    cut: Collection[str],
    picked_of: Callable[[Node], Picked | None],
    stop: Callable[[Node], bool],
) -> set[tuple[Node, frozenset[str], Dims]]:
    """Each with the dimensions that it is cut along, and those along which it is worked out one element at a time."""
    found: set[tuple[Node, frozenset[str], Dims]] = set()
    pending: list[tuple[Node, frozenset[str], Dims]] = [(root, frozenset(cut) & set(root.dims), ()) for root in roots]
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            if stop(item[0]):
                continue
            (node, own, single), picked = item, picked_of(item[0])
            pending += ((*source, single) for source in _sources(node, own, picked))
            if picked:
                weights = node.args[picked.place]
                pending.append((weights, own & set(weights.dims), picked.position.dims))
    return found
