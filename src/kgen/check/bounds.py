"""Reference values, with bounds on how far a right kernel may be from them. docs/numerics.md derives the bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kgen.check.masks import any_true
from kgen.tables.functions import Array

Dims = tuple[str, ...]
EXACT_SUM_LIMIT = 2.0**24  # whole numbers whose magnitudes add up to less sum exactly in f32, in any order


@dataclass(frozen=True)
class Slack:
    worst: Array  # no element of a right result is further off than this
    typical: Array  # nor is the norm of its errors larger than the norm of these

    def __add__(self, other: "Slack | None") -> "Slack":
        return self if other is None else Slack(self.worst + other.worst, self.typical + other.typical)

    def __mul__(self, factor: Array) -> "Slack":
        return Slack(self.worst * factor, self.typical * factor)


@dataclass(frozen=True)
class Value:
    exact: Array
    dims: Dims  # one for each axis; an axis may have length 1, and broadcast
    slack: Slack | None = None  # None: the kernel must get exactly this
    integers: Array | None = None  # of an s64 value, which float64 may not hold

    def map(self, change: Callable[[Array], Array], dims: Dims) -> "Value":
        """For a change that only moves elements."""
        slack = self.slack and Slack(change(self.slack.worst), change(self.slack.typical))
        return Value(change(self.exact), dims, slack, None if self.integers is None else change(self.integers))

    def aligned(self, dims: Dims) -> "Value":
        return self if dims == self.dims else self.map(lambda array: align_axes(array, self.dims, dims), dims)

    def widened(self, slack: Slack | None) -> "Value":
        return replace(self, slack=slack + self.slack) if slack else self

    def as_integers(self) -> Array:
        return self.exact.astype("int64") if self.integers is None else self.integers

    # A factor that every chunk of a product uses is looked at once.
    @cached_property
    def magnitude(self) -> Array:
        return abs(self.exact)

    @cached_property
    def is_short(self) -> bool:
        """Whether no element has more than the 11 significant bits of an f16."""
        return not any_true(self.exact.astype("float32").ravel().view("uint32") & 0x1FFF != 0)


def join(xp: Any, values: Sequence[Value], merge: Callable[[Sequence[Array]], Array], dims: Dims) -> Value:
    """For a merge that only moves elements."""
    slack, integers, none = None, None, uniform(xp.zeros(()))
    if any(value.slack for value in values):
        slacks = [value.slack or none for value in values]
        slack = Slack(merge([x.worst for x in slacks]), merge([x.typical for x in slacks]))
    if any(value.integers is not None for value in values):
        integers = merge([value.as_integers() for value in values])
    return Value(merge([value.exact for value in values]), dims, slack, integers)


def align_axes(array: Array, dims: Dims, to: Dims) -> Array:
    """A view with the axes in the order of `to`, and an axis of length 1 for each name that `dims` lacks."""
    if dims == to or not array.ndim:
        return array
    turned = array.transpose([dims.index(dim) for dim in to if dim in dims])
    return turned[tuple(slice(None) if dim in dims else None for dim in to)]


def uniform(bound: Array) -> Slack:
    return Slack(bound, bound)


def unknown(xp: Any, doubt: Array) -> Slack:
    """Where there is doubt, a right kernel may give anything."""
    return uniform(xp.where(doubt, math.inf, 0.0))


def add_up(slacks: Sequence[Slack | None]) -> Slack | None:
    present = [slack for slack in slacks if slack is not None]
    return sum(present[1:], present[0]) if present else None


def summation_slack(xp: Any, result: Array, magnitudes: Array, terms: int, roundoff: float, truncates: bool) -> Slack:
    """For a sum in any order. `magnitudes` is the sum of the terms' absolute values.

    Rounding errors grow as the root of the number of terms. Tensor cores truncate, and that grows in proportion.
    """
    growth = 4 + 2 * math.sqrt(terms) + (terms / 8 if truncates else 0)
    worst = magnitudes * (2 * (terms + 2) * roundoff)
    return Slack(worst, xp.minimum(worst, typical_size(xp, result, magnitudes, terms) * (growth * roundoff)))


def typical_size(xp: Any, result: Array, magnitudes: Array, terms: int) -> Array:
    """About how large a partial sum gets, whether the terms' signs are random or alike."""
    return magnitudes / math.sqrt(max(terms, 1)) + xp.abs(result)


def is_small_whole(xp: Any, value: Value) -> bool:
    """Whether every element is a whole number that every engine holds exactly."""
    return value.slack is None and not any_true(value.exact != xp.rint(xp.clip(value.exact, -128.0, 128.0)))
