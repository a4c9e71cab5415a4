"""Engines for backward data that run a product into the workspace, and then a map. Neither has knobs."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from kgen.engines import cost, maps
from kgen.engines.contraction.facts import facts_of
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Engine, Rejection, Request, Shape
from kgen.errors import Unsupported
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.normal.loops import extent_of, innermost
from kgen.normal.two_steps import TwoSteps, layers, overlap_form, turned_form
from kgen.plan import misalignment
from kgen.symbolic import ONE

_MOST_CHANNELS, _MOST_LAYERS, _MOST_BYTES = 8, 32, 1 << 30
_PIXEL_INSTRUCTIONS, _PICK_INSTRUCTIONS = 50, 14
# The maps' own model can only guess where picks fall. Here neighbouring pixels read neighbouring elements.
_ELEMENTWISE = replace(maps.SHAPE, engines=maps.SHAPE.engines[:1])
_ADDING = {"threads": 256, "width": 1, "unroll": 2}


def _overlap(products: Shape, form: Convolution, request: Request) -> Candidate:
    windows, values, target = form.program.products[0].windows, request.values, request.target
    count = math.prod(layers(window, values) for window in windows)
    if any(window.geometry.dilation(values) > 1 for window in windows):
        raise Unsupported("it takes no dilation")
    if not 0 < count <= _MOST_LAYERS:
        raise Unsupported(f"it adds up at most {_MOST_LAYERS} windows for a pixel")
    if not request.pins and extent_of(form.sliding.filters)(values) > _MOST_CHANNELS:
        raise Unsupported("the result has channels enough for a tiled engine")
    steps, facts = overlap_form(form.program, values), facts_of(form, request)
    own = _request(steps, request)
    product, adding = products.best(steps.product, own), _ELEMENTWISE.best(steps.map, replace(own, pins=_ADDING))
    instructions = facts.batch * facts.m * facts.n * (_PIXEL_INSTRUCTIONS + _PICK_INSTRUCTIONS * count)
    terms = {
        "launch": 1.0,
        "product": product.estimate_us,
        "memory_bound": (steps.between.span_bytes(own.values) + facts.out_bytes) / target.bytes_per_us,
        "issue_bound": instructions / (128 * target.sm_count) / cost.CYCLES_PER_US,
    }
    return cost.guess("overlap", {}, terms, functools.partial(_lower, "overlap", steps, product, adding))


def _turned(products: Shape, form: Convolution, request: Request) -> Candidate:
    sliding = form.sliding
    has_channels_last = sliding.epilogue.stores[0].stride(innermost(sliding.filters)) == ONE
    if not request.pins and (has_channels_last or not sliding.phases or not sliding.filters):
        raise Unsupported("it is for a strided result whose channels are not last")
    steps = turned_form(form.program)
    own = _request(steps, request)
    product, turning = products.best(steps.product, own), maps.SHAPE.best(steps.map, own)
    lower = functools.partial(_lower, "turned", steps, product, turning)
    return Candidate({}, product.estimate_us + turning.estimate_us, lower)


def _request(steps: TwoSteps, request: Request) -> Request:
    added = {name: value(request.values) for name, value in steps.variables.items()}
    values = {**request.values, **added, misalignment(steps.between.name).name: 0}
    if steps.between.span_bytes(values) > _MOST_BYTES:
        raise Unsupported(f"it would take more than {_MOST_BYTES >> 30} GiB of workspace")
    return Request(request.target, values)


def _lower(name: str, steps: TwoSteps, product: Candidate, ending: Candidate, draft: Draft) -> None:
    draft.require(steps.conditions)
    for variable, value in steps.variables.items():
        draft.define(variable, value)
    draft.temporary(steps.between.name, steps.between.span_bytes)
    product.lower(draft)
    label, draft.tilings = f"{name}_{draft.label}", [tiling for tiling in draft.tilings if tiling.summed]
    ending.lower(draft)
    draft.label = label


def _propose(candidate: Callable[[Convolution, Request], Candidate], form: Contraction, request: Request) -> Answers:
    if not isinstance(form, Convolution) or form.program.products[0].kind != "conv_bwd_data":
        yield Rejection({}, "it takes only backward data", matters=False)
        return
    try:
        yield candidate(form, request)
    except Unsupported as refusal:
        yield Rejection({}, refusal.cause)


def engines(products: Shape) -> tuple[Engine, ...]:
    """The first step runs on one of that shape's engines."""
    ways = {"overlap": _overlap, "turned": _turned}
    return tuple(
        Engine(name, {}, functools.partial(_propose, functools.partial(way, products))) for name, way in ways.items()
    )
