"""A scatter by PyTorch's own operators, in place where the kernel works in place."""

from typing import Any, Literal

import torch

from kgen.bench.eager import Eager, Named
from kgen.bench.operations import torch_dtype
from kgen.bench.picks import is_inside
from kgen.model.graph import Cast, Load, Node, Scatter

Way = Literal["along", "index_put_", "embedding_dense_backward"]


def scatter(eager: Eager, node: Node, way: Way = "along") -> Named | None:
    if isinstance(node, Scatter):
        return _sent(eager, node, node.base, node, way)
    sides = eager.operands(node, "+")
    for base, sums in (sides, sides[::-1]) if sides else ():
        if isinstance(sums, Scatter) and not sums.base and set(sums.dims) == set(node.dims):
            return _sent(eager, sums, base, node, way)
    return None


def _sent(eager: Eager, node: Scatter, base: Node | None, whole: Node, way: Way) -> Named:
    dims, adds = eager.layout(whole), node.base is None
    axis, extent = dims.index(node.to), eager.sizes[node.to]
    x, at = eager.value(node.args[0]), eager.value(node.args[1])
    over = tuple(dim for dim in dict.fromkeys(x.dims + at.dims) if dim in node.over)
    sent, shape = dims[:axis] + over + dims[axis + 1 :], eager.shape(dims)
    shape[axis] = eager.extent(over)
    values = x.expanded(sent, eager).reshape(shape)
    if adds and (eager.is_wide or not values.is_floating_point()):
        values = values.to(torch_dtype(node.dtype))
    is_line, inside = set(at.dims) <= set(over), is_inside(eager, node.args[1], extent)
    positions = (at.expanded(over, eager).reshape(-1) if is_line else at.expanded(sent, eager).reshape(shape)).long()
    if way == "embedding_dense_backward" and not base and is_line and inside and axis == 0 and node.dtype.is_float:
        eager.calls.append(way)
        sums = torch.ops.aten.embedding_dense_backward(values.reshape(shape[0], -1), positions, extent, -1, False)
        return Named(sums.view(eager.shape(dims)), dims)
    if not base:
        into = values.new_zeros(eager.shape(dims))
    elif inside and _is_in_place(eager, eager.simplified(base), whole):
        into = eager.value(base).tensor
        eager.in_place.add(whole)
    else:
        given = eager.value(base).expanded(dims, eager)
        into = given.to(given.dtype if base.dims else values.dtype, memory_format=torch.contiguous_format, copy=True)
    if not inside:  # those outside go to a spare place
        into = torch.cat((into, into.narrow(axis, 0, 1)), axis)
        positions = positions.where((positions >= 0) & (positions < extent), extent)
    _send(eager, into, axis, positions, values.to(into.dtype), adds, way if is_line else None)
    return Named(into if inside else into.narrow(axis, 0, extent), dims)


def _send(eager: Eager, into: Any, axis: int, positions: Any, values: Any, adds: bool, way: Way | None) -> None:
    if way == "index_put_" and not adds:  # to add, it sorts, which `embedding_dense_backward` does better
        eager.calls.append(way)
        torch.ops.aten.index_put_(into, [*[None] * axis, positions], values)
        return
    call = ("index_add_" if adds else "index_copy_") if way else "scatter_add_" if adds else "scatter_"
    eager.calls.append(call)
    getattr(into, call)(axis, positions, values)


def _is_in_place(eager: Eager, base: Node, whole: Node) -> bool:
    """Whether this is an output, made from its own old value, which nothing else reads."""
    program = eager.program
    for tensor, result in zip(program.outputs, program.results, strict=True):
        if base is Load(tensor.dtype, tensor.dims, (), tensor.name) and whole in (result, *result.args):
            uses = (arg for node in program.nodes if not isinstance(node, Cast) for arg in node.args)
            reads = [x for x in map(eager.simplified, uses) if isinstance(x, Load) and x.tensor == tensor.name]
            return len(reads) <= 1 and (result is whole or isinstance(result, Cast))
    return False
