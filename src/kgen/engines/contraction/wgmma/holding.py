"""An operand that is the same for every tile, and fits in the ring, is loaded once.

L2 serves one line to one SM at a time, so thousands of tiles that ask for the same few lines would queue for them.
"""

from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.wgmma.blocking import Blocking
from kgen.engines.contraction.wgmma.pack import varying
from kgen.engines.pipeline.tma import Slot
from kgen.normal.loops import extent_of
from kgen.symbolic import Int


def held_slot(blocking: Blocking, facts: Facts, stages: int, parts: int) -> Slot | None:
    """A block's first tile leaves its step number n in stage number n, where later tiles find it."""
    wiring, form = blocking.wiring, blocking.wiring.form
    if not blocking.arithmetic.is_plain or parts > 1 or blocking.across > 1:
        return None
    if form.groups or wiring.walk or wiring.twin or blocking.gathering or blocking.abreast:
        return None
    if facts.k > stages * blocking.tile[2] or facts.tiles(*blocking.tile[:2]) <= facts.target.sm_count:
        return None
    if facts.n <= blocking.tile[1] and not varying(form.batch, form.b):
        return blocking.b
    return blocking.a if facts.m <= blocking.tile[0] and not varying(form.batch, form.a) else None


def holding_conditions(blocking: Blocking, slot: Slot, stages: int) -> list[Int]:
    form = blocking.wiring.form
    return [extent_of(getattr(form, slot.row)).at_most(slot.rows), extent_of(form.k).at_most(stages * slot.block_k)]
