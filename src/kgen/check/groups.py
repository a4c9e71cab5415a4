"""The reference for a matmul whose rows pick their weights, with no copy of the weights for each row."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kgen.check import positions
from kgen.check.bounds import Slack, Value, join
from kgen.check.products import weights_of
from kgen.model.graph import Apply, Cast, Node, Pick, Product, walk
from kgen.symbolic import Values
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

_ROW = "<row>"
_MOST_GROUPS = 1024  # among more, such as the pages of a cache, few rows have the same


@dataclass(frozen=True)
class Picked:
    place: int  # of the operand that is the same for all the rows that have the same position
    position: Node


def picked_operand(node: Node, sizes: Values, least: int) -> Picked | None:
    """If its copies would have `least` elements or more."""
    if not isinstance(node, Product) or node.windows or not all(sizes[dim] for dim in node.space):
        return None
    if any(map(weights_of, node.args)):
        return None
    for place in (1, 0):
        operand = node.args[place]
        if math.prod(sizes[dim] for dim in operand.dims) < least:
            continue
        picks = (pair for x in walk([operand]) if isinstance(x, Pick) for pair in x.positions.items())
        for position in (at for dim, at in picks if sizes[dim] <= _MOST_GROUPS):
            rows, parts = set(position.dims), walk([operand], stop={position}.__contains__)
            varying = (x for x in parts if x is not position and rows & set(x.dims))
            has_columns = set(operand.dims) - rows - set(node.args[1 - place].dims)
            if rows & set(node.dims) and has_columns and all(isinstance(x, Apply | Cast | Pick) for x in varying):
                return Picked(place, position) if rows & set(node.args[1 - place].dims) else None
    return None


def by_groups(
    xp: Any,
    node: Product,
    picked: Picked,
    values: tuple[Value, Value],  # of the other operand, and of the position
    extents: Mapping[str, int],  # of the parts of the product's dimensions that are wanted
    weights_at: Callable[[Mapping[str, int], Array], Value],  # for one row, which has this position
    multiply: Callable[[Product, list[Value]], Value],
) -> Value:
    (other, position), rows = values, picked.position.dims
    shape, columns = [extents[dim] for dim in rows], tuple(dim for dim in node.dims if dim not in rows)
    rest = tuple(dim for dim in other.dims if dim not in rows)
    whole = [*shape, *(extents[dim] for dim in rest)]
    flat = other.aligned((*rows, *rest)).map(lambda x: xp.broadcast_to(x, whole).reshape(-1, *whole[len(rows) :]), ())
    at = xp.broadcast_to(position.exact, shape).ravel()
    one, parts, order = replace(node, dims=(_ROW, *columns)), [], []
    for group in xp.unique(at):
        (members,) = xp.nonzero(at == group)
        first = dict(zip(rows, map(int, np.unravel_index(int(members[0]), shape)), strict=True))
        weights = weights_at(first, group)
        kept = tuple(dim for dim in weights.dims if dim not in rows)
        weights = weights.aligned((*rows, *kept)).map(lambda x: x[(0,) * len(rows)] if x.ndim else x, kept)
        operands = [flat.map(operator.itemgetter(members), (_ROW, *rest)), weights]
        parts.append(multiply(one, operands[:: 1 if picked.place else -1]))
        order.append(members)
    back, sides = xp.argsort(xp.concatenate(order)), [extents[dim] for dim in columns]

    def merged(arrays: Any) -> Array:
        full = [xp.broadcast_to(x, (len(members), *sides)) for x, members in zip(arrays, order, strict=True)]
        return xp.concatenate(full)[back].reshape([*shape, *sides])

    result = join(xp, parts, merged, (*rows, *columns))
    return _summed(xp, positions.doubted(xp, result, [position.aligned(result.dims)]), node).aligned(node.dims)


def _summed(xp: Any, value: Value, node: Product) -> Value:
    """Over the rows' dimensions that the product sums too. Each part's bound already counts all the terms."""
    if not (axes := tuple(axis for axis, dim in enumerate(value.dims) if dim in node.over)):
        return value
    slack = value.slack and Slack(value.slack.worst.sum(axes), xp.sqrt((value.slack.typical**2).sum(axes)))
    exact = value.exact.sum(axes)
    exact = exact if node.dtype.is_float else round_to(xp, exact, node.dtype, wraps=True)
    return Value(exact, tuple(dim for dim in value.dims if dim not in node.over), slack)
