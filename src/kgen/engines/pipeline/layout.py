"""A pipeline's shared memory. It is laid out here alone: templates are given the offsets."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from kgen.engines.pipeline.roles import GROUP_WARPS
from kgen.engines.pipeline.tma import Slot

_BARRIER_BYTES = 8


@dataclass(frozen=True)
class Ring:
    """Stages that are filled and emptied in turn. Each holds one of every slot."""

    name: str  # of its variable in the source, and with a capital of its struct
    slots: tuple[Slot, ...]
    stages: int
    gathered: tuple[Slot, ...] = ()  # the slots that the producers write themselves; TMA loads the others
    noters: int = 0  # the producer's lanes that leave notes beside a stage

    @property
    def slot_starts(self) -> dict[str, int]:
        starts = accumulate((slot.bytes for slot in self.slots), initial=0)
        return dict(zip((slot.name for slot in self.slots), starts, strict=False))

    @property
    def stage_bytes(self) -> int:
        return sum(slot.bytes for slot in self.slots)

    @property
    def tma_bytes(self) -> int:
        return sum(slot.loaded_bytes for slot in self.slots if slot not in self.gathered)

    @property
    def arrivals(self) -> int:
        """At a stage's barrier, before it is full: TMA's thread, each warp that gathers, and the noters."""
        return (self.tma_bytes > 0) + GROUP_WARPS * bool(self.gathered) + self.noters


@dataclass(frozen=True)
class SharedLayout:
    """Every ring's stages, then every consumer warp's slabs, then the barriers, then the kernel's own."""

    rings: tuple[Ring, ...]
    warps: int
    slabs: int  # for each warp
    slab_bytes: int
    own_bytes: int = 0
    joins: bool = False  # whether blocks add up their parts of a tile, for which each warp and the block have a barrier

    @cached_property
    def _starts(self) -> list[int]:
        stages = [ring.stages * ring.stage_bytes for ring in self.rings]
        barriers = [ring.stages * _BARRIER_BYTES for ring in self.rings for _ in ("full", "empty")]
        joining = self.joins * (self.warps + 1) * _BARRIER_BYTES
        return list(accumulate([*stages, self.warps * self.slabs * self.slab_bytes, *barriers, joining], initial=0))

    def first_stage(self, ring: Ring) -> int:
        return self._starts[self.rings.index(ring)]

    @property
    def first_slab(self) -> int:
        return self._starts[len(self.rings)]

    def barriers(self, ring: Ring) -> tuple[int, int]:
        """The first of those that say a stage is full, and of those that say it is empty."""
        full = len(self.rings) + 1 + 2 * self.rings.index(ring)
        return self._starts[full], self._starts[full + 1]

    @property
    def first_joining(self) -> int:
        return self._starts[-2]

    @property
    def first_own(self) -> int:
        return self._starts[-1]

    @property
    def bytes(self) -> int:
        return self.first_own + self.own_bytes
