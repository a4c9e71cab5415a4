"""How a wgmma kernel's sums leave the registers."""

import math
from dataclasses import dataclass
from typing import Literal

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.split import store_width
from kgen.engines.contraction.wgmma.feeds import FeedCode
from kgen.engines.contraction.wgmma.tma import map_conditions, tensor_map
from kgen.engines.draft import Draft
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction
from kgen.normal.loops import Group, extent_of, innermost
from kgen.symbolic import ONE, ZERO, Int

WARP_ROWS = 16
_CACHED_BYTES = 25e6  # half of L2


@dataclass(frozen=True)
class Store:
    """Each warp works alone, on slabs of its 16 rows by `columns`."""

    # tma: results go to a swizzled slab, and TMA stores that.
    # direct: from the fragments, where those fill whole sectors or the output is not contiguous along n.
    # staged: sums go through shared memory, and are finished row by row.
    kind: Literal["tma", "direct", "staged"]
    columns: int
    width: int  # of the epilogue
    turned: bool = False  # a TMA store of an output that is contiguous along m
    element_bytes: int = 2  # of what TMA stores

    @property
    def slab_bytes(self) -> int:
        row_bytes = {"tma": self.element_bytes * self.columns, "direct": 0, "staged": 4 * (self.columns + 8)}
        return WARP_ROWS * row_bytes[self.kind]


def _axes(form: Contraction, turned: bool) -> list[Group]:
    return [*((form.m, form.n) if turned else (form.n, form.m)), *((loop,) for loop in form.batch)]


def _tma_conditions(form: Contraction, turned: bool) -> list[Int]:
    (first, *others), axes = form.epilogue.stores, _axes(form, turned)
    if others or first.dtype.bits not in ((16,) if turned else (16, 32)):
        return [ZERO]
    return [*map_conditions(first, axes), extent_of(axes[0]).multiple_of(16 // first.dtype.bytes)]


def store_of(form: Contraction, facts: Facts, request: Request, block_n: int, parts: int) -> Store:
    first = form.epilogue.stores[0]
    columns, width, size = math.gcd(block_n, 64), store_width(form, facts, parts), first.dtype.bytes
    if parts == 1 and request.holds(_tma_conditions(form, turned=True)):
        return Store("tma", columns, 1, turned=True)
    if parts == 1 and width * size >= 16 and request.holds(_tma_conditions(form, turned=False)):
        return Store("tma", min(columns, 128 // size), 2, element_bytes=size)
    if parts > 1 or first.stride(innermost(form.n)) != ONE or (first.dtype.bits >= 32 and width > 1):
        return Store("direct", min(columns, 32), min(width, 2))
    columns = columns if first.dtype.bits == 8 else min(columns, 32)
    return Store("staged", columns, min(width, 8, columns // 2))


def tma_store(draft: Draft, params: Params, form: Contraction, facts: Facts, store: Store) -> FeedCode:
    """The body of `store_slab(p, from, tile, m, n)`."""
    (access,), indices = form.epilogue.stores, Indices(params, {"batch": form.batch})
    draft.require(_tma_conditions(form, store.turned))
    box = (WARP_ROWS, store.columns) if store.turned else (store.columns, WARP_ROWS)
    swizzle_bytes = store.element_bytes * box[0]
    name = params.tensor_map("y", tensor_map(access, _axes(form, store.turned), box, swizzle_bytes, access.dtype))
    at = [*("mn" if store.turned else "nm"), *map(indices.name, form.batch)]
    lines = ["const int batch = tile.batch;", *indices.split("batch")] if form.batch else []
    # An output that cannot stay in L2 anyway should not push the operands out; that is worth 5% where it dominates.
    streams = facts.out_bytes > max(_CACHED_BYTES, 0.6 * facts.total_bytes)
    policy = ", /* evict_first */ true" if streams else ""
    return FeedCode(name, [*lines, f"tma_store_{len(at)}d({name}, from, {{{', '.join(at)}}}{policy});"])
