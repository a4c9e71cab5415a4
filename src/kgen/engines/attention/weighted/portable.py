"""Weighted sums on any target's warp-wide matrix instruction, or on FMA."""

import functools
import itertools
from dataclasses import dataclass, replace

from kgen.emit.expression import convert
from kgen.engines import cost
from kgen.engines.attention.facts import begin, facts_of
from kgen.engines.attention.loads import copy_conditions, load
from kgen.engines.attention.split import MOST_PARTS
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
from kgen.engines.attention.weighted.lowering import Shared, WeightedCode, channels_of, fixed_terms, sides_of, splits_of
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Engine, Knobs, Rejection, Request
from kgen.normal.attention import AXES
from kgen.normal.loops import extent_of
from kgen.normal.weighted import Weighted
from kgen.symbolic import ONE, ceil_div, maximum, round_up
from kgen.tables.matrix import instructions_for

_NAME = "weighted_portable"
_CHUNK = 64  # channels, of a head that no tile holds whole


@dataclass(frozen=True)
class _Blocking(Staged):
    form: Weighted
    product: Multiplier
    rounds: int

    @property
    def chunked(self) -> bool:
        return self.head[0] < self.facts.d or self.head[1] < self.facts.e

    @property
    def sum_registers(self) -> int:
        scored, mixed = sides_of(self.form, self.head)
        return self.registers_for([*[self.keys] * max(len(scored), len(mixed)), *mixed], self.form.accumulator)

    def shape_of(self, name: str) -> tuple[int, int]:
        """The rows and the channels of an operand's tile."""
        return self.rows if AXES[name][0] == "m" else self.keys, self.head[AXES[name][1] == "e"]

    @functools.cached_property
    def layout(self) -> tuple[Places, int, int]:
        tiles = {f"weights{number}": (self.rows, self.keys) for number in range(len(self.form.mixes))}
        tiles |= {name: self.shape_of(name) for name in "qrkv" if name in self.form.operands}
        return self.laid_out({name: (lines, side * self.product.dtype.bytes) for name, (lines, side) in tiles.items()})

    @property
    def tiles(self) -> int:
        facts = self.facts
        chunks = max(sides_of(self.form, (ceil_div(facts.d, self.head[0]), ceil_div(facts.e, self.head[1])))[1])
        return facts.batch // self.rounds * ceil_div(facts.m, self.rows) * chunks


@dataclass(frozen=True, kw_only=True)
class _Code(StagedCode, WeightedCode):
    template = "attention/weighted/portable.j2"
    rounded: str  # a weight `x`, as it is multiplied


def _propose(form: Weighted, request: Request) -> Answers:
    facts, target, dtype = facts_of(form, request), request.target, form.k.dtype
    if not all((facts.batch, facts.m, facts.n, facts.d, facts.e)):
        yield Rejection({}, "a tensor is empty")
        return
    ops = [] if "fma" in form.math else instructions_for(target, dtype, dtype)
    product = Multiplier(dtype, ops[0], dtype) if ops else Multiplier(form.accumulator, None, form.accumulator)
    copies = all(request.holds(copy_conditions(form, x, product.dtype, target)) for x in "kv" if x in form.operands)
    whole, rounds = (round_up(facts.d, UNIT), round_up(facts.e, UNIT)), extent_of(form.rounds)(request.values)
    sides = ([side for side in SIDES if side < 2 * extent or side == UNIT] for extent in (facts.m, facts.n))
    tiles = request.options("tile", list(itertools.product(*sides)))
    # A head is cut up only if no tile holds it whole.
    for head in request.options("channels", dict.fromkeys([whole, (min(whole[0], _CHUNK), min(whole[1], _CHUNK))])):
        fits = False
        for tile, warps, stages in itertools.product(
            tiles,
            request.options("warps", (128 // target.lanes, 256 // target.lanes)),
            request.options("stages", (1, 2) if copies else (1,)),
        ):
            blocking = _Blocking(facts, copies, tile[0], tile[1], warps, head, stages, form, product, rounds)
            knobs: Knobs = {"tile": tile, "channels": head, "warps": warps, "stages": stages}
            if reason := blocking.refusal():
                yield Rejection(knobs, reason)
                continue
            fits = True
            for parts in request.options("split", splits_of(facts, blocking.tiles, tile[1])):
                if parts > MOST_PARTS:
                    yield Rejection(knobs, f"its split is at most {MOST_PARTS}")
                else:
                    lower = functools.partial(_lower, blocking, parts)
                    yield cost.guess(_NAME, {**knobs, "split": parts}, _terms(blocking, parts), lower)
        if fits:
            return


def _terms(blocking: _Blocking, parts: int) -> dict[str, float]:
    """The numbers are those of the forward kernel, and no timing has checked them here."""
    facts, form, rows, keys = blocking.facts, blocking.form, blocking.rows, blocking.keys
    scored = sum(sides_of(form, (round_up(facts.d, blocking.head[0]), round_up(facts.e, blocking.head[1])))[0])
    mixed, (down, across) = sum(sides_of(form, blocking.head)[1]), blocking.grid
    loaded = scored * (keys + rows) + keys * mixed if blocking.chunked else keys * max(scored, mixed)
    staged = 2 * (loaded + keys * (scored + mixed) * down + rows * (scored + keys * len(form.mixes)) * across)
    issued = rows * max(keys, UNIT * across) * (4 + facts.logit_work) + loaded * (1 if blocking.copies else 5)
    work_us = blocking.multiply_us(blocking.product, scored + mixed)
    work_us += (0.5 * staged + 2.2 * (issued + 100 * blocking.threads)) / 128 / cost.CYCLES_PER_US
    waits = (1 + blocking.chunked * scored / blocking.head[0]) * (1 if blocking.copies else 2) * LATENCY_US
    steps = blocking.rounds * facts.steps(rows, keys, parts)
    return {
        **fixed_terms(form, facts, blocking.rounds, parts),
        **blocking.bounds(blocking.tiles * parts, steps, work_us, waits, loaded),
    }


def _lower(blocking: _Blocking, parts: int, draft: Draft) -> None:
    form, tile, product = blocking.form, (blocking.rows, blocking.keys), blocking.product
    begin(draft, form, _NAME, tile, blocking.head, parts * blocking.stages + 1)
    sides = {name: (extent_of(getattr(form, name)), side) for name, side in zip("de", blocking.head, strict=True)}
    draft.require([] if blocking.chunked else [extent.at_most(side) for extent, side in sides.values()])
    shared = Shared.begin(draft, form, tile, parts)
    chunks = maximum(*(ceil_div(*sides[channels_of(mix)]) for mix in form.mixes)) if blocking.chunked else ONE
    indices, own_tile = tile_of(shared.of_tiles, blocking, parts, chunks, "{}")
    product = replace(product, call=draft.instruction("multiply_add", product.op)) if product.op else product
    places, stage_bytes, shared_bytes = blocking.layout
    code = _Code(
        resident_blocks=min(blocking.resident, 4),
        tile=tile,
        head=blocking.head,
        warps=blocking.grid,
        stages=blocking.stages,
        chunked=blocking.chunked,
        places=places,
        stage_bytes=stage_bytes,
        tile_lines=[*indices.split("block"), own_tile],
        loads=[load(shared.writer, name, product.dtype, *blocking.shape_of(name)) for name in form.operands],
        score=product,
        mix=product,
        rounded=convert(convert("x", form.accumulator, form.k.dtype), form.k.dtype, product.dtype),
        **vars(shared.code()),
    )
    blocks = extent_of(indices.groups["block"])
    draft.launch(_NAME, code, shared.writer.params, blocks=blocks, threads=blocking.threads, shared_bytes=shared_bytes)
    shared.end()


ENGINE = Engine(_NAME, KNOBS, _propose)
