"""Finds the elements of inputs that a `where` or a pick leaves out of every result, so that they can be made NaN."""

import math
from collections.abc import Iterator

from kgen.check.bounds import Value, align_axes
from kgen.check.reference import Reference
from kgen.model.graph import Apply, Cast, Dims, Load, Node, Pick, Product, Reduce, walk
from kgen.tables.functions import Array

_MOST_ELEMENTS = 1 << 24  # all of a value counts as used if it would take a larger array to say which part is

# Which elements matter, as 0 or 1 along those of a node's dimensions that it varies with. None: all of them.
_Used = Value | None


def unused(reference: Reference) -> dict[str, Array]:
    """By tensor, truth values that broadcast to its shape."""
    program, search = reference.program, _Search(reference)
    used: dict[Node, _Used] = dict.fromkeys(program.results)
    tensors: dict[str, Array | None] = {}
    for node in reversed(program.nodes):
        own = used.pop(node)
        if isinstance(node, Load):
            left_out = None if own is None else align_axes(own.exact == 0, own.dims, node.dims)
            before = tensors.get(node.tensor, left_out)
            tensors[node.tensor] = None if before is None or left_out is None else before & left_out
        for arg, part in zip(node.args, search.passed_on(node, own), strict=True):
            used[arg] = search.either(used[arg], part) if arg in used else part
    return {name: mask for name, mask in tensors.items() if mask is not None}


class _Search:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._xp = reference, reference.xp

    def passed_on(self, node: Node, used: _Used) -> Iterator[_Used]:
        if isinstance(node, Apply | Cast):
            yield from (self._within(used, arg) for arg in node.args)
        elif isinstance(node, Reduce) and node.args[1:]:
            yield from (self._within(self._value(node.args[1]), node.args[0]), None)
        elif isinstance(node, Product) and not node.windows:
            for arg, other in (node.args, node.args[::-1]):
                yield self._within(self._members(other) or used, arg)
        elif isinstance(node, Pick):
            yield from (self._picked(node, used), *[None] * len(node.picked))
        else:
            yield from [None] * len(node.args)

    def either(self, one: _Used, other: _Used) -> _Used:
        if not one or not other or not self._fits(dims := tuple(dict.fromkeys(one.dims + other.dims))):
            return None
        return Value(self._xp.maximum(one.aligned(dims).exact, other.aligned(dims).exact), dims)

    def _fits(self, dims: Dims) -> bool:
        return 0 < math.prod(self._reference.sizes[dim] for dim in dims) <= _MOST_ELEMENTS

    def _value(self, node: Node) -> Value | None:
        """If it is small and certain."""
        if not self._fits(node.dims) or any(isinstance(part, Product) for part in walk([node])):
            return None
        value = self._reference.value(node, {})
        return None if value.slack else value

    def _members(self, weights: Node) -> _Used:
        while isinstance(weights, Cast):
            weights = weights.args[0]
        is_masked = isinstance(weights, Reduce) and weights.reduction.name == "softmax" and weights.args[1:]
        return self._value(weights.args[1]) if is_masked else None

    def _within(self, used: _Used, node: Node) -> _Used:
        if used is None or not (dims := tuple(dim for dim in used.dims if dim in node.dims)):
            return None
        others = tuple(axis for axis, dim in enumerate(used.dims) if dim not in dims)
        return Value(used.exact.max(axis=others), dims) if others else used

    def _picked(self, node: Pick, used: _Used) -> _Used:
        xp, sizes = self._xp, self._reference.sizes
        positions = {dim: value for dim, at in node.positions.items() if (value := self._value(at))}
        varying = {dim for value in (*positions.values(), used) if value for dim in value.dims}
        space = tuple(dim for dim in node.dims if dim in varying)
        dims = tuple(dim for dim in node.args[0].dims if dim in node.picked or dim in space)
        if len(positions) < len(node.picked) or not self._fits(space) or not self._fits(dims):
            return None
        counts, place = used.aligned(space).exact != 0 if used else xp.ones((), bool), xp.zeros(())
        for dim in dims:
            at = (positions.get(dim) or Value(xp.arange(sizes[dim], dtype=float), (dim,))).aligned(space).exact
            counts, place = counts & (at >= 0) & (at < sizes[dim]), place * sizes[dim] + at
        shape = [sizes[dim] for dim in dims]
        marks = xp.zeros(math.prod(shape) + 1)
        marks[xp.where(counts, place, math.prod(shape)).astype(xp.int64).ravel()] = 1
        return Value(marks[:-1].reshape(shape), dims)
