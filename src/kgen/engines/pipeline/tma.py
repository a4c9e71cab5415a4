"""One object decides an operand's swizzle, boxes and descriptor, so that they cannot disagree."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from kgen.normal.loops import Access, Group, extent_of, innermost
from kgen.plan import Pointer, TensorMap
from kgen.symbolic import ZERO, Int, ceil_div, lift, round_up
from kgen.tables.dtypes import DType

SWIZZLE_BYTES = 128
SWIZZLE_PERIOD = 1024
_MAX_RANK = 5


@dataclass(frozen=True)
class Slot:
    """An operand's part of one stage: for each plane, boxes of `lines` swizzled lines."""

    name: str
    row: str  # the member of `Tile` that says where its rows start
    dtype: DType
    rows: int
    block_k: int
    k_major: bool
    _: KW_ONLY
    planes: int = 1
    cluster: int = 1  # this many blocks share the tile, and each loads its part of every box for all
    rank: str = "rank"  # this block's place among those
    receivers: str = ""  # their ranks in the whole cluster as a mask, unless they are all of it
    box_rows: int | None = None  # if it is not k-major, and its lines are shorter than they could be
    only_to_l2: bool = False  # its loads are prefetches

    @property
    def line_bytes(self) -> int:
        elements = self.block_k if self.k_major else self.box_rows or SWIZZLE_BYTES
        return min(SWIZZLE_BYTES, elements * self.dtype.bytes)

    @property
    def line_elements(self) -> int:
        return self.line_bytes // self.dtype.bytes

    @property
    def lines(self) -> int:
        return self.rows if self.k_major else self.block_k

    @property
    def boxes(self) -> int:
        return ceil_div(self.block_k if self.k_major else self.rows, self.line_elements)

    @property
    def box(self) -> tuple[int, int]:
        """What one block loads at a time, as a tensor map has it."""
        return self.line_elements, self.lines // self.cluster

    @property
    def box_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def plane_bytes(self) -> int:
        return self.boxes * self.box_bytes

    @cached_property
    def loaded_bytes(self) -> int:
        return self.planes * self.plane_bytes

    @cached_property
    def bytes(self) -> int:
        return round_up(self.loaded_bytes, SWIZZLE_PERIOD)

    @property
    def descriptor(self) -> str:
        """wgmma's descriptor without its address: the step between boxes, that between 8 lines, and the swizzle."""
        swizzle = {128: 1, 64: 2, 32: 3}[self.line_bytes]
        return f"{(self.box_bytes >> 4 & 0x3FFF) << 16 | (8 * self.line_bytes >> 4) << 32 | swizzle << 62:#x}ull"

    @property
    def k_step_bytes(self) -> int:
        """From one wgmma's 32 bytes of k to the next's."""
        return 32 if self.k_major else 16 * self.line_bytes

    def k_offset(self, step: str) -> str:
        """The bytes from a slot's start to those of its wgmma number `step` along k."""
        if not self.k_major or self.boxes == 1:
            return f"{step} * {self.k_step_bytes}"
        return f"({step} / 4 * {self.box_bytes} + {step} % 4 * 32)"

    @property
    def row_step_bytes(self) -> int:
        """From one block of 64 rows to the next."""
        return 64 * self.line_bytes if self.k_major else 64 // self.line_elements * self.box_bytes

    @property
    def own_lines(self) -> str:
        """What to add to a box's first line to get this block's."""
        return f" + {self.rank} * {self.lines // self.cluster}" if self.cluster > 1 else ""

    def loads(self, tensor_map: str, k: str, outer: Sequence[str]) -> list[str]:
        """All of a tile's boxes, from a map whose axes are k and the rows in either order, `outer`, and the planes."""
        first, second = (k, f"tile.{self.row}") if self.k_major else (f"tile.{self.row}", k)
        lines = []
        for plane, box in itertools.product(range(self.planes), range(self.boxes)):
            at = [plus(first, box * self.line_elements), second + self.own_lines, *outer]
            lines.append(self.load(tensor_map, plane * self.boxes + box, [*at, str(plane)] if self.planes > 1 else at))
        return lines

    def load(self, tensor_map: str, box: int | str, at: Sequence[str], offsets: Sequence[str] = ()) -> str:
        """`offsets` are those of a tap, for an im2col map."""
        if self.only_to_l2:
            return f"tma_prefetch_{len(at)}d({tensor_map}, {{{', '.join(at)}}});"
        to = f"to + {box} * {self.box_bytes}" if isinstance(box, str) else plus("to", box * self.box_bytes)
        arguments = [tensor_map, "barrier", *(f"{{{', '.join(values)}}}" for values in (at, offsets) if values)]
        kind = "im2col" if offsets else "load"
        if self.cluster > 1:
            to = f"{to} + {self.rank} * {self.box_bytes // self.cluster}"
            kind = "im2col_multicast" if offsets else "multicast"
            arguments.append(self.receivers or f"{(1 << self.cluster) - 1:#b}")
        return f"tma_{kind}_{len(at)}d({', '.join([to, *arguments])});"


@dataclass(frozen=True)
class TmaLoad:
    """The body of `load_<slot>(p, to, barrier, tile, k, rank)`, which fills a slot with the step that starts at k."""

    slot: Slot
    map: str
    lines: list[str]
    _: KW_ONLY
    k_type: str = "int"
    # Statements that fill `origin`, which holds `origins` numbers that are the same for all of a tile's steps.
    setup: Sequence[str] = ()
    origins: int = 0
    prefetches: Sequence[str] = ()  # the body of `prefetch_<slot>(p, tile, k, rank)`, if it is worth having


def plus(text: str, amount: int) -> str:
    return f"{text} + {amount}" if amount else text


def map_conditions(access: Access, axes: Sequence[Group]) -> list[Int]:
    """When TMA can walk an access. Each axis, fastest first, is one loop or none."""
    if access.guards or len(axes) > _MAX_RANK or any(len(axis) > 1 for axis in axes) or not axes[0]:
        return [ZERO]
    strides = [access.stride(loop) for axis in axes[1:] for loop in axis]
    return [*access.aligned(axes[0][0], 128 // access.dtype.bits), *(lift(1).at_most(stride) for stride in strides)]


def tensor_map(
    access: Access, axes: Sequence[Group], box: tuple[int, int], swizzle_bytes: int, dtype: DType
) -> TensorMap:
    size = access.dtype.bytes
    return TensorMap(
        Pointer(access.pointer.buffer, access.pointer.offset_bytes + access.offset.constant * size),
        dtype,
        tuple(map(extent_of, axes)),
        tuple(access.stride(innermost(axis)) * size if axis else lift(16) for axis in axes[1:]),
        box + (1,) * (len(axes) - 2),
        swizzle_bytes,
    )
