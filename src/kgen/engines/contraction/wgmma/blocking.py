"""The shape of a wgmma kernel, and whether Hopper can hold it."""

from dataclasses import dataclass
from functools import cached_property

from kgen.engines.contraction.wgmma.arithmetic import Arithmetic
from kgen.engines.contraction.wgmma.feeds import Wiring
from kgen.engines.contraction.wgmma.gather import GatherFeed
from kgen.engines.contraction.wgmma.stores import Store
from kgen.engines.contraction.wgmma.tma import Slot

BARRIER_BYTES = 16  # for each stage
_OTHER_REGISTERS = 36


@dataclass(frozen=True)
class Blocking:
    wiring: Wiring
    arithmetic: Arithmetic
    tile: tuple[int, int, int]
    consumers: int  # warpgroups
    pingpong: bool  # the consumers take tiles in turn, so that one's epilogue hides behind the other's products
    cluster: int  # blocks along m that share b

    @property
    def sharing(self) -> int:
        """How many consumers share one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def blocks_m(self) -> int:
        """A consumer's blocks of 64 rows."""
        return self.tile[0] // (64 * self.sharing)

    @property
    def threads(self) -> int:
        # Registers move between whole warpgroups, and only two consumers need them to.
        return 384 if self.consumers == 2 else 256 if self.gathering else 160

    @cached_property
    def gathering(self) -> tuple[Slot, ...]:
        """The slots that the producers fill themselves."""
        pairs = ((self.a, self.wiring.a), (self.b, self.wiring.b))
        return tuple(slot for slot, feed in pairs if isinstance(feed, GatherFeed))

    @property
    def tma_bytes(self) -> int:
        return sum(slot.loaded_bytes for slot in (self.a, self.b) if slot not in self.gathering)

    @property
    def arrivals(self) -> int:
        """At a stage's barrier, before it is full: the thread that issues TMA, and each warp that gathers."""
        return (self.tma_bytes > 0) + 4 * bool(self.gathering)

    @property
    def registers(self) -> tuple[int, int]:
        """A consumer's and a producer's. Two of the one and one of the other fill the register file."""
        if not self.gathering:
            return 232, 40
        return (200, 104) if self.tile[1] * self.tile[2] > 4096 else (208, 88)

    @cached_property
    def a(self) -> Slot:
        wiring, (block_m, _, block_k) = self.wiring, self.tile
        return Slot(
            "a", "m", self.arithmetic.a_type, block_m, block_k, wiring.a.k_major, 1, 1, wiring.box_rows.get("a")
        )

    @cached_property
    def b(self) -> Slot:
        kind, (_, block_n, block_k) = self.arithmetic, self.tile
        k_major, box_rows = self.wiring.b.k_major, self.wiring.box_rows.get("b")
        return Slot("b", "n", kind.b_type, block_n, block_k, k_major, kind.b_planes, self.cluster, box_rows)

    @property
    def stage_bytes(self) -> int:
        return self.a.bytes + self.b.bytes

    def shared_bytes(self, stages: int, store: Store, slabs: int) -> int:
        return stages * (self.stage_bytes + BARRIER_BYTES) + 4 * self.consumers * slabs * store.slab_bytes

    def slabs(self, stages: int, store: Store, available: int) -> int:
        """For each warp. More than two, if they fit, let a whole epilogue end without waiting for its stores."""
        if store.kind != "tma":
            return 1
        most = self.blocks_m * self.tile[1] // store.columns
        return next((x for x in (8, 4) if x <= most and self.shared_bytes(stages, store, x) <= available), 2)

    def held_slabs(self, store: Store, slabs: int) -> int:
        """How many finished slabs wait in registers until the next tile is under way.

        All blocks end their tiles together, so a slab takes over a microsecond to drain; waiting for that would
        leave the tensor cores idle.
        """
        columns = self.blocks_m * self.tile[1]
        if store.kind != "tma" or self.pingpong or self.arithmetic.promotes or columns > 256:
            return 0
        return max(0, min(slabs, columns // store.columns - slabs))

    def refusal(self) -> str | None:
        block_m, block_n, block_k = self.tile
        if self.consumers > 2 or (self.pingpong and self.consumers != 2) or self.cluster not in (1, 2, 4):
            return "it has 1 or 2 consumers, 2 for pingpong, and clusters of 1, 2 or 4"
        if block_m % (64 * self.sharing) or block_n % 16 or max(block_m, block_n) > 256:
            return f"a tile is a multiple of {64 * self.sharing} by a multiple of 16, and at most 256 each way"
        if block_k not in self.arithmetic.depths:
            return f"a tile's k is {' or '.join(map(str, self.arithmetic.depths))} for these types"
        if block_n % (self.b.box_rows or 1):
            return f"this loader fills a multiple of {self.b.box_rows} of a tile's n"
        if self.b.lines % (8 * self.cluster):
            return "each block of a cluster loads a multiple of 8 lines of b"
        if self.gathering and (self.cluster > 1 or any(slot.rows not in (16, 32, 64, 128) for slot in self.gathering)):
            return "it gathers tiles whose sides are powers of two up to 128, and with no cluster"
        sums = self.blocks_m * block_n // 2 * (2 if self.arithmetic.promotes else 1)
        pieces = self.blocks_m * block_k * 3 // 4 if self.arithmetic.split else 0
        extras = 16 * len(self.wiring.form.epilogue.loads) if sums > 160 else 0
        if sums + pieces + extras + _OTHER_REGISTERS - 12 * bool(self.gathering) > self.registers[0]:
            return "a consumer's share of the tile does not fit its registers"
        return None
