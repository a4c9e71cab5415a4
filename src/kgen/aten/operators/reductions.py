"""Operators that fold or scan axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

from kgen.aten.operators.layouts import place_of, with_axis
from kgen.aten.operators.rows import Rows
from kgen.aten.values import Names, Value, converted, joined, number, require, spread, whole
from kgen.model import build
from kgen.model.build import apply
from kgen.model.graph import Node
from kgen.tables.dtypes import S32, S64

ROWS = Rows()
Places = int | Sequence[int] | None


def _folded(function: str, names: Names, x: Value, dim: Places, keepdim: bool) -> Value:
    listed = [dim] if isinstance(dim, int) else dim or range(len(x.axes))
    places = sorted(place_of(x, place) for place in listed)
    over = joined(x.axes[place] for place in places)
    axes = tuple(() if place in places else axis for place, axis in enumerate(x.axes) if keepdim or place not in places)
    if not over:
        require(function in ("sum", "mean", "max", "min"), "a single element")
        return Value(x.node, axes)
    return Value(build.reduce(function, spread(x.node, over), over), axes)


def _reduce(
    function: str, names: Names, x: Value, dim: Places = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    return _folded(function, names, Value(converted(x.node, names.dtype), x.axes), dim, keepdim)


def _position(function: str, names: Names, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _folded(function, names, x, dim, keepdim)


def _extreme(function: str, names: Names, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_folded(name, names, x, dim, keepdim) for name in (function, f"arg{function}")]


for _function, _operators in {
    "sum": "sum.default sum.dim_IntList",
    "mean": "mean.default mean.dim",
    "max": "amax max.default",
    "min": "amin min.default",
}.items():
    ROWS.of(_operators)(functools.partial(_reduce, _function))
for _function in ("max", "min"):
    ROWS[f"arg{_function}"] = functools.partial(_position, f"arg{_function}")
    ROWS[f"{_function}.dim"] = functools.partial(_extreme, _function)


@ROWS.of("any.default any.dim any.dims")
def _any(names: Names, x: Value, dim: Places = None, keepdim: bool = False) -> Value:
    require(dim not in ([], ()), "no axis")
    return _folded("max", names, Value(apply("!=", x.node, build.literal(0)), x.axes), dim, keepdim)


def _variance(names: Names, x: Value, dim: Places = None, correction: Any = None, keepdim: bool = False) -> Value:
    plain, lost = _folded("var", names, x, dim, keepdim), 1 if correction is None else correction
    count = names.size(x.dims) // names.size(plain.dims)
    require(count > lost, "too few elements")
    return Value(apply("*", plain.node, number(count / (count - lost), names.dtype)), plain.axes) if lost else plain


@ROWS.of("var_mean.correction")
def _moments(names: Names, x: Value, dim: Places = None, correction: Any = None, keepdim: bool = False) -> list[Value]:
    return [_variance(names, x, dim, correction, keepdim), _folded("mean", names, x, dim, keepdim)]


@ROWS.of("_fused_rms_norm")
def _rms_norm(names: Names, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> list[Value]:
    """PyTorch's decomposition of it works in place."""
    square = _folded("mean", names, Value(apply("square", x.node), x.axes), range(-len(shape), 0), keepdim=True)
    floor = number(2 * names.dtype.work.roundoff if eps is None else eps, names.dtype)
    node = apply("*", x.node, scale := apply("rsqrt", apply("+", square.node, floor)))
    return [Value(apply("*", node, names.under(weight, x.axes)) if weight else node, x.axes), Value(scale, square.axes)]


def is_kept(logit: Node) -> Node:
    """As a softmax's `where`, it makes a row of -inf give zeros."""
    return apply("!=", logit, build.literal(-math.inf))


def _softmax(function: str, is_safe: bool, names: Names, x: Value, dim: int, *types: Any, dtype: Any = None) -> Value:
    require(over := x.axes[place_of(x, dim)], "a single element")
    node = spread(converted(x.node, names.dtype), over)
    return Value(build.reduce(function, node, over, is_kept(node) if is_safe else None), x.axes)


ROWS["var.correction"] = _variance
ROWS["_softmax"] = functools.partial(_softmax, "softmax", False)
ROWS["_safe_softmax"] = functools.partial(_softmax, "softmax", True)
ROWS["_log_softmax"] = functools.partial(_softmax, "log_softmax", False)


@ROWS.of("cumsum.default")
def _cumsum(names: Names, x: Value, dim: int, dtype: Any = None) -> Value:
    node, over = converted(x.node, names.dtype), x.axes[place_of(x, dim)]
    return Value(build.scan(spread(node, over), over) if over else node, x.axes)


@ROWS.of("topk")
def _top(names: Names, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    require(largest and (over := x.axes[place_of(x, dim)]), "the smallest, or a single element")
    axes = with_axis(x.axes, place_of(x, dim), (to := names.dim(k),))
    return [names.without_units(build.top(spread(x.node, over), over, to, flag), axes) for flag in (False, True)]


@ROWS.of("sort.default sort.stable")
def _sort(names: Names, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    """Negating would leave NaN first, where it belongs last."""
    require(descending or not x.node.dtype.is_float, "floats in rising order")

    def keyed(y: Value) -> Value:
        return y if descending else Value(apply("-", build.literal(-1), y.node), y.axes)

    keys, positions = cast(list[Value], _top(names, keyed(x), names.size(x.axes[place_of(x, dim)]), dim))
    return [keyed(keys), positions]


@ROWS.of("histc")
def _histogram(names: Names, x: Value, bins: int = 100, min: Any = 0, max: Any = 0) -> Value:
    require(min < max and x.dims and names.dtype.bits >= 32, "bounds from the data, a single element, or a narrow type")
    node, (low, high) = spread(x.node, x.dims), (number(bound, names.dtype) for bound in (min, max))
    scaled = apply("*", apply("-", node, low), number(bins, names.dtype if names.dtype.is_float else S64))
    place = converted(apply("/" if names.dtype.is_float else "//", scaled, apply("-", high, low)), S32)
    inside = apply("and", apply(">=", node, low), apply("<=", node, high))
    place = apply("where", inside, whole("min", place, bins - 1), build.literal(-1))
    to = names.dim(bins)
    return names.without_units(build.scatter(build.literal(1), place, x.dims, to), ((to,),))
