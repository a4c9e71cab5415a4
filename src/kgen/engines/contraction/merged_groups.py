"""Backward weight with small groups, several to a tile.

Every filter of the merged groups meets every channel, and only the sums within one group are stored.
"""

import math
from dataclasses import replace

from kgen.normal.convolution import Sliding
from kgen.normal.loops import Access, Affine, Guard, Loop, extent_of, substituted, without_units
from kgen.symbolic import ONE, Int, Values, lift


def merged(sliding: Sliding, line_elements: int, values: Values) -> tuple[Sliding, list[Int]] | None:
    """The same convolution with as many groups to a line as fit, and the conditions under which it is."""
    channels = extent_of(sliding.channels)
    width = channels(values)
    if not sliding.sums_pixels or len(sliding.groups) != 1 or line_elements % width:
        return None
    (group,) = sliding.groups
    count = math.gcd(line_elements // width, group.extent(values))
    if count == 1:
        return None
    outer, channel = Loop(group.extent // count, group.dims), Loop(lift(width))
    of_channel, of_filter = Loop(lift(count)), Loop(lift(count))

    def within(inner: Loop, access: Access) -> Access:
        fixed = {loop: Affine({channel: ONE}) for loop in sliding.channels}
        offset = substituted(access.offset, {group: Affine({outer: lift(count), inner: ONE}), **fixed})
        return replace(access, offset=offset)

    diagonal = Guard(Affine({of_channel: ONE, of_filter: lift(-1)}), ONE)
    epilogue = sliding.epilogue.mapped(lambda access: within(of_channel, access))
    regrouped = replace(
        sliding,
        groups=(outer,),
        channels=without_units((of_channel, channel)),
        filters=(of_filter, *sliding.filters),
        image=sliding.image.mapped(lambda access: within(of_channel, access)),
        other=sliding.other.mapped(lambda access: within(of_filter, access)),
        epilogue=replace(epilogue, stores=tuple(replace(x, guards=(diagonal,)) for x in epilogue.stores)),
    )
    return regrouped, [channels.equals(width), group.extent.multiple_of(count)]
