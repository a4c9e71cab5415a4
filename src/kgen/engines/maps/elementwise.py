"""Walks the output in order, a few runs to a thread. Any map fits; those that keep the fastest axis are best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from kgen.engines.cost import candidate
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.maps import cost
from kgen.engines.maps.accessors import Accessors, Ends, Run
from kgen.engines.maps.body import MAX_WIDTH, Fetch, fetches, finish, widths
from kgen.engines.maps.nests import announce
from kgen.engines.maps.table import Table, TableCode, best_table, table_code, tables_of
from kgen.engines.schedule import Answers, Rejection, Request
from kgen.model.graph import walk
from kgen.normal.loops import Access, dims_of, extent_of
from kgen.normal.nest import Nest
from kgen.plan import Tiling
from kgen.symbolic import Values, ceil_div
from kgen.tables.targets import Target

NAME = "elementwise"
KNOBS = {"threads": 1, "width": 1, "unroll": 1}
_CACHED_ELEMENTS = 1 << 21
_DEPENDENT_SLOWDOWN = 3  # of instructions that each wait for the last


@dataclass(frozen=True)
class _Schedule:
    threads: int
    width: int
    unroll: int

    @property
    def tile(self) -> int:
        return self.threads * self.width * self.unroll


def propose(nest: Nest, request: Request) -> Answers:
    for width in request.options("width", widths(nest, request.values)):
        run = Run("index", width, Ends.RAGGED if nest.volume(request.values) % width else Ends.EVEN)
        tables = tables_of(nest, width, request.values)
        moves = {x: _moves(request, x, run) for x in (nest, *(table.rest for table in tables))}
        # In a smaller block, fewer threads wait for its table.
        for threads in request.options("threads", (256, 128, 64) if tables else (256, 128)):
            for unroll in request.options("unroll", (1, 2, 4, 8)):
                schedule = _Schedule(threads, width, unroll)
                table = best_table(tables, schedule.tile, request.values)
                walked = table.rest if table else nest
                work = _work(walked, request, schedule, moves[walked])
                work = _with_table(work, table, schedule, request.values) if table else work
                if reason := _refusal(request.target, schedule, work):
                    yield Rejection(vars(schedule), reason)
                else:
                    lower = partial(_lower, walked, table, schedule)
                    yield candidate(NAME, vars(schedule), work.terms(request.target), lower)


def _moves(request: Request, nest: Nest, run: Run) -> dict[Access, cost.Move]:
    return {access: cost.move_of(request, access, {"index": nest.kept}, run) for access in nest.accesses}


def _refusal(target: Target, schedule: _Schedule, work: cost.Work) -> str | None:
    if max(schedule.width, schedule.unroll) > MAX_WIDTH:
        return f"width and unroll are at most {MAX_WIDTH}"
    threads = schedule.threads
    return cost.block_refusal(target, threads, schedule.width) or cost.register_refusal(target, threads, work.registers)


def _work(nest: Nest, request: Request, schedule: _Schedule, moves: Mapping[Access, cost.Move]) -> cost.Work:
    values, written = request.values, [store.access for store in nest.stores]
    warp, block = (cost.window(nest.kept, n, values) for n in (request.target.lanes * schedule.width, schedule.tile))
    cached = cost.window(nest.kept, _CACHED_ELEMENTS, values)
    operations = schedule.width * cost.arithmetic(store.value for store in nest.stores)
    held = schedule.unroll * sum(moves[access].registers for access in nest.loads.values())
    return cost.Work(
        blocks=math.ceil(nest.volume(values) / schedule.tile),
        threads=schedule.threads,
        registers=cost.BASE_REGISTERS + held + (operations > 0) * schedule.width + cost.working_registers(nest.nodes),
        shared_bytes=0,
        memory_bytes=sum(cost.reread_bytes(access, cached, values) for access in nest.accesses)
        - cost.repeated_bytes(nest.loads.values(), values),
        block_bytes=cost.sector_bytes(nest.accesses, block, values),
        breaks=cost.breaks_of(nest.loads.values(), written, block, values),
        instructions=10 + schedule.unroll * (sum(move.instructions for move in moves.values()) + operations),
        lines=schedule.unroll * sum(cost.lines_of(request, access, move, warp) for access, move in moves.items()),
        trips=cost.trips(nest.loads.values()),
    )


def _with_table(work: cost.Work, table: Table, schedule: _Schedule, values: Values) -> cost.Work:
    each, rounds = cost.arithmetic(table.values), table.entries(schedule.tile, values) / schedule.threads
    return replace(
        work,
        registers=work.registers + cost.working_registers(walk(table.values)) // 2,
        shared_bytes=table.shared_bytes(schedule.tile, values),
        memory_bytes=work.memory_bytes + cost.memory_bytes(table.filling.accesses, values),
        instructions=work.instructions + rounds * each,
        # The whole block waits while a few of its threads fetch and compute, one step after the other.
        trips=work.trips + cost.trips(table.filling.accesses),
        waits_us=cost.alone_us(math.ceil(rounds) * each * _DEPENDENT_SLOWDOWN),
    )


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "maps/elementwise.j2"
    schedule: _Schedule
    accessors: Accessors
    count: str
    fetches: list[Fetch]
    looks_up: bool
    table: TableCode | None
    finish: list[str]


def _lower(nest: Nest, table: Table | None, schedule: _Schedule, draft: Draft) -> None:
    count, tile = extent_of(nest.kept), schedule.tile
    run = Run("index", schedule.width, Ends.EVEN if draft.assume([count.multiple_of(schedule.width)]) else Ends.RAGGED)
    accessors = Accessors(draft, nest, {"index": nest.kept}, also=table.filling.accesses if table else ())
    shared = table_code(table, draft, accessors, schedule.width, tile) if table else None
    vectors = {node: f"{accessors.name(node)}[slot]" for node in nest.loads} | (shared.vectors if shared else {})
    announce(draft, f"{NAME}_{nest.stores[0].access.dtype}", Tiling(dims_of(nest.kept), tile, 2 * tile + 1))
    code = _Code(
        schedule=schedule,
        accessors=accessors,
        count=accessors.extent("index"),
        fetches=fetches(accessors, list(nest.loads), run),
        looks_up=schedule.unroll > 1 and not all(access.is_affine for access in nest.accesses),
        table=shared,
        finish=(shared.reads if shared else []) + finish(accessors, nest, vectors, run),
    )
    blocks, shared_bytes = ceil_div(count, tile), table.shared_bytes(tile, draft.values) if table else 0
    draft.launch(NAME, code, accessors.params, blocks=blocks, threads=schedule.threads, shared_bytes=shared_bytes)
