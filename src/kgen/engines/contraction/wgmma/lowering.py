"""Writes a wgmma contraction, by filling in the pipeline's hooks."""

import functools
from dataclasses import dataclass, replace

from kgen.emit.params import Params
from kgen.engines.contraction.epilogue import Finisher, finisher
from kgen.engines.contraction.facts import Facts, begin
from kgen.engines.contraction.groups import chosen_order, group_order
from kgen.engines.contraction.split import combine, destination
from kgen.engines.contraction.wgmma.arithmetic import PAIRED_TEMPLATE, Arithmetic
from kgen.engines.contraction.wgmma.blocking import Blocking
from kgen.engines.contraction.wgmma.edges import last_starts, steps_back
from kgen.engines.contraction.wgmma.feeds import Gather
from kgen.engines.contraction.wgmma.holding import held_slot, holding_conditions
from kgen.engines.contraction.wgmma.im2col.walk import WalkCode
from kgen.engines.contraction.wgmma.rows import RowFeed, RowGather, lag
from kgen.engines.contraction.wgmma.scaling import ScalingCode
from kgen.engines.contraction.wgmma.sinks import further_sinks, store_code
from kgen.engines.contraction.wgmma.widening import WideningCode
from kgen.engines.draft import Draft
from kgen.engines.pipeline.kernel import PipelineCode, launch
from kgen.engines.pipeline.order import TileOrder, bands
from kgen.engines.pipeline.sinks import Store
from kgen.engines.pipeline.tma import Slot, TmaLoad
from kgen.normal.loops import extent_of
from kgen.symbolic import ONE, ceil_div
from kgen.tables.matrix import WarpgroupInstruction

_HEAD_START_BYTES = 32 << 10  # for an SM. More would hold up the first real loads, where a block does not start early.


@dataclass(frozen=True, kw_only=True)
class _Code(PipelineCode):
    template = "contraction/wgmma/kernel.j2"
    a: Slot
    b: Slot
    held: Slot | None
    gathers: list[Gather]
    rows: RowGather | None
    lag: int
    fold_k: int
    head_steps: int  # that are prefetched while the previous kernel ends
    steps: str  # of every tile, unless there is a walk
    walk: WalkCode | None
    may_be_empty: bool  # a tile may have no steps
    is_grouped: bool
    ragged: str | None
    rests: bool
    arithmetic: Arithmetic
    transform: str  # its template
    twin: Slot | None
    instruction_n: int
    wgmma: str
    finisher: Finisher
    widening: WideningCode | None
    scaling: ScalingCode | None


def _instruction(blocking: Blocking) -> WarpgroupInstruction:
    kind, in_registers = blocking.arithmetic, blocking.arithmetic.transform.in_registers
    return WarpgroupInstruction(
        n=blocking.instruction_n,
        a_type=kind.b_type if in_registers else kind.a_type,
        b_type=kind.b_type,
        d_type=blocking.wiring.form.accumulator,
        a_in_registers=in_registers,
        a_transposed=not (blocking.a.k_major or in_registers),
        b_transposed=not blocking.b.k_major,
    )


def _order(draft: Draft, params: Params, blocking: Blocking, parts: int, is_stepped: bool) -> TileOrder:
    form, (block_m, block_n, _), cluster = blocking.wiring.form, blocking.tile, blocking.cluster
    if form.ragged:
        return group_order(draft, params, form, (block_m, block_n), parts=parts, stacked=cluster, table=blocking.table)
    batch, job_rows = form.groups.others(form.batch) if form.groups else extent_of(form.batch), block_m * cluster
    rows, columns = ceil_div(extent_of(form.m), job_rows), ceil_div(extent_of(form.n), block_n * blocking.across)
    order = bands(
        params, batch=batch, rows=rows, columns=columns, job_rows=job_rows, parts=parts, batched=bool(form.batch)
    )
    if is_stepped:
        return replace(order, last_starts=tuple(params.count("last_start", x) for x in last_starts(blocking)))
    return chosen_order(draft, params, form.groups, order) if form.groups else order


def _head_steps(blocking: Blocking, loads: list[TmaLoad]) -> int:
    step_bytes = sum(load.slot.loaded_bytes for load in loads if load.prefetches)
    if blocking.wiring.form.groups or blocking.wiring.windows or not step_bytes:
        return 0
    return ceil_div(_HEAD_START_BYTES * min(2, blocking.resident), step_bytes * blocking.resident)


def lower(blocking: Blocking, facts: Facts, store: Store, stages: int, parts: int, draft: Draft) -> None:
    wiring, form, (block_m, block_n, block_k) = blocking.wiring, blocking.wiring.form, blocking.tile
    transform, takers = blocking.arithmetic.transform, further_sinks(form)
    begin(draft, form, "_".join([*(taker.label for taker in takers), transform.label]), blocking.tile, parts * stages)
    draft.require([ONE.at_most(extent_of(form.k))])
    if held := held_slot(blocking, facts, stages, parts):
        draft.require(holding_conditions(blocking, held, stages))
    stored_parts = parts // blocking.joined
    sums, layout = (
        destination(draft, form, stored_parts),
        blocking.best_layout(stages, store, blocking.room(facts.target)),
    )
    widening, scaling = blocking.way.widening, blocking.way.scaling
    scales = [*scaling.rows.accesses, *scaling.columns.accesses] if scaling else []
    rows_read = [feed.access for feed in wiring.feeds if isinstance(feed, RowFeed)]
    params = draft.params(
        [
            *sums.accesses,
            *scales,
            *form.ends,
            *(form.accesses if (blocking.gathering and not rows_read) or widening else rows_read),
        ]
    )
    feeds = [feed.lower(draft, params, slot) for feed, slot in zip(wiring.feeds, blocking.slots, strict=True)]
    walk = wiring.walk.lower(params, parts) if wiring.walk else None
    stored = store_code(draft, params, form, facts, store, blocking.held_slabs(store, layout.slabs))
    ending = functools.reduce(lambda left, taker: taker.leaves(left), takers, sums)
    loads = [feed for feed in feeds if isinstance(feed, TmaLoad)]
    code = _Code(
        resident_blocks=blocking.resident,
        head_steps=_head_steps(blocking, loads),
        tile=(block_m, blocking.columns),
        roles=blocking.roles,
        layout=layout,
        a=blocking.a,
        b=blocking.b,
        held=held,
        loads=loads,
        gathers=[feed for feed in feeds if isinstance(feed, Gather)],
        rows=next((feed for feed in feeds if isinstance(feed, RowGather)), None),
        lag=lag(stages),
        fold_k=blocking.fold_k,
        steps=params.count("steps", ceil_div(extent_of(form.k), block_k * parts)),
        walk=walk,
        may_be_empty=walk.may_be_empty if walk else bool(form.groups),
        order=_order(draft, params, blocking, stored_parts, steps_back(blocking, facts)),
        is_grouped=bool(form.groups),
        ragged=form.ragged,
        rests=blocking.rests,
        arithmetic=blocking.arithmetic,
        transform=PAIRED_TEMPLATE if blocking.twin and not widening else transform.template,
        twin=blocking.twin,
        instruction_n=blocking.instruction_n,
        wgmma=draft.instruction("multiply_add", _instruction(blocking)),
        store=store,
        sinks=[stored, *(taker.lower(draft, params, store, block_n) for taker in takers)],
        finisher=finisher(draft, params, ending, store.width, stores=store.kind != "tma"),
        widening=widening.lower(draft, params, blocking.blocks_m, block_k, parts) if widening else None,
        scaling=scaling.lower(draft, params, blocking.columns, blocking.fold_k) if scaling else None,
    )
    launch(draft, "wgmma", code, params)
    combine(draft, form, sums, stored_parts)
