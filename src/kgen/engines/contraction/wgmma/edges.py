"""TMA fills the rows of a tile that lie past an edge with zeros, and takes longer over those than over real ones.

So such a tile steps back from the edge, and repeats part of its neighbour. That costs nothing where no tile
overhangs, so an instance has it whatever sizes it was chosen for.
"""

from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.wgmma.blocking import Blocking
from kgen.engines.contraction.wgmma.feeds import MatrixFeed
from kgen.normal.contraction import Contraction
from kgen.normal.loops import Access, Group, extent_of
from kgen.symbolic import Int, ceil_div, maximum, round_up

_GRANULE = 16  # of a step back, so that all that was aligned still is
_LONG_SUM = 512


def steps_back(blocking: Blocking, facts: Facts) -> bool:
    """Two blocks then store the same bits. So nothing is summed across tiles."""
    form = blocking.wiring.form
    if facts.k < _LONG_SUM or form.groups or form.epilogue.row_folds:
        return False
    if blocking.joined > 2:  # each warp adds the parts in an order of its own, and a repeated row has another warp
        return False
    if blocking.way.scaling or not all(isinstance(feed, MatrixFeed) for feed in blocking.wiring.feeds):
        return False
    return may_finish_twice(form)


def may_finish_twice(form: Contraction) -> bool:
    """Not if the epilogue reads a tensor of the output's shape, which could be the output."""

    def runs_along(access: Access, group: Group) -> bool:
        return not group or any(loop in affine.coefficients for affine in access.affines for loop in group)

    loads = (x for load in form.epilogue.loads.values() for x in load.nested if not x.counts)
    return not any(runs_along(x, form.m) and runs_along(x, form.n) for x in loads)


def last_starts(blocking: Blocking) -> tuple[Int, Int]:
    """Along m and n, of tiles that step back."""
    form = blocking.wiring.form
    m, n = (
        maximum(0, round_up(extent_of(x), _GRANULE) - side)
        for x, side in zip((form.m, form.n), blocking.tile, strict=False)
    )
    return m, n


def zero_rows(blocking: Blocking, facts: Facts, parts: int) -> float:
    """Of a and b, for each step of the SM that has most. Stepping back counts only in one wave, where it gains most."""
    waves = ceil_div(facts.tiles(*blocking.tile[:2]) * parts, facts.target.sm_count * blocking.resident)
    sides = (facts.m, blocking.tile[0], blocking.cluster), (facts.n, blocking.tile[1], blocking.across)
    overhangs = any(extent > side and -extent % (side * count) >= _GRANULE for extent, side, count in sides)
    stepped, rows = waves <= 1 and overhangs and steps_back(blocking, facts), 0.0
    for extent, side, count in sides:
        past = max(side - extent, -extent % _GRANULE) if stepped else min(side, -extent % (side * count))
        rows += past / max(1, min(waves, ceil_div(extent, side)))
    return rows
