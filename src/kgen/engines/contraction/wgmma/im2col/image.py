"""Feeds a convolution's image to wgmma by TMA's im2col mode, which steps from pixel to pixel and fills the padding."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.im2col.sources import Source
from kgen.engines.contraction.wgmma.im2col.walk import WALK_TYPE
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import Slot, TmaLoad, plus, tensor_map
from kgen.normal.loops import Affine, Group, Loop, extent_of
from kgen.normal.windows import SlidingAxis
from kgen.plan import Im2col
from kgen.symbolic import ONE, ZERO, Int, Values, ceil_div, lift, round_up

_FIELD_BITS = {1: 16, 2: 8, 3: 5}  # of each corner and tap offset, by the count of spatial axes
_MAX_STRIDE = 8


def window_conditions(axes: tuple[SlidingAxis, ...]) -> list[Int]:
    """When the window fits TMA's fields. The hardware drops an offset's high bits, and says nothing."""
    if len(axes) not in _FIELD_BITS:
        return [ZERO]
    values = 1 << _FIELD_BITS[len(axes)]
    corners = [corner for axis in axes for corner in (axis.start, _upper_corner(axis))]
    return [
        *(lift(-values // 2).at_most(corner) for corner in corners),
        *(corner.at_most(values // 2 - 1) for corner in corners),
        *(((axis.tap.extent - 1) * axis.dilation).at_most(values - 1) for axis in axes),
        *(axis.stride.at_most(_MAX_STRIDE) for axis in axes),
    ]


def inside_share(axis: SlidingAxis, values: Values) -> float:
    """How many of an axis's pairs of a pixel and a tap are not on the padding."""
    sizes = (axis.pixel.extent, axis.tap.extent, axis.position.extent, axis.stride, axis.dilation, axis.start)
    pixels, taps, positions, stride, dilation, start = (size(values) for size in sizes)
    firsts = range(start, start + taps * dilation, dilation)
    inside = (min(pixels, ceil_div(positions - first, stride)) - max(0, ceil_div(-first, stride)) for first in firsts)
    return sum(max(0, count) for count in inside) / (pixels * taps)


def _upper_corner(axis: SlidingAxis) -> Int:
    """From the last position to the last pixel's first tap."""
    return axis.start + (axis.pixel.extent - 1) * axis.stride - (axis.position.extent - 1)


@dataclass(frozen=True)
class ImageFeed:
    """A box is a run of channels of many pixels, under one tap. The pixels are a tile's rows, or else its k."""

    source: Source  # its axes are the channels, the positions and the images
    axes: tuple[SlidingAxis, ...]
    images: Group
    channels: Int  # in one group
    batch: Group
    group: Loop | None
    groups_in_line: bool  # a group is a range of the channels; otherwise of the images
    k_major: bool

    @property
    def pack_bytes(self) -> float:
        return self.source.pack_bytes

    def lower(self, draft: Draft, params: Params, slot: Slot) -> TmaLoad:
        view, fastest_first = self.source.lower(draft, slot), self.axes[::-1]
        draft.require(window_conditions(self.axes))
        window = Im2col(
            tuple(axis.start for axis in fastest_first),
            tuple(map(_upper_corner, fastest_first)),
            tuple(axis.stride for axis in fastest_first),
        )
        tiled = tensor_map(view.access, view.axes, slot.box, slot.line_bytes, slot.dtype)
        name = params.tensor_map(slot.name, replace(tiled, box=slot.box, im2col=window))

        return self._by_tap(params, slot, name) if self.k_major else self._by_pixel(params, slot, name)

    def _corner(self, params: Params, pixel: str) -> tuple[list[str], list[str]]:
        """Statements, and then the coordinates of a pixel's first tap: its positions, fastest first, and its image."""
        image = Loop(extent_of(self.images))
        indices = Indices(params, {"batch": self.batch, "pixel": (image, *(axis.pixel for axis in self.axes))})
        group = {self.group: image.extent} if self.group and not self.groups_in_line else {}
        places = [*(Affine({x.pixel: x.stride}, x.start) for x in self.axes[::-1]), Affine({image: ONE, **group})]
        return [f"const int pixel = {pixel};", *indices.split("pixel")], [indices.value("corner", x) for x in places]

    def _first_channel(self, params: Params) -> tuple[list[str], list[str]]:
        """Statements that find the tile's group, and then its first channel unless that is 0."""
        if not self.group:
            return [], []
        indices = Indices(params, {"batch": self.batch})
        first = [indices.value("channel", Affine({self.group: self.channels}))] if self.groups_in_line else []
        return ["const int batch = tile.batch;", *indices.split("batch")], first

    def _by_tap(self, params: Params, slot: Slot, name: str) -> TmaLoad:
        group, first = self._first_channel(params)
        setup, corner = self._corner(params, f"tile.{slot.row}{slot.own_lines}")
        setup += [f"origin[{index}] = {value};" for index, value in enumerate(corner + first)]
        at = [f"origin[{index}]" for index in range(len(corner + first))]
        channel = " + ".join(["k.channel", *at[len(corner) :]])
        offsets = [
            "0" if axis.tap.extent == ONE else f"u16({_times(params, f'k.tap{index}', axis.dilation)})"
            for index, axis in enumerate(self.axes)
        ]
        lines = [
            slot.load(name, box, [plus(channel, box * slot.line_elements), *at[: len(corner)]], offsets[::-1])
            for box in range(slot.boxes)
        ]
        return TmaLoad(slot, name, lines, k_type=WALK_TYPE, setup=group + setup, origins=len(at))

    def _by_pixel(self, params: Params, slot: Slot, name: str) -> TmaLoad:
        """The rows are each tap's channels, padded to whole boxes."""
        channel = Loop(round_up(self.channels, slot.line_elements))
        rows = Indices(params, {"row": (*(axis.tap for axis in self.axes), channel)})
        group, first = self._first_channel(params)
        # The first axis's tap runs past the filter in a last tile, whose sums are not stored.
        offsets = [_times(params, rows.name(axis.tap), axis.dilation) for axis in self.axes[::-1]]
        values = [" + ".join([rows.name(channel), *first]), *offsets]
        at = [f"origin[box * {len(values)} + {index}]" for index in range(len(values))]
        each_box = f"UNROLL for (int box = 0; box < {slot.boxes}; ++box)"
        body = [f"const int row = tile.{slot.row} + box * {slot.line_elements};", *rows.split("row")]
        body += [f"{place} = {value};" for place, value in zip(at, values, strict=True)]
        lines, corner = self._corner(params, f"k{slot.own_lines}")
        lines += [each_box, "  " + slot.load(name, "box", [at[0], *corner], [f"u16({x})" for x in at[1:]])]
        setup = [*group, f"{each_box} {{", *(f"  {line}" for line in body), "}"]
        return TmaLoad(slot, name, lines, setup=setup, origins=slot.boxes * len(values))


def _times(params: Params, tap: str, dilation: Int) -> str:
    return tap if dilation == ONE else f"{tap} * {params.count('dilation', dilation)}"
