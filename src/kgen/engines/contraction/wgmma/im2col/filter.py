"""Feeds a convolution's filter, as the walk goes from tap to tap."""

from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.im2col.sources import Source
from kgen.engines.contraction.wgmma.im2col.walk import WALK_TYPE
from kgen.engines.draft import Draft
from kgen.engines.pipeline.tma import Slot, TmaLoad, tensor_map
from kgen.normal.loops import Affine, Group, Loop, extent_of, substituted
from kgen.normal.windows import SlidingAxis
from kgen.symbolic import ONE


@dataclass(frozen=True)
class FilterFeed:
    source: Source  # its axes are the channels and the filters in either order, then the taps and the groups
    axes: tuple[SlidingAxis, ...]
    batch: Group
    group: Loop | None
    k_major: bool

    @property
    def pack_bytes(self) -> float:
        return self.source.pack_bytes

    def lower(self, draft: Draft, params: Params, slot: Slot) -> TmaLoad:
        view = self.source.lower(draft, slot)
        name = params.tensor_map(slot.name, tensor_map(view.access, view.axes, slot.box, slot.line_bytes, slot.dtype))
        taps = {f"tap{index}": (axis.tap,) for index, axis in enumerate(self.axes) if axis.tap.extent != ONE}
        indices, sources = Indices(params, {"batch": self.batch, **taps}), tuple(axis.source for axis in self.axes)
        flat = Affine({loop: extent_of(sources[i + 1 :]) for i, loop in enumerate(sources)})
        tap = indices.value("tap", substituted(flat, {axis.source: axis.in_filter for axis in self.axes}))
        lines = ["const int batch = tile.batch;", *indices.split("batch")] if self.batch else []
        lines += [f"const int {index} = k.{index};" for index in taps]
        outer = [tap, *([indices.name(self.group)] if self.group else [])]
        return TmaLoad(slot, name, lines + slot.loads(name, "k.channel", outer), k_type=WALK_TYPE)
