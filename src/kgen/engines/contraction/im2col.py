"""Feeds a convolution's image to wgmma by TMA's im2col mode, which steps from pixel to pixel and fills the padding."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.feeds import FeedCode
from kgen.engines.contraction.sources import Source
from kgen.engines.contraction.tma import Slot, plus, tensor_map
from kgen.engines.draft import Draft
from kgen.normal.loops import Affine, Group, Loop, extent_of
from kgen.normal.windows import Axis
from kgen.plan import Im2col
from kgen.symbolic import ONE, ZERO, Int, Values, lift, round_up

_FIELD_BITS = {1: 16, 2: 8, 3: 5}  # of each corner and tap offset, by the count of spatial axes
_MAX_STRIDE = 8


def window_conditions(axes: tuple[Axis, ...]) -> list[Int]:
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


def inside_share(axis: Axis, values: Values) -> float:
    """How many of an axis's pairs of a pixel and a tap are not on the padding."""
    sizes = (axis.pixel.extent, axis.tap.extent, axis.position.extent, axis.stride, axis.dilation, axis.start)
    pixels, taps, positions, stride, dilation, start = (size(values) for size in sizes)
    firsts = range(start, start + taps * dilation, dilation)
    inside = (min(pixels, -((first - positions) // stride)) - max(0, -(first // stride)) for first in firsts)
    return sum(max(0, count) for count in inside) / (pixels * taps)


def _upper_corner(axis: Axis) -> Int:
    """From the last position to the last pixel's first tap."""
    return axis.start + (axis.pixel.extent - 1) * axis.stride - (axis.position.extent - 1)


@dataclass(frozen=True)
class ImageFeed:
    """A box is a run of channels of many pixels, under one tap. The pixels are a tile's rows, or else its k."""

    source: Source  # its axes are the channels, the positions and the images
    axes: tuple[Axis, ...]
    images: Group
    channels: Int  # in one group
    batch: Group
    group: Loop | None
    groups_in_line: bool  # a group is a range of the channels; otherwise of the images
    k_major: bool

    @property
    def pack_bytes(self) -> float:
        return self.source.pack_bytes

    def lower(self, draft: Draft, params: Params, slot: Slot) -> FeedCode:
        view, fastest_first = self.source.lower(draft, slot), self.axes[::-1]
        draft.require(window_conditions(self.axes))
        box = (slot.line_elements, slot.lines // slot.cluster)
        window = Im2col(
            tuple(axis.start for axis in fastest_first),
            tuple(map(_upper_corner, fastest_first)),
            tuple(axis.stride for axis in fastest_first),
        )
        tiled = tensor_map(view.access, view.axes, box, slot.line_bytes, slot.dtype)
        name = params.tensor_map(slot.name, replace(tiled, box=box, im2col=window))

        image = Loop(extent_of(self.images))
        pixels = (image, *(axis.pixel for axis in self.axes))
        indices = Indices(params, {"batch": self.batch, "pixel": pixels})
        first = f"tile.{slot.row}" if self.k_major else "k"
        lines = [f"const int pixel = {first}{slot.own_lines};", *indices.split("pixel")]
        corner = [indices.value("corner", Affine({x.pixel: x.stride}, x.start)) for x in fastest_first]
        first_channel, first_image = "", indices.name(image)
        if self.group:
            lines += ["const int batch = tile.batch;", *indices.split("batch")]
            if self.groups_in_line:
                first_channel = f" + {indices.value('channel', Affine({self.group: self.channels}))}"
            else:
                first_image += f" + {indices.value('image', Affine({self.group: image.extent}))}"

        def load(index: str | int, channel: str, taps: list[str]) -> str:
            offsets = [
                "0" if axis.tap.extent == ONE else f"u16({_times(params, tap, axis.dilation)})"
                for axis, tap in zip(self.axes, taps, strict=True)
            ]
            return slot.load(name, index, [channel + first_channel, *corner, first_image], offsets[::-1])

        if self.k_major:
            taps = [f"k.tap{index}" for index in range(len(self.axes))]
            lines += [load(i, plus("k.channel", i * slot.line_elements), taps) for i in range(slot.boxes)]
            return FeedCode(name, lines)
        # The rows are each tap's channels, padded to whole boxes.
        channel = Loop(round_up(self.channels, slot.line_elements))
        rows = Indices(params, {"row": (*(axis.tap for axis in self.axes), channel)})
        body = [
            f"const int row = tile.{slot.row} + box * {slot.line_elements};",
            *rows.split("row"),
            load("box", rows.name(channel), [rows.name(axis.tap) for axis in self.axes]),
        ]
        loop = f"UNROLL for (int box = 0; box < {slot.boxes}; ++box) {{"
        return FeedCode(name, [*lines, loop, *(f"  {line}" for line in body), "}"])


def _times(params: Params, tap: str, dilation: Int) -> str:
    return tap if dilation == ONE else f"{tap} * {params.count('dilation', dilation)}"
