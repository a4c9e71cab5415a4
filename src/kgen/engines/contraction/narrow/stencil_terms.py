"""What a stencil kernel does, counted for the cost model."""

import math

from kgen.engines import cost
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.narrow.stencil_blocking import Blocking
from kgen.engines.contraction.split import combine_terms
from kgen.engines.schedule import Request
from kgen.normal.loops import Access, Loop, innermost
from kgen.symbolic import ceil_div, round_up

_LINE_BYTES, _SECTOR_BYTES = 128, 32
# Instructions that a thread spends: on a load, on a store, on sharing a weight, and on finding its place.
_PER_LOAD, _PER_STORE, _PER_WEIGHT, _PER_PLACE = 5, 10, 40, 40
_PER_IMAGE_STEP, _PER_GRADIENT_STEP = 15, 30
_LINES_PER_WEIGHT = 16  # that a warp touches as it fetches one


def block_threads(blocking: Blocking, lanes: int) -> int:
    return round_up(math.prod(blocking.threads), lanes)


def _touched(blocking: Blocking, request: Request, access: Access | None, pixel: Loop, step: int, size: int) -> int:
    """How many pieces of memory of this size a warp's lanes fall in. Neighbouring pixels are `step` apart."""
    if access is None or not blocking.units:
        return 0
    sliding, (pixels, columns, channels) = blocking.form.sliding, blocking.strip
    filter_chunks, channel_chunks = blocking.chunks[1], blocking.chunks[2] if sliding.sums_pixels else 1
    loops = (*map(innermost, (sliding.groups, sliding.filters, sliding.channels)), pixel)
    shares = (columns if blocking.depthwise else 1, columns, channels, pixels * step)
    by_group, by_filter, by_channel, by_strip = (
        access.stride(loop)(request.values) * share * access.dtype.bits // 8
        for loop, share in zip(loops, shares, strict=True)
    )
    offsets = set()
    for lane in range(request.target.lanes):
        strip, unit = divmod(lane, blocking.threads[0])
        rest, channel = divmod(unit, channel_chunks)
        group, filter_ = divmod(rest, filter_chunks)
        offsets.add((group * by_group + filter_ * by_filter + channel * by_channel + strip * by_strip) // size)
    return len(offsets)


def _common(
    blocking: Blocking, facts: Facts, blocks: int, shared_bytes: int, steps: float, instructions: float, lines: float
) -> dict[str, float]:
    """`steps`, `instructions` and `lines` are those of one warp's whole life."""
    target, threads = facts.target, block_threads(blocking, facts.target.lanes)
    resident = cost.resident_blocks(target, threads, shared_bytes, blocking.registers)
    per_sm, waves = ceil_div(blocks, target.sm_count), ceil_div(blocks, target.sm_count * resident)
    warps = per_sm * threads / target.lanes
    return {
        "launch": 2.0,
        "last_block": instructions / cost.CYCLES_PER_US / 4,
        "latency_bound": waves * (steps * 0.4 + 1),
        "thread_bound": waves * instructions * 2 / cost.CYCLES_PER_US,
        "issue_bound": warps * instructions / 4 / cost.CYCLES_PER_US,
        "lines_bound": warps * lines / cost.CYCLES_PER_US,
        "memory_bound": facts.total_bytes / target.bytes_per_us,
    }


def _wasted(blocking: Blocking, request: Request) -> dict[str, float]:
    """A block that takes only a few bytes of each of the image's pixels is sent more than it uses."""
    sliding, values = blocking.form.sliding, request.values
    if (main := sliding.image.main) is None:
        return {}
    size = main.dtype.bits / 8
    taken = blocking.threads[0] * (blocking.values if blocking.depthwise else max(1, blocking.extents.channels)) * size
    apart = min(_LINE_BYTES / 2, main.stride(sliding.axes[-1].position)(values) * size)
    return {"wasted": max(0, apart / taken - 1) * main.span(values) * size / request.target.bytes_per_us / 4}


def _reading(blocking: Blocking, facts: Facts, request: Request) -> tuple[float, float]:
    """The instructions and the cache lines of one step's reads of the image."""
    image, last = blocking.form.sliding.image, blocking.form.sliding.axes[-1]
    loads = blocking.slots * blocking.values / blocking.image_width
    converts = blocking.slots * blocking.values * (image.dtype.bits < 32)
    lines = _touched(blocking, request, image.main, last.position, blocking.extents.stride, _LINE_BYTES)
    return _PER_IMAGE_STEP + _PER_LOAD * loads + converts, loads * lines


def strips_terms(
    blocking: Blocking, facts: Facts, request: Request, rounds: int, shared_bytes: int, out_width: int
) -> dict[str, float]:
    sliding, x, (pixels, columns, channels) = blocking.form.sliding, blocking.extents, blocking.strip
    units, strips, _ = blocking.threads
    blocks = x.phases * ceil_div(blocking.units, units) * ceil_div(blocking.strips, strips * rounds)
    steps, stores = rounds * x.row_taps * blocking.chunks[2], rounds * pixels * columns / out_width
    reading, read_lines = _reading(blocking, facts, request)
    weights = x.taps * channels * ceil_div(columns, 4)
    kept = shared_bytes / 4 / block_threads(blocking, facts.target.lanes)
    sectors = _touched(blocking, request, sliding.epilogue.stores[0], sliding.axes[-1].pixel, 1, _SECTOR_BYTES)
    sectors = max(sectors, facts.target.lanes * out_width * sliding.epilogue.stores[0].dtype.bytes // _SECTOR_BYTES)
    ending = stores * (_PER_STORE + out_width * facts.epilogue_ops) + rounds * (_PER_PLACE + pixels * columns / 2)
    instructions = steps * (blocking.products + reading + weights) + ending + _PER_WEIGHT * kept + _PER_PLACE
    weight_lines = weights * max(2, units * min(columns, 4) / 32)
    lines = steps * (read_lines + weight_lines) + stores * sectors / 2 + _LINES_PER_WEIGHT * kept
    warps = blocks * block_threads(blocking, facts.target.lanes) / facts.target.lanes
    return {
        **_common(blocking, facts, blocks, shared_bytes, steps + rounds + math.ceil(kept / 4), instructions, lines),
        **_wasted(blocking, request),
        "sectors_bound": warps * stores * sectors * _SECTOR_BYTES / facts.target.bytes_per_us,
    }


def weight_terms(blocking: Blocking, facts: Facts, request: Request, parts: int, shared_bytes: int) -> dict[str, float]:
    sliding, (pixels, columns, channels), (_, strips, _) = blocking.form.sliding, blocking.strip, blocking.threads
    steps = ceil_div(blocking.strips, strips * parts)
    reading, read_lines = _reading(blocking, facts, request)
    loads = pixels * columns / blocking.other_width
    lines = _touched(blocking, request, sliding.other.main, sliding.axes[-1].pixel, 1, _LINE_BYTES)
    reading += _PER_GRADIENT_STEP + _PER_LOAD * loads + pixels * columns * (sliding.other.dtype.bits < 32)
    sums = blocking.extents.taps * columns * channels
    ending = 3 * sums + blocking.extents.taps * ceil_div(columns * channels, strips) * (_PER_PLACE + 2 * strips)
    instructions = steps * (blocking.products + reading) + ending + _PER_PLACE
    blocks, lines_in_all = weight_tiles(blocking) * parts, steps * (read_lines + loads * lines) + 2 * sums
    return {
        **_common(blocking, facts, blocks, shared_bytes, steps, instructions, lines_in_all),
        **_wasted(blocking, request),
        **combine_terms(facts, parts),
    }


def weight_tiles(blocking: Blocking) -> int:
    return ceil_div(blocking.units, blocking.threads[0]) * ceil_div(blocking.extents.row_taps, blocking.threads[2])
