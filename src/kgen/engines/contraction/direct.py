"""The streaming engine: threads read operands straight into registers. For skinny and tiny problems."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.emit.expression import convert
from kgen.engines import cost
from kgen.engines.contraction.epilogue import Finisher, finisher
from kgen.engines.contraction.facts import Facts, Layout, begin, facts_of
from kgen.engines.contraction.grid import Grid, grid_of, power_of_two
from kgen.engines.contraction.operands import MatrixReader, readers
from kgen.engines.contraction.split import (
    SharedSums,
    Split,
    combine,
    combine_terms,
    destination,
    shared_sums,
    splits,
    store_width,
    sums_pitch,
)
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.schedule import Candidate, Engine, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.symbolic import ceil_div

Triple = tuple[int, int, int]  # along m, n and k
_MAX_VALUES = 176  # operands and sums that a thread holds at once


@dataclass(frozen=True)
class _Blocking:
    """What follows from a tile and its threads."""

    tile: Triple
    threads: Triple
    each: Triple  # a thread's share of the tile
    widths: tuple[int, int]  # of the loads of a and b
    run: int  # a thread's k come in runs of this many
    strides: Triple  # of the thread index
    lanes_k: int  # threads of one warp that share an output

    @property
    def count(self) -> int:
        return math.prod(self.threads)

    @property
    def slices(self) -> int:
        return self.threads[2] // self.lanes_k

    @property
    def values(self) -> int:
        m, n, k = self.each
        return m * n + (m + n) * k


def _blocking(facts: Facts, tile: Triple, threads: Triple) -> _Blocking:
    m, n, k = (side // count for side, count in zip(tile, threads, strict=True))
    widths = (min(facts.a.width, k if facts.a.k_major else m), min(facts.b.width, k if facts.b.k_major else n))
    run = max(width if layout.k_major else 1 for width, layout in zip(widths, (facts.a, facts.b), strict=True))
    order = _lane_order(facts)
    along_m, along_n, along_k = (math.prod(threads[axis] for axis in order[: order.index(i)]) for i in range(3))
    lanes_k = min(threads[2], max(1, facts.target.lanes // along_k))
    return _Blocking(tile, threads, (m, n, k), widths, run, (along_m, along_n, along_k), lanes_k)


def _lane_order(facts: Facts) -> Triple:
    """Neighbouring lanes follow the contiguous axis of the largest tensor."""
    if facts.out_bytes > 2 * max(facts.a.total_bytes, facts.b.total_bytes):
        return (1, 0, 2)
    if facts.a.total_bytes > facts.b.total_bytes:
        return (2, 1, 0) if facts.a.k_major else (0, 1, 2)
    return (2, 0, 1) if facts.b.k_major else (1, 0, 2)


def _shapes(facts: Facts, request: Request, narrowest: int) -> Iterator[tuple[Triple, Triple]]:
    """Tiles, each with its threads, which take at least the `narrowest` number of columns each."""
    if "tile" in request.pins:
        for tile in request.options("tile", ()):
            grids = (t for t in itertools.product(*([1 << i for i in range(side.bit_length())] for side in tile)))
            menu = [t for t in grids if facts.target.lanes <= math.prod(t) <= 256] or [(1, 1, facts.target.lanes)]
            yield from ((tile, threads) for threads in request.options("threads", menu))
        return
    m, n, k = map(power_of_two, (facts.m, max(facts.n, narrowest), facts.k))
    run = max(layout.width if layout.k_major else 1 for layout in (facts.a, facts.b))
    rows = {min(m, x) for x in ((1, 4) if facts.a.k_major else (facts.a.width, 4))} | ({m} if m <= 8 else set())
    columns = {min(n, x) for x in ((1, 4) if facts.b.k_major else (facts.b.width, 4))} | ({n} if n <= 8 else set())
    columns |= {min(n, facts.out_width)} if k <= 16 else set()
    columns = {max(narrowest, x) for x in columns}
    for each_m, each_n in itertools.product(sorted(rows), sorted(columns)):
        for threads in request.options("threads", _thread_grids(facts, m // each_m, n // each_n, max(1, k // run))):
            deepest = power_of_two((96 // (each_m + each_n)) + 1) // 2
            each_k = max(1, min(deepest, max(8, 4 * run), k // threads[2]))
            yield (threads[0] * each_m, threads[1] * each_n, threads[2] * each_k), threads


def _thread_grids(facts: Facts, m: int, n: int, k: int) -> list[Triple]:
    """Ways to lay up to 256 threads over a space of this many thread-sized pieces."""
    grids = []
    for along_k, widest in itertools.product({min(k, x) for x in (1, 4, 8, 16, 32, 64, 256)}, (8, 32)):
        for count in (256, 64) if along_k <= 16 else (256,):
            first, second = (m, n) if _lane_order(facts)[0] == 0 else (n, m)
            along_second = min(second, count // along_k // min(first, widest, count // along_k))
            along_first = max(
                min(first, count // along_k // along_second), facts.target.lanes // along_k // along_second
            )
            pair = (along_first, along_second) if _lane_order(facts)[0] == 0 else (along_second, along_first)
            grids.append((*pair, along_k))
    return sorted(set(grids))


def _refusal(facts: Facts, tile: Triple, threads: Triple) -> str | None:
    if any(x & (x - 1) for x in (*tile, *threads)) or any(
        count > side for side, count in zip(tile, threads, strict=True)
    ):
        return "tile and threads are powers of two, with no more threads than elements along a side"
    if not facts.target.lanes <= math.prod(threads) <= 1024:
        return f"a block has {facts.target.lanes} to 1024 threads"
    return None


def _shared_bytes(form: Contraction, blocking: _Blocking, split: Split) -> int:
    if blocking.slices == split.cluster == 1:
        return 0
    return blocking.slices * blocking.tile[0] * sums_pitch(blocking.tile[1]) * form.accumulator.bytes


def _widest_ending(form: Contraction, blocking: _Blocking, split: Split) -> int:
    """The sums along n that one thread can finish together."""
    return blocking.tile[1] if _shared_bytes(form, blocking, split) else blocking.each[1]


def _propose(form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    facts = facts_of(form, request)
    if (
        not request.pins
        and min(facts.m, facts.n) > 16
        and facts.k > 16
        and facts.batch * facts.m * facts.n * facts.k > 1 << 26
    ):
        yield Rejection({}, "it reads operands again for every few outputs, which is too slow at this size")
        return
    for tile, threads in _shapes(facts, request, narrowest=2 if form.epilogue.interleaved else 1):
        shape = {"tile": tile, "threads": threads}
        if reason := _refusal(facts, tile, threads):
            yield Rejection(shape, reason)
            continue
        blocking = _blocking(facts, tile, threads)
        registers = 24 + blocking.values * form.accumulator.bytes // 4
        if blocking.values * form.accumulator.bytes // 4 > min(_MAX_VALUES, 65536 // blocking.count - 24):
            yield Rejection(shape, "a thread's share of the tile does not fit its registers")
            continue
        tiles, steps = facts.batch * ceil_div(facts.m, tile[0]) * ceil_div(facts.n, tile[1]), ceil_div(facts.k, tile[2])
        resident = cost.resident_blocks(facts.target, blocking.count, _shared_bytes(form, blocking, Split()), registers)
        for split in splits(request, tiles, steps, min(resident, 4)):
            knobs: Knobs = {**shape, "split": split.total, "cluster": split.cluster}
            too_large = _shared_bytes(form, blocking, split) > facts.target.shared_bytes
            if reason := split.refusal(facts.target) or ("its sums do not fit in shared memory" if too_large else None):
                yield Rejection(knobs, reason)
            elif form.epilogue.interleaved and _widest_ending(form, blocking, split) == 1:
                yield Rejection(knobs, "one thread must finish both columns of a pair")
            else:
                terms = _terms(facts, blocking, split, tiles, resident)
                yield cost.candidate("direct", knobs, terms, functools.partial(_lower, form, facts, blocking, split))


def _lines_touched(layout: Layout, width: int, blocking: _Blocking, row_axis: int, lanes: int) -> float:
    """How many 128-byte lines one load of a warp falls in."""
    rows, ks = (min(blocking.threads[axis], max(1, lanes // blocking.strides[axis])) for axis in (row_axis, 2))
    along, across, step = (ks, rows, blocking.run) if layout.k_major else (rows, ks, blocking.each[row_axis])
    return across * max(1, along * step * layout.element_bytes / 128)


def _terms(facts: Facts, blocking: _Blocking, split: Split, tiles: int, resident: int) -> dict[str, float]:
    target, (m, n, k), (block_m, block_n, block_k) = facts.target, blocking.each, blocking.tile
    steps, blocks = ceil_div(facts.k, block_k * split.total), tiles * split.total
    per_sm, waves = (ceil_div(blocks, cost.usable_sms(target, split.cluster) * each) for each in (1, resident))
    warps = per_sm * blocking.count / target.lanes
    loads = (m * k / blocking.widths[0], n * k / blocking.widths[1])
    lines = sum(
        count * _lines_touched(layout, width, blocking, axis, target.lanes)
        for axis, (count, layout, width) in enumerate(zip(loads, (facts.a, facts.b), blocking.widths, strict=True))
    )
    converts = (m * (facts.a.element_bytes < 4) + n * (facts.b.element_bytes < 4)) * k
    converts += (m * facts.a.value_ops + n * facts.b.value_ops) * k
    narrow = m * (facts.a.element_bytes < 2) + n * (facts.b.element_bytes < 2)
    stores = m * n / min(n, facts.out_width)
    shuffles = m * n * math.log2(blocking.lanes_k)
    addressing = loads[0] * (5 + facts.a.address_ops) + loads[1] * (5 + facts.b.address_ops)
    instructions = (
        steps * (m * n * k + addressing + converts) + 2 * shuffles + 8 * stores + m * n * facts.epilogue_ops + 60
    )
    read = facts.tile_bytes(block_m, block_n) * tiles
    store_lines = stores * max(
        1, target.lanes // blocking.lanes_k / blocking.threads[1], n * 32 / 128 / max(1, facts.out_width)
    )
    return {
        "launch": 1.3,
        "staged": 0.1 * (blocking.slices > 1) + blocking.slices / 200,
        "cluster": 0.5 * (split.cluster > 1),
        "cluster_size": split.cluster / 20 * (split.cluster > 1),
        "first_thread": instructions / steps / cost.CYCLES_PER_US if steps else 0,
        "steps": steps * 0.25,  # a thread asks for nothing more until its last loads have come
        "short_runs": facts.both_short_runs_us(blocking.tile),
        "widening": warps * steps * narrow * k / cost.CYCLES_PER_US,  # at a quarter of the rate of other work
        "latency_bound": waves * steps * 0.6,
        "waves_bound": waves * 0.6,
        "thread_bound": waves * instructions * 2 / cost.CYCLES_PER_US,
        "issue_bound": warps * instructions / 4 / cost.CYCLES_PER_US,
        "lines_bound": warps * (steps * lines + shuffles + store_lines) / cost.CYCLES_PER_US,
        "blocks_bound": per_sm * 0.03,
        "cache_bound": read / min(max(blocks, 1), target.sm_count) / 45e3,
        "memory_bound": facts.total_bytes / target.bytes_per_us,
        **combine_terms(facts, split.parts),
    }


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "contraction/direct.j2"
    grid: Grid
    blocking: _Blocking
    readers: list[MatrixReader]
    widened: list[str]  # an element `x` of each operand, as a sum
    steps: str
    finisher: Finisher
    sums: SharedSums | None  # unless each thread finishes its own


def _lower(form: Contraction, facts: Facts, blocking: _Blocking, split: Split, draft: Draft) -> None:
    block_m, block_n, block_k = blocking.tile
    begin(draft, form, "direct", blocking.tile, split.total + 1)
    sums = destination(draft, form, split.parts)
    params = draft.params([*form.accesses, *sums.accesses])
    grid, shared_bytes = grid_of(params, form, block_m, block_n, split.parts), _shared_bytes(form, blocking, split)
    width = min(store_width(form, facts, split.parts), _widest_ending(form, blocking, split))
    code = _Code(
        grid=grid,
        blocking=blocking,
        readers=readers(draft, params, form, (facts.a, facts.b), blocking.widths),
        widened=[convert("x", operand.dtype, form.accumulator) for operand in (form.a, form.b)],
        steps=params.count("steps", split.steps(form, block_k)),
        finisher=(ending := finisher(draft, params, sums, width)),
        sums=shared_sums(draft.target, ending, blocking.slices, sums_pitch(block_n)) if shared_bytes else None,
    )
    draft.launch(
        "direct",
        code,
        params,
        blocks=grid.tiles * split.cluster,
        threads=blocking.count,
        shared_bytes=shared_bytes,
        cluster=split.cluster,
    )
    combine(draft, form, sums, split.parts)


ENGINE = Engine("direct", {"tile": 3, "threads": 3, "split": 1, "cluster": 1}, _propose)
