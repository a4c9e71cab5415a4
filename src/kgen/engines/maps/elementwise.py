"""Walks the output in order, a few runs to a thread. Any map fits; those that keep the fastest axis are best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from kgen.engines.cost import candidate
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.maps import cost
from kgen.engines.maps.accessors import Accessors, Ends, Run
from kgen.engines.maps.body import MAX_WIDTH, Fetch, fetches, finish, widths
from kgen.engines.maps.nests import announce
from kgen.engines.schedule import Answers, Rejection, Request
from kgen.normal.loops import Access, dims_of, extent_of
from kgen.normal.nest import Nest
from kgen.plan import Tiling
from kgen.symbolic import ceil_div
from kgen.tables.targets import Target

NAME = "elementwise"
KNOBS = {"threads": 1, "width": 1, "unroll": 1}
_CACHED_ELEMENTS = 1 << 21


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
        moves = {access: cost.move_of(request, access, {"index": nest.kept}, run) for access in nest.accesses}
        for threads in request.options("threads", (256, 128)):
            for unroll in request.options("unroll", (1, 2, 4, 8)):
                schedule = _Schedule(threads, width, unroll)
                work = _work(nest, request, schedule, moves)
                if reason := _refusal(request.target, schedule, work):
                    yield Rejection(vars(schedule), reason)
                else:
                    yield candidate(NAME, vars(schedule), work.terms(request.target), partial(_lower, nest, schedule))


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
        memory_bytes=sum(cost.reread_bytes(access, cached, values) for access in nest.accesses),
        block_bytes=cost.sector_bytes(nest.accesses, block, values),
        breaks=cost.breaks_of(nest.loads.values(), written, block, values),
        instructions=10 + schedule.unroll * (sum(move.instructions for move in moves.values()) + operations),
        lines=schedule.unroll * sum(cost.lines_of(request, access, move, warp) for access, move in moves.items()),
    )


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "maps/elementwise.j2"
    schedule: _Schedule
    accessors: Accessors
    count: str
    fetches: list[Fetch]
    finish: list[str]


def _lower(nest: Nest, schedule: _Schedule, draft: Draft) -> None:
    count, tile = extent_of(nest.kept), schedule.tile
    run = Run("index", schedule.width, Ends.EVEN if draft.assume([count.multiple_of(schedule.width)]) else Ends.RAGGED)
    accessors = Accessors(draft, nest, {"index": nest.kept})
    announce(draft, f"{NAME}_{nest.stores[0].access.dtype}", Tiling(dims_of(nest.kept), tile, 2 * tile + 1))
    code = _Code(
        schedule=schedule,
        accessors=accessors,
        count=accessors.extent("index"),
        fetches=fetches(accessors, list(nest.loads), run),
        finish=finish(accessors, nest, {node: f"{accessors.name(node)}[slot]" for node in nest.loads}, run),
    )
    draft.launch(NAME, code, accessors.params, blocks=ceil_div(count, tile), threads=schedule.threads)
