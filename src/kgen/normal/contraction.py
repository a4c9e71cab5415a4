"""The contraction: for each (batch, m, n), an epilogue of the sum over k of a[batch, m, k] * b[batch, n, k]."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kgen.errors import Unsupported
from kgen.model.graph import Load, Node, Product, Reduce, uncast, walk
from kgen.model.program import Program
from kgen.normal.loops import Access, Dimensions, Group, Merger, innermost
from kgen.symbolic import ONE, Int, Values
from kgen.tables.dtypes import BF16, F16, S8, DType


@dataclass(frozen=True, eq=False)
class Operand:
    value: Node
    dtype: DType  # what the product multiplies; it holds the value exactly
    loads: Mapping[Node, Access]

    @property
    def plain(self) -> Access | None:
        """The access, if the operand can be copied from memory as it is."""
        return self.loads.get(self.value) if self.value.dtype == self.dtype else None

    @property
    def main(self) -> Access | None:
        """The access that moves the most data."""
        return max(self.loads.values(), key=lambda access: len(access.offset.coefficients), default=None)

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
    product = sole_product(program)
    a, b = product.args
    dimensions = Dimensions([*program.outputs[0].dims, *product.over], sizes)
    accesses = {n: dimensions.access(program.tensors[n.tensor], n.dims) for n in program.nodes if isinstance(n, Load)}
    stores = tuple(dimensions.access(tensor, tensor.dims) for tensor in program.outputs)
    kept = program.outputs[0].dims
    if set(kept) & set(product.over):
        raise Unsupported("an output cannot have a dimension that the matmul sums", hint="rename it with x[m, j]")
    # k runs in the order of the operand that moves more data.
    larger = max((a, b), key=lambda node: len(node.dims))
    return assemble(
        program,
        batch=dimensions.group(dim for dim in kept if (dim in a.dims) == (dim in b.dims)),
        m=dimensions.group(dim for dim in kept if dim in a.dims and dim not in b.dims),
        n=dimensions.group(dim for dim in kept if dim in b.dims and dim not in a.dims),
        k=dimensions.group(dim for dim in larger.dims if dim in product.over),
        accesses=(accesses, accesses, accesses),
        stores=stores,
        conditions=dimensions.conditions,
    )


def sole_product(program: Program) -> Product:
    """The program's product, if the program is that product with elementwise work around it."""
    if len(program.products) > 1:
        raise Unsupported("a kernel has at most one matmul or convolution", hint="split it into two kernels")
    if any(isinstance(node, Reduce) for node in program.nodes):
        raise Unsupported("a reduction cannot be fused with a product", hint="split it into two kernels")
    if len({frozenset(tensor.dims) for tensor in program.outputs}) > 1:
        raise Unsupported("the outputs of a product must all have the same dimensions")
    return program.products[0]


def assemble(
    program: Program,
    *,
    batch: Group,
    m: Group,
    n: Group,
    k: Group,
    accesses: tuple[Mapping[Load, Access], ...],  # as a, b and the epilogue see them
    stores: tuple[Access, ...],
    conditions: tuple[Int, ...],
) -> Contraction:
    """Merge the loops, and turn the whole so that the output is contiguous along n wherever it can be."""
    product = program.products[0]
    values = [uncast(arg) for arg in product.args]
    parts = [walk(values[:1]), walk(values[1:]), walk(program.results, stop=lambda node: node is product)]
    loads: list[dict[Node, Access]] = [
        {node: seen[node] for node in part if isinstance(node, Load)}
        for part, seen in zip(parts, accesses, strict=True)
    ]
    merger = Merger([*(access for part in loads for access in part.values()), *stores])
    batch, m, n, k = map(merger.group, (batch, m, n, k))
    a, b, extras = ({node: merger.access(access) for node, access in part.items()} for part in loads)
    a_type, b_type = _operand_types(values[0].dtype, values[1].dtype, product.dtype)
    form = Contraction(
        *(batch, m, n, k),
        Operand(values[0], a_type, a),
        Operand(values[1], b_type, b),
        Epilogue(product, program.results, extras, tuple(map(merger.access, stores))),
        conditions,
        program.math,
    )
    return form.transposed() if form.epilogue.stores[0].stride(innermost(m)) == ONE else form


def _operand_types(a: DType, b: DType, accumulator: DType) -> tuple[DType, DType]:
    """The narrowest types that hold the operands exactly and that hardware multiplies with each other."""
    if accumulator.bits == 32:
        a, b = (S8 if dtype.is_packed else dtype for dtype in (a, b))
        if a.bits == b.bits == 8 and a.is_float == b.is_float and "bool" not in (a.kind, b.kind):
            return a, b
        for half in (F16, BF16) if accumulator.is_float else ():
            if half.holds(a) and half.holds(b):
                return half, half
    return accumulator, accumulator
