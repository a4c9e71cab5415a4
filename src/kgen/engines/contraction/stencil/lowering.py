"""Writes the stencil kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kgen.emit.addressing import Indices
from kgen.emit.expression import convert
from kgen.emit.params import Params
from kgen.emit.vectors import run_conditions
from kgen.engines.contraction.epilogue import final_destination, finisher
from kgen.engines.contraction.facts import facts_of, index_conditions
from kgen.engines.contraction.operands import value_lines
from kgen.engines.contraction.split import combine, destination
from kgen.engines.contraction.stencil.geometry import Geometry, is_depthwise, rows_of
from kgen.engines.contraction.stencil.terms import block_threads
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.convolution import Convolution, through_filter, through_window
from kgen.normal.loops import Access, Affine, Group, Guard, Loop, Merger, dims_of, extent_of, innermost, without_units
from kgen.plan import Tiling
from kgen.symbolic import ONE, Int, ceil_div, lift
from kgen.tables.dtypes import DType

_BOUNDED = ("group", "filter", "channel", "pixel")  # the indices that a thread's share may overrun


@dataclass(frozen=True)
class _Reader:
    """What `contraction/stencil_strip.j2` spells out."""

    name: str
    dtype: DType
    width: int
    arguments: list[str]
    declarations: list[str]
    exists: str
    lines: list[str]
    widened: str


def output_form(form: Convolution) -> Contraction:
    """The contraction as the epilogue sees it. Its n runs along a thread's columns, or else its taps and channels."""
    sliding, epilogue = form.sliding, form.sliding.epilogue
    if sliding.sums_pixels:
        sides = (sliding.groups, sliding.filters, sliding.taps + sliding.channels)
    elif is_depthwise(sliding):
        sides = (sliding.phases, sliding.images + sliding.pixels, sliding.groups)
    else:
        sides = (sliding.phases + sliding.groups, sliding.images + sliding.pixels, sliding.filters)
    merger = Merger([*epilogue.stores, *epilogue.loads.values()])
    batch, m, n = (merger.group(without_units(side)) for side in sides)
    return Contraction(batch, m, n, form.k, form.a, form.b, epilogue.mapped(merger.access), form.conditions, form.math)


def _reader(
    draft: Draft,
    params: Params,
    name: str,
    operand: Operand,
    groups: Mapping[str, Group],
    along: str,
    width: int,
    to: DType,
) -> _Reader:
    indices, accesses, loop = Indices(params, groups), operand.loads.values(), innermost(groups[along])
    draft.require(run_conditions(operand.main, accesses, loop, width))
    tests = [f"{index} < {indices.extent(index)}" for index in groups if index in _BOUNDED]
    return _Reader(
        name,
        operand.dtype,
        width,
        list(groups),
        indices.declarations(accesses),
        " && ".join([*tests, *indices.guards(accesses)]),
        value_lines(draft, indices, name, operand, loop, width),
        convert("x", operand.dtype, to),
    )


def _image_reader(draft: Draft, params: Params, geometry: Geometry) -> _Reader:
    sliding = geometry.form.sliding
    *outer, last = sliding.axes
    inside = Guard(Affine({last.position: ONE}), last.position.extent)

    def by_row(access: Access) -> Access:
        access = through_window(access, [replace(axis, tap_guards=()) for axis in outer])
        return replace(access, guards=(*access.guards, inside))

    groups = {"row": rows_of(sliding), "tap": sliding.taps[:-1], "place": (last.position,)}
    groups |= {"group": sliding.groups, "channel": sliding.channels}
    along, to = "group" if geometry.depthwise else "channel", geometry.form.accumulator
    return _reader(draft, params, "image", sliding.image.mapped(by_row), groups, along, geometry.image_width, to)


def _begin(draft: Draft, geometry: Geometry, output: Contraction, rounds: int) -> None:
    sliding, x, (pixels, columns, channels) = geometry.form.sliding, geometry.extents, geometry.strip
    last, (units, strips, _) = sliding.axes[-1], geometry.threads
    baked = ((last.tap.extent, x.taps), (last.stride, x.stride), (last.dilation, x.dilation))
    draft.require([*output.conditions, *index_conditions(output), *(size.equals(value) for size, value in baked)])
    # A strip's last positions, past the end of a row, must still fit in 32 bits.
    draft.require([lift(pixels * x.stride).at_most(INDEX_LIMIT // 4)])
    draft.label = f"stencil_{sliding.image.dtype}_{'x'.join(map(str, geometry.strip))}"
    across = units * columns if geometry.depthwise else units
    draft.tilings += [
        Tiling(dims_of(sliding.groups), across, across + 1),
        Tiling(dims_of(sliding.filters), columns, columns + 1),
        Tiling(dims_of(sliding.channels), channels, channels + 1, summed=not sliding.sums_pixels),
        Tiling(dims_of(rows_of(sliding)), 2, strips * rounds // 2 + 1, summed=sliding.sums_pixels),
        Tiling(dims_of((last.pixel,)), pixels * x.stride, 3 * pixels * x.stride + 1, summed=sliding.sums_pixels),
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
        "threads": block_threads(geometry, draft.target.lanes),
        "geometry": geometry,
        "image": _image_reader(draft, params, geometry),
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
    groups = {**taps, "group": sliding.groups, "filter": sliding.filters, "channel": sliding.channels}
    weights = sliding.other.mapped(lambda access: through_filter(access, sliding.axes))
    indices, guards = Indices(params, taps), [guard for axis in sliding.axes for guard in axis.tap_guards]
    draft.launch(
        "stencil",
        "contraction/stencil.j2",
        params,
        shared_bytes=shared_bytes,
        **_context(draft, params, geometry, tuple(units), blocks),
        rounds=rounds,
        other=_reader(draft, params, "filter", weights, groups, "channel", 1, form.accumulator),
        steps=params.count("steps", steps),
        step_split=Indices(params, {"step": (Loop(extent_of(sliding.taps[:-1])), channel_chunks)}).split("step"),
        tap_splits=[*indices.split("phase"), *indices.split("tap")] if guards else [],
        has_tap=" && ".join(map(indices.test, guards)),
        finisher=finisher(draft, params, final_destination(output), out_width),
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
    groups = {"row": rows_of(sliding), "pixel": sliding.pixels[-1:], "group": sliding.groups, "filter": sliding.filters}
    along = "group" if geometry.depthwise else "filter"
    draft.launch(
        "stencil",
        "contraction/stencil_weight.j2",
        params,
        shared_bytes=shared_bytes,
        **_context(draft, params, geometry, units, blocks),
        other=_reader(draft, params, "gradient", sliding.other, groups, along, geometry.other_width, form.accumulator),
        rounds=params.count("rounds", ceil_div(extent_of(_strips(geometry)), geometry.threads[1] * parts)),
        finisher=finisher(draft, params, sums, 1),
    )
    combine(draft, output, facts_of(output, Request(draft.target, draft.values)), sums, parts)
