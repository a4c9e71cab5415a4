"""The overlap engine: backward data into a few channels, as a matmul into the workspace and then a map."""

import functools
import math
from dataclasses import replace

from kgen.engines import cost, maps
from kgen.engines.contraction.facts import facts_of
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Engine, Rejection, Request, Shape
from kgen.errors import Unsupported
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.normal.loops import extent_of
from kgen.normal.overlap import Overlap, layers, overlap_form
from kgen.plan import misalignment

_MOST_CHANNELS, _MOST_LAYERS, _MOST_BYTES = 8, 32, 1 << 30
_PIXEL_INSTRUCTIONS, _PICK_INSTRUCTIONS = 50, 14
# The maps' own model can only guess where picks fall. Here neighbouring pixels read neighbouring elements.
_MAP = replace(maps.SHAPE, engines=maps.SHAPE.engines[:1])
_ADDING = {"threads": 256, "width": 1, "unroll": 2}


def _layers(form: Convolution, request: Request) -> int:
    return math.prod(layers(window, request.values) for window in form.program.products[0].windows)


def _refusal(form: Convolution, request: Request) -> str | None:
    windows, values = form.program.products[0].windows, request.values
    if any(window.geometry.dilation(values) > 1 for window in windows):
        return "it takes no dilation"
    if not 0 < _layers(form, request) <= _MOST_LAYERS:
        return f"it adds up at most {_MOST_LAYERS} windows for a pixel"
    if not request.pins and extent_of(form.sliding.filters)(values) > _MOST_CHANNELS:
        return "the result has channels enough for a tiled engine"
    return None


def _propose(matmul: Shape, form: Contraction, request: Request) -> Answers:
    if not isinstance(form, Convolution) or form.program.products[0].kind != "conv_bwd_data":
        yield Rejection({}, "it takes only backward data", matters=False)
        return
    if reason := _refusal(form, request):
        yield Rejection({}, reason)
        return
    parts = overlap_form(form.program, request.values)
    added = {name: value(request.values) for name, value in parts.variables.items()}
    own = Request(request.target, {**request.values, **added, misalignment(parts.windows.name).name: 0})
    if parts.windows.span_bytes(own.values) > _MOST_BYTES:
        yield Rejection({}, f"its windows would take more than {_MOST_BYTES >> 30} GiB")
        return
    try:
        spreading, adding = matmul.best(parts.spreading, own), _MAP.best(parts.adding, replace(own, pins=_ADDING))
    except Unsupported as refusal:
        yield Rejection({}, refusal.cause)
        return
    facts, target = facts_of(form, request), request.target
    instructions = facts.batch * facts.m * facts.n * (_PIXEL_INSTRUCTIONS + _PICK_INSTRUCTIONS * _layers(form, request))
    terms = {
        "launch": 1.0,
        "spreading": spreading.estimate_us,
        "memory_bound": (parts.windows.span_bytes(own.values) + facts.out_bytes) / target.bytes_per_us,
        "issue_bound": instructions / (128 * target.sm_count) / cost.CYCLES_PER_US,
    }
    yield cost.guess("overlap", {}, terms, functools.partial(_lower, parts, spreading, adding))


def _lower(parts: Overlap, spreading: Candidate, adding: Candidate, draft: Draft) -> None:
    draft.require(parts.conditions)
    for name, value in parts.variables.items():
        draft.define(name, value)
    draft.temporary(parts.windows.name, parts.windows.span_bytes)
    spreading.lower(draft)
    label, draft.tilings = f"overlap_{draft.label}", [tiling for tiling in draft.tilings if tiling.summed]
    adding.lower(draft)
    draft.label = label


def engine(matmul: Shape) -> Engine:
    return Engine("overlap", {}, functools.partial(_propose, matmul))
