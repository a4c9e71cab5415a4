"""Attention on Hopper's pipeline: TMA fills a ring each of queries, keys and values, and warpgroups issue wgmma."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.vectors import run_conditions
from kgen.engines import cost
from kgen.engines.attention.boxes import sources, tma_conditions
from kgen.engines.attention.facts import Facts, begin, facts_of
from kgen.engines.attention.lowering import AttentionCode, Shared
from kgen.engines.attention.order import longest_first
from kgen.engines.attention.split import MOST_PARTS, splits_of
from kgen.engines.draft import Draft
from kgen.engines.pipeline.kernel import PipelineCode, launch
from kgen.engines.pipeline.layout import Ring, SharedLayout
from kgen.engines.pipeline.roles import GROUP_ROWS, Roles
from kgen.engines.pipeline.sinks import DirectStore, Output, Store
from kgen.engines.pipeline.tma import Slot
from kgen.engines.schedule import YES_NO, Answers, Engine, Knobs, Rejection, Request
from kgen.normal.attention import Attention
from kgen.normal.loops import extent_of, innermost
from kgen.symbolic import Int, ceil_div, round_up
from kgen.tables.dtypes import BF16, F16, F32
from kgen.tables.matrix import WarpgroupInstruction

_LARGEST_SIDE = 256  # of a head, and of a block of keys
_ROWS = (64, 128, 192, 256)
_PLACES = ("shared", "registers")
_SPARE_REGISTERS = 30  # that a consumer needs besides its fragments
_LOGIT_REGISTERS = 12  # and these as well, if the logit is more than a scaled score
_LONE_REGISTERS = {4: 96, 3: 128, 2: 168, 1: 255}  # that ptxas gives blocks of five warps, by how many share an SM
_NOTE_BYTES = 16


@dataclass(frozen=True)
class _Blocking:
    form: Attention
    facts: Facts
    rows: int
    keys: int
    holds_queries: bool  # in registers
    takes_turns: bool
    parts: int
    stages: int = 2

    @property
    def head(self) -> tuple[int, int]:
        return round_up(self.facts.d, 16), round_up(self.facts.e, 16)

    @property
    def roles(self) -> Roles:
        consumers = self.rows // GROUP_ROWS
        registers = 32 if consumers > 2 else 40 if self.form.keep else 24
        return Roles(consumers=consumers, producer_registers=registers, warp_produces=True)

    @property
    def registers(self) -> int:
        fragments = self.keys * 3 // 4 + self.head[1] // 2 + self.holds_queries * self.head[0] // 4
        return fragments + _SPARE_REGISTERS + _LOGIT_REGISTERS * (self.facts.logit_work > 0)

    def layout(self, store: Store, query_stages: int = 1, slabs: int = 1) -> SharedLayout:
        depth, width = (side if side <= 32 else round_up(side, 64) for side in self.head)
        q = Slot("q", "m", self.form.q.dtype, self.rows, depth, k_major=True)
        k = Slot("k", "", self.form.k.dtype, self.keys, depth, k_major=True)
        v = Slot("v", "", self.form.v.dtype, width, self.keys, k_major=False, box_rows=width)
        rings = (
            Ring("queries", (q,), query_stages),
            Ring("keys", (k,), self.stages),
            Ring("values", (v,), self.stages),
        )
        notes = self.stages * (_NOTE_BYTES + self.keys * self.facts.key_bytes)
        return SharedLayout(rings, self.roles.consumer_warps, slabs, store.slab_bytes, notes)

    def resident(self, store: Store) -> int:
        """Lone consumers overlap with those of other blocks."""
        if self.roles.consumers > 1:
            return 1
        room = self.layout(store, query_stages=2).bytes
        most = cost.resident_blocks(self.facts.target, self.roles.threads, room, registers=1)
        return next(count for count, given in _LONE_REGISTERS.items() if count <= most and self.registers + 8 <= given)

    def best_layout(self, store: Store) -> SharedLayout:
        """What room is left goes to the next tile's queries, and then to slabs."""
        resident = self.resident(store)
        room = self.facts.target.shared_bytes // resident - 1024 * (resident > 1)
        options = itertools.product((2, 1), range(self.head[1] // store.columns, 0, -1))
        if self.holds_queries and self.facts.n > 2 * self.keys:
            options = itertools.product((1,), range(self.head[1] // store.columns, 0, -1))
        return next((x for option in options if (x := self.layout(store, *option)).bytes <= room), self.layout(store))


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


def _refusal(form: Attention, facts: Facts, request: Request) -> str | None:
    if not {form.k.dtype, form.v.dtype} <= {F16, BF16} or "fma" in form.math:
        return "it multiplies f16 or bf16"
    if not all((facts.batch, facts.m, facts.n, facts.d, facts.e)) or max(facts.d, facts.e) > _LARGEST_SIDE:
        return f"it takes heads of 1 to {_LARGEST_SIDE} channels, and no empty tensor"
    if not request.holds(tma_conditions(form)):
        return "TMA cannot copy q, k and v as they lie"
    return None


def _tiles(facts: Facts) -> list[tuple[int, int]]:
    """Only a tile that reuses its keys gains from fitting the registers closely."""
    sides = (64, 128) if facts.m <= GROUP_ROWS else (64, 80, 96, 112, 128)
    # Of the blocks that need equally many steps, only the narrowest is of use.
    widths = {ceil_div(facts.n, side): side for side in reversed(sides)}
    widths |= {1: round_up(facts.n, 16)} if facts.n <= _LARGEST_SIDE else {}
    return [(rows, keys) for rows in _ROWS if rows < facts.m + GROUP_ROWS for keys in widths.values()]


def _propose(form: Attention, request: Request) -> Answers:
    if not request.target.has("wgmma"):
        yield Rejection({}, f"{request.target.name} has no wgmma", matters=False)
        return
    form = form.along(max(form.m, key=lambda loop: loop.extent(request.values))) if form.m else form
    facts = facts_of(form, request)
    if reason := _refusal(form, facts, request):
        yield Rejection({}, reason)
        return
    for rows, keys in request.options("tile", _tiles(facts)):
        turns = request.options("pingpong", ("yes",) if rows > GROUP_ROWS else ("no",))
        splits = request.options(
            "split",
            splits_of(facts, facts.batch * ceil_div(facts.m, rows), keys, (1, 2) if rows == GROUP_ROWS else (1,)),
        )
        for queries, pingpong, parts in itertools.product(request.options("queries", _PLACES), turns, splits):
            blocking = _Blocking(form, facts, rows, keys, queries == "registers", pingpong == "yes", parts)
            knobs = {"tile": (rows, keys), "queries": queries, "pingpong": pingpong, "split": parts}
            yield from _candidates(blocking, request, knobs)


def _candidates(blocking: _Blocking, request: Request, shape: Knobs) -> Answers:
    if blocking.rows not in _ROWS or blocking.keys % 16 or blocking.keys > _LARGEST_SIDE:
        yield Rejection(
            shape, f"its tile is a multiple of 64 rows by a multiple of 16 keys, each up to {_LARGEST_SIDE}"
        )
        return
    if blocking.parts > MOST_PARTS or (blocking.takes_turns and blocking.rows == GROUP_ROWS):
        yield Rejection(shape, f"its split is at most {MOST_PARTS}, and pingpong needs more than 64 rows")
        return
    if blocking.registers > blocking.roles.consumer_registers:
        yield Rejection(shape, "its scores, weights and sums do not fit the registers")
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
    resident = min(blocking.resident(store), ceil_div(tiles, target.sm_count))
    groups, waves = blocking.roles.consumers * resident, tiles / (target.sm_count * resident)
    steps = facts.steps(rows, keys, blocking.parts)
    # The tiles that each block takes in turn. Uneven ones are dealt so that they even out.
    rounds = math.ceil(waves) if facts.spread < 1.2 else max(waves + 0.2, min(facts.spread, facts.n / keys / steps))
    # A warpgroup's cycles for a step: on the tensor cores, and in the softmax.
    products = keys * (depth + width) / 32
    masking = min(1, max(facts.edges * max(1, rows / keys), facts.n % keys > 0) / steps)
    softmax = keys * (4 + 0.5 * facts.logit_work + 2 * masking)
    is_paged = any(source.page for source in sources(blocking.form))
    cycles = {
        "products_bound": 1.05 * groups * products,
        "softmax_bound": groups * (0.87 * softmax + 90),
        "waiting_bound": 0.54 * products + 1.57 * softmax + 450,
        "producer_bound": is_paged * (1000 + 13 * keys),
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


_KNOBS = {"tile": 2, "stages": 1, "split": 1}
ENGINE = Engine("flash", {**_KNOBS, "queries": _PLACES, "pingpong": YES_NO}, _propose, frozenset({"wgmma"}))
