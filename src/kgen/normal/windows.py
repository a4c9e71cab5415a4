"""One spatial axis of a convolution, as a window that slides forwards over one operand, whatever the direction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kgen.model.graph import Geometry, Window
from kgen.normal.loops import Affine, Group, Guard, Loop
from kgen.symbolic import ONE, ZERO, Int, Values, lift, var

MAX_PADDED = 1 << 30  # positions are counted in 32 bits, with room for a last tile's overhang
_LONGEST_COVER = 64  # so that the phases of three axes stay within their limit


@dataclass(frozen=True, eq=False)
class SlidingAxis:
    """position = pixel * stride + tap * dilation + start. Positions outside the sliding operand read as zero."""

    pixel: Loop
    tap: Loop
    position: Loop
    stride: Int
    dilation: Int
    start: Int
    padded: bool  # whether any position is outside
    source: Loop  # the filter's own taps
    in_filter: Affine  # which of them goes with a tap and a phase
    # Strided backward data only: each phase has its own pixels of the result and its own taps of the filter.
    phases: Group = ()
    tap_guards: tuple[Guard, ...] = ()  # which taps a phase has
    skips: bool = False  # whether some phase has none

    @property
    def place(self) -> Affine:
        return Affine({self.pixel: self.stride, self.tap: self.dilation}, self.start)

    @property
    def guards(self) -> tuple[Guard, ...]:
        return (Guard(self.place, self.position.extent),) if self.padded else ()

    @property
    def is_pointwise(self) -> bool:
        return self.tap.extent == self.stride == ONE and not self.padded and not self.phases


def pointwise(pixel: Loop) -> SlidingAxis:
    """An axis whose pixels are its positions."""
    tap = Loop(ONE)
    return SlidingAxis(pixel, tap, Loop(pixel.extent), ONE, ONE, ZERO, False, tap, _at(tap))


@dataclass(frozen=True, eq=False)
class Slide:
    """An axis, and how the kernel's own three dimensions follow from its loops."""

    axis: SlidingAxis
    indices: Mapping[str, Affine]
    guards: Mapping[str, tuple[Guard, ...]]
    known: Mapping[str, Int]  # the variables that it has fixed
    conditions: tuple[Int, ...]


def slide(window: Window, sizes: Values, backward_data: bool) -> Slide:
    geometry = window.geometry
    covers = _covers(window, sizes)
    phased = backward_data and (geometry.stride(sizes) > 1 or covers)
    known = _known(window, geometry, sizes, phased)
    if covers:
        known[window.image] = var(window.tap).substitute(known)
    reach = var(window.image) + geometry.pad_before + geometry.pad_after
    conditions = (reach.at_most(MAX_PADDED), *(var(name).equals(value) for name, value in known.items()))
    image, taps, convolved = (var(dim).substitute(known) for dim in (window.image, window.tap, window.convolved))
    stride, dilation, before, after = (
        x.substitute(known) for x in (geometry.stride, geometry.dilation, geometry.pad_before, geometry.pad_after)
    )
    if phased:
        # A lone window may as well have a stride of its own length, which gives each phase one tap.
        step = taps if covers else stride
        axis, indices, guards = _phases(window, image, convolved, taps.value, step.value, dilation.value, before.value)
        return Slide(axis, indices, guards, known, conditions)
    # A pixel loop is named for the image, whose size is the one that a problem gives.
    tap, padded = Loop(taps), (before, after) != (ZERO, ZERO)
    if backward_data:
        pixel, position = Loop(image, (window.image,)), Loop(convolved)
        start, source, backwards = before - (taps - 1) * dilation, Loop(taps), Affine({tap: lift(-1)}, taps - 1)
        axis = SlidingAxis(pixel, tap, position, ONE, dilation, start, padded or taps != ONE, source, backwards)
        indices = {window.image: _at(pixel), window.tap: _at(source), window.convolved: _at(position)}
        return Slide(axis, indices, {}, known, conditions)
    pixel, position = Loop(convolved, (window.image,)), Loop(image)
    indices = {window.image: _at(position), window.tap: _at(tap), window.convolved: _at(pixel)}
    axis = SlidingAxis(pixel, tap, position, stride, dilation, before * -1, padded, tap, _at(tap))
    return Slide(axis, indices, {}, known, conditions)


def _at(loop: Loop) -> Affine:
    return Affine({loop: ONE})


def _covers(window: Window, sizes: Values) -> bool:
    """Whether the filter is just as long as the image, so that the convolution is a matmul along this axis."""
    geometry = window.geometry
    is_bare = geometry.dilation(sizes) == 1 and not geometry.pad_before(sizes) and not geometry.pad_after(sizes)
    return is_bare and 1 < sizes[window.tap] == sizes[window.image] <= _LONGEST_COVER


def _known(window: Window, geometry: Geometry, sizes: Values, phased: bool) -> dict[str, Int]:
    """What is worth fixing: the values that make an axis simpler, and all that phases depend on."""
    dims = (window.image, window.tap, window.convolved)
    fixed = [name for name in (*dims, geometry.stride.name, geometry.dilation.name) if sizes[name] == 1]
    pads = (geometry.pad_before.name, geometry.pad_after.name)
    unpadded = not any(sizes[pad] for pad in pads)
    fixed += pads if unpadded else ()
    fixed += (window.tap, geometry.stride.name, geometry.dilation.name, pads[0]) if phased else ()
    known = {name: lift(sizes[name]) for name in fixed}
    if unpadded and sizes[window.tap] == geometry.stride(sizes) == 1:
        known.setdefault(window.convolved, var(window.image))
    return known


def _phases(
    window: Window, image: Int, convolved: Int, taps: int, stride: int, dilation: int, before: int
) -> tuple[SlidingAxis, dict[str, Affine], dict[str, tuple[Guard, ...]]]:
    """Strided backward data, as one problem of stride 1 for each remainder of the image's index.

    Taps that are `period` apart reach the same pixels. With tap = first + phase + j * period, the image's index is
    stride * i + (first + phase) * dilation - before + gap, and the convolved index is i - j * dilation / gaps.
    No tap reaches a pixel whose gap is not 0.
    """
    gaps = math.gcd(stride, dilation)
    period, spacing = stride // gaps, dilation // gaps
    # Starting from tap 0 gives all phases equally many taps, if anything does. Otherwise start them on the same pixel.
    even = taps % period == 0
    first = 0 if even else before // dilation
    least_j, most_j = -((first + period - 1) // period), (taps - 1 - first) // period
    shift = first * dilation - before
    least_i = -((shift + (period - 1) * dilation + gaps - 1) // stride)

    pixel = Loop((image - 1 - shift) // stride + (1 - least_i), (window.image,))
    tap, position, phase, gap = Loop(lift(most_j - least_j + 1)), Loop(convolved), Loop(lift(period)), Loop(lift(gaps))
    in_image = Affine({pixel: lift(stride), phase: lift(dilation), gap: ONE}, lift(least_i * stride + shift))
    in_filter = Affine({phase: ONE, tap: lift(-period)}, lift(first + most_j * period))
    tap_guards = (*(() if even else (Guard(in_filter, lift(taps)),)), *((Guard(_at(gap), ONE),) if gaps > 1 else ()))
    start, source = lift(least_i - most_j * spacing), Loop(lift(taps))
    phases = tuple(loop for loop in (gap, phase) if loop.extent != ONE)
    return (
        SlidingAxis(
            pixel,
            tap,
            position,
            ONE,
            lift(spacing),
            start,
            True,
            source,
            in_filter,
            phases,
            tap_guards,
            gaps > 1 or taps < period,
        ),
        {window.image: in_image, window.tap: _at(source), window.convolved: _at(position)},
        {window.image: () if (image, shift, gaps) == (lift(stride), 0, 1) else (Guard(in_image, image),)},
    )
