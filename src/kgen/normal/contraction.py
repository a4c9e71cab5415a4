"""The contraction: for each (batch, m, n), an epilogue of the sum over k of a[batch, m, k] * b[batch, n, k]."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kgen.model.graph import Node, uncast, walk
from kgen.model.program import Program
from kgen.normal.leaves import addressed
from kgen.normal.loops import Access, Dimensions, Group, Merger, innermost
from kgen.normal.precision import operand_types
from kgen.symbolic import ONE, Int, Values
from kgen.tables.dtypes import DType


@dataclass(frozen=True, eq=False)
class Operand:
    value: Node
    dtype: DType  # what the product multiplies; it holds the value exactly
    loads: Mapping[Node, Access]

    @property
    def plain(self) -> Access | None:
        """The access, if the operand can be copied from memory as it is."""
        access = self.loads.get(self.value)
        return access if access and access.is_affine and access.dtype == self.dtype else None

    @property
    def main(self) -> Access | None:
        """The access that moves the most data."""
        in_memory = (access for access in self.loads.values() if not access.counts)
        return max(in_memory, key=lambda access: len(access.offset.coefficients), default=None)

    def mapped(self, change: Callable[[Access], Access]) -> Operand:
        return replace(self, loads={node: change(access) for node, access in self.loads.items()})


@dataclass(frozen=True, eq=False)
class Epilogue:
    product: Node  # the sum, where it stands in the results
    results: tuple[Node, ...]
    loads: Mapping[Node, Access]
    stores: tuple[Access, ...]
    row_sums: tuple[tuple[Node, Access], ...] = ()  # terms to sum along n, each with its place; only wgmma takes them

    def mapped(self, change: Callable[[Access], Access]) -> Epilogue:
        loads = {node: change(access) for node, access in self.loads.items()}
        return replace(self, loads=loads, stores=tuple(map(change, self.stores)))


@dataclass(frozen=True, eq=False)
class Contraction:
    batch: Group
    m: Group
    n: Group
    k: Group
    a: Operand
    b: Operand
    epilogue: Epilogue
    conditions: tuple[Int, ...]
    math: frozenset[str]

    @property
    def accumulator(self) -> DType:
        return self.epilogue.product.dtype

    @property
    def accesses(self) -> list[Access]:
        return [*self.a.loads.values(), *self.b.loads.values(), *self.epilogue.loads.values(), *self.epilogue.stores]

    def transposed(self) -> Contraction:
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a)


def matmul_form(program: Program, sizes: Values) -> Contraction:
    dimensions = Dimensions.of(program, sizes)
    found = addressed(program, program.results, dimensions, sizes)
    program = replace(program, results=found.results)
    (product,), kept = program.products, program.outputs[0].dims
    a, b = product.args
    # k runs in the order of the operand that moves more data.
    larger = max((a, b), key=lambda node: len(node.dims))
    return assemble(
        program,
        batch=dimensions.group(dim for dim in kept if (dim in a.dims) == (dim in b.dims)),
        m=dimensions.group(dim for dim in kept if dim in a.dims and dim not in b.dims),
        n=dimensions.group(dim for dim in kept if dim in b.dims and dim not in a.dims),
        k=dimensions.group(dim for dim in larger.dims if dim in product.over),
        accesses=(found.leaves, found.leaves, found.leaves),
        stores=tuple(dimensions.access(tensor, tensor.dims) for tensor in program.outputs),
        conditions=found.conditions,
    )


def assemble(
    program: Program,
    *,
    batch: Group,
    m: Group,
    n: Group,
    k: Group,
    accesses: tuple[Mapping[Node, Access], ...],  # as a, b and the epilogue see them
    stores: tuple[Access, ...],
    conditions: tuple[Int, ...],
) -> Contraction:
    """Merge the loops, and turn the whole so that the output is contiguous along n wherever it can be."""
    product = program.products[0]
    values = [uncast(arg) for arg in product.args]
    parts = [walk(values[:1]), walk(values[1:]), walk(program.results, stop=lambda node: node is product)]
    loads: list[dict[Node, Access]] = [
        {node: seen[node] for node in part if node in seen} for part, seen in zip(parts, accesses, strict=True)
    ]
    merger = Merger([*(access for part in loads for access in part.values()), *stores])
    batch, m, n, k = map(merger.group, (batch, m, n, k))
    a, b, extras = ({node: merger.access(access) for node, access in part.items()} for part in loads)
    a_type, b_type = operand_types(product)
    form = Contraction(
        *(batch, m, n, k),
        Operand(values[0], a_type, a),
        Operand(values[1], b_type, b),
        Epilogue(product, program.results, extras, tuple(map(merger.access, stores))),
        conditions,
        program.math,
    )
    return form.transposed() if form.epilogue.stores[0].stride(innermost(m)) == ONE else form
