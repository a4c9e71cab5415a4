"""Brings narrow elements to shared memory by TMA, as they are stored. The consumers widen them in registers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.feeds import batch_coordinates
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import SWIZZLE_BYTES, Slot, TmaLoad, map_conditions, plus
from kgen.normal.loops import Access, Affine, Assume, Group, Loop, Merger, extent_of, innermost, is_ragged
from kgen.plan import Pointer, TensorMap
from kgen.symbolic import ONE, Int, Values, ceil_div, lift
from kgen.tables.dtypes import S32, U8

_SHUFFLED_ROWS = 8


@dataclass(frozen=True)
class RawAddress:
    """The C++ of a thread's own address of the element `along` a `line` of a `batch`."""

    declarations: list[str]
    address: str
    word_pitch: str | None  # from one of a row's words to the next, unless they are neighbours


@dataclass(frozen=True)
class RawFeed:
    # What is contiguous: k; the rows; or the rows of words, each of which holds a short run of k.
    along: Literal["k", "rows", "words"]
    access: Access
    axes: list[Group]  # the fastest first
    batch: Group
    conditions: list[Int]
    shuffle: tuple[int, ...] = (0,)  # where each of so many rows lies among them
    pack_bytes: float = 0

    @property
    def k_major(self) -> bool:
        return self.along == "k"

    @property
    def rows_in_memory(self) -> list[int]:
        """The inverse of the shuffle."""
        return sorted(range(len(self.shuffle)), key=self.shuffle.__getitem__)

    @property
    def bits(self) -> int:
        return self.access.dtype.bits

    @property
    def _per_unit(self) -> tuple[int, int]:
        """The rows and the k in what TMA takes for an element."""
        return {"k": (1, 8 // self.bits), "rows": (8 // self.bits, 1), "words": (1, 32 // self.bits)}[self.along]

    def slot(self, rows: int, block_k: int) -> Slot:
        rows, block_k = rows // self._per_unit[0], block_k // self._per_unit[1]
        dtype = S32 if self.along == "words" else U8
        box_rows = next(side for side in (SWIZZLE_BYTES, 64, 32, 1) if rows % side == 0)
        return Slot("a", "m", dtype, rows, block_k, self.k_major, box_rows=box_rows)

    def lower(self, draft: Draft, params: Params, slot: Slot) -> TmaLoad:
        draft.require([*self.conditions, *map_conditions(self.access, self.axes)])
        access, (fast, *others) = self.access, self.axes
        described = TensorMap(
            Pointer(access.pointer.buffer, access.pointer.offset_bytes + access.offset.constant * self.bits // 8),
            slot.dtype,
            (ceil_div(extent_of(fast), slot.dtype.bits // self.bits), *map(extent_of, others)),
            tuple(access.stride(innermost(axis)) * self.bits // 8 if axis else lift(16) for axis in others),
            slot.box + (1,) * len(others[1:]),
            slot.line_bytes,
        )
        name = params.tensor_map(slot.name, described)
        lines, outer = batch_coordinates(params, self.batch, tuple(loop for axis in others[1:] for loop in axis))
        row, k = (x if per == 1 else f"{x} / {per}" for x, per in zip(("tile.m", "k"), self._per_unit, strict=True))
        first, second = (k, row) if self.k_major else (row, k)
        loads, prefetches = (
            [x.load(name, i, [plus(first, i * slot.line_elements), second, *outer]) for i in range(slot.boxes)]
            for x in (slot, replace(slot, only_to_l2=True))
        )
        return TmaLoad(slot, name, lines + loads, prefetches=lines + prefetches)

    def addressed(self, draft: Draft, params: Params, name: str) -> RawAddress:
        """For a kernel that reads it with no TMA."""
        draft.require([*self.conditions, *map_conditions(self.access, self.axes)])
        indices = Indices(params, {"batch": self.batch, "line": self.axes[1], "along": self.axes[0]})
        address, pitch = indices.address(name, self.access), self.access.stride(innermost(self.axes[1]))
        return RawAddress(
            indices.declarations([self.access]),
            f"({address}).byte" if self.access.dtype.is_packed else address,
            None if self.k_major else params.offset(f"{name}_words", pitch * self.bits // 32),
        )


def raw_feed(access: Access, groups: tuple[Group, Group, Group], holds: Assume, values: Values) -> RawFeed | None:
    """`groups` are the batch, the rows and k."""
    (batch, rows, k), merger = groups, Merger([access])
    rows, k, access = merger.group(rows), merger.group(k), merger.access(access)
    outer = {loop: access.stride(loop) for loop in batch if loop in access.offset.coefficients}
    for along, length, slow, conditions, shuffle in _readings(access, rows, k, values):
        fast = Loop(length)
        strides = {fast: ONE, **{loop: access.stride(loop) for loop in slow}, **outer}
        seen = replace(access, offset=Affine(strides, access.offset.constant))
        axes = [(fast,), slow, *((loop,) for loop in outer)]
        if holds([*conditions, *map_conditions(seen, axes)]):
            return RawFeed(along, seen, axes, batch, conditions, shuffle)
    return None


_Reading = tuple[Literal["k", "rows", "words"], Int, Group, list[Int], tuple[int, ...]]


def _readings(access: Access, rows: Group, k: Group, values: Values) -> Iterator[_Reading]:
    """The ways to see it as lines: their length in elements, what counts them, the conditions, and any shuffle."""
    per_word = 32 // access.dtype.bits
    if len(k) == 1:
        yield "k", extent_of(k), rows, [access.stride(k[0]).equals(1)], (0,)
    if is_ragged(rows):
        return
    if len(k) == 2 and len(rows) == 1:
        words = [k[1].extent.equals(per_word), access.stride(k[1]).equals(1), access.stride(rows[0]).equals(per_word)]
        yield "words", extent_of(rows) * per_word, k[:1], words, (0,)
    inner = rows[1:]
    if rows and _SHUFFLED_ROWS % max(1, count := extent_of(inner)(values)) == 0:
        steps = ([i * access.stride(loop)(values) for i in range(loop.extent(values))] for loop in inner)
        shuffle = tuple(map(sum, itertools.product(*steps)))
        fixed = [x.equals(x(values)) for loop in inner for x in (loop.extent, access.stride(loop))]
        if sorted(shuffle) == list(range(count)):
            yield "rows", extent_of(rows), k, [*fixed, access.stride(rows[0]).equals(count)], shuffle
