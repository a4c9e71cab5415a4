"""The general engines: tiles go through a ring in shared memory to a matrix instruction, or to FMA.

They take any layout, alignment and operand expression in one launch, on every target.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.expression import convert
from kgen.engines import cost
from kgen.engines.contraction.epilogue import Finisher, finisher
from kgen.engines.contraction.facts import Facts, begin, facts_of
from kgen.engines.contraction.grid import Grid, grid_of, grouped_grid, power_of_two
from kgen.engines.contraction.multipliers import Multiplier, fma_multiplier, matrix_multipliers
from kgen.engines.contraction.operand_tiles import OperandTile, operand_tile, turned_tile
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
from kgen.engines.schedule import Candidate, Engine, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.loops import extent_of
from kgen.symbolic import ceil_div
from kgen.tables.dtypes import F64, TF32
from kgen.tables.matrix import INSTRUCTIONS, MatrixInstruction, engines_of
from kgen.tables.targets import Target

Triple = tuple[int, int, int]  # along m, n and k
_SIDES = (16, 32, 64, 128)
_LARGE_FMA_TILES = ((128, 256, 16), (256, 128, 16))
_FINER_F64_TILES = ((96, 64, 16), (96, 128, 16))  # for a fuller last wave
_HOT_BYTES = 32 << 10  # of an operand that stays in L1
_FULL_SHARE = 64  # sums in a thread, from which FMA is bound by its own rate


@dataclass(frozen=True)
class _Blocking:
    multiplier: Multiplier
    tile: Triple
    warps: Triple
    threads: int
    a: OperandTile
    b: OperandTile
    room: int  # the shared memory that a block may take and still leave enough for a second

    @property
    def warp_tile(self) -> Triple:
        m, n, k = (side // count for side, count in zip(self.tile, self.warps, strict=True))
        return m, n, k

    @property
    def is_lean(self) -> bool:
        """f32 FMA on tiles that lie along their rows, with nothing to compute on the way in."""
        form, tiles = self.multiplier.form, (self.a, self.b)
        return (
            self.multiplier.instruction is None
            and all(x.element_bytes == 4 and not x.lies_along_k and (x.copied or x.turned) for x in tiles)
            and not any(access.guards for access in form.accesses)
        )

    def runs_ahead(self, stages: int) -> bool:
        """Whether a warp loads the next step's first fragments before it ends this one, and so never runs dry.

        f64 needs that: its sums leave no room for a second block to fill the pause. A k of several loops takes the
        registers for its addresses.
        """
        op, is_plain = self.multiplier.instruction, self.a.copied and self.b.copied and len(self.multiplier.form.k) == 1
        return op is not None and op.a_type == F64 and is_plain and stages > 2 and self.warp_tile[2] > op.k

    @property
    def blocks_promised(self) -> int:
        """Left alone, the compiler takes a few registers more than a second block leaves."""
        return 2 if self.is_lean and self.threads == 256 and self.registers <= 116 else 1

    @property
    def registers(self) -> int:
        (m, n, k), lanes = self.warp_tile, self.threads // math.prod(self.warps)
        sums = m * n // lanes * self.multiplier.form.accumulator.bytes // 4
        granule_m, granule_n, granule_k = self.multiplier.granule
        if self.is_lean:
            return int(20 + sums + 1.5 * (m / granule_m + n / granule_n) + self.a.registers + self.b.registers)
        if op := self.multiplier.instruction:
            held = (m / op.m * op.a.count + n / op.n * op.b.count) * self.multiplier.repeats(k)
            sums += len(self.multiplier.unsigned) * max(m, n) // op.m * op.d.count
        else:
            held = (m / granule_m + n / granule_n) * granule_k
        in_flight = self.a.registers + self.b.registers
        return int(
            32 + sums + held * max(1 if self.multiplier.instruction else 4, self.a.element_bytes) / 4 + in_flight
        )

    @functools.cached_property
    def shared_sums(self) -> tuple[int, int]:
        """How many rows of sums are in shared memory at a time, and their pitch."""
        (m, n, _), warps_m = self.tile, self.warps[0]
        heights = [m // passes for passes in range(1, warps_m + 1) if warps_m % passes == 0]
        options = list(itertools.product(heights, (sums_pitch(n), n)))
        return next((option for option in options if self._shared_sums_bytes(*option) <= self.room), options[-1])

    def _shared_sums_bytes(self, rows: int, pitch: int) -> int:
        return self.warps[2] * rows * pitch * self.multiplier.form.accumulator.bytes

    def shared_bytes(self, stages: int) -> int:
        return max(self._shared_sums_bytes(*self.shared_sums), stages * (self.a.bytes + self.b.bytes))


def _tiles(facts: Facts, multiplier: Multiplier) -> list[Triple]:
    granule_m, granule_n, granule_k = multiplier.preferred
    sides_m, sides_n = (
        sorted({max(granule, min(side, max(16, power_of_two(extent)))) for side in _SIDES})
        for extent, granule in ((facts.m, granule_m), (facts.n, granule_n))
    )
    # Where there are tiles to spare, small ones only read the operands more often.
    least = min(64 * 64, sides_m[-1] * sides_n[-1], facts.batch * facts.m * facts.n // (4 * facts.target.sm_count)) // 2
    size, tiles = multiplier.form.a.dtype.bytes, []
    for m, n in itertools.product(sides_m, sides_n):
        depths = (64, 128) if m * n > 64 * 64 else (64, 128, 256) if m * n > 32 * 32 else (128, 256, 512)
        depths = (128, 256) if size == 8 and multiplier.instruction else depths
        ks = {max(granule_k, min(depth // size, power_of_two(facts.k))) for depth in depths}
        tiles += [(m, n, k) for k in sorted(ks) if m * n >= least]
    if multiplier.instruction and size == 8 and least >= 64 * 32:
        tiles += [tile for tile in _FINER_F64_TILES if tile[0] < facts.m and tile[1] < facts.n]
    if multiplier.instruction is None and size == 4 and least >= 64 * 32 and facts.k > 64:
        tiles += [tile for tile in _LARGE_FMA_TILES if tile[0] < 2 * facts.m and tile[1] < 2 * facts.n]
    return tiles


def _warp_grids(facts: Facts, multiplier: Multiplier, tile: Triple) -> list[Triple]:
    """For blocks of up to 8 warps: cut the tile's longer side while that leaves a warp enough, and then cut k."""
    grids: list[Triple] = []
    warps, part = [1, 1, 1], list(tile)
    smallest = 16 * facts.target.lanes
    while True:
        if math.prod(warps) * facts.target.lanes >= 64 or not grids:
            grids.append((warps[0], warps[1], warps[2]))
        axes = sorted((0, 1), key=lambda axis: -part[axis])
        axes = [*axes, 2] if part[0] * part[1] > smallest else [2, *axes]
        axis = next((x for x in axes if part[x] % (2 * multiplier.preferred[x]) == 0), None)
        if axis is None or math.prod(warps) == 8:
            return grids[-3:] if tile[0] * tile[1] <= 32 * 64 else grids[-2:]
        warps[axis], part[axis] = warps[axis] * 2, part[axis] // 2


def _operand_tile(facts: Facts, multiplier: Multiplier, tile: Triple, warps: Triple, side: int) -> OperandTile:
    operand, layout = ((multiplier.form.a, facts.a), (multiplier.form.b, facts.b))[side]
    target, shape = facts.target, (tile[side], tile[2])
    threads, sums = math.prod(warps) * target.lanes, tile[0] * tile[1] // (warps[0] * warps[1] * target.lanes)
    turns = multiplier.instruction is None and target.has("cp_async") and sums >= _FULL_SHARE
    turned = turned_tile(operand, layout, shape, threads, copied=sums == _FULL_SHARE) if turns else None
    warp_shape = (tile[side] // warps[side], tile[2] // warps[2])
    return turned or operand_tile(target, multiplier, operand, layout, shape, warp_shape, threads)


def _blockings(facts: Facts, multiplier: Multiplier, request: Request) -> Iterator[_Blocking | Rejection]:
    granule, target = multiplier.granule, facts.target
    for tile in request.options("tile", _tiles(facts, multiplier)):
        for warps in request.options("warps", _warp_grids(facts, multiplier, tile)):
            knobs, threads = {"tile": tile, "warps": warps}, math.prod(warps) * facts.target.lanes
            if threads > 1024 or any(
                side % (count * unit) for side, count, unit in zip(tile, warps, granule, strict=True)
            ):
                unit = "x".join(map(str, granule))
                yield Rejection(
                    knobs, f"each warp takes a multiple of {unit} of the tile, and a block has at most 1024 threads"
                )
                continue
            a, b = (_operand_tile(facts, multiplier, tile, warps, side) for side in (0, 1))
            blocking = _Blocking(multiplier, tile, warps, threads, a, b, target.shared_bytes // 2)
            if blocking.registers > min(target.thread_registers - 40, target.sm_registers // threads):
                yield Rejection(knobs, "a warp's share of the tile does not fit its registers")
            else:
                yield blocking


def _stage_counts(facts: Facts, blocking: _Blocking, steps: int, request: Request) -> list[int]:
    if steps <= 1:
        return [1]
    # Loads through registers are only ever one step ahead.
    wanted = (
        min(steps + 1, 4 if blocking.tile[0] * blocking.tile[1] <= 64 * 64 else 3)
        if blocking.a.copied or blocking.b.copied
        else 2
    )
    fewest = 1 if "tile" in request.pins else 2  # with one stage, loading and multiplying take turns
    most = next((x for x in range(wanted, 1, -1) if blocking.shared_bytes(x) <= facts.target.shared_bytes), fewest)
    makes_room = most > 3 and blocking.shared_bytes(most - 1) <= blocking.room < blocking.shared_bytes(most)
    return [most, most - 1] if makes_room else [most]


def _has_exact_instruction(form: Contraction, target: Target) -> bool:
    found = (multiplier.instruction for engine in _MATRIX for multiplier in matrix_multipliers(form, target, engine))
    return any(op and op.a_type != TF32 for op in found)


def _propose(engine: str, form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    target = request.target
    multipliers = [fma_multiplier(form, target)] if engine == "fma" else matrix_multipliers(form, target, engine)
    if not multipliers:
        why = (
            "`math fma` forbids it"
            if "fma" in form.math
            else f"{target.name} has no such instruction for {form.a.dtype}"
        )
        yield Rejection({}, why, matters=engine in engines_of(target))
    elif engine == "fma" and not {"engine", "tile"} & set(request.pins) and _has_exact_instruction(form, target):
        yield Rejection({}, "a matrix instruction takes these types")
        return
    facts = facts_of(form, request)
    for multiplier in multipliers:
        for blocking in _blockings(facts, multiplier, request):
            yield from [blocking] if isinstance(blocking, Rejection) else _candidates(engine, facts, blocking, request)


def _candidates(engine: str, facts: Facts, blocking: _Blocking, request: Request) -> Iterator[Candidate | Rejection]:
    target, (block_m, block_n, block_k), registers = facts.target, blocking.tile, blocking.registers
    tiles, steps = facts.tiles(block_m, block_n), ceil_div(facts.k, block_k)
    typical = cost.resident_blocks(target, blocking.threads, blocking.shared_bytes(3), registers)
    for split in splits(request, tiles, steps, min(typical, 3)):
        for stages in request.options("stages", _stage_counts(facts, blocking, ceil_div(steps, split.total), request)):
            knobs = {
                "tile": blocking.tile,
                "warps": blocking.warps,
                "stages": stages,
                "split": split.total,
                "cluster": split.cluster,
            }
            shared_bytes = blocking.shared_bytes(stages)
            if shared_bytes > target.shared_bytes:
                yield Rejection(
                    knobs, f"it needs {shared_bytes} bytes of shared memory, and there are {target.shared_bytes}"
                )
            elif reason := split.refusal(target):
                yield Rejection(knobs, reason)
            else:
                resident = cost.resident_blocks(target, blocking.threads, shared_bytes, registers)
                terms = _terms(facts, blocking, stages, split, tiles, resident)
                lower = functools.partial(_lower, engine, facts, blocking, stages, split)
                yield cost.candidate(_model(blocking.multiplier.instruction), knobs, terms, lower)


def _model(op: MatrixInstruction | None) -> str:
    """f64 instructions are so slow that nearly all else hides behind them, so they have weights of their own."""
    return "fma" if op is None else "matrix_f64" if op.a_type == F64 else "matrix"


def _terms(facts: Facts, blocking: _Blocking, stages: int, split: Split, tiles: int, resident: int) -> dict[str, float]:
    target, multiplier, operands = facts.target, blocking.multiplier, (blocking.a, blocking.b)
    (block_m, block_n, block_k), (m, n, k), warps = blocking.tile, blocking.warp_tile, math.prod(blocking.warps)
    steps, blocks = ceil_div(facts.k, block_k * split.total), tiles * split.total
    per_sm, waves = (ceil_div(blocks, cost.usable_sms(target, split.cluster) * each) for each in (1, resident))
    if op := multiplier.instruction:
        slow = [1 if x.k_major or x.element_bytes in (2, 8) else 16 // x.element_bytes for x in operands]
        fragments = (m * slow[0] + n * slow[1]) * k * blocking.a.element_bytes / 512
        multiplying = m * n * k / (op.m * op.n * op.k) + fragments * (5 if op.a_type == TF32 else 1)
    else:
        fragments = (m / multiplier.granule[0] + n / multiplier.granule[1]) * k / 4
        multiplying = m * n * k / target.lanes + fragments
    loading = sum(x.loads * (5 if x.copied else 7) for x in operands)
    laid = ((blocking.a, facts.a), (blocking.b, facts.b))
    addressing = sum(x.loads * (lies.address_ops + x.width * lies.value_ops) for x, lies in laid)
    pieces = block_m * block_n / blocking.threads / split.cluster
    ending = m * n / target.lanes + pieces * (facts.epilogue_ops + (12 + blocking.warps[2]) / facts.out_width) + 80
    ahead = max(1, stages - 1) if all(x.copied for x in operands) else 1
    read = facts.tile_bytes(block_m, block_n) * tiles
    sides = ((multiplier.form.a, block_m), (multiplier.form.b, block_n))
    converted = sum(rows * block_k for operand, rows in sides if operand.plain is None)
    per_cycle, ending_us = per_sm / cost.CYCLES_PER_US, ending * max(1, warps / 4) / cost.CYCLES_PER_US
    address_ops = facts.a.address_ops + facts.b.address_ops
    multiply_us = per_cycle * steps * block_m * block_n * block_k / multiplier.macs_per_cycle
    return {
        "launch": 1.6,
        "along_k": multiply_us / 10 * sum(x.lies_along_k for x in operands) * (op is None),
        "cluster": 0.5 * (split.cluster > 1),
        "cluster_size": split.cluster / 20 * (split.cluster > 1),
        "first_step": (loading + multiplying) * max(1, warps / 4) / cost.CYCLES_PER_US,
        "last_step": ending_us,
        "bare_ends": ending_us * per_sm / max(1, min(per_sm, resident)),  # that no other block's steps hide
        "lone_stores": (facts.out_width == 1) * per_sm * block_m * block_n / 1e4,
        "filling": stages * sum(x.loads for x in operands) * (5 + address_ops / 4) / cost.CYCLES_PER_US,
        "addressing": per_cycle * warps / 4 * steps * addressing,
        "converting": per_cycle * steps * converted / 32,
        "lone_loads": per_cycle * warps * steps * sum(x.loads**2 / 16 for x, lies in laid if lies.width == 1),
        "short_runs": facts.both_short_runs_us(blocking.tile),
        "latency_bound": waves * (steps / ahead) * 0.7,
        "waves_bound": waves * 1.0,
        "thread_bound": waves * (steps * (loading + multiplying + 30) + ending) * 2 / cost.CYCLES_PER_US,
        "issue_bound": per_cycle * warps / 4 * (steps * (loading + multiplying + 15) + ending),
        "multiply_bound": multiply_us,
        "shared_bound": per_cycle * warps * (steps * (4 * fragments + 2 * sum(x.loads for x in operands)) + m * n / 8),
        "cache_bound": read / min(max(blocks, 1), target.sm_count) / 45e3,
        "memory_bound": facts.total_bytes / target.bytes_per_us,
        **combine_terms(facts, split.parts),
    }


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "contraction/tiled.j2"
    grid: Grid
    blocking: _Blocking
    stages: int
    copies: bool  # some operand comes by cp.async
    runs_ahead: bool
    one_pass: bool  # shared memory holds all of the sums at once
    op: MatrixInstruction | None
    mma: str | None
    operands: list[tuple[MatrixReader, OperandTile]]
    widened: list[str]  # an element `x` of each operand, as a sum
    steps: str
    ragged: str | None
    length: str  # of k, where that is ragged
    finisher: Finisher
    sums: SharedSums


def _lower(engine: str, facts: Facts, blocking: _Blocking, stages: int, split: Split, draft: Draft) -> None:
    form, instruction = blocking.multiplier.form, blocking.multiplier.instruction
    block_m, block_n, block_k = blocking.tile
    begin(draft, form, engine, blocking.tile, split.total * stages + 1)
    sums = destination(draft, form, split.parts)
    params = draft.params([*form.accesses, *sums.accesses])
    grid = (
        grouped_grid(draft, params, form, block_m, block_n, split.parts)
        if form.groups
        else grid_of(params, form, block_m, block_n, split.parts)
    )
    widths, copied = (blocking.a.width, blocking.b.width), (blocking.a.copied, blocking.b.copied)
    # Two operands of bytes, widened for want of an instruction, keep the loop that their costs were fitted on.
    holds = any(operand.value.dtype.bits != 8 for operand in (form.a, form.b))
    a, b = readers(draft, params, form, (facts.a, facts.b), widths, copied, holds)
    if facts.tiles(block_m, block_n) > facts.target.sm_count:
        a, b = (replace(x, is_hot=layout.total_bytes <= _HOT_BYTES) for x, layout in ((a, facts.a), (b, facts.b)))
    (rows, pitch), width = blocking.shared_sums, min(store_width(form, facts, split.parts), block_n & -block_n)
    code = _Code(
        grid=grid,
        blocking=blocking,
        # The promise was measured on Hopper. Other chips' compilers need more registers, and spill to keep it.
        resident_blocks=blocking.blocks_promised if facts.target.name == "sm_90a" else 1,
        stages=stages,
        copies=any(copied),
        runs_ahead=blocking.runs_ahead(stages),
        one_pass=rows == block_m,
        op=instruction,
        mma=draft.instruction("multiply_add", instruction) if instruction else None,
        operands=[(a, blocking.a), (b, blocking.b)],
        widened=[convert("x", operand.dtype, form.accumulator) for operand in (form.a, form.b)],
        steps="" if form.ragged == "k" else params.count("steps", split.steps(form, block_k)),
        ragged=form.ragged,
        length=params.count("k", extent_of(form.k)) if form.ragged == "k" else "",
        finisher=(ending := finisher(draft, params, sums, width)),
        sums=shared_sums(draft.target, ending, blocking.warps[2], pitch, rows),
    )
    draft.launch(
        engine,
        code,
        params,
        blocks=grid.tiles * split.cluster,
        threads=blocking.threads,
        shared_bytes=blocking.shared_bytes(stages),
        cluster=split.cluster,
    )
    combine(draft, form, sums, split.parts)


_MATRIX = tuple(dict.fromkeys(row.engine for row in INSTRUCTIONS))
ENGINES = tuple(
    Engine(name, {"tile": 3, "warps": 3, "stages": 1, "split": 1, "cluster": 1}, functools.partial(_propose, name))
    for name in (*_MATRIX, "fma")
)
