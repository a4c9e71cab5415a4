"""The main engine on Hopper: persistent blocks in which one warp feeds a ring by TMA, and warpgroups issue wgmma."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from kgen.engines import cost
from kgen.engines.contraction.facts import Facts, extents_of, facts_of
from kgen.engines.contraction.groups import table_groups
from kgen.engines.contraction.split import without_empty_parts
from kgen.engines.contraction.wgmma.arithmetic import Arithmetic, arithmetic_of
from kgen.engines.contraction.wgmma.blocking import LONGEST_SIDE, Blocking
from kgen.engines.contraction.wgmma.cost import terms_of
from kgen.engines.contraction.wgmma.loaders import LOADERS, loaders
from kgen.engines.contraction.wgmma.lowering import lower
from kgen.engines.contraction.wgmma.quantised import QUANTISED_LOADERS, Way, quantised_ways
from kgen.engines.contraction.wgmma.rows import with_rows_gathered
from kgen.engines.contraction.wgmma.sinks import sinks_refusal, store_of
from kgen.engines.pipeline.roles import MOST_RESIDENT
from kgen.engines.pipeline.sinks import Store
from kgen.engines.schedule import YES_NO, Candidate, Engine, KnobKind, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.symbolic import ceil_div, round_up
from kgen.tables.targets import MAX_CLUSTER, Target

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256)
_FEW_WAVES, _SHORT_SIDE = 3, 1024
_PAIRED_WIDTHS = tuple(range(16, LONGEST_SIDE // 2 + 1, 16))
_STAGES, _FEW_STAGES, _MOST_ACROSS = 8, 4, 4
_SMALLEST_PRODUCT = 1 << 22  # below this many multiplications, setting up TMA costs more than it saves
_MOST_ROWS_WITH_NO_COPY = 256  # of activations, for which widened weights never go to memory if they need not
_STREAMING_ROWS, _STREAMING_K = 128, 512
_DEEPEST_STEP = 600  # lines of 128 bytes, so that three stages fit
_MOST_SHARED_SUMS = 4096  # of a tile, up to which blocks gain from sharing an SM
_LONG_SUM = 24  # steps
_STEPS_PER_PART = 3  # about what it costs to store a partial sum and add it up
_Stores = Callable[[int, int], Store]  # by a consumer's columns, and the parts that are stored


def _streams(facts: Facts, way: Way) -> bool:
    """Whether long rows of one operand meet so few of the other that memory, or widening, sets the pace."""
    return facts.k >= _STREAMING_K and min(facts.m, facts.n) <= _STREAMING_ROWS * (1 + bool(way.widening))


def _fitted_widths(facts: Facts, height: int, way: Way) -> list[int]:
    """Those that cut a short side into the fewest tiles, or that just fill a few waves."""
    rows, fewest = facts.tiles(height, max(1, facts.n)), ceil_div(facts.n, LONGEST_SIDE)
    filling = (waves * facts.target.sm_count // max(1, rows) for waves in range(1, _FEW_WAVES + 1))
    counts = [count for count in (fewest, fewest + 1, *filling) if count]
    # A short sum does not pay for the stores of a finer one, and lines along n would start in the middle of sectors.
    steps = {16, way.column_step} if facts.k >= _STREAMING_K and way.wiring.b.k_major else {16}
    widths = {round_up(ceil_div(facts.n, count), each) for count in counts for each in steps}
    return sorted(width for width in widths if 64 < width <= LONGEST_SIDE)


def _clusters(facts: Facts, way: Way, tile: tuple[int, int, int], request: Request) -> list[tuple[int, int]]:
    """The blocks along m and along n. Fewer SMs can form clusters of 4 or 8, so those are only for one wave.

    A single wave's small tiles are bound by L2, and a load that several blocks share is served only once.
    """
    if "cluster" in request.pins or "across" in request.pins:
        return [(down, across) for down in request.options("cluster", [1]) for across in request.options("across", [1])]
    rows, columns, is_long = ceil_div(facts.m, tile[0]), ceil_div(facts.n, tile[1]), facts.k > 2 * tile[2]
    widest = _MOST_ACROSS if way.may_share_a and "tile" not in request.pins else 1
    # Two blocks cannot each load half of an odd number of groups of 8 lines.
    pair, count = ((1, 2), columns) if tile[1] % 16 and widest > 1 else ((2, 1), rows)
    found = [(1, 1), *[pair] * (is_long and (count % 2 == 0 or count > 16))]
    if facts.k < _STREAMING_K or facts.spread:
        return found
    for size in (4, MAX_CLUSTER):
        fitting = [
            (size // across, across)
            for across in (1, 2, 4)
            if across <= min(widest, columns) and size // across <= min(4, rows)
            if tile[1] % (8 * size // across) == 0 or not way.wiring.b.k_major
            if facts.tiles(tile[0] * size // across, tile[1] * across) <= cost.resident_clusters(facts.target, size, 1)
        ]
        found += sorted(fitting, key=lambda shape: tile[0] / shape[1] + tile[1] / shape[0])[:1]
    return found


def _tiles(facts: Facts, way: Way) -> list[tuple[int, int, int]]:
    wiring = way.wiring
    block_k = wiring.depth or min((depth for depth in way.depths if depth >= facts.k), default=way.depths[0])
    depths = [depth for depth in way.depths if depth <= block_k] if way.widening else [block_k]
    heights = [side for side in (64, 128, 256) if side < 2 * facts.m or side == 64]
    if (folds := wiring.form.epilogue.row_folds) and not folds.by_tile:
        return _tiles_of_whole_rows(facts.n, heights, depths[-1], way.arithmetic)
    # Of the widths that need equally many tiles, only the narrowest is of use.
    sides = [*reversed(_PAIRED_WIDTHS if wiring.form.b.twin else _WIDTHS), way.least_columns]
    widths = {ceil_div(facts.n, side): side for side in sides if side % wiring.box_rows.get("b", 1) == 0}.values()
    spare = facts.batch * facts.m * facts.n // (4 * facts.target.sm_count)
    least = min(64 * (64 if wiring.twin else 128), spare, 64 * max(widths))
    sizes = [(m, n) for m in heights for n in widths if m * n >= least and (n >= 32 or n >= facts.n)]
    if not (wiring.twin or wiring.box_rows):
        fitted = ((m, n) for m in heights for n in _fitted_widths(facts, m, way))
        sizes += [(m, n) for m, n in fitted if m * n >= least and (m, n) not in sizes]
    # With few columns, a shallow step is over before the next one's factors have come.
    tiles = [(m, n, depth) for m, n in sizes for depth in (depths if n > 64 else depths[:2])]
    deep = [(m, n, depth) for m, n in sizes for depth in way.deeper if _streams(facts, way) and 3 * depth <= facts.k]
    if way.widening:
        return tiles + [tile for tile in deep if tile[1] <= 16]
    return tiles + [tile for tile in deep if (tile[0] + tile[1]) * tile[2] <= _DEEPEST_STEP * way.depths[0]]


def _tiles_of_whole_rows(
    n: int, heights: list[int], block_k: int, arithmetic: Arithmetic
) -> list[tuple[int, int, int]]:
    """A stage of the widest is so large that shallower steps may be better."""
    width = next((side for side in _WIDTHS if side >= n), round_up(n, 64))
    depths = [
        depth for depth in arithmetic.depths if depth == block_k or (width > LONGEST_SIDE and 2 * depth == block_k)
    ]
    return [(height, width, depth) for height in heights for depth in depths or [block_k]]


def _blockings(way: Way, facts: Facts, request: Request) -> Iterator[tuple[Blocking, int]]:
    """Each with its count of tiles."""
    sms, may_take_turns = facts.target.sm_count, way.arithmetic.fold.overlaps and not way.widening
    table = table_groups(way.wiring.form, request.values)
    for tile in request.options("tile", _tiles(facts, way)):
        many, clusters = facts.tiles(*tile[:2]) > sms, _clusters(facts, way, tile, request)
        for pingpong in request.options("pingpong", YES_NO if many and may_take_turns else ("no",)):
            takes_two = pingpong == "yes" or tile[0] % 128 == 0 or tile[1] > LONGEST_SIDE
            consumers = request.options("consumers", (2,) if takes_two else (1,))
            for count, (cluster, across) in itertools.product(consumers, clusters):
                tiles = facts.tiles(tile[0] * cluster, tile[1] * across) * cluster * across
                alone = Blocking(way, tile, count, pingpong == "yes", cluster, table, across=across)
                is_small = _streams(facts, way) and tile[0] * tile[1] <= _MOST_SHARED_SUMS * (1 + bool(way.widening))
                may_share = is_small and pingpong == "no" and alone.sharers == 1 and "tile" not in request.pins
                crowds = (replace(alone, resident=x) for x in range(2, MOST_RESIDENT + 1) if may_share)
                fitting = itertools.takewhile(lambda crowd: not crowd.refusal(), crowds)
                for resident in request.options("resident", [1, *(crowd.resident for crowd in fitting)]):
                    yield replace(alone, resident=resident), tiles


def _splits(tiles: int, steps: int, target: Target, cluster: int) -> list[int]:
    """No split, and the two that fill their waves best, if they gain anything."""
    sms, most_waves = cost.usable_sms(target, cluster), 8 if cluster <= 2 else 1

    def length(total: int) -> int:
        return ceil_div(tiles * total, sms) * (ceil_div(steps, total) + _STEPS_PER_PART * (total > 1))

    if tiles > 4 * sms:
        return [1]
    fills = (min(steps // 2, waves * sms // max(tiles, 1)) for waves in range(1, most_waves + 1))
    totals = sorted({without_empty_parts(total, steps) for total in fills if total > 1})
    return [1, *sorted((total for total in totals if length(total) < length(1)), key=length)[:2]]


def _joined_splits(tiles: int, steps: int, target: Target, resident: int) -> list[int]:
    """Those that a cluster can add up: in two, and the few that fill the chip best."""

    def length(total: int) -> int:
        return ceil_div(tiles * total, cost.usable_sms(target, total)) * ceil_div(steps, total)

    totals = {without_empty_parts(total, steps) for total in range(2, min(MAX_CLUSTER, steps // 2) + 1)}
    # Blocks that share an SM start one by one as others end, so they may come in two rounds.
    fitting = (x for x in totals if tiles <= cost.resident_clusters(target, x, resident) * min(2, resident))
    useful = sorted((x for x in fitting if length(x) <= length(1)), key=lambda total: (length(total), total))
    return sorted({*useful[: 2 + (resident > 1)], *({2} & {*useful})})


def _propose(form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    form = form.by_choice or form
    arithmetic = arithmetic_of(form) if request.target.has("wgmma") else f"{request.target.name} has no wgmma"
    if isinstance(arithmetic, str):
        yield Rejection({}, arithmetic, matters=request.target.has("wgmma"))
        return
    batch, m, n, k = extents_of(form, request.values)
    if not k or (not request.pins and batch * m * n * k < _SMALLEST_PRODUCT):
        yield Rejection({}, "the problem is too small to pay for TMA")
        return
    # wgmma takes 64 rows or more of a and as few as 16 of b, and only a passes through registers.
    # With few waves, the other way round may also fill the last one better.
    few_waves = (
        not arithmetic.transform.in_registers and 0.5 < batch * m * n / (128 * 256 * request.target.sm_count) < 2
    )
    either_way = (
        isinstance(form, Convolution)
        or (m < n and (m <= 128 or (m < _SHORT_SIDE and m % 128) or arithmetic.transform.in_registers))
        or few_waves
        or form.groups
    )
    spares_weights = False
    for swap in request.options("swap", ("no",) if form.epilogue.row_folds else YES_NO):
        for way in quantised_ways(form.transposed() if swap == "yes" else form, request):
            answers = list(_answers(way, request, swap))
            has_few_columns = (m if swap == "yes" else n) <= _MOST_ROWS_WITH_NO_COPY
            spares_weights |= bool(way.widening) and has_few_columns and any(isinstance(x, Candidate) for x in answers)
            yield from answers
    if spares_weights:
        return
    for swap in request.options("swap", YES_NO if either_way and not form.epilogue.row_folds else ("no",)):
        turned = form.transposed() if swap == "yes" else form
        arithmetic = arithmetic_of(turned)
        assert isinstance(arithmetic, Arithmetic)
        wirings = list(loaders(turned, arithmetic, request))
        if not wirings:
            yield Rejection(
                {"swap": swap}, "that loader does not take this problem's layout, window, channels or types"
            )
        for wiring in wirings:
            if not request.pins and _copies_weights(form, request):
                yield Rejection({"swap": swap}, "with so few rows, other engines widen the weights with no copy")
            else:
                yield from _answers(Way(wiring, arithmetic), request, swap)


def _copies_weights(form: Contraction, request: Request) -> bool:
    """Whether it would write a large operand to memory in more bits than it has, for few rows of the other."""
    _, m, n, _ = extents_of(form, request.values)
    (few, _), (many, weights) = sorted(((m, form.a), (n, form.b)), key=lambda x: x[0])
    if isinstance(form, Convolution) or weights.dtype.bits > 16 or not few <= _MOST_ROWS_WITH_NO_COPY < many:
        return False
    loops = {loop for x in weights.loads.values() for loop in x.offset.coefficients}
    written_bits = math.prod(loop.extent(request.values) for loop in loops) * weights.dtype.bits
    read = [x for load in weights.loads.values() for x in load.nested if not x.counts]
    return bool(read) and sum(x.touched(request.values) * x.dtype.bits for x in read) < written_bits


def _answers(way: Way, request: Request, swap: str) -> Iterator[Candidate | Rejection]:
    facts, ways = facts_of(way.wiring.form, request), [way]
    if gathering := with_rows_gathered(way.wiring, (way.arithmetic.a_type, way.arithmetic.b_type), request):
        wirings = {choice: gathering if choice == "yes" else way.wiring for choice in request.options("gather", YES_NO)}
        ways = [replace(way, wiring=replace(x, knobs={**x.knobs, "gather": choice})) for choice, x in wirings.items()]
    elif request.pins.get("gather") == "yes" and not way.wiring.form.groups:
        yield Rejection({"swap": swap}, "it gathers only the rows of a product in groups")
        return
    for each in ways:
        stores = functools.cache(functools.partial(store_of, each.wiring.form, facts, request))
        for blocking, tiles in _blockings(each, facts, request):
            yield from _candidates(blocking, tiles, facts, request, swap, stores)


def _candidates(
    blocking: Blocking, tiles: int, facts: Facts, request: Request, swap: str, stores: _Stores
) -> Iterator[Candidate | Rejection]:
    shape: Knobs = {
        "tile": blocking.tile,
        "consumers": blocking.consumers,
        "pingpong": YES_NO[blocking.pingpong],
        "cluster": blocking.cluster,
        **({"across": blocking.across} if blocking.across > 1 else {}),
        "resident": blocking.resident,
        "swap": swap,
        **blocking.wiring.knobs,
    }
    if reason := blocking.refusal():
        yield Rejection(shape, reason)
        return
    form, steps = blocking.wiring.form, ceil_div(facts.k, blocking.tile[2])
    may_join = "tile" not in request.pins and request.pins.get("cluster") != 1
    for combine in request.options("combine", _COMBINES[: 1 + may_join]):
        if combine == "launch":
            stays_whole = form.epilogue.sinks or (blocking.resident > 1 and steps < _LONG_SUM)
            splits = [1] if stays_whole else _splits(tiles, steps, facts.target, blocking.sharers)
        else:
            splits = [] if form.epilogue.sinks else _joined_splits(tiles, steps, facts.target, blocking.resident)
            if splits and replace(blocking, joined=2).refusal():
                splits = []
        for parts in request.options("split", splits):
            joined = replace(blocking, joined=parts) if combine == "cluster" else blocking
            yield from _staged(joined, tiles, parts, facts, request, {**shape, "combine": combine}, stores)


def _staged(
    blocking: Blocking, tiles: int, parts: int, facts: Facts, request: Request, shape: Knobs, stores: _Stores
) -> Iterator[Candidate | Rejection]:
    form, available, stored_parts = blocking.wiring.form, blocking.room(facts.target), parts // blocking.joined
    store = stores(blocking.columns, stored_parts)
    unfit = sinks_refusal(form, facts, blocking.tile[1], parts, swapped=shape["swap"] == "yes")
    if form.groups and not form.ragged and stored_parts > 1:
        unfit = "only a cluster adds up parts for rows that are not sorted by group"
    unfit = unfit or (blocking.refusal() if blocking.joined > 1 else None)
    # A block that has only one tile, and a small one, is bound by how much it can have in flight.
    steps = ceil_div(facts.k, blocking.tile[2] * parts)
    deepest = max(_STAGES, min(steps, 2 * _STAGES)) if tiles * parts <= facts.target.sm_count else _STAGES
    fixed, one = (blocking.least_layout(stages, store).bytes for stages in (0, 1))
    most = max(2, min(deepest, (available - fixed) // (one - fixed)))
    # Narrow slabs need more than two, or else the epilogue waits for each store.
    ample = most - (available - fixed - most * (one - fixed) < blocking.wanted_slab_bytes(store) and most > _FEW_STAGES)
    for stages in request.options("stages", sorted({ample, min(most, _STAGES), most})):
        knobs: Knobs = {**shape, "stages": stages, "split": parts}
        needed = fixed + stages * (one - fixed)
        if unfit:
            yield Rejection(knobs, unfit)
        elif stages < 2:
            yield Rejection(knobs, "its ring has at least 2 stages")
        elif needed > available:
            yield Rejection(knobs, f"it needs {needed} bytes of shared memory, and there are {available}")
        elif blocking.joined > 1 and blocking.joined_bytes > blocking.least_layout(stages, store).first_slab:
            yield Rejection(knobs, "its ring is too small for the sums that the other blocks send")
        else:
            yield cost.candidate(
                "im2col" if blocking.wiring.windows else "wgmma",
                knobs,
                terms_of(blocking, facts, store, stages, parts, tiles),
                functools.partial(lower, blocking, facts, store, stages, parts),
            )


_COMBINES = ("launch", "cluster")
_KNOBS: dict[str, KnobKind] = {
    "tile": 3,
    "consumers": 1,
    "cluster": 1,
    "across": 1,
    "stages": 1,
    "split": 1,
    "resident": 1,
    "combine": _COMBINES,
}
ENGINE = Engine(
    "wgmma",
    {**_KNOBS, "pingpong": YES_NO, "swap": YES_NO, "gather": YES_NO, "loader": (*LOADERS, *QUANTISED_LOADERS)},
    _propose,
    frozenset({"wgmma"}),
)
