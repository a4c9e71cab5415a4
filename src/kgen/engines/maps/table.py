"""Costly values that many of a block's elements have in common. It works each out once, into shared memory."""

from dataclasses import dataclass, replace
from functools import partial

from kgen.emit.expression import vector_code
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.maps import cost
from kgen.engines.maps.accessors import Accessors, Run
from kgen.engines.maps.body import Fetch, fetches
from kgen.model.graph import Load, Node, rewrite, walk
from kgen.normal.loops import NO_BUFFER, Group, Loop, dense_access, extent_of
from kgen.normal.nest import Nest
from kgen.symbolic import Int, Values, lift, minimum
from kgen.tables.dtypes import S32

_LEAST_SAVED = 32  # instructions for each element. Fewer hide behind its memory traffic.
_LEAST_COST = 8  # of a value that is worth its place
_MOST_BYTES = 16384
_WHOLE_BYTES = 128  # of the output that stay together when loops are reordered
_ENTRY = Load(S32, (), (), "<entry>")


@dataclass(frozen=True)
class Table:
    values: tuple[Node, ...]
    filling: Nest  # runs through the entries, and has the loads that the values need
    rest: Nest  # the map that reads them. The loops that they do not depend on lie as far in as they can.
    period: Int  # elements of the map, after which it goes on to other entries
    page: Int  # the entries of one period

    def entries(self, tile: int, values: Values) -> float:
        """That a block works out, on average."""
        pages, period = extent_of(self.filling.kept)(values) // self.page(values), self.period(values)
        straddles = bool(period % tile and tile % period)
        return min(pages, max(1, tile / period + straddles)) * self.page(values)

    def most_entries(self, tile: int) -> Int:
        return minimum(extent_of(self.filling.kept), (lift(tile - 1) // self.period + 2) * self.page)

    def capacity(self, tile: int, values: Values) -> int:
        return max(16, 1 << (self.most_entries(tile)(values) - 1).bit_length())

    def shared_bytes(self, tile: int, values: Values) -> int:
        return self.capacity(tile, values) * sum(node.dtype.bytes for node in self.values)

    def saved(self, tile: int, values: Values) -> float:
        return cost.arithmetic(self.values) * (1 - self.entries(tile, values) / tile)

    def conditions(self, width: int) -> list[Int]:
        count = extent_of(self.rest.kept)
        return [
            lift(1).at_most(count),
            count.multiple_of(width),
            extent_of(self.filling.kept).at_most(INDEX_LIMIT // 2),
        ]


def tables_of(nest: Nest, width: int, values: Values) -> list[Table]:
    """One for each set of loops on which costly values depend. One that is the same through a run is cheap enough."""
    loops: dict[Node, frozenset[Loop]] = {}
    for node in nest.nodes:
        own = nest.loads[node].offset.coefficients if node in nest.loads else ()
        loops[node] = frozenset(own).union(*(loops[arg] for arg in node.args))
    in_a_run = {loop for loop, reach in cost.window(nest.kept, max(2, width), values).items() if reach > 1}
    tables = []
    for some in (x for x in dict.fromkeys(loops.values()) if x & in_a_run and len(x) < len(nest.kept)):
        within = {node for node in nest.nodes if loops[node] <= some}
        border = (x for x in walk((store.value for store in nest.stores), stop=within.__contains__) if x in within)
        costly = tuple(node for node in border if loops[node] and cost.arithmetic([node]) >= _LEAST_COST)
        if cost.arithmetic(costly) >= _LEAST_SAVED:
            tables.append(_table(nest, some, costly, values))
    return [table for table in tables if all(condition(values) for condition in table.conditions(width))]


def best_table(tables: list[Table], tile: int, values: Values) -> Table | None:
    fitting = (x for x in tables if x.shared_bytes(tile, values) <= _MOST_BYTES)
    paying = (x for x in fitting if x.saved(tile, values) >= _LEAST_SAVED)
    return max(paying, key=lambda table: table.saved(tile, values), default=None)


def _table(nest: Nest, loops: frozenset[Loop], costly: tuple[Node, ...], values: Values) -> Table:
    size, cuts = nest.stores[0].access.dtype.bytes, range(len(nest.kept))
    cut = max((n for n in cuts if extent_of(nest.kept[n:])(values) * size >= _WHOLE_BYTES), default=0)
    order = (*sorted(nest.kept[:cut], key=lambda loop: loop not in loops), *nest.kept[cut:])
    entries: Group = tuple(loop for loop in order if loop in loops)
    outer = next(place for place, loop in enumerate(order) if loop not in loops)
    filling = Nest(entries, (), {node: nest.loads[node] for node in walk(costly) if node in nest.loads}, ())
    rest = nest.with_values(partial(rewrite, known={node: _read(node, costly) for node in costly}))
    loads = {node: nest.loads[node] for node in rest.nodes if node in nest.loads}
    rest = replace(rest, kept=order, loads=loads | {_ENTRY: dense_access(NO_BUFFER, S32, entries)})
    return Table(costly, filling, rest, extent_of(order[outer:]), extent_of(entries[outer:]))


def _read(node: Node, costly: tuple[Node, ...]) -> Node:
    return Load(node.dtype, (), (), f"<table {costly.index(node)}>")


@dataclass(frozen=True)
class TableCode:
    """What `maps/elementwise.j2` spells out."""

    accessors: Accessors
    first_page: str
    last_page: str
    page: str
    types: list[str]
    fetches: list[Fetch]
    fill: list[str]
    reads: list[str]
    vectors: dict[Node, str]


def table_code(table: Table, draft: Draft, accessors: Accessors, width: int, tile: int) -> TableCode:
    """`accessors` are those of the rest."""
    capacity, params = table.capacity(tile, draft.values), accessors.params
    draft.require([*table.conditions(width), table.most_entries(tile).at_most(capacity)])
    own = Accessors(draft, table.filling, {"entry": table.filling.kept}, params)
    loads = {node: own.name(node) for node in table.filling.loads}
    fill = vector_code({f"value{n}": node for n, node in enumerate(table.values)}, loads, 1, params)
    inner = table.rest.kept[-1]
    in_order = inner in table.filling.kept and draft.assume([inner.extent.multiple_of(width)])
    entries = f"{accessors.name(_ENTRY)}[slot]" + "[0]" * in_order
    types, reads, vectors, start = [], [], {}, 0
    for number, node in enumerate(table.values):
        types.append(f"SharedTable<{node.dtype}, {start}, {capacity}, {'WIDTH' if in_order else 1}>")
        fill.append(f"table{number}.write(entry, value{number});")
        reads.append(f"const auto shared{number} = table{number}.read({entries});")
        vectors[_read(node, table.values)], start = f"shared{number}", start + capacity * node.dtype.bytes

    def page_of(index: str) -> str:
        if accessors.types["index"] == "int":
            return params.quotient(index, "period", table.period)
        return f"int({index} / {params.offset('period', table.period)})"

    fetched = fetches(own, list(loads), Run("entry", 1))
    page = params.count("page", table.page)
    return TableCode(own, page_of("block_first"), page_of("block_last"), page, types, fetched, fill, reads, vectors)
