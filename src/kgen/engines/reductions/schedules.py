"""Lists the schedules that are worth costing for a reducing nest, and counts the work of each."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from kgen.engines.maps import cost
from kgen.engines.maps.accessors import MAX_OVERHANG, Ends, Run, is_whole
from kgen.engines.maps.body import MAX_WIDTH
from kgen.engines.reductions import geometry as shape
from kgen.engines.reductions.geometry import Geometry, Schedule
from kgen.engines.reductions.split import can_be_atomic
from kgen.engines.schedule import Request
from kgen.model.graph import Node
from kgen.normal.loops import Access, extent_of
from kgen.normal.nest import Nest

MAX_CLUSTER = 8  # the most that is portable
_MAX_UNROLL = 64
_MAX_HELD, _MAX_INSTRUCTIONS = 64, 1280
_FOLD_INSTRUCTIONS = {"Total": 1, "Greatest": 1, "Least": 1, "Moments": 9, "Exponentials": 9}
_SELECTION_INSTRUCTIONS = 6
_SHUFFLE_US, _BARRIER_US, _CLUSTER_US = 0.02, 0.06, 0.5
_L2_BYTES_PER_SM = 150e3  # that a second sweep can count on finding again


class Menu:
    def __init__(self, nest: Nest, request: Request) -> None:
        self.nest, self.request, self.target = nest, request, request.target
        self.rows, self.columns = (extent_of(group)(request.values) for group in (nest.kept, nest.reduced))
        self.across, self.leader = shape.runs_across(nest, request.values), shape.leader_of(nest, request.values)
        self._moves: dict[tuple[Access, Run], cost.Move] = {}

    @cached_property
    def on_chip(self) -> Nest:
        return shape.kept_on_chip(self.nest)

    def nest_for(self, schedule: Schedule) -> Nest:
        return self.on_chip if schedule.keep else self.nest

    def geometry(self, schedule: Schedule) -> Geometry:
        return Geometry(schedule, self.target, self.across, self._ends(schedule.width), self.leader)

    def _is_whole(self, width: int, ends: Ends) -> bool:
        group, run = self.nest.kept if self.across else self.nest.reduced, Run("index", width, ends, self.leader)
        if ends == Ends.EVEN and (self.rows if self.across else self.columns) % width:
            return False
        return is_whole(self.request.holds, self.leader, group, run) if self.leader else width == 1

    def _ends(self, width: int) -> Ends:
        if width not in self._known_ends:
            shifts = not self.across and not self._is_whole(width, Ends.EVEN) and self._is_whole(width, Ends.SHIFTED)
            self._known_ends[width] = Ends.SHIFTED if shifts else Ends.EVEN
        return self._known_ends[width]

    @cached_property
    def _known_ends(self) -> dict[int, Ends]:
        return {}

    def _widths(self) -> list[int]:
        """The widest even run, and the widest of all if that must be shifted."""
        sizes = [store.access.dtype.bytes for store in shape.swept_stores(self.nest)]
        size = max([self.leader.dtype.bytes if self.leader else 16, *sizes])
        menu = [width for width in (16, 8, 4, 2, 1) if width * size <= 16]
        even = next(width for width in menu if self._is_whole(width, Ends.EVEN))
        if even == menu[0]:
            return menu[: 1 + self.across]
        return [menu[0], even] if self._ends(menu[0]) == Ends.SHIFTED and self.columns > menu[0] else [even]

    def schedules(self) -> Iterator[Schedule]:
        options, pins = self.request.options, self.request.pins
        shared = pins.get("split", 1) != 1 or pins.get("atomic") == "yes"
        revisits = len(shape.sweeps_of(self.on_chip)) > 1
        for width in options("width", self._widths()):
            pieces = math.ceil((self.columns + (self._ends(width) == Ends.SHIFTED) * (width - 1)) / width)
            pieces = self.columns if self.across else pieces
            for lanes in options("lanes", [1 << n for n in range(11) if n == 0 or 1 << n < 2 * pieces]):
                for threads in options("threads", self._threads(lanes)):
                    for keep in options("keep", ("yes", "no") if revisits and not shared else ("no",)):
                        basis = Schedule(threads, lanes, width, 1, keep == "yes")
                        yield from self._held(basis, pieces) if basis.keep else self._streamed(basis, pieces)

    def _threads(self, lanes: int) -> list[int]:
        if self.across:
            return [threads for threads in (128, 256, 512, 1024) if threads >= lanes and (threads <= 256 or lanes > 8)]
        return [lanes] if lanes > 128 else [128]

    def _clusters(self, basis: Schedule) -> Iterable[int]:
        worthwhile = self.target.has("cluster") and basis.threads >= 256 and (self.across or basis.lanes >= 256)
        return self.request.options("cluster", (1, 2, 4, 8) if worthwhile else (1,))

    def _held(self, basis: Schedule, pieces: int) -> Iterator[Schedule]:
        pins = self.request.pins
        for cluster in self._clusters(basis):
            needed = max(1, math.ceil(pieces / (basis.lanes * cluster)))
            if pins or needed == 1 or (needed * basis.width <= self._most_held and needed <= 32):
                for unroll in self.request.options("unroll", [needed]):
                    (split,), atomic = self.request.options("split", [1]), pins.get("atomic") == "yes"
                    yield replace(basis, unroll=unroll, cluster=cluster, split=split, atomic=atomic)

    def _streamed(self, basis: Schedule, pieces: int) -> Iterator[Schedule]:
        options, target, atomic = self.request.options, self.target, self.request.pins.get("atomic") == "yes"
        blocks = max(1, math.ceil(self.rows / self.geometry(basis).block_rows))
        most = max(1, math.ceil(pieces / basis.lanes))
        filling = target.sm_count * 1024 // basis.threads // blocks
        for unroll in options("unroll", sorted({min(most, count) for count in (4, 8)})):
            steps = math.ceil(most / unroll)
            splits = sorted({split for waves in (1, 2) if (split := min(steps, filling * waves)) > 1})
            for split in options("split", (splits or [2]) if atomic else [1, *splits]):
                for cluster in self._clusters(basis) if split == 1 and filling > 1 else options("cluster", [1]):
                    yield replace(basis, unroll=unroll, cluster=cluster, split=split, atomic=atomic)

    def refusal(self, geometry: Geometry) -> str | None:
        schedule, target = geometry.schedule, self.target
        if reason := cost.block_refusal(target, schedule.threads, schedule.lanes, schedule.width):
            return reason
        if schedule.lanes > schedule.threads:
            return "the lanes that share a row are threads of one block"
        if schedule.width > MAX_WIDTH or schedule.unroll > _MAX_UNROLL:
            return f"width is at most {MAX_WIDTH}, and unroll at most {_MAX_UNROLL}"
        if geometry.ends == Ends.EVEN and (self.rows if self.across else self.columns) % schedule.width:
            return "the width must divide the extent along which the input runs"
        if schedule.cluster > 1 and not target.has("cluster"):
            return f"{target.name} has no clusters"
        if schedule.cluster > MAX_CLUSTER or schedule.cluster & (schedule.cluster - 1):
            return f"a cluster is a power of two, up to {MAX_CLUSTER}"
        if schedule.keep and (schedule.split > 1 or schedule.atomic):
            return "a row that is split cannot be kept in registers"
        if schedule.keep and self.columns > geometry.capacity:
            return "the row is longer than the threads can hold"
        if schedule.split * schedule.unroll * geometry.span > MAX_OVERHANG:
            return "the split is too large"
        if schedule.atomic and not can_be_atomic(self.nest):
            return "only sums in f32, f64 and s32 can be atomic"
        folds = (fold for level in self.nest_for(schedule).levels for fold in level)
        if sum(map(geometry.exchange_bytes, folds)) > target.shared_bytes:
            return "the states do not fit in shared memory"
        return cost.register_refusal(target, schedule.threads, self._registers(geometry))

    def _move(self, access: Access, run: Run) -> cost.Move:
        if (access, run) not in self._moves:
            groups = {"row": self.nest.kept, "column": self.nest.reduced}
            self._moves[access, run] = cost.move_of(self.request, access, groups, run)
        return self._moves[access, run]

    def _registers(self, geometry: Geometry) -> int:
        schedule, nest = geometry.schedule, self.nest_for(geometry.schedule)
        folds = [fold for level in nest.levels for fold in level]
        states = geometry.row_run.width * sum(len(fold.start) * fold.dtype.bytes // 4 for fold in folds)
        loads = [node for node in nest.loads if node in nest.varying and not shape.is_shared_by_rows(nest, node)]
        each = sum(self._move(nest.loads[node], geometry.run).registers for node in loads)
        if schedule.keep:
            each = max(each, math.ceil(schedule.width * self._held_bytes / 4))
        spare = schedule.width * (len(nest.loads) > 1) + cost.working_registers(nest.varying)
        return 24 + states + schedule.unroll * each + spare

    @cached_property
    def _held_bytes(self) -> int:
        """For one element. The compiler keeps a narrow value as it has converted it."""
        nest = self.on_chip
        swept = [node for roots in shape.sweeps_of(nest)[: len(nest.levels)] for node in shape.swept_loads(nest, roots)]
        waiting = [
            x for x in nest.loads if x in nest.varying and x not in swept and not shape.is_shared_by_rows(nest, x)
        ]
        carried = max(sum(node.dtype.work.bytes for node in nodes) for nodes in shape.carried_values(nest))
        return carried + sum(node.dtype.bytes for node in waiting)

    @cached_property
    def _most_held(self) -> int:
        """The elements to a thread that are worth trying. Long code compiles slowly and misses the cache."""
        operations = cost.arithmetic(
            (x for roots in shape.sweeps_of(self.on_chip) for x in roots), self.on_chip.varying
        )
        return min(_MAX_HELD, _MAX_INSTRUCTIONS // max(1, operations))

    def work(self, geometry: Geometry) -> cost.Work:
        """Of the one kernel, or of a split's first."""
        schedule, values, run = geometry.schedule, self.request.values, geometry.run
        nest, apart = self.nest_for(schedule), schedule.split > 1 or schedule.atomic
        levels, sweeps = nest.levels[: 1 if apart else None], shape.sweeps_of(nest)[: 1 if apart else None]
        reads = [node for roots in sweeps for node in shape.swept_loads(nest, roots)]
        reads = list(dict.fromkeys(reads)) if schedule.keep else reads
        moved = [nest.loads[node] for node in reads] + [x.access for x in shape.swept_stores(nest) if not apart]
        steps = math.ceil(self.columns / (geometry.span * schedule.unroll * schedule.split))
        warp_rows = (self.target.lanes // geometry.near) * geometry.row_run.width
        warp = cost.window(nest.kept, warp_rows, values)
        warp |= cost.window(nest.reduced, geometry.near * (schedule.width // geometry.row_run.width), values)
        block_columns = math.ceil(self.columns / (schedule.cluster * schedule.split))
        block = cost.window(nest.kept, geometry.block_rows, values) | cost.window(nest.reduced, block_columns, values)

        folds = [fold for level in levels for fold in level]
        taking = sum(_FOLD_INSTRUCTIONS.get(fold.kind, _SELECTION_INSTRUCTIONS) for fold in folds)
        roots: list[list[Node]] = [[x for sweep in sweeps for x in sweep]] if schedule.keep else sweeps
        each = taking + sum(cost.arithmetic(part, nest.varying) for part in roots)
        each += 2 * len(levels) * (geometry.ends == Ends.SHIFTED)
        per_run = sum(self._move(access, run).instructions for access in moved) + each * schedule.width
        exchanged = geometry.warps * schedule.cluster
        shuffles = math.log2(geometry.near) + math.log2(min(exchanged, geometry.near))
        merges = shuffles + (exchanged > 1) * (1 + math.ceil(exchanged / geometry.near))
        merging = merges * geometry.row_run.width * (taking + sum(len(fold.start) for fold in folds))
        lines = sum(
            self._move(access, run).accesses
            * min(self.target.lanes, cost.granules(access, warp, cost.LINE_BYTES, values))
            for access in moved
        )
        block_bytes = (
            sum(cost.granules(access, block, cost.SECTOR_BYTES, values) for access in moved) * cost.SECTOR_BYTES
        )
        once = cost.memory_bytes(dict.fromkeys(moved), values)
        in_flight = block_bytes * 1024 / schedule.threads
        again = (cost.memory_bytes(moved, values) - once) * min(
            1, min(in_flight, once / self.target.sm_count) / _L2_BYTES_PER_SM
        )
        meeting_us = _CLUSTER_US if schedule.cluster > 1 else _BARRIER_US * (exchanged > 1)
        return cost.Work(
            blocks=math.ceil(self.rows / geometry.block_rows) * schedule.cluster * schedule.split,
            threads=schedule.threads,
            registers=self._registers(geometry),
            shared_bytes=0,
            memory_bytes=once + again,
            block_bytes=block_bytes,
            instructions=30 + steps * schedule.unroll * per_run + merging,
            lines=steps * schedule.unroll * lines,
            trips=1 if schedule.keep else steps * len(sweeps),
            waits_us=len(levels) * (shuffles * _SHUFFLE_US + meeting_us),
        )
