"""The reference for reductions, running sums and top-k. Each works on a matrix with one row for every result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kgen.check.bounds import (
    EXACT_SUM_LIMIT,
    Dims,
    Slack,
    Value,
    align_axes,
    is_small_whole,
    summation_slack,
    uniform,
    unknown,
)
from kgen.check.masks import any_true
from kgen.model.graph import Reduce, Scan, Top
from kgen.tables.dtypes import F64, DType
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
    members: Array | None  # None: all. The others have the value 0, and no error

    def masked(self, array: Array, otherwise: float) -> Array:
        return array if self.members is None else self.xp.where(self.members, array, otherwise)

    @property
    def share(self) -> Array:
        """Of one member in a mean."""
        count = self.xp.asarray(float(self.terms)) if self.members is None else self.total(self.members.astype(float))
        return self.xp.where(count > 0, 1 / count, math.nan)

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


def reduce(
    xp: Any, node: Reduce | Scan | Top, arg: Value, whole: bool, keep: Value | None = None, top: int = 0
) -> Value:
    """`whole` says that the data are small whole numbers, so that the answer may be exact. `top` is top-k's k."""
    extents = {dim: n for x in (arg, keep) if x for dim, n in zip(x.dims, x.exact.shape, strict=True)}
    kept = tuple(dim for dim in extents if dim not in node.over)
    order = kept + node.over
    flat = (math.prod(extents[dim] for dim in kept), math.prod(extents[dim] for dim in node.over))

    def matrix(array: Array, own: Dims = arg.dims) -> Array:
        full = xp.broadcast_to(align_axes(xp.asarray(array), own, order), [extents[dim] for dim in order])
        return xp.ascontiguousarray(full).reshape(flat)

    values, slack, members = matrix(arg.exact), None, keep and matrix(keep.exact != 0, keep.dims)
    if arg.slack:
        # An infinity or a NaN is exactly that, whatever bound came with it.
        counts = xp.isfinite(values) if members is None else xp.isfinite(values) & members
        slack = Slack(*(xp.where(counts, matrix(e), 0.0) for e in (arg.slack.worst, arg.slack.typical)))
    if members is not None:
        values = xp.where(members, values, 0.0)
    name = node.reduction.name if isinstance(node, Reduce) else "cumsum"
    if name == "nansum":
        name, values = "sum", xp.where(xp.isnan(values), 0.0, values)
    dtype = node.args[0].dtype
    rows = _Rows(xp, values, slack, dtype, whole and dtype.is_float and is_small_whole(xp, arg), members)
    if isinstance(node, Top):
        (exact, slack), dims = _top(rows, top, node.gives_positions), (*kept, node.to)
        extents[node.to] = top
    else:
        exact, slack = _ARITHMETIC[name](rows) if name in _ARITHMETIC else _selection(rows, name)
        dims = order if len(node.dims) == len(order) else kept
    if keep and keep.slack:
        slack = unknown(xp, rows.any(matrix(keep.slack.worst != 0, keep.dims))) + slack

    def shaped(array: Array) -> Array:
        return align_axes(xp.broadcast_to(array, exact.shape).reshape([extents[dim] for dim in dims]), dims, node.dims)

    return Value(exact, dims, slack).map(shaped, node.dims)


def _sum(rows: _Rows, running: bool = False) -> Result:
    def total(array: Array) -> Array:
        return rows.total(array) if not running else rows.xp.cumsum(array, axis=1) if array.size else array

    exact, inherited = total(rows.values), rows.spread(total)
    if not rows.dtype.is_float:
        return round_to(rows.xp, exact, rows.dtype, wraps=True), inherited
    magnitudes = total(rows.xp.abs(rows.values))
    if rows.whole and not any_true(magnitudes >= EXACT_SUM_LIMIT):
        return exact, None
    return rows.overflowed(exact), rows.rounding(exact, magnitudes) + inherited


def _mean(rows: _Rows) -> Result:
    total, slack = _sum(rows)
    share = rows.share
    return total * share, rows.roundoffs(3, total * share) + (slack and slack * share)


def _var(rows: _Rows) -> Result:
    """An error in the mean counts only as its square, so the bound does not allow for cancellation."""
    xp, (mean, off_centre) = rows.xp, _mean(rows)
    assert off_centre is not None
    distances = rows.masked(xp.abs(rows.values - mean), 0.0)
    squares = rows.total(distances * distances)
    share = rows.share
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


def _logarithms(rows: _Rows) -> tuple[Array, Array, Array, Slack, Slack]:
    """The largest member, the members less that, the log of the sum of their powers, and the last two's errors."""
    xp = rows.xp
    largest = rows.largest(rows.masked(rows.values, -math.inf))
    shifted = rows.masked(rows.values - largest, -math.inf)
    total = rows.total(xp.exp(shifted))
    # The subtraction and the exponential are right for an exponent this far away.
    own = uniform((4 * xp.where(xp.isfinite(shifted), -shifted, 0.0) + 8) * rows.dtype.roundoff) + rows.slack
    summed = rows.rounding(total, total)

    def effect(errors: Array, rounding: Array) -> Array:
        return xp.log((rows.total(xp.exp(shifted + errors)) + rounding) / total)

    slack = Slack(effect(own.worst, summed.worst), effect(own.typical, summed.typical))
    slack += rows.roundoffs(8, xp.log(total))
    return largest, shifted, xp.log(total), own, Slack(*(xp.where(total > 0, e, 0.0) for e in vars(slack).values()))


def _log_softmax(rows: _Rows) -> Result:
    _, shifted, logarithm, own, slack = _logarithms(rows)
    return rows.masked(shifted - logarithm, -math.inf), own + slack


def _logsumexp(rows: _Rows) -> Result:
    xp, (largest, _, logarithm, _, slack) = rows.xp, _logarithms(rows)
    exact = xp.where(xp.isinf(largest) & ~rows.any(xp.isnan(rows.values)), largest, largest + logarithm)
    return exact, slack + rows.roundoffs(4, largest) + rows.roundoffs(1, exact)


def _top(rows: _Rows, count: int, gives_positions: bool) -> Result:
    xp = rows.xp
    if not rows.values.size:
        return xp.zeros((rows.values.shape[0], count)), None

    def falling(values: Array, count: int) -> tuple[Array, Array]:
        keys = xp.where(xp.isnan(values), -math.inf, xp.fmax(0.0 - values, F64.lowest))
        order = xp.argsort(keys, axis=1, kind="stable")[:, :count]
        return values[xp.arange(len(values))[:, None], order], order.astype(float)

    values, positions = falling(rows.values, count)
    if not rows.slack:
        return positions if gives_positions else values, None
    # Whatever the errors are, the r-th largest lies between the r-th largest of the lower ends and of the upper ones.
    low, high = (falling(rows.values + side * rows.slack.worst, count + 1)[0] for side in (-1, 1))
    if not gives_positions:
        return values, uniform(xp.fmax(xp.fmax(values - low[:, :count], high[:, :count] - values), 0.0))
    # A place is certain if nothing can cross the gap before it, or the one after it.
    crossed = xp.zeros((len(values), low.shape[1] + 1), bool)
    crossed[:, 1:-1] = high[:, 1:] >= low[:, :-1]
    return positions, unknown(xp, crossed[:, :count] | crossed[:, 1 : count + 1])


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
    keys = rows.masked(keys, -math.inf)
    is_nan, best = xp.isnan(keys), rows.largest(keys)
    errors = rows.slack.worst if rows.slack else 0.0
    if "arg" in name:
        positions = xp.arange(rows.terms, dtype=float)
        wins = keys == best if skips_nan else xp.where(rows.any(is_nan), is_nan, keys == best)
        wins = rows.masked(wins, False)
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
    return xp.where(~rows.any(rows.masked(~is_nan, False)) if skips_nan else rows.any(is_nan), math.nan, best), slack


_ARITHMETIC: dict[str, Callable[[_Rows], Result]] = {
    "sum": _sum,
    "cumsum": lambda rows: _sum(rows, running=True),
    "mean": _mean,
    "var": _var,
    "norm2": _norm2,
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}
