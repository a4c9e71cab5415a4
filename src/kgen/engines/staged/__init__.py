"""A product with reductions before or after it: a launch for each stage, with the workspace between them.

A schedule's knobs are the product's, and kgen chooses those of the reductions. With `fuse=yes` the product's epilogue
sums each tile's rows, and only those sums go through the workspace.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.engines import contraction
from kgen.engines.contraction.wgmma import engine as wgmma
from kgen.engines.draft import Draft
from kgen.engines.schedule import YES_NO, Candidate, Engine, Rejection, Request, Shape
from kgen.engines.select import signature, survey
from kgen.errors import Unsupported
from kgen.model.graph import Reduce
from kgen.model.program import Program
from kgen.normal.contraction import Contraction
from kgen.normal.loops import extent_of
from kgen.normal.stages import TILES, Stages, fused_stages_of, stages_of
from kgen.plan import misalignment
from kgen.symbolic import Values, ceil_div

_TYPICAL_TILES = 8  # for costing the sum of the partial sums, which is about a launch whatever their count


@dataclass(frozen=True)
class _Form:
    plain: Stages
    fused: Stages | None
    sizes: Values


def _covers(program: Program) -> bool:
    return bool(program.products) and any(isinstance(node, Reduce) for node in program.nodes)


def _signature(form: _Form, sizes: Values) -> str:
    return " then ".join(signature(program, sizes) for program in form.plain.programs)


def _contraction(stages: Stages, sizes: Values) -> Contraction:
    form: Contraction = contraction.SHAPE.normalise(stages.product, sizes)
    epilogue, kept = form.epilogue, len(form.epilogue.stores) - stages.row_sums
    sums = tuple(zip(epilogue.results[kept:], epilogue.stores[kept:], strict=True))
    epilogue = replace(epilogue, results=epilogue.results[:kept], stores=epilogue.stores[:kept], row_sums=sums)
    return replace(form, epilogue=epilogue)


def _fastest(program: Program, request: Request) -> Candidate:
    addresses = {name: misalignment(name)(request.values) for name in program.tensors}
    found = survey(program, request.values, request.target, {}, addresses)
    if not found.candidates:
        raise Unsupported(f"no schedule fits the reductions of this kernel on {request.target.name}")
    return found.candidates[0][1]


def _propose(engine: Engine, form: _Form, request: Request) -> Iterator[Candidate | Rejection]:
    fusable = form.fused if engine is wgmma.ENGINE else None
    for fuse in request.options("fuse", YES_NO if fusable else ("no",)):
        stages = fusable if fuse == "yes" else form.plain
        if stages is None:
            yield Rejection({"fuse": fuse}, "only wgmma fuses, and only sums and means beside a matmul's stored result")
            continue
        values = {**request.values, TILES: _TYPICAL_TILES} | {misalignment(x.name).name: 0 for x in stages.temporaries}
        own = Request(request.target, values, {name: x for name, x in request.pins.items() if name != "fuse"})
        others_us = sum(_fastest(program, own).estimate_us for program in (stages.before, stages.after) if program)
        product = _contraction(stages, form.sizes)
        for answer in engine.propose(product, own):
            knobs = {**answer.knobs, "fuse": fuse}
            if isinstance(answer, Candidate):
                lower = functools.partial(_lower, stages, product, answer)
                yield Candidate(knobs, answer.estimate_us + others_us, lower)
            else:
                yield Rejection(knobs, answer.reason)


def _lower(stages: Stages, form: Contraction, product: Candidate, draft: Draft) -> None:
    def lower_reductions(program: Program | None) -> None:
        if program:
            _fastest(program, Request(draft.target, draft.values)).lower(draft)

    if stages.row_sums:
        tile = product.knobs["tile"]
        assert isinstance(tile, tuple)
        draft.define(TILES, ceil_div(extent_of(form.n), tile[1]))
    for tensor in stages.temporaries:
        draft.temporary(tensor.name, tensor.span_bytes)
    lower_reductions(stages.before)
    draft.tilings.clear()
    product.lower(draft)
    label, tilings = draft.label, list(draft.tilings)
    lower_reductions(stages.after)
    # The product has every dimension, and validation can follow only one way of cutting each.
    draft.label, draft.tilings = f"{'fused' if stages.row_sums else 'staged'}_{label}", tilings


SHAPE = Shape(
    _covers,
    lambda program, sizes: _Form(stages_of(program), fused_stages_of(program), sizes),
    _signature,
    tuple(
        Engine(engine.name, {**engine.knobs, "fuse": YES_NO}, functools.partial(_propose, engine))
        for engine in contraction.SHAPE.engines
    ),
)
