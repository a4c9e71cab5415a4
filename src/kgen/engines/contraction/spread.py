"""What the cost model takes a grouped product's groups to be like, since the host never reads their ends."""

import math
from dataclasses import dataclass

from kgen.engines.cost import L2_BYTES
from kgen.normal.contraction import Contraction, Groups
from kgen.normal.loops import extent_of
from kgen.symbolic import Values, ceil_div

_KEPT_IN_L2_BYTES = L2_BYTES / 2


@dataclass(frozen=True)
class Spread:
    """How many rows the groups are expected to have, if each row is as likely to be in one as in another."""

    side: str  # m, n or k
    groups: int
    used: float  # the groups that have rows
    rows: int  # in all

    @property
    def mean(self) -> float:
        return self.rows / self.used

    @property
    def longest(self) -> int:
        """That a tile is worth sizing for."""
        return min(self.rows, math.ceil(2 * self.mean))

    def tiles(self, side: int) -> float:
        """Of a group that has rows. Its last tile is half full."""
        return min(max(1, self.mean / side + 0.5), ceil_div(self.rows, side))


def spread_of(form: Contraction, values: Values) -> Spread | None:
    if not form.groups or not (side := form.ragged):
        return None
    rows = max(1, extent_of(getattr(form, side))(values))
    return Spread(side, max(1, form.groups.count(values)), _used(form.groups, values), rows)


def _used(groups: Groups, values: Values) -> float:
    count, rows = max(1, groups.count(values)), max(1, groups.rows(values))
    return float(count * (1 - (1 - 1 / count) ** rows))


def picked_bytes(form: Contraction, total_bytes: float, values: Values) -> float:
    """What is read of a picked operand. Rows that are not sorted each read their own, unless L2 holds it all."""
    if not (groups := (form.by_choice or form).groups):
        return total_bytes
    each = total_bytes / max(1, groups.count(values))
    once = each * _used(groups, values)
    return once if form.ragged or once <= _KEPT_IN_L2_BYTES else each * groups.rows(values)
