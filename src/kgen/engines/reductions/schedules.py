"""Lists the schedules that are worth costing for a reducing nest, and says why one cannot be obeyed."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kgen.engines.maps import cost
from kgen.engines.maps.accessors import MAX_OVERHANG, Ends, Run, is_whole
from kgen.engines.maps.body import MAX_WIDTH
from kgen.engines.reductions import blocking as shape
from kgen.engines.reductions.blocking import Blocking, Schedule
from kgen.engines.reductions.split import can_be_atomic
from kgen.engines.reductions.work import Meter
from kgen.engines.schedule import Request
from kgen.normal.loops import extent_of
from kgen.normal.nest import Nest
from kgen.tables.targets import MAX_CLUSTER

_MAX_UNROLL = 64
# Of the elements that a thread holds, and the code for them. Long code compiles slowly and misses the cache.
_MAX_HELD, _MAX_INSTRUCTIONS = 64, 1280


class Menu:
    def __init__(self, nest: Nest, request: Request) -> None:
        self._nest, self._request, self._target = nest, request, request.target
        self._rows, self._columns = (extent_of(group)(request.values) for group in (nest.kept, nest.reduced))
        self._across, self._leader = shape.runs_across(nest, request.values), shape.leader_of(nest, request.values)
        self._known_ends: dict[int, Ends] = {}
        self.meters = {keep: Meter(nest, request, keep) for keep in (False, True)}
        self._revisits = len(self.meters[True].sweeps) > 1
        self._keeping = ("yes",) if nest.tallies else ("yes", "no") if self._revisits else ("no",)

    def blocking(self, schedule: Schedule) -> Blocking:
        return Blocking(schedule, self._target, self._across, self._ends(schedule.width), self._leader)

    def _divides(self, width: int) -> bool:
        return (self._rows if self._across else self._columns) % width == 0

    def _is_whole(self, width: int, ends: Ends) -> bool:
        if self._leader is None or (ends == Ends.EVEN and not self._divides(width)):
            return width == 1
        group = self._nest.kept if self._across else self._nest.reduced
        return is_whole(self._request.holds, self._leader, group, Run("index", width, ends, self._leader))

    def _ends(self, width: int) -> Ends:
        if width not in self._known_ends:
            may_shift = not self._across and not self._nest.tallies  # a thread's tallies keep their columns
            shifts = may_shift and not self._is_whole(width, Ends.EVEN) and self._is_whole(width, Ends.SHIFTED)
            self._known_ends[width] = Ends.SHIFTED if shifts else Ends.EVEN
        return self._known_ends[width]

    def _widths(self) -> list[int]:
        """The widest even run, and the widest of all if that must be shifted. Across rows, each takes a state."""
        sizes = [store.access.dtype.bytes for store in shape.swept_stores(self._nest) if not store.tallies]
        size = max([self._leader.dtype.bytes if self._leader else 16, *sizes])
        menu = [width for width in (16, 8, 4, 2, 1) if width * size <= 16]
        even = [width for width in menu if self._is_whole(width, Ends.EVEN)]
        if self._across:
            return even[:3]
        return [menu[0]] * (self._ends(menu[0]) == Ends.SHIFTED and self._columns > menu[0]) + even[:1]

    def schedules(self) -> Iterator[Schedule]:
        options, pins = self._request.options, self._request.pins
        is_split = pins.get("split", 1) != 1 or pins.get("atomic") == "yes"
        for width in options("width", self._widths()):
            slack = (width - 1) * (self._ends(width) == Ends.SHIFTED)
            runs = self._columns if self._across else math.ceil((self._columns + slack) / width)
            for lanes in options("lanes", [1 << n for n in range(11) if n == 0 or 1 << n < 2 * runs]):
                for threads in options("threads", self._threads(lanes, width)):
                    for keep in options("keep", ("no",) if is_split else self._keeping):
                        basis = Schedule(threads, lanes, width, 1, keep == "yes", atomic=pins.get("atomic") == "yes")
                        yield from self._held(basis, runs) if basis.keep else self._streamed(basis, runs)

    def _threads(self, lanes: int, width: int) -> list[int]:
        """Across rows, a block should span at least a sector, and no more rows than there are."""
        if not self._across:
            return [lanes] if lanes > 128 else [128, 256]
        least = min(self._rows, cost.SECTOR_BYTES // (self._leader.dtype.bytes if self._leader else 1))
        sizes = [size for size in (128, 256, 512, 1024) if size >= lanes and (size <= 256 or lanes > 8)]
        wide_enough = [size for size in sizes if least <= size // lanes * width]
        fitting = [size for size in wide_enough if size // lanes * width < 2 * self._rows]
        return fitting or wide_enough[:1] or sizes[-1:] * (lanes == 1 or "lanes" in self._request.pins)

    def _clusters(self, basis: Schedule) -> Iterable[int]:
        """They pay where they save a second read of a long row."""
        pays = self._target.has("cluster") and self._revisits and not self._across and basis.lanes >= 256
        return self._request.options("cluster", (1, 2, 4, 8) if pays and not self._nest.tallies else (1,))

    def _held(self, basis: Schedule, runs: int) -> Iterator[Schedule]:
        options = self._request.options
        most = min(_MAX_HELD // (1 + self._across), _MAX_INSTRUCTIONS // self.meters[True].operations[-1])
        for cluster in self._clusters(basis):
            needed = max(1, math.ceil(runs / (basis.lanes * cluster)))
            if "keep" in self._request.pins or needed <= min(16, max(1, most // basis.width)):
                for unroll, split in zip(options("unroll", [needed]), options("split", [1]), strict=True):
                    yield replace(basis, unroll=unroll, cluster=cluster, split=split)

    def _streamed(self, basis: Schedule, runs: int) -> Iterator[Schedule]:
        options = self._request.options
        blocks = max(1, math.ceil(self._rows / self.blocking(basis).block_rows))
        most = max(1, math.ceil(runs / basis.lanes))
        filling = self._target.sm_count * 1024 / basis.threads / blocks
        affordable = max(1, _MAX_INSTRUCTIONS // (basis.width * self.meters[False].operations[-1]))
        # Fixed taps that are taken in one step need no loop, and their positions are constants.
        has_taps = extent_of(self._nest.reduced).is_const and any(x.lookups for x in self._nest.accesses)
        counts = (4, 8, most) if has_taps and most <= _MAX_UNROLL else (4, 8)
        for unroll in options("unroll", sorted({min(most, affordable, count) for count in counts})):
            steps = math.ceil(most / unroll)
            splits = sorted({split for waves in (1, 2) if (split := min(steps, int(filling * waves))) > 1})
            for split in options("split", (splits or [2]) if basis.atomic else [1, *splits]):
                for cluster in self._clusters(basis) if split == 1 and steps > 1 else options("cluster", [1]):
                    yield replace(basis, unroll=unroll, cluster=cluster, split=split)

    def refusal(self, blocking: Blocking) -> str | None:
        schedule, target, meter = blocking.schedule, self._target, self.meters[blocking.schedule.keep]
        if reason := cost.block_refusal(target, schedule.threads, schedule.lanes, schedule.width):
            return reason
        if schedule.lanes > schedule.threads:
            return "the lanes that share a row are threads of one block"
        if schedule.width > MAX_WIDTH or schedule.unroll > _MAX_UNROLL:
            return f"width is at most {MAX_WIDTH}, and unroll at most {_MAX_UNROLL}"
        if blocking.ends == Ends.EVEN and not self._divides(schedule.width):
            return "the width must divide the extent along which the input runs"
        if schedule.cluster > 1 and not target.has("cluster"):
            return f"{target.name} has no clusters"
        if schedule.cluster > MAX_CLUSTER or schedule.cluster & (schedule.cluster - 1):
            return f"a cluster is a power of two, up to {MAX_CLUSTER}"
        if self._nest.tallies and (self._across or not schedule.keep or schedule.cluster > 1):
            return "sums down the columns need rows that run along memory, each kept in one block's registers"
        if schedule.keep and (schedule.split > 1 or schedule.atomic):
            return "a row that is split cannot be kept in registers"
        if schedule.keep and self._columns > blocking.capacity:
            return "the row is longer than the threads can hold"
        if schedule.split * schedule.unroll * blocking.span > MAX_OVERHANG:
            return "the split is too large"
        if schedule.atomic and not can_be_atomic(self._nest):
            return "only sums in f32, f64 and s32 can be atomic"
        if sum(map(blocking.exchange_bytes, meter.folds)) > target.shared_bytes:
            return "the states do not fit in shared memory"
        return cost.register_refusal(target, schedule.threads, meter.registers(blocking))
