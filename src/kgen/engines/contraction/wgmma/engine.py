"""The main engine on Hopper: persistent blocks in which one warp feeds a ring by TMA, and warpgroups issue wgmma."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.engines import cost
from kgen.engines.contraction.epilogue import Finisher, finisher
from kgen.engines.contraction.facts import Facts, begin, facts_of
from kgen.engines.contraction.split import combine, destination, without_empty_parts
from kgen.engines.contraction.wgmma.arithmetic import SPLIT_PRODUCTS, Arithmetic, arithmetic_of
from kgen.engines.contraction.wgmma.blocking import Blocking
from kgen.engines.contraction.wgmma.cost import terms_of
from kgen.engines.contraction.wgmma.feeds import Wiring
from kgen.engines.contraction.wgmma.loaders import LOADERS, loaders
from kgen.engines.contraction.wgmma.row_sums import row_sums, row_sums_refusal
from kgen.engines.contraction.wgmma.stores import Store, store_of, tma_store
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.engines.schedule import YES_NO, Candidate, Engine, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.normal.loops import extent_of
from kgen.plan import SM_COUNT
from kgen.symbolic import ONE, ceil_div, maximum, minimum
from kgen.tables.matrix import WarpgroupInstruction

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256)
_STAGES = 8
_SMALLEST_PRODUCT = 1 << 22  # below this many multiplications, setting up TMA costs more than it saves
_STEPS_PER_PART = 3  # about what it costs to store a partial sum and add it up
_BAND_ROWS = 2048  # tiles that run together then cover a square, which reads the least from memory


def _tiles(facts: Facts, arithmetic: Arithmetic, wiring: Wiring) -> list[tuple[int, int, int]]:
    block_k = min((depth for depth in arithmetic.depths if depth >= facts.k), default=arithmetic.depths[0])
    block_k = wiring.depth or block_k
    heights = [side for side in (64, 128, 256) if side < 2 * facts.m or side == 64]
    # Of the widths that need equally many tiles, only the narrowest is of use.
    widths = {
        ceil_div(facts.n, side): side for side in reversed(_WIDTHS) if side % wiring.box_rows.get("b", 1) == 0
    }.values()
    spare = facts.batch * facts.m * facts.n // (4 * facts.target.sm_count)
    least = min(64 * 128, spare, 64 * max(widths))
    return [(m, n, block_k) for m in heights for n in widths if m * n >= least and (n >= 32 or n >= facts.n)]


def _blockings(
    wiring: Wiring, arithmetic: Arithmetic, facts: Facts, request: Request
) -> Iterator[tuple[Blocking, int]]:
    """Each with its count of tiles."""
    sms = facts.target.sm_count
    for tile in request.options("tile", _tiles(facts, arithmetic, wiring)):
        rows, columns = ceil_div(facts.m, tile[0]), ceil_div(facts.n, tile[1])
        many = facts.batch * rows * columns > sms
        for pingpong in request.options("pingpong", YES_NO if many and not arithmetic.promotes else ("no",)):
            consumers = request.options("consumers", (2,) if pingpong == "yes" or tile[0] % 128 == 0 else (1,))
            clusters = request.options(
                "cluster", (1, 2) if (rows % 2 == 0 or rows > 16) and facts.k > 2 * tile[2] else (1,)
            )
            for count, cluster in itertools.product(consumers, clusters):
                tiles = facts.batch * ceil_div(rows, cluster) * cluster * columns
                yield Blocking(wiring, arithmetic, tile, count, pingpong == "yes", cluster), tiles


def _splits(tiles: int, steps: int, sms: int) -> list[int]:
    """No split, and the two that fill their waves best, if they gain anything."""

    def length(total: int) -> int:
        return ceil_div(tiles * total, sms) * (ceil_div(steps, total) + _STEPS_PER_PART * (total > 1))

    if tiles > 4 * sms:
        return [1]
    fills = (min(steps // 2, waves * sms // max(tiles, 1)) for waves in range(1, 9))
    totals = sorted({without_empty_parts(total, steps) for total in fills if total > 1})
    return [1, *sorted((total for total in totals if length(total) < length(1)), key=length)[:2]]


def _propose(form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    arithmetic = arithmetic_of(form) if request.target.has("wgmma") else f"{request.target.name} has no wgmma"
    if isinstance(arithmetic, str):
        yield Rejection({}, arithmetic)
        return
    batch, m, n, k = (extent_of(group)(request.values) for group in (form.batch, form.m, form.n, form.k))
    if not k or (not request.pins and batch * m * n * k < _SMALLEST_PRODUCT):
        yield Rejection({}, "the problem is too small to pay for TMA")
        return
    # wgmma takes 64 rows or more of a and as few as 16 of b, and splits only a in registers.
    # With few waves, the other way round may also fill the last one better.
    few_waves = not arithmetic.split and 0.5 < batch * m * n / (128 * 256 * request.target.sm_count) < 2
    either_way = isinstance(form, Convolution) or (m < n and (m <= 128 or arithmetic.split)) or few_waves
    for swap in request.options("swap", YES_NO if either_way else ("no",)):
        turned = form.transposed() if swap == "yes" else form
        arithmetic = arithmetic_of(turned)
        assert isinstance(arithmetic, Arithmetic)
        wirings = list(loaders(turned, arithmetic, request))
        if not wirings:
            yield Rejection(
                {"swap": swap}, "that loader does not take this problem's layout, window, channels or types"
            )
        for wiring in wirings:
            facts = facts_of(wiring.form, request)
            for blocking, tiles in _blockings(wiring, arithmetic, facts, request):
                yield from _candidates(blocking, tiles, facts, request, swap)


def _candidates(
    blocking: Blocking, tiles: int, facts: Facts, request: Request, swap: str
) -> Iterator[Candidate | Rejection]:
    shape: Knobs = {
        "tile": blocking.tile,
        "consumers": blocking.consumers,
        "pingpong": YES_NO[blocking.pingpong],
        "cluster": blocking.cluster,
        "swap": swap,
        **blocking.wiring.knobs,
    }
    if reason := blocking.refusal():
        yield Rejection(shape, reason)
        return
    available = facts.target.shared_bytes
    for parts in request.options("split", _splits(tiles, ceil_div(facts.k, blocking.tile[2]), facts.target.sm_count)):
        store = store_of(blocking.wiring.form, facts, request, blocking.tile[1], parts)
        slabs = 2 if store.kind == "tma" else 1
        # A block that has only one tile, and a small one, is bound by how much it can have in flight.
        steps = ceil_div(facts.k, blocking.tile[2] * parts)
        deepest = max(_STAGES, min(steps, 2 * _STAGES)) if tiles * parts <= facts.target.sm_count else _STAGES
        fitting = (x for x in range(deepest, 2, -1) if blocking.shared_bytes(x, store, slabs) <= available)
        for stages in request.options("stages", sorted({(most := next(fitting, 2)), min(most, _STAGES)})):
            knobs: Knobs = {**shape, "stages": stages, "split": parts}
            if reason := row_sums_refusal(blocking.wiring.form, store, parts, swap):
                yield Rejection(knobs, reason)
            elif stages < 2:
                yield Rejection(knobs, "its ring has at least 2 stages")
            elif (needed := blocking.shared_bytes(stages, store, slabs)) > available:
                yield Rejection(knobs, f"it needs {needed} bytes of shared memory, and there are {available}")
            else:
                terms = terms_of(blocking, facts, store, stages, parts, tiles)
                yield cost.candidate(
                    "im2col" if blocking.wiring.windows else "wgmma",
                    knobs,
                    terms,
                    functools.partial(_lower, blocking, facts, store, stages, parts),
                )


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "contraction/wgmma/kernel.j2"
    blocking: Blocking
    stages: int
    store: Store
    slabs: int
    slab_count: int
    held: int
    products: object
    wgmma: str
    feeds: object
    walk: object
    parts: int
    slab_store: object
    steps: str
    counts: dict[str, str]
    matrix: str
    part: str
    band: str
    row_sums: object
    finisher: Finisher


def _lower(blocking: Blocking, facts: Facts, store: Store, stages: int, parts: int, draft: Draft) -> None:
    form, kind, (block_m, block_n, block_k) = blocking.wiring.form, blocking.arithmetic, blocking.tile
    engine = "wgmma_bf16x6" if kind.split else "wgmma"
    begin(draft, form, engine, blocking.tile, parts * stages)
    draft.require([ONE.at_most(extent_of(form.k))])
    sums = destination(draft, form, parts)
    params = draft.params([*sums.accesses, *(form.accesses if blocking.gathering else ())])
    feeds = [blocking.wiring.a.lower(draft, params, blocking.a), blocking.wiring.b.lower(draft, params, blocking.b)]
    rows, columns = ceil_div(extent_of(form.m), block_m * blocking.cluster), ceil_div(extent_of(form.n), block_n)
    band = maximum(1, minimum(rows, math.ceil(_BAND_ROWS / (block_m * blocking.cluster))))
    jobs = rows * columns * extent_of(form.batch) * parts
    draft.require([jobs.at_most(INDEX_LIMIT)])
    slabs = blocking.slabs(stages, store, facts.target.shared_bytes)
    operand_type = kind.b_type if kind.split else kind.a_type
    transposed = (not (blocking.a.k_major or kind.split), not blocking.b.k_major)
    instruction = WarpgroupInstruction(block_n, operand_type, kind.b_type, form.accumulator, kind.split, *transposed)
    divisors = {"batch": extent_of(form.batch), "matrix_tiles": rows * columns, "band_tiles": band * columns}
    code = _Code(
        blocking=blocking,
        stages=stages,
        store=store,
        slabs=slabs,
        slab_count=blocking.blocks_m * block_n // store.columns,
        held=blocking.held_slabs(store, slabs),
        products=SPLIT_PRODUCTS,
        wgmma=draft.instruction("multiply_add", instruction),
        feeds=feeds,
        walk=blocking.wiring.walk and blocking.wiring.walk.lower(params),
        parts=parts,
        slab_store=tma_store(draft, params, form, facts, store) if store.kind == "tma" else None,
        steps=params.count("steps", ceil_div(extent_of(form.k), block_k * parts)),
        counts={
            name: params.count(name, value)
            for name, value in (divisors | {"jobs": jobs, "rows": rows, "band": band}).items()
        },
        matrix=params.quotient("job", "matrix_tiles", divisors["matrix_tiles"]) if form.batch or parts > 1 else "0",
        part=params.quotient("matrix", "batch", divisors["batch"]) if parts > 1 else "0",
        band=params.quotient("within", "band_tiles", divisors["band_tiles"]),
        row_sums=row_sums(draft, params, form, store.width, columns),
        finisher=finisher(draft, params, sums, store.width, stores=store.kind != "tma"),
    )
    draft.launch(
        "wgmma",
        code,
        params,
        blocks=minimum(jobs, SM_COUNT // blocking.cluster) * blocking.cluster,
        threads=blocking.threads,
        shared_bytes=blocking.shared_bytes(stages, store, slabs),
        cluster=blocking.cluster,
    )
    combine(draft, form, sums, parts)


_KNOBS = {"tile": 3, "consumers": 1, "cluster": 1, "stages": 1, "split": 1}
ENGINE = Engine("wgmma", {**_KNOBS, "pingpong": YES_NO, "swap": YES_NO, "loader": LOADERS}, _propose)
