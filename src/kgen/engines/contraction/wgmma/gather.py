"""f32 in pieces with no pre-pass: the producers read b, cut it up, and write its pieces to the ring themselves.

That pays where few tiles use each element of b, or where TMA cannot load a.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.emit.params import Params
from kgen.engines.contraction.facts import Layout, layout_of
from kgen.engines.contraction.operands import reader
from kgen.engines.contraction.wgmma.arithmetic import PIECES, Arithmetic
from kgen.engines.contraction.wgmma.feeds import Feed, Gather, Wiring, matrix_feed
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import Slot
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.loops import Group


@dataclass(frozen=True)
class GatherFeed:
    operand: Operand
    groups: tuple[Group, Group, Group]  # the batch, the rows and k
    layout: Layout
    pack_bytes: float = 0

    @property
    def k_major(self) -> bool:
        return self.layout.k_major

    def lower(self, draft: Draft, params: Params, slot: Slot) -> Gather:
        groups = dict(zip(("batch", slot.row, "k"), self.groups, strict=True))
        width = min(self.layout.width, 4)
        return Gather(
            slot, reader(draft, params, slot.name, self.operand, groups, self.layout, width, copy=slot.planes == 1)
        )


def gathered(form: Contraction, arithmetic: Arithmetic, request: Request) -> Iterator[Wiring]:
    simple = all(len(group) <= 1 for group in (form.m, form.n, form.k)) and not any(x.guards for x in form.accesses)
    if not (arithmetic.transform is PIECES and simple and form.a.plain and form.b.plain) or form.groups:
        return
    a: Feed = matrix_feed(form, form.a, form.m, arithmetic.a_type, 1, request)
    if a.pack_bytes:
        a = GatherFeed(form.a, (form.batch, form.m, form.k), layout_of(form.a, form.m, form.k, request))
    b = GatherFeed(form.b, (form.batch, form.n, form.k), layout_of(form.b, form.n, form.k, request))
    yield Wiring(form, a, b, {"loader": "gather"})
