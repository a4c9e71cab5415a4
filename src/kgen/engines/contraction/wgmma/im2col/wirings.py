"""Pairs a feed of the image with one of the other operand, and says how the tiles and the epilogue see them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kgen.engines.contraction.wgmma.arithmetic import Arithmetic
from kgen.engines.contraction.wgmma.feeds import Feed, Windows, Wiring, matrix_feed, padding_depths
from kgen.engines.contraction.wgmma.im2col.filter import FilterFeed
from kgen.engines.contraction.wgmma.im2col.image import ImageFeed, inside_share, window_conditions
from kgen.engines.contraction.wgmma.im2col.regrouping import REGROUPINGS, Fold
from kgen.engines.contraction.wgmma.im2col.sources import Source, in_place, packing_of
from kgen.engines.contraction.wgmma.im2col.walk import MAX_CHANNELS, TapWalk
from kgen.engines.pipeline.tma import SWIZZLE_BYTES
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction, Epilogue
from kgen.normal.convolution import Convolution, Sliding
from kgen.normal.loops import (
    Group,
    Loop,
    Merger,
    dims_of,
    extent_of,
    innermost,
    widened,
    without_units,
)
from kgen.symbolic import ONE, Int, ceil_div, product, round_up
from kgen.tables.dtypes import F32, DType

_MAX_PIXELS = 1 << 30


@dataclass(frozen=True)
class _Setting:
    form: Convolution
    sliding: Sliding
    arithmetic: Arithmetic
    request: Request
    conditions: tuple[Int, ...] = ()
    fold: Fold | None = None

    @property
    def image_first(self) -> bool:
        return self.form.a.value is self.sliding.image.value

    @property
    def types(self) -> tuple[DType, DType]:
        """The image's and the other operand's."""
        a, b = self.arithmetic.a_type, self.arithmetic.b_type
        return (a, b) if self.image_first else (b, a)

    @property
    def other_planes(self) -> int:
        return self.arithmetic.transform.b_planes if self.image_first else 1


def convolution_wirings(form: Convolution, arithmetic: Arithmetic, request: Request, loader: str) -> Iterator[Wiring]:
    """`loader` is im2col, or folded or merged to regroup the channels first."""
    sliding, setting = form.sliding, _Setting(form, form.sliding, arithmetic, request)
    counted = (sliding.groups, sliding.images, sliding.channels, sliding.filters)
    conditions = [
        *(ONE.at_most(size) for size in (*map(extent_of, counted), *(x.position.extent for x in sliding.axes))),
        extent_of(sliding.groups + sliding.channels).at_most(MAX_CHANNELS),
        extent_of(sliding.groups + sliding.images + sliding.pixels).at_most(_MAX_PIXELS),
    ]
    # Only a passes through registers, and an im2col map has no axis to spare for planes.
    takes_types = setting.image_first or not arithmetic.transform.in_registers
    if not takes_types or len(sliding.groups) > 1 or len(sliding.channels) > 1 or not request.holds(conditions):
        return
    regrouped = REGROUPINGS[loader](sliding, setting.types[0].bytes, request.values)
    if regrouped and request.holds([*regrouped.conditions, *window_conditions(regrouped.sliding.axes)]):
        everything = (*conditions, *regrouped.conditions)
        setting = replace(setting, sliding=regrouped.sliding, conditions=everything, fold=regrouped.fold)
        yield from _summing_pixels(setting) if sliding.sums_pixels else _summing_taps(setting)


def _image_feed(setting: _Setting, batch: Group, in_line: Mapping[bool, list[Int]]) -> tuple[Feed, list[Int]] | None:
    """`in_line` says what it takes to make the groups ranges of the channels (True), or of the images (False)."""
    sliding, request, dtype = setting.sliding, setting.request, setting.types[0]
    groups, positions = sliding.groups, tuple(axis.position for axis in sliding.axes)
    found = []
    for among_channels, conditions in (in_line if groups else {False: []}).items():
        line = (groups if among_channels else ()) + sliding.channels
        outer = (() if among_channels else groups) + sliding.images
        axes = (line, *((loop,) for loop in positions[::-1]), outer)
        if not request.holds(conditions) or (setting.fold and among_channels):
            continue
        if fold := setting.fold:
            packing = packing_of(sliding.image, (outer, positions[:-1], fold.line), dtype.bytes, request)
            source = Source(sliding.image, axes, replace(packing, overlaps=fold.overlaps))
        else:
            source = in_place(sliding.image, axes, dtype, request) or Source(
                sliding.image, axes, packing_of(sliding.image, (outer, positions, line), dtype.bytes, request)
            )
        feed = ImageFeed(
            source=source,
            axes=sliding.axes,
            images=sliding.images,
            channels=extent_of(sliding.channels),
            batch=batch,
            group=innermost(groups),
            groups_in_line=among_channels,
            k_major=not sliding.sums_pixels,
        )
        found.append((feed, conditions))
    return min(found, key=lambda pair: pair[0].pack_bytes, default=None)


def _filter_feed(setting: _Setting, batch: Group) -> Feed:
    sliding, request, dtype, planes = setting.sliding, setting.request, setting.types[1], setting.other_planes
    sources = tuple(axis.source for axis in sliding.axes)
    outer = (sources, *([sliding.groups] if sliding.groups else []))
    straight, turned = (sliding.channels, sliding.filters, *outer), (sliding.filters, sliding.channels, *outer)
    common = (sliding.axes, batch, innermost(sliding.groups))
    if planes == 1 and (source := in_place(sliding.other, straight, dtype, request)):
        return FilterFeed(source, *common, k_major=True)
    if dtype.bits == 16 and planes == 1 and (source := in_place(sliding.other, turned, dtype, request)):
        return FilterFeed(source, *common, k_major=False)
    # The copy's rows run in the filter's own order, so that neighbouring threads read neighbouring elements.
    main = sliding.other.main
    filters_last = main is not None and main.stride(innermost(sliding.filters)) == ONE
    rows = sources + sliding.filters if filters_last else sliding.filters + sources
    packing = packing_of(sliding.other, (sliding.groups, rows, sliding.channels), dtype.bytes * planes, request)
    return FilterFeed(Source(sliding.other, straight, packing), *common, k_major=True)


def _windows(setting: _Setting, image: Feed, line_elements: int) -> Windows:
    values, sliding, size = setting.request.values, setting.sliding, setting.types[0].bytes
    channels, main = extent_of(sliding.channels)(values), sliding.image.main
    inside = math.prod(inside_share(axis, values) for axis in sliding.axes)
    inside *= channels / (channels + -channels % line_elements)
    touched = math.prod(min(1, axis.tap.extent(values) / axis.stride(values)) for axis in sliding.axes)
    pitch = 0 if image.pack_bytes or main is None else main.stride(sliding.axes[-1].position)(values) * size
    straddles = setting.fold is not None or pitch % min(SWIZZLE_BYTES, line_elements * size) != 0
    return Windows("a" if setting.image_first else "b", 1 - inside, 1 - touched, straddles)


def _summing_taps(setting: _Setting) -> Iterator[Wiring]:
    """Forward and backward data. A step is a block of channels under one tap."""
    sliding = setting.sliding
    channels, batch = extent_of(sliding.channels), sliding.phases + sliding.groups
    for depth in padding_depths(channels, setting.arithmetic, setting.request):
        # TMA fills with zeros past the last channel, but not past a group's last.
        image = _image_feed(setting, batch, {True: [channels.multiple_of(depth)], False: []})
        assert image
        all_steps = product(axis.source.extent for axis in sliding.axes) * ceil_div(channels, depth)
        k = Loop(ceil_div(all_steps, extent_of(sliding.phases)) * depth, dims_of(setting.form.sliding.channels))
        form = _form(setting, sliding.epilogue, batch, sliding.images + sliding.pixels, (k,), image[1])
        feeds = (image[0], _filter_feed(setting, batch))
        a, b = feeds if setting.image_first else feeds[::-1]
        yield Wiring(
            form,
            a,
            b,
            depth=depth,
            walk=TapWalk(sliding.axes, channels, batch),
            windows=_windows(setting, image[0], depth),
        )


def _summing_pixels(setting: _Setting) -> Iterator[Wiring]:
    """Backward weight. A step is a run of pixels, and each box of the image is under a tap of its own."""
    sliding, request, dtype = setting.sliding, setting.request, setting.types[0]
    if not sliding.channels or not (dtype.bits == 16 or dtype == F32):
        return
    channels, (first, *inner) = extent_of(sliding.channels), sliding.channels
    # A tile's last pixels must be zeros, and not the next group's.
    image = _image_feed(setting, sliding.groups, {True: [(channels * dtype.bytes).multiple_of(16)]})
    if not image:
        return
    lines = [x // dtype.bytes for x in ((SWIZZLE_BYTES,) if dtype == F32 else (32, 64, SWIZZLE_BYTES))]
    line = min(lines[::-1], key=lambda x: round_up(channels, x)(request.values) * (1 + lines[-1] / x / 4))
    step = max(1, line // extent_of(tuple(inner)).value)
    epilogue, conditions = sliding.epilogue, image[1]
    if request.holds([first.extent.multiple_of(step)]):
        conditions = [*conditions, first.extent.multiple_of(step)]
    else:
        narrow, first = first, Loop(round_up(first.extent, step), first.dims)
        epilogue = epilogue.mapped(lambda access: widened(access, narrow, first))
    merger = Merger(sliding.other.loads.values())
    k, filters = merger.group(without_units(sliding.images + sliding.pixels)), merger.group(sliding.filters)
    form = _form(setting, epilogue, sliding.groups, (*sliding.taps, first, *inner), k, conditions)
    other = sliding.other.mapped(merger.access)
    feeds = (image[0], matrix_feed(form, other, filters, setting.types[1], setting.other_planes, request))
    a, b = feeds if setting.image_first else feeds[::-1]
    yield Wiring(
        form, a, b, box_rows={"a" if setting.image_first else "b": line}, windows=_windows(setting, image[0], line)
    )


def _form(
    setting: _Setting, epilogue: Epilogue, batch: Group, rows: Group, k: Group, conditions: list[Int]
) -> Contraction:
    """The contraction as the epilogue and the tile order see it. `rows` are the image's."""
    form, merger = setting.form, Merger([*epilogue.stores, *epilogue.loads.values()])
    sides = merger.group(without_units(rows)), merger.group(setting.sliding.filters)
    m, n = sides if setting.image_first else sides[::-1]
    all_conditions = (*form.conditions, *setting.conditions, *conditions)
    return Contraction(batch, m, n, k, form.a, form.b, epilogue.mapped(merger.access), all_conditions, form.math)
