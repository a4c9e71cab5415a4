"""The contraction: for each (batch, m, n), an epilogue of the sum over k of a[batch, m, k] * b[batch, n, k]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from kgen.model.graph import Node, Product, uncast, walk
from kgen.model.program import Program
from kgen.normal.fields import with_fields_loaded
from kgen.normal.folds import Fold
from kgen.normal.leaves import addressed
from kgen.normal.loops import Access, Dimensions, Group, Loop, Merger, extent_of, innermost, is_ragged
from kgen.normal.precision import operand_types
from kgen.symbolic import ONE, Int, Values, lift, maximum
from kgen.tables.dtypes import DType


@dataclass(frozen=True, eq=False)
class Operand:
    value: Node
    dtype: DType  # what the product multiplies; it holds the value exactly
    loads: Mapping[Node, Access]
    twin: Operand | None = None  # what takes this one's place in the second product of a `Pair`
    is_picked: bool = False  # by each row's group, so that only part of it may be read

    @property
    def accesses(self) -> list[Access]:
        return [*self.loads.values(), *(self.twin.accesses if self.twin else ())]

    @property
    def halves(self) -> list[Operand]:
        """Itself alone, and then any twin, in the same type."""
        return [replace(x, dtype=self.dtype, twin=None) for x in (self, self.twin) if x] if self.twin else [self]

    @property
    def plain(self) -> Access | None:
        """The access, if the operand can be copied from memory as it is."""
        access = None if self.twin and not self.halves[1].plain else self.loads.get(self.value)
        return access if access and access.is_affine and access.dtype == self.dtype else None

    @property
    def main(self) -> Access | None:
        """The access that moves the most data."""
        in_memory = (access for access in self.loads.values() if not access.counts)
        return max(in_memory, key=lambda access: len(access.offset.coefficients), default=None)

    def mapped(self, change: Callable[[Access], Access]) -> Operand:
        loads = {node: change(access) for node, access in self.loads.items()}
        return replace(self, loads=loads, twin=self.twin and self.twin.mapped(change))


@dataclass(frozen=True, eq=False, kw_only=True)
class Sink:
    """What takes a product's sums, besides the stores of its elements."""

    sums: tuple[Node, ...] = ()  # the further products that it brings to the epilogue
    results: tuple[Node, ...] = ()  # what it stores itself
    stores: tuple[Access, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Pair(Sink):
    """Each sum meets that of a second product, in which an operand's twin takes its place."""

    interleaved: bool = False  # n ends in a loop of 2 steps, which takes b and then its twin


@dataclass(frozen=True, eq=False, kw_only=True)
class RowFolds(Sink):
    """The epilogue has `Fold`s along n. Each of this sink's results has one value for a row."""

    by_tile: bool  # each tile folds its own part of a row, and stores to a plane of its own; else a tile has whole rows


@dataclass(frozen=True, eq=False)
class Epilogue:
    product: Node  # the sum, where it stands in the results
    results: tuple[Node, ...]
    loads: Mapping[Node, Access]
    stores: tuple[Access, ...]
    sinks: tuple[Sink, ...] = ()

    @property
    def main(self) -> Access | None:
        """The store that decides how elements leave, if any do."""
        return next(iter(self.stores), None)

    @property
    def accesses(self) -> list[Access]:
        return [*self.stores, *self.loads.values(), *(access for sink in self.sinks for access in sink.stores)]

    @property
    def nodes(self) -> list[Node]:
        """From the sums on."""
        sums = {self.product, *(node for sink in self.sinks for node in sink.sums)}
        return walk([*self.results, *(node for sink in self.sinks for node in sink.results)], stop=sums.__contains__)

    @property
    def interleaved(self) -> Node | None:
        """The product that has the odd columns, if there is one."""
        return next((sink.sums[0] for sink in self.sinks if isinstance(sink, Pair) and sink.interleaved), None)

    @property
    def row_folds(self) -> RowFolds | None:
        return next((sink for sink in self.sinks if isinstance(sink, RowFolds)), None)

    def mapped(self, change: Callable[[Access], Access]) -> Epilogue:
        loads = {node: change(access) for node, access in self.loads.items()}
        sinks = tuple(replace(sink, stores=tuple(map(change, sink.stores))) for sink in self.sinks)
        return replace(self, loads=loads, stores=tuple(map(change, self.stores)), sinks=sinks)


@dataclass(frozen=True, eq=False)
class Groups:
    """The batch starts with groups, each of which has only its own part of the side whose loops are ragged.

    Where no side is, each matrix of the rest of the batch chooses one group, and has no part in the others.
    """

    table: Operand  # each group's end, or else each matrix's choice
    loops: Group  # of the table
    count: Int
    rows: Int  # that the ends count, or that choose

    def others(self, batch: Group) -> Int:
        """How many of the batch one group has."""
        return _ratio(extent_of(batch), self.count)

    def unit(self, side: Group) -> Int:
        """How much of the ragged side one of the rows is."""
        return _ratio(extent_of(side), self.rows)


def _ratio(whole: Int, part: Int) -> Int:
    return ONE if whole == part else whole // maximum(part, 1)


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
    has_factors: bool = field(default=False, kw_only=True)  # an operand reads several tensors, such as its scales
    groups: Groups | None = field(default=None, kw_only=True)
    # The same product with its rows' choices as `groups`, for an engine that cannot look its operands up.
    by_choice: Contraction | None = field(default=None, kw_only=True)
    # That it was made from, if it is a convolution or a matmul with no groups.
    program: Program | None = field(default=None, kw_only=True)

    @cached_property
    def ragged(self) -> str | None:
        """m, n or k."""
        return next((side for side in "mnk" if is_ragged(getattr(self, side))), None)

    @property
    def ragged_rows(self) -> str | None:
        """m or n, if the groups share out the results and not the terms."""
        return None if self.ragged == "k" else self.ragged

    @property
    def accumulator(self) -> DType:
        return self.epilogue.product.dtype

    @property
    def accesses(self) -> list[Access]:
        return [*self.a.accesses, *self.b.accesses, *self.epilogue.accesses, *self.ends]

    @property
    def ends(self) -> list[Access]:
        return self.groups.table.accesses if self.groups else []

    @property
    def varying(self) -> set[Node]:
        """The epilogue's values that change along n."""
        found = {node for node, x in self.epilogue.loads.items() if not x.offset.coefficients.keys().isdisjoint(self.n)}
        for node in self.epilogue.nodes:
            if isinstance(node, Product) or (not isinstance(node, Fold) and not found.isdisjoint(node.args)):
                found.add(node)
        return found

    def transposed(self) -> Contraction:
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a)

    def interleaving(self) -> Contraction:
        """A pair as one product of twice the columns, so that only b's reader and the epilogue need know of it."""
        form = self.transposed() if self.a.twin else self
        sinks = tuple(replace(x, interleaved=True) if isinstance(x, Pair) else x for x in form.epilogue.sinks)
        return replace(form, n=(*form.n, Loop(lift(2))), epilogue=replace(form.epilogue, sinks=sinks))


def twin_of(first: Product, second: Product) -> tuple[int, Node] | None:
    """If two matmuls are alike but for one operand: its place in the first, and what the second has instead."""
    if first.windows or second.windows or (first.dtype, set(first.over)) != (second.dtype, set(second.over)):
        return None
    own, types = [uncast(arg) for arg in first.args], operand_types(first)
    for order in (1, -1):
        other = [uncast(arg) for arg in second.args[::order]]
        differing = [place for place in (0, 1) if own[place] is not other[place]]
        alike = all(set(x.dims) == set(y.dims) for x, y in zip(own, other, strict=True))
        if len(differing) == 1 and alike and types == operand_types(second)[::order]:
            return differing[0], other[differing[0]]
    return None


def matmul_form(program: Program, sizes: Values, row: Collection[str] = (), picked: int | None = None) -> Contraction:
    """The dimensions of a `row` are one operand's own. They get a side to themselves: its others join the batch."""
    dimensions = Dimensions.of(program, sizes)
    found = with_fields_loaded(addressed(program, program.results, dimensions, sizes), sizes)
    program = replace(program, results=found.results)
    product = program.products[0]
    a, b = product.args
    kept = dict.fromkeys((*max((tensor.dims for tensor in program.outputs), key=len), *product.dims))
    sides = ([dim for dim in kept if dim in own.dims and dim not in other.dims] for own, other in ((a, b), (b, a)))
    m, n = ([dim for dim in side if dim in row] or side for side in sides)
    # k runs in the order of the operand that moves more data.
    larger = max((a, b), key=lambda node: len(node.dims))
    return assemble(
        program,
        batch=dimensions.group(dim for dim in kept if dim not in m + n),
        m=dimensions.group(m),
        n=dimensions.group(n),
        k=dimensions.group(dim for dim in larger.dims if dim in product.over),
        accesses=(found.leaves, found.leaves, found.leaves),
        stores=tuple(dimensions.access(tensor, tensor.dims) for tensor in program.outputs),
        conditions=found.conditions,
        picked=picked,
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
    picked: int | None = None,  # the place of the operand that is
) -> Contraction:
    """Merge the loops, and turn the whole so that the output is contiguous along n wherever it can be."""
    product, *paired = program.products
    twins = dict(filter(None, (twin_of(product, second) for second in paired)))
    assert len(twins) == len(paired)

    def loads(roots: tuple[Node, ...], seen: Mapping[Node, Access]) -> dict[Node, Access]:
        return {node: seen[node] for node in walk(roots, stop=program.products.__contains__) if node in seen}

    def operand(place: int, value: Node, twin: Node | None = None) -> Operand:
        dtype = operand_types(product)[place]
        return Operand(
            value, dtype, loads((value,), accesses[place]), operand(place, twin) if twin else None, place == picked
        )

    a, b = (operand(place, uncast(arg), twins.get(place)) for place, arg in enumerate(product.args))
    sinks = tuple(Pair(sums=(second,)) for second in paired)
    epilogue = Epilogue(product, program.results, loads(program.results, accesses[2]), stores, sinks)
    merger = Merger([*a.accesses, *b.accesses, *epilogue.accesses])
    batch, m, n, k = map(merger.group, (batch, m, n, k))
    a, b, epilogue = a.mapped(merger.access), b.mapped(merger.access), epilogue.mapped(merger.access)
    has_factors = any(len(x.loads) > 1 for x in (a, b))
    form = Contraction(batch, m, n, k, a, b, epilogue, conditions, program.math, has_factors=has_factors)
    return form.transposed() if form.epilogue.stores[0].stride(innermost(m)) == ONE else form
