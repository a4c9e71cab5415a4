"""A pick by PyTorch's own operator: a view where its positions step evenly, and otherwise one of the gathers."""

from typing import Any

import torch
from torch.nn import functional

from kgen.bench.eager import Eager, Named
from kgen.model.graph import Index, Node, Pick, Top, walk


def pick(eager: Eager, node: Node) -> Named | None:
    return _picked(eager, node, indexing=False) if isinstance(node, Pick) else None


def indexed(eager: Eager, node: Node) -> Named | None:
    """`x[ids]`, which has a kernel of its own."""
    return _picked(eager, node, indexing=True) if isinstance(node, Pick) else None


def is_inside(eager: Eager, position: Node, extent: int) -> bool:
    """In the data that is timed. PyTorch's operators take no other positions."""

    def look() -> bool:
        at = eager.value(position).tensor
        return bool(((at >= 0) & (at < extent)).all())

    return eager.remembered(("inside", position, extent), look)


def _picked(eager: Eager, node: Pick, indexing: bool) -> Named:
    x = eager.value(node.args[0])
    if isinstance(node.args[1], Top) and eager.value(node.args[1]) and node in eager.known:
        return eager.known[node]  # `topk` gives its values too
    # Picks act at once, so a picked dimension's name may be that of a position's.
    x = Named(x.tensor, tuple(f"{dim}'" if dim in node.picked else dim for dim in x.dims))
    left = {}
    for dim, position in node.positions.items():
        if view := _view(eager, x, f"{dim}'", position):
            x = view
        else:
            left[f"{dim}'"] = position
    if not left:
        return x
    at = {dim: eager.value(position) for dim, position in left.items()}
    tests = []
    for dim, position in left.items():
        if not is_inside(eager, position, extent := x.tensor.shape[x.dims.index(dim)]):
            within = at[dim].tensor.clamp(0, extent - 1)
            tests.append(Named(within == at[dim].tensor, at[dim].dims))
            at[dim] = Named(within, at[dim].dims)
    result = _indexed(eager, x, at, node) if indexing or len(at) > 1 else _gathered(eager, x, *at.popitem(), node)
    for test in tests:
        result = Named(torch.where(test.aligned(result.dims), result.tensor, 0), result.dims)
    return result


def _steps(eager: Eager, position: Node) -> tuple[int, int] | None:
    """The first position and the step, if the positions lie along one dimension and step evenly."""

    def look() -> tuple[int, int] | None:
        at = eager.value(position).tensor.long()
        steps = at.diff().unique().tolist() or [1]
        return (int(at[0]), steps[0]) if len(at) and len(steps) == 1 and steps[0] else None

    is_line = len(position.dims) == 1 and eager.is_constant(position)
    return eager.remembered(("steps", position), look) if is_line else None


def _view(eager: Eager, x: Named, dim: str, position: Node) -> Named | None:
    axis = x.dims.index(dim)
    extent, number = x.tensor.shape[axis], eager.number(position)
    if number is not None and 0 <= number < extent:
        return Named(x.tensor.select(axis, number), x.dims[:axis] + x.dims[axis + 1 :])
    if set(position.dims) & set(x.dims) or not (steps := _steps(eager, position)):
        return None
    first, step = steps
    low, high = sorted((first, first + step * (eager.extent(position.dims) - 1)))
    if high < 0 or low >= extent:
        return None
    tensor, before, after = x.tensor, max(0, -low), max(0, high + 1 - extent)
    if before or after:
        eager.calls.append("pad")
        tensor = functional.pad(tensor, [0, 0] * (tensor.dim() - 1 - axis) + [before, after])
    tensor = tensor[(slice(None),) * axis + (slice(low + before, high + before + 1, abs(step)),)]
    if step < 0:
        eager.calls.append("flip")
        tensor = tensor.flip(axis)
    return Named(tensor, (*x.dims[:axis], *position.dims, *x.dims[axis + 1 :]))


def _gathered(eager: Eager, x: Named, dim: str, at: Named, node: Pick) -> Named:
    axis = x.dims.index(dim)
    new = tuple(name for name in eager.layout(node) if name in at.dims and name not in x.dims)
    dims = x.dims[:axis] + new + x.dims[axis + 1 :]
    if len(new) < len(at.dims):
        eager.calls.append("gather")
        shape = [*x.tensor.shape[:axis], eager.extent(new), *x.tensor.shape[axis + 1 :]]
        found = x.tensor.gather(axis, at.expanded(dims, eager).reshape(shape).long())
    elif axis == 0 and len(x.dims) == 2:
        eager.calls.append("embedding")
        found = functional.embedding(at.aligned(new).long(), x.tensor)
    else:
        eager.calls.append("index_select")
        found = x.tensor.index_select(axis, at.aligned(new).reshape(-1).long())
    return Named(found.reshape(eager.shape(dims)), dims)


def _indexed(eager: Eager, x: Named, at: dict[str, Named], node: Pick) -> Named:
    """Dimensions that the positions share with `x` are indexed by their own positions."""
    spanned = tuple(dim for dim in eager.layout(node) if any(dim in one.dims for one in at.values()))
    at = at | {dim: eager.positions(dim) for dim in spanned if dim in x.dims}
    start = min(map(x.dims.index, at))
    before, after = x.dims[:start], tuple(dim for dim in x.dims[start:] if dim not in at)
    # PyTorch would take a position of rank 0 to the host.
    positions: list[Any] = [one.aligned(spanned).long() if one.dims else one.tensor.long()[None] for one in at.values()]
    eager.calls.append("index")
    found = x.aligned((*before, *at, *after))[(*[slice(None)] * start, *positions)]
    return Named(found.reshape(eager.shape(before + spanned + after)), before + spanned + after)


def interpolated(eager: Eager, node: Node) -> Named | None:
    """Upsampling to the nearest element, by whole factors."""
    if not isinstance(node, Pick) or len(node.picked) > 3:
        return None
    for dim, position in node.positions.items():
        parts = eager.operands(position, "//")
        if not parts or _steps(eager, parts[0]) != (0, 1) or position.dims[0] in node.args[0].dims:
            return None
        if eager.extent(position.dims) != eager.sizes[dim] * (eager.number(parts[1]) or 0):
            return None
    new = {dim: position.dims[0] for dim, position in node.positions.items()}
    if len(set(new.values())) < len(new):
        return None
    eager.calls.append("interpolate")
    return eager.on_images(node.args[0], new, lambda x: functional.interpolate(x, eager.shape(tuple(new.values()))))


def rotated_half(eager: Eager, node: Node) -> Named | None:
    """Two halves swapped and one of them negated, as `torch.cat((-x2, x1))`."""
    sides = eager.operands(node, "*")
    for swapped, signs in (sides, sides[::-1]) if sides else ():
        if not isinstance(swapped, Pick) or not (swapped.picked == signs.dims == swapped.args[1].dims):
            continue
        if eager.shape(signs.dims) != [2] or _steps(eager, swapped.args[1]) != (1, -1):
            continue
        if eager.is_constant(signs) and eager.remembered(("signs", signs), _listed, eager, signs) == [-1, 1]:
            x = eager.value(swapped.args[0])
            first, second = x.tensor.chunk(2, axis := x.dims.index(signs.dims[0]))
            eager.calls.append("rotate_half")
            return Named(torch.cat((-second, first), axis), x.dims)
    return None


def _listed(eager: Eager, node: Node) -> Any:
    return eager.value(node).tensor.tolist()


def narrow_factor(eager: Eager, node: Node) -> Named | None:
    """A small table, such as RoPE's cosines, is rounded to the type of the data that it multiplies."""
    sides = eager.operands(node, "*")
    if not sides or not all(side.dims for side in sides) or any(t.dtype.bits > 16 for t in eager.program.outputs):
        return None
    table, data = sorted(sides, key=lambda side: len(side.dims))
    if len(table.dims) == len(data.dims) or not any(isinstance(x, Index) for x in walk([table])):
        return None
    x, factor = eager.value(data).aligned(node.dims), eager.value(table).aligned(node.dims)
    return Named(x * factor.to(x.dtype), node.dims) if x.is_floating_point() and x.itemsize == 2 else None
