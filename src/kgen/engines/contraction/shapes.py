"""The shapes of region that are one contraction, with its sinks."""

from dataclasses import replace

from kgen.engines.contraction import direct, folding, tiled
from kgen.engines.contraction.claims import gated_claims, plain_claims
from kgen.engines.contraction.facts import signature
from kgen.engines.contraction.narrow import patch, stencil
from kgen.engines.contraction.wgmma import engine as wgmma
from kgen.engines.schedule import Engine, Shape
from kgen.model.program import Program
from kgen.normal.contraction import Contraction, matmul_form
from kgen.normal.convolution import convolution_form
from kgen.symbolic import Values


def _normalise(program: Program, sizes: Values) -> Contraction:
    return convolution_form(program, sizes) if program.windows else matmul_form(program, sizes)


def _interleaving(engine: Engine) -> Engine:
    return replace(engine, propose=lambda form, request: engine.propose(form.interleaving(), request))


_GENERAL = (*tiled.ENGINES, direct.ENGINE)
_ENGINES = (wgmma.ENGINE, *_GENERAL, stencil.ENGINE, patch.ENGINE)
SHAPES = (
    Shape("contraction", _normalise, signature, _ENGINES, plain_claims),
    Shape("gated", matmul_form, signature, (wgmma.ENGINE, *map(_interleaving, _GENERAL)), gated_claims),
    *folding.SHAPES,
)
