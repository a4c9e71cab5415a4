"""Reductions, softmax and norms: kernels with a reduction and no product."""

from functools import partial

from kgen.engines import maps
from kgen.engines.cost import candidate
from kgen.engines.draft import Draft
from kgen.engines.maps.sequence import Answers, fastest, in_turn
from kgen.engines.reductions import kernel
from kgen.engines.reductions.blocking import Blocking
from kgen.engines.reductions.schedules import Menu
from kgen.engines.reductions.split import split
from kgen.engines.schedule import YES_NO, Engine, KnobKind, Rejection, Request, Shape
from kgen.model.graph import Reduce
from kgen.model.program import Program
from kgen.normal.nest import Nest
from kgen.normal.passes import Passes, passes_of

_KNOBS: dict[str, KnobKind] = {
    **dict.fromkeys(("threads", "lanes", "width", "unroll", "cluster", "split"), 1),
    "keep": YES_NO,
    "atomic": YES_NO,
}


def _propose_nest(nest: Nest, request: Request) -> Answers:
    if not nest.levels:
        yield from maps.propose(nest, request)
        return
    menu = Menu(nest, request)
    for schedule in menu.schedules():
        geometry = menu.blocking(schedule)
        if reason := menu.refusal(geometry):
            yield Rejection(schedule.knobs, reason)
            continue
        meter = menu.meters[schedule.keep]
        lower = partial(_lower_split if schedule.split > 1 or schedule.atomic else kernel.lower, meter.nest, geometry)
        model = "reduce_across" if geometry.across else "reduce"
        yield candidate(model, schedule.knobs, meter.terms(geometry), lower)


def _lower_split(nest: Nest, geometry: Blocking, draft: Draft) -> None:
    pieces = split(nest, geometry.schedule.split, geometry.schedule.atomic, draft.values)
    for name, size_bytes in pieces.temporaries.items():
        draft.temporary(name, size_bytes)
    kernel.announce_rows(nest, geometry, draft)
    for other in (*pieces.before, pieces.first_sweep, *pieces.after):
        if other is pieces.first_sweep:
            kernel.lower(other, geometry, draft, pieces.parts)
        else:
            # What merges the parts is not split again.
            merges = any(fold.merges for level in other.levels for fold in level)
            fastest(_propose_nest(other, Request(draft.target, draft.values, {"split": 1} if merges else {}))).lower(
                draft
            )


def _propose(form: Passes, request: Request) -> Answers:
    if request.pins.get("atomic") == "yes" and "atomic" not in form.math:
        yield Rejection({}, "atomic sums differ from run to run, so the kernel must say `math atomic`")
    else:
        yield from in_turn(form, request, _propose_nest, _propose_nest)


def _covers(program: Program) -> bool:
    return not program.products and any(isinstance(node, Reduce) for node in program.nodes)


SHAPE = Shape(
    _covers,
    passes_of,
    lambda form, values: f"reduction {form.describe(values)}",
    (Engine(kernel.NAME, _KNOBS, _propose),),
)
