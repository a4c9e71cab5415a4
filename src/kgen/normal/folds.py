"""Writes each reduction in terms of folds: small states that take values one at a time, and merge with each other."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kgen.model.build import apply, cast, constant, extent, index
from kgen.model.graph import Node, Reduce, rewrite
from kgen.symbolic import Int
from kgen.tables.dtypes import S32, DType
from kgen.tables.functions import Function

NOWHERE = int(S32.largest)  # the position of a search that has found nothing

# `library/reductions.cuh` defines these for the device. No spec can call them.
DIFFERENCE = Function("difference", "x y", "unfused_difference(x, y)", lambda xp, x, y: x - y)
FAST_EXP = Function("fast_exp", "x", "fast_exp(x)", lambda xp, x: xp.exp(x))
_RECIPROCAL = Function("fast_reciprocal", "x", "fast_reciprocal(x)", lambda xp, x: 1 / x)


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Node):
    """A state of `library/reductions.cuh`. Only a `Member` reads it."""

    kind: str
    start: tuple[tuple[str, float], ...]  # each member, with its value before any element
    merges: bool = False  # the arguments are the members of other states, and not elements

    def type_of(self, member: str) -> DType:
        return S32 if member == "index" else self.dtype

    @property
    def members(self) -> dict[str, Node]:
        return {name: Member(self.type_of(name), (), (self,), name) for name, _ in self.start}


@dataclass(frozen=True, eq=False, repr=False)
class Member(Node):
    name: str


def _fold(kind: str, *args: Node, **start: float) -> dict[str, Node]:
    return Fold(args[0].dtype, (), args, kind, tuple(start.items())).members


def total_of(x: Node) -> Node:
    return _fold("Total", x, value=0)["value"]


@dataclass(frozen=True)
class _Row:
    """What one reduction takes in."""

    node: Reduce
    length: Int

    @property
    def x(self) -> Node:
        return self.node.args[0]

    @property
    def is_masked(self) -> bool:
        return len(self.node.args) > 1

    def members(self, x: Node, others: float) -> Node:
        """`x`, with another value wherever the mask leaves an element out."""
        return apply("where", self.node.args[1], x, constant(others, x.dtype)) if self.is_masked else x

    def total(self, x: Node) -> Node:
        return total_of(self.members(x, 0))

    def per_member(self, total: Node) -> Node:
        if self.is_masked:
            return apply("/", total, cast(total_of(cast(self.node.args[1], S32)), total.dtype))
        return apply("/", total, extent(self.length, total.dtype))


def _nansum(row: _Row) -> Node:
    x = row.x
    return row.total(apply("where", apply("isnan", x), constant(0, x.dtype), x) if x.dtype.is_float else x)


def _mean(row: _Row) -> Node:
    return row.per_member(row.total(row.x))


def _var(row: _Row) -> Node:
    if row.is_masked:
        return row.per_member(row.total(apply("square", apply("-", row.x, _mean(row)))))
    return row.per_member(_fold("Moments", row.x, count=0, origin=0, mean=0, squares=0)["squares"])


def _exponentials(x: Node) -> dict[str, Node]:
    return _fold("Exponentials", x, peak=x.dtype.lowest, total=0)


def _softmax(row: _Row) -> Node:
    state = _exponentials(x := row.members(row.x, -math.inf))
    # An infinite peak makes the whole row NaN.
    total = apply("+", state["total"], apply("-", state["peak"], state["peak"]))
    shifted = apply(DIFFERENCE, x, state["peak"])
    if row.node.reduction.name == "log_softmax":
        return row.members(apply("-", shifted, apply("log", total)), -math.inf)
    return row.members(apply("*", apply(FAST_EXP, shifted), apply(_RECIPROCAL, total)), 0)


def _logsumexp(row: _Row) -> Node:
    state = _exponentials(row.members(row.x, -math.inf))
    peak, endless = state["peak"], constant(math.inf, row.x.dtype)
    return apply(
        "where", apply("==", apply("abs", peak), endless), peak, apply("+", peak, apply("log", state["total"]))
    )


def _selection(row: _Row) -> Node:
    x, reduction, dtype = row.x, row.node.reduction, row.x.dtype
    skips_nan, least = reduction.name.startswith("nan") and dtype.is_float, reduction.name.endswith("min")
    kind = ("Least" if least else "Greatest") + "Number" * skips_nan
    start = (math.inf if least else -math.inf) if dtype.is_float else dtype.largest if least else dtype.lowest
    if reduction.name.endswith("amax"):
        x, start = apply("abs", x), 0
    if reduction.kind != "index":
        start = math.nan if skips_nan else start
        return _fold(kind, row.members(x, start), value=start)["value"]
    position = row.members(index(*row.node.over, dtype=S32), NOWHERE)
    found = _fold(f"PlaceOf{kind}", row.members(x, start), position, value=start, index=NOWHERE)["index"]
    return apply("where", apply("==", found, constant(NOWHERE, S32)), constant(0, S32), found)


_RULES: dict[str, Callable[[_Row], Node]] = {
    "sum": lambda row: row.total(row.x),
    "nansum": _nansum,
    "mean": _mean,
    "var": _var,
    "norm2": lambda row: apply("sqrt", row.total(apply("*", row.x, row.x))),
    "softmax": _softmax,
    "log_softmax": _softmax,
    "logsumexp": _logsumexp,
}


def folded(roots: Iterable[Node], length: Int) -> tuple[Node, ...]:
    """With each reduction, of rows of this length, as folds."""

    def rule(node: Node) -> Node:
        return _RULES.get(node.reduction.name, _selection)(_Row(node, length)) if isinstance(node, Reduce) else node

    return rewrite(roots, rule)


def in_two_sweeps(roots: Iterable[Node], length: Int) -> tuple[Node, ...]:
    """For a row that stays on the chip: finding the centre or the peak first takes fewer instructions."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Member) or not isinstance(fold := node.args[0], Fold) or fold.merges:
            return node
        x = fold.args[0]
        if fold.kind == "Moments":
            distance = apply("-", x, apply("/", total_of(x), extent(length, x.dtype)))
            return total_of(apply("*", distance, distance))
        if fold.kind == "Exponentials":
            peak = _fold("Greatest", x, value=-math.inf)["value"]
            return peak if node.name == "peak" else total_of(apply(FAST_EXP, apply(DIFFERENCE, x, peak)))
        return node

    return rewrite(roots, rule)
