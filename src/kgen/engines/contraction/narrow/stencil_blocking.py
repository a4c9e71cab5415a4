"""How a stencil kernel's threads share out a convolution."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.emit.vectors import widest_run
from kgen.engines.contraction.grid import power_of_two
from kgen.engines.schedule import Request
from kgen.normal.contraction import Operand
from kgen.normal.convolution import Convolution, Sliding
from kgen.normal.loops import Group, extent_of, innermost
from kgen.symbolic import ceil_div

Triple = tuple[int, int, int]
_PIXELS = (1, 2, 4, 7, 8, 14)
_MOST_PRODUCTS = 800  # in one unrolled step; more compiles slowly and spills out of the instruction cache
_MAX_REGISTERS = 200
_MOST_TAP_THREADS = 9
MOST_STEP = 1 << 16  # of a stride or a dilation that is baked in; it keeps a tile's last positions within 32 bits


@dataclass(frozen=True)
class Extents:
    """One problem's numbers. `taps`, `stride`, `dilation` and `pixels` are the last axis's, and rows are all else."""

    groups: int
    filters: int
    channels: int
    phases: int
    rows: int
    row_taps: int
    pixels: int
    taps: int
    stride: int
    dilation: int


def extents_of(sliding: Sliding, request: Request) -> Extents:
    last = sliding.axes[-1]
    groups = (sliding.groups, sliding.filters, sliding.channels, sliding.phases, rows_of(sliding), sliding.taps[:-1])
    sizes = (*map(extent_of, groups), last.pixel.extent, last.tap.extent, last.stride, last.dilation)
    return Extents(*(size(request.values) for size in sizes))


def rows_of(sliding: Sliding) -> Group:
    return sliding.images + sliding.pixels[:-1]


@dataclass(frozen=True)
class Blocking:
    form: Convolution
    extents: Extents
    strip: Triple  # a thread's pixels, columns and channels. Columns are filters or, if it is depthwise, groups.
    threads: Triple  # along units (a thread's columns, and in backward weight its channels), strips and rows of taps
    widths: tuple[int, int]  # the widest loads of the image and of the other operand

    @property
    def depthwise(self) -> bool:
        return is_depthwise(self.form.sliding)

    @property
    def pitch(self) -> int:
        """Slots from one pixel's first tap to the next's. Windows that overlap share slots."""
        x = self.extents
        return x.stride if x.dilation == 1 and x.stride < x.taps else x.taps

    @property
    def slots(self) -> int:
        """The positions that a strip reads."""
        return (self.strip[0] - 1) * self.pitch + self.extents.taps

    @property
    def values(self) -> int:
        """Of the image, at each position."""
        return self.strip[1] if self.depthwise else self.strip[2]

    @property
    def image_width(self) -> int:
        return min(self.widths[0], self.values)

    @property
    def other_width(self) -> int:
        return min(self.widths[1], self.strip[1])

    @property
    def products(self) -> int:
        return math.prod(self.strip) * self.extents.taps

    @property
    def chunks(self) -> Triple:
        """How many threads' shares the groups, the filters and the channels make."""
        x, (_, columns, channels) = self.extents, self.strip
        if self.depthwise:
            return ceil_div(x.groups, columns), 1, 1
        return x.groups, ceil_div(x.filters, columns), ceil_div(x.channels, channels)

    @property
    def units(self) -> int:
        return math.prod(self.chunks if self.form.sliding.sums_pixels else self.chunks[:2])

    @property
    def strips(self) -> int:
        return self.extents.rows * ceil_div(self.extents.pixels, self.strip[0])

    @property
    def registers(self) -> int:
        (pixels, columns, channels), sliding = self.strip, self.form.sliding
        words = self.form.accumulator.bytes // 4
        held = self.slots * _registers(sliding.image, self.values, self.image_width)
        if sliding.sums_pixels:
            held += pixels * _registers(sliding.other, columns, self.other_width)
            live = self.extents.taps * (columns * channels + self.values) + columns
        else:
            live = pixels * columns + max(2 * columns, min(self.slots, 16))
        return 40 + self.slots // 2 + held + live * words

    def refusal(self) -> str | None:
        _, columns, channels = self.strip
        if columns & (columns - 1) or channels & (channels - 1) or (self.depthwise and channels > 1):
            return "a strip's columns and channels are powers of two, and a depthwise one has 1 channel"
        if math.prod(self.threads) > 1024 or (self.threads[2] > 1 and not self.form.sliding.sums_pixels):
            return "a block has at most 1024 threads, and only backward weight has several along the taps"
        if max(self.extents.stride, self.extents.dilation) > MOST_STEP:
            return f"a stride or a dilation is at most {MOST_STEP:,}"
        if self.products > _MOST_PRODUCTS or self.registers > min(_MAX_REGISTERS, 60000 // math.prod(self.threads)):
            return "a strip under the filter's last axis does not fit a thread's registers"
        return None


def is_depthwise(sliding: Sliding) -> bool:
    return not sliding.channels and not sliding.filters


def _registers(operand: Operand, count: int, width: int) -> int:
    return count // width * ceil_div(width * operand.dtype.bytes, 4)


def blockings(form: Convolution, request: Request) -> Iterator[Blocking]:
    sliding, extents = form.sliding, extents_of(form.sliding, request)
    depthwise = is_depthwise(sliding)
    along = (sliding.groups, sliding.groups) if depthwise else (sliding.channels, sliding.filters)
    image, other = (
        widest_run(request.holds, operand.main, operand.loads.values(), innermost(group))
        for operand, group in zip((sliding.image, sliding.other), along, strict=True)
    )
    columns = _powers(extents.groups if depthwise else extents.filters, 8 if depthwise else 16, 3)
    pixels = [x for x in _PIXELS if x <= power_of_two(extents.pixels) and (x % 7 or extents.pixels % x == 0)]
    for strip in request.options("strip", itertools.product(pixels, [*columns], _powers(extents.channels, 8, 3))):
        units = Blocking(form, extents, strip, (1, 1, 1), (image, other)).units
        for threads in request.options("threads", _thread_grids(units, extents.row_taps if sliding.sums_pixels else 1)):
            yield Blocking(form, extents, strip, threads, (image, other))


def _powers(extent: int, most: int, count: int) -> list[int]:
    """The largest few powers of two that an extent has use for."""
    top = min(most, power_of_two(extent))
    return [top >> shift for shift in range(min(count, top.bit_length()))]


def _thread_grids(units: int, row_taps: int) -> list[Triple]:
    taps = even_share(row_taps, _MOST_TAP_THREADS)
    along_units = sorted({even_share(units, most) for most in (1, 8, 32)})
    most = 128 if taps == 1 else 256
    return [(count, max(1, most // (count * taps)), taps) for count in along_units]


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return ceil_div(max(total, 1), ceil_div(max(total, 1), most))
