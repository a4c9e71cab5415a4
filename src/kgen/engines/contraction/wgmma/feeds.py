"""How each operand of a wgmma kernel reaches shared memory: by TMA, from where it lies or from a packed copy."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.facts import Layout, layout_of
from kgen.engines.contraction.operands import MatrixReader
from kgen.engines.contraction.wgmma.arithmetic import Arithmetic
from kgen.engines.contraction.wgmma.im2col.walk import TapWalk
from kgen.engines.contraction.wgmma.pack import LINE_ALIGNMENT, pack, pack_cost, varying
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import Slot, TmaLoad, map_conditions, plus, tensor_map
from kgen.engines.schedule import Knobs, Request
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.loops import Access, Group, Loop, Merger, extent_of, is_ragged, widened
from kgen.symbolic import Int, round_up
from kgen.tables.dtypes import F32, TF32, DType


@dataclass(frozen=True)
class Gather:
    """A slot that the producers fill themselves, as `contraction/wgmma/gather.j2` spells out."""

    slot: Slot
    reader: MatrixReader


class Feed(Protocol):
    @property
    def k_major(self) -> bool:
        """How the tile lies in shared memory."""

    @property
    def pack_bytes(self) -> float:
        """What a pre-pass reads and writes; 0 if there is none."""

    def lower(self, draft: Draft, params: Params, slot: Slot) -> object:
        """Add any pre-pass to the draft, and the tensor map to the parameters. Returns what a template spells out."""


@dataclass(frozen=True)
class Windows:
    """What the cost model knows of an image that TMA reads through a window."""

    operand: str  # a or b
    outside: float  # the share of it that is filled with zeros
    skipped: float  # the share of it that a stride longer than the filter steps over
    straddles: bool  # whether its lines start in the middle of cache lines


@dataclass(frozen=True)
class Wiring:
    """A way to feed a contraction. Its form may group the loops differently from the normal one."""

    form: Contraction
    a: Feed
    b: Feed
    knobs: Knobs = field(default_factory=dict)
    depth: int | None = None  # a tile's k, if the feeds depend on it
    walk: TapWalk | None = None  # the feeds then take a `Walk` for k
    box_rows: Mapping[str, int] = field(default_factory=dict)  # for a or b, if it comes in whole boxes of so many rows
    windows: Windows | None = None
    twin: Feed | None = None  # of whichever operand has one

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return (self.a, self.b, *filter(None, [self.twin]))


@dataclass(frozen=True)
class MatrixFeed:
    operand: Operand
    batch: Group
    rows: Group
    k: Group
    layout: Layout
    k_major: bool
    pack_bytes: float
    planes: int  # of each element. Any more that a slot has hold the rows that follow.
    rounds: Group = ()  # if k is only the innermost loop of the sum: all of them, with that one padded to whole steps

    def lower(self, draft: Draft, params: Params, slot: Slot) -> TmaLoad:
        whole, slot, batch = slot, replace(slot, planes=self.planes), varying(self.batch, self.operand)
        if self.pack_bytes:
            access, axes = pack(draft, slot, self.operand, (batch, self.rows, self.k), self.layout)
        else:
            (access,) = self.operand.loads.values()
            matrix = (self.k, self.rows) if self.k_major else (self.rows, self.k)
            axes = [*matrix, *((loop,) for loop in batch + self.rounds[:-1])]
        draft.require(map_conditions(access, axes))
        name = params.tensor_map(slot.name, tensor_map(access, axes, slot.box, slot.line_bytes, slot.dtype))
        lines, outer = batch_coordinates(params, self.batch, batch)
        k = "k"
        if self.rounds:
            summed = Indices(params, {"k": self.rounds})
            *rounds, k = map(summed.name, self.rounds)
            lines, outer = lines + summed.split("k"), outer + rounds
        if self.pack_bytes and batch:
            # The copy has one batch axis.
            strides = (params.count("copy_batch", extent_of(batch[i + 1 :])) for i in range(len(batch)))
            outer = [
                " + ".join(index if by == "1" else f"{index} * {by}" for index, by in zip(outer, strides, strict=True))
            ]
        # A copy is still being written when the kernel starts.
        prefetches = [] if self.pack_bytes else lines + replace(slot, only_to_l2=True).loads(name, k, outer)
        lines += slot.loads(name, k, outer)
        for start in range(slot.rows, whole.planes // slot.planes * slot.rows, slot.rows):
            further = replace(slot, row=plus(slot.row, start))
            lines += [f"to += {slot.loaded_bytes};", *further.loads(name, k, outer)]
        return TmaLoad(whole, name, lines, prefetches=prefetches)


def batch_coordinates(params: Params, batch: Group, wanted: Group) -> tuple[list[str], list[str]]:
    """Statements that split a tile's batch, and the indices of some of its loops."""
    indices = Indices(params, {"batch": batch})
    lines = ["const int batch = tile.batch;", *indices.split("batch")] if wanted else []
    return lines, [indices.name(loop) for loop in wanted]


def wirings(form: Contraction, arithmetic: Arithmetic, request: Request) -> Iterator[Wiring]:
    forms = [form]
    outer_m, outer_n = form.m[:-1], () if form.epilogue.row_folds else form.n[:-1]
    if (outer_m or outer_n) and not form.groups and not any(access.guards for access in form.accesses):
        # TMA walks one loop for each side of a tile. The others can be batch loops, at the cost of more ragged tiles.
        forms.append(replace(form, batch=form.batch + outer_m + outer_n, m=form.m[-1:], n=form.n[len(outer_n) :]))
    for each in forms:
        sides = (
            (each.a, each.m, arithmetic.a_type, 1),
            (each.b, each.n, arithmetic.b_type, arithmetic.transform.b_planes),
        )
        a, b = (matrix_feed(each, x.halves[0], rows, dtype, planes, request) for x, rows, dtype, planes in sides)
        twins = (matrix_feed(each, x.twin, rows, dtype, planes, request) for x, rows, dtype, planes in sides if x.twin)
        wiring = Wiring(each, a, b, twin=next(twins, None))
        yield wiring
        yield from _in_rounds(wiring, arithmetic, request)


def _in_rounds(packed: Wiring, arithmetic: Arithmetic, request: Request) -> Iterator[Wiring]:
    """TMA walks one loop of a sum. The others, such as the images of a weight gradient, can be rounds of that one."""
    form, outer = packed.form, packed.form.k[:-1]
    if not outer or not arithmetic.is_plain or form.groups or form.has_factors or packed.twin:
        return
    one_round = replace(form, batch=form.batch + outer, k=form.k[-1:])
    sides = ((form.a, form.m, arithmetic.a_type), (form.b, form.n, arithmetic.b_type))
    feeds = [matrix_feed(one_round, operand, rows, dtype, 1, request) for operand, rows, dtype in sides]
    # A split's steps may run past the last round, where both operands must read as zeros.
    if any(feed.pack_bytes or varying(outer, feed.operand) != outer for feed in feeds):
        return
    inner = form.k[-1]
    for depth in padding_depths(inner.extent, arithmetic, request):
        padded = Loop(round_up(inner.extent, depth), inner.dims)
        pad = functools.partial(widened, loop=inner, wider=padded)
        a, b = (replace(feed, batch=form.batch, rounds=(*outer, padded)) for feed in feeds)
        yield Wiring(replace(form, k=a.rounds, a=form.a.mapped(pad), b=form.b.mapped(pad)), a, b, depth=depth)


def padding_depths(extent: Int, arithmetic: Arithmetic, request: Request) -> list[int]:
    """For a loop that is padded to whole steps. Of the depths that pad it alike, only the deepest is of use."""
    depths = {round_up(extent, x)(request.values): x for x in reversed(arithmetic.depths)}.values()
    return [depth for _, _, depth in request.options("tile", [(0, 0, depth) for depth in depths])]


def stored_as(operand: Operand, dtype: DType) -> Access | None:
    """Where the operand already lies in memory as `dtype`, if it does. tf32 is stored as f32."""
    return operand.plain if operand.dtype == (F32 if dtype == TF32 else dtype) else None


def matrix_feed(
    form: Contraction, operand: Operand, rows: Group, dtype: DType, planes: int, request: Request
) -> MatrixFeed:
    k = form.k
    if form.groups or (form.has_factors and operand.plain and not operand.plain.guards):
        # The loops that another's scales keep apart may be one for this operand.
        merger = Merger(operand.accesses)
        rows, k, operand = merger.group(rows), merger.group(k), operand.mapped(merger.access)
    layout, batch = layout_of(operand, rows, k, request), varying(form.batch, operand)
    # wgmma transposes only 16-bit operands; an f32 one that is cut up in registers can lie either way.
    k_major = layout.k_major or planes > 1 or is_ragged(rows) or not (dtype.bits == 16 or dtype == F32)
    k_major = k_major and not (is_ragged(k) and dtype.bits == 16)  # TMA starts a line only at a multiple of 16 bytes
    axes = [*((k, rows) if k_major else (rows, k)), *((loop,) for loop in batch)]
    access = stored_as(operand, dtype)
    in_place = access is not None and request.holds(map_conditions(access, axes))
    elements = extent_of(batch + rows + k)(request.values)
    line = max(1, extent_of(axes[0])(request.values))
    written_bytes = elements // line * round_up(line * dtype.bytes, LINE_ALIGNMENT) * planes
    pack_bytes = 0 if in_place else pack_cost(layout, elements, written_bytes)
    return MatrixFeed(operand, form.batch, rows, k, layout, k_major, pack_bytes, planes)
