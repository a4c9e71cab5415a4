"""The largest elements of each row. `select` sorts only those that could be among them, and `sort` sorts them all."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

from kgen.engines.draft import Draft, KernelCode
from kgen.engines.indexed import launches, sorting
from kgen.engines.indexed.routines import Routine, Routines, scratch
from kgen.engines.schedule import Answers, Engine, Rejection, Request
from kgen.model.graph import Top
from kgen.normal.indexed import Indexed
from kgen.normal.loops import Access
from kgen.symbolic import Int, Values, ceil_div
from kgen.tables.dtypes import DType
from kgen.tables.targets import Target

SELECT, SORT = "select", "sort"
_RANKING_THREADS = 128
_LATER_UNROLL = 16


@dataclass(frozen=True)
class _Round:
    """One launch, in which each block keeps the best of its tile. The schedule is the first round's."""

    threads: int
    width: int
    unroll: int

    @property
    def held(self) -> int:
        return self.width * self.unroll

    @property
    def tile(self) -> int:
        return self.threads * self.held

    def most_wanted(self, wanted: int) -> int:
        """That the shared memory has room for, and no fewer than a few, so that one instance serves them."""
        return min(self.threads, max(8, launches.power_of_two(wanted)))

    def list_bytes(self, wanted: int, key: DType) -> int:
        return 2 * key.bytes * max(self.threads, self.most_wanted(wanted) * self.held)

    def shared_bytes(self, wanted: int, key: DType) -> int:
        return self.list_bytes(wanted, key) + 2 * key.bytes + self.threads // 8


def _rounds(form: Indexed, first: _Round, target: Target, values: Values) -> list[tuple[_Round, Int]]:
    """Each with how many elements of a row it starts from."""
    rounds, wanted = [(first, form.count("at"))], form.count("rank")
    while rounds[-1][1](values) > rounds[-1][0].tile:
        left = ceil_div(rounds[-1][1], rounds[-1][0].tile) * wanted
        whole = launches.power_of_two(left(values))
        threads = max(
            target.lanes, first.most_wanted(wanted(values)), min(256, whole // _LATER_UNROLL), min(128, whole // 2)
        )
        rounds.append((_Round(threads, 1, max(2, min(_LATER_UNROLL, whole // threads))), left))
    return rounds


def _propose_select(form: Indexed, request: Request) -> Answers:
    target, values, key = request.target, request.values, sorting.key_type(form.operand.value.dtype)
    wanted, widest = (
        form.count("rank")(values),
        launches.natural_width(request, form.operand.leaves.values(), form.groups["at"]),
    )
    for threads, width, unroll in itertools.product(
        request.options("threads", [x for x in (32, 64, 128, 256, 512, 1024) if x >= target.lanes]),
        request.options("width", (widest,)),
        request.options("unroll", (1, 2, 4, 8, 16)),
    ):
        first = _Round(threads, width, unroll)
        reason = launches.refusal(target, threads, 1, width, unroll, key.bytes // 2)
        if wanted > threads or (2 * wanted > first.tile and form.count("at")(values) > first.tile):
            reason = "a block needs a thread for each element that it keeps, and must drop half of its tile"
        rounds = [] if reason else _rounds(form, first, target, values)
        if any(x.shared_bytes(wanted, key) > target.shared_bytes for x, _ in rounds):
            reason = "the elements that might be kept would not fit in shared memory"
        if reason:
            yield Rejection(vars(first), reason)
            continue
        times = [_round_us(form, request, x, length(values), x is first) for x, length in rounds]
        terms, tiles = {"first": times[0], "later": sum(times[1:])}, {"at": first.tile, "row": 1}
        yield launches.answer(SELECT, form, vars(first), terms, tiles, partial(_lower_select, form, rounds))


def _round_us(form: Indexed, request: Request, own: _Round, length: int, is_first: bool) -> float:
    values, key = request.values, sorting.key_type(form.operand.value.dtype)
    wanted, spans = form.count("rank")(values), [(form.groups["at"], request.target.lanes * own.width)]
    instructions, waits_us = sorting.block_sort_work(own.threads)
    # On shuffled data, about this many reach the bar. More than one for each thread take the slow sort.
    passing = min(own.tile, -1.3 * own.threads * math.log(1 - wanted / (own.threads + 1)))
    sorts = 2 if passing <= own.threads else 1 + 3 * passing / own.threads
    return launches.launch_us(
        request.target,
        form.count("row")(values) * ceil_div(length, own.tile),
        own.threads,
        instructions=80 + 22 * own.held + sorts * instructions,
        latency_us=launches.MEMORY_LATENCY_US + sorts * waits_us,
        memory_bytes=launches.moved_bytes(form.operand.leaves.values(), spans, values) * is_first,
        registers=own.held * key.bytes // 2,
        shared_bytes=own.shared_bytes(wanted, key),
    )


def _ending(form: Indexed) -> tuple[dict[str, Routine], list[str]]:
    """The routines that finish one rank, and the last arguments of `finish`, given `row` and `place`."""
    names = {x: "place" if isinstance(x, Top) and x.gives_positions else "value" for x in form.ending.sources}
    routines = {"finish": Routine(form.ending, ("row", "rank"), given=dict(names.items()))}
    if "value" in names.values():
        # A key cannot tell -0 from 0, so the value is worked out again.
        routines["element"] = Routine(form.operand, ("row", "at"))
    return routines, ["single(place)" if name == "place" else "element(p, row, place)" for name in names.values()]


@dataclass(frozen=True)
class _SelectCode(KernelCode):
    template = "indexed/select.j2"
    schedule: _Round
    routines: Routines
    key: DType
    list_bytes: int
    row: str  # of this block
    tiles: str
    length: str
    wanted: str
    earlier: str | None  # the entries that the round before has kept
    kept: str | None
    results: list[str]


def _lower_select(form: Indexed, rounds: list[tuple[_Round, Int]], draft: Draft) -> None:
    key, wanted, rows = sorting.key_type(form.operand.value.dtype), form.count("rank"), form.count("row")
    draft.require([form.count("at").at_most(sorting.MOST_ENTRIES), rounds[-1][1].at_most(rounds[-1][0].tile)])
    earlier: Access | None = None
    for number, (own, length) in enumerate(rounds, 1):
        draft.require([wanted.at_most(own.most_wanted(wanted(draft.values))), length.at_most(sorting.MOST_ENTRIES)])
        tiles = ceil_div(length, own.tile)
        kept = scratch(draft, key, rows * tiles * wanted * 2) if number < len(rounds) else None
        needed, results = ({}, []) if kept else _ending(form)
        if not earlier:
            needed["operand"] = Routine(form.operand, ("row", "at"), own.width)
        routines = Routines(draft, form.groups, **needed)
        params = routines.params
        code = _SelectCode(
            schedule=own,
            routines=routines,
            key=key,
            list_bytes=own.list_bytes(wanted(draft.values), key),
            row=params.quotient("block_index()", "tiles", tiles) if kept else "block_index()",
            tiles=params.count("tiles", tiles) if kept else "1",
            length=params.count("length", length),
            wanted=params.count("wanted", wanted),
            earlier=params.pointer("earlier", earlier) if earlier else None,
            kept=params.pointer("kept", kept, writable=True) if kept else None,
            results=results,
        )
        shared_bytes = own.shared_bytes(wanted(draft.values), key)
        draft.launch(SELECT, code, params, blocks=rows * tiles, threads=own.threads, shared_bytes=shared_bytes)
        earlier = kept


def _propose_sort(form: Indexed, request: Request) -> Answers:
    rows, length, wanted = (form.count(index)(request.values) for index in ("row", "at", "rank"))
    blocks = rows * ceil_div(wanted, _RANKING_THREADS)
    ranks_us = launches.launch_us(request.target, blocks, _RANKING_THREADS, instructions=40, latency_us=1)
    for sort in sorting.sorts(request, length):
        if reason := sort.refusal(request.target):
            yield Rejection(sort.knobs, reason)
            continue
        terms = {
            "sort": sort.time_us(request.target, rows, length, wanted, form.operand.value.dtype),
            "ranks": ranks_us,
        }
        yield launches.answer(
            SORT, form, sort.knobs, terms, {"at": sort.run, "row": 1}, partial(_lower_sort, form, sort)
        )


@dataclass(frozen=True)
class _RanksCode(KernelCode):
    template = "indexed/ranks.j2"
    routines: Routines
    row: str
    tiles: str
    length: str
    wanted: str
    sorted: str
    results: list[str]


def _lower_sort(form: Indexed, sort: sorting.Sort, draft: Draft) -> None:
    entries = sorting.lower(
        draft, sort, form.operand, form.groups["row"], form.groups["at"], largest=form.count("rank")
    )
    needed, results = _ending(form)
    routines, tiles = Routines(draft, form.groups, **needed), ceil_div(form.count("rank"), _RANKING_THREADS)
    params = routines.params
    code = _RanksCode(
        routines=routines,
        row=params.quotient("block_index()", "tiles", tiles),
        tiles=params.count("tiles", tiles),
        length=routines.extent("at"),
        wanted=routines.extent("rank"),
        sorted=params.pointer("sorted", entries),
        results=results,
    )
    draft.launch("ranks", code, params, blocks=form.count("row") * tiles, threads=_RANKING_THREADS)


ENGINES = (
    Engine(SELECT, dict.fromkeys(("threads", "width", "unroll"), 1), _propose_select),
    Engine(SORT, sorting.KNOBS, _propose_sort),
)
