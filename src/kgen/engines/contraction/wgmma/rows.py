"""Gathers picked rows straight into the ring. Hopper's TMA cannot, so a whole warpgroup copies them by cp.async."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.emit.vectors import found_offset, run_conditions
from kgen.engines.contraction.wgmma.feeds import Feed, MatrixFeed, Wiring
from kgen.engines.draft import Draft
from kgen.engines.pipeline.roles import GROUP_WARPS
from kgen.engines.pipeline.tma import Slot
from kgen.engines.schedule import Request
from kgen.normal.loops import Access, Affine, Group, extent_of, is_ragged
from kgen.symbolic import Int
from kgen.tables.dtypes import DType

_PIECE_BYTES = 16
_THREADS = 32 * GROUP_WARPS
_MOST_LAG = 4


@dataclass(frozen=True)
class RowGather:
    """What `contraction/wgmma/rows.j2` spells out."""

    slot: Slot
    pointer: str
    offset_type: str
    lines: list[str]  # these return where a row starts, or -1
    length: str  # of a row


@dataclass(frozen=True)
class RowFeed:
    access: Access
    groups: tuple[Group, Group, Group]  # the batch, the rows and k
    k_major: bool = True
    pack_bytes: float = 0

    @property
    def conditions(self) -> list[Int]:
        return run_conditions(self.access, (), self.groups[2][0], _PIECE_BYTES // self.access.dtype.bytes)

    def lower(self, draft: Draft, params: Params, slot: Slot) -> RowGather:
        draft.require(self.conditions)
        (batch, rows, k), base = self.groups, self.access.base
        assert base
        along_rows = Affine({loop: x for loop, x in base.coefficients.items() if loop not in k}, base.constant)
        first = replace(self.access, base=along_rows)
        indices = Indices(params, {"batch": batch, "row": rows})
        lines, offset, is_inside = found_offset(draft.assume, indices, slot.name, first)
        lines = [*indices.declarations([first]), *lines, f"return op_select<Offset>({is_inside}, {offset}, -1);"]
        pointer = params.pointer(slot.name, first)
        return RowGather(slot, pointer, params.offset_type, lines, params.count("k", extent_of(k)))


def rounds(slot: Slot) -> int:
    """The pieces that each thread copies in a step."""
    return -(-slot.loaded_bytes // (_PIECE_BYTES * _THREADS))


def lag(stages: int) -> int:
    """The steps whose copies a producer leaves in flight. The consumers must still have one to work on."""
    return min(_MOST_LAG, (stages - 1) // 2)


def with_rows_gathered(wiring: Wiring, types: tuple[DType, DType], request: Request) -> Wiring | None:
    """If one operand is only rows that are picked, which would otherwise be copied first."""
    a, b = (_gathered(feed, dtype, request) for feed, dtype in zip((wiring.a, wiring.b), types, strict=True))
    if (a is None) == (b is None) or (wiring.form.a if a else wiring.form.b).twin:
        return None
    return replace(wiring, a=a or wiring.a, b=b or wiring.b)


def _gathered(feed: Feed, dtype: DType, request: Request) -> RowFeed | None:
    if not isinstance(feed, MatrixFeed) or not is_ragged(feed.rows) or len(feed.k) != 1 or dtype.bits > 16:
        return None
    access = feed.operand.loads.get(feed.operand.value)
    if not access or access.dtype != dtype or not access.lookups or any(feed.k[0] in x.loops for x in access.lookups):
        return None
    found = RowFeed(access, (feed.batch, feed.rows, feed.k))
    return found if request.holds(found.conditions) else None
