"""Walks the output in order, a few runs to a thread. Any map fits; those that keep the fastest axis are best."""

import math
from dataclasses import dataclass
from functools import partial

from kgen.engines.contraction.cost import candidate
from kgen.engines.draft import Draft
from kgen.engines.maps import cost
from kgen.engines.maps.accessors import Accessors, Ends, Run
from kgen.engines.maps.body import MAX_WIDTH, fetches, finish, widths
from kgen.engines.maps.sequence import Answers, announce
from kgen.engines.schedule import Rejection, Request
from kgen.normal.loops import dims_of, extent_of
from kgen.normal.nest import Nest
from kgen.plan import Tiling
from kgen.symbolic import ceil_div

NAME = "elementwise"
KNOBS = {"threads": 1, "width": 1, "unroll": 1}


@dataclass(frozen=True)
class _Schedule:
    threads: int
    width: int
    unroll: int

    @property
    def tile(self) -> int:
        return self.threads * self.width * self.unroll


def propose(nest: Nest, request: Request) -> Answers:
    target, values, count = request.target, request.values, nest.volume(request.values)
    operations = cost.arithmetic(store.value for store in nest.stores)
    spare = 24 + cost.working_registers(nest.nodes)
    for width in request.options("width", widths(nest, values)):
        run = Run("index", width, Ends.RAGGED if count % width else Ends.EVEN)
        moves = [cost.move_of(request, access, {"index": nest.kept}, run) for access in nest.accesses]
        warp = cost.window(nest.kept, target.lanes * width, values)
        lines = sum(
            move.accesses * min(target.lanes, cost.granules(access, warp, cost.LINE_BYTES, values))
            for move, access in zip(moves, nest.accesses, strict=True)
        )
        held = sum(move.registers for move in moves[: len(nest.loads)])
        for threads in request.options("threads", (256, 128)):
            for unroll in request.options("unroll", (1, 2, 4, 8)):
                schedule, registers = (
                    _Schedule(threads, width, unroll),
                    unroll * held + (operations > 0) * width + spare,
                )
                reason = cost.block_refusal(target, threads, width) or cost.register_refusal(target, threads, registers)
                if reason or max(width, unroll) > MAX_WIDTH:
                    yield Rejection(vars(schedule), reason or f"width and unroll are at most {MAX_WIDTH}")
                    continue
                block = cost.window(nest.kept, schedule.tile, values)
                sectors = sum(cost.granules(access, block, cost.SECTOR_BYTES, values) for access in nest.accesses)
                work = cost.Work(
                    blocks=math.ceil(count / schedule.tile),
                    threads=threads,
                    registers=registers,
                    shared_bytes=0,
                    memory_bytes=cost.memory_bytes(nest.accesses, values),
                    block_bytes=sectors * cost.SECTOR_BYTES,
                    instructions=10 + unroll * (sum(move.instructions for move in moves) + width * operations),
                    lines=unroll * lines,
                )
                yield candidate(NAME, vars(schedule), work.terms(target), partial(_lower, nest, schedule))


def _lower(nest: Nest, schedule: _Schedule, draft: Draft) -> None:
    count, tile = extent_of(nest.kept), schedule.tile
    run = Run("index", schedule.width, Ends.EVEN if draft.assume([count.multiple_of(schedule.width)]) else Ends.RAGGED)
    accessors = Accessors(draft, nest, {"index": nest.kept})
    announce(draft, f"{NAME}_{nest.stores[0].access.dtype}", Tiling(dims_of(nest.kept), tile, 2 * tile + 1))
    draft.launch(
        NAME,
        "maps/elementwise.j2",
        accessors.params,
        blocks=ceil_div(count, tile),
        threads=schedule.threads,
        schedule=schedule,
        accessors=accessors,
        count=accessors.extent("index"),
        fetches=fetches(accessors, list(nest.loads), run),
        finish=finish(accessors, nest, {node: f"{accessors.name(node)}[slot]" for node in nest.loads}, run),
    )
