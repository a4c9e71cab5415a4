"""The shape of a wgmma kernel, and whether Hopper can hold it."""

from dataclasses import dataclass, replace
from functools import cached_property

from kgen.engines.contraction.groups import table_bytes
from kgen.engines.contraction.wgmma.arithmetic import Arithmetic
from kgen.engines.contraction.wgmma.feeds import Wiring
from kgen.engines.contraction.wgmma.gather import GatherFeed
from kgen.engines.contraction.wgmma.quantised import Way
from kgen.engines.contraction.wgmma.raw import RawFeed
from kgen.engines.contraction.wgmma.row_folds import mail_bytes
from kgen.engines.contraction.wgmma.rows import RowFeed, rounds
from kgen.engines.cost import room_of
from kgen.engines.pipeline.layout import Ring, SharedLayout
from kgen.engines.pipeline.roles import GROUP_ROWS, MOST_RESIDENT, Roles
from kgen.engines.pipeline.sinks import Store
from kgen.engines.pipeline.tma import Slot
from kgen.symbolic import ceil_div, round_up
from kgen.tables.targets import MAX_CLUSTER, Target

LONGEST_SIDE = 256
_OTHER_REGISTERS, _OTHER_REGISTERS_GATHERING = 36, 24  # a consumer's, besides its sums and pieces
_CROWDING_SUMS, _EXTRA_REGISTERS = 160, 16  # beside more sums than that, each of the epilogue's loads counts
# A gathering producer holds its share of a step's b in registers.
_SMALL_GATHER, _SMALL_GATHER_REGISTERS, _LARGE_GATHER_REGISTERS = 4096, 88, 104
_DRAINING_BYTES = 4096  # of a warp: two of the widest slabs
_ROW_GATHER_REGISTERS = 40  # besides those that hold where each of a producer's rows starts


@dataclass(frozen=True)
class Blocking:
    way: Way
    tile: tuple[int, int, int]
    consumers: int  # warpgroups
    pingpong: bool
    cluster: int  # blocks along m that share b
    table: int = 0  # the groups that shared memory has room for
    resident: int = 1  # blocks on an SM
    across: int = 1  # blocks along n that share a
    joined: int = 1  # blocks of a cluster that add up their parts of k

    @property
    def wiring(self) -> Wiring:
        return self.way.wiring

    @property
    def arithmetic(self) -> Arithmetic:
        return self.way.arithmetic

    @property
    def abreast(self) -> bool:
        """Whether two consumers hold a half each of rows that are too long for one."""
        folds = self.wiring.form.epilogue.row_folds
        return folds is not None and not folds.by_tile and self.tile[1] > LONGEST_SIDE

    @property
    def columns(self) -> int:
        """A consumer's."""
        return self.tile[1] // (1 + self.abreast)

    @property
    def fold_k(self) -> int:
        """How much of k the tensor cores sum at a time."""
        return self.tile[2] if self.arithmetic.fold.overlaps else min(self.tile[2], self.way.depths[0])

    @property
    def sharers(self) -> int:
        """The blocks of a cluster that load for each other."""
        return self.cluster * self.across

    @property
    def products(self) -> int:
        return 2 if self.twin else 1

    @cached_property
    def instruction_n(self) -> int:
        """Where b's twin lies just as more rows of b would, one wgmma takes both."""
        b = self.b
        adjoins = self.wiring.form.b.twin and b.bytes == b.rows * b.block_k * b.dtype.bytes
        return self.columns * (2 if adjoins and (b.boxes == 1 if b.k_major else b.rows % b.line_elements == 0) else 1)

    @cached_property
    def roles(self) -> Roles:
        roles = Roles(
            consumers=self.consumers,
            pingpong=self.pingpong,
            abreast=self.abreast,
            cluster=self.sharers,
            across=self.across,
            parts=self.joined,
            resident=self.resident,
        )
        if not self.gathering:
            return roles
        if self.gathers_rows:
            registers = _ROW_GATHER_REGISTERS + round_up(2 * rounds(self.gathering[0]), 16)
            return replace(roles, gathers=True, producer_registers=registers)
        registers = _LARGE_GATHER_REGISTERS if self.tile[1] * self.tile[2] > _SMALL_GATHER else _SMALL_GATHER_REGISTERS
        return replace(roles, gathers=True, producer_registers=registers)

    @property
    def rests(self) -> bool:
        """Whether a consumer leaves the tensor cores to the other where its rows all lie past a group's end."""
        return self.wiring.form.ragged == "m" and (self.roles.stacked > 1 or self.cluster > 1) and self.joined == 1

    @property
    def blocks_m(self) -> int:
        """A consumer's blocks of 64 rows."""
        return self.tile[0] // (GROUP_ROWS * self.roles.stacked)

    @property
    def sums(self) -> int:
        """A thread's."""
        return self.products * self.blocks_m * self.columns // 2

    @cached_property
    def gathering(self) -> tuple[Slot, ...]:
        """The slots that the producers fill themselves."""
        pairs = ((self.a, self.wiring.a), (self.b, self.wiring.b))
        return tuple(slot for slot, feed in pairs if isinstance(feed, GatherFeed | RowFeed))

    @property
    def gathers_rows(self) -> bool:
        return any(isinstance(feed, RowFeed) for feed in self.wiring.feeds)

    @cached_property
    def a(self) -> Slot:
        dtype, wiring, (rows, _, block_k) = self.arithmetic.a_type, self.wiring, self.tile
        if isinstance(wiring.a, RawFeed):
            return wiring.a.slot(rows, block_k)
        slot = Slot(
            "a", "m", dtype, rows, block_k, wiring.a.k_major, cluster=self.across, box_rows=wiring.box_rows.get("a")
        )
        if self.across == 1 or self.cluster == 1:
            return slot
        row = sum(1 << place * self.cluster for place in range(self.across))
        receivers = f"{row:#b} << rank % {self.cluster}"
        return replace(slot, rank=f"rank / {self.cluster}", receivers=receivers)

    @cached_property
    def b(self) -> Slot:
        dtype, wiring, rows, block_k = self.arithmetic.b_type, self.wiring, self.columns, self.tile[2]
        k_major, box_rows = wiring.b.k_major, wiring.box_rows.get("b")
        planes = self.arithmetic.transform.b_planes * (1 + self.abreast)
        slot = Slot("b", "n", dtype, rows, block_k, k_major, planes=planes, cluster=self.cluster, box_rows=box_rows)
        if self.across == 1 or self.cluster == 1:
            return slot
        receivers = f"{(1 << self.cluster) - 1:#b} << rank / {self.cluster} * {self.cluster}"
        return replace(slot, rank=f"rank % {self.cluster}", receivers=receivers)

    @cached_property
    def twin(self) -> Slot | None:
        return replace(self.a if self.wiring.form.a.twin else self.b, name="twin") if self.wiring.twin else None

    @property
    def slots(self) -> tuple[Slot, ...]:
        """One for each of the wiring's feeds."""
        return (self.a, self.b, *filter(None, [self.twin]))

    def layout(self, stages: int, store: Store, slabs: int) -> SharedLayout:
        ring = Ring("ring", self.slots, stages, self.gathering)
        own_bytes = self._mail_bytes + table_bytes(self.table)
        return SharedLayout((ring,), self.roles.consumer_warps, slabs, store.slab_bytes, own_bytes, self.joined > 1)

    def room(self, target: Target) -> int:
        return room_of(target, self.resident)

    @property
    def joined_bytes(self) -> int:
        """The most that other blocks send to one's ring."""
        warps = self.roles.consumer_warps
        return (
            ceil_div(warps, self.joined) * (self.joined - 1) * 4 * self.products * self.tile[0] * self.tile[1] // warps
        )

    @cached_property
    def _mail_bytes(self) -> int:
        return mail_bytes(self.wiring.form.epilogue, self.roles) if self.abreast else 0

    def least_layout(self, stages: int, store: Store) -> SharedLayout:
        """With TMA, a warp fills one slab while another drains."""
        return self.layout(stages, store, slabs=2 if store.kind == "tma" else 1)

    def slabs_of(self, store: Store) -> int:
        """How many a warp finishes for each tile."""
        return self.blocks_m * store.per_row(self.columns)

    def wanted_slab_bytes(self, store: Store) -> int:
        """Beyond the least layout's, for as many columns to be on their way as with the widest slabs."""
        slabs = min(self.slabs_of(store), _DRAINING_BYTES // store.slab_bytes) if store.kind == "tma" else 0
        return max(0, slabs - 2) * store.slab_bytes * self.roles.consumer_warps

    def best_layout(self, stages: int, store: Store, available: int) -> SharedLayout:
        """More slabs, if they fit, let a whole epilogue end without waiting for its stores."""
        most = self.slabs_of(store) if store.kind == "tma" else 0
        counts = (8, 4) if store.slab_bytes * 2 >= _DRAINING_BYTES else range(most, 2, -1)
        layouts = (self.layout(stages, store, slabs) for slabs in counts if slabs <= most)
        return next((x for x in layouts if x.bytes <= available), None) or self.least_layout(stages, store)

    def held_slabs(self, store: Store, slabs: int) -> int:
        """How many finished slabs wait in registers until the next tile is under way.

        All blocks end their tiles together, so a slab takes over a microsecond to drain; waiting for that would
        leave the tensor cores idle.
        """
        is_crowded = self.blocks_m * self.columns * self.products > LONGEST_SIDE
        if (
            store.kind != "tma"
            or self.pingpong
            or not self.arithmetic.fold.overlaps
            or is_crowded
            or self.joined > 1
            or self.resident > 1
        ):
            return 0
        return max(0, min(slabs, self.slabs_of(store) - slabs))

    def refusal(self) -> str | None:
        (block_m, _, block_k), block_n, rows = self.tile, self.columns, GROUP_ROWS * self.roles.stacked
        if self.consumers > 2 or (self.pingpong and self.consumers != 2) or self.cluster not in (1, 2, 4):
            return "it has 1 or 2 consumers, 2 for pingpong, and clusters of 1, 2 or 4"
        if self.across > 1 and (self.across not in (2, 4) or self.sharers > MAX_CLUSTER or not self.way.may_share_a):
            return f"2 or 4 blocks share a, of up to {MAX_CLUSTER} in a cluster, and only that of a plain matmul"
        if self.resident > MOST_RESIDENT or (self.resident > 1 and (self.gathering or self.wiring.form.epilogue.sinks)):
            return f"up to {MOST_RESIDENT} blocks share an SM, and only if they neither gather nor fuse"
        is_joinable = self.sharers == 1 and not (self.pingpong or self.gathering or self.wiring.form.ragged == "k")
        if self.joined > (MAX_CLUSTER if is_joinable else 1):
            return (
                f"a cluster adds up to {MAX_CLUSTER} parts, with no shared loads, pingpong, gather or sum over groups"
            )
        if self.abreast and (self.roles.sharing != 2 or self.tile[1] % 32 or block_n > LONGEST_SIDE):
            return f"a row of over {LONGEST_SIDE} is a multiple of 32 up to twice that, on 2 consumers with no pingpong"
        if (
            block_m % rows
            or (block_n % self.way.column_step and block_n != self.way.least_columns)
            or max(block_m, block_n) > LONGEST_SIDE
        ):
            step = self.way.column_step
            return f"a tile is a multiple of {rows} by a multiple of {step}, and at most {LONGEST_SIDE} each way"
        if self.abreast and self.arithmetic.transform.in_registers:
            return f"with an operand in registers, it has tiles of up to {LONGEST_SIDE} columns"
        if self.twin and self.wiring.twin and self.twin.k_major != self.wiring.twin.k_major:
            return "it pairs only operands that are contiguous along the same dimension"
        if block_k not in (depths := sorted({*self.way.deeper, *self.way.depths}, reverse=True)):
            return f"a tile's k is {' or '.join(map(str, depths))} for these types"
        if any(slot.lines > LONGEST_SIDE for slot in self.slots):
            return f"TMA loads at most {LONGEST_SIDE} lines at a time"
        if self.way.widening and block_m & block_m - 1:
            return "it widens tiles whose rows are a power of two"
        if block_n % (self.b.box_rows or 1):
            return f"this loader fills a multiple of {self.b.box_rows} of a tile's n"
        if self.wiring.form.ragged == "k" and (
            not self.arithmetic.is_plain or any(slot.k_major for slot in self.slots)
        ):
            return "it sums over groups only of 16-bit operands that are not contiguous along the sum"
        if self.b.lines % (8 * self.cluster) or self.a.lines % (8 * self.across):
            return "each block of a cluster loads a multiple of 8 lines of what it shares"
        if self.gathers_rows and self.cluster > 1:
            return "it gathers rows with no cluster"
        cut_up = () if self.gathers_rows else self.gathering
        if cut_up and (self.cluster > 1 or any(slot.rows not in (16, 32, 64, 128) for slot in cut_up)):
            return "it gathers tiles whose sides are powers of two up to 128, and with no cluster"
        sums = self.sums * self.arithmetic.fold.sets
        pieces = self.blocks_m * self.arithmetic.a_registers(block_k)
        if self.way.widening:
            pieces = self.way.widening.registers(self.blocks_m, block_k)
        pieces += self.way.scaling.registers(self.blocks_m, block_n) if self.way.scaling else 0
        extras = _EXTRA_REGISTERS * len(self.wiring.form.epilogue.loads) if sums > _CROWDING_SUMS else 0
        others = _OTHER_REGISTERS_GATHERING if cut_up else _OTHER_REGISTERS
        if sums + pieces + extras + others > self.roles.consumer_registers:
            return "a consumer's share of the tile does not fit its registers"
        return None
