"""Reductions, softmax and norms: kernels with a reduction and no product."""

from dataclasses import replace
from functools import partial

from kgen.engines import maps
from kgen.engines.cost import candidate
from kgen.engines.draft import Draft
from kgen.engines.maps.nests import proposals
from kgen.engines.reductions import kernel
from kgen.engines.reductions.blocking import Blocking
from kgen.engines.reductions.schedules import Menu
from kgen.engines.reductions.split import Split, split, tallied
from kgen.engines.reductions.work import Meter
from kgen.engines.schedule import YES_NO, Answers, Engine, KnobKind, Rejection, Request, Shape, fastest
from kgen.normal.nest import Nest
from kgen.normal.sweeps import Sweep, sweep_of, tallied_sweep_of

_KNOBS: dict[str, KnobKind] = {
    **dict.fromkeys(("threads", "lanes", "width", "unroll", "cluster", "split"), 1),
    "keep": YES_NO,
    "atomic": YES_NO,
}


def _propose_nest(nest: Nest, request: Request) -> Answers:
    if not nest.levels and not nest.tallies:
        yield from maps.propose(nest, request)
        return
    menu = Menu(nest, request)
    for schedule in menu.schedules():
        blocking = menu.blocking(schedule)
        if reason := menu.refusal(blocking):
            yield Rejection(schedule.knobs, reason)
            continue
        meter = menu.meters[schedule.keep]
        model = "reduce_across" if blocking.across else "reduce"
        yield candidate(model, schedule.knobs, meter.terms(blocking), partial(_lower, meter, blocking))


def _lower(meter: Meter, blocking: Blocking, draft: Draft) -> None:
    draft.require(meter.conditions)
    nest, schedule = meter.nest, blocking.schedule
    if nest.tallies:
        _lower_split(nest, tallied(nest, meter.tallying_teams(blocking), draft.values), blocking, draft)
    elif schedule.split > 1 or schedule.atomic:
        _lower_split(nest, split(nest, schedule.split, schedule.atomic, draft.values), blocking, draft)
    else:
        kernel.lower(nest, blocking, draft)


def _lower_split(nest: Nest, pieces: Split, blocking: Blocking, draft: Draft) -> None:
    for name, size_bytes in pieces.temporaries.items():
        draft.temporary(name, size_bytes)
    kernel.announce_rows(nest, blocking, draft)
    for other in (*pieces.before, pieces.first_sweep, *pieces.after):
        if other is pieces.first_sweep:
            kernel.lower(other, blocking, draft, pieces.parts)
        else:
            # What merges the parts is not split again.
            merges = any(fold.merges for level in other.levels for fold in level)
            fastest(_propose_nest(other, Request(draft.target, draft.values, {"split": 1} if merges else {}))).lower(
                draft
            )


def propose(form: Sweep, request: Request) -> Answers:
    if request.pins.get("atomic") == "yes" and "atomic" not in form.math:
        yield Rejection({}, "atomic sums differ from run to run, so the kernel must say `math atomic`")
    else:
        yield from proposals(_propose_nest, form, request)


SHAPE = Shape(
    "reduction",
    sweep_of,
    lambda form, values: f"reduction {form.describe(values)}",
    (Engine(kernel.NAME, _KNOBS, propose),),
)
TALLIED = replace(SHAPE, name="tallied", normalise=tallied_sweep_of)
