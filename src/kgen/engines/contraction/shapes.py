"""The shapes of region that are one contraction, with its sinks."""

from dataclasses import replace

from kgen.engines.contraction import direct, direct_mma, folding, tiled, two_steps
from kgen.engines.contraction.claims import gated_claims, plain_claims
from kgen.engines.contraction.facts import signature
from kgen.engines.contraction.narrow import patch, stencil
from kgen.engines.contraction.wgmma import engine as wgmma
from kgen.engines.schedule import Answers, Candidate, Engine, Rejection, Request, Shape
from kgen.model.program import Program
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import convolution_form
from kgen.normal.grouped import product_form
from kgen.symbolic import Values

# The fitted models miss what a product pays to read another's f32 sums: up to a tenth of the pair's time, on an H200.
_PAIR_FAVOUR = 0.95


def _normalise(program: Program, sizes: Values) -> Contraction:
    return convolution_form(program, sizes) if program.windows else product_form(program, sizes)


def _ungrouped(engine: Engine) -> Engine:
    def propose(form: Contraction, request: Request) -> Answers:
        yield from (
            [Rejection({}, "it takes no groups", matters=False)] if form.groups else engine.propose(form, request)
        )

    return replace(engine, propose=propose)


def _gated(engine: Engine) -> Engine:
    """wgmma keeps the two products' sums apart. The others take a pair as one product whose columns alternate."""

    def propose(form: Contraction, request: Request) -> Answers:
        for answer in engine.propose(form if engine is wgmma.ENGINE else form.interleaving(), request):
            if isinstance(answer, Candidate):
                yield replace(answer, estimate_us=answer.estimate_us * _PAIR_FAVOUR)
            else:
                yield answer

    return replace(engine, propose=propose)


_MATMUL = (wgmma.ENGINE, *tiled.ENGINES, _ungrouped(direct.ENGINE), _ungrouped(direct_mma.ENGINE))
_ONE_STEP = (*_MATMUL, _ungrouped(stencil.ENGINE), _ungrouped(patch.ENGINE))
_ENGINES = (*_ONE_STEP, *two_steps.engines(Shape("contraction", _normalise, signature, _ONE_STEP)))
SHAPES = (
    Shape("contraction", _normalise, signature, _ENGINES, plain_claims),
    Shape("gated", _normalise, signature, tuple(map(_gated, _MATMUL)), gated_claims),
    *folding.SHAPES,
)
