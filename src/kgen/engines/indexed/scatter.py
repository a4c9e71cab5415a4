"""Sends each row to its home, over a base that is stored first unless it is there already.

Of the rows that share a home only the last is sent. With few rows, each block looks through all the later ones. With
many, two launches first leave the number of each home's last row in a table.
"""

from dataclasses import dataclass
from functools import partial

from kgen.engines import maps
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.indexed import launches
from kgen.engines.indexed.grid import KNOBS, MOST_SEARCHING_ROWS, Grid, GridCode, grid_code, grids
from kgen.engines.indexed.routines import Routine, Routines, scratch
from kgen.engines.indexed.sorting import MOST_ENTRIES
from kgen.engines.schedule import YES_NO, Answers, Candidate, Engine, Rejection, Request, fastest
from kgen.normal.indexed import Ending, Scattering
from kgen.normal.loops import Access
from kgen.normal.nest import Nest
from kgen.symbolic import ceil_div
from kgen.tables.dtypes import S32

NAME = "scatter"
_MOST_SEARCHED_ROWS = 1 << 16  # a search takes time by the square of the rows
_SEARCH_INSTRUCTIONS_PER_US = 1.7e5  # of an SM's threads together
_TABLE_THREADS = 256


def best_map(nest: Nest, request: Request) -> Candidate:
    return fastest(maps.propose(nest, Request(request.target, request.values)))


def _propose(form: Scattering, request: Request) -> Answers:
    target, rows = request.target, form.count("row")(request.values)
    base = best_map(form.background, request) if form.background else None
    marks_us = launches.launch_us(
        target, ceil_div(rows, _TABLE_THREADS), _TABLE_THREADS, instructions=20, latency_us=0.5, memory_bytes=36 * rows
    )
    for grid in grids(form, request, (max(64, target.lanes), 128, 256, 512)):
        for table in request.options("table", YES_NO):
            knobs, searches = {**vars(grid), "table": table}, table == "no"
            reason = grid.refusal(target, 2)
            if searches and (rows > _MOST_SEARCHED_ROWS or grid.rows > MOST_SEARCHING_ROWS):
                reason = f"with no table, a block has at most {MOST_SEARCHING_ROWS} of {_MOST_SEARCHED_ROWS} rows"
            if reason:
                yield Rejection(knobs, reason)
                continue
            terms = {
                "base": base.estimate_us if base else 0,
                "table": 0 if searches else 2 * marks_us,
                "search": _search_us(form, request, grid) if searches else 0,
                "send": send_us(form, request, grid),
            }
            tiles = {"column": grid.columns, "row": grid.rows}
            yield launches.answer(NAME, form, knobs, terms, tiles, partial(_lower, form, grid, searches, base))


def _search_us(form: Scattering, request: Request, grid: Grid) -> float:
    """It lies between a block's loads and its stores, so little of it is hidden."""
    blocks, later = grid.blocks(form, form.count("row"))(request.values), form.count("row")(request.values) / 2
    instructions = grid.threads * (40 + 4 * grid.rows) + later * (5 + grid.rows)
    return ceil_div(blocks, request.target.sm_count) * instructions / _SEARCH_INSTRUCTIONS_PER_US


def send_us(form: Scattering, request: Request, grid: Grid) -> float:
    rows, homes = (form.count(index)(request.values) for index in ("row", "home"))
    read = grid.moved_bytes(form, request, form.operand.leaves.values(), "row")
    written = grid.moved_bytes(form, request, form.ending.accesses, "home") * rows / max(1, homes)
    return launches.launch_us(
        request.target,
        grid.blocks(form, form.count("row"))(request.values),
        grid.threads,
        instructions=30 + 12 * grid.unroll,
        latency_us=launches.MEMORY_LATENCY_US + launches.CACHE_LATENCY_US,
        memory_bytes=read + written,
        registers=4 * grid.unroll,
    )


@dataclass(frozen=True)
class _MarkCode(KernelCode):
    template = "indexed/mark.j2"
    routines: Routines
    rows: str
    table: str
    clears: bool


def _lower(form: Scattering, grid: Grid, searches: bool, base: Candidate | None, draft: Draft) -> None:
    rows = form.count("row")
    draft.require([rows.at_most(_MOST_SEARCHED_ROWS if searches else MOST_ENTRIES)])
    if base:
        base.lower(draft)
    table = None if searches else scratch(draft, S32, form.count("home"))
    for clears in (True, False) if table else ():
        assert table
        routines = Routines(draft, form.groups, home_of=Routine(form.home, ("row",)))
        params = routines.params
        code = _MarkCode(routines, routines.extent("row"), params.pointer("table", table, writable=True), clears)
        blocks = ceil_div(rows, _TABLE_THREADS)
        draft.launch("clear" if clears else "mark", code, params, blocks=blocks, threads=_TABLE_THREADS)
    send(draft, form, grid, form.ending, table, searches)


@dataclass(frozen=True)
class _SendCode(KernelCode):
    template = "indexed/scatter.j2"
    grid: GridCode
    routines: Routines
    dtype: str
    home_type: str
    rows: str
    table: str | None
    search_width: int  # 0 if it does not search


def send(
    draft: Draft, form: Scattering, grid: Grid, ending: Ending, table: Access | None = None, searches: bool = False
) -> None:
    """With no table and no search, every row that has a home is sent."""
    search_width, home_type = min(4, grid.rows) * searches, form.home.value.dtype
    routines = Routines(
        draft,
        form.groups,
        home_of=Routine(form.home, ("row",)),
        **({"homes_from": Routine(form.home, ("row",), search_width)} if searches else {}),
        operand=Routine(form.operand, ("row", "column"), grid.width),
        finish=Routine(ending, ("home", "column"), grid.width, {ending.sources[0]: "sent"}),
    )
    code = _SendCode(
        grid=grid_code(form, grid, routines),
        routines=routines,
        dtype=form.operand.value.dtype.name,
        home_type=home_type.name,
        rows=routines.extent("row"),
        table=routines.params.pointer("table", table) if table else None,
        search_width=search_width,
    )
    draft.launch(
        NAME,
        code,
        routines.params,
        blocks=grid.blocks(form, form.count("row")),
        threads=grid.threads,
        shared_bytes=searches * (grid.rows * home_type.bytes + 4 * grid.threads // draft.target.lanes),
    )


ENGINE = Engine(NAME, {**KNOBS, "table": YES_NO}, _propose)
