"""Where a finished tile's sums go: to a list of sinks, of which the first is the store.

Each warp works alone, on slabs of its 16 rows by some columns. A sink's template has a macro for each moment at which
it has something to say, and `templates/pipeline/sinks.j2` lists the moments.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import map_conditions, tensor_map
from kgen.normal.loops import Access, Group, extent_of
from kgen.symbolic import ZERO, Int, ceil_div
from kgen.tables.dtypes import DType

_WARP_ROWS = 16
_SUM_BYTES, _PADDING_SUMS = 4, 8  # the padding spreads a fragment's rows over the banks


@dataclass(frozen=True)
class Store:
    """How results leave the registers."""

    # tma: results go to a swizzled slab, and TMA stores that.
    # direct: from the fragments, where those fill whole sectors or the output is not contiguous along n.
    # rows: sums go through shared memory, and are finished row by row.
    kind: Literal["tma", "direct", "rows"]
    columns: int  # of a slab
    width: int  # of the epilogue
    turned: bool = False  # a TMA store of an output that is contiguous along m
    element_bytes: int = 2  # of what TMA stores

    @property
    def slab_bytes(self) -> int:
        padded = _SUM_BYTES * (self.columns + _PADDING_SUMS)
        return _WARP_ROWS * {"tma": self.element_bytes * self.columns, "direct": 0, "rows": padded}[self.kind]

    def per_row(self, block_n: int) -> int:
        """How many slabs a row of a tile takes. If they do not divide it, the last steps back."""
        return ceil_div(block_n, self.columns)

    @property
    def from_fragments(self) -> bool:
        """Whether a thread finishes the very sums that it holds."""
        return self.kind != "rows"


@dataclass(frozen=True)
class SinkCode:
    template: ClassVar[str]  # which knows this as `sink`


class DirectStore(SinkCode):
    template = "pipeline/store_direct.j2"


class RowStore(SinkCode):
    template = "pipeline/store_rows.j2"


@dataclass(frozen=True)
class Clipped:
    """TMA clips only at a tensor's edges, so the warp itself stores a slab that a tile's `end` cuts through."""

    side: str  # m or n
    limit: str  # of the other side
    declarations: list[str]
    address: str


@dataclass(frozen=True)
class TmaStore(SinkCode):
    template = "pipeline/store_tma.j2"
    map: str
    dtype: DType
    lines: list[str]  # the body of `store_slab(p, from, tile, m, n)`
    held: int  # slabs that wait in registers for the moment `during_step` of the next tile
    has_gaps: bool  # a tile may have no steps, or nothing to store
    clipped: Clipped | None


@dataclass(frozen=True)
class Output:
    """A tensor that TMA might store."""

    access: Access
    batch: Group
    m: Group
    n: Group
    ragged: str | None = None  # m or n, if a tile stops along it at its own `end`

    @property
    def _outer(self) -> Group:
        return tuple(loop for loop in self.batch if loop in self.access.offset.coefficients)

    def _axes(self, turned: bool) -> list[Group]:
        return [*((self.m, self.n) if turned else (self.n, self.m)), *((loop,) for loop in self._outer)]

    def conditions(self, turned: bool) -> list[Int]:
        dtype, axes = self.access.dtype, self._axes(turned)
        if dtype.bits not in ((16,) if turned else (16, 32)):
            return [ZERO]
        return [*map_conditions(self.access, axes), extent_of(axes[0]).multiple_of(16 // dtype.bytes)]

    def by_tma(
        self,
        draft: Draft,
        params: Params,
        store: Store,
        *,
        held: int = 0,
        streams: bool = False,
        has_gaps: bool = False,
    ) -> TmaStore:
        """An output that `streams` is the first to leave L2."""
        draft.require(self.conditions(store.turned))
        box = (_WARP_ROWS, store.columns) if store.turned else (store.columns, _WARP_ROWS)
        indices, dtype, swizzle_bytes = (
            Indices(params, {"batch": self.batch}),
            self.access.dtype,
            store.element_bytes * box[0],
        )
        name = params.tensor_map("y", tensor_map(self.access, self._axes(store.turned), box, swizzle_bytes, dtype))
        at = [*("mn" if store.turned else "nm"), *map(indices.name, self._outer)]
        lines = ["const int batch = tile.batch;", *indices.split("batch")] if self._outer else []
        policy = ", /* evict_first */ true" if streams else ""
        lines.append(f"tma_store_{len(at)}d({name}, from, {{{', '.join(at)}}}{policy});")
        return TmaStore(name, dtype, lines, held, has_gaps, self._clipped(params))

    def _clipped(self, params: Params) -> Clipped | None:
        if not self.ragged:
            return None
        indices = Indices(params, {"batch": self.batch, "m": self.m, "n": self.n})
        limit, address = indices.extent("n" if self.ragged == "m" else "m"), indices.address("y_at", self.access, True)
        return Clipped(self.ragged, limit, indices.declarations([self.access]), address)
