"""The reference for casts and functions."""

from typing import Any

from kgen.check.bounds import Slack, Value, add_up, uniform
from kgen.check.masks import any_true
from kgen.model.graph import Apply, Cast
from kgen.tables.dtypes import F32, S64
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to


def cast(xp: Any, node: Cast, value: Value) -> Value:
    if node.dtype.holds(node.args[0].dtype):
        return value
    exact = value.exact
    if node.wraps and value.integers is not None:
        exact = xp.asarray(value.integers & 0xFFFFFFFF).astype(xp.float64)
    exact = round_to(xp, exact, node.dtype, node.wraps)
    if value.slack is None:
        return Value(exact, node.dims)
    # Next to a tie the result may be a whole step away, however small the error before it.
    ends = (round_to(xp, value.exact + sign * value.slack.worst, node.dtype, node.wraps) for sign in (-1, 1))
    return Value(exact, node.dims, uniform(_farthest(xp, exact, *ends)))


def _farthest(xp: Any, centre: Array, low: Array, high: Array) -> Array:
    """Past the edge of a function's domain, and between equal infinities, the distance is NaN, and is passed over."""
    return xp.fmax(xp.fmax(xp.abs(low - centre), xp.abs(high - centre)), 0.0)


def apply(xp: Any, node: Apply, args: list[Value]) -> Value:
    function, dtype = node.function, node.args[0].dtype
    exacts = [arg.exact for arg in args]

    def at(index: int, shift: Array) -> Array:
        moved = [x + shift if i == index else x for i, x in enumerate(exacts)]
        return xp.asarray(function.reference(xp, *moved), dtype=xp.float64)

    integers = None
    if dtype.is_float or function.name == "where":
        exact = at(-1, None)
        if node.dtype == S64:
            integers = xp.where(exacts[0] != 0, *(arg.as_integers() for arg in args[1:]))
    else:
        # A product of two s32 may need more bits than float64 has, and it is the low ones that are kept.
        whole = function.reference(xp, *(arg.as_integers().astype(dtype.work.numpy) for arg in args))
        exact = xp.asarray(whole).astype(xp.float64)
        integers = xp.asarray(whole) if node.dtype == S64 else None
    if function.kind == "test" and len(args) == 2 and (errors := add_up([arg.slack for arg in args])):
        near = (errors.worst != 0) & (xp.abs(exacts[0] - exacts[1]) <= errors.worst)
        return Value(exact, node.dims, uniform(xp.asarray(near & xp.isfinite(exacts[0] - exacts[1])).astype(float)))
    slacks = []
    for index, arg in enumerate(args):
        slack = arg.slack
        if dtype.is_float and function.roundoffs > 1 and not function.is_operator:
            # A function of several steps is right for an argument a few roundoffs away.
            slack = uniform(xp.abs(arg.exact) * (4 * dtype.roundoff)) + slack
        if slack is None or function.name in ("+", "-"):
            slacks.append(slack)
        elif function.name == "*":
            other = args[1 - index]
            slacks.append(slack * (xp.abs(other.exact) + (other.slack.worst if other.slack else 0)))
        else:
            slacks.append(
                Slack(*(_farthest(xp, exact, at(index, -e), at(index, e)) for e in (slack.worst, slack.typical)))
            )
    if dtype == F32 and function.name in ("+", "-", "*") and not any(slacks):
        # The rounding is known, and is often none. A tie that follows must then go the right way.
        error = xp.fmax(xp.abs(exact.astype(xp.float32) - exact), 0.0)
        exact = xp.where(xp.isinf(error), xp.copysign(xp.inf, exact), exact)
        slacks.append(uniform(2 * error) if any_true(error != 0) else None)
    elif dtype.is_float and function.roundoffs:
        size = xp.abs(exact) + (function.cancels(xp, *exacts) if function.cancels else 0)
        # Subnormal results may be flushed on the way, and then multiplied by an argument of a hundred or so.
        slacks.append(uniform(size * (function.roundoffs * dtype.roundoff) + 2.0 ** (9 - dtype.exponent_bias)))
        exact = xp.where(xp.abs(exact) > dtype.largest, xp.copysign(xp.inf, exact), exact)
    total = add_up(slacks)
    if total and exact.ndim:
        total = Slack(*(xp.broadcast_to(bound, exact.shape) for bound in (total.worst, total.typical)))
    return Value(exact, node.dims, total, integers)
