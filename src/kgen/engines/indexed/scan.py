"""Running sums. A row that blocks share takes two launches, so that no block ever waits for another."""

import itertools
from dataclasses import dataclass
from functools import partial

from kgen.engines.draft import Draft, KernelCode
from kgen.engines.indexed import launches
from kgen.engines.indexed.routines import Routine, Routines, scratch
from kgen.engines.schedule import Answers, Engine, Rejection, Request
from kgen.normal.indexed import Indexed
from kgen.symbolic import ceil_div

NAME = "scan"


@dataclass(frozen=True)
class _Schedule:
    threads: int
    lanes: int
    width: int
    unroll: int
    split: int

    @property
    def tile(self) -> int:
        return self.lanes * self.width * self.unroll

    @property
    def rows(self) -> int:
        return self.threads // self.lanes


def _propose(form: Indexed, request: Request) -> Answers:
    length, held = form.count("at")(request.values), form.operand.value.dtype.bytes // 2
    widest = launches.natural_width(request, [*form.operand.leaves.values(), *form.ending.accesses], form.groups["at"])
    for threads, width in itertools.product(request.options("threads", (256,)), request.options("width", (widest,))):
        useful = [x for x in (1, 4, 8, 32, 64, 128, 256) if x <= min(threads, launches.power_of_two(length))]
        for lanes, unroll in itertools.product(
            request.options("lanes", useful), request.options("unroll", (1, 2, 4, 8))
        ):
            tiles = ceil_div(length, lanes * width * unroll)
            splits = sorted({max(1, min(tiles, most)) for most in (1, 4, 16, 64, 256, 1024)})
            for split in request.options("split", splits):
                schedule = _Schedule(threads, lanes, width, unroll, split)
                if reason := launches.refusal(request.target, threads, lanes, width, unroll, held):
                    yield Rejection(vars(schedule), reason)
                    continue
                edges = {"at": schedule.tile, "row": schedule.rows}
                terms = _terms(form, request, schedule)
                yield launches.answer(NAME, form, vars(schedule), terms, edges, partial(_lower, form, schedule))


def _terms(form: Indexed, request: Request, schedule: _Schedule) -> dict[str, float]:
    values, lanes = request.values, min(schedule.lanes, request.target.lanes)
    steps = ceil_div(form.count("at")(values), schedule.tile * schedule.split)
    spans = [(form.groups["at"], lanes * schedule.width), (form.groups["row"], request.target.lanes // lanes)]
    read = launches.moved_bytes(form.operand.leaves.values(), spans, values)
    written = launches.moved_bytes(form.ending.accesses, spans, values)
    blocks = ceil_div(form.count("row")(values), schedule.rows) * schedule.split
    held, warps = schedule.width * schedule.unroll, schedule.lanes // lanes
    launch = partial(launches.launch_us, request.target, blocks, schedule.threads, registers=held + 4 * schedule.unroll)
    earlier = ceil_div(schedule.split - 1, schedule.lanes)
    waits_us = steps * launches.MEMORY_LATENCY_US
    step = 3 * held + schedule.unroll * (12 + 3 * lanes.bit_length()) + 4 * warps
    terms = {
        "scan": launch(
            instructions=30 + steps * step + 5 * earlier,
            latency_us=waits_us + ceil_div(earlier, 4) * launches.CACHE_LATENCY_US,
            memory_bytes=read + written,
        )
    }
    if schedule.split > 1:
        terms["totals"] = launch(instructions=50 + steps * 3 * held, latency_us=waits_us, memory_bytes=read)
    return terms


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "indexed/scan.j2"
    schedule: _Schedule
    routines: Routines
    dtype: str
    rows: str
    length: str
    part_length: str
    totals: str | None  # of each part of each row
    only_totals: bool


def _lower(form: Indexed, schedule: _Schedule, draft: Draft) -> None:
    dtype, split = form.operand.value.dtype, schedule.split
    totals = scratch(draft, dtype, form.count("row") * split) if split > 1 else None
    operand = Routine(form.operand, ("row", "at"), schedule.width)
    finish = Routine(form.ending, ("row", "at"), schedule.width, {form.ending.sources[0]: "sums"})
    part_length = ceil_div(form.count("at"), schedule.tile * split) * schedule.tile
    for only_totals in (True, False) if totals else (False,):
        routines = Routines(draft, form.groups, operand=operand, **({} if only_totals else {"finish": finish}))
        code = _Code(
            schedule=schedule,
            routines=routines,
            dtype=dtype.name,
            rows=routines.extent("row"),
            length=routines.extent("at"),
            part_length=routines.accessors.count("at", "part_length", part_length),
            totals=routines.params.pointer("totals", totals, writable=only_totals) if totals else None,
            only_totals=only_totals,
        )
        draft.launch(
            "totals" if only_totals else NAME,
            code,
            routines.params,
            blocks=ceil_div(form.count("row"), schedule.rows) * split,
            threads=schedule.threads,
            shared_bytes=schedule.threads // draft.target.lanes * dtype.bytes,
        )


ENGINE = Engine(NAME, dict.fromkeys(("threads", "lanes", "width", "unroll", "split"), 1), _propose)
