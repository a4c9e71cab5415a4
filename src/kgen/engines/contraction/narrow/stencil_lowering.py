"""Writes the stencil kernels."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.expression import convert
from kgen.emit.params import Params
from kgen.engines import cost
from kgen.engines.contraction.epilogue import Finisher, final_destination, finisher
from kgen.engines.contraction.facts import index_conditions
from kgen.engines.contraction.narrow.readers import filter_reader, fixed_step, gradient_reader, image_reader
from kgen.engines.contraction.narrow.stencil_blocking import Blocking, is_depthwise, rows_of
from kgen.engines.contraction.narrow.stencil_terms import block_threads
from kgen.engines.contraction.operands import Reader
from kgen.engines.contraction.split import combine, destination
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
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


def _begin(draft: Draft, blocking: Blocking, output: Contraction, rounds: int) -> None:
    sliding, x, (pixels, columns, channels) = blocking.form.sliding, blocking.extents, blocking.strip
    last, (units, strips, _) = sliding.axes[-1], blocking.threads
    baked = ((last.tap.extent, x.taps), (last.stride, x.stride), (last.dilation, x.dilation))
    draft.require([*output.conditions, *index_conditions(output), *(size.equals(value) for size, value in baked)])
    draft.label = f"stencil_{sliding.image.dtype}_{'x'.join(map(str, blocking.strip))}"
    across = units * columns if blocking.depthwise else units
    draft.tilings += [
        Tiling(dims_of(sliding.groups), across, across + 1),
        Tiling(dims_of(sliding.filters), columns, columns + 1),
        Tiling(dims_of(sliding.channels), channels, channels + 1, summed=not sliding.sums_pixels),
        Tiling(dims_of(rows_of(sliding)), 2, strips * rounds // 2 + 1, summed=sliding.sums_pixels),
        Tiling(dims_of((last.pixel,)), pixels, 3 * pixels + 1, summed=sliding.sums_pixels),
    ]


def _chunks(blocking: Blocking) -> tuple[Loop, Loop, Loop]:
    sliding, (_, columns, channels) = blocking.form.sliding, blocking.strip
    return (
        Loop(ceil_div(extent_of(sliding.groups), columns if blocking.depthwise else 1)),
        Loop(ONE if blocking.depthwise else ceil_div(extent_of(sliding.filters), columns)),
        Loop(ceil_div(extent_of(sliding.channels), channels)),
    )


def _strips(blocking: Blocking) -> Group:
    sliding = blocking.form.sliding
    return Loop(extent_of(rows_of(sliding))), Loop(ceil_div(sliding.axes[-1].pixel.extent, blocking.strip[0]))


@dataclass(frozen=True)
class _Strip:
    """What `contraction/narrow/stencil_strip.j2` spells out, for both kernels."""

    image: Reader
    widened: list[str]  # an element `x` of the image and of the other operand, as a sum
    splits: dict[str, list[str]]
    counts: dict[str, str]


def _strip(draft: Draft, params: Params, blocking: Blocking, units: Group, blocks: Group) -> _Strip:
    sliding, strips = blocking.form.sliding, _strips(blocking)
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
    return _Strip(
        image=image_reader(draft, params, blocking),
        widened=[convert("x", x.dtype, blocking.form.accumulator) for x in (sliding.image, sliding.other)],
        splits={index: indices.split(index) for index in indices.groups},
        counts={name: params.count(name, value) for name, value in counts.items()},
    )


@dataclass(frozen=True)
class _StripsCode(KernelCode):
    template = "contraction/narrow/stencil.j2"
    blocking: Blocking
    strip: _Strip
    rounds: int
    other: Reader
    steps: str
    step_split: list[str]
    tap_splits: list[str]
    has_tap: str
    finisher: Finisher


def lower_strips(blocking: Blocking, rounds: int, shared_bytes: int, out_width: int, draft: Draft) -> None:
    form, sliding, output = blocking.form, blocking.form.sliding, output_form(blocking.form)
    _begin(draft, blocking, output, rounds)
    params, (*units, channel_chunks) = draft.params(form.accesses), _chunks(blocking)
    steps = extent_of(sliding.taps[:-1]) * channel_chunks.extent
    draft.require([steps.at_most(steps(draft.values))])
    blocks = (
        Loop(ceil_div(extent_of(_strips(blocking)), blocking.threads[1] * rounds)),
        Loop(extent_of(sliding.phases)),
        Loop(ceil_div(extent_of(tuple(units)), blocking.threads[0])),
    )
    taps = {"phase": sliding.phases, "tap": sliding.taps[:-1], "last_tap": sliding.taps[-1:]}
    indices, guards = Indices(params, taps), [guard for axis in sliding.axes for guard in axis.tap_guards]
    epilogue = output.epilogue.mapped(lambda access: fixed_step(draft, access, innermost(output.m)))
    threads = block_threads(blocking, draft.target.lanes)
    code = _StripsCode(
        resident_blocks=cost.resident_blocks(draft.target, threads, 0, blocking.registers),
        blocking=blocking,
        strip=_strip(draft, params, blocking, tuple(units), blocks),
        rounds=rounds,
        other=filter_reader(draft, params, blocking, taps),
        steps=params.count("steps", steps),
        step_split=Indices(params, {"step": (Loop(extent_of(sliding.taps[:-1])), channel_chunks)}).split("step"),
        tap_splits=[*indices.split("phase"), *indices.split("tap")] if guards else [],
        has_tap=" && ".join(map(indices.test, guards)),
        finisher=finisher(draft, params, final_destination(replace(output, epilogue=epilogue)), out_width),
    )
    draft.launch("stencil", code, params, shared_bytes=shared_bytes, blocks=extent_of(blocks), threads=threads)


@dataclass(frozen=True)
class _WeightCode(KernelCode):
    template = "contraction/narrow/stencil_weight.j2"
    blocking: Blocking
    strip: _Strip
    other: Reader
    rounds: str
    finisher: Finisher


def lower_weight(blocking: Blocking, parts: int, shared_bytes: int, draft: Draft) -> None:
    form, sliding, output = blocking.form, blocking.form.sliding, output_form(blocking.form)
    _begin(draft, blocking, output, min(parts, 3))
    sums = destination(draft, output, parts)
    params, units = draft.params([*form.accesses, *sums.accesses]), _chunks(blocking)
    blocks = (
        Loop(lift(parts)),
        Loop(ceil_div(extent_of(sliding.taps[:-1]), blocking.threads[2])),
        Loop(ceil_div(extent_of(units), blocking.threads[0])),
    )
    threads = block_threads(blocking, draft.target.lanes)
    code = _WeightCode(
        resident_blocks=cost.resident_blocks(draft.target, threads, 0, blocking.registers),
        blocking=blocking,
        strip=_strip(draft, params, blocking, units, blocks),
        other=gradient_reader(draft, params, blocking),
        rounds=params.count("rounds", ceil_div(extent_of(_strips(blocking)), blocking.threads[1] * parts)),
        finisher=finisher(draft, params, sums, 1),
    )
    draft.launch("stencil", code, params, shared_bytes=shared_bytes, blocks=extent_of(blocks), threads=threads)
    combine(draft, output, sums, parts)
