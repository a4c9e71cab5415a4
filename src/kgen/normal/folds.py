"""Writes each reduction in terms of folds: small states that take values one at a time, and merge with each other."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from kgen.model.graph import Apply, Cast, Const, Node, Reduce, walk
from kgen.symbolic import Int
from kgen.tables.dtypes import BOOL, S32, DType
from kgen.tables.functions import FUNCTIONS, Function

N = TypeVar("N", bound=Node)
NOWHERE = int(S32.largest)  # the position of a search that has found nothing

# `library/reductions.cuh` defines these for the device. No spec can call them.
_DIFFERENCE = Function("difference", "x y", "unfused_difference(x, y)", lambda xp, x, y: x - y)
_EXP = Function("fast_exp", "x", "fast_exp(x)", lambda xp, x: xp.exp(x))
_RECIPROCAL = Function("fast_reciprocal", "x", "fast_reciprocal(x)", lambda xp, x: 1 / x)


@dataclass(frozen=True, eq=False)
class Position(Node):
    """An index that is an affine function of the loops. Its access has no buffer."""

    over: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Extent(Node):
    value: Int


@dataclass(frozen=True, eq=False)
class Fold(Node):
    """A state of `library/reductions.cuh`. Only a `Member` reads it."""

    kind: str
    start: tuple[tuple[str, float], ...]  # each member, with its value before any element
    merges: bool = False  # the arguments are the members of other states, and not elements

    def type_of(self, member: str) -> DType:
        return S32 if member == "index" else self.dtype


@dataclass(frozen=True, eq=False)
class Member(Node):
    name: str


class Rewriter:
    """Rebuilds graphs from the leaves up. Equal nodes come out as one, so that a mean is found once for two uses."""

    def __init__(self, rule: Callable[["Rewriter", Node], Node], known: Mapping[Node, Node] | None = None) -> None:
        """`rule` changes a node whose arguments have been rebuilt. `known` has nodes that are simply replaced."""
        self._rule = rule
        self._made: dict[tuple[Any, ...], Any] = {}
        self._results = dict(known or {})

    def __call__(self, root: Node) -> Node:
        for node in walk([root], stop=self._results.__contains__):
            if node not in self._results:
                args = tuple(self._results[arg] for arg in node.args)
                rebuilt = self.shared(replace(node, args=args)) if args or isinstance(node, Extent) else node
                self._results[node] = self._rule(self, rebuilt)
        return self._results[root]

    def shared(self, node: N) -> N:
        details = (repr(getattr(node, field.name)) for field in fields(node) if field.name not in ("dims", "args"))
        found: N = self._made.setdefault((type(node), node.args, *details), node)
        return found

    def apply(self, function: str | Function, *args: Node) -> Node:
        function = FUNCTIONS[function] if isinstance(function, str) else function
        if function.name == "where":
            args = (self.shared(Cast(args[-1].dtype, (), args[:1])), *args[1:])
        return self.shared(Apply(BOOL if function.kind == "test" else args[-1].dtype, (), args, function))

    def constant(self, value: float, dtype: DType) -> Node:
        return self.shared(Const(dtype, (), (), value))

    def fold(self, kind: str, *args: Node, **start: float) -> dict[str, Node]:
        return self.members(Fold(args[0].dtype, (), args, kind, tuple(start.items())))

    def members(self, fold: Fold) -> dict[str, Node]:
        fold = self.shared(fold)
        return {name: self.shared(Member(fold.type_of(name), (), (fold,), name)) for name, _ in fold.start}

    def total(self, x: Node) -> Node:
        return self.fold("Total", x, value=0)["value"]

    def mean(self, x: Node, count: Int) -> Node:
        return self.apply("/", self.total(x), self.shared(Extent(x.dtype, (), (), count)))


def folded(graph: Rewriter, node: Reduce, count: Int) -> Node:
    """A reduction of `count` elements, by folds that all need just one sweep."""
    name, (x,) = node.reduction.name, node.args
    if name == "nansum" and x.dtype.is_float:
        x = graph.apply("where", graph.apply("isnan", x), graph.constant(0, x.dtype), x)
    if name in ("sum", "nansum"):
        return graph.total(x)
    if name == "mean":
        return graph.mean(x, count)
    if name == "norm2":
        return graph.apply("sqrt", graph.total(graph.apply("*", x, x)))
    if name == "var":
        squares = graph.fold("Moments", x, count=0, origin=0, mean=0, squares=0)["squares"]
        return graph.apply("/", squares, graph.shared(Extent(x.dtype, (), (), count)))
    return _softmax(graph, name, x) if node.reduction.keeps_dims else _selection(graph, node, x)


def _softmax(graph: Rewriter, name: str, x: Node) -> Node:
    state = graph.fold("Exponentials", x, peak=x.dtype.lowest, total=0)
    # An infinite peak makes the whole row NaN.
    total = graph.apply("+", state["total"], graph.apply("-", state["peak"], state["peak"]))
    shifted = graph.apply(_DIFFERENCE, x, state["peak"])
    if name == "log_softmax":
        return graph.apply("-", shifted, graph.apply("log", total))
    return graph.apply("*", graph.apply(_EXP, shifted), graph.apply(_RECIPROCAL, total))


def _selection(graph: Rewriter, node: Reduce, x: Node) -> Node:
    name, dtype = node.reduction.name, x.dtype
    skips_nan, least = name.startswith("nan") and dtype.is_float, name.endswith("min")
    kind = ("Least" if least else "Greatest") + "Number" * skips_nan
    start = (math.inf if least else -math.inf) if dtype.is_float else dtype.largest if least else dtype.lowest
    if name.endswith("amax"):
        x, start = graph.apply("abs", x), 0
    if node.reduction.kind != "index":
        return graph.fold(kind, x, value=math.nan if skips_nan else start)["value"]
    position = graph.shared(Position(S32, (), (), node.over))
    index = graph.fold(f"PlaceOf{kind}", x, position, value=start, index=NOWHERE)["index"]
    return graph.apply("where", graph.apply("==", index, graph.constant(NOWHERE, S32)), graph.constant(0, S32), index)


def in_two_sweeps(count: Int) -> Rewriter:
    """For a row that stays on the chip: finding the centre or the peak first takes fewer instructions."""

    def rule(graph: Rewriter, node: Node) -> Node:
        if not isinstance(node, Member) or not isinstance(fold := node.args[0], Fold) or fold.merges:
            return node
        x = fold.args[0]
        if fold.kind == "Moments":
            distance = graph.apply("-", x, graph.mean(x, count))
            return graph.total(graph.apply("*", distance, distance))
        if fold.kind == "Exponentials":
            peak = graph.fold("Greatest", x, value=-math.inf)["value"]
            return peak if node.name == "peak" else graph.total(graph.apply(_EXP, graph.apply(_DIFFERENCE, x, peak)))
        return node

    return Rewriter(rule)
