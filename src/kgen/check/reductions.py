"""The reference for reductions. Each works on a matrix with one row for every result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kgen.check.bounds import EXACT_SUM_LIMIT, Slack, Value, align_axes, is_small_whole, summation_slack, uniform
from kgen.check.masks import any_true
from kgen.model.graph import Reduce
from kgen.tables.dtypes import DType
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

Result = tuple[Array, Slack | None]


@dataclass(frozen=True)
class _Rows:
    xp: Any
    values: Array
    slack: Slack | None
    dtype: DType  # the accumulator's
    whole: bool  # the values are small whole numbers, with no error

    @property
    def terms(self) -> int:
        return int(self.values.shape[1])

    def total(self, array: Array) -> Array:
        return array.sum(axis=1)[:, None]

    def largest(self, array: Array) -> Array:
        """NaN is passed over."""
        if not array.size:
            return self.xp.full((array.shape[0], 1), -math.inf)
        return self.xp.fmax(array, -math.inf).max(axis=1)[:, None]

    def any(self, mask: Array) -> Array:
        return self.total(mask.astype(float)) > 0

    def spread(self, effect: Callable[[Array], Array]) -> Slack | None:
        """What the operand's own errors do to the result. They may all lean one way, so none is taken to cancel."""
        return self.slack and Slack(effect(self.slack.worst), effect(self.slack.typical))

    def rounding(self, result: Array, magnitudes: Array) -> Slack:
        return summation_slack(self.xp, result, magnitudes, self.terms, self.dtype.roundoff, truncates=False)

    def roundoffs(self, count: float, size: Array) -> Slack:
        return uniform(self.xp.abs(size) * (count * self.dtype.roundoff) + 2.0 ** (1 - self.dtype.exponent_bias))

    def overflowed(self, array: Array) -> Array:
        return self.xp.where(self.xp.abs(array) > self.dtype.largest, array * math.inf, array)


def reduce(xp: Any, node: Reduce, arg: Value, whole: bool) -> Value:
    """`whole` says that the data are small whole numbers, so that the answer may be exact."""
    kept = tuple(dim for dim in arg.dims if dim not in node.over)
    order = kept + node.over
    shape = align_axes(arg.exact, arg.dims, order).shape
    flat = (math.prod(shape[: len(kept)]), math.prod(shape[len(kept) :]))

    def matrix(array: Array) -> Array:
        return xp.ascontiguousarray(align_axes(xp.broadcast_to(array, arg.exact.shape), arg.dims, order)).reshape(flat)

    values, slack = matrix(arg.exact), None
    if arg.slack:
        # An infinity or a NaN is exactly that, whatever bound came with it.
        slack = Slack(*(xp.where(xp.isfinite(values), matrix(e), 0.0) for e in (arg.slack.worst, arg.slack.typical)))
    name = node.reduction.name
    if name == "nansum":
        name, values = "sum", xp.where(xp.isnan(values), 0.0, values)
    dtype = node.args[0].dtype
    rows = _Rows(xp, values, slack, dtype, whole and dtype.is_float and is_small_whole(xp, arg))
    exact, slack = _ARITHMETIC[name](rows) if name in _ARITHMETIC else _selection(rows, name)
    dims = order if node.reduction.keeps_dims else kept

    def shaped(array: Array) -> Array:
        return align_axes(array.reshape(shape[: len(dims)]), dims, node.dims)

    return Value(shaped(exact), node.dims, slack and Slack(shaped(slack.worst), shaped(slack.typical)))


def _sum(rows: _Rows) -> Result:
    exact, inherited = rows.total(rows.values), rows.spread(rows.total)
    if not rows.dtype.is_float:
        return round_to(rows.xp, exact, rows.dtype, wraps=True), inherited
    magnitudes = rows.total(rows.xp.abs(rows.values))
    if rows.whole and not any_true(magnitudes >= EXACT_SUM_LIMIT):
        return exact, None
    return rows.overflowed(exact), rows.rounding(exact, magnitudes) + inherited


def _mean(rows: _Rows) -> Result:
    total, slack = _sum(rows)
    share = 1 / rows.terms if rows.terms else math.nan
    return total * share, rows.roundoffs(3, total * share) + (slack and slack * share)


def _var(rows: _Rows) -> Result:
    """An error in the mean counts only as its square, so the bound does not allow for cancellation."""
    xp, (mean, off_centre) = rows.xp, _mean(rows)
    assert off_centre is not None
    distances = xp.abs(rows.values - mean)
    squares = rows.total(distances * distances)
    share = 1 / rows.terms if rows.terms else math.nan
    slack = rows.rounding(squares, squares) * 2 + rows.spread(lambda e: rows.total(e * (2 * distances + e)))
    return rows.overflowed(squares) * share, slack * share + Slack(off_centre.worst**2, off_centre.typical**2)


def _norm2(rows: _Rows) -> Result:
    xp = rows.xp
    squares = rows.total(rows.values * rows.values)
    exact = xp.sqrt(rows.overflowed(squares))
    slack = rows.roundoffs(2, exact) + rows.spread(lambda e: xp.sqrt(rows.total(e * e)))
    if not rows.whole or any_true(squares >= EXACT_SUM_LIMIT):
        inner = rows.rounding(squares, squares) + rows.roundoffs(1, squares)
        slack += Slack(*(exact - xp.sqrt(xp.fmax(squares - e, 0.0)) for e in (inner.worst, inner.typical)))
    return exact, slack


def _log_softmax(rows: _Rows) -> Result:
    xp = rows.xp
    shifted = rows.values - rows.largest(rows.values)
    powers = xp.exp(shifted)
    total = rows.total(powers)
    # The subtraction and the exponential are right for an exponent this far away.
    own = uniform((4 * xp.where(xp.isfinite(shifted), -shifted, 0.0) + 8) * rows.dtype.roundoff) + rows.slack
    summed = rows.rounding(total, total)

    def effect(errors: Array, rounding: Array) -> Array:
        return errors + xp.log((rows.total(xp.exp(shifted + errors)) + rounding) / total)

    exact = shifted - xp.log(total)
    slack = Slack(effect(own.worst, summed.worst), effect(own.typical, summed.typical))
    return exact, slack + rows.roundoffs(8, xp.log(total))


def _softmax(rows: _Rows) -> Result:
    xp, (logarithm, slack) = rows.xp, _log_softmax(rows)
    assert slack is not None
    exact = xp.exp(logarithm)
    moved = (xp.exp(xp.minimum(logarithm + e, 0.0)) * -xp.expm1(-e) for e in (slack.worst, slack.typical))
    return exact, Slack(*moved) + rows.roundoffs(4, exact)


def _selection(rows: _Rows, name: str) -> Result:
    """min, max and amax, as the largest of a key; their positions; and the forms of those that skip NaN."""
    xp, skips_nan, sign = rows.xp, name.startswith("nan"), -1 if name.endswith("min") else 1
    keys = xp.abs(rows.values) if name.endswith("amax") else rows.values * sign
    is_nan, best = xp.isnan(keys), rows.largest(keys)
    errors = rows.slack.worst if rows.slack else 0.0
    if "arg" in name:
        positions = xp.arange(rows.terms, dtype=float)
        wins = keys == best if skips_nan else xp.where(rows.any(is_nan), is_nan, keys == best)
        first = xp.where(rows.any(wins), -rows.largest(xp.where(wins, -positions, -math.inf)), 0.0)
        if not rows.slack:
            return first, None
        rivals = keys + errors >= rows.largest(keys - errors)
        return first, uniform(xp.fmax(rows.largest(xp.where(rivals, xp.abs(positions - first), 0.0)), 0.0))
    slack = None
    if rows.slack:
        ends = (xp.abs(rows.largest(keys + side * errors) - best) for side in (-1, 1))
        slack = uniform(xp.fmax(xp.fmax(*ends), 0.0))
    best = xp.maximum(best, 0.0) * sign if name.endswith("amax") else best * sign
    if not rows.dtype.is_float:
        return xp.clip(best, float(rows.dtype.lowest), float(rows.dtype.largest)), slack
    return xp.where(~rows.any(~is_nan) if skips_nan else rows.any(is_nan), math.nan, best), slack


_ARITHMETIC: dict[str, Callable[[_Rows], Result]] = {
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "norm2": _norm2,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}
