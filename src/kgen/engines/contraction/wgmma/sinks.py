"""The sinks of a wgmma contraction: which kind of store it has, and what else takes its sums."""

import math
from typing import Protocol

from kgen.emit.params import Params
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.split import store_width
from kgen.engines.contraction.wgmma.row_sums import RowSums
from kgen.engines.draft import Draft
from kgen.engines.pipeline.sinks import DirectStore, Output, RowStore, SinkCode, Store
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction
from kgen.normal.loops import innermost
from kgen.symbolic import ONE, Int

_HALF_OF_L2_BYTES = 25e6
_DOMINANT_SHARE = 0.6  # of all the bytes that a kernel moves


class Sink(Protocol):
    def refusal(self, store: Store, parts: int, swapped: bool) -> str | None:
        """Why a schedule cannot have it."""

    def lower(self, draft: Draft, params: Params, store: Store, row_tiles: Int) -> SinkCode:
        """`row_tiles` lie along a row of the output."""


def further_sinks(form: Contraction) -> list[Sink]:
    """Those besides the store."""
    return [RowSums(form)] if form.epilogue.row_sums else []


def _output(form: Contraction) -> Output:
    return Output(form.epilogue.stores[0], form.batch, form.m, form.n)


def store_of(form: Contraction, facts: Facts, request: Request, block_n: int, parts: int) -> Store:
    first, *others = form.epilogue.stores
    columns, width, size = math.gcd(block_n, 64), store_width(form, facts, parts), first.dtype.bytes
    if parts == 1 and not others:
        if request.holds(_output(form).conditions(turned=True)):
            return Store("tma", columns, width=1, turned=True)
        if width * size >= 16 and request.holds(_output(form).conditions(turned=False)):
            return Store("tma", min(columns, 128 // size), width=2, element_bytes=size)
    if parts > 1 or first.stride(innermost(form.n)) != ONE or (first.dtype.bits >= 32 and width > 1):
        return Store("direct", min(columns, 32), min(width, 2))
    columns = columns if first.dtype.bits == 8 else min(columns, 32)
    return Store("rows", columns, min(width, 8, columns // 2))


def store_code(draft: Draft, params: Params, form: Contraction, facts: Facts, store: Store, held: int) -> SinkCode:
    if store.kind != "tma":
        return DirectStore() if store.kind == "direct" else RowStore()
    # An output that cannot stay in L2 anyway should not push the operands out; that is worth 5% where it dominates.
    streams = facts.out_bytes > max(_HALF_OF_L2_BYTES, _DOMINANT_SHARE * facts.total_bytes)
    return _output(form).by_tma(draft, params, store, held=held, streams=streams)
