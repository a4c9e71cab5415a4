"""Tiles two groups of loops: `a`, along which the largest input is fastest, and `b`, along which the output is.

Inputs that run along `a` are turned, a small square at a time, in registers, and cross the tile in shared memory.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from kgen.emit.addressing import Indices
from kgen.engines.cost import candidate
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.maps import cost
from kgen.engines.maps.accessors import Accessors, Run, is_whole
from kgen.engines.maps.body import MAX_WIDTH, Fetch, fetches, finish, widths
from kgen.engines.maps.nests import announce
from kgen.engines.schedule import YES_NO, Answers, KnobKind, Knobs, Rejection, Request
from kgen.model.graph import Node
from kgen.normal.loops import Access, Group, Loop, dims_of, extent_of
from kgen.normal.nest import Nest, in_memory_order, largest
from kgen.plan import Tiling
from kgen.symbolic import Values, ceil_div
from kgen.tables.dtypes import DType

NAME = "transpose"
KNOBS: dict[str, KnobKind] = {"tile": 2, "threads": 1, "widths": 2, "overlap": YES_NO}
_LONG_BYTES = 256  # a group takes in further loops until it runs this far
_MAX_SLOTS = 64


@dataclass(frozen=True)
class _Groups:
    batch: Group
    a: Group
    b: Group
    turned: tuple[Node, ...]

    @property
    def by_name(self) -> dict[str, Group]:
        return {"batch": self.batch, "a": self.a, "b": self.b}


@dataclass(frozen=True)
class _Schedule:
    tile: tuple[int, int]  # along a and b, like the widths
    threads: int
    widths: tuple[int, int]
    overlap: int  # the elements along b that neighbouring tiles both read, so that each can write whole sectors

    @property
    def knobs(self) -> Knobs:
        return {**vars(self), "overlap": YES_NO[self.overlap > 0]}

    @property
    def each(self) -> int:
        """Elements to a thread."""
        return self.tile[0] * self.tile[1] // self.threads

    def depth(self, access: Access) -> int:
        """How many runs along `a` a thread turns at once."""
        return min(16 // access.dtype.bytes, self.each // self.widths[0], self.tile[1])


def _groups(nest: Nest, values: Values) -> _Groups | None:
    written = nest.stores[0].access

    def fastest(access: Access, loops: Group) -> Loop:
        return in_memory_order(loops, access, values)[-1]

    def is_short(group: list[Loop], access: Access) -> bool:
        return extent_of(tuple(group))(values) * access.dtype.bytes < _LONG_BYTES

    def is_out_of_order(access: Access) -> bool:
        own = tuple(loop for loop in nest.kept if loop in access.offset.coefficients)
        return in_memory_order(own, access, values) != own

    unordered = [x for x in nest.loads.values() if is_out_of_order(x)]
    strays = [x for x in unordered if fastest(x, nest.kept) is not nest.kept[-1]]
    read = largest(strays or unordered, values)
    if read is None:
        return None
    keeps_axis = fastest(read, nest.kept) is nest.kept[-1]
    b = list(nest.kept[-1:])
    a = [fastest(read, nest.kept[:-1])]
    rest = [loop for loop in nest.kept[:-1] if loop not in a]
    while rest and is_short(b, written) and nest.kept[-len(b) - 1] is rest[-1]:
        b.insert(0, rest.pop())
    while rest and is_short(a, read):
        nearest = fastest(read, tuple(rest))
        if read.stride(nearest)(values) != (read.stride(a[0]) * a[0].extent)(values):
            break
        a.insert(0, nearest)
        rest.remove(nearest)
    turned = (
        () if keeps_axis else [node for node, x in nest.loads.items() if x in strays and fastest(x, nest.kept) in a]
    )
    return _Groups(tuple(rest), tuple(a), tuple(b), tuple(turned))


def _widest(request: Request, access: Access, group: Group, menu: list[int]) -> int:
    even = (width for width in menu if extent_of(group)(request.values) % width == 0)
    return next(width for width in even if is_whole(request.holds, access, group, Run("index", width)))


def _schedules(nest: Nest, groups: _Groups, request: Request) -> Iterator[_Schedule]:
    values, read = request.values, largest((nest.loads[node] for node in groups.turned), request.values)
    size = max(access.dtype.bytes for access in (nest.stores[0].access, read) if access)
    wide = (
        _widest(request, read, groups.a, [w for w in (16, 8, 4, 2, 1) if w * read.dtype.bytes <= 16]) if read else 1,
        _widest(request, nest.stores[0].access, groups.b, widths(nest, values)),
    )
    extents = [max(1, extent_of(group)(values)) for group in (groups.a, groups.b)]
    sides = [[1 << power for power in range(1, 12) if 1 << power < 2 * extent] or [2] for extent in extents]

    def is_sensible(tile: tuple[int, ...]) -> bool:
        long_enough = all(side >= min(extent, 32 // size, 16) for side, extent in zip(tile, extents, strict=True))
        return long_enough and math.prod(tile) * size <= 32768

    written = nest.stores[0].access
    sector = cost.SECTOR_BYTES // written.dtype.bytes
    tears = len(groups.b) == 1 and any(written.stride(loop)(values) % sector for loop in groups.a + groups.batch)
    tiles = [tile for tile in itertools.product(*sides) if is_sensible(tile)]
    least = min(1024, max(map(math.prod, tiles), default=0) * size)
    for tile in request.options("tile", [tile for tile in tiles if math.prod(tile) * size >= least]):
        (pair,) = request.options("widths", [(min(wide[0], tile[0]), min(wide[1], tile[1]))])
        most = math.prod(tile) // max(pair)
        needed = math.prod(tile) / min(256 // size, 32 * pair[0 if read else 1])
        fitting = [threads for threads in (512, 256, 128, 64) if needed <= threads <= most]
        for threads in request.options("threads", fitting or [max(request.target.lanes, min(512, most))]):
            for overlap in request.options("overlap", YES_NO[: 1 + (tears and 4 * sector <= tile[1] < extents[1])]):
                yield _Schedule(tile, threads, pair, sector * (overlap == "yes"))


def _refusal(nest: Nest, groups: _Groups, request: Request, schedule: _Schedule) -> str | None:
    if reason := cost.block_refusal(request.target, schedule.threads, *schedule.tile, *schedule.widths):
        return reason
    for group, side, width in zip((groups.a, groups.b), schedule.tile, schedule.widths, strict=True):
        if width > min(MAX_WIDTH, side) or extent_of(group)(request.values) % width:
            return f"a width is at most {MAX_WIDTH}, and divides the tile's side and the extent along it"
        if not 1 <= schedule.each // width <= _MAX_SLOTS:
            return f"the tile must give each thread from 1 to {_MAX_SLOTS} runs"
    if schedule.overlap and not schedule.widths[1] <= schedule.overlap < schedule.tile[1]:
        return f"tiles that overlap must be longer than {cost.SECTOR_BYTES} bytes along the output"
    if _shared_bytes(nest, groups, schedule) > request.target.shared_bytes:
        return "the tile does not fit in shared memory"
    return None


def _shared_bytes(nest: Nest, groups: _Groups, schedule: _Schedule) -> int:
    return math.prod(schedule.tile) * sum(node.dtype.bytes for node in groups.turned)


def propose(nest: Nest, request: Request) -> Answers:
    groups = _groups(nest, request.values)
    if groups is None:
        yield Rejection({}, "no input runs through the axes in another order than the output")
        return
    moves = cache(lambda access, run: cost.move_of(request, access, groups.by_name, run))
    for schedule in _schedules(nest, groups, request):
        if reason := _refusal(nest, groups, request, schedule):
            yield Rejection(schedule.knobs, reason)
            continue
        work = _work(nest, groups, request, schedule, moves)
        if reason := cost.register_refusal(request.target, schedule.threads, work.registers):
            yield Rejection(schedule.knobs, reason)
        else:
            yield candidate(NAME, schedule.knobs, work.terms(request.target), partial(_lower, nest, groups, schedule))


def _work(
    nest: Nest, groups: _Groups, request: Request, schedule: _Schedule, moves: Callable[[Access, Run], cost.Move]
) -> cost.Work:
    values, lanes, (side_a, side_b) = request.values, request.target.lanes, schedule.tile
    turned = [nest.loads[node] for node in groups.turned]

    def window(along_a: int, along_b: int) -> dict[Loop, int]:
        return cost.window(groups.a, along_a, values) | cost.window(groups.b, along_b, values)

    instructions = 30.0 + schedule.each * cost.arithmetic(store.value for store in nest.stores)
    lines, registers = 0.0, cost.BASE_REGISTERS + 8 + cost.working_registers(nest.nodes)
    for access in nest.accesses:
        is_turned = access in turned
        run = Run("a", schedule.widths[0]) if is_turned else Run("b", schedule.widths[1])
        move, calls, reach = moves(access, run), schedule.each // run.width, lanes * run.width
        if is_turned:
            warp = window(min(side_a, reach), max(1, reach // side_a))
            shared = schedule.each // schedule.depth(access) + schedule.each // schedule.widths[1]
            instructions += 2 * shared + schedule.each * (access.dtype.bytes < 4) * 0.6
            lines += max(shared, 2 * schedule.each * access.dtype.bytes * lanes / cost.LINE_BYTES)
        else:
            warp = window(max(1, reach // side_b), min(side_b, reach))
        instructions += calls * move.instructions
        lines += calls * cost.lines_of(request, access, move, warp)
        registers += calls * move.registers * (access in nest.loads.values())
    batch, a, b = (extent_of(group)(values) for group in groups.by_name.values())
    block = window(side_a, side_b)
    breaks = cost.breaks_of(nest.loads.values(), (store.access for store in nest.stores), block, values)
    return cost.Work(
        blocks=batch * math.ceil(a / side_a) * math.ceil((b + schedule.overlap) / (side_b - schedule.overlap)),
        threads=schedule.threads,
        registers=registers,
        shared_bytes=_shared_bytes(nest, groups, schedule),
        memory_bytes=cost.memory_bytes(nest.accesses, values),
        block_bytes=cost.sector_bytes(nest.accesses, block, values),
        breaks=replace(breaks, torn=0) if schedule.overlap else breaks,
        instructions=instructions,
        lines=lines,
        waits_us=0.05 * bool(turned),
    )


class _Turned(NamedTuple):
    fetch: Fetch
    dtype: DType
    depth: int
    shared_offset: int


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "maps/transpose.j2"
    schedule: _Schedule
    accessors: Accessors
    grid: list[str]  # these declare what the next three name
    batch: str
    tile_a: str
    tile_b: str
    exists: str
    row_start: str | None  # if tiles overlap
    turned: list[_Turned]
    direct: list[Fetch]
    finish: list[str]


def _lower(nest: Nest, groups: _Groups, schedule: _Schedule, draft: Draft) -> None:
    (side_a, side_b), (width_a, width_b) = schedule.tile, schedule.widths
    draft.require([extent_of(groups.a).multiple_of(width_a), extent_of(groups.b).multiple_of(width_b)])
    accessors, written = Accessors(draft, nest, groups.by_name), Run("b", width_b)
    announce(
        draft,
        f"{NAME}_{nest.stores[0].access.dtype}_{side_a}x{side_b}",
        Tiling(dims_of(groups.batch), 1, 2),
        Tiling(dims_of(groups.a), side_a, 2 * side_a + 1),
        Tiling(dims_of(groups.b), side_b, 2 * side_b + 1),
    )
    batch, tiles_a, overlap = (
        Loop(extent_of(groups.batch)),
        Loop(ceil_div(extent_of(groups.a), side_a)),
        schedule.overlap,
    )
    tiles_b = Loop(ceil_div(extent_of(groups.b) + overlap, side_b - overlap))
    order = (*[batch] * bool(groups.batch), tiles_b, tiles_a)
    grid = Indices(accessors.params, {"tile": order})
    # The widest elements come first, so that every tile in shared memory is aligned.
    turned = sorted(groups.turned, key=lambda node: -node.dtype.bytes)
    starts = itertools.accumulate((side_a * side_b * node.dtype.bytes for node in turned), initial=0)
    vectors = {node: f"{accessors.name(node)}{'_run' if node in turned else '[slot]'}" for node in nest.loads}
    code = _Code(
        schedule=schedule,
        accessors=accessors,
        grid=grid.split("tile"),
        batch=grid.name(batch) if groups.batch else "0",
        tile_a=grid.name(tiles_a),
        tile_b=grid.name(tiles_b),
        exists=f"a < {accessors.extent('a')} && {'b >= 0 && ' * (overlap > 0)}b < {accessors.extent('b')}",
        row_start=accessors.offset("start", nest.stores[0].access) if overlap else None,
        turned=[
            _Turned(fetch, node.dtype, schedule.depth(nest.loads[node]), start)
            for fetch, node, start in zip(fetches(accessors, turned, Run("a", width_a)), turned, starts, strict=False)
        ],
        direct=fetches(accessors, [node for node in nest.loads if node not in turned], written),
        finish=finish(accessors, nest, vectors, written),
    )
    draft.launch(
        NAME,
        code,
        accessors.params,
        blocks=extent_of(order),
        threads=schedule.threads,
        shared_bytes=_shared_bytes(nest, groups, schedule),
    )
