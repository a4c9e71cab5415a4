"""Weighted sums on Hopper's pipeline: q and r stay for a tile, while k and v pass through a ring."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.vectors import run_conditions
from kgen.engines import cost
from kgen.engines.attention.blocking import FORMULA_REGISTERS, KNOBS, PLACES, SPARE_REGISTERS, Blocking, refusal_of
from kgen.engines.attention.boxes import sources, tma_conditions
from kgen.engines.attention.facts import begin, facts_of
from kgen.engines.attention.order import longest_first
from kgen.engines.attention.weighted.lowering import Shared, WeightedCode, channels_of, fixed_terms, sides_of, splits_of
from kgen.engines.draft import Draft
from kgen.engines.pipeline.kernel import PipelineCode, launch
from kgen.engines.pipeline.layout import Ring
from kgen.engines.pipeline.roles import GROUP_ROWS
from kgen.engines.pipeline.sinks import DirectStore, Output, SinkCode, Store
from kgen.engines.pipeline.tma import Slot
from kgen.engines.schedule import Answers, Candidate, Engine, Knobs, Rejection, Request
from kgen.normal.attention import AXES
from kgen.normal.loops import extent_of, innermost
from kgen.normal.weighted import Weighted
from kgen.symbolic import Int, ceil_div
from kgen.tables.dtypes import F32
from kgen.tables.matrix import WarpgroupInstruction

_NAME = "weighted"
_KEYS = (32, 48, 64, 80, 96, 112, 128)
_STAGES = (4, 3, 2)
# Where the logit is a scaled score: the work for each score, and the bytes of the two numbers that each query has.
_PLAIN_WORK, _PLAIN_KEY_BYTES = 6, 8


@dataclass(frozen=True)
class _Blocking(Blocking[Weighted]):
    rounds: int = 1

    @property
    def columns(self) -> int:
        return sum(sides_of(self.form, self.head)[1])

    @property
    def producer_registers(self) -> int:
        return 40

    @property
    def registers(self) -> int:
        """The second scores take the place of the weights before them."""
        scored, mixed = sides_of(self.form, self.head)
        step = self.keys * max(2 * len(scored), 2 + len(mixed)) // 4
        fragments = step + self.columns // 2 + self.holds_queries * sum(scored) // 4
        return fragments + SPARE_REGISTERS

    @property
    def spills(self) -> bool:
        """Whether ptxas is likely to spill a few registers in the main loop. It loads a step's `Key`s early."""
        wanted = FORMULA_REGISTERS * (self.facts.logit_work > _PLAIN_WORK)
        wanted += self.keys * max(0, self.facts.key_bytes - _PLAIN_KEY_BYTES) // 32
        return self.registers + wanted > self.roles.consumer_registers

    def rings(self, query_stages: int) -> tuple[Ring, ...]:
        """wgmma reads k and v in two ways: along their channels for scores, and along their rows for sums."""

        def slots(axis: str, rows: int) -> tuple[Slot, ...]:
            channels = dict(zip("de", self.slot_channels, strict=True))
            operands = (item for item in self.form.operands.items() if AXES[item[0]][0] == axis)
            return tuple(Slot(name, axis, x.dtype, rows, channels[AXES[name][1]], k_major=True) for name, x in operands)

        keys = Ring("keys", slots("n", self.keys), self.stages, noters=self.noters)
        return Ring("queries", slots("m", self.rows), query_stages), keys


@dataclass(frozen=True, kw_only=True)
class _Code(PipelineCode, WeightedCode):
    template = "attention/weighted/hopper.j2"
    head: tuple[int, int]
    holds_queries: bool
    takes_turns: bool
    score: str
    mix_calls: list[str]


def _outputs(form: Weighted) -> list[Output]:
    """The first of each mix."""
    return [Output(x.outputs[0][1], form.summed.batch, form.m, getattr(form, channels_of(x))) for x in form.mixes]


def _pairs(form: Weighted) -> list[Int]:
    return [x for output in _outputs(form) for x in run_conditions(output.access, (), innermost(output.n), 2)]


def _stores(blocking: _Blocking, request: Request) -> Iterator[Store]:
    """The best first."""
    form, widths = blocking.form, sides_of(blocking.form, blocking.head)[1]
    columns = next(side for side in (64, 32, 16) if all(width % side == 0 for width in widths))
    dtype, *others = {access.dtype for _, access in form.stores}
    is_plain = blocking.parts == 1 and len(form.stores) == len(form.mixes) and not others and dtype.bits == 16
    if is_plain and request.holds(x for output in _outputs(form) for x in output.conditions(False)):
        yield Store("tma", columns, 2)
    yield Store("direct", columns, 2 if blocking.parts == 1 and request.holds(_pairs(form)) else 1)


def _propose(form: Weighted, request: Request) -> Answers:
    if refusal := refusal_of(form, request):
        yield refusal
        return
    if any(source.page for source in sources(form)):
        yield Rejection({}, "it takes no pages")
        return
    facts, rounds = facts_of(form, request), extent_of(form.rounds)(request.values)
    # Of the blocks that need equally many steps, only the narrowest is of use.
    widths = {ceil_div(facts.n, side): side for side in reversed(_KEYS)}.values()
    tiles = [(rows, keys) for rows in (64, 128, 192) if rows < facts.m + GROUP_ROWS for keys in widths]
    for rows, keys in request.options("tile", tiles):
        for queries, pingpong, parts in itertools.product(
            request.options("queries", PLACES),
            request.options("pingpong", ("yes", "no") if rows > GROUP_ROWS else ("no",)),
            request.options("split", splits_of(facts, facts.batch // rounds * ceil_div(facts.m, rows), keys)),
        ):
            blocking = _Blocking(form, facts, rows, keys, queries == "registers", pingpong == "yes", parts, 2, rounds)
            knobs = {"tile": (rows, keys), "queries": queries, "pingpong": pingpong, "split": parts}
            yield _answer(blocking, request, knobs)


def _answer(blocking: _Blocking, request: Request, knobs: Knobs) -> Candidate | Rejection:
    """With the best store, and then the deepest ring, that fit."""
    if reason := blocking.refusal():
        return Rejection(knobs, reason)
    room = request.target.shared_bytes
    # Lone consumers leave room for other blocks.
    depths = request.options("stages", _STAGES if blocking.rows > GROUP_ROWS else (2,))
    for store, stages in itertools.product(_stores(blocking, request), depths):
        staged = replace(blocking, stages=stages)
        if stages >= 2 and staged.layout(store).bytes <= room:
            lower = functools.partial(_lower, staged, store)
            return cost.guess(_NAME, {**knobs, "stages": stages}, _terms(staged, store), lower)
    return Rejection(knobs, f"its ring has at least 2 stages, in {room} bytes of shared memory")


def _terms(blocking: _Blocking, store: Store) -> dict[str, float]:
    """The numbers follow the forward kernel's, and agree with timings on an H100 to about a tenth."""
    facts, rows, keys, (scored, mixed) = (
        blocking.facts,
        blocking.rows,
        blocking.keys,
        sides_of(blocking.form, blocking.head),
    )
    tiles = facts.batch // blocking.rounds * ceil_div(facts.m, rows) * blocking.parts
    steps = facts.steps(rows, keys, blocking.parts)
    groups, turns = blocking.dealt(store, tiles, facts.n / keys / steps)
    masking = min(1, max(facts.edges * max(1, rows / keys), facts.n % keys > 0) / steps)
    # A warpgroup's cycles for a step. A narrow wgmma that reads both operands from shared memory waits for them.
    reading = 1 if blocking.holds_queries else max(1, 0.6 + 36 / keys)
    products = keys * (reading * sum(scored) + sum(mixed)) / 32
    weighing = keys * (0.6 * (facts.logit_work + 3) + 2 * masking)
    waiting = 450 + (blocking.stages == 2) * (600 if blocking.takes_turns else 200)
    waiting += 150 * (blocking.roles.consumers > 1 and not blocking.takes_turns)
    cycles = {
        "products_bound": groups * (1.05 * products + 30),
        "weights_bound": groups * (0.87 * weighing + 90),
        "waiting_bound": 0.8 * products + 1.3 * weighing + waiting,
    }
    cycles = {name: x * (1.3 if blocking.spills else 1) for name, x in cycles.items()}
    ending = (400 + 6.7 * groups * blocking.columns) * (1 if store.kind == "tma" else 3)
    return {
        **fixed_terms(blocking.form, facts, blocking.rounds, blocking.parts),
        **{name: turns * blocking.rounds * steps * x / cost.CYCLES_PER_US for name, x in cycles.items()},
        "memory_bound": 0.91 * facts.moved_us(min(tiles, facts.target.sm_count)),
        "tiles": turns * ending / cost.CYCLES_PER_US,
    }


def _sink(shared: Shared, store: Store, first_width: int) -> SinkCode:
    """To the pipeline, the columns of the second mix follow those of the first."""
    if store.kind != "tma":
        return DirectStore()
    writer = shared.writer
    first, *others = (output.by_tma(writer.draft, writer.params, store) for output in _outputs(writer.form))
    for second in others:
        lines = [f"  {line}" for line in (f"n -= {first_width};", *second.lines, "return;")]
        first = replace(first, lines=[f"if (n >= {first_width}) {{", *lines, "}", *first.lines])
    return first


def _lower(blocking: _Blocking, store: Store, draft: Draft) -> None:
    form, head, rows, keys, dtype = blocking.form, blocking.head, blocking.rows, blocking.keys, blocking.form.k.dtype
    begin(draft, form, _NAME, (rows, keys), head, blocking.parts * blocking.stages + 1)
    draft.require([*tma_conditions(form), extent_of(form.d).at_most(head[0]), extent_of(form.e).at_most(head[1])])
    draft.require(_pairs(form) if store.width == 2 else [])
    shared, widths = Shared.begin(draft, form, (rows, keys), blocking.parts), sides_of(form, head)[1]
    layout, resident = blocking.best_layout(store), blocking.resident(store)
    slots = {slot.name: slot for ring in layout.rings for slot in ring.slots}
    score = WarpgroupInstruction(keys, dtype, dtype, F32, a_in_registers=blocking.holds_queries)
    mixes = (WarpgroupInstruction(x, dtype, dtype, F32, a_in_registers=True, b_transposed=True) for x in widths)
    code = _Code(
        resident_blocks=resident,
        tile=(rows, blocking.columns),
        roles=blocking.roles,
        layout=layout,
        order=longest_first(shared.of_tiles, blocking.facts, rows, blocking.parts, resident),
        loads=[x.load(shared.writer, slots[name]) for name, x in zip(form.operands, sources(form), strict=True)],
        store=store,
        sinks=[_sink(shared, store, widths[0])],
        head=head,
        holds_queries=blocking.holds_queries,
        takes_turns=blocking.takes_turns,
        score=draft.instruction("multiply_add", score),
        mix_calls=[draft.instruction("multiply_add", mix) for mix in mixes],
        **vars(shared.code(store.width, stores=store.kind != "tma")),
    )
    launch(draft, _NAME, code, shared.writer.params)
    shared.end()


ENGINE = Engine(_NAME, KNOBS, _propose, frozenset({"wgmma"}))
