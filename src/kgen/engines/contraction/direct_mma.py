"""Quantised weights times a few rows: threads read codes straight into registers, and widen them for `mma.sync`.

It has no ring to set up, so it starts sooner than wgmma does, which counts where a product takes a few microseconds.
Other warps hide the wait for memory. Asking L2 for the weights ahead was slower on an H100.
"""

import functools
import itertools
from dataclasses import dataclass, replace

from kgen.engines import cost
from kgen.engines.contraction.epilogue import Finisher, finisher
from kgen.engines.contraction.facts import Facts, begin, facts_of
from kgen.engines.contraction.grid import Grid, grid_of, power_of_two
from kgen.engines.contraction.operands import MatrixReader, reader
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
from kgen.engines.contraction.wgmma.decoding import Decoder
from kgen.engines.contraction.wgmma.raw import RawAddress, RawFeed
from kgen.engines.contraction.wgmma.widening import Widening, widening_of
from kgen.engines.draft import Draft, KernelCode
from kgen.engines.schedule import Answers, Engine, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.loops import extent_of
from kgen.symbolic import ceil_div, round_up
from kgen.tables.matrix import MatrixInstruction, instructions_for

NAME = "direct_mma"
_MOST_ROWS = 16
_PIECE = 8  # the elements of a in one load
_MOST_REGISTERS = 200


@dataclass(frozen=True)
class _Blocking:
    form: Contraction  # b has the weights
    facts: Facts
    widening: Widening
    op: MatrixInstruction
    tile: tuple[int, int, int]
    warps: int  # all along k

    @property
    def threads(self) -> int:
        return self.warps * self.facts.target.lanes

    @property
    def depth(self) -> int:
        """A thread's loads of one row of weights in a step."""
        return self.tile[2] // (self.warps * _chunk(self.widening))

    @property
    def rows(self) -> int:
        """Of the weights, for each thread."""
        return self.tile[1] // 8

    @property
    def pieces(self) -> int:
        """A thread's loads of a in a step."""
        return ceil_div(self.tile[0] * self.tile[2], _PIECE * self.threads)

    @property
    def factor_loads(self) -> float:
        """For each load of weights."""
        return self.widening.factor_loads(_codes(self.widening)) / len(self.widening.halves)

    @property
    def registers(self) -> int:
        each_row = 2 + 2 * ceil_div(self.tile[0], 8) + self.depth * (4 + self.factor_loads)
        return round_up(round(32 + self.rows * each_row + 4 * self.pieces), 8)

    @property
    def sums_bytes(self) -> int:
        return self.warps * self.tile[0] * sums_pitch(self.tile[1]) * self.form.accumulator.bytes

    @property
    def shared_bytes(self) -> int:
        return self.sums_bytes + self.pieces * self.threads * _PIECE * self.form.a.dtype.bytes

    def refusal(self) -> str | None:
        (block_m, block_n, block_k), chunk, target = self.tile, _chunk(self.widening), self.facts.target
        if block_m > _MOST_ROWS or block_n < 16 or any(x & (x - 1) for x in (block_m, block_n)):
            return f"a tile's m is a power of two up to {_MOST_ROWS}, and its n one from 16"
        if self.threads > 1024 or block_k % (self.warps * chunk):
            return f"each of up to 32 warps takes a multiple of {chunk} of a tile's k"
        if self.registers > min(_MOST_REGISTERS, target.sm_registers // self.threads):
            return "a thread's share of the tile does not fit its registers"
        return "its tile does not fit in shared memory" if self.shared_bytes > target.shared_bytes else None


def _codes(widening: Widening) -> int:
    """The k of one load."""
    return 128 // widening.feed.bits


def _chunk(widening: Widening) -> int:
    """The k that the four threads of a row take in one load each."""
    return 4 * _codes(widening)


def _widening(form: Contraction, request: Request) -> Widening | None:
    """Of b. A pair's halves are read apart, each from its own rows."""
    apart = replace(form, n=form.n[:-1]) if form.epilogue.interleaved else form
    found = widening_of(apart.transposed(), form.b.dtype, request)
    is_whole = found and request.holds([extent_of(form.k).multiple_of(_codes(found))])
    return found if found and is_whole and found.feed.along != "rows" else None


def _propose(form: Contraction, request: Request) -> Answers:
    target = request.target
    ops = [] if "fma" in form.math else instructions_for(target, form.b.dtype, form.a.dtype)
    if not (target.has("wgmma") and ops and form.a.dtype.bits == 16) or (form.a.plain and form.b.plain):
        yield Rejection({}, "it is for quantised weights that widen to 16 bits, on Hopper", matters=False)
        return
    if not (widening := _widening(form, request)) and not form.epilogue.interleaved:
        form = form.transposed()
        widening = _widening(form, request)
    facts = facts_of(form, request)
    if not (widening and facts.k and facts.a.k_major and facts.a.width >= _PIECE):
        yield Rejection({}, "it needs narrow weights and a, both in aligned runs along k")
        return
    if not request.pins and facts.m > _MOST_ROWS:
        yield Rejection({}, f"it reads the weights again for every {_MOST_ROWS} rows")
        return
    block_m, chunk = min(_MOST_ROWS, power_of_two(facts.m)), _chunk(widening)
    for warps in request.options("warps", [x for x in (1, 2, 4, 8, 16) if x == 1 or x * chunk < 2 * facts.k][-3:]):
        depths = [warps * chunk * x for x in (1, 2, 4) if x == 1 or warps * chunk * x < 2 * facts.k]
        for tile in request.options("tile", itertools.product([block_m], (16, 32, 64), depths)):
            blocking = _Blocking(form, facts, widening, ops[0], tile, warps)
            if reason := blocking.refusal():
                yield Rejection({"tile": tile, "warps": warps}, reason)
                continue
            resident = cost.resident_blocks(target, blocking.threads, blocking.shared_bytes, blocking.registers)
            for split in splits(request, facts.tiles(*tile[:2]), ceil_div(facts.k, tile[2]), min(resident, 4)):
                knobs: Knobs = {"tile": tile, "warps": warps, "split": split.total, "cluster": split.cluster}
                if reason := split.refusal(target):
                    yield Rejection(knobs, reason)
                else:
                    lower = functools.partial(_lower, blocking, split)
                    yield cost.candidate(NAME, knobs, _terms(blocking, split, resident), lower)


def _terms(blocking: _Blocking, split: Split, resident: int) -> dict[str, float]:
    facts, widening, (block_m, block_n, block_k) = blocking.facts, blocking.widening, blocking.tile
    target, tiles = facts.target, facts.tiles(block_m, block_n)
    steps, blocks = ceil_div(facts.k, block_k * split.total), tiles * split.total
    per_sm, waves = (ceil_div(blocks, cost.usable_sms(target, split.cluster) * each) for each in (1, resident))
    loads, codes = blocking.rows * blocking.depth, _codes(widening)
    each_load = widening.instructions(4 * codes) / 4 / len(widening.halves) + codes / 8 * ceil_div(block_m, 8)
    step = loads * each_load + 12 * blocking.pieces + 20
    lines = loads * (8 + 8 * blocking.factor_loads + 8 * (widening.feed.along == "words")) + 8 * blocking.pieces
    warps, memory_us = per_sm * blocking.warps, facts.total_bytes / target.bytes_per_us
    return {
        "launch": 1.0,
        "staged": blocking.warps / 50,
        "cluster": 1.0 * (split.cluster > 1),
        "few_warps": 3 * memory_us / (min(per_sm, resident) * blocking.warps),  # none loads while they all multiply
        "lines": warps * steps * lines / 2 / cost.CYCLES_PER_US,
        "latency_bound": waves * (steps * 0.4 + 0.3),
        "issue_bound": warps * (steps * step + 100) / 4 / cost.CYCLES_PER_US,
        "memory_bound": memory_us,
        **combine_terms(facts, split.parts),
    }


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "contraction/direct_mma.j2"
    grid: Grid
    blocking: _Blocking
    reader: MatrixReader
    feed: RawFeed
    addresses: list[RawAddress]  # of the codes of b, and of any twin
    decoders: list[Decoder]
    run: int
    rows: str  # of each tensor of weights
    end: str | None  # of k, if a step may pass it
    steps: str
    multiply: str
    finisher: Finisher
    sums: SharedSums


def _lower(blocking: _Blocking, split: Split, draft: Draft) -> None:
    form, facts, widening, (block_m, block_n, block_k) = blocking.form, blocking.facts, blocking.widening, blocking.tile
    begin(draft, form, NAME, blocking.tile, split.total + 1)
    sums = destination(draft, form, split.parts)
    params = draft.params([*form.accesses, *sums.accesses])
    k, codes, feed = extent_of(form.k), _codes(widening), widening.feed
    draft.require([k.multiple_of(codes)])
    run, grid = min(widening.run, codes), grid_of(params, form, block_m, block_n, split.parts)
    ending = finisher(draft, params, sums, min(store_width(form, facts, split.parts), 4))
    code = _Code(
        grid=grid,
        blocking=blocking,
        reader=reader(draft, params, "a", form.a, {"batch": form.batch, "m": form.m, "k": form.k}, facts.a, _PIECE),
        feed=feed,
        addresses=[
            x.feed.addressed(draft, params, name) for name, x in zip(("b", "twin"), widening.halves, strict=False)
        ],
        decoders=widening.decoders(draft, params, ("b", "n"), run, codes // run, odd_at=16),
        run=run,
        rows=params.count("rows", extent_of(widening.form.m)),
        end=None if draft.assume([k.multiple_of(block_k * split.total)]) else params.count("k", k),
        steps=params.count("steps", split.steps(form, block_k)),
        multiply=draft.instruction("multiply_add", blocking.op),
        finisher=ending,
        sums=shared_sums(draft.target, ending, blocking.warps, sums_pitch(block_n)),
    )
    draft.launch(
        NAME,
        code,
        params,
        blocks=grid.tiles * split.cluster,
        threads=blocking.threads,
        shared_bytes=blocking.shared_bytes,
        cluster=split.cluster,
    )
    combine(draft, form, sums, split.parts)


ENGINE = Engine(NAME, {"tile": 3, "warps": 1, "split": 1, "cluster": 1}, _propose, frozenset({"wgmma"}))
