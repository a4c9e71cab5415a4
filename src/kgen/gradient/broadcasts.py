"""A gradient may lack dimensions that its value has. It is then the same all along them."""

import functools
from collections.abc import Iterable, Sequence

from kgen.model import build
from kgen.model.build import apply, cast, extent, index
from kgen.model.graph import Apply, Const, Dims, Node, uncast
from kgen.symbolic import var

ZERO = build.literal(0)


def joined(function: str, terms: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, function), terms)


def size(dim: str) -> Node:
    return extent(var(dim))


def flat_index(dims: Dims) -> Node:
    """The position, counted row-major."""
    return functools.reduce(
        lambda outer, dim: apply("+", apply("*", outer, size(dim)), index(dim)), dims[1:], index(dims[0])
    )


def total(x: Node, over: Iterable[str], keep: Node | None = None) -> Node:
    """A sum, also over dimensions that `x` lacks."""
    over, present = tuple(over), x.dims + (keep.dims if keep else ())
    if summed := tuple(dim for dim in over if dim in present):
        x = build.reduce("sum", x, summed, keep)
    sizes = [size(dim) for dim in over if dim not in present]
    return joined("*", sizes if sizes and x is build.literal(1) else [x, *sizes])


def fitted(g: Node, dims: Iterable[str], value: Node) -> Node:
    """The gradient of a value, from that of its broadcast to `dims`."""
    return total(g, (dim for dim in dims if dim not in value.dims))


def spread(x: Node, dims: Iterable[str]) -> Node:
    """The same values, for an operation that needs its argument to have these dimensions."""
    missing = [index(dim) for dim in dims if dim not in x.dims]
    return cast(masked(x, apply(">=", joined("+", missing), ZERO)), x.dtype) if missing else x


def masked(g: Node, test: Node) -> Node:
    return apply("where", test, g, ZERO)


def unmasked(g: Node) -> tuple[Node, list[Node]]:
    """A gradient before `masked`, and the tests, the innermost first."""
    tests: list[Node] = []
    while isinstance(g, Apply) and g.function.name == "where" and is_zero(g.args[2]):
        tests.insert(0, uncast(g.args[0]))
        g = g.args[1]
    return g, tests


def added(terms: Sequence[Node]) -> Node:
    """A mask that all of them have stays outermost."""
    values, tests = zip(*map(unmasked, terms), strict=True)
    if len(terms) > 1 and all(own == tests[0] for own in tests):
        return functools.reduce(masked, tests[0], joined("+", values))
    return joined("+", terms)


def is_zero(node: Node) -> bool:
    return isinstance(node, Const) and node.value == 0
