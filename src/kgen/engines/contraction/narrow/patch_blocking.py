"""How a patch kernel cuts up a convolution, and lays its share out in shared memory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.emit.vectors import widest_run
from kgen.engines.contraction.grid import power_of_two
from kgen.engines.contraction.narrow.stencil_blocking import MOST_STEP, Extents, even_share, extents_of
from kgen.engines.contraction.operands import can_copy
from kgen.engines.schedule import Request
from kgen.normal.convolution import Convolution
from kgen.normal.loops import extent_of, innermost
from kgen.symbolic import ceil_div

OP_M, OP_N, OP_K = 16, 8, 16
LANES, ELEMENT_BYTES, ZERO_BYTES = 32, 2, 16
BUNDLE_FILTERS, BUNDLE_PITCH = 16, 24  # a sector of results, and a row of them in shared memory
_MOST_SUMS = 4096  # in a warp


@dataclass(frozen=True)
class Side:
    """One axis of a tile."""

    pixels: int  # in the whole problem
    tile: int
    taps: int
    stride: int
    dilation: int
    interleave: int = 1  # places this far apart are neighbours in shared memory

    @property
    def places(self) -> int:
        return (self.tile - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def slots(self) -> int:
        return ceil_div(self.places, self.interleave) * self.interleave


@dataclass(frozen=True)
class Patch:
    form: Convolution
    extents: Extents
    images: int
    sides: tuple[Side, ...]
    groups: int  # in a block
    warp_tile: tuple[int, int]  # pixels and filters; a block has just these filters
    warps: int
    widths: tuple[int, int]  # the widest loads along the channels of the image and of the filter
    bundle: int  # the groups whose results a warp stores together, where one's would fill only part of a sector

    @property
    def pixels(self) -> int:
        return math.prod(side.tile for side in self.sides)

    @property
    def places(self) -> int:
        return math.prod(side.places for side in self.sides)

    @property
    def plane_channels(self) -> int:
        """A plane is the channels of one group that are read together."""
        return _plane_channels(self.extents)

    @property
    def planes(self) -> int:
        """For each group."""
        return max(1, ceil_div(self.extents.channels, self.plane_channels))

    @property
    def place_bytes(self) -> int:
        """From one slot to the next. For ldmatrix a place's planes lie together, as they do in the image."""
        # An odd count of 16 bytes puts neighbouring places in different banks.
        return (self.groups * self.planes | 1) * 16 if self.by_matrices else self.plane_channels * ELEMENT_BYTES

    @property
    def plane_bytes(self) -> int:
        """From one plane to the next. Narrow planes lie apart, padded so that a place's fall in different banks."""
        if self.by_matrices:
            return 16
        return ceil_div(self.slots * self.place_bytes, 128) * 128 + max(16, 128 // power_of_two(self.groups))

    @property
    def slots(self) -> int:
        return math.prod(side.slots for side in self.sides)

    @property
    def pieces(self) -> int:
        """A thread moves one plane's channels of one place at a time."""
        return self.places * self.groups * self.planes

    @property
    def by_matrices(self) -> bool:
        """Whether ldmatrix can read the patch."""
        return self.plane_channels == 8

    @property
    def filter_width(self) -> int:
        return min(self.widths[1], 2 if self.by_matrices else self.plane_channels)

    @property
    def image_width(self) -> int:
        return min(self.widths[0], self.plane_channels)

    @property
    def copied(self) -> bool:
        return self.image_width == self.plane_channels and can_copy(self.form.sliding.image, self.plane_channels)

    @property
    def batch(self) -> int:
        """The pieces that a thread reads before it stores any, unless they are copied."""
        return even_share(
            ceil_div(self.pieces, self.warps * LANES), min(8, 32 * self.image_width // self.plane_channels)
        )

    @property
    def terms(self) -> int:
        return math.prod(side.taps for side in self.sides) * self.planes * self.plane_channels

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.terms, OP_K)

    @property
    def unrolled(self) -> int:
        """Steps, so that one's loads overlap another's products."""
        most = min(9, 2 * _MOST_SUMS // math.prod(self.warp_tile)) if self.by_matrices else 3
        return max(count for count in range(1, most + 1) if self.steps % count == 0)

    @property
    def table_bytes(self) -> int:
        return ceil_div(self.steps * OP_K // self.plane_channels, 4) * 16

    @property
    def filter_bytes(self) -> int:
        return self.groups * self.steps * OP_K * self.warp_tile[1] * ELEMENT_BYTES

    @property
    def bundles_bytes(self) -> int:
        return self.warps * self.warp_tile[0] * BUNDLE_PITCH * 4 if self.bundle > 1 else 0

    @cached_property
    def shared_bytes(self) -> int:
        patch_bytes = self.slots * self.place_bytes if self.by_matrices else self.groups * self.plane_bytes
        return ZERO_BYTES + self.table_bytes + self.filter_bytes + self.bundles_bytes + patch_bytes

    @property
    def tiles(self) -> int:
        return self.images * math.prod(ceil_div(side.pixels, side.tile) for side in self.sides)

    @property
    def registers(self) -> int:
        pixels, filters = self.warp_tile
        return 56 + pixels * filters // LANES + pixels * 3 // 8 + filters // 4

    def refusal(self, shared_bytes: int) -> str | None:
        pixels, filters = self.warp_tile
        if pixels % OP_M or filters not in (8, 16, 32, 64) or pixels * filters > _MOST_SUMS:
            return (
                f"a warp's tile is a multiple of 16 pixels by 8, 16, 32 or 64 filters, with at most {_MOST_SUMS} sums"
            )
        if any(max(side.stride, side.dilation) > MOST_STEP for side in self.sides):
            return f"a stride or a dilation is at most {MOST_STEP:,}"
        if self.warps > 16 or self.warps * LANES * self.registers > 65536:
            return "a block has at most 16 warps, and fewer where their tiles are large"
        if self.shared_bytes > shared_bytes:
            return f"it needs {self.shared_bytes} bytes of shared memory, and there are {shared_bytes}"
        return None


def _plane_channels(extents: Extents) -> int:
    return min(8, power_of_two(extents.channels))


def patches(form: Convolution, request: Request, bundle: int) -> Iterator[tuple[tuple[int, int, int], Patch]]:
    """Each with its `patch` knob: a tile's rows, its pixels in a row, and a block's groups."""
    sliding, extents = form.sliding, extents_of(form.sliding, request)
    image, other = (
        widest_run(request.holds, operand.main, operand.loads.values(), innermost(sliding.channels))
        for operand in (sliding.image, sliding.other)
    )
    sizes = [
        [size(request.values) for size in (axis.pixel.extent, axis.tap.extent, axis.stride, axis.dilation)]
        for axis in sliding.axes
    ]
    height, images = sizes[-2][0] if len(sizes) > 1 else 1, extent_of(sliding.images)(request.values)
    widest = min(64, max(OP_N, power_of_two(extents.filters)))
    warp_tiles = [(32, widest), (64, widest)]
    for shape in request.options("patch", _shapes(extents, height)):
        tile = [*[1] * len(sizes), *shape[:2]][-len(sizes) :]
        sides = tuple(Side(pixels, own, *window) for own, (pixels, *window) in zip(tile, sizes, strict=True))
        if _plane_channels(extents) == 8 and sides[-1].stride <= sides[-1].taps:
            sides = (*sides[:-1], replace(sides[-1], interleave=sides[-1].stride))
        menus = request.options("warp_tile", warp_tiles), request.options("warps", (4, 8))
        for warp_tile, warps in itertools.product(*menus):
            together = bundle if shape[2] % bundle == 0 and warp_tile[1] == OP_N else 1
            yield shape, Patch(form, extents, images, sides, shape[2], warp_tile, warps, (image, other), together)


def _shapes(extents: Extents, height: int) -> list[tuple[int, int, int]]:
    shapes = set()
    for pixels, widest, line_bytes in itertools.product((64, 128, 256, 512), (16, 32, 64), (64, 128)):
        width = even_share(extents.pixels, max(widest, pixels // max(1, height)))
        groups = even_share(extents.groups, max(1, line_bytes // max(1, extents.channels * ELEMENT_BYTES)))
        shapes.add((even_share(height, max(1, pixels // width)), width, groups))
    return sorted(shapes)
