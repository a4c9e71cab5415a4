"""How the kernels of a scatter cut up a matrix: a block takes some rows, and a thread a few runs of one of them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kgen.engines.indexed import launches
from kgen.engines.indexed.routines import Routines
from kgen.engines.schedule import KnobKind, Request
from kgen.normal.indexed import Scattering
from kgen.normal.loops import Access
from kgen.symbolic import Int, ceil_div
from kgen.tables.targets import Target

KNOBS: dict[str, KnobKind] = dict.fromkeys(("threads", "lanes", "width", "unroll"), 1)
MOST_SEARCHING_ROWS = 32  # in a block that looks for later rows with their homes, which has a bit for each


@dataclass(frozen=True)
class Grid:
    threads: int
    lanes: int  # the threads that share a row
    width: int
    unroll: int

    @property
    def rows(self) -> int:
        return self.threads // self.lanes

    @property
    def columns(self) -> int:
        return self.lanes * self.width * self.unroll

    def blocks(self, form: Scattering, rows: Int) -> Int:
        return ceil_div(rows, self.rows) * ceil_div(form.count("column"), self.columns)

    def refusal(self, target: Target, held: int) -> str | None:
        return launches.refusal(target, self.threads, self.lanes, self.width, self.unroll, held)

    def moved_bytes(self, form: Scattering, request: Request, accesses: Iterable[Access], index: str) -> float:
        """Of accesses whose rows go by this index."""
        lanes = min(self.lanes, request.target.lanes)
        spans = [(form.groups["column"], lanes * self.width), (form.groups[index], request.target.lanes // lanes)]
        return launches.moved_bytes(accesses, spans, request.values)


def grids(form: Scattering, request: Request, threads: Iterable[int], widest: int | None = None) -> Iterator[Grid]:
    accesses = [*form.operand.leaves.values(), *form.ending.accesses]
    widest = widest or launches.natural_width(request, accesses, form.groups["column"])
    for count, width in itertools.product(request.options("threads", threads), request.options("width", (widest,))):
        runs = launches.power_of_two(ceil_div(form.count("column")(request.values), width))
        for unroll in request.options("unroll", [x for x in (1, 2, 4) if x <= runs]):
            most = max(1, min(count, runs // unroll))
            menu = {1, max(1, count // MOST_SEARCHING_ROWS), min(most, request.target.lanes), most}
            for lanes in request.options("lanes", sorted(menu, reverse=True)):
                yield Grid(count, lanes, width, unroll)


@dataclass(frozen=True)
class GridCode:
    """What `indexed/grid.j2` is told."""

    schedule: Grid
    row_tile: str  # of this block
    column_tiles: str
    columns: str


def grid_code(form: Scattering, grid: Grid, routines: Routines) -> GridCode:
    tiles, params = ceil_div(form.count("column"), grid.columns), routines.params
    row_tile = params.quotient("block_index()", "column_tiles", tiles)
    return GridCode(grid, row_tile, params.count("column_tiles", tiles), routines.extent("column"))
