"""Sends the gradient of a pick back to the positions that it read. A scatter is the last resort."""

import functools
from collections.abc import Callable, Mapping

from kgen.gradient.broadcasts import ZERO, joined, masked, size, total, unmasked
from kgen.model import build
from kgen.model.build import apply, cast, index
from kgen.model.graph import Apply, Dims, Index, Node, uncast

Twin = Callable[[str], str]  # gives a new dimension that is as long as another


def unpicked(g: Node, dims: Dims, positions: Mapping[str, Node], twin: Twin) -> Node:
    """The gradient of a value with these dimensions, from that of its pick at these positions."""
    kept, pending = {dim for dim in dims if dim not in positions}, dict(positions)
    readers = {
        position.dims[0]: reader
        for dim, position in positions.items()
        if len(position.dims) == 1 and (reader := _solved(position, position.dims[0], index(dim)))
    }
    if len(readers) == len(positions) and readers.keys() <= set(g.dims) - kept:
        return build.pick(g, readers)  # renamings, slices and flips, all at once
    # Where a position runs along a picked dimension, that name means two things, and the source's gets another.
    along = {dim for position in positions.values() for dim in position.dims}
    names = {dim: twin(dim) if dim in along else dim for dim in positions}
    while pending:
        dim, position = pending.popitem()
        staying = kept.union(*(other.dims for other in pending.values()))
        over = tuple(x for x in position.dims if x not in staying)
        g = _sent(g, position, over, names[dim])
    return build.pick(g, {name: index(dim) for dim, name in names.items() if name != dim})


def _sent(g: Node, position: Node, over: Dims, to: str) -> Node:
    """For each place along `to`, the sum over `over` of the gradients whose position it is."""
    if not over:
        return masked(g, apply("==", index(to), position))
    for dim in over:
        if reader := _solved(position, dim, index(to)):
            inside = joined("and", [apply(">=", reader, ZERO), apply("<", reader, size(dim))])
            read = build.pick(g, {dim: reader}) if dim in g.dims else masked(g, inside)
            return total(read, (other for other in over if other != dim))
    return _grouped_product(g, position, over, to) or build.scatter(g, position, over, to)


def _grouped_product(g: Node, position: Node, over: Dims, to: str) -> Node | None:
    """A sum of outer products, as the gradient of picked weights is, is a matmul over each place's own rows."""
    g, tests = unmasked(g)
    if not isinstance(g, Apply) or g.function.name != "*" or set(over) != set(position.dims):
        return None
    a, b = map(uncast, g.args)
    if set(a.dims) <= set(b.dims) or set(b.dims) <= set(a.dims) or not all(set(x.dims) & set(over) for x in (a, b)):
        return None
    a = cast(functools.reduce(masked, tests, a), a.dtype)
    own = apply("==", position, index(to))
    return build.matmul(cast(masked(a, own), a.dtype), cast(masked(b, own), b.dtype), over)


def _solved(position: Node, dim: str, place: Node) -> Node | None:
    """The index along `dim` at which a position is `place`, if it only shifts or flips that index."""
    while isinstance(position := uncast(position), Apply) and position.function.name in ("+", "-", "neg"):
        name, (first, *rest) = position.function.name, position.args
        if not rest:
            position, place = first, apply("neg", place)
        elif dim not in rest[0].dims:
            position, place = first, apply("-" if name == "+" else "+", place, rest[0])
        elif dim not in first.dims:
            position, place = rest[0], apply("-", *((place, first) if name == "+" else (first, place)))
        else:
            return None
    return place if isinstance(position, Index) and position.dims == (dim,) else None
