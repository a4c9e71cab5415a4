"""Attention on any target's warp-wide matrix instruction, or on FMA. It also decodes, with the keys split."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from kgen.engines import cost
from kgen.engines.attention.facts import Facts, begin, facts_of
from kgen.engines.attention.loads import Load, copy_conditions, load, sharing_conditions
from kgen.engines.attention.lowering import AttentionCode, Shared
from kgen.engines.attention.split import MOST_PARTS, splits_of
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.schedule import Answers, Engine, Knobs, Rejection, Request
from kgen.normal.attention import Attention
from kgen.normal.loops import Loop, extent_of
from kgen.symbolic import ceil_div, lift, round_up
from kgen.tables.dtypes import F8E4M3, F8E5M2, DType
from kgen.tables.matrix import MatrixInstruction, instructions_for

_UNIT = 16  # a warp multiplies this many rows by this many columns at a time
_SIDES = (16, 32, 64, 128)
_PADDING_BYTES = 16  # after each line in shared memory, which spreads a column over the banks
_MOST_SUM_REGISTERS = 160
_LATENCY_US = 0.3  # that a load leaves a block idle


@dataclass(frozen=True)
class _Product:
    dtype: DType  # that is multiplied
    op: MatrixInstruction | None  # None: FMA
    held: DType  # of k or v in shared memory. fp8 is copied there as it is, and widened on its way out.
    call: str = ""


def _product(form: Attention, name: str, request: Request) -> _Product:
    operand, target = getattr(form, name), request.target
    dtype, own = operand.dtype, operand.value.dtype
    ops = [] if "fma" in form.math else instructions_for(target, dtype, dtype)
    if not ops:
        return _Product(form.accumulator, None, form.accumulator)
    widens = own in (F8E4M3, F8E5M2) and dtype.bits == 16 and target.converts(own)
    return _Product(dtype, ops[0], own if widens and request.holds(copy_conditions(form, name, own, target)) else dtype)


@dataclass(frozen=True)
class _Blocking:
    form: Attention
    facts: Facts
    score: _Product
    mix: _Product
    copies: bool  # k and v go to shared memory without passing through registers
    can_share: bool  # v is a part of k
    rows: int
    keys: int
    warps: int
    head: tuple[int, int]  # the channels of k, and of v, that are held at once
    stages: int

    @property
    def threads(self) -> int:
        return self.warps * self.facts.target.lanes

    @property
    def grid(self) -> tuple[int, int]:
        """Of warps, down and across."""
        down = min(self.rows // _UNIT, 2 if self.warps < 8 else 4, self.warps)
        return down, self.warps // down

    @property
    def slices(self) -> int:
        return math.gcd(max(1, self.grid[1] * _UNIT // self.keys), self.head[0] // _UNIT)

    @property
    def chunked(self) -> bool:
        return self.head[0] < self.facts.d

    @property
    def shares(self) -> bool:
        return self.can_share and not self.chunked and self.facts.e <= self.head[1] <= self.head[0]

    @property
    def sum_registers(self) -> int:
        units = sum(ceil_div(side // _UNIT, self.grid[1]) for side in (self.keys, self.head[1]))
        sums = units * self.rows // self.grid[0] * _UNIT // self.facts.target.lanes
        return sums * self.form.accumulator.bytes // 4

    @functools.cached_property
    def layout(self) -> tuple[dict[str, tuple[int, int]], int, int]:
        """Each tile's start and pitch; the bytes of a stage; and all bytes."""
        (depth, width), sum_bytes = self.head, self.form.accumulator.bytes
        tiles = {
            "q": (self.rows, depth * self.score.dtype.bytes),
            "scores": (self.rows * self.slices, self.keys * sum_bytes),
            "weights": (self.rows, self.keys * self.mix.dtype.bytes),
            "notes": (self.rows, 0),
            "k": (self.keys, depth * self.score.held.bytes),
            **({} if self.shares else {"v": (self.keys, width * self.mix.held.bytes)}),
        }
        places, end = {}, 0
        for name, (lines, line_bytes) in tiles.items():
            places[name] = end, line_bytes + _PADDING_BYTES
            end += lines * places[name][1]
        stage_bytes = end - places["k"][0]
        return {"v": places["k"]} | places, stage_bytes, end + (self.stages - 1) * stage_bytes

    @property
    def resident(self) -> int:
        registers = min(self.facts.target.thread_registers, round_up(self.sum_registers + 88, 8))
        return cost.resident_blocks(self.facts.target, self.threads, self.layout[2], registers)

    @property
    def tiles(self) -> int:
        return self.facts.batch * ceil_div(self.facts.m, self.rows) * ceil_div(self.facts.e, self.head[1])

    def refusal(self) -> str | None:
        target, lanes = self.facts.target, self.threads // self.rows
        if self.rows not in _SIDES or self.keys not in _SIDES or self.warps not in (1, 2, 4, 8):
            return "its tile's sides are 16, 32, 64 or 128, and it has 1, 2, 4 or 8 warps"
        if not 1 <= lanes <= min(target.lanes, self.keys // 2) or self.keys // lanes > 32:
            return "each thread takes 2 to 32 of a row's scores"
        if any(side % _UNIT for side in self.head) or (self.chunked and self.stages > 1):
            return "its channels are multiples of 16, and more than one stage needs all those of k"
        if self.sum_registers > _MOST_SUM_REGISTERS:
            return "its sums do not fit the registers"
        if self.layout[2] > target.shared_bytes:
            return f"it needs {self.layout[2]} bytes of shared memory, and there are {target.shared_bytes}"
        return None


@dataclass(frozen=True, kw_only=True)
class _Code(KernelCode, AttentionCode):
    template = "attention/portable.j2"
    tile: tuple[int, int]
    head: tuple[int, int]
    warps: tuple[int, int]
    slices: int
    stages: int
    chunked: bool
    places: dict[str, tuple[int, int]]
    stage_bytes: int
    tile_lines: list[str]
    loads: list[Load]
    score: _Product
    mix: _Product


def _propose(form: Attention, request: Request) -> Answers:
    facts, target = facts_of(form, request), request.target
    if not all((facts.batch, facts.m, facts.n, facts.d, facts.e)):
        yield Rejection({}, "a tensor is empty")
        return
    score, mix = _product(form, "k", request), _product(form, "v", request)
    copies = all(request.holds(copy_conditions(form, name, x.held, target)) for name, x in (("k", score), ("v", mix)))
    can_share = score.held == mix.held and request.holds(sharing_conditions(form))
    whole = round_up(facts.d, _UNIT), round_up(facts.e, _UNIT)
    heights = [side for side in _SIDES if side < 2 * facts.m or side == _UNIT][-3:]
    widths = [side for side in _SIDES if side < 2 * facts.n or side == _UNIT]
    # A head is cut up only if no tile holds it whole.
    for head in request.options("channels", dict.fromkeys([whole, (min(whole[0], 64), min(whole[1], 128))])):
        fits = False
        for tile, warps, stages in itertools.product(
            request.options("tile", list(itertools.product(heights, widths))),
            request.options("warps", (128 // target.lanes, 256 // target.lanes)),
            request.options("stages", (1, 2, 3, 4) if copies else (1,)),
        ):
            blocking = _Blocking(form, facts, score, mix, copies, can_share, tile[0], tile[1], warps, head, stages)
            knobs: Knobs = {"tile": tile, "channels": head, "warps": warps, "stages": stages}
            if reason := blocking.refusal():
                yield Rejection(knobs, reason)
                continue
            fits = True
            for parts in request.options("split", splits_of(facts, blocking.tiles, tile[1], (1, 2, blocking.resident))):
                if parts > MOST_PARTS:
                    yield Rejection(knobs, f"its split is at most {MOST_PARTS}")
                    continue
                lower = functools.partial(_lower, blocking, parts)
                yield cost.guess("flash_portable", {**knobs, "split": parts}, _terms(blocking, parts), lower)
        if fits:
            return


def _terms(blocking: _Blocking, parts: int) -> dict[str, float]:
    """The numbers were fitted to timings on an H200."""
    facts, target, rows, keys = blocking.facts, blocking.facts.target, blocking.rows, blocking.keys
    depth, width = round_up(facts.d, blocking.head[0]), blocking.head[1]
    blocks, steps = blocking.tiles * parts, facts.steps(rows, keys, parts)
    per_sm = ceil_div(blocks, target.sm_count)

    def multiply_us(product: _Product, channels: int) -> float:
        is_narrow = product.op and product.dtype.bits == 16
        rate = (
            0.6 * target.tensor_flops_per_us if is_narrow else 0.4 * target.fma_flops_per_us * 4 / product.dtype.bytes
        )
        return 2 * rows * keys * channels * target.sm_count / rate

    # An SM's time for a step: the products, the bytes through shared memory, and the other instructions.
    (down, across), loaded = blocking.grid, keys * (depth + width * (not blocking.shares))
    staged = 2 * (loaded + keys * (depth + width) * down + rows * (depth + keys) * across) + 12 * rows * keys
    issued = rows * keys * (10 + facts.logit_work) + loaded * (1 if blocking.copies else 5) + 100 * blocking.threads
    work_us = multiply_us(blocking.score, depth) + multiply_us(blocking.mix, width)
    work_us += (0.1 * staged + 2.2 * issued) / 128 / cost.CYCLES_PER_US
    # A block's own time for a step, in which it waits for barriers, and for loads that it has not begun early enough.
    alone_us = work_us * (0.65 + 1.7 / blocking.warps) + 0.07
    loading_us = depth // blocking.head[0] * (1 if blocking.copies else 2) * _LATENCY_US
    loading_us += loaded * target.sm_count / target.bytes_per_us
    step_us = max(alone_us, (alone_us + loading_us) / blocking.stages)
    return {
        **facts.fixed_terms(parts),
        "memory_bound": 1.08 * facts.moved_us(min(blocks, target.sm_count)),
        "work_bound": per_sm * steps * work_us,
        "latency_bound": ceil_div(per_sm, blocking.resident) * (steps * step_us + _LATENCY_US),
    }


def _lower(blocking: _Blocking, parts: int, draft: Draft) -> None:
    form, (depth, width), rows, keys = blocking.form, blocking.head, blocking.rows, blocking.keys
    begin(draft, form, "flash_portable", (rows, keys), blocking.head, parts * blocking.stages + 1)
    draft.require([] if blocking.chunked else [extent_of(form.d).at_most(depth)])
    draft.require([*sharing_conditions(form), extent_of(form.e).at_most(width)] if blocking.shares else [])
    shared = Shared.begin(draft, form, (rows, keys), parts)
    writer = shared.writer
    counts = lift(parts), extent_of(form.batch), ceil_div(extent_of(form.e), width), ceil_div(extent_of(form.m), rows)
    loops = tuple(map(Loop, counts))
    indices = writer.indices(block=loops)
    part, batch, e, m = map(indices.name, loops)
    if blocking.facts.kept[-1] > blocking.facts.kept[0]:
        m = f"({writer.params.count('m_tiles', counts[3])} - 1 - {m})"  # the longest rows first
    score, mix = (
        replace(x, call=draft.instruction("multiply_add", x.op)) if x.op else x for x in (blocking.score, blocking.mix)
    )
    loads = [load(writer, "q", score.dtype, rows, depth), load(writer, "k", score.held, keys, depth)]
    places, stage_bytes, shared_bytes = blocking.layout
    code = _Code(
        resident_blocks=min(blocking.resident, 4),
        tile=(rows, keys),
        head=blocking.head,
        warps=blocking.grid,
        slices=blocking.slices,
        stages=blocking.stages,
        chunked=blocking.chunked,
        places=places,
        stage_bytes=stage_bytes,
        tile_lines=[*indices.split("block"), f"const Tile tile = {{{part}, {batch}, {m} * BM, {e} * WIDTH}};"],
        loads=loads if blocking.shares else [*loads, load(writer, "v", mix.held, keys, width)],
        score=score,
        mix=mix,
        **vars(shared.code()),
    )
    blocks, threads = extent_of(loops), blocking.threads
    draft.launch("flash_portable", code, writer.params, blocks=blocks, threads=threads, shared_bytes=shared_bytes)
    shared.end()


ENGINE = Engine("flash_portable", {"tile": 2, "channels": 2, "warps": 1, "stages": 1, "split": 1}, _propose)
