"""Attention on any target's warp-wide matrix instruction, or on FMA. It also decodes, with the keys split."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from kgen.engines import cost
from kgen.engines.attention.facts import begin, facts_of
from kgen.engines.attention.loads import copy_conditions, load, sharing_conditions
from kgen.engines.attention.lowering import AttentionCode, Shared
from kgen.engines.attention.split import MOST_PARTS, splits_of
from kgen.engines.attention.staging import (
    KNOBS,
    LATENCY_US,
    SIDES,
    UNIT,
    Multiplier,
    Places,
    Staged,
    StagedCode,
    tile_of,
)
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Engine, Knobs, Rejection, Request
from kgen.normal.attention import Attention
from kgen.normal.loops import extent_of
from kgen.symbolic import ceil_div, round_up
from kgen.tables.dtypes import F8E4M3, F8E5M2
from kgen.tables.matrix import instructions_for


def _product(form: Attention, name: str, request: Request) -> Multiplier:
    operand, target = getattr(form, name), request.target
    dtype, own = operand.dtype, operand.value.dtype
    ops = [] if "fma" in form.math else instructions_for(target, dtype, dtype)
    if not ops:
        return Multiplier(form.accumulator, None, form.accumulator)
    widens = own in (F8E4M3, F8E5M2) and dtype.bits == 16 and target.converts(own)
    return Multiplier(
        dtype, ops[0], own if widens and request.holds(copy_conditions(form, name, own, target)) else dtype
    )


@dataclass(frozen=True)
class _Blocking(Staged):
    form: Attention
    score: Multiplier
    mix: Multiplier
    can_share: bool  # v is a part of k

    @property
    def slices(self) -> int:
        return math.gcd(max(1, self.grid[1] * UNIT // self.keys), self.head[0] // UNIT)

    @property
    def chunked(self) -> bool:
        return self.head[0] < self.facts.d

    @property
    def shares(self) -> bool:
        return self.can_share and not self.chunked and self.facts.e <= self.head[1] <= self.head[0]

    @property
    def sum_registers(self) -> int:
        return self.registers_for([self.keys, self.head[1]], self.form.accumulator)

    @functools.cached_property
    def layout(self) -> tuple[Places, int, int]:
        depth, width = self.head
        tiles = {
            "q": (self.rows, depth * self.score.dtype.bytes),
            "scores": (self.rows * self.slices, self.keys * self.form.accumulator.bytes),
            "weights": (self.rows, self.keys * self.mix.dtype.bytes),
            "notes": (self.rows, 0),
            "k": (self.keys, depth * self.score.held.bytes),
            **({} if self.shares else {"v": (self.keys, width * self.mix.held.bytes)}),
        }
        places, stage_bytes, all_bytes = self.laid_out(tiles)
        return {"v": places["k"]} | places, stage_bytes, all_bytes

    @property
    def tiles(self) -> int:
        return self.facts.batch * ceil_div(self.facts.m, self.rows) * ceil_div(self.facts.e, self.head[1])

    def refusal(self) -> str | None:
        lanes = self.threads // self.rows
        if self.is_on_menu and not (
            1 <= lanes <= min(self.facts.target.lanes, self.keys // 2) and self.keys <= 32 * lanes
        ):
            return "each thread takes 2 to 32 of a row's scores"
        return super().refusal()


@dataclass(frozen=True, kw_only=True)
class _Code(StagedCode, AttentionCode):
    template = "attention/portable.j2"
    slices: int


def _propose(form: Attention, request: Request) -> Answers:
    facts, target = facts_of(form, request), request.target
    if not all((facts.batch, facts.m, facts.n, facts.d, facts.e)):
        yield Rejection({}, "a tensor is empty")
        return
    score, mix = _product(form, "k", request), _product(form, "v", request)
    copies = all(request.holds(copy_conditions(form, name, x.held, target)) for name, x in (("k", score), ("v", mix)))
    can_share = score.held == mix.held and request.holds(sharing_conditions(form))
    whole = round_up(facts.d, UNIT), round_up(facts.e, UNIT)
    heights = [side for side in SIDES if side < 2 * facts.m or side == UNIT][-3:]
    widths = [side for side in SIDES if side < 2 * facts.n or side == UNIT]
    # A head is cut up only if no tile holds it whole.
    for head in request.options("channels", dict.fromkeys([whole, (min(whole[0], 64), min(whole[1], 128))])):
        fits = False
        for tile, warps, stages in itertools.product(
            request.options("tile", list(itertools.product(heights, widths))),
            request.options("warps", (128 // target.lanes, 256 // target.lanes)),
            request.options("stages", (1, 2, 3, 4) if copies else (1,)),
        ):
            blocking = _Blocking(facts, copies, tile[0], tile[1], warps, head, stages, form, score, mix, can_share)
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
    facts, rows, keys = blocking.facts, blocking.rows, blocking.keys
    depth, width = round_up(facts.d, blocking.head[0]), blocking.head[1]
    steps = facts.steps(rows, keys, parts)

    # An SM's time for a step: the products, the bytes through shared memory, and the other instructions.
    (down, across), loaded = blocking.grid, keys * (depth + width * (not blocking.shares))
    staged = 2 * (loaded + keys * (depth + width) * down + rows * (depth + keys) * across) + 12 * rows * keys
    # q is worked out once for a tile, unless its channels come in chunks.
    queries = min(rows, facts.m) * depth / (1 if blocking.chunked else steps)
    issued = (
        rows * keys * (10 + facts.logit_work)
        + loaded * (1 if blocking.copies else 5 + facts.operand_work)
        + queries * facts.query_work
        + 100 * blocking.threads
    )
    work_us = blocking.multiply_us(blocking.score, depth) + blocking.multiply_us(blocking.mix, width)
    work_us += (0.1 * staged + 2.2 * issued) / 128 / cost.CYCLES_PER_US
    waits_us = depth // blocking.head[0] * (1 if blocking.copies else 2) * LATENCY_US
    return {**facts.fixed_terms(parts), **blocking.bounds(blocking.tiles * parts, steps, work_us, waits_us, loaded)}


def _lower(blocking: _Blocking, parts: int, draft: Draft) -> None:
    form, (depth, width), rows, keys = blocking.form, blocking.head, blocking.rows, blocking.keys
    begin(draft, form, "flash_portable", (rows, keys), blocking.head, parts * blocking.stages + 1)
    draft.require([] if blocking.chunked else [extent_of(form.d).at_most(depth)])
    draft.require([*sharing_conditions(form), extent_of(form.e).at_most(width)] if blocking.shares else [])
    shared = Shared.begin(draft, form, (rows, keys), parts)
    writer = shared.writer
    indices, own_tile = tile_of(writer, blocking, parts, ceil_div(extent_of(form.e), width), "{} * WIDTH")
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
        tile_lines=[*indices.split("block"), own_tile],
        loads=loads if blocking.shares else [*loads, load(writer, "v", mix.held, keys, width)],
        score=score,
        mix=mix,
        **vars(shared.code()),
    )
    blocks, threads = extent_of(indices.groups["block"]), blocking.threads
    draft.launch("flash_portable", code, writer.params, blocks=blocks, threads=threads, shared_bytes=shared_bytes)
    shared.end()


ENGINE = Engine("flash_portable", KNOBS, _propose)
