"""The normal forms of a region round a running sum, a top-k or a scatter: what goes in, and what is made of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kgen.model import build
from kgen.model.build import apply, cast
from kgen.model.graph import (
    Apply,
    Cast,
    Collective,
    Load,
    Node,
    Scatter,
    Sort,
    Top,
    rewrite,
    uncast,
    up_to_collectives,
    walk,
)
from kgen.model.program import Program
from kgen.normal.leaves import addressed
from kgen.normal.loops import (
    NO_BUFFER,
    Access,
    Affine,
    Dimensions,
    Group,
    Loop,
    Merger,
    dense_access,
    extent_of,
    format_extents,
    substituted,
)
from kgen.normal.nest import Nest, Store, in_memory_order, largest, nest_of
from kgen.symbolic import ONE, Int, Values
from kgen.tables.dtypes import S32, S64

_MOST_NARROW_HOMES = 1 << 30


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise value, with the accesses of its leaves."""

    value: Node
    leaves: Mapping[Node, Access]

    def leader(self, values: Values) -> Access | None:
        return largest(self.leaves.values(), values)


@dataclass(frozen=True, eq=False)
class Ending:
    """The stores that follow, element by element, from what the collectives give."""

    sources: tuple[Collective, ...]
    stores: tuple[Store, ...]
    leaves: Mapping[Node, Access]

    @property
    def accesses(self) -> list[Access]:
        return [*(store.access for store in self.stores), *self.leaves.values()]


@dataclass(frozen=True, eq=False)
class Indexed:
    """A running sum has the flat indices `row` and `at`. A top-k has `rank` too."""

    groups: Mapping[str, Group]
    operand: Formula
    ending: Ending
    conditions: tuple[Int, ...]

    def count(self, index: str) -> Int:
        return extent_of(self.groups[index])

    @property
    def formulas(self) -> list[Formula]:
        return [self.operand]

    def describe(self, values: Values) -> str:
        """With no name of the user's."""
        loops = [loop for group in self.groups.values() for loop in group]

        def tensor(access: Access) -> str:
            strides = ",".join(str(access.stride(loop)(values)) for loop in loops)
            return f"{access.dtype}[{strides}]{'@' * len(access.lookups)}"

        nodes = walk(store.value for store in self.ending.stores)
        steps = [node.function.name for node in nodes if isinstance(node, Apply)]
        steps += ["positions" for node in nodes if isinstance(node, Top) and node.gives_positions]
        reads = [access for part in self.formulas for access in part.leaves.values()]
        shape = "/".join(format_extents(group, values) for group in self.groups.values())
        stores = (tensor(store.access) for store in self.ending.stores)
        return " ".join([shape, *map(tensor, [*reads, *self.ending.leaves.values()]), ",".join(steps) + ">", *stores])


@dataclass(frozen=True, eq=False)
class Scattering(Indexed):
    """Each `row` of the operand goes to one `home` of the result, and both have the same `column`s.

    Rows and homes each count through the positions' batch dimensions too, so no engine knows of those.
    """

    home: Formula  # of a row, or -1 if it is skipped
    background: Nest | None  # stores what the outputs hold where no row lands, unless they hold that already
    may_reorder: bool  # a sum's terms

    @property
    def formulas(self) -> list[Formula]:
        return [self.operand, self.home]

    def describe(self, values: Values) -> str:
        return super().describe(values) + " in place" * (not self.background) + " atomic" * self.may_reorder


@dataclass(frozen=True, eq=False)
class Sorting:
    """Rows are put in the order of their groups."""

    rows: Group
    groups: Group
    key: Formula
    merged_rows: Group  # the key's own loops
    stores: tuple[tuple[Sort, Access], ...]
    conditions: tuple[Int, ...]

    def describe(self, values: Values) -> str:
        shape = "/".join(format_extents(group, values) for group in (self.rows, self.groups))
        return " ".join([shape, f"{self.key.value.dtype}>", *(node.gives for node, _ in self.stores)])


class _Region:
    def __init__(self, program: Program, sizes: Values) -> None:
        self.dimensions = Dimensions.of(program, sizes)
        found = addressed(program, program.results, self.dimensions, sizes)
        self.leaves, self.conditions = dict(found.leaves), found.conditions
        sources = tuple(node for node in walk(found.results) if isinstance(node, Collective))
        outputs = zip(program.outputs, found.results, strict=True)
        stores = tuple(Store(value, self.dimensions.access(tensor, tensor.dims)) for tensor, value in outputs)
        self.source, self.operand = sources[0], self.formula(sources[0].args[0])
        self.ending = Ending(sources, stores, self._leaves(found.results))

    def _leaves(self, roots: Iterable[Node]) -> dict[Node, Access]:
        nodes = up_to_collectives(roots)
        return {node: self.leaves[node] for node in nodes if node in self.leaves}

    def formula(self, value: Node) -> Formula:
        return Formula(value, self._leaves([value]))


def rows_form(program: Program, sizes: Values) -> Indexed:
    """Of a running sum or a top-k."""
    region = _Region(program, sizes)
    source, group = region.source, region.dimensions.group
    kept = group(dim for dim in source.space if dim not in source.over)
    groups = {"row": in_memory_order(kept, region.operand.leader(sizes), sizes), "at": group(source.over)}
    if isinstance(source, Top):
        groups["rank"] = group([source.to])
    return Indexed(groups, region.operand, region.ending, region.conditions)


def sorting_form(program: Program, sizes: Values) -> Sorting:
    region = _Region(program, sizes)
    source, key, merger = region.source, region.operand, Merger(region.operand.leaves.values())
    assert isinstance(source, Sort)
    rows, groups = region.dimensions.group(source.over), region.dimensions.group([source.to])
    merged = merger.group(rows)
    key = replace(key, leaves={node: merger.access(access) for node, access in key.leaves.items()})
    stores = tuple((x.value, x.access) for x in region.ending.stores if isinstance(x.value, Sort))
    return Sorting(rows, groups, key, merged, stores, region.conditions)


def scatter_form(program: Program, sizes: Values) -> Scattering:
    region = _Region(program, sizes)
    source, group, ending = region.source, region.dimensions.group, region.ending
    assert isinstance(source, Scatter)
    position, written = source.args[1], ending.stores[0].access
    over, to = group(source.over), group([source.to])
    batch = group(dim for dim in position.dims if dim not in source.over)
    columns = [loop for loop in group(source.dims) if loop not in batch + to]
    # The dimensions after `over` keep their order, which says which row is the last.
    written_order = iter(over)
    rows = in_memory_order(batch + over, region.formula(position).leader(sizes), sizes)
    rows = tuple(next(written_order) if loop in over else loop for loop in rows)
    homes = in_memory_order(batch + to, written, sizes)

    fits = extent_of(homes).at_most(_MOST_NARROW_HOMES)
    numbers = dense_access(NO_BUFFER, S32 if fits(sizes) else S64, homes)
    origin = Load(numbers.dtype, (), (), "<first home>")
    region.leaves[origin] = replace(numbers, offset=Affine({loop: numbers.stride(loop) for loop in batch}))
    pitch = numbers.stride(to[0]) if to else ONE
    home = _home(position, extent_of(to), pitch, origin if batch else build.constant(0, numbers.dtype))

    twins = {loop: Loop(loop.extent, loop.dims) for loop in batch}
    groups = {
        "row": rows,
        "home": tuple(twins.get(loop, loop) for loop in homes),
        "column": in_memory_order(columns, written, sizes),
    }
    return Scattering(
        groups,
        region.operand,
        _along(ending, twins),
        (*region.conditions, *[fits] * fits(sizes)),
        region.formula(home),
        _background(region, source, sizes),
        may_reorder=source.base is None and "atomic" in program.math,
    )


def _home(position: Node, limit: Int, pitch: Int, origin: Node) -> Node:
    dtype = origin.dtype
    position = cast(uncast(position), uncast(position).dtype.work)
    inside = apply("and", apply(">=", position, build.literal(0)), apply("<", position, build.extent(limit, dtype)))
    home = cast(position, dtype, wraps=True)
    if pitch != ONE:
        home = apply("*", home, build.extent(pitch, dtype))
    if isinstance(origin, Load):
        home = apply("+", origin, home)
    return apply("where", inside, home, build.literal(-1))


def _along(ending: Ending, twins: Mapping[Loop, Loop]) -> Ending:
    indices = {loop: Affine({twin: ONE}) for loop, twin in twins.items()}

    def moved(access: Access) -> Access:
        return access.mapped(lambda affine: substituted(affine, indices))

    stores = tuple(replace(store, access=moved(store.access)) for store in ending.stores)
    return Ending(ending.sources, stores, {node: moved(access) for node, access in ending.leaves.items()})


def _background(region: _Region, source: Scatter, sizes: Values) -> Nest | None:
    def is_there(store: Store) -> bool:
        value = store.value
        while isinstance(value, Cast) and value.dtype.holds(store.value.dtype):
            value = value.args[0]
        if not isinstance(value, Load) or value.tensor != store.access.pointer.buffer:
            return False
        return dict(region.leaves[value].offset.coefficients) == dict(store.access.offset.coefficients)

    stores = region.ending.stores
    values = rewrite((x.value for x in stores), known={source: source.base or build.constant(0, source.dtype)})
    stores = tuple(replace(store, value=value) for store, value in zip(stores, values, strict=True))
    needed = [store for store in stores if not is_there(store)]
    return nest_of(region.dimensions.group(source.dims), (), region.leaves, needed, sizes) if needed else None
