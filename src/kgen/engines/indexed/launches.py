"""What these engines share in choosing a schedule: the width of a run, the time of a launch, and the answer."""

import math
from collections.abc import Callable, Iterable, Mapping

from kgen.engines import cost
from kgen.engines.draft import Draft
from kgen.engines.maps.accessors import Run, is_whole
from kgen.engines.maps.body import MAX_WIDTH
from kgen.engines.maps.cost import block_refusal, register_refusal
from kgen.engines.maps.nests import announce
from kgen.engines.schedule import Candidate, Knobs, Request
from kgen.normal.indexed import Indexed
from kgen.normal.loops import Access, Group, dims_of, extent_of, innermost
from kgen.normal.nest import elements, largest
from kgen.plan import Tiling
from kgen.symbolic import Values
from kgen.tables.targets import Target

MEMORY_LATENCY_US, CACHE_LATENCY_US = 0.7, 0.2
_START_US = 0.9
_BLOCK_US = 0.08  # an SM starts no more than one block in this time
_THREAD_INSTRUCTIONS_PER_CYCLE = 80  # of an SM, on work that is mostly on integers
_BASE_REGISTERS = 24
_BURST_BYTES = 64


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def natural_width(request: Request, accesses: Iterable[Access], along: Group) -> int:
    """The longest run that one instruction of the largest access moves."""
    leader, extent = largest(accesses, request.values), extent_of(along)(request.values)
    width = 16 // max(2, leader.dtype.bytes) if leader else 4
    while width > 1 and (width > extent or (leader and not is_whole(request.holds, leader, along, Run("at", width)))):
        width //= 2
    return width


def refusal(target: Target, threads: int, lanes: int, width: int, unroll: int, held: int) -> str | None:
    """`held` is how many registers each of a thread's elements takes."""
    if lanes > threads or width > MAX_WIDTH:
        return f"lanes is at most threads, and width is at most {MAX_WIDTH}"
    registers = _BASE_REGISTERS + width * unroll * held
    return block_refusal(target, threads, lanes, width, unroll) or register_refusal(target, threads, registers)


def moved_bytes(accesses: Iterable[Access], spans: Iterable[tuple[Group, int]], values: Values) -> float:
    """With what short bursts waste. `spans` say how many neighbours along each group a warp takes at once."""
    spans = list(spans)

    def moved(access: Access) -> float:
        dense = (count for group, count in spans if access.stride(innermost(group))(values) == 1)
        burst = max(dense, default=1) * access.dtype.bytes
        return elements(access, values) * access.dtype.bits / 8 * max(1, math.sqrt(_BURST_BYTES / burst))

    return sum(moved(access) for access in accesses if not access.counts)


def launch_us(
    target: Target,
    blocks: int,
    threads: int,
    *,
    instructions: float,
    latency_us: float,
    memory_bytes: float = 0,
    registers: int = 8,
    shared_bytes: int = 0,
) -> float:
    """`instructions` are a thread's, `latency_us` is how long it waits, and `registers` are those that hold data."""
    resident = cost.resident_blocks(target, threads, shared_bytes, _BASE_REGISTERS + registers)
    each = math.ceil(blocks / target.sm_count)
    bounds = {
        "memory_bound": memory_bytes / target.bytes_per_us,
        "issue_bound": each * threads * instructions / (_THREAD_INSTRUCTIONS_PER_CYCLE * cost.CYCLES_PER_US),
        "latency_bound": max(1, each / resident) * (latency_us + 2 * instructions / cost.CYCLES_PER_US),
        "blocks_bound": each * _BLOCK_US,
    }
    return _START_US + cost.estimate_us({"sharpness": cost.DEFAULT_SHARPNESS, **dict.fromkeys(bounds, 1.0)}, bounds)


def answer(
    engine: str,
    form: Indexed,
    knobs: Knobs,
    terms: Mapping[str, float],
    tiles: Mapping[str, int],
    lower: Callable[[Draft], None],
) -> Candidate:
    """`tiles` say how much of each flat index a block takes."""

    def lowered(draft: Draft) -> None:
        draft.require(form.conditions)
        tilings = (Tiling(dims_of(form.groups[x]), tile, 2 * tile + 1, x in _SWEPT) for x, tile in tiles.items())
        for tiling in tilings:
            announce(draft, f"{engine}_{form.operand.value.dtype}", tiling)
        lower(draft)

    return cost.guess(engine, knobs, terms, lowered)


_SWEPT = ("at", "column")  # validation takes these far while it keeps the others short, and then the other way round
