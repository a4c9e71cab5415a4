"""A stable sort of positions by a key. Blocks sort tiles, and each later launch merges several sorted runs.

The result is *entries*: pairs of a position and its key, both of the key's type, as `library/sorting.cuh` reads them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.emit.params import Params
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.indexed import launches
from kgen.engines.indexed.routines import Routine, Routines, scratch
from kgen.engines.schedule import KnobKind, Request
from kgen.normal.indexed import Formula
from kgen.normal.loops import Access, Group, extent_of
from kgen.symbolic import ceil_div
from kgen.tables.dtypes import S32, S64, DType
from kgen.tables.targets import Target

KNOBS: dict[str, KnobKind] = {"run": 1, "ways": 1}
MOST_ENTRIES = (1 << 31) - (1 << 20)  # in a list, since positions are s32
_LEAST_RUN, _MOST_RUN, _MOST_WAYS = 16, 4096, 16
_MERGING_THREADS = 128


@dataclass(frozen=True)
class Sort:
    run: int  # the entries that one block sorts
    ways: int  # the runs that one launch merges

    @property
    def refusal(self) -> str | None:
        if any(x & (x - 1) for x in (self.run, self.ways)):
            return "run and ways are powers of two"
        fits = _LEAST_RUN <= self.run <= _MOST_RUN and 2 <= self.ways <= _MOST_WAYS
        return None if fits else f"run is from {_LEAST_RUN} to {_MOST_RUN}, and ways from 2 to {_MOST_WAYS}"

    def threads(self, target: Target) -> int:
        return min(1024, max(target.lanes, self.run // 2))

    def merged_runs(self, length: int) -> list[int]:
        """The length of the runs that each merging launch starts from."""
        runs = [self.run]
        while runs[-1] < length:
            runs.append(runs[-1] * self.ways)
        return runs[:-1]

    def time_us(self, target: Target, lists: int, length: int, key: DType) -> float:
        moved, threads = 4 * key.bytes * lists * length, self.threads(target)
        instructions, latency_us = shared_sort_work(self.run, threads)
        total = launches.launch_us(
            target,
            lists * ceil_div(length, self.run),
            threads,
            instructions=instructions,
            latency_us=launches.MEMORY_LATENCY_US + latency_us,
            memory_bytes=moved,
        )
        for steps in (run.bit_length() for run in self.merged_runs(length)):
            total += launches.launch_us(
                target,
                lists * ceil_div(length, _MERGING_THREADS),
                _MERGING_THREADS,
                instructions=30 + 12 * steps * (self.ways - 1),
                latency_us=steps * launches.CACHE_LATENCY_US,
                memory_bytes=moved,
                registers=4 * self.ways,
            )
        return total


def sorts(request: Request, length: int) -> Iterator[Sort]:
    whole = max(_LEAST_RUN, launches.power_of_two(length))
    for run in request.options("run", sorted({min(whole, most) for most in (512, 1024, 2048)})):
        for ways in request.options("ways", (2, 4, 8, 16) if run < length else (2,)):
            yield Sort(run, ways)


def shared_sort_work(count: int, threads: int) -> tuple[float, float]:
    """A thread's instructions in `sort_shared`, and how long it waits."""
    steps = count.bit_length() * (count.bit_length() - 1) // 2
    return steps * (8 + 14 * count / (2 * threads)), steps * 0.03 * max(1, count / (2 * threads))


def key_type(dtype: DType) -> DType:
    return S64 if dtype.bits == 64 else S32


@dataclass(frozen=True)
class _RunsCode(KernelCode):
    template = "indexed/sort.j2"
    routines: Routines
    key: DType
    falling: bool
    run: int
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
    runs: str
    sorted: str


def lower(draft: Draft, sort: Sort, key: Formula, lists: Group, members: Group, falling: bool = False) -> Access:
    """Sort each list's members, and return where the entries are. Keys are whole numbers unless they are to fall."""
    dtype, count, length = key_type(key.value.dtype), extent_of(lists), extent_of(members)
    runs = sort.merged_runs(length(draft.values))
    draft.require([length.at_most(min(MOST_ENTRIES, sort.run * sort.ways ** len(runs)))])
    arrays = [scratch(draft, dtype, count * length * 2) for _ in range(2 if runs else 1)]

    routines = Routines(draft, {"row": lists, "at": members}, operand=Routine(key, ("row", "at")))
    params, tiles = routines.params, ceil_div(length, sort.run)
    code = _RunsCode(
        routines=routines,
        key=dtype,
        falling=falling,
        run=sort.run,
        row=params.quotient("block_index()", "tiles", tiles),
        tiles=params.count("tiles", tiles),
        length=params.count("length", length),
        sorted=params.pointer("sorted", arrays[0], writable=True),
    )
    threads, shared_bytes = sort.threads(draft.target), 2 * dtype.bytes * sort.run
    draft.launch("sort", code, params, blocks=count * tiles, threads=threads, shared_bytes=shared_bytes)

    for run in runs:
        params, tiles = Params(wide=False), ceil_div(length, _MERGING_THREADS)
        merge = _MergeCode(
            key=dtype,
            run=run,
            ways=sort.ways,
            row=params.quotient("block_index()", "tiles", tiles),
            tiles=params.count("tiles", tiles),
            length=params.count("length", length),
            runs=params.pointer("runs", arrays[0]),
            sorted=params.pointer("sorted", arrays[1], writable=True),
        )
        draft.launch("merge", merge, params, blocks=count * tiles, threads=_MERGING_THREADS)
        arrays.reverse()
    return arrays[0]
