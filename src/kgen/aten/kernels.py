"""Writes a run of operators as a kernel, and says how its operands lie in PyTorch's tensors."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.aten.lowering import FxNode, lowered, readers, results_of
from kgen.aten.merging import merged_names, renamed
from kgen.aten.values import Axes, memory_order
from kgen.lang.checker import IDLE, check_family
from kgen.lang.dimensions import named_dims
from kgen.lang.printer import print_kernels
from kgen.lang.spelling import index
from kgen.lang.writer import write
from kgen.model import syntax
from kgen.model.graph import Load, Node, Product, walk
from kgen.model.program import Program, Tensor
from kgen.model.relations import Relations


@dataclass(frozen=True)
class Operand:
    """One of a kernel's tensors, as a view of one of PyTorch's."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    places: tuple[int, ...]  # of its axes, among those of PyTorch's tensor
    their_strides: tuple[int, ...] | None  # that it is such a view of; None if it must be copied anyway


@dataclass(frozen=True, eq=False)
class Stretch:
    """Operators that run as one kernel."""

    operators: tuple[FxNode, ...]
    kernel: syntax.Kernel  # with one `size` line
    inputs: tuple[tuple[FxNode, Operand], ...]
    outputs: tuple[tuple[FxNode, Operand], ...]


def stretch_of(operators: Sequence[FxNode]) -> Stretch:
    lowering, inside = lowered(operators), set(operators)
    names = lowering.names
    kept = {x: lowering.value(x) for node in operators for x in results_of(node) if not inside >= set(readers(x))}
    roots = [value.node for value in kept.values()]
    new = merged_names(roots, (value.dims for value in kept.values()), names.ties)
    sizes = {new[dim]: names.sizes[dim] for dim in new}
    results = renamed(roots, new)
    loads: dict[str, Load] = {}
    for node in walk(results):
        if isinstance(node, Load):
            loads.setdefault(node.tensor, node)
    tensors, inputs, outputs = [], [], []
    for read in (read for read in names.reads.values() if read.load.tensor in loads):
        first = dict(zip(read.load.dims, loads[read.load.tensor].dims, strict=True))
        declared, operand = _laid_out(sizes, read.load.tensor, read.source.meta["val"], _under(read.axes, first))
        tensors.append(Tensor(operand.name, read.load.dtype, declared))
        inputs.append((read.source, operand))
    for number, (result, value) in enumerate(kept.items()):
        declared, operand = _laid_out(sizes, f"y{number}", result.meta["val"], _under(value.axes, new))
        tensors.append(Tensor(operand.name, value.node.dtype, declared))
        outputs.append((result, operand))
    ties = tuple((new[one], new[other]) for one, other in names.ties if one in new and other in new)
    relations = Relations(tuple(sizes), (), tuple(names.geometry.items()), ties)
    kernel = _written(tuple(tensors), results, relations, tuple(sizes.items()))
    return Stretch(tuple(operators), kernel, tuple(inputs), tuple(outputs))


def sizes_in(kernel: syntax.Kernel) -> dict[str, Any]:
    return {setting.name: setting.value for setting in kernel.sizes[0].settings}


def _under(axes: Axes, names: Mapping[str, str]) -> Axes:
    return tuple(tuple(names[dim] for dim in axis) for axis in axes)


def _laid_out(sizes: Mapping[str, int], name: str, tensor: Any, axes: Axes) -> tuple[tuple[syntax.Axis, ...], Operand]:
    places = tuple(place for place in memory_order(tensor) if axes[place])
    declared: list[syntax.Axis] = []
    strides: list[int] = []
    dense, overlaps = 1, False
    for place in reversed(places):
        size = math.prod(sizes[dim] for dim in axes[place])
        overlaps |= size > 1 and tensor.stride(place) < dense
        stride = max(dense, tensor.stride(place)) if size > 1 else dense
        declared.insert(0, syntax.Axis(axes[place], None if stride == dense else stride))
        strides.insert(0, stride)
        dense = stride * size
    shape = tuple(tensor.shape[place] for place in places)
    return tuple(declared), Operand(name, shape, tuple(strides), places, None if overlaps else tuple(tensor.stride()))


@functools.lru_cache(maxsize=256)
def _written(
    tensors: tuple[Tensor, ...], results: tuple[Node, ...], relations: Relations, sizes: tuple[tuple[str, int], ...]
) -> syntax.Kernel:
    """Repeated layers come here with equal arguments."""
    inputs, outputs = tensors[: -len(results)], tensors[-len(results) :]
    kernel = write(Program(syntax.Kernel("k", (), ()), inputs, (), outputs, results, frozenset(), relations))
    nodes = walk(results)
    # A dimension that is only ever picked is declared by nothing else.
    unnamed = sorted({dim for node in nodes for dim in node.dims} - set(named_dims(kernel)))
    lets = (syntax.Let(IDLE + dim, syntax.Call("sum", (index(dim),), (dim,))) for dim in unnamed)
    kernel = replace(kernel, lets=(*kernel.lets, *lets))
    (program,) = check_family(kernel)
    line = syntax.Size(tuple(syntax.Setting(dim, size) for dim, size in sizes if dim in program.free))
    kernel = replace(kernel, sizes=(line,))
    kind = next((node.kind for node in nodes if isinstance(node, Product)), "map")
    return replace(kernel, name=f"{kind}_{hashlib.sha256(print_kernels([kernel]).encode()).hexdigest()[:10]}")
