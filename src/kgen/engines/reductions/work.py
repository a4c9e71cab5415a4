"""Counts what a reduction's schedule asks of the chip."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import chain

from kgen.engines.cost import resident_blocks
from kgen.engines.maps import cost
from kgen.engines.maps.accessors import Ends, Run
from kgen.engines.reductions import blocking as shape
from kgen.engines.reductions.blocking import Blocking
from kgen.engines.schedule import Request
from kgen.model.graph import Node
from kgen.normal.centres import with_exact_centres
from kgen.normal.folds import Fold
from kgen.normal.loops import Access, Loop, extent_of
from kgen.normal.nest import Nest
from kgen.plan import SM_COUNT
from kgen.symbolic import Int, ceil_div, maximum, minimum

_FOLD_INSTRUCTIONS = {
    **dict.fromkeys(("Total", "TotalOfParts", "Greatest", "Least"), 1),
    "ExactTotal": 4,
    "Moments": 9,
    "Exponentials": 9,
}
_SELECTION_INSTRUCTIONS, _TAP_INSTRUCTIONS = 6, 6
_SHUFFLE_US, _BARRIER_US, _CLUSTER_US, _KERNEL_US = 0.02, 0.06, 0.7, 1.0
# A second sweep finds its row in L2 while an SM has under the first of these in hand, and never beyond the second.
_RESIDENT_BYTES, _EVICTED_BYTES = 90e3, 200e3


class Meter:
    """For one nest, whose rows are either all kept in registers or all streamed."""

    def __init__(self, nest: Nest, request: Request, keep: bool) -> None:
        self._request, self._keep = request, keep
        self.conditions: list[Int] = []  # that `nest` relies on
        self.nest = shape.kept_on_chip(nest) if keep else nest
        if request.pins.get("atomic") != "yes":  # only a plain sum can be added atomically
            self.nest = with_exact_centres(self.nest, self._assume)
        self._rows, self._columns = (extent_of(group)(request.values) for group in (nest.kept, nest.reduced))
        self._moves: dict[tuple[Access, Run], cost.Move] = {}
        self.sweeps = shape.sweeps_of(self.nest)
        self._loads = [shape.swept_loads(self.nest, roots) for roots in self.sweeps]
        self.folds = [fold for level in self.nest.levels for fold in level]

    def _assume(self, conditions: Iterable[Int]) -> bool:
        if hold := self._request.holds(conditions := list(conditions)):
            self.conditions += conditions
        return hold

    @cached_property
    def operations(self) -> list[int]:
        """For one element: the instructions of the first sweep, of the first two, and so on."""
        nest, taking = self.nest, [sum(map(_taking, level)) for level in self.nest.levels]
        taking.append(len(nest.tallies))
        ends = range(1, len(self.sweeps) + 1)
        if self._keep:
            computing = [cost.arithmetic(chain(*self.sweeps[:end]), nest.varying) for end in ends]
        else:
            computing = [sum(cost.arithmetic(roots, nest.varying) for roots in self.sweeps[:end]) for end in ends]
        return [count + sum(taking[:end]) for count, end in zip(computing, ends, strict=True)]

    @cached_property
    def _own_loads(self) -> list[Node]:
        loads = dict.fromkeys(node for nodes in self._loads for node in nodes)
        return [node for node in loads if not shape.is_shared_by_rows(self.nest, node)]

    @cached_property
    def _held_bytes(self) -> int:
        """For one element. The compiler keeps a narrow value as it has converted it."""
        folded = [node for nodes in self._loads[: len(self.nest.levels)] for node in nodes]
        carried = max(sum(node.dtype.work.bytes for node in nodes) for nodes in shape.carried_values(self.nest))
        return carried + sum(node.dtype.bytes for node in self._own_loads if node not in folded)

    def _move(self, access: Access, run: Run) -> cost.Move:
        if (access, run) not in self._moves:
            groups = {"row": self.nest.kept, "column": self.nest.reduced}
            self._moves[access, run] = cost.move_of(self._request, access, groups, run)
        return self._moves[access, run]

    def registers(self, blocking: Blocking) -> int:
        schedule, nest = blocking.schedule, self.nest
        states = blocking.row_run.width * sum(len(fold.start) * fold.dtype.bytes // 4 for fold in self.folds)
        each = sum(self._move(nest.loads[node], blocking.run).registers for node in self._own_loads)
        states += schedule.unroll * schedule.width * sum(store.value.dtype.bytes for store in nest.tallies) // 4
        if self._keep:
            each = max(each, math.ceil(schedule.width * self._held_bytes / 4))
        spare = schedule.width * (len(nest.loads) > 1) + cost.working_registers(nest.varying)
        addresses = blocking.across * (3 if self._keep else 1)  # along a row, runs are a constant apart
        return cost.BASE_REGISTERS + states + schedule.unroll * (each + addresses) + spare

    def tallying_teams(self, blocking: Blocking) -> Int:
        """As many as the chip holds at once. They take the rows in turns."""
        resident = resident_blocks(blocking.target, blocking.schedule.threads, 0, self.registers(blocking))
        needed = ceil_div(extent_of(self.nest.kept), blocking.teams)
        return maximum(1, minimum(needed, SM_COUNT * resident)) * blocking.teams

    def terms(self, blocking: Blocking) -> dict[str, float]:
        schedule, target = blocking.schedule, blocking.target
        is_split = schedule.split > 1 or schedule.atomic
        terms = self._work(blocking, 1 if is_split else len(self.sweeps)).terms(target)
        if schedule.cluster > 1:
            terms["cluster"] = _CLUSTER_US * len(self.nest.levels)
            terms["cluster_blocks"] = terms["blocks_bound"] * len(self.nest.levels)
            terms["cluster_rereads"] = terms["memory_bound"] / 10 * (not self._keep)
            terms["cluster_pauses"] = terms["lone_blocks"] * schedule.cluster / 40  # each waits for the slowest
        if is_split:
            later = len(self.sweeps) - 1
            terms["later_kernels"] = _KERNEL_US * (schedule.atomic + len(self.nest.levels) + later)
            terms["later_bytes"] = (
                later * cost.memory_bytes(self.nest.accesses, self._request.values) / target.bytes_per_us
            )
            terms["parts"] = schedule.split / 1000
            terms["parts_bytes"] = 8 * self._rows * schedule.split / target.bytes_per_us
        if tallies := self.nest.tallies:
            parts = self.tallying_teams(blocking)(self._request.values) * self._columns * len(tallies)
            terms["later_kernels"] = 2 * _KERNEL_US
            terms["parts_bytes"] = 8 * parts / target.bytes_per_us
        return terms

    def _window(self, rows: int, columns: int) -> dict[Loop, int]:
        values = self._request.values
        return cost.window(self.nest.kept, rows, values) | cost.window(self.nest.reduced, columns, values)

    def _work(self, blocking: Blocking, sweeps: int) -> cost.Work:
        """Of a kernel that makes the first so many sweeps."""
        schedule, target, nest, values = blocking.schedule, blocking.target, self.nest, self._request.values
        reads = [nest.loads[node] for nodes in self._loads[:sweeps] for node in nodes]
        once = list(dict.fromkeys(reads))
        written = [store.access for store in shape.swept_stores(nest)] if sweeps > len(nest.levels) else []
        moved = (once if self._keep else reads) + written
        moves = [self._move(access, blocking.run) for access in moved]

        steps = math.ceil(self._columns / (blocking.span * schedule.unroll * schedule.split))
        run_rows, run_columns = blocking.row_run.width, schedule.width // blocking.row_run.width
        warp = self._window(target.lanes // blocking.near * run_rows, blocking.near * run_columns)
        step = self._window(blocking.block_rows, schedule.lanes * run_columns * schedule.unroll)
        block = self._window(blocking.block_rows, math.ceil(self._columns / (schedule.cluster * schedule.split)))
        blocks = math.ceil(self._rows / blocking.block_rows) * schedule.cluster * schedule.split

        registers = self.registers(blocking)
        resident = min(blocks / target.sm_count, resident_blocks(target, schedule.threads, 0, registers))
        in_hand = resident * cost.sector_bytes([x for x in once if reads.count(x) > 1], block, values)
        missed = 0 if self._keep else min(1, max(0, in_hand - _RESIDENT_BYTES) / (_EVICTED_BYTES - _RESIDENT_BYTES))
        read_bytes = cost.memory_bytes(once, values)

        levels = nest.levels[:sweeps]
        each = self.operations[sweeps - 1] + 2 * len(levels) * (blocking.ends == Ends.SHIFTED)
        merge = run_rows * sum(_taking(fold) + len(fold.start) for level in levels for fold in level)
        meetings = [count for count in (blocking.warps, schedule.cluster) if count > 1]
        shuffles = sum(math.log2(min(count, blocking.near)) for count in (blocking.near, *meetings))
        merges = shuffles + sum(1 + math.ceil(count / blocking.near) for count in meetings)
        runs = steps * schedule.unroll
        # A thread that takes all the taps in one step knows where each is.
        finding = _TAP_INSTRUCTIONS * sum(bool(x.affine) for access in once for x in access.lookups)
        finding *= self._columns > schedule.unroll
        return cost.Work(
            blocks=blocks,
            threads=schedule.threads,
            registers=registers,
            shared_bytes=0,
            memory_bytes=read_bytes
            + cost.memory_bytes(written, values)
            + missed * (cost.memory_bytes(reads, values) - read_bytes),
            block_bytes=cost.sector_bytes(moved, block, values),
            breaks=cost.breaks_of(once, written, step, values),
            instructions=30
            + runs * (sum(move.instructions for move in moves) + finding + each * schedule.width)
            + merges * merge,
            lines=runs * sum(cost.lines_of(self._request, *pair, warp) for pair in zip(moved, moves, strict=True)),
            trips=cost.trips(once) * (1 if self._keep else steps * sweeps),
            waits_us=len(levels) * (shuffles * _SHUFFLE_US + len(meetings) * _BARRIER_US),
        )


def _taking(fold: Fold) -> int:
    return _FOLD_INSTRUCTIONS.get(fold.kind, _SELECTION_INSTRUCTIONS)
