"""Sums rows into their homes.

`collect` writes each home once, with its terms added in a fixed order. It finds them by looking through all the rows,
or by sorting the rows by home. Sorted rows are also summed in aligned *bundles* that share a home, and those in larger
bundles, so that a crowded home has few terms. `atomic` clears the sums and adds each row to its home.
"""

from dataclasses import dataclass, replace
from functools import partial

from kgen.emit.params import Params
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.indexed import launches, scatter, sorting
from kgen.engines.indexed.grid import KNOBS, Grid, GridCode, grid_code, grids
from kgen.engines.indexed.routines import Routine, Routines, scratch
from kgen.engines.schedule import YES_NO, Answers, Engine, Rejection, Request
from kgen.model import build
from kgen.model.graph import Load, rewrite
from kgen.normal.indexed import Ending, Scattering
from kgen.normal.loops import Access, dense_access
from kgen.normal.nest import Nest, Store, nest_of
from kgen.plan import Pointer, misalignment
from kgen.symbolic import ZERO, Int, Values, ceil_div, round_up
from kgen.tables.dtypes import S32, S64, DType

COLLECT, ATOMIC = "collect", "atomic"
_BUNDLE = 16  # the terms in one
_MOST_UNSORTED_ROWS = 1 << 12
_STARTS_THREADS = 256
_ATOMIC_SECTORS_PER_US = 8e4
_SECTOR_BYTES = 32
_SAME_HOME_US = 0.004  # from one atomic to the next
_SUMS = "<sums>"


def _levels(rows: int) -> int:
    """Of bundles, so that a home has at most a few bundles' worth of the largest."""
    return next(level for level in range(32) if rows <= 4 * _BUNDLE ** (level + 1))


def _depth(grid: Grid) -> int:
    """The terms that a thread loads at once."""
    return max(1, min(8, 32 // (grid.width * grid.unroll)))


def _propose_collect(form: Scattering, request: Request) -> Answers:
    target, rows, homes = request.target, form.count("row")(request.values), form.count("home")(request.values)
    key = form.home.value.dtype
    menu = list(sorting.sorts(request, rows))
    best = min(menu, key=lambda sort: 0 if sort.refusal(target) else sort.time_us(target, 1, rows, rows, key))
    starts_us = launches.launch_us(
        target,
        ceil_div(homes, _STARTS_THREADS),
        _STARTS_THREADS,
        instructions=8 * rows.bit_length(),
        latency_us=rows.bit_length() * launches.CACHE_LATENCY_US / 2,
    )
    for grid in grids(form, request, (128, 256)):
        for choice in request.options("sorted", YES_NO):
            sort = best if choice == "yes" else None
            knobs = {**vars(grid), "sorted": choice, **(sort.knobs if sort else {})}
            reason = grid.refusal(target, form.operand.value.dtype.bytes // 2) or (sort and sort.refusal(target))
            if not sort and (rows > _MOST_UNSORTED_ROWS or sorting.KNOBS.keys() & request.pins.keys()):
                reason = f"sorted=no takes at most {_MOST_UNSORTED_ROWS} rows, and neither run nor ways"
            if reason:
                yield Rejection(knobs, reason)
                continue
            terms = _collect_terms(form, request, grid, sort is not None)
            terms["sort"] = sort.time_us(target, 1, rows, rows, key) + starts_us if sort else 0
            tiles = {"column": grid.columns, "row": sort.run if sort else 8, "home": grid.rows}
            yield launches.answer(COLLECT, form, knobs, terms, tiles, partial(_lower_collect, form, grid, sort))


def _collect_terms(form: Scattering, request: Request, grid: Grid, is_sorted: bool) -> dict[str, float]:
    values, held = request.values, grid.width * grid.unroll
    rows, crowd = form.count("row")(values), form.count("row")(values) / max(1, form.count("home")(values))
    levels, depth = _levels(rows) * is_sorted, _depth(grid) if is_sorted else 1
    terms = min(crowd, _BUNDLE * (levels + 1)) if is_sorted else crowd
    searched = 0 if is_sorted else rows
    read = grid.moved_bytes(form, request, form.operand.leaves.values(), "row")

    def launch_us(count: Int, terms: float, memory_bytes: float) -> float:
        return launches.launch_us(
            request.target,
            grid.blocks(form, count)(values),
            grid.threads,
            instructions=40 + held + 8 * grid.unroll + terms * (10 + 2 * held) + 10 * searched,
            latency_us=2 * launches.CACHE_LATENCY_US + terms / depth * launches.MEMORY_LATENCY_US + searched * 0.02,
            memory_bytes=memory_bytes,
            registers=held * (1 + depth),
        )

    sizes = [_BUNDLE ** (level + 1) for level in range(levels)]
    bundles = (launch_us(form.count("row") // size, _BUNDLE * (crowd > size), 0) for size in sizes)
    written = grid.moved_bytes(form, request, form.ending.accesses, "home")
    return {"bundles": sum(bundles), "collect": launch_us(form.count("home"), terms, read + written)}


@dataclass(frozen=True)
class _StartsCode(KernelCode):
    template = "indexed/starts.j2"
    key: DType
    homes: str
    rows: str
    sorted: str
    starts: str


def lower_starts(draft: Draft, entries: Access, rows: Int, homes: Int) -> Access:
    """For each home, and for one more, how many of some sorted entries have a lower key."""
    starts, params = scratch(draft, S32, homes + 1), Params(wide=entries.dtype == S64)
    code = _StartsCode(
        key=entries.dtype,
        homes=params.offset("homes", homes),
        rows=params.count("rows", rows),
        sorted=params.pointer("sorted", entries),
        starts=params.pointer("starts", starts, writable=True),
    )
    draft.launch("starts", code, params, blocks=ceil_div(homes + 1, _STARTS_THREADS), threads=_STARTS_THREADS)
    return starts


@dataclass(frozen=True)
class _CollectCode(KernelCode):
    template = "indexed/collect.j2"
    grid: GridCode
    routines: Routines
    dtype: str
    depth: int
    bundle: int
    count: str  # of homes, or of the bundles that it makes
    rows: str | None = None
    sorted: str | None = None
    starts: str | None = None
    pitch: str | None = None
    bundles: tuple[str, ...] = ()  # the smallest first
    makes_bundles: bool = False  # the last of them


def _lower_collect(form: Scattering, grid: Grid, sort: sorting.Sort | None, draft: Draft) -> None:
    rows, homes, dtype = form.count("row"), form.count("home"), form.operand.value.dtype
    operand = Routine(form.operand, ("row", "column"), grid.width)
    finish = Routine(form.ending, ("home", "column"), grid.width, {form.ending.sources[0]: "sums"})

    def code_of(routines: Routines, count: Int) -> _CollectCode:
        counted = routines.accessors.count("home", "count", count)
        return _CollectCode(grid_code(form, grid, routines), routines, dtype.name, _depth(grid), _BUNDLE, counted)

    if not sort:
        draft.require([rows.at_most(_MOST_UNSORTED_ROWS)])
        routines = Routines(draft, form.groups, home_of=Routine(form.home, ("row",)), operand=operand, finish=finish)
        code = replace(code_of(routines, homes), rows=routines.extent("row"))
        draft.launch(COLLECT, code, routines.params, blocks=grid.blocks(form, homes), threads=grid.threads)
        return
    entries = sorting.lower(draft, sort, form.home, (), form.groups["row"])
    starts, pitch = lower_starts(draft, entries, rows, homes), round_up(form.count("column"), grid.width)
    counts = [rows // _BUNDLE ** (level + 1) for level in range(_levels(rows(draft.values)))]
    bundles = [scratch(draft, dtype, count * pitch) for count in counts]
    for level, count in enumerate([*counts, homes]):
        is_last = level == len(counts)
        routines = Routines(draft, form.groups, operand=operand, **({"finish": finish} if is_last else {}))
        params = routines.params
        code = replace(
            code_of(routines, count),
            sorted=params.pointer("sorted", entries),
            starts=params.pointer("starts", starts) if is_last else None,
            pitch=routines.accessors.count("column", "pitch", pitch),
            bundles=tuple(params.pointer("bundles", x, at == level) for at, x in enumerate(bundles[: level + 1])),
            makes_bundles=not is_last,
        )
        name = COLLECT if is_last else "bundle"
        draft.launch(name, code, params, blocks=grid.blocks(form, count), threads=grid.threads)


@dataclass(frozen=True)
class _Atomics:
    clear: Nest
    adding: Ending
    finish: Nest | None  # unless the sums are the output


def _atomics(form: Scattering, values: Values) -> _Atomics:
    (source,), stores, loops = form.ending.sources, form.ending.stores, form.groups["home"] + form.groups["column"]
    sums, finish = stores[0].access, None
    if [store.value for store in stores] != [source]:
        sums, load = dense_access(Pointer(_SUMS, ZERO), source.dtype, loops), Load(source.dtype, (), (), _SUMS)
        results = rewrite((store.value for store in stores), known={source: load})
        finished = [replace(store, value=value) for store, value in zip(stores, results, strict=True)]
        finish = nest_of(loops, (), {**form.ending.leaves, load: sums}, finished, values)
    clear = nest_of(loops, (), {}, [Store(build.constant(0, source.dtype), sums)], values)
    return _Atomics(clear, Ending((source,), (Store(source, sums, adds=True),), {}), finish)


def _propose_atomic(form: Scattering, request: Request) -> Answers:
    dtype = form.operand.value.dtype
    if dtype == S64 or (dtype.is_float and not form.may_reorder):
        yield Rejection({}, "it adds s32, or floats under `math atomic`, since their sums differ from run to run")
        return
    atomics = _atomics(form, request.values)
    with_sums = replace(request, values={**request.values, misalignment(_SUMS).name: 0})
    clear = scatter.best_map(atomics.clear, with_sums)
    finish = scatter.best_map(atomics.finish, with_sums) if atomics.finish else None

    rows, homes, columns = (form.count(index)(request.values) for index in ("row", "home", "column"))
    sectors = rows * ceil_div(columns * dtype.bytes, _SECTOR_BYTES)
    atomics_us = max(sectors / _ATOMIC_SECTORS_PER_US, rows / max(1, homes) * _SAME_HOME_US)

    def lower(grid: Grid, draft: Draft) -> None:
        draft.require([form.count("row").at_most(sorting.MOST_ENTRIES)])
        if finish:
            draft.temporary(_SUMS, form.count("home") * form.count("column") * dtype.bytes)
        clear.lower(draft)
        scatter.send(draft, form, grid, atomics.adding)
        if finish:
            finish.lower(draft)

    for grid in grids(form, request, (256,), widest=1):
        if reason := grid.refusal(request.target, 2):
            yield Rejection(vars(grid), reason)
            continue
        terms = {
            "maps": sum(x.estimate_us for x in (clear, finish) if x),
            "send": max(atomics_us, scatter.send_us(form, request, grid)),
        }
        tiles = {"column": grid.columns, "row": grid.rows}
        yield launches.answer(ATOMIC, form, vars(grid), terms, tiles, partial(lower, grid))


ENGINES = (
    Engine(COLLECT, {**KNOBS, "sorted": YES_NO, **sorting.KNOBS}, _propose_collect),
    Engine(ATOMIC, KNOBS, _propose_atomic),
)
