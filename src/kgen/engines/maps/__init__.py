"""Permutes, casts and elementwise work: kernels with no product and no reduction."""

from functools import partial

from kgen.engines.maps import elementwise, transpose
from kgen.engines.maps.nests import proposals
from kgen.engines.schedule import Answers, Engine, Request, Shape
from kgen.normal.nest import Nest
from kgen.normal.sweeps import sweep_of


def propose(nest: Nest, request: Request) -> Answers:
    """Every engine's candidates for one nest."""
    yield from elementwise.propose(nest, request)
    yield from transpose.propose(nest, request)


SHAPE = Shape(
    "map",
    sweep_of,
    lambda form, values: f"map {form.describe(values)}",
    tuple(Engine(x.NAME, x.KNOBS, partial(proposals, x.propose)) for x in (elementwise, transpose)),
)
