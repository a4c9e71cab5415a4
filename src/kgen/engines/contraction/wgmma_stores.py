"""How a wgmma kernel's sums leave the registers."""

import math
from dataclasses import dataclass
from typing import Literal

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.feeds import FeedCode
from kgen.engines.contraction.split import store_width
from kgen.engines.contraction.tma import map_conditions, tensor_map
from kgen.engines.draft import Draft
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction
from kgen.normal.loops import Group, innermost
from kgen.symbolic import ONE

WARP_ROWS = 16
_CACHED_BYTES = 25e6  # half of L2


@dataclass(frozen=True)
class Store:
    """Each warp works alone, on slabs of its 16 rows by `columns`."""

    # tma: results go through stmatrix to a swizzled slab, and TMA stores that.
    # direct: from the fragments, where those fill whole sectors or the output is not contiguous along n.
    # staged: sums go through shared memory, and are finished row by row.
    kind: Literal["tma", "direct", "staged"]
    columns: int
    width: int  # of the epilogue

    @property
    def slab_bytes(self) -> int:
        return WARP_ROWS * {"tma": 2 * self.columns, "direct": 0, "staged": 4 * (self.columns + 8)}[self.kind]


def _axes(form: Contraction) -> list[Group]:
    return [form.n, form.m, *((loop,) for loop in form.batch)]


def store_of(form: Contraction, facts: Facts, request: Request, block_n: int, parts: int) -> Store:
    first, *others = form.epilogue.stores
    columns, width = math.gcd(block_n, 64), store_width(form, facts, parts)
    if parts > 1 or first.stride(innermost(form.n)) != ONE or (first.dtype.bits >= 32 and width > 1):
        return Store("direct", min(columns, 32), min(width, 2))
    if (
        not others
        and first.dtype.bits == 16
        and width == 8
        and columns >= 16
        and request.holds(map_conditions(first, _axes(form)))
    ):
        return Store("tma", columns, 2)
    columns = columns if first.dtype.bits == 8 else min(columns, 32)
    return Store("staged", columns, min(width, 8, columns // 2))


def tma_store(draft: Draft, params: Params, form: Contraction, facts: Facts, store: Store) -> FeedCode:
    """The body of `store_slab(p, from, tile, m, n)`."""
    (access,), indices = form.epilogue.stores, Indices(params, {"batch": form.batch})
    draft.require([*map_conditions(access, _axes(form)), form.n[0].extent.multiple_of(8)])
    name = params.tensor_map(
        "y", tensor_map(access, _axes(form), (store.columns, WARP_ROWS), 2 * store.columns, access.dtype)
    )
    at = ["n", "m", *map(indices.name, form.batch)]
    lines = ["const int batch = tile.batch;", *indices.split("batch")] if form.batch else []
    # An output that cannot stay in L2 anyway should not push the operands out; that is worth 5% where it dominates.
    streams = facts.out_bytes > max(_CACHED_BYTES, 0.6 * facts.total_bytes)
    policy = ", /* evict_first */ true" if streams else ""
    return FeedCode(name, [*lines, f"tma_store_{len(at)}d({name}, from, {{{', '.join(at)}}}{policy});"])
