"""The walk through a convolution's k, tap by tap. Its length may differ from tile to tile."""

from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.normal.loops import Group
from kgen.normal.windows import SlidingAxis
from kgen.symbolic import ONE, Int

WALK_TYPE = "const Walk&"  # of the `k` that a load then takes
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
    parts: int
    may_be_empty: bool  # no tap reaches the pixels of some phase; a part of a split always takes a step


@dataclass(frozen=True)
class TapWalk:
    axes: tuple[SlidingAxis, ...]
    channels: Int
    batch: Group

    def lower(self, params: Params, parts: int) -> WalkCode:
        taps = []
        for index, axis in enumerate(self.axes):
            indices = Indices(params, {"batch": self.batch, "tap": (axis.tap,)})
            exists = " && ".join(map(indices.test, axis.tap_guards)) or None
            if axis.tap.extent != ONE or exists:
                taps.append(_TapRange(index, params.count("taps", axis.tap.extent), exists))
        phases = ["const int batch = tile.batch;", *Indices(params, {"batch": self.batch}).split("batch")]
        declarations = phases if any(tap.exists for tap in taps) else []
        may_be_empty = parts == 1 and any(axis.skips for axis in self.axes)
        return WalkCode(params.count("channels", self.channels), declarations, taps, parts, may_be_empty)
