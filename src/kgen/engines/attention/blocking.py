"""How both kernels on Hopper's pipeline share out a block's warps, registers and shared memory."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic

from kgen.engines import cost
from kgen.engines.attention.boxes import tma_conditions
from kgen.engines.attention.facts import Facts
from kgen.engines.attention.split import MOST_PARTS
from kgen.engines.attention.writing import Form
from kgen.engines.pipeline.layout import Ring, SharedLayout
from kgen.engines.pipeline.roles import GROUP_ROWS, MOST_RESIDENT, Roles
from kgen.engines.pipeline.sinks import Store
from kgen.engines.schedule import YES_NO, KnobKind, Rejection, Request
from kgen.normal.attention import Scored
from kgen.normal.loops import extent_of
from kgen.symbolic import ceil_div, round_up
from kgen.tables.dtypes import BF16, F16

LARGEST_SIDE = 256  # of a head, and of a block of keys
ROWS = (64, 128, 192, 256)
PLACES = ("shared", "registers")
KNOBS: Mapping[str, KnobKind] = {"tile": 2, "stages": 1, "split": 1, "queries": PLACES, "pingpong": YES_NO}
SPARE_REGISTERS = 30  # that a consumer needs besides its fragments
FORMULA_REGISTERS = 12  # and these as well, if the logit is more than a scaled score
_NOTE_BYTES = 16


def refusal_of(form: Scored, request: Request) -> Rejection | None:
    if not request.target.has("wgmma"):
        return Rejection({}, f"{request.target.name} has no wgmma", matters=False)
    if not {x.dtype for x in form.operands.values()} <= {F16, BF16} or "fma" in form.math:
        return Rejection({}, "it multiplies f16 or bf16")
    extents = [extent_of(group)(request.values) for group in (form.d, form.e, form.batch, form.m, form.n)]
    if not all(extents) or max(extents[:2]) > LARGEST_SIDE:
        return Rejection({}, f"it takes heads of 1 to {LARGEST_SIDE} channels, and no empty tensor")
    return None if request.holds(tma_conditions(form)) else Rejection({}, "TMA cannot copy q, k and v as they lie")


@dataclass(frozen=True)
class Blocking(ABC, Generic[Form]):
    form: Form
    facts: Facts
    rows: int
    keys: int
    holds_queries: bool  # in registers
    takes_turns: bool
    parts: int
    stages: int = 2

    @property
    @abstractmethod
    def columns(self) -> int:
        """Of the sums."""

    @property
    @abstractmethod
    def producer_registers(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """That a consumer needs."""

    @abstractmethod
    def rings(self, query_stages: int) -> tuple[Ring, ...]: ...

    @property
    def head(self) -> tuple[int, int]:
        return round_up(self.facts.d, 16), round_up(self.facts.e, 16)

    @property
    def noters(self) -> int:
        """Each arrives for itself, since NVIDIA's racecheck does not follow a `sync_warp` to their leader."""
        return self.facts.target.lanes * (self.facts.key_bytes > 0)

    @property
    def slot_channels(self) -> list[int]:
        """Those of the head, in whole boxes."""
        return [side if side <= 32 else round_up(side, 64) for side in self.head]

    @property
    def roles(self) -> Roles:
        consumers = self.rows // GROUP_ROWS
        registers = 32 if consumers > 2 else self.producer_registers
        return Roles(consumers=consumers, producer_registers=registers, warp_produces=True)

    def refusal(self) -> str | None:
        if self.rows not in ROWS or self.keys % 16 or self.keys > LARGEST_SIDE:
            return f"its tile is a multiple of 64 rows by a multiple of 16 keys, each up to {LARGEST_SIDE}"
        if self.parts > MOST_PARTS or (self.takes_turns and self.rows == GROUP_ROWS):
            return f"its split is at most {MOST_PARTS}, and pingpong needs more than 64 rows"
        if self.registers > self.roles.consumer_registers:
            return "its scores, weights and sums do not fit the registers"
        return None

    def layout(self, store: Store, query_stages: int = 1, slabs: int = 1) -> SharedLayout:
        notes = self.stages * (_NOTE_BYTES + self.keys * self.facts.key_bytes)
        return SharedLayout(self.rings(query_stages), self.roles.consumer_warps, slabs, store.slab_bytes, notes)

    def resident(self, store: Store) -> int:
        """Lone consumers overlap with those of other blocks."""
        if self.roles.consumers > 1:
            return 1
        room = self.layout(store, query_stages=2).bytes
        most = cost.resident_blocks(self.facts.target, self.roles.threads, room, registers=1)
        shared = (replace(self.roles, resident=count) for count in range(min(most, MOST_RESIDENT), 1, -1))
        return next((roles.resident for roles in shared if self.registers + 8 <= roles.consumer_registers), 1)

    def best_layout(self, store: Store) -> SharedLayout:
        """What room is left goes to the next tile's queries, and then to slabs."""
        room = cost.room_of(self.facts.target, self.resident(store))
        query_stages = (1,) if self.holds_queries and self.facts.n > 2 * self.keys else (2, 1)
        options = itertools.product(query_stages, range(self.columns // store.columns, 0, -1))
        return next((x for option in options if (x := self.layout(store, *option)).bytes <= room), self.layout(store))

    def dealt(self, store: Store, tiles: int, most_spread: float) -> tuple[int, float]:
        """The warpgroups that share an SM, and the tiles that each block takes in turn."""
        sm_count, spread = self.facts.target.sm_count, self.facts.spread
        resident = min(self.resident(store), ceil_div(tiles, sm_count))
        waves = tiles / (sm_count * resident)
        # Uneven ones are dealt so that they even out.
        turns = math.ceil(waves) if spread < 1.2 else max(waves + 0.2, min(spread, most_spread))
        return self.roles.consumers * resident, turns
