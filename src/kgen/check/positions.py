"""The reference for what moves elements or finds their places: picks, windows, concat, segments and scatters.

Where a position is in doubt, because it was worked out from inexact values, so is all that depends on it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgen.check.bounds import (
    EXACT_SUM_LIMIT,
    Slack,
    Value,
    align_axes,
    is_small_whole,
    join,
    summation_slack,
    uniform,
    unknown,
)
from kgen.check.masks import any_true
from kgen.model.graph import Concat, Dims, Scatter, Segment, Sort, Unfold
from kgen.symbolic import Values
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

Ranges = Mapping[str, range]  # the part of each of a node's dimensions that is wanted, in the node's order


def counted(xp: Any, ranges: Ranges, dim: str) -> Array:
    """The positions along one dimension, with an axis for each of them."""
    return align_axes(xp.arange(ranges[dim].start, ranges[dim].stop, dtype=xp.float64), (dim,), tuple(ranges))


def _shape(ranges: Ranges) -> list[int]:
    return [len(part) for part in ranges.values()]


def taker(
    xp: Any, dims: Dims, shape: Sequence[int], positions: Mapping[str, Array], ranges: Ranges
) -> tuple[Callable[[Array], Array], Array]:
    """A function that takes elements of an array with these dimensions and this shape, and where they exist."""
    inside, indices = xp.ones((), bool), []
    for dim, extent in zip(dims, shape, strict=True):
        at = positions[dim] if dim in positions else counted(xp, ranges, dim) - ranges[dim].start
        if dim in positions:
            inside = inside & (at >= 0) & (at < extent)
        indices.append(xp.asarray(xp.clip(at, 0, max(0, extent - 1))).astype(xp.int64))

    def take(array: Array) -> Array:
        found = xp.broadcast_to(array, shape)[tuple(indices)] if math.prod(shape) else xp.zeros((), array.dtype)
        return xp.broadcast_to(found, _shape(ranges))

    return take, inside


def pick(xp: Any, x: Value, positions: Mapping[str, Array], ranges: Ranges, fill: Value | None = None) -> Value:
    take, inside = taker(xp, x.dims, x.exact.shape, positions, ranges)
    return chosen(xp, inside, x.map(take, tuple(ranges)), fill)


def chosen(xp: Any, where: Array, x: Value, otherwise: Value | None = None) -> Value:
    other = otherwise.aligned(x.dims) if otherwise else Value(xp.zeros(()), ())
    return join(xp, [x, other], lambda arrays: xp.where(where, *arrays), x.dims)


def doubted(xp: Any, value: Value, positions: Sequence[Value]) -> Value:
    for at in positions:
        if at.slack:
            value = value.widened(unknown(xp, at.slack.worst != 0))
    return value


def unfold(xp: Any, node: Unfold, x: Value, fill: Value, sizes: Values, ranges: Ranges) -> Value:
    positions = {}
    for window in node.windows:
        axis, place, tap = window.geometry, counted(xp, ranges, window.convolved), counted(xp, ranges, window.tap)
        positions[window.image] = place * axis.stride(sizes) + tap * axis.dilation(sizes) - axis.pad_before(sizes)
    return pick(xp, x, positions, ranges, fill)


def concat(xp: Any, node: Concat, args: Sequence[Value], sizes: Values, ranges: Ranges) -> Value:
    def joined(arrays: Sequence[Array]) -> Array:
        shapes = (_shape({**ranges, node.to: range(sizes[part])}) for part in node.parts)
        return xp.concatenate(list(map(xp.broadcast_to, arrays, shapes)), axis=node.dims.index(node.to))

    parts = [
        arg.map(lambda array: array, tuple(node.to if dim == part else dim for dim in arg.dims)).aligned(node.dims)
        for arg, part in zip(args, node.parts, strict=True)
    ]
    return join(xp, parts, joined, node.dims)


def segment(xp: Any, node: Segment, ends: Value, sizes: Values, ranges: Ranges) -> Value:
    ends = ends.aligned((*node.dims, *node.over))
    if not (count := ends.exact.shape[-1]) or not math.prod(_shape(ranges)):
        return Value(xp.zeros(_shape(ranges)), node.dims)

    rows = xp.zeros(())
    for dim in (*node.outer, node.to):
        rows = rows * sizes[dim] + counted(xp, ranges, dim)

    def group(ends: Array) -> Array:
        beyond = ends > rows[..., None]
        return xp.where(beyond, xp.arange(count, dtype=xp.float64), float(count)).min(axis=-1)

    exact = Value(group(ends.exact), node.dims)
    if not ends.slack:
        return exact
    return exact.widened(unknown(xp, group(ends.exact - ends.slack.worst) != group(ends.exact + ends.slack.worst)))


def sort(xp: Any, node: Sort, positions: Value, sizes: Values, ranges: Ranges) -> Value:
    shape, count = [sizes[dim] for dim in node.over], sizes[node.to]
    groups = xp.broadcast_to(positions.aligned(node.over).exact, shape).ravel()
    groups = xp.where((groups >= 0) & (groups < count), groups, count).astype(xp.int64)
    order = xp.argsort(groups * groups.size + xp.arange(groups.size))
    if node.gives == "ends":
        found = xp.searchsorted(groups[order], xp.arange(ranges[node.to].start, ranges[node.to].stop), side="right")
    else:
        axis, rows = node.over.index(node.along), order if node.gives == "sources" else xp.argsort(order)
        found = (rows // math.prod(shape[axis + 1 :]) % shape[axis]).reshape(shape)
    value = Value(found.astype(xp.float64), node.dims)
    return (
        value.widened(uniform(xp.asarray(math.inf)))
        if positions.slack and any_true(positions.slack.worst != 0)
        else value
    )


def scatter(xp: Any, node: Scatter, args: Sequence[Value], sizes: Values, ranges: Ranges, whole: bool) -> Value:
    """`whole` says that the data are small whole numbers, so that a sum may be exact."""
    x, positions, *base = args
    extents = {dim: len(part) for dim, part in ranges.items()} | {dim: sizes[dim] for dim in node.over}
    batch = tuple(dim for dim in positions.dims if dim not in node.over)
    rest = tuple(dim for dim in node.dims if dim not in (*batch, node.to))
    batches, senders, slots, width = (
        math.prod(extents[dim] for dim in dims) for dims in (batch, node.over, (node.to,), rest)
    )

    def rows(array: Array, own: Dims, columns: Dims, count: int) -> Array:
        dims = (*batch, *node.over, *columns)
        full = xp.broadcast_to(align_axes(array, own, dims), [extents[dim] for dim in dims])
        return full.reshape(batches * senders, count)

    def shaped(array: Array, columns: Dims = rest) -> Array:
        dims = (*batch, node.to, *columns)
        return align_axes(array.reshape([extents[dim] for dim in dims]), dims, node.dims)

    at = rows(positions.exact, positions.dims, (), 1)[:, 0] - ranges[node.to].start
    (sent,) = xp.nonzero((at >= 0) & (at < slots))
    targets = sent // max(1, senders) * slots + at[sent].astype(xp.int64)

    def total(array: Array) -> Array:
        sums = xp.zeros((batches * slots, width))
        if sent.size and width:
            xp.add.at(sums, targets, rows(array, x.dims, rest, width)[sent])
        return shaped(sums)

    if base:
        last = xp.full(batches * slots, -1, xp.int32)
        if sent.size:
            xp.maximum.at(last, targets, sent.astype(xp.int32))
            x = x.map(lambda array: shaped(rows(array, x.dims, rest, width)[xp.maximum(last, 0)]), node.dims)
        else:
            x = Value(xp.zeros(_shape(ranges)), node.dims)
        result = chosen(xp, shaped(last >= 0, ()), x, base[0])
    else:
        result = _sums(xp, node, x, total, senders, whole)
    if not positions.slack or not any_true(doubt := rows(positions.slack.worst != 0, positions.dims, (), 1)):
        return result
    # A value whose position is in doubt may be in any slot.
    strays = math.inf if base else xp.where(doubt, rows(x.magnitude, x.dims, rest, width), 0.0).sum(axis=0).max()
    return result.widened(uniform(xp.asarray(strays)))


def _sums(xp: Any, node: Scatter, x: Value, total: Callable[[Array], Array], terms: int, whole: bool) -> Value:
    sums = Value(total(x.exact), node.dims, x.slack and Slack(total(x.slack.worst), total(x.slack.typical)))
    if not node.dtype.is_float:
        return Value(round_to(xp, sums.exact, node.dtype, wraps=True), node.dims, sums.slack)
    magnitudes = total(x.magnitude)
    if whole and is_small_whole(xp, x) and not any_true(magnitudes >= EXACT_SUM_LIMIT):
        return sums
    most = int(total(xp.ones(())).max()) if magnitudes.size else terms
    return sums.widened(summation_slack(xp, sums.exact, magnitudes, most, node.dtype.roundoff, truncates=False))
