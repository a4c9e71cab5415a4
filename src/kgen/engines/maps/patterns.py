"""Runs whose elements lie in a fixed pattern that is no plain stretch: pairs that are swapped, say, or a flip."""

import itertools
import math
from dataclasses import dataclass, replace

from kgen.normal.loops import Access, Affine, Assume, Group, Loop, substituted
from kgen.symbolic import ONE, lift


@dataclass(frozen=True)
class Pattern:
    """An access in terms of loops that count the runs, and loops of constant extents within one."""

    access: Access
    runs: Group
    within: Group

    def block(self, holds: Assume) -> tuple[Access, Loop, list[int]] | None:
        """An aligned stretch along a new loop that has just the run's elements, and the place of each in it."""
        offset, strides = self.access.offset, [self.access.stride(loop) for loop in self.within]
        if not self.access.is_affine or not all(stride.is_const for stride in strides):
            return None
        steps = (range(loop.extent.value) for loop in self.within)
        places = [sum(i * x.value for i, x in zip(at, strides, strict=True)) for at in itertools.product(*steps)]
        least, size = min(places), len(set(places))
        if max(places) - least >= size or size & (size - 1):
            return None
        along, outer = Loop(lift(size)), {x: n for x, n in offset.coefficients.items() if x not in self.within}
        block = replace(self.access, offset=Affine(outer | {along: ONE}, offset.constant + least))
        return (block, along, [place - least for place in places]) if holds(block.aligned(along, size)) else None


def pattern_of(holds: Assume, access: Access, group: Group, width: int) -> Pattern | None:
    """Where a run takes in whole loops of constant extents, or goes backwards."""
    cut = len(group)
    while cut > 1 and group[cut - 1].extent.is_const and width % _count(group[cut - 1 :]) == 0:
        cut -= 1
    backwards = bool(group) and access.stride(group[-1]) == lift(-1)
    if width == 1 or not (group[cut:] or backwards):
        return None
    loop, part = group[cut - 1], width // _count(group[cut:])
    if not holds([loop.extent.multiple_of(part)]):
        return None
    high, low = Loop(loop.extent // part), Loop(lift(part))
    split = access.mapped(lambda affine: substituted(affine, {loop: Affine({high: lift(part), low: ONE})}))
    return Pattern(split, (*group[: cut - 1], high), (*[low] * (part > 1), *group[cut:]))


def _count(group: Group) -> int:
    return math.prod(loop.extent.value for loop in group)
