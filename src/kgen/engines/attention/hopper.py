"""Attention on Hopper's pipeline: TMA fills a ring each of queries, keys and values, and warpgroups issue wgmma."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.vectors import run_conditions
from kgen.engines import cost
from kgen.engines.attention.blocking import (
    FORMULA_REGISTERS,
    KNOBS,
    LARGEST_SIDE,
    PLACES,
    ROWS,
    SPARE_REGISTERS,
    Blocking,
    refusal_of,
)
from kgen.engines.attention.boxes import sources, tma_conditions
from kgen.engines.attention.facts import Facts, begin, facts_of
from kgen.engines.attention.lowering import AttentionCode, Shared
from kgen.engines.attention.order import longest_first
from kgen.engines.attention.split import splits_of
from kgen.engines.draft import Draft
from kgen.engines.pipeline.kernel import PipelineCode, launch
from kgen.engines.pipeline.layout import Ring
from kgen.engines.pipeline.roles import GROUP_ROWS
from kgen.engines.pipeline.sinks import DirectStore, Output, Store
from kgen.engines.pipeline.tma import Slot
from kgen.engines.schedule import Answers, Engine, Knobs, Rejection, Request
from kgen.normal.attention import Attention
from kgen.normal.loops import extent_of, innermost
from kgen.symbolic import Int, ceil_div, round_up
from kgen.tables.dtypes import F32
from kgen.tables.matrix import WarpgroupInstruction

_STRADDLING_CYCLES = 4.5  # for TMA to bring a line that starts inside a sector


@dataclass(frozen=True)
class _Blocking(Blocking[Attention]):
    @property
    def columns(self) -> int:
        return self.head[1]

    @property
    def producer_registers(self) -> int:
        return 40 if self.form.keep else 24

    @property
    def registers(self) -> int:
        fragments = self.keys * 3 // 4 + self.head[1] // 2 + self.holds_queries * self.head[0] // 4
        return fragments + SPARE_REGISTERS + FORMULA_REGISTERS * (self.facts.logit_work > 0)

    def rings(self, query_stages: int) -> tuple[Ring, ...]:
        depth, width = self.slot_channels
        q = Slot("q", "m", self.form.q.dtype, self.rows, depth, k_major=True)
        k = Slot("k", "", self.form.k.dtype, self.keys, depth, k_major=True)
        v = Slot("v", "", self.form.v.dtype, width, self.keys, k_major=False, box_rows=width)
        keys = Ring("keys", (k,), self.stages, noters=self.noters)
        return Ring("queries", (q,), query_stages), keys, Ring("values", (v,), self.stages)


@dataclass(frozen=True, kw_only=True)
class _Code(PipelineCode, AttentionCode):
    template = "attention/hopper.j2"
    depth: int
    holds_queries: bool
    takes_turns: bool
    score: str
    mix: str


def _output(form: Attention) -> Output:
    return Output(form.outputs[0][1], form.batch, form.m, form.e)


def _pairs(form: Attention) -> list[Int]:
    return run_conditions(form.outputs[0][1], (), innermost(form.e), 2)


def _stores(blocking: _Blocking, request: Request) -> Iterator[Store]:
    """The best first."""
    form = blocking.form
    columns = next(side for side in (64, 32, 16) if blocking.head[1] % side == 0)
    if blocking.parts > 1:
        yield Store("direct", columns, 1)
        return
    if (
        len(form.outputs) == 1
        and form.outputs[0][1].dtype.bits == 16
        and request.holds(_output(form).conditions(False))
    ):
        yield Store("tma", columns, 2)
    yield Store("direct", columns, 2 if request.holds(_pairs(form)) else 1)


def _tiles(facts: Facts) -> list[tuple[int, int]]:
    """Only a tile that reuses its keys gains from fitting the registers closely."""
    sides = (64, 128) if facts.m <= GROUP_ROWS else (64, 80, 96, 112, 128)
    # Of the blocks that need equally many steps, only the narrowest is of use.
    widths = {ceil_div(facts.n, side): side for side in reversed(sides)}
    widths |= {1: round_up(facts.n, 16)} if facts.n <= LARGEST_SIDE else {}
    tiles = [(rows, keys) for rows in ROWS if rows < facts.m + GROUP_ROWS for keys in widths.values()]
    return tiles + [(ROWS[-1], 48)] * (facts.m > ROWS[-2] and facts.n > 64)  # four consumers have few registers


def _propose(form: Attention, request: Request) -> Answers:
    form = form.along(max(form.m, key=lambda loop: loop.extent(request.values))) if form.m else form
    if refusal := refusal_of(form, request):
        yield refusal
        return
    facts = facts_of(form, request)
    for rows, keys in request.options("tile", _tiles(facts)):
        turns = request.options("pingpong", ("yes",) if rows > GROUP_ROWS else ("no",))
        splits = request.options(
            "split",
            splits_of(facts, facts.batch * ceil_div(facts.m, rows), keys, (1, 2) if rows == GROUP_ROWS else (1,)),
        )
        for queries, pingpong, parts in itertools.product(request.options("queries", PLACES), turns, splits):
            blocking = _Blocking(form, facts, rows, keys, queries == "registers", pingpong == "yes", parts)
            knobs = {"tile": (rows, keys), "queries": queries, "pingpong": pingpong, "split": parts}
            yield from _candidates(blocking, request, knobs)


def _candidates(blocking: _Blocking, request: Request, shape: Knobs) -> Answers:
    if reason := blocking.refusal():
        yield Rejection(shape, reason)
        return
    room = request.target.shared_bytes

    def store_for(stages: int) -> Store | None:
        return next(
            (x for x in _stores(blocking, request) if replace(blocking, stages=stages).layout(x).bytes <= room), None
        )

    deeper = replace(blocking, stages=3).layout(next(_stores(blocking, request)), 2 - blocking.holds_queries)
    for stages in request.options("stages", (3 if deeper.bytes <= room and blocking.rows > GROUP_ROWS else 2,)):
        knobs, staged = {**shape, "stages": stages}, replace(blocking, stages=stages)
        if stages >= 2 and (store := store_for(stages)):
            yield cost.guess("flash", knobs, _terms(staged, store), functools.partial(_lower, staged, store))
        else:
            yield Rejection(knobs, f"its rings have at least 2 stages, in {room} bytes of shared memory")


def _terms(blocking: _Blocking, store: Store) -> dict[str, float]:
    """The numbers were fitted to timings on an H200."""
    facts, (depth, width), rows, keys = blocking.facts, blocking.head, blocking.rows, blocking.keys
    tiles, target = facts.batch * ceil_div(facts.m, rows) * blocking.parts, facts.target
    steps = facts.steps(rows, keys, blocking.parts)
    groups, rounds = blocking.dealt(store, tiles, facts.n / keys / steps)
    # A warpgroup's cycles for a step: on the tensor cores, and in the softmax.
    products = keys * (depth + width) / 32
    masking = min(1, max(facts.edges * max(1, rows / keys), facts.n % keys > 0) / steps)
    softmax = keys * (4 + 0.5 * facts.logit_work + 2 * masking)
    is_paged = any(source.page for source in sources(blocking.form))
    straddling = sum(ceil_div(side, 64) for side in (facts.d, facts.e) if side % 16)  # lines for each key
    cycles = {
        "products_bound": 1.05 * groups * products,
        "softmax_bound": groups * (0.87 * softmax + 90),
        "waiting_bound": 0.54 * products + 1.57 * softmax + 450,
        "producer_bound": is_paged * (1000 + 13 * keys),
        "straddling_bound": groups / blocking.roles.consumers * keys * straddling * _STRADDLING_CYCLES,
    }
    ending = (110 + 6.7 * groups * width) * (1 if store.kind == "tma" else 5)
    return {
        **facts.fixed_terms(blocking.parts),
        **{name: rounds * steps * x / cost.CYCLES_PER_US for name, x in cycles.items()},
        "memory_bound": 0.91 * facts.moved_us(min(tiles, target.sm_count)),
        "tiles": rounds * ending / cost.CYCLES_PER_US,
    }


def _lower(blocking: _Blocking, store: Store, draft: Draft) -> None:
    form, (depth, width), rows, keys = blocking.form, blocking.head, blocking.rows, blocking.keys
    begin(draft, form, "flash", (rows, keys), blocking.head, blocking.parts * blocking.stages + 1)
    draft.require([*tma_conditions(form), extent_of(form.d).at_most(depth), extent_of(form.e).at_most(width)])
    draft.require(_pairs(form) if store.width == 2 else [])
    shared = Shared.begin(draft, form, (rows, keys), blocking.parts)
    writer, feeds = shared.writer, sources(form)
    layout, resident = blocking.best_layout(store), blocking.resident(store)
    score = WarpgroupInstruction(keys, form.q.dtype, form.k.dtype, F32, a_in_registers=blocking.holds_queries)
    mix = WarpgroupInstruction(width, form.v.dtype, form.v.dtype, F32, a_in_registers=True, b_transposed=True)
    code = _Code(
        resident_blocks=resident,
        tile=(rows, width),
        roles=blocking.roles,
        layout=layout,
        order=longest_first(writer, blocking.facts, rows, blocking.parts, resident),
        loads=[feed.load(writer, ring.slots[0]) for ring, feed in zip(layout.rings, feeds, strict=True)],
        store=store,
        sinks=[_output(form).by_tma(draft, writer.params, store) if store.kind == "tma" else DirectStore()],
        depth=depth,
        holds_queries=blocking.holds_queries,
        takes_turns=blocking.takes_turns,
        score=draft.instruction("multiply_add", score),
        mix=draft.instruction("multiply_add", mix),
        **vars(shared.code(store.width, stores=store.kind != "tma")),
    )
    launch(draft, "flash", code, writer.params)
    shared.end()


ENGINE = Engine("flash", KNOBS, _propose, frozenset({"wgmma"}))
