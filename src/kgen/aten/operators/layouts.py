"""Operators that only move elements: views, slices, gathers and scatters."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from kgen.aten.operators.rows import Rows
from kgen.aten.values import Axes, Names, Value, converted, joined, number, require, spread, whole
from kgen.model import build
from kgen.model.build import apply
from kgen.model.graph import Dims, Index, Node
from kgen.tables.dtypes import S32, S64

ROWS = Rows()
_MOST_STACKED = 4  # each element of the result reads all the parts


def place_of(x: Value, dim: int) -> int:
    require(x.axes, "a tensor of rank 0")
    return dim % len(x.axes)


def with_axis(axes: Axes, place: int, *new: Dims) -> Axes:
    return (*axes[:place], *new, *axes[place + 1 :])


def _picked(names: Names, x: Value, place: int, position: Node, *new: Dims) -> Value:
    return Value(build.pick(x.node, names.positions(x.axes[place], position)), with_axis(x.axes, place, *new))


@ROWS.of("view.default _unsafe_view squeeze unsqueeze alias detach")
def _reshape(names: Names, x: Value, *settings: Any) -> Value:
    return names.reshaped(x, names.result.shape)


@ROWS.of("permute")
def _permute(names: Names, x: Value, dims: Sequence[int]) -> Value:
    return Value(x.node, tuple(x.axes[dim] for dim in dims))


@ROWS.of("expand")
def _expand(names: Names, x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    axes = ((),) * (len(size) - len(x.axes)) + x.axes
    return Value(x.node, tuple(axis or names.axis(n) for axis, n in zip(axes, names.result.shape, strict=True)))


def _range(names: Names, x: Value, place: int, kept: range) -> Value:
    if len(kept) == names.size(x.axes[place]):
        return x
    axis = names.axis(len(kept))
    return _picked(names, x, place, whole("+", whole("*", names.index(axis), kept.step), kept.start), axis)


@ROWS.of("slice.Tensor")
def _slice(names: Names, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return _range(names, x, place_of(x, dim), range(names.size(x.axes[dim]))[start:end:step])


@ROWS.of("split_with_sizes")
def _split(names: Names, x: Value, split_sizes: Sequence[int], dim: int = 0) -> list[Value]:
    bounds = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [_range(names, x, place_of(x, dim), range(start, end)) for start, end in bounds]


@ROWS.of("select.int")
def _select(names: Names, x: Value, dim: int, index: int) -> Value:
    return _picked(names, x, place_of(x, dim), build.literal(index % names.size(x.axes[dim])))


@ROWS.of("flip")
def _flip(names: Names, x: Value, dims: Sequence[int]) -> Value:
    flipped = joined(x.axes[place_of(x, dim)] for dim in dims)
    positions = {dim: apply("-", build.literal(names.sizes[dim] - 1), build.index(dim)) for dim in flipped}
    return Value(build.pick(x.node, positions), x.axes)


def _laid_over(names: Names, base: Value, x: Value, place: int, kept: range) -> Value:
    """`base`, with `x` at some positions of one axis."""
    offset = whole("-", names.index(base.axes[place]), kept.start)
    inside = apply("and", whole(">=", offset, 0), whole("<", offset, len(kept) * kept.step))
    if kept.step > 1:
        inside = apply("and", inside, whole("==", whole("%", offset, kept.step), 0))
    picked = names.positions(x.axes[place], whole("//", offset, kept.step))
    node = converted(names.under(x, with_axis(base.axes, place, x.axes[place]), picked), base.node.dtype)
    return Value(apply("where", inside, node, base.node), base.axes)


@ROWS.of("slice_scatter")
def _slice_scatter(
    names: Names, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return _laid_over(names, x, src, place_of(x, dim), range(names.size(x.axes[dim]))[start:end:step])


@ROWS.of("select_scatter")
def _select_scatter(names: Names, x: Value, src: Value, dim: int, index: int) -> Value:
    place, at = place_of(x, dim), index % names.size(x.axes[dim])
    return _laid_over(names, x, Value(src.node, (*src.axes[:place], (), *src.axes[place:])), place, range(at, at + 1))


@ROWS.of("constant_pad_nd")
def _pad(names: Names, x: Value, pad: Sequence[int], value: Any = 0) -> Value:
    fill = build.cast(number(value, names.dtype), names.dtype)
    for place, before, after in zip(reversed(range(len(x.axes))), pad[::2], pad[1::2], strict=False):
        if before or after:
            base = Value(fill, with_axis(x.axes, place, names.axis(names.result.shape[place])))
            x = _laid_over(names, base, x, place, range(before, before + names.size(x.axes[place])))
    return x


def _stacked(names: Names, tensors: Sequence[Value], place: int) -> Value:
    """Equal parts keep the factors of their axis, which a concat would find again by dividing."""
    axes, part = names.broadcast(tensors), names.dim(len(tensors))
    *others, node = (converted(names.under(x, axes), names.dtype) for x in tensors)
    for position, other in enumerate(others):
        node = apply("where", whole("==", build.index(part), position), other, node)
    return Value(node, with_axis(axes, place, (part, *axes[place])))


@ROWS.of("cat")
def _concatenate(names: Names, tensors: Sequence[Value], dim: int = 0) -> Value:
    if len(tensors) == 1:
        return tensors[0]
    place = place_of(tensors[0], dim)
    if len(tensors) <= _MOST_STACKED and tensors[0].axes[place][1:] and len(set(map(names.shape, tensors))) == 1:
        return _stacked(names, tensors, place)
    axes = names.broadcast([Value(x.node, with_axis(x.axes, place, ())) for x in tensors])
    parts = tuple(names.single(names.apart(x.axes[place], joined(axes))) for x in tensors)
    nodes = [
        spread(converted(names.under(x, with_axis(axes, place, (part,))), names.dtype), (part,))
        for x, part in zip(tensors, parts, strict=True)
    ]
    to = names.dim(names.result.shape[place])
    return Value(build.concat(nodes, parts, to), with_axis(axes, place, (to,)))


def _indices(names: Names, x: Value, indices: Sequence[Value | None], wrap: bool) -> tuple[dict[int, Node], Axes, Axes]:
    """The position along each axis that is indexed, the positions' axes, and those of `x[indices]`."""
    given = {place: index for place, index in enumerate(indices) if index is not None}
    require(given and all(index.node.dtype in (S32, S64) for index in given.values()), "a mask")
    new = tuple(names.apart(axis, x.dims) for axis in names.broadcast(list(given.values())))
    positions = {}
    for place, index in given.items():
        at, size = names.under(index, new), names.size(x.axes[place])
        positions[place] = (
            apply("where", whole("<", at, 0), whole("+", at, size), at) if wrap and not isinstance(at, Index) else at
        )
    others = [axis for place, axis in enumerate(x.axes) if place not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    return positions, new, (*others[:start], *new, *others[start:])


@ROWS.of("index.Tensor _unsafe_index.Tensor")
def _index(names: Names, x: Value, indices: Sequence[Value | None], wrap: bool = True) -> Value:
    positions, _, axes = _indices(names, x, indices, wrap)
    picked = {
        dim: at for place, position in positions.items() for dim, at in names.positions(x.axes[place], position).items()
    }
    return Value(build.pick(x.node, picked), axes)


@ROWS.of("embedding")
def _embedding(names: Names, weight: Value, indices: Value, *for_gradients: Any) -> Any:
    return _index(names, weight, [indices], wrap=False)


@ROWS.of("index_select")
def _index_select(names: Names, x: Value, dim: int, index: Value) -> Any:
    return _index(names, x, [*[None] * place_of(x, dim), Value(index.node, (index.dims,))], wrap=False)


@ROWS.of("gather.default")
def _gather(names: Names, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    require(len(x.axes) == len(index.axes), "a tensor of rank 0")
    place = place_of(x, dim)
    for other, size in enumerate(names.shape(index)):
        x = x if other == place else _range(names, x, other, range(size))
    axes = with_axis(x.axes, place, new := names.apart(index.axes[place], x.dims))
    return _picked(names, x, place, names.under(index, axes), new)


def _scattered(names: Names, x: Value, place: int, values: Node, position: Node, over: Dims, adds: bool) -> Value:
    require(over and x.axes[place] and names.dtype.bits > 8, "a single position, or bytes")
    axes = with_axis(x.axes, place, (to := names.single(x.axes[place]),))
    base, position = spread(names.under(x, axes), (to,)), spread(position, over)
    if adds:
        return Value(apply("+", base, build.scatter(values, position, over, to)), axes)
    return Value(build.scatter(values, position, over, to, base), axes)


def _flattened(positions: Sequence[Node], sizes: Sequence[int]) -> Node:
    """The position in several axes that are taken as one. Where any is outside its own axis, so is this."""
    if len(positions) == 1:
        return positions[0]
    flat, tests = build.cast(positions[0], S64), []
    for at, size in zip(positions[1:], sizes[1:], strict=True):
        flat = apply("+", whole("*", flat, size), at)
    for at, size in zip(positions, sizes, strict=True):
        tests += [whole(">=", at, 0), whole("<", at, size)]
    return apply("where", functools.reduce(functools.partial(apply, "and"), tests), flat, build.literal(-1))


@ROWS.of("index_put _unsafe_index_put")
def _index_put(
    names: Names, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    positions, new, axes = _indices(names, x, indices, wrap=True)
    require(len(values.axes) <= len(axes), "more axes than places")
    sizes = {place: names.size(x.axes[place]) for place in positions}
    flat = _flattened(list(positions.values()), list(sizes.values()))
    others = {place: axis for place, axis in enumerate(x.axes) if place not in positions}
    merged = Value(x.node, (joined(x.axes[place] for place in positions), *others.values()))
    y = _scattered(names, merged, 0, names.under(values, axes), flat, joined(new), accumulate)
    parted = names.reshaped(Value(y.node, y.axes[:1]), list(sizes.values()))
    found = others | dict(zip(positions, parted.axes, strict=True))
    return Value(parted.node, tuple(found[place] for place in range(len(x.axes))))


def _scatter(names: Names, x: Value, dim: int, index: Value, src: Any, adds: bool) -> Value:
    place = place_of(x, dim)
    require(len(index.axes) == len(x.axes), "a tensor of rank 0")
    axes = with_axis(x.axes, place, over := names.apart(index.axes[place], x.dims))
    shapes = {names.shape(value) for value in (index, src) if isinstance(value, Value)}
    require(shapes == {tuple(map(names.size, axes))}, "an index that covers a part")
    values = names.under(src, axes) if isinstance(src, Value) else build.cast(number(src, names.dtype), names.dtype)
    position = names.under(index, axes)
    if not over and not adds:
        return Value(apply("where", apply("==", position, names.index(x.axes[place])), values, x.node), x.axes)
    return _scattered(names, x, place, values, position, over, adds)


ROWS.of("scatter.src scatter.value")(lambda names, x, dim, index, src: _scatter(names, x, dim, index, src, False))
ROWS.of("scatter_add.default")(lambda names, x, dim, index, src: _scatter(names, x, dim, index, src, True))
