"""Restates a convolution of few channels as one of more, since TMA takes as long over a short line as a long one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kgen.engines.contraction.grid import power_of_two
from kgen.engines.contraction.wgmma.im2col.walk import MAX_CHANNELS
from kgen.engines.pipeline.tma import SWIZZLE_BYTES
from kgen.normal.convolution import Sliding, through_filter, through_window
from kgen.normal.loops import (
    Access,
    Affine,
    Group,
    Guard,
    Loop,
    extent_of,
    innermost,
    substituted,
    widened,
    without_units,
)
from kgen.normal.windows import pointwise
from kgen.symbolic import ONE, Int, Values, lift

_MOST_FOLDED = 32  # channels


@dataclass(frozen=True)
class Fold:
    """The copy of the image has rows of padded pixels, and a pixel's channels run on into its neighbours'."""

    line: Group
    overlaps: Mapping[Loop, Int]


@dataclass(frozen=True)
class Regrouped:
    sliding: Sliding
    conditions: tuple[Int, ...] = ()
    fold: Fold | None = None


def _folded(sliding: Sliding, element_bytes: int, values: Values) -> Regrouped | None:
    """Make the last axis's taps channels, so that a few channels still fill a line."""
    *outer, last = sliding.axes
    count = extent_of(sliding.channels)
    if last.dilation != ONE or last.phases or last.tap.extent == ONE or not 0 < count(values) <= _MOST_FOLDED:
        return None
    # Each pixel's line starts on a multiple of 16 bytes.
    per_16_bytes = 16 // element_bytes
    width = max(power_of_two(count(values)), per_16_bytes // math.gcd(per_16_bytes, last.stride(values)))
    channel, place = Loop(lift(width)), Loop((last.pixel.extent - 1) * last.stride + last.tap.extent)
    # The copy starts at the padding, as a window of one tap that takes every position would.
    row = replace(pointwise(place), position=last.position, start=last.start, padded=last.padded)
    axis = pointwise(last.pixel)

    def widen(access: Access) -> Access:
        return widened(access, innermost(sliding.channels), channel)

    image = sliding.image.mapped(lambda access: widen(through_window(access, [row])))
    if sliding.sums_pixels:
        sliding = replace(sliding, epilogue=sliding.epilogue.mapped(widen))
    else:
        sliding = replace(sliding, other=sliding.other.mapped(lambda access: widen(through_filter(access, [last]))))
    conditions = (count.at_most(width), (last.stride * width).multiple_of(per_16_bytes))
    return Regrouped(
        replace(sliding, image=image, axes=(*outer, axis), channels=(last.tap, channel)),
        (*conditions, (place.extent * width).at_most(MAX_CHANNELS)),
        Fold((place, channel), {last.tap: lift(width), axis.position: last.stride * width}),
    )


def _merged(sliding: Sliding, element_bytes: int, values: Values) -> Regrouped | None:
    """Backward weight with several groups to a line. All their filters meet all their channels, and only the sums
    within one group are stored."""
    channels, line_elements = extent_of(sliding.channels), SWIZZLE_BYTES // element_bytes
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
    return Regrouped(regrouped, (channels.equals(width), group.extent.multiple_of(count)))


# By the name of the loader. Each takes the bytes in an element of the image.
REGROUPINGS: Mapping[str, Callable[[Sliding, int, Values], Regrouped | None]] = {
    "im2col": lambda sliding, element_bytes, values: Regrouped(sliding),
    "folded": _folded,
    "merged": _merged,
}
