"""A convolution's operand as TMA sees it: where it lies, or as a packed copy."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kgen.engines.contraction.facts import Layout, layout_of
from kgen.engines.contraction.wgmma.feeds import stored_as
from kgen.engines.contraction.wgmma.pack import LINE_ALIGNMENT, pack, pack_cost
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import Slot, map_conditions
from kgen.engines.schedule import Request
from kgen.normal.contraction import Operand
from kgen.normal.loops import Access, Affine, Group, Loop, Merger, extent_of, without_units
from kgen.symbolic import ONE, Int, round_up
from kgen.tables.dtypes import DType


@dataclass(frozen=True)
class View:
    """An access with one loop, or none, for each axis of a tensor map."""

    access: Access
    axes: list[Group]
    conditions: list[Int]


@dataclass(frozen=True)
class Packing:
    """The copy is laid out as (batch, rows, line)."""

    batch: Group
    rows: Group
    line: Group
    merged: tuple[Group, Group, Group]  # the same, as the pre-pass reads them
    operand: Operand  # in terms of those
    layout: Layout
    bytes: float  # read and written
    overlaps: Mapping[Loop, Int] = field(default_factory=dict)  # the strides of other loops that run along a line


@dataclass(frozen=True)
class Source:
    operand: Operand
    axes: tuple[Group, ...]  # of the tensor map, fastest first
    packing: Packing | None = None

    @property
    def pack_bytes(self) -> float:
        return self.packing.bytes if self.packing else 0

    def lower(self, draft: Draft, slot: Slot) -> View:
        """Add any pre-pass. Planes are the view's last axis."""
        if packing := self.packing:
            copy, copy_axes = pack(draft, replace(slot, k_major=True), packing.operand, packing.merged, packing.layout)
            strides, pitch = dict(packing.overlaps), copy.stride(copy_axes[1][0])
            for group, unit in ((packing.line, ONE), (packing.batch + packing.rows, pitch)):
                strides |= {loop: unit * extent_of(group[i + 1 :]) for i, loop in enumerate(group)}
            planes = copy_axes[-1:] if slot.planes > 1 else []
            strides |= {loop: copy.stride(loop) for (loop,) in planes}
            view = view_of(replace(copy, offset=Affine(strides)), [*self.axes, *planes])
        else:
            (access,) = self.operand.loads.values()
            view = view_of(access, self.axes)
        draft.require(view.conditions)
        return view


def view_of(access: Access, axes: Sequence[Group]) -> View:
    strides: dict[Loop, Int] = {}
    flat: list[Group] = []
    conditions = []
    for axis in axes:
        loops = without_units(axis)
        conditions += [
            access.stride(outer).equals(access.stride(inner) * inner.extent)
            for outer, inner in itertools.pairwise(loops)
        ]
        whole = Loop(extent_of(axis))
        if loops or not flat:
            strides[whole] = access.stride(loops[-1]) if loops else ONE
            conditions.append(ONE.at_most(whole.extent))
        flat.append((whole,) if whole in strides else ())
    merged = replace(access, offset=Affine(strides, access.offset.constant))
    return View(merged, flat, [*conditions, *map_conditions(merged, flat)])


def in_place(operand: Operand, axes: Sequence[Group], dtype: DType, request: Request) -> Source | None:
    access = stored_as(operand, dtype)
    usable = access is not None and request.holds(view_of(access, axes).conditions)
    return Source(operand, tuple(axes)) if usable else None


def packing_of(operand: Operand, groups: tuple[Group, Group, Group], element_bytes: int, request: Request) -> Packing:
    merger = Merger(operand.loads.values())
    batch, rows, line = (merger.group(without_units(group)) for group in groups)
    operand = operand.mapped(merger.access)
    layout = layout_of(operand, rows, line, request)
    line_bytes = round_up(extent_of(line)(request.values) * element_bytes, LINE_ALIGNMENT)
    written = extent_of(batch + rows)(request.values) * line_bytes
    return Packing(
        *groups,
        (batch, rows, line),
        operand,
        layout,
        pack_cost(layout, extent_of(batch + rows + line)(request.values), written),
    )
