"""Permutes, casts and elementwise work: kernels with no product and no reduction."""

from functools import partial

from kgen.engines.maps import elementwise, transpose
from kgen.engines.maps.sequence import Answers, in_turn
from kgen.engines.schedule import Engine, Request, Shape
from kgen.model.graph import Product, Reduce
from kgen.model.program import Program
from kgen.normal.nest import Nest
from kgen.normal.passes import passes_of


def propose(nest: Nest, request: Request) -> Answers:
    """Every engine's candidates for one nest."""
    yield from elementwise.propose(nest, request)
    yield from transpose.propose(nest, request)


def _covers(program: Program) -> bool:
    return not any(isinstance(node, Product | Reduce) for node in program.nodes)


SHAPE = Shape(
    _covers,
    passes_of,
    lambda form, values: f"map {form.describe(values)}",
    tuple(Engine(x.NAME, x.KNOBS, partial(in_turn, main=x.propose, others=propose)) for x in (elementwise, transpose)),
)
