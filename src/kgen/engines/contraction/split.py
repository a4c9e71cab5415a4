"""Deterministic split-k: within a cluster through shared memory, and beyond that through a workspace.

An engine asks `destination` where its sums go, launches its kernel, and then calls `combine`. With one part the
destination is the user's epilogue, and `combine` adds nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.engines.contraction.epilogue import Destination, Finisher, final_destination, finisher
from kgen.engines.contraction.facts import Facts, facts_of
from kgen.engines.contraction.grid import Grid, grid_of, grouped_grid, power_of_two
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction, Epilogue
from kgen.normal.loops import Group, Loop, dense_access, extent_of, innermost
from kgen.symbolic import ONE, Int, ceil_div, lift, product, round_up
from kgen.tables.targets import MAX_CLUSTER, Target

_COMBINE_THREADS = 256
_PARTIAL_WIDTH = 4
_MOST_LOADED_BYTES = 256


@dataclass(frozen=True)
class Split:
    total: int = 1  # how many blocks share one tile's k
    cluster: int = 1  # how many of them add their sums up among themselves

    @property
    def parts(self) -> int:
        """How many partial sums go to the workspace, unless it is just one."""
        return self.total // self.cluster

    def refusal(self, target: Target) -> str | None:
        if self.cluster > 1 and not target.has("cluster"):
            return f"{target.name} has no clusters"
        if self.cluster > MAX_CLUSTER or self.total % self.cluster:
            return f"a cluster has at most {MAX_CLUSTER} blocks, and split is a multiple of it"
        return None

    def steps(self, form: Contraction, block_k: int) -> Int:
        return ceil_div(extent_of(form.k), block_k * self.total)


def without_empty_parts(parts: int, steps: int) -> int:
    """The fewest parts that share the steps as evenly as so many do."""
    return ceil_div(steps, ceil_div(steps, parts))


def splits(request: Request, tiles: int, steps: int, resident: int) -> Iterator[Split]:
    """The splits worth costing for so many tiles of so many steps, when an SM holds `resident` blocks."""
    sms = request.target.sm_count
    largest = MAX_CLUSTER if request.target.has("cluster") else 1
    if "split" in request.pins or "cluster" in request.pins:
        for total in request.options("split", request.options("cluster", ())):
            own = [size for size in (total, 1) if size <= largest]
            yield from (Split(total, cluster) for cluster in request.options("cluster", dict.fromkeys(own)))
        return
    yield Split()
    yield from (
        Split(size, size) for size in (2, 4, 8) if size <= min(largest, steps) and tiles * size <= sms * resident
    )
    for total in sorted({min(steps, sms * blocks // max(tiles, 1)) for blocks in (1, resident)}):
        if total > largest:
            yield Split(without_empty_parts(total, steps))


def _runs_along_m(form: Contraction) -> bool:
    """The output is contiguous along m, as after a swap. Partial sums then lie so too, for the sake of `combine`."""
    return bool(form.m) and not form.epilogue.interleaved and form.epilogue.stores[0].stride(innermost(form.m)) == ONE


def _turned(sums: Destination) -> Destination:
    ragged = sums.ragged and {"m": "n", "n": "m"}[sums.ragged]
    return replace(sums, groups={**sums.groups, "m": sums.groups["n"], "n": sums.groups["m"]}, ragged=ragged)


def destination(draft: Draft, form: Contraction, parts: int) -> Destination:
    if parts == 1:
        return final_destination(form)
    return _turned(_partials(draft, form.transposed(), parts)) if _runs_along_m(form) else _partials(draft, form, parts)


def _partials(draft: Draft, form: Contraction, parts: int) -> Destination:
    padded = round_up(extent_of(form.n), _PARTIAL_WIDTH) if form.n else lift(1)
    extents = {"part": lift(parts), "batch": extent_of(form.batch), "m": extent_of(form.m), "n": padded}
    groups: dict[str, Group] = {index: (Loop(extent),) if extent != ONE else () for index, extent in extents.items()}
    loops = [loop for group in groups.values() for loop in group]
    if form.groups and form.ragged_rows:  # the groups share one matrix
        others = (Loop(extent),) if (extent := form.groups.others(form.batch)) != ONE else ()
        loops = [*groups["part"], *others, *groups["m"], *groups["n"]]
        groups["batch"] = (Loop(form.groups.count), *others)
    pointer = draft.scratch(product(loop.extent for loop in loops) * form.accumulator.bytes)
    epilogue = Epilogue(
        form.epilogue.product, (form.epilogue.product,), {}, (dense_access(pointer, form.accumulator, loops),)
    )
    return Destination(epilogue, groups, ragged=form.ragged_rows)


def store_width(form: Contraction, facts: Facts, parts: int) -> int:
    has_runs = form.n and not _runs_along_m(form) and form.ragged != "n"
    return facts.out_width if parts == 1 else _PARTIAL_WIDTH if has_runs else 1


def sums_pitch(block_n: int) -> int:
    """Elements in a row of sums in shared memory; the padding spreads a fragment's rows over the banks."""
    return block_n + 8 if block_n >= 32 else block_n


@dataclass(frozen=True)
class SharedSums:
    """What `contraction/shared_sums.j2` spells out."""

    slices: int
    rows: int | str  # of the tile, at a time
    pitch: int
    unrolled: bool


def shared_sums(target: Target, finisher: Finisher, slices: int, pitch: int, rows: int | str = "BM") -> SharedSums:
    # Unrolled, AMD's compiler loads every slice first.
    crowded = target.dialect == "hip" and slices * finisher.width * finisher.accumulator.bytes > _MOST_LOADED_BYTES
    return SharedSums(slices, rows, pitch, unrolled=not crowded)


@dataclass(frozen=True)
class _CombineCode(KernelCode):
    template = "contraction/combine.j2"
    grid: Grid
    parts: str
    extents: list[str]  # of m and n
    declarations: list[str]
    address: str
    finisher: Finisher
    sums: SharedSums


def combine(draft: Draft, form: Contraction, partials: Destination, parts: int) -> None:
    """Add the kernel that sums a split's parts, in order, and runs the epilogue."""
    if parts == 1:
        return
    if _runs_along_m(form):
        form, partials = form.transposed(), _turned(partials)
    facts = facts_of(form, Request(draft.target, draft.values))
    width = min(facts.out_width, _PARTIAL_WIDTH)
    # Few outputs leave threads free to share the parts of each.
    spare = facts.target.sm_count * 4 * _COMBINE_THREADS * width // max(1, facts.batch * facts.m * facts.n)
    slices = max(1, min(32, power_of_two(spare + 1) // 2, power_of_two(parts) // 4))
    columns = min(_COMBINE_THREADS // slices, power_of_two(ceil_div(facts.n, width)))
    block_m, block_n = _COMBINE_THREADS // slices // columns, columns * width
    final, (source,) = final_destination(form), partials.epilogue.stores
    params = draft.params([source, *final.accesses, *form.ends])
    grid = (
        grouped_grid(draft, params, form, block_m, block_n)
        if form.ragged_rows
        else grid_of(params, form, block_m, block_n)
    )
    code = _CombineCode(
        grid=grid,
        parts=params.count("parts", lift(parts)),
        extents=[
            "tile.end" if index == form.ragged else params.count(index, extent_of(group))
            for index, group in (("m", form.m), ("n", form.n))
        ],
        declarations=(indices := Indices(params, partials.groups)).declarations([source]),
        address=indices.address("partials", source),
        finisher=(ending := finisher(draft, params, final, width)),
        sums=shared_sums(draft.target, ending, slices, sums_pitch(block_n)),
    )
    draft.launch(
        "combine",
        code,
        params,
        blocks=grid.tiles,
        threads=_COMBINE_THREADS,
        shared_bytes=slices * block_m * sums_pitch(block_n) * form.accumulator.bytes,
    )


def combine_terms(facts: Facts, parts: int) -> dict[str, float]:
    if parts == 1:
        return {}
    partial_bytes = parts * facts.batch * facts.m * facts.n * 4
    return {
        "combine": 1.5,
        "combine_parts": parts / 200,
        "combine_bytes": 2 * partial_bytes / facts.target.bytes_per_us,
    }
