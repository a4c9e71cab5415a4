"""Writes the stencil kernels."""

from dataclasses import replace
from typing import Any

from kgen.emit.addressing import Indices
from kgen.emit.expression import convert
from kgen.emit.params import Params
from kgen.engines import cost
from kgen.engines.contraction.epilogue import final_destination, finisher
from kgen.engines.contraction.facts import index_conditions
from kgen.engines.contraction.narrow.readers import filter_reader, fixed_step, gradient_reader, image_reader
from kgen.engines.contraction.narrow.stencil_geometry import Geometry, is_depthwise, rows_of
from kgen.engines.contraction.narrow.stencil_terms import block_threads
from kgen.engines.contraction.split import combine, destination
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.normal.loops import Group, Loop, Merger, dims_of, extent_of, innermost, without_units
from kgen.plan import Tiling
from kgen.symbolic import ONE, Int, ceil_div, lift


def output_form(form: Convolution, across_groups: bool = False) -> Contraction:
    """The contraction as the epilogue sees it. Its n runs along a thread's columns, or else its taps and channels."""
    sliding, epilogue = form.sliding, form.sliding.epilogue
    if sliding.sums_pixels:
        sides = (sliding.groups, sliding.filters, sliding.taps + sliding.channels)
    elif across_groups or is_depthwise(sliding):
        sides = (sliding.phases, sliding.images + sliding.pixels, sliding.groups + sliding.filters)
    else:
        sides = (sliding.phases + sliding.groups, sliding.images + sliding.pixels, sliding.filters)
    merger = Merger([*epilogue.stores, *epilogue.loads.values()])
    batch, m, n = (merger.group(without_units(side)) for side in sides)
    return Contraction(batch, m, n, form.k, form.a, form.b, epilogue.mapped(merger.access), form.conditions, form.math)


def _begin(draft: Draft, geometry: Geometry, output: Contraction, rounds: int) -> None:
    sliding, x, (pixels, columns, channels) = geometry.form.sliding, geometry.extents, geometry.strip
    last, (units, strips, _) = sliding.axes[-1], geometry.threads
    baked = ((last.tap.extent, x.taps), (last.stride, x.stride), (last.dilation, x.dilation))
    draft.require([*output.conditions, *index_conditions(output), *(size.equals(value) for size, value in baked)])
    draft.label = f"stencil_{sliding.image.dtype}_{'x'.join(map(str, geometry.strip))}"
    across = units * columns if geometry.depthwise else units
    draft.tilings += [
        Tiling(dims_of(sliding.groups), across, across + 1),
        Tiling(dims_of(sliding.filters), columns, columns + 1),
        Tiling(dims_of(sliding.channels), channels, channels + 1, summed=not sliding.sums_pixels),
        Tiling(dims_of(rows_of(sliding)), 2, strips * rounds // 2 + 1, summed=sliding.sums_pixels),
        Tiling(dims_of((last.pixel,)), pixels, 3 * pixels + 1, summed=sliding.sums_pixels),
    ]


def _chunks(geometry: Geometry) -> tuple[Loop, Loop, Loop]:
    sliding, (_, columns, channels) = geometry.form.sliding, geometry.strip
    return (
        Loop(ceil_div(extent_of(sliding.groups), columns if geometry.depthwise else 1)),
        Loop(ONE if geometry.depthwise else ceil_div(extent_of(sliding.filters), columns)),
        Loop(ceil_div(extent_of(sliding.channels), channels)),
    )


def _strips(geometry: Geometry) -> Group:
    sliding = geometry.form.sliding
    return Loop(extent_of(rows_of(sliding))), Loop(ceil_div(sliding.axes[-1].pixel.extent, geometry.strip[0]))


def _context(draft: Draft, params: Params, geometry: Geometry, units: Group, blocks: Group) -> dict[str, Any]:
    """What both kernels' templates take."""
    sliding, strips = geometry.form.sliding, _strips(geometry)
    indices, last = Indices(params, {"unit": units, "strip": strips, "block": blocks}), sliding.axes[-1]
    draft.require(extent_of(group).at_most(INDEX_LIMIT // 2) for group in (units, strips))
    threads = block_threads(geometry, draft.target.lanes)
    counts: dict[str, Int] = {
        "groups": extent_of(sliding.groups),
        "filters": extent_of(sliding.filters),
        "channels": extent_of(sliding.channels),
        "row_taps": extent_of(sliding.taps[:-1]),
        "pixels": last.pixel.extent,
        "start": last.start,
        "units": extent_of(units),
        "strips": extent_of(strips),
    }
    return {
        "blocks": extent_of(blocks),
        "threads": threads,
        "resident_blocks": cost.resident_blocks(draft.target, threads, 0, geometry.registers),
        "geometry": geometry,
        "image": image_reader(draft, params, geometry),
        "widened": [convert("x", x.dtype, geometry.form.accumulator) for x in (sliding.image, sliding.other)],
        "splits": {index: indices.split(index) for index in indices.groups},
        "counts": {name: params.count(name, value) for name, value in counts.items()},
    }


def lower_strips(geometry: Geometry, rounds: int, shared_bytes: int, out_width: int, draft: Draft) -> None:
    form, sliding, output = geometry.form, geometry.form.sliding, output_form(geometry.form)
    _begin(draft, geometry, output, rounds)
    params, (*units, channel_chunks) = draft.params(form.accesses), _chunks(geometry)
    steps = extent_of(sliding.taps[:-1]) * channel_chunks.extent
    draft.require([steps.at_most(steps(draft.values))])
    blocks = (
        Loop(ceil_div(extent_of(_strips(geometry)), geometry.threads[1] * rounds)),
        Loop(extent_of(sliding.phases)),
        Loop(ceil_div(extent_of(tuple(units)), geometry.threads[0])),
    )
    taps = {"phase": sliding.phases, "tap": sliding.taps[:-1], "last_tap": sliding.taps[-1:]}
    indices, guards = Indices(params, taps), [guard for axis in sliding.axes for guard in axis.tap_guards]
    epilogue = output.epilogue.mapped(lambda access: fixed_step(draft, access, innermost(output.m)))
    draft.launch(
        "stencil",
        "contraction/stencil.j2",
        params,
        shared_bytes=shared_bytes,
        **_context(draft, params, geometry, tuple(units), blocks),
        rounds=rounds,
        other=filter_reader(draft, params, geometry, taps),
        steps=params.count("steps", steps),
        step_split=Indices(params, {"step": (Loop(extent_of(sliding.taps[:-1])), channel_chunks)}).split("step"),
        tap_splits=[*indices.split("phase"), *indices.split("tap")] if guards else [],
        has_tap=" && ".join(map(indices.test, guards)),
        finisher=finisher(draft, params, final_destination(replace(output, epilogue=epilogue)), out_width),
    )


def lower_weight(geometry: Geometry, parts: int, shared_bytes: int, draft: Draft) -> None:
    form, sliding, output = geometry.form, geometry.form.sliding, output_form(geometry.form)
    _begin(draft, geometry, output, min(parts, 3))
    sums = destination(draft, output, parts)
    params, units = draft.params([*form.accesses, *sums.accesses]), _chunks(geometry)
    blocks = (
        Loop(lift(parts)),
        Loop(ceil_div(extent_of(sliding.taps[:-1]), geometry.threads[2])),
        Loop(ceil_div(extent_of(units), geometry.threads[0])),
    )
    draft.launch(
        "stencil",
        "contraction/stencil_weight.j2",
        params,
        shared_bytes=shared_bytes,
        **_context(draft, params, geometry, units, blocks),
        other=gradient_reader(draft, params, geometry),
        rounds=params.count("rounds", ceil_div(extent_of(_strips(geometry)), geometry.threads[1] * parts)),
        finisher=finisher(draft, params, sums, 1),
    )
    combine(draft, output, sums, parts)
