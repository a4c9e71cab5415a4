"""What a stencil kernel does, counted for the cost model."""

import math

from kgen.engines import cost
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.narrow.stencil_geometry import Geometry
from kgen.engines.contraction.split import combine_terms
from kgen.engines.schedule import Request
from kgen.normal.loops import Access, Loop, innermost

_LINE_BYTES, _SECTOR_BYTES = 128, 32


def block_threads(geometry: Geometry, lanes: int) -> int:
    return -(-math.prod(geometry.threads) // lanes) * lanes


def _touched(geometry: Geometry, request: Request, access: Access | None, pixel: Loop, step: int, size: int) -> int:
    """How many pieces of memory of this size a warp's lanes fall in. Neighbouring pixels are `step` apart."""
    if access is None or not geometry.units:
        return 0
    sliding, (pixels, columns, channels) = geometry.form.sliding, geometry.strip
    filter_chunks, channel_chunks = geometry.chunks[1], geometry.chunks[2] if sliding.sums_pixels else 1
    loops = (*map(innermost, (sliding.groups, sliding.filters, sliding.channels)), pixel)
    shares = (columns if geometry.depthwise else 1, columns, channels, pixels * step)
    by_group, by_filter, by_channel, by_strip = (
        access.stride(loop)(request.values) * share * access.dtype.bits // 8
        for loop, share in zip(loops, shares, strict=True)
    )
    offsets = set()
    for lane in range(request.target.lanes):
        strip, unit = divmod(lane, geometry.threads[0])
        rest, channel = divmod(unit, channel_chunks)
        group, filter_ = divmod(rest, filter_chunks)
        offsets.add((group * by_group + filter_ * by_filter + channel * by_channel + strip * by_strip) // size)
    return len(offsets)


def _common(
    geometry: Geometry, facts: Facts, blocks: int, shared_bytes: int, steps: float, instructions: float, lines: float
) -> dict[str, float]:
    """`steps`, `instructions` and `lines` are those of one warp's whole life."""
    target, threads = facts.target, block_threads(geometry, facts.target.lanes)
    resident = cost.resident_blocks(target, threads, shared_bytes, geometry.registers)
    per_sm, waves = -(-blocks // target.sm_count), -(-blocks // (target.sm_count * resident))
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


def _wasted(geometry: Geometry, request: Request) -> dict[str, float]:
    """A block that takes only a few bytes of each of the image's pixels is sent more than it uses."""
    sliding, values = geometry.form.sliding, request.values
    if (main := sliding.image.main) is None:
        return {}
    size = main.dtype.bits / 8
    taken = geometry.threads[0] * (geometry.values if geometry.depthwise else max(1, geometry.extents.channels)) * size
    apart = min(_LINE_BYTES / 2, main.stride(sliding.axes[-1].position)(values) * size)
    return {"wasted": max(0, apart / taken - 1) * main.span(values) * size / request.target.bytes_per_us / 4}


def _reading(geometry: Geometry, facts: Facts, request: Request) -> tuple[float, float]:
    """The instructions and the cache lines of one step's reads of the image."""
    image, last = geometry.form.sliding.image, geometry.form.sliding.axes[-1]
    loads = geometry.slots * geometry.values / geometry.image_width
    converts = geometry.slots * geometry.values * (image.dtype.bits < 32)
    lines = _touched(geometry, request, image.main, last.position, geometry.extents.stride, _LINE_BYTES)
    return 15 + 5 * loads + converts, loads * lines


def strips_terms(
    geometry: Geometry, facts: Facts, request: Request, rounds: int, shared_bytes: int, out_width: int
) -> dict[str, float]:
    sliding, x, (pixels, columns, channels) = geometry.form.sliding, geometry.extents, geometry.strip
    units, strips, _ = geometry.threads
    blocks = x.phases * -(-geometry.units // units) * -(-geometry.strips // (strips * rounds))
    steps, stores = rounds * x.row_taps * geometry.chunks[2], rounds * pixels * columns / out_width
    reading, read_lines = _reading(geometry, facts, request)
    weights = x.taps * channels * -(-columns // 4)
    staged = shared_bytes / 4 / block_threads(geometry, facts.target.lanes)
    sectors = _touched(geometry, request, sliding.epilogue.stores[0], sliding.axes[-1].pixel, 1, _SECTOR_BYTES)
    sectors = max(sectors, facts.target.lanes * out_width * sliding.epilogue.stores[0].dtype.bytes // _SECTOR_BYTES)
    ending = stores * (10 + out_width * facts.epilogue_ops) + rounds * (40 + pixels * columns / 2)
    instructions = steps * (geometry.products + reading + weights) + ending + 40 * staged + 40
    lines = steps * (read_lines + weights * max(2, units * min(columns, 4) / 32)) + stores * sectors / 2 + 16 * staged
    warps = blocks * block_threads(geometry, facts.target.lanes) / facts.target.lanes
    return {
        **_common(geometry, facts, blocks, shared_bytes, steps + rounds + math.ceil(staged / 4), instructions, lines),
        **_wasted(geometry, request),
        "sectors_bound": warps * stores * sectors * _SECTOR_BYTES / facts.target.bytes_per_us,
    }


def weight_terms(geometry: Geometry, facts: Facts, request: Request, parts: int, shared_bytes: int) -> dict[str, float]:
    sliding, (pixels, columns, channels), (_, strips, _) = geometry.form.sliding, geometry.strip, geometry.threads
    steps = -(-geometry.strips // (strips * parts))
    reading, read_lines = _reading(geometry, facts, request)
    loads = pixels * columns / geometry.other_width
    lines = _touched(geometry, request, sliding.other.main, sliding.axes[-1].pixel, 1, _LINE_BYTES)
    reading += 30 + 5 * loads + pixels * columns * (sliding.other.dtype.bits < 32)
    sums = geometry.extents.taps * columns * channels
    ending = 3 * sums + geometry.extents.taps * -(-columns * channels // strips) * (40 + 2 * strips)
    instructions = steps * (geometry.products + reading) + ending + 40
    blocks, lines_in_all = weight_tiles(geometry) * parts, steps * (read_lines + loads * lines) + 2 * sums
    return {
        **_common(geometry, facts, blocks, shared_bytes, steps, instructions, lines_in_all),
        **_wasted(geometry, request),
        **combine_terms(facts, parts),
    }


def weight_tiles(geometry: Geometry) -> int:
    return -(-geometry.units // geometry.threads[0]) * -(-geometry.extents.row_taps // geometry.threads[2])
