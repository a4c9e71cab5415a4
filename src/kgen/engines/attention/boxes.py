"""How TMA copies q, k and v: a block at a time, or if keys are picked through a table, in pieces of pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kgen.emit.expression import convert
from kgen.engines.attention.writing import Writer
from kgen.engines.pipeline.tma import Slot, TmaLoad, map_conditions, tensor_map
from kgen.normal.attention import AXES, Scored
from kgen.normal.contraction import Operand
from kgen.normal.loops import Access, Affine, Group, Lookup, Loop
from kgen.symbolic import ZERO, Int
from kgen.tables.dtypes import S32

_LEAST_PIECE = 8  # lines, after which the swizzle repeats


@dataclass(frozen=True)
class Load(TmaLoad):
    find: Sequence[str] = ()  # with pages, the body of `find_<slot>(p, tile, first)`, which gives each lane a piece
    pieces: int = 1  # in a slot


@dataclass(frozen=True)
class Source:
    access: Access
    axes: list[Group]  # the channels, the rows, the pages if there are any, and the batch
    page: Lookup | None

    @property
    def conditions(self) -> list[Int]:
        whole_pieces = [self.axes[1][0].extent.multiple_of(_LEAST_PIECE)] if self.page else []
        return [*map_conditions(self.access, self.axes), *whole_pieces]

    def load(self, writer: Writer[Scored], slot: Slot) -> Load:
        indices, params = writer.indices("batch", "n"), writer.params
        height, (within,) = slot.lines, self.axes[1] or (None,)
        if self.page and within:
            height = math.gcd(height, within.extent(writer.draft.values))
            writer.draft.require([within.extent.multiple_of(height)])
        box = slot.line_elements, height
        name = params.tensor_map(slot.name, tensor_map(self.access, self.axes, box, slot.line_bytes, slot.dtype))
        at = ["k.line", "page"] if self.page else ["k"]
        at += [indices.name(loop) for (loop,) in self.axes[1 + len(at) :]]
        batch = ["const int batch = tile.batch;", *indices.split("batch")]
        boxes = [slot.load(name, box, [str(box * slot.line_elements), *at]) for box in range(slot.boxes)]
        if not (self.page and within):
            return Load(slot, name, batch + boxes)
        found, (page,) = writer.positions(indices, [self.page])
        page = convert(page, self.page.position.dtype, S32)
        find = [
            f"first += minimum(thread_index() % 32, {slot.lines // height - 1}) * {height};",
            f"const int n = minimum(first, {writer.extent('n')} - {height});",
            *dict.fromkeys([*batch, *indices.split("n"), *found]),
            f"return {{n == first ? {indices.name(within)} : -{height}, {page}}};",
        ]
        inside = f"const int page = is_inside(k.page, {params.count('pages', self.page.limit)}) ? k.page : -1;"
        return Load(slot, name, [*batch, inside, *boxes], k_type="Piece", find=find, pieces=slot.lines // height)


def sources(form: Scored) -> list[Source]:
    """Of those of the operands that TMA might copy."""
    found = (_source(form, x, *(getattr(form, axis) for axis in AXES[name])) for name, x in form.operands.items())
    return list(filter(None, found))


def tma_conditions(form: Scored) -> list[Int]:
    found = sources(form)
    return [x for source in found for x in source.conditions] if len(found) == len(form.operands) else [ZERO]


def _source(form: Scored, operand: Operand, rows: Group, channels: Group) -> Source | None:
    access = operand.loads.get(operand.value)
    if not access or access.counts or access.dtype != operand.dtype:
        return None
    offset = access.base or access.offset
    batch: list[Group] = [(loop,) for loop in form.batch if offset.along(loop) != ZERO]
    if not access.lookups:
        return Source(access, [channels, rows, *batch], None)
    page, *others = access.lookups
    if others or rows is not form.n or not set(page.loops) <= {*form.batch, *rows[:-1]}:
        return None
    if not rows or any(offset.along(loop) != ZERO for loop in rows[:-1]):
        return None
    pages = Loop(page.limit)
    pool = replace(access, offset=offset + Affine({pages: page.stride}), lookups=(), base=None)
    return Source(pool, [channels, rows[-1:], (pages,), *batch], page)
