"""A stable sort of positions by a key. Blocks sort tiles, and each later launch merges several sorted runs.

The result is *entries*: pairs of a position and its key, both of the key's type, as `library/sorting.cuh` reads them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.params import Params
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.indexed import launches
from kgen.engines.indexed.routines import Routine, Routines, scratch
from kgen.engines.maps.cost import block_refusal
from kgen.engines.schedule import KnobKind, Knobs, Request
from kgen.normal.indexed import Formula
from kgen.normal.loops import Access, Group, extent_of
from kgen.symbolic import Int, ceil_div, lift, total
from kgen.tables.dtypes import S32, S64, DType
from kgen.tables.targets import Target

KNOBS: dict[str, KnobKind] = {"run": 1, "ways": 1}
MOST_ENTRIES = (1 << 31) - (1 << 20)  # in a list, since positions are s32
_MOST_WAYS = 16
_MERGING_THREADS = 128


@dataclass(frozen=True)
class Sort:
    run: int  # the entries that one block sorts, with a thread for each
    ways: int  # the runs that one launch merges
    is_endless: bool  # it has the launches for a list of any length

    @property
    def knobs(self) -> Knobs:
        return {"run": self.run, "ways": self.ways}

    def refusal(self, target: Target) -> str | None:
        if self.ways & (self.ways - 1) or not 2 <= self.ways <= _MOST_WAYS:
            return f"ways is a power of two from 2 to {_MOST_WAYS}"
        return block_refusal(target, self.run)

    def merged_runs(self, length: int) -> list[int]:
        """The length of the runs that each merging launch starts from."""
        runs = [self.run]
        while runs[-1] < length:
            runs.append(runs[-1] * self.ways)
        return runs[:-1]

    def time_us(self, target: Target, lists: int, length: int, wanted: int, key: DType) -> float:
        moved = 4 * key.bytes * lists * length
        instructions, latency_us = block_sort_work(self.run)
        time_us = launches.launch_us(
            target,
            lists * ceil_div(length, self.run),
            self.run,
            instructions=instructions,
            latency_us=launches.MEMORY_LATENCY_US + latency_us,
            memory_bytes=moved,
        )
        for run in self.merged_runs(length):
            steps, share = min(run, wanted).bit_length(), min(1, wanted / run)
            time_us += launches.launch_us(
                target,
                lists * ceil_div(length, _MERGING_THREADS),
                _MERGING_THREADS,
                instructions=30 + 16 * steps * (self.ways - 1) * share,
                latency_us=steps * launches.CACHE_LATENCY_US,
                memory_bytes=moved * share,
                registers=4 * self.ways,
            )
        return time_us


def sorts(request: Request, length: int) -> Iterator[Sort]:
    """The instance that serves tensors of any size has long runs and many ways, so that its launches are few."""
    is_endless = "offsets" in request.pins
    whole = max(request.target.lanes, launches.power_of_two(length))
    runs = [1024] if is_endless else sorted({min(whole, most) for most in (256, 512, 1024)})
    for run in request.options("run", runs):
        for ways in request.options("ways", (8,) if is_endless else (2, 4, 8, 16) if run < length else (2,)):
            yield Sort(run, ways, is_endless)


def block_sort_work(count: int) -> tuple[float, float]:
    """A thread's instructions in `sort_threads`, and how long it waits."""
    steps = count.bit_length() * (count.bit_length() - 1) // 2
    return steps * 10, steps * 0.02


def key_type(dtype: DType) -> DType:
    return S64 if dtype.bits == 64 else S32


@dataclass(frozen=True)
class _RunsCode(KernelCode):
    template = "indexed/sort.j2"
    routines: Routines
    key: DType
    falling: bool
    row: str  # of this block
    tiles: str
    length: str
    sorted: str


@dataclass(frozen=True)
class _MergeCode(KernelCode):
    template = "indexed/merge.j2"
    key: DType
    run: int
    ways: int
    row: str
    tiles: str
    length: str
    wanted: str
    runs: str
    sorted: str


def lower(draft: Draft, sort: Sort, key: Formula, lists: Group, members: Group, largest: Int | None = None) -> Access:
    """Sort each list's members, and return where the entries are.

    Keys are whole numbers, and rise. With `largest` they are any numbers, and fall, and just that many are sorted.
    """
    dtype, count, length = key_type(key.value.dtype), extent_of(lists), extent_of(members)
    runs = sort.merged_runs(MOST_ENTRIES if sort.is_endless else length(draft.values))
    draft.require([length.at_most(min(MOST_ENTRIES, sort.run * sort.ways ** len(runs)))])
    arrays = [scratch(draft, dtype, count * length * 2) for _ in range(2 if runs else 1)]

    routines = Routines(draft, {"row": lists, "at": members}, operand=Routine(key, ("row", "at")))
    params, tiles = routines.params, ceil_div(length, sort.run)
    code = _RunsCode(
        routines=routines,
        key=dtype,
        falling=largest is not None,
        row=params.quotient("block_index()", "tiles", tiles),
        tiles=params.count("tiles", tiles),
        length=params.count("length", length),
        sorted=params.pointer("sorted", arrays[0], writable=True),
    )
    shared_bytes = 2 * dtype.bytes * sort.run
    draft.launch("sort", code, params, blocks=count * tiles, threads=sort.run, shared_bytes=shared_bytes)

    needed = [lift(run + 1).at_most(length) for run in runs]
    for number, run in enumerate(runs):
        params, tiles = Params(wide=False), ceil_div(length, _MERGING_THREADS)
        merge = _MergeCode(
            key=dtype,
            run=run,
            ways=sort.ways,
            row=params.quotient("block_index()", "tiles", tiles),
            tiles=params.count("tiles", tiles),
            length=params.count("length", length),
            wanted=params.count("wanted", largest or length),
            runs=params.pointer("runs", arrays[number % 2]),
            sorted=params.pointer("sorted", arrays[1 - number % 2], writable=True),
        )
        draft.launch("merge", merge, params, blocks=count * tiles * needed[number], threads=_MERGING_THREADS)
    first, last = arrays[0].pointer, arrays[-1].pointer
    offset_bytes = first.offset_bytes + total(needed) % 2 * (last.offset_bytes - first.offset_bytes)
    return replace(arrays[0], pointer=replace(first, offset_bytes=offset_bytes))
