"""The sinks of a wgmma contraction: which kind of store it has, and what else takes its sums."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar, Protocol

from kgen.emit.params import Params
from kgen.engines.contraction.epilogue import Destination
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.split import store_width
from kgen.engines.contraction.wgmma.edges import may_finish_twice
from kgen.engines.contraction.wgmma.pair import PairTaker
from kgen.engines.contraction.wgmma.row_folds import RowFoldsTaker
from kgen.engines.cost import L2_BYTES
from kgen.engines.draft import Draft
from kgen.engines.pipeline.sinks import DirectStore, Output, RowStore, SinkCode, Store
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction, Pair, RowFolds, Sink
from kgen.normal.loops import Merger, innermost
from kgen.symbolic import ONE

_STEPPING_SLAB = 32
_DOMINANT_SHARE = 0.6  # of all the bytes that a kernel moves


class Taker(Protocol):
    """How wgmma serves one of the normal form's sinks."""

    label: ClassVar[str]  # starts the instance's name

    def refusal(self, facts: Facts, block_n: int, swapped: bool) -> str | None:
        """Why a schedule cannot have it."""

    def leaves(self, destination: Destination) -> Destination:
        """What is left for the store to do."""

    def lower(self, draft: Draft, params: Params, store: Store, block_n: int) -> SinkCode: ...


_TAKERS: Mapping[type[Sink], Callable[[Contraction], Taker]] = {Pair: PairTaker, RowFolds: RowFoldsTaker}


def further_sinks(form: Contraction) -> list[Taker]:
    """Those besides the store."""
    return [_TAKERS[type(sink)](form) for sink in form.epilogue.sinks]


def sinks_refusal(form: Contraction, facts: Facts, block_n: int, parts: int, swapped: bool) -> str | None:
    if form.epilogue.sinks and parts > 1:
        return "it fuses only where k is not split"
    return next(filter(None, (taker.refusal(facts, block_n, swapped) for taker in further_sinks(form))), None)


def _output(form: Contraction) -> Output:
    store = form.epilogue.stores[0]
    if not (form.has_factors or form.groups) or store.guards:
        return Output(store, form.batch, form.m, form.n, form.ragged_rows)
    merger = Merger([store])
    m, n = merger.group(form.m), merger.group(form.n)
    return Output(merger.access(store), form.batch, m, n, form.ragged_rows)


def store_of(form: Contraction, facts: Facts, request: Request, block_n: int, parts: int) -> Store:
    if not form.epilogue.stores:
        return Store("direct", math.gcd(block_n, 32), width=1)
    first, *others = form.epilogue.stores
    columns, width, size = math.gcd(block_n, 64), store_width(form, facts, parts), first.dtype.bytes
    # Slabs of 8 would be too many, so the last of some wider ones steps back into the one before it.
    slab = _STEPPING_SLAB if columns < 16 and block_n > _STEPPING_SLAB and may_finish_twice(form) else columns
    if parts == 1 and not others and slab >= 16:
        if request.holds(_output(form).conditions(turned=True)):
            return Store("tma", slab, width=1, turned=True)
        if width * size >= 16 and request.holds(_output(form).conditions(turned=False)):
            return Store("tma", min(slab, 128 // size), width=2, element_bytes=size)
    if columns < 16:
        return Store("direct", columns, min(width, 2))
    fills_sectors, is_pair = first.dtype.bits >= 32 and width > 1, form.a.twin or form.b.twin
    if parts > 1 or first.stride(innermost(form.n)) != ONE or fills_sectors or is_pair:
        return Store("direct", min(columns, 32), min(width, 2))
    columns = columns if first.dtype.bits == 8 else min(columns, 32)
    return Store("rows", columns, min(width, 2 if form.epilogue.sinks else 8, columns // 2))  # a fragment has runs of 2


def store_code(draft: Draft, params: Params, form: Contraction, facts: Facts, store: Store, held: int) -> SinkCode:
    if store.kind != "tma":
        return DirectStore() if store.kind == "direct" else RowStore()
    # An output that cannot stay in L2 anyway should not push the operands out; that is worth 5% where it dominates.
    streams = facts.out_bytes > max(L2_BYTES / 2, _DOMINANT_SHARE * facts.total_bytes)
    return _output(form).by_tma(draft, params, store, held=held, streams=streams, has_gaps=bool(form.groups))
