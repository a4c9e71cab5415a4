"""What a kernel that only moves data asks of the chip, as terms for the cost model."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kgen.engines.cost import CYCLES_PER_US, resident_blocks
from kgen.engines.maps.accessors import Ends, Run, alone, is_linear, is_whole
from kgen.engines.maps.patterns import pattern_of
from kgen.engines.schedule import Request
from kgen.model.graph import Apply, Node, walk
from kgen.normal.loops import Access, Group, Loop
from kgen.normal.nest import elements
from kgen.symbolic import Values
from kgen.tables.functions import FUNCTIONS
from kgen.tables.targets import Target

MAX_THREADS = 1024
BASE_REGISTERS = 24  # indices and addresses
LINE_BYTES, SECTOR_BYTES = 128, 32
_LAUNCH_US = 0.6
_TRIP_US = 0.6  # to memory and back
_BLOCK_US = 0.08  # an SM starts a block this often at most
_SM_BYTES_PER_US = 60e3
_SCHEDULERS = 4
_CYCLES_PER_STEP = 3  # of a warp that runs alone
_LIBRARY_STEPS = 20
_STEPS = {"fast_exp": 2, "fast_reciprocal": 2, "/": 8, "math_pow": 60, "math_rint": 1, "math_trunc": 1, "math_floor": 1}
_LOOKUP = 3  # instructions that test a position and add it to an address
_DIVISION = 5  # instructions, with the remainder and its stride


def alone_us(instructions: float) -> float:
    return instructions * _CYCLES_PER_STEP / CYCLES_PER_US


@dataclass(frozen=True)
class Breaks:
    """How often memory is left in the middle of a contiguous stretch, in all."""

    read: float
    written: float
    torn: float  # those of the written that fall inside a sector, which then goes to memory twice


@dataclass(frozen=True)
class Work:
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    memory_bytes: float  # in all
    block_bytes: float  # that one block moves to and from L2, in whole sectors
    breaks: Breaks
    instructions: float  # of one thread
    lines: float  # that the accesses of one warp touch, each counted again for each instruction
    trips: float = 1  # how often a thread waits for memory
    waits_us: float = 0  # for other threads

    def terms(self, target: Target) -> dict[str, float]:
        share, warps = math.ceil(self.blocks / target.sm_count), self.threads / target.lanes
        resident = resident_blocks(target, self.threads, self.shared_bytes, self.registers)
        life_us = self.trips * _TRIP_US + self.waits_us + alone_us(self.instructions)
        memory_us, sector_us = self.memory_bytes / target.bytes_per_us, SECTOR_BYTES / target.bytes_per_us
        return {
            "launch": _LAUNCH_US,
            "first_thread": min(life_us, 4 * _TRIP_US),
            "last_wave": memory_us / max(1, share / resident),  # SMs run out of work at different times
            "lone_blocks": share * life_us / resident**2,  # with few on an SM, nothing fills a block's pauses
            "block_size": memory_us * self.threads / 10000,
            "registers": memory_us * self.registers / 1000,
            "read_breaks": self.breaks.read * sector_us,
            "written_breaks": self.breaks.written * sector_us,
            "torn_sectors": self.breaks.torn * sector_us,
            "memory_bound": memory_us,
            "sectors_bound": share * self.block_bytes / _SM_BYTES_PER_US,
            "lines_bound": share * warps * self.lines / CYCLES_PER_US,
            "issue_bound": share * warps * self.instructions / _SCHEDULERS / CYCLES_PER_US,
            "latency_bound": max(1, share / resident) * life_us,
            "blocks_bound": share * _BLOCK_US,
        }


@dataclass(frozen=True)
class Move:
    """The cost of one accessor's call."""

    accesses: int
    instructions: int
    registers: int  # that the run takes while it is in flight


def move_of(request: Request, access: Access, groups: Mapping[str, Group], run: Run) -> Move:
    merged, merged_groups = alone(access, groups)
    group = merged_groups[run.index]
    divisions = _DIVISION * max(0, len(group) - 1)
    tests = 0 if run.ends == Ends.EVEN else 4
    pattern = pattern_of(request.holds, merged, group, run.width) if run.ends == Ends.EVEN else None
    if access.counts and len(group) > 1 and (pattern or is_linear(request.holds, group, run)):
        return Move(0, 1 + divisions, 1)
    if access.counts:
        return Move(0, run.width * (1 + divisions), run.width)
    finding = sum(_LOOKUP + (0 if x.affine else 3 * len(x.leaves) + arithmetic([x.position])) for x in access.lookups)
    if is_whole(request.holds, access, groups[run.index], run) or (pattern and pattern.block(request.holds)):
        count = math.ceil(run.width * access.dtype.bytes / 16)
        return Move(count, 3 + count + divisions + tests + finding, math.ceil(run.width * access.dtype.bytes / 4))
    each = 3 + finding + tests // 2 + (0 if pattern or is_linear(request.holds, group, run) else divisions + 2)
    return Move(run.width, divisions + run.width * each, run.width * max(1, access.dtype.bytes // 4))


def arithmetic(roots: Iterable[Node], within: frozenset[Node] | None = None) -> int:
    """About how many instructions the roots take for one element."""
    nodes = walk(roots, stop=lambda node: within is not None and node not in within)
    steps = (node for node in nodes if node.args and (within is None or node in within))
    return sum(map(_instructions, steps))


def _instructions(node: Node) -> int:
    return _length(node.function.device, node.dtype.bits == 64) if isinstance(node, Apply) else 1


@functools.cache
def _length(device_text: str, in_f64: bool) -> int:
    """A function's instructions, counted from its text. In f64 nothing is approximated by the hardware."""
    total = 0
    for name, operator in re.findall(r"\b([a-z]\w*)\(|([*/?]| [-+] )", device_text):
        if name.startswith("op_"):
            total += _length(FUNCTIONS[name.removeprefix("op_")].device, in_f64)
        else:
            steps = _STEPS.get(name or operator, _LIBRARY_STEPS if name.startswith("math_") else 1)
            total += max(3 * steps, 2 * _LIBRARY_STEPS) if in_f64 and steps > 1 else steps
    return max(1, total)


def working_registers(nodes: Iterable[Node]) -> int:
    """What the longest function needs for itself."""
    return min(64, max(map(_instructions, nodes), default=0) // 8 * 12)


def trips(loads: Iterable[Access]) -> int:
    return max([1, *(access.trips for access in loads)])


def memory_bytes(accesses: Iterable[Access], values: Values) -> float:
    return sum(elements(access, values) * access.dtype.bits / 8 for access in accesses if not access.counts)


def repeated_bytes(loads: Iterable[Access], values: Values) -> float:
    """What several loads of one tensor take in beyond its size, and so find in a cache."""
    buffers: dict[str, list[Access]] = {}
    for access in (access for access in loads if not access.counts):
        buffers.setdefault(access.pointer.buffer, []).append(access)
    sizes = ((memory_bytes(some, values), some[0].span(values) * some[0].dtype.bits / 8) for some in buffers.values())
    return sum(max(0, read - size) for read, size in sizes)


def window(group: Group, count: int, values: Values) -> dict[Loop, int]:
    """How far `count` neighbouring values of a flat index reach along each of its loops."""
    reach = {}
    for loop in reversed(group):
        reach[loop] = max(1, min(count, loop.extent(values)))
        count = math.ceil(count / reach[loop])
    return reach


def _stretches(access: Access, reach: Mapping[Loop, int], gap_bytes: int, values: Values) -> tuple[int, float, bool]:
    """The elements in a window of the loops: how many stretches they make, how long, and if they are out of line."""
    size = access.dtype.bits / 8
    count, length, askew = 1, size, False
    for step, extent in sorted((abs(access.stride(loop)(values)) * size, extent) for loop, extent in reach.items()):
        if step <= max(length, gap_bytes):
            length += step * (extent - 1)
        elif extent > 1:
            count, askew = count * extent, askew or step % gap_bytes != 0
    return count, length, askew


def _granules(access: Access, reach: Mapping[Loop, int], granule_bytes: int, values: Values) -> float:
    count, length, askew = _stretches(access, reach, granule_bytes, values)
    covered = (length - access.dtype.bytes) / granule_bytes + 1 if askew else math.ceil(length / granule_bytes)
    return count * covered * (not access.counts)


def sector_bytes(accesses: Iterable[Access], block: Mapping[Loop, int], values: Values) -> float:
    return SECTOR_BYTES * sum(_granules(access, block, SECTOR_BYTES, values) for access in accesses)


def reread_bytes(access: Access, cached: Mapping[Loop, int], values: Values) -> float:
    """What is read from memory if L2 holds a window of the loops: a sector that is left half used comes again."""
    used = math.prod(count for loop, count in cached.items() if access.stride(loop)(values)) * access.dtype.bytes
    return memory_bytes([access], values) * max(1, sector_bytes([access], cached, values) / max(used, SECTOR_BYTES))


def lines_of(request: Request, access: Access, move: Move, warp: Mapping[Loop, int]) -> float:
    return move.accesses * min(request.target.lanes, _granules(access, warp, LINE_BYTES, request.values))


def breaks_of(read: Iterable[Access], written: Iterable[Access], block: Mapping[Loop, int], values: Values) -> Breaks:
    def count(access: Access) -> tuple[float, bool]:
        stretches, length, askew = _stretches(access, block, SECTOR_BYTES, values)
        return memory_bytes([access], values) / length * (stretches > 1), askew or length < SECTOR_BYTES

    stores = [count(access) for access in written]
    return Breaks(sum(count(x)[0] for x in read), sum(n for n, _ in stores), sum(n for n, torn in stores if torn))


def block_refusal(target: Target, threads: int, *counts: int) -> str | None:
    if any(count & (count - 1) for count in (threads, *counts)):
        return "threads, lanes, widths and a tile's sides are powers of two"
    if not target.lanes <= threads <= MAX_THREADS:
        return f"a block has from {target.lanes} to {MAX_THREADS} threads"
    return None


def register_refusal(target: Target, threads: int, registers: int) -> str | None:
    """`registers` is an estimate that errs on the high side."""
    if registers > min(255, 65536 // threads):
        return "its values would not fit in the registers; use more threads to a row, a smaller block or less unrolling"
    return None
