"""Keeps a mean's rounding error from being taken for spread: the mean of equal values is exactly that value."""

from dataclasses import replace

from kgen.model.build import apply, constant, extent
from kgen.model.graph import Apply, Cast, Extent, Node, uncast
from kgen.normal.folds import DIFFERENCE, Fold, Member
from kgen.normal.loops import Assume, extent_of
from kgen.normal.nest import Nest
from kgen.normal.precision import holders
from kgen.symbolic import Int
from kgen.tables.dtypes import BF16, F16
from kgen.tables.functions import Function

# `library/reductions.cuh` defines it. Its count is an integer.
_MEAN = Function("mean", "x lost count", "x * fast_reciprocal(count) + lost", lambda xp, x, lost, n: (x + lost) / n)


def with_exact_centres(nest: Nest, assume: Assume) -> Nest:
    """A mean is a centre if it is in a difference, or goes unrounded to another region, which may have one."""
    differences = {node for node in nest.nodes if isinstance(node, Apply) and node.function.name == "-"}
    handed = (store.value for store in nest.stores if not store.access.pointer.buffer.isidentifier())
    centres = {uncast(node) for node in (*handed, *(arg for node in differences for arg in node.args))}
    rebuilt: dict[Node, Node] = {}
    exact: set[Node] = set()
    for old in nest.nodes:
        node = replace(old, args=tuple(rebuilt[arg] for arg in old.args))
        if old not in centres:
            node = _quick_quotient(node)
        elif mean := _exact_mean(node, extent_of(nest.reduced), assume):
            exact.add(node := mean)
        if old in differences and exact.intersection(node.args):
            node = Apply(node.dtype, node.dims, node.args, DIFFERENCE)
        rebuilt[old] = node
    return nest.with_values(lambda values: [rebuilt[value] for value in values])


def _quick_quotient(node: Node) -> Node:
    """Any other mean may be off by a roundoff, which saves a short one much of its work."""
    count = node.args[1] if isinstance(node, Apply) and node.function.name == "/" else None
    if not isinstance(count, Extent) or not count.value.is_const or count.value.value < 2:
        return node
    return apply("*", node.args[0], constant(1 / count.value.value, node.dtype))


def _exact_mean(node: Node, length: Int, assume: Assume) -> Node | None:
    """Of a total over a count, unless a plain sum of equal values would be exact as well."""
    if not isinstance(node, Apply) or node.function.name != "/" or not isinstance(node.args[0], Member):
        return None
    total, count = node.args[0].args[0], node.args[1]
    count = extent(count.value) if isinstance(count, Extent) else count.args[0] if isinstance(count, Cast) else count
    if not isinstance(total, Fold) or total.kind != "Total" or total.merges or count.dtype.is_float:
        return None
    digits = [dtype.mantissa_bits for dtype in (BF16, F16) if dtype in holders(total.args[0])]
    if digits and assume([length.at_most(1 << total.dtype.mantissa_bits - digits[0])]):
        return None
    fold = replace(total, kind="TotalOfParts" if digits else "ExactTotal", start=(("value", 0), ("lost", 0)))
    return Apply(node.dtype, node.dims, (*fold.members.values(), count), _MEAN)
