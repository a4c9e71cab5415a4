"""Writes a run of operators as a kernel, and says how its operands lie in PyTorch's tensors."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.aten.lowering import FxNode, lowered, readers, results_of
from kgen.aten.values import Axes, Names, memory_order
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
    results = tuple(value.node for value in kept.values())
    nodes = walk(results)
    loads = {node.tensor: node for node in reversed(nodes) if isinstance(node, Load)}
    reads = {read.load.tensor: read for read in names.reads.values()}
    tensors, inputs, outputs = [], [], []
    for name in reversed(loads):
        read = reads[name]
        renamed = dict(zip(read.load.dims, loads[name].dims, strict=True))
        axes = tuple(tuple(renamed[dim] for dim in axis) for axis in read.axes)
        declared, operand = _laid_out(names, name, read.source.meta["val"], axes)
        tensors.append(Tensor(name, read.load.dtype, declared))
        inputs.append((read.source, operand))
    for number, (result, value) in enumerate(kept.items()):
        declared, operand = _laid_out(names, f"y{number}", result.meta["val"], value.axes)
        tensors.append(Tensor(operand.name, value.node.dtype, declared))
        outputs.append((result, operand))
    relations = Relations(tuple(names.sizes), (), tuple(names.definitions), tuple(names.ties))
    kernel = _written(tuple(tensors), results, relations, tuple(names.sizes.items()))
    return Stretch(tuple(operators), kernel, tuple(inputs), tuple(outputs))


def _laid_out(names: Names, name: str, tensor: Any, axes: Axes) -> tuple[tuple[syntax.Axis, ...], Operand]:
    places = tuple(place for place in memory_order(tensor) if axes[place])
    declared: list[syntax.Axis] = []
    strides: list[int] = []
    dense, overlaps = 1, False
    for place in reversed(places):
        size = names.size(axes[place])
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
