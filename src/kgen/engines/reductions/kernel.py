"""Lowers one reducing nest to one kernel: a sweep through the row for each level of folds, and one for the outputs."""

from dataclasses import dataclass

from kgen.emit.expression import literal, vector_code
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.maps.accessors import Accessors, Ends
from kgen.engines.maps.body import Fetch, fetches
from kgen.engines.maps.nests import announce
from kgen.engines.reductions.blocking import (
    Blocking,
    Schedule,
    carried_values,
    is_shared_by_rows,
    sweeps_of,
    swept_loads,
    swept_stores,
)
from kgen.model.graph import Const, Extent, Node, Param, walk
from kgen.normal.folds import Fold, Member
from kgen.normal.loops import Group, dims_of, extent_of
from kgen.normal.nest import Nest
from kgen.plan import Tiling
from kgen.symbolic import ceil_div
from kgen.tables.dtypes import DType

NAME = "reduce"
_MOST_UNROLLED_ROUNDS = 4  # in which a team's lanes read its warps' mailboxes


@dataclass(frozen=True)
class State:
    name: str
    type: str
    start: str
    take: str  # the call that takes in element i of a run
    shared_offset: int


@dataclass(frozen=True)
class Sweep:
    """What `reductions/reduce.j2` spells out for one pass through the row."""

    before: list[str]  # the values, one for each row, that it needs
    fetches: list[Fetch]
    lines: list[str]  # for one run
    states: list[State]


@dataclass(frozen=True)
class Tally:
    name: str  # of a run of sums for each slot
    dtype: DType
    store: str


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "reductions/reduce.j2"
    blocking: Blocking
    schedule: Schedule
    accessors: Accessors
    rows: str
    columns: str
    row_start: str | None  # if runs are shifted to be aligned
    by_steps: bool  # each step is folded by itself, so that a long row's small terms are not lost against its total
    looks_up: bool
    unrolls_collecting: bool
    first_loads: list[str]
    levels: list[Sweep]
    outputs: Sweep | None
    row_outputs: list[str]
    tallies: list[Tally]
    teams: str | None  # of the whole grid, if each takes several rows


class _Writer:
    def __init__(self, nest: Nest, blocking: Blocking, accessors: Accessors) -> None:
        self._nest, self._blocking, self._accessors = nest, blocking, accessors
        self._rows: dict[Node, str] = {}
        self._spread: dict[Node, str] = {}
        self._states: dict[Node, str] = {}
        self._held: dict[Node, str] = {}  # arrays with a run for each slot
        self._carried = iter(carried_values(nest))
        self.shared_bytes = 0

    def _name(self, node: Node) -> str:
        return self._rows.setdefault(node, f"r{len(self._rows)}")

    def row_loads(self, roots: list[Node]) -> list[str]:
        run, lines = self._blocking.row_run, []
        for node in walk(roots, stop=self._states.__contains__):
            if node in self._nest.loads and node not in self._nest.varying and node not in self._rows:
                vector = f"Vec<{node.dtype}, {run.width}>"
                lines.append(
                    f"const {vector} {self._name(node)} = active ? {self._accessors.load(node, run)} : {vector}{{}};"
                )
        return lines

    def _row_values(self, roots: list[Node]) -> list[str]:
        width, lines = self._blocking.row_run.width, self.row_loads(roots)
        for node in walk(roots, stop=lambda node: node in self._rows or isinstance(node, Member)):
            if isinstance(node, Member) and node not in self._rows:
                name, value = self._name(node), f"{self._states[node.args[0]]}[i].{node.name}"
                lines.append(f"Vec<{node.dtype}, {width}> {name} = {{}};")
                lines.append(f"UNROLL for (int i = 0; i < {width}; ++i) {name}.set(i, {value});")
        known = dict(self._rows)
        wanted = {self._name(node): node for node in roots if node not in known}
        return lines + vector_code(wanted, known, width, self._accessors.params)

    def _sweep(self, roots: list[Node], early: list[Node]) -> tuple[list[str], list[Fetch], list[str]]:
        """The code that leaves root number n of a run in `v<n>`. The `early` loads start ahead of it."""
        nest, accessors, run = self._nest, self._accessors, self._blocking.run
        reached = walk(roots, stop=lambda node: node in self._held or node not in nest.varying)
        fixed = [node for node in reached if node not in nest.varying and not isinstance(node, Const | Param | Extent)]
        before = self._row_values(fixed)
        for node in (node for node in fixed if node not in self._spread):
            self._spread[node] = self._rows[node]
            if run.width != self._blocking.row_run.width:
                self._spread[node] = f"spread{len(self._spread)}"
                before.append(f"const auto {self._spread[node]} = repeat<WIDTH>({self._rows[node]});")
        fetched = [node for node in early if node not in self._held]
        held = self._held | {node: accessors.name(node) for node in fetched}
        late = [node for node in reached if node in nest.loads and node in nest.varying and node not in held]
        lines = [f"const {fetch.type} {fetch.name} = {fetch.call};" for fetch in fetches(accessors, late, run)]
        vectors = {node: accessors.name(node) for node in late} | {x: f"{name}[slot]" for x, name in held.items()}
        left = [node for node in next(self._carried) if node not in held] if self._blocking.schedule.keep else []
        results = {f"v{index}": node for index, node in enumerate(roots + [x for x in left if x not in roots])}
        lines += vector_code(results, vectors | self._spread, run.width, accessors.params)
        for node in left:
            held[node] = f"held{len(held)}"
            before.append(f"Vec<{node.dtype}, WIDTH> {held[node]}[SLOTS];")
            lines.append(f"{held[node]}[slot] = v{list(results.values()).index(node)};")
        self._held = held if self._blocking.schedule.keep else {}
        return before, fetches(accessors, fetched, run), lines

    def _early_outputs(self) -> list[Node]:
        loads = swept_loads(self._nest, [store.value for store in swept_stores(self._nest)])
        return [node for node in loads if not is_shared_by_rows(self._nest, node)]

    def level(self, folds: list[Fold]) -> Sweep:
        roots = list(dict.fromkeys(arg for fold in folds for arg in fold.args))
        early = swept_loads(self._nest, roots)
        if self._blocking.schedule.keep:
            operands = [arg for level in self._nest.levels for fold in level for arg in fold.args]
            early = list(dict.fromkeys(swept_loads(self._nest, operands) + self._early_outputs()))
        code, states = self._sweep(roots, early), []
        for fold in folds:
            self._states[fold] = f"fold{len(self._states)}"
            args = ", ".join(f"v{roots.index(arg)}[i]" for arg in fold.args)
            start = ", ".join(literal(value, fold.type_of(member)) for member, value in fold.start)
            take = f"merge({{{args}}})" if fold.merges else f"add({args})"
            states.append(State(self._states[fold], f"{fold.kind}<{fold.dtype}>", start, take, self.shared_bytes))
            self.shared_bytes += self._blocking.exchange_bytes(fold)
        return Sweep(*code, states)

    def outputs(self) -> Sweep | None:
        if not (stores := swept_stores(self._nest)):
            return None
        before, fetched, lines = self._sweep([store.value for store in stores], self._early_outputs())
        for n, store in enumerate(stores):
            if store.tallies:
                run = f"tally{self._nest.tallies.index(store)}[slot]"
                lines.append(f"UNROLL for (int i = 0; i < WIDTH; ++i) {run}.set(i, {run}[i] + v{n}[i]);")
            else:
                lines.append(self._accessors.store(store, self._blocking.run, f"v{n}"))
        return Sweep(before, fetched, lines, [])

    def tallies(self) -> list[Tally]:
        return [
            Tally(f"tally{n}", x.value.dtype, self._accessors.store(x, self._blocking.run, f"tally{n}[slot]"))
            for n, x in enumerate(self._nest.tallies)
        ]

    def row_outputs(self) -> list[str]:
        stores = [store for store in self._nest.stores if not self._nest.sweeps(store.access)]
        lines = self._row_values([store.value for store in stores])
        return lines + [self._accessors.store(x, self._blocking.row_run, self._rows[x.value]) for x in stores]


def lower(nest: Nest, blocking: Blocking, draft: Draft, parts: Group = ()) -> None:
    """`parts` is the loop through a split's blocks, or the teams that tally, for stores that each of them makes."""
    schedule, rows, columns = blocking.schedule, extent_of(nest.kept), extent_of(nest.reduced)
    if blocking.ends == Ends.EVEN:
        draft.require([(rows if blocking.across else columns).multiple_of(schedule.width)])
    if schedule.keep:
        draft.require([columns.at_most(blocking.capacity)])
    announce_rows(nest, blocking, draft)
    accessors = Accessors(draft, nest, {**({"part": parts} if parts else {}), "row": nest.kept, "column": nest.reduced})
    writer = _Writer(nest, blocking, accessors)
    first_loads = writer.row_loads([node for roots in sweeps_of(nest) for node in roots])
    levels = [writer.level(level) for level in nest.levels]
    shifted = blocking.leader if blocking.ends == Ends.SHIFTED else None
    code = _Code(
        blocking=blocking,
        schedule=schedule,
        accessors=accessors,
        rows=accessors.extent("row"),
        columns=accessors.extent("column"),
        row_start=accessors.offset("start", shifted) if shifted else None,
        by_steps=not schedule.keep and blocking.row_run.width == 1,
        looks_up=schedule.unroll > 1 and any(access.lookups for access in nest.accesses),
        unrolls_collecting=blocking.warps <= _MOST_UNROLLED_ROUNDS * blocking.near,
        first_loads=first_loads,
        levels=levels,
        outputs=writer.outputs(),
        row_outputs=writer.row_outputs(),
        tallies=writer.tallies(),
        teams=accessors.extent("part") if nest.tallies else None,
    )
    rows_at_once = extent_of(parts) if nest.tallies else rows
    draft.launch(
        NAME,
        code,
        accessors.params,
        blocks=ceil_div(rows_at_once, blocking.block_rows) * schedule.cluster * schedule.split,
        threads=schedule.threads,
        shared_bytes=writer.shared_bytes,
        cluster=schedule.cluster,
    )


def announce_rows(nest: Nest, blocking: Blocking, draft: Draft) -> None:
    step = blocking.span * blocking.schedule.unroll
    edges = step, (min(blocking.schedule.split, 8) + 1) * step + 1
    if blocking.schedule.keep:
        # Such a row cannot pass the capacity, so its edges lie around the last of the runs.
        edges = max(1, step - blocking.span, blocking.capacity // 2), blocking.capacity
    announce(
        draft,
        f"{NAME}_{(blocking.leader or nest.stores[0].access).dtype}_{blocking.block_rows}x{step}",
        Tiling(dims_of(nest.kept), blocking.block_rows, 2 * blocking.block_rows + 1),
        Tiling(dims_of(nest.reduced), *edges, summed=True),
    )
