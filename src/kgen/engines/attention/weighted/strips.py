"""Weighted sums strip by strip, as plain products. Each is lowered once, and launched for every strip."""

import functools
import itertools
import math

from kgen.engines import maps
from kgen.engines.contraction import shapes as contraction
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Engine, Rejection, Request
from kgen.errors import Unsupported
from kgen.normal.repeats import MOST_STORED_WEIGHTS
from kgen.normal.strips import FIRST, STRIP, Strips
from kgen.plan import Pointer, misalignment
from kgen.symbolic import Int, Values, ceil_div, var

_GRANULE = 128  # a strip starts at a multiple of this, so that its views are aligned as their tensors are
_MOST_STRIPS = 64
_LARGEST_STRIP = MOST_STORED_WEIGHTS * 9 // 8  # in weights, so that a few too many do not cost another strip
_PRODUCT = contraction.SHAPES[0]


def _places(form: Strips, count: int) -> list[dict[str, Int]]:
    """The last strip is the longest and the least regular, so what suits it suits the others."""
    whole = var(form.dim)
    firsts = [whole // _GRANULE * at // count * _GRANULE for at in range(count)]
    return [{FIRST: first, STRIP: end - first} for first, end in itertools.pairwise([*firsts, whole])]


def _variables(form: Strips, count: int) -> dict[str, Int]:
    """As the last strip has them."""
    last = _places(form, count)[-1]
    addresses = {misalignment(name).name: misalignment(view.tensor.name) for name, view in form.views.items()}
    return last | {name: stride.substitute(last) for name, stride in form.strides.items()} | addresses


def _values(form: Strips, count: int, values: Values) -> Values:
    own = {name: value(values) for name, value in _variables(form, count).items()}
    return {**values, **own, **{misalignment(tensor.name).name: 0 for tensor in form.temporaries}}


def _propose(form: Strips, request: Request) -> Answers:
    most = min(_MOST_STRIPS, request.values[form.dim] // _GRANULE)
    fewest = ceil_div(math.prod(request.values[dim] for dim in form.weights), _LARGEST_STRIP)
    # The count decides how full the last wave of each product is.
    counts = {max(2, min(count, most)) for count in (fewest, fewest + 1, fewest + 2, 2 * fewest)}
    for count in request.options("strips", sorted(counts)):
        if not 2 <= count <= most:
            yield Rejection({"strips": count}, f"it has 2 to {_MOST_STRIPS} strips, each at least {_GRANULE} long")
            continue
        own = Request(request.target, _values(form, count, request.values))
        try:
            products = [_PRODUCT.best(program, own) for program in form.products]
            endings = [maps.SHAPE.best(program, own) for program in form.endings]
        except Unsupported as refusal:
            yield Rejection({"strips": count}, refusal.cause)
            continue
        estimate_us = count * sum(x.estimate_us for x in products) + sum(x.estimate_us for x in endings)
        yield Candidate({"strips": count}, estimate_us, functools.partial(_lower, form, count, products, endings))


def _lower(form: Strips, count: int, products: list[Candidate], endings: list[Candidate], draft: Draft) -> None:
    places = _places(form, count)
    draft.require([places[0][STRIP].at_most(0).equals(0)])
    for name, value in _variables(form, count).items():
        draft.define(name, value)
    for tensor in form.temporaries:
        draft.temporary(tensor.name, tensor.span_bytes)
    products[0].lower(draft)
    label, tilings = f"strips_{draft.label}", [x for x in draft.tilings if STRIP not in x.dims]
    for product in products[1:]:
        product.lower(draft)

    def views(first: Int) -> dict[str, Pointer]:
        return {x: Pointer(y.tensor.name, first * y.stride * y.tensor.dtype.bits // 8) for x, y in form.views.items()}

    draft.repeat((place, views(place[FIRST])) for place in places)
    for ending in endings:
        ending.lower(draft)
    draft.label, draft.tilings = label, tilings


def signature(form: Strips, sizes: Values) -> str:
    """The products, as they would be in one strip. Like any signature, it takes tensors to be aligned."""
    values = {**sizes, STRIP: sizes[form.dim], FIRST: 0}
    values |= {name: stride(values) for name, stride in form.strides.items()}
    return "strips of " + " and ".join(_PRODUCT.signature(_PRODUCT.normalise(x, values), values) for x in form.products)


ENGINE = Engine("strips", {"strips": 1}, _propose)
