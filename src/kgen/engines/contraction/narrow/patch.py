"""The patch engine: a block reads the image under its tile once, and mma gathers the windows from shared memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.engines import cost
from kgen.engines.contraction.epilogue import Finisher, final_destination, finisher
from kgen.engines.contraction.facts import Facts, facts_of, index_conditions
from kgen.engines.contraction.narrow.patch_blocking import (
    BUNDLE_FILTERS,
    BUNDLE_PITCH,
    ELEMENT_BYTES,
    LANES,
    OP_K,
    OP_M,
    OP_N,
    Patch,
    patches,
)
from kgen.engines.contraction.narrow.readers import reader
from kgen.engines.contraction.narrow.stencil_blocking import extents_of, is_depthwise
from kgen.engines.contraction.narrow.stencil_lowering import output_form
from kgen.engines.contraction.operands import Reader
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.engines.schedule import Candidate, Engine, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution, through_filter
from kgen.normal.loops import Loop, dims_of, extent_of, innermost
from kgen.plan import Tiling
from kgen.symbolic import ONE, ceil_div
from kgen.tables.matrix import MatrixInstruction, instructions_for

_MOST_CHANNELS = 64  # on the narrower side of a group


def _propose(form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    if not isinstance(form, Convolution) or form.sliding.sums_pixels or is_depthwise(form.sliding):
        yield Rejection({}, "it takes forward and backward data convolutions that are not depthwise", matters=False)
        return
    rows = instructions_for(request.target, form.a.dtype, form.b.dtype, form.math)
    op = next((x for x in rows if x.engine == "mma" and (x.m, x.n, x.k, x.a_type.bits) == (OP_M, OP_N, OP_K, 16)), None)
    extents = extents_of(form.sliding, request)
    if op is None or "fma" in form.math:
        yield Rejection({}, "it needs 16-bit floats and NVIDIA's mma", matters=request.target.dialect == "cuda")
    elif not request.pins and min(extents.channels, extents.filters) > _MOST_CHANNELS:
        yield Rejection({}, "a group has channels enough for a tiled engine")
    else:
        yield from _candidates(form, op, request)


def _candidates(form: Convolution, op: MatrixInstruction, request: Request) -> Iterator[Candidate | Rejection]:
    facts = facts_of(output_form(form), request)
    across, filters = facts_of(output_form(form, across_groups=True), request), facts.n
    bundle = BUNDLE_FILTERS // filters if filters in (2, 4, 8) and across.out_width >= 8 else 1
    for shape, patch in patches(form, request, bundle):
        knobs: Knobs = {"patch": shape, "warp_tile": patch.warp_tile, "warps": patch.warps}
        if reason := patch.refusal(request.target.shared_bytes):
            yield Rejection(knobs, reason)
        elif shape[0] > 1 and len(patch.sides) == 1:
            yield Rejection(knobs, "with one axis, a patch has one row")
        else:
            width = 8 if patch.bundle > 1 else min(facts.out_width, patch.warp_tile[1] // 4, 8)
            resident = cost.resident_blocks(request.target, patch.warps * LANES, patch.shared_bytes, patch.registers)
            slots = max(1, request.target.sm_count * resident // max(1, _columns(patch)))
            for rounds in request.options("rounds", {max(1, ceil_div(patch.tiles, slots * waves)) for waves in (2, 8)}):
                terms, lower = (
                    _terms(patch, facts, rounds, resident, width),
                    functools.partial(_lower, patch, op, rounds, resident, width),
                )
                yield cost.candidate("patch", {**knobs, "rounds": rounds}, terms, lower)


def _columns(patch: Patch) -> int:
    """The blocks that share one tile's pixels."""
    x = patch.extents
    return x.phases * ceil_div(x.groups, patch.groups) * ceil_div(x.filters, patch.warp_tile[1])


def _terms(patch: Patch, facts: Facts, rounds: int, resident: int, out_width: int) -> dict[str, float]:
    target, threads, (pixels, filters) = facts.target, patch.warps * LANES, patch.warp_tile
    blocks = _columns(patch) * ceil_div(patch.tiles, rounds)
    per_sm, waves = ceil_div(blocks, target.sm_count), ceil_div(blocks, target.sm_count * resident)
    pieces, loads = ceil_div(patch.pieces, threads), patch.plane_channels // patch.image_width
    kept = ceil_div(patch.filter_bytes, 8 * threads)
    jobs, products = patch.groups * ceil_div(patch.pixels, pixels), pixels * filters // (OP_M * OP_N)
    gathers = pixels // OP_M * (1 if patch.by_matrices else 8 // patch.plane_channels)
    stores = pixels * min(filters, max(patch.extents.filters, 1)) / LANES / out_width
    job = patch.steps * (gathers * (2 if patch.by_matrices else 4) + products + filters // OP_N + 3) + pixels * 3
    job += int(stores * (8 + out_width * (facts.epilogue_ops + 0.5)))
    filling = pieces * (30 + 5 * loads) + 50
    keeping = kept * (30 + 80 // patch.filter_width)
    alone = keeping + rounds * (filling + ceil_div(jobs, patch.warps * patch.bundle) * patch.bundle * job)
    issued = patch.warps * (keeping + rounds * filling) + rounds * jobs * job
    shared: float = jobs * patch.steps * (max(gathers, pixels // 4) + filters // 4 + 1)
    shared += patch.warps * pieces * (4 + 2 * loads) + jobs * stores * 8
    read = patch.places * patch.groups * max(patch.extents.channels * ELEMENT_BYTES, 1)
    waits = 1 + (0 if patch.copied else pieces / patch.batch)
    return {
        "launch": 2.0,
        "first_block": (keeping + filling + job) / cost.CYCLES_PER_US,
        # The blocks of a last wave end unevenly, and the longer each lives the more that costs.
        "last_block": (rounds * waits + alone / cost.CYCLES_PER_US) / 4,
        "latency_bound": waves * (rounds * waits + kept / 4),
        "thread_bound": waves * alone * 3 / cost.CYCLES_PER_US,
        "issue_bound": per_sm * issued / 4 / cost.CYCLES_PER_US,
        "shared_bound": per_sm * rounds * shared / cost.CYCLES_PER_US,
        "multiply_bound": per_sm * rounds * jobs * patch.steps * products * 1.6 / cost.CYCLES_PER_US,
        "cache_bound": per_sm * rounds * read / 40e3,
        # L2 is slow to take writes that fill only part of a sector.
        "partial_sectors": (out_width < 4) * facts.out_bytes / target.bytes_per_us,
        "memory_bound": facts.total_bytes / target.bytes_per_us,
    }


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "contraction/narrow/patch.j2"
    patch: Patch
    bundle_pitch: int
    pitches: list[int]  # the slots between neighbours along each axis
    pixels_first: bool
    image: Reader
    weight: Reader
    phase_split: list[str]
    has_tap: list[str]
    ragged: bool  # some of a step's k may not exist
    splits: dict[str, list[str]]
    starts: list[str]
    extents: list[str]
    groups: str
    tiles: str
    rounds: int
    mma: str
    finisher: Finisher


def _lower(patch: Patch, op: MatrixInstruction, rounds: int, resident: int, out_width: int, draft: Draft) -> None:
    form, sliding, output = patch.form, patch.form.sliding, output_form(patch.form, patch.bundle > 1)
    pairs = list(zip(sliding.axes, patch.sides, strict=True))
    for axis, side in pairs:
        baked = ((axis.tap.extent, side.taps), (axis.stride, side.stride), (axis.dilation, side.dilation))
        draft.require(size.equals(value) for size, value in baked)
    tiles = (Loop(extent_of(sliding.images)), *(Loop(ceil_div(axis.pixel.extent, side.tile)) for axis, side in pairs))
    channels = extent_of(sliding.channels).at_most(patch.planes * patch.plane_channels)
    draft.require([*output.conditions, *index_conditions(output), channels, extent_of(tiles).at_most(INDEX_LIMIT // 2)])
    draft.require([extent_of(sliding.filters).equals(patch.extents.filters)] if patch.bundle > 1 else [])
    draft.label = f"patch_{sliding.image.dtype}_{'x'.join(str(side.tile) for side in patch.sides)}"
    draft.tilings += [
        Tiling(dims_of(sliding.groups), patch.groups, patch.groups + 1),
        Tiling(dims_of(sliding.filters), patch.warp_tile[1], patch.warp_tile[1] + 1),
        Tiling(dims_of(sliding.channels), patch.extents.channels, patch.extents.channels, summed=True),
        Tiling(dims_of(sliding.images), 1, 2),
        *(Tiling(dims_of((axis.pixel,)), side.tile, side.tile + 1) for axis, side in pairs),
    ]
    blocks = (
        Loop(ceil_div(extent_of(tiles), rounds)),
        Loop(extent_of(sliding.phases)),
        Loop(ceil_div(extent_of(sliding.groups), patch.groups)),
        Loop(ceil_div(extent_of(sliding.filters), patch.warp_tile[1])),
    )
    params, along = draft.params(form.accesses), innermost(sliding.channels)
    own = {"group": sliding.groups, "channel": sliding.channels}
    places = {f"place{index}": (axis.position,) for index, axis in enumerate(sliding.axes)}
    taps = {"phase": sliding.phases, **{f"tap{index}": (axis.tap,) for index, axis in enumerate(sliding.axes)}}
    weights = sliding.other.mapped(lambda access: through_filter(access, sliding.axes))
    image = Indices(params, {"sample": sliding.images, **places, **own})
    filter_ = Indices(params, {**taps, "filter": sliding.filters, **own})
    indices, main = Indices(params, {"block": blocks, "tile": tiles}), sliding.image.main
    code = _Code(
        resident_blocks=resident,
        patch=patch,
        bundle_pitch=BUNDLE_PITCH,
        pitches=[math.prod(side.slots for side in patch.sides[index + 1 :]) for index in range(len(pairs))],
        pixels_first=main is not None and main.stride(sliding.axes[-1].position) == ONE,
        image=reader(draft, image, "image", sliding.image, along, patch.image_width, patch.copied),
        weight=reader(draft, filter_, "weight", weights, along, patch.filter_width),
        phase_split=filter_.split("phase"),
        has_tap=(has_tap := [filter_.test(guard) for axis in sliding.axes for guard in axis.tap_guards]),
        ragged=bool(has_tap or patch.terms % OP_K),
        splits={index: indices.split(index) for index in indices.groups},
        starts=[params.count("start", axis.start) for axis in sliding.axes],
        extents=[params.count("pixels", axis.pixel.extent) for axis in sliding.axes],
        groups=params.count("groups", extent_of(sliding.groups)),
        tiles=params.count("tiles", extent_of(tiles)),
        rounds=rounds,
        mma=draft.instruction("multiply_add", op),
        finisher=finisher(draft, params, final_destination(output), out_width),
    )
    draft.launch(
        "patch", code, params, blocks=extent_of(blocks), threads=patch.warps * LANES, shared_bytes=patch.shared_bytes
    )


ENGINE = Engine("patch", {"patch": 3, "warp_tile": 2, "warps": 1, "rounds": 1}, _propose)
