"""The walk through a convolution's k, tap by tap, and the feed of the filter that follows it."""

from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.feeds import FeedCode
from kgen.engines.contraction.wgmma.im2col.sources import Source
from kgen.engines.contraction.wgmma.tma import Slot, tensor_map
from kgen.engines.draft import Draft
from kgen.normal.loops import Affine, Group, Loop, extent_of, substituted
from kgen.normal.windows import Axis
from kgen.symbolic import ONE, Int

MAX_CHANNELS = 1 << 29  # of all groups; the walk takes channel 2^30 for one that no tensor has


@dataclass(frozen=True)
class _TapRange:
    index: int
    count: str
    exists: str | None  # whether this tile's phase has `tap`, unless every phase has every one


@dataclass(frozen=True)
class WalkCode:
    """What `contraction/wgmma/im2col/walk.j2` spells out."""

    channels: str
    declarations: list[str]
    taps: list[_TapRange]  # slowest first
    has_empty_phases: bool  # whose pixels no tap reaches


@dataclass(frozen=True)
class TapWalk:
    axes: tuple[Axis, ...]
    channels: Int
    batch: Group

    def lower(self, params: Params) -> WalkCode:
        taps = []
        for index, axis in enumerate(self.axes):
            indices = Indices(params, {"batch": self.batch, "tap": (axis.tap,)})
            exists = " && ".join(map(indices.test, axis.tap_guards)) or None
            if axis.tap.extent != ONE or exists:
                taps.append(_TapRange(index, params.count("taps", axis.tap.extent), exists))
        phases = ["const int batch = tile.batch;", *Indices(params, {"batch": self.batch}).split("batch")]
        declarations = phases if any(tap.exists for tap in taps) else []
        return WalkCode(params.count("channels", self.channels), declarations, taps, any(x.skips for x in self.axes))


@dataclass(frozen=True)
class FilterFeed:
    source: Source  # its axes are the channels and the filters in either order, then the taps and the groups
    axes: tuple[Axis, ...]
    batch: Group
    group: Loop | None
    k_major: bool

    @property
    def pack_bytes(self) -> float:
        return self.source.pack_bytes

    def lower(self, draft: Draft, params: Params, slot: Slot) -> FeedCode:
        view = self.source.lower(draft, slot)
        box = (slot.line_elements, slot.lines // slot.cluster)
        name = params.tensor_map(slot.name, tensor_map(view.access, view.axes, box, slot.line_bytes, slot.dtype))
        taps = {f"tap{index}": (axis.tap,) for index, axis in enumerate(self.axes) if axis.tap.extent != ONE}
        indices, sources = Indices(params, {"batch": self.batch, **taps}), tuple(axis.source for axis in self.axes)
        flat = Affine({loop: extent_of(sources[i + 1 :]) for i, loop in enumerate(sources)})
        tap = indices.value("tap", substituted(flat, {axis.source: axis.in_filter for axis in self.axes}))
        lines = ["const int batch = tile.batch;", *indices.split("batch")] if self.batch else []
        lines += [f"const int {index} = k.{index};" for index in taps]
        outer = [tap, *([indices.name(self.group)] if self.group else [])]
        return FeedCode(name, lines + slot.loads(name, "k.channel", outer))
