"""Engines that run a product and maps, with the workspace between them. None has knobs."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kgen.engines import cost, maps
from kgen.engines.contraction.facts import facts_of
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Engine, Rejection, Request, Shape
from kgen.errors import Unsupported
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.normal.loops import extent_of, innermost
from kgen.normal.two_steps import TwoSteps, layers, overlap_form, packed_form, turned_form
from kgen.plan import misalignment
from kgen.symbolic import ONE
from kgen.tables.dtypes import F64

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
    own, (ending,), (between,) = _request(steps, request), steps.maps, steps.between
    product, adding = products.best(steps.product, own), _ELEMENTWISE.best(ending, replace(own, pins=_ADDING))
    instructions = facts.batch * facts.m * facts.n * (_PIXEL_INSTRUCTIONS + _PICK_INSTRUCTIONS * count)
    terms = {
        "launch": 1.0,
        "product": product.estimate_us,
        "memory_bound": (between.span_bytes(own.values) + facts.out_bytes) / target.bytes_per_us,
        "issue_bound": instructions / (128 * target.sm_count) / cost.CYCLES_PER_US,
    }
    return cost.guess("overlap", {}, terms, functools.partial(_lower, "overlap", steps, product, [adding]))


def _turned(products: Shape, form: Convolution, request: Request) -> Candidate:
    sliding = form.sliding
    has_channels_last = sliding.epilogue.stores[0].stride(innermost(sliding.filters)) == ONE
    if not request.pins and (has_channels_last or not sliding.phases or not sliding.filters):
        raise Unsupported("it is for a strided result whose channels are not last")
    return _in_turn("turned", products, turned_form(form.program), request)


def _packed(products: Shape, form: Contraction, request: Request) -> Candidate:
    are_plain = all(x.plain and not x.dtype.is_packed for x in (form.a, form.b))
    if isinstance(form, Convolution) or not (form.program and are_plain):
        raise Unsupported("it copies only the two plain operands of a matmul")
    return _in_turn("packed", products, packed_form(form.program), request)


def _in_turn(name: str, products: Shape, steps: TwoSteps, request: Request) -> Candidate:
    """Each step on the schedule that is best for it alone."""
    own = _request(steps, request)
    product, mapping = products.best(steps.product, own), [maps.SHAPE.best(x, own) for x in steps.maps]
    estimate_us = sum(x.estimate_us for x in mapping) + product.estimate_us
    return Candidate({}, estimate_us, functools.partial(_lower, name, steps, product, mapping))


def _request(steps: TwoSteps, request: Request) -> Request:
    added = {name: value(request.values) for name, value in steps.variables.items()}
    values = {**request.values, **added, **{misalignment(x.name).name: 0 for x in steps.between}}
    if sum(x.span_bytes(values) for x in steps.between) > _MOST_BYTES:
        raise Unsupported(f"it would take more than {_MOST_BYTES >> 30} GiB of workspace")
    return Request(request.target, values)


def _lower(name: str, steps: TwoSteps, product: Candidate, mapping: Sequence[Candidate], draft: Draft) -> None:
    draft.require(steps.conditions)
    for variable, value in steps.variables.items():
        draft.define(variable, value)
    for tensor in steps.between:
        draft.temporary(tensor.name, tensor.span_bytes)
    before, after = (mapping, ()) if steps.maps_come_first else ((), mapping)
    for step in (*before, product):
        step.lower(draft)
    label = f"{name}_{draft.label}"
    for step in after:
        draft.tilings = [tiling for tiling in draft.tilings if tiling.summed]
        step.lower(draft)
    draft.label = label


def _is_backward_data(form: Contraction, request: Request) -> bool:
    return isinstance(form, Convolution) and form.program.products[0].kind == "conv_bwd_data"


def _has_scattered_sum(form: Contraction, request: Request) -> bool:
    """wgmma makes copies of its own, and the other types' engines have time to spare for addresses."""
    return request.pins.get("engine") == "packed" or (len(form.k) > 1 and form.a.dtype == F64)


def engines(products: Shape) -> tuple[Engine, ...]:
    """The product runs on one of that shape's engines."""

    def engine(name: str, way: Callable[..., Candidate], takes: Callable[..., bool], what: str) -> Engine:
        def propose(form: Contraction, request: Request) -> Answers:
            if not takes(form, request):
                yield Rejection({}, f"it is for {what}", matters=False)
                return
            try:
                yield way(products, form, request)
            except Unsupported as refusal:
                yield Rejection({}, refusal.cause)

        return Engine(name, {}, propose)

    return (
        engine("overlap", _overlap, _is_backward_data, "backward data"),
        engine("turned", _turned, _is_backward_data, "backward data"),
        engine("packed", _packed, _has_scattered_sum, "f64 matmuls whose sum is several loops"),
    )
