"""Operators that work element by element, and those that make a tensor from numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from kgen.aten.operators.rows import Rows
from kgen.aten.values import TYPES, Names, Value, converted, is_true, number, require
from kgen.model import build
from kgen.model.build import apply
from kgen.model.graph import Apply, Index, Node
from kgen.tables.dtypes import BOOL, F64, S64, DType
from kgen.tables.functions import FUNCTIONS

ROWS = Rows()
_SAME = "abs neg sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid silu mish relu floor ceil trunc"
_FUNCTIONS = {name: name for name in f"{_SAME} fmax fmin hardswish hardsigmoid".split()}
_FUNCTIONS |= {"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"}
_FUNCTIONS |= {"round.default": "round", "div.Tensor": "/", "div.Scalar": "/"}
_ARITHMETIC = frozenset("add sub mul div neg pow sqrt rsqrt exp log tanh erf sigmoid silu gelu".split())  # noqa: SIM905
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "isnan": "isnan"}
_LOGIC = {"logical_and": "and", "logical_or": "or", "logical_not": "not", "logical_xor": "!="}


def mapped(names: Names, formula: Callable[..., Node], *args: Any, dtype: DType | None = None) -> Value:
    """The formula gets tensors and numbers as nodes, converted to `dtype` or else to the result's type."""
    dtype, axes = dtype or names.dtype, names.broadcast([x for x in args if isinstance(x, Value)])

    def node_of(x: Any) -> Node:
        if not isinstance(x, Value):
            return number(x, dtype)
        return names.under(x, axes) if x.stands_for == dtype else converted(names.under(x, axes), dtype)

    return Value(formula(*map(node_of, args)), axes)


def _function(function: str, names: Names, *args: Any) -> Value:
    row = FUNCTIONS[function]
    return mapped(names, functools.partial(apply, row), *args, *row.defaults[: row.arity - len(args)])


def _test(function: str, names: Names, *args: Any) -> Value:
    if function == ">=" and isinstance(args[0].node, Index) and args[1] == 0:  # as `transformers` keeps every row
        return Value(number(True, BOOL), args[0].axes)
    theirs = {ours: dtype for dtype, ours in TYPES.items()}
    like = [
        torch.empty([0] * len(x.axes), dtype=theirs[x.node.dtype], device="meta") if isinstance(x, Value) else x
        for x in args
    ]
    require((common := torch.result_type(like[0], like[-1])) in TYPES, "a complex number")
    dtype = TYPES[common]
    return mapped(names, lambda *nodes: apply(function, *(build.cast(x, dtype) for x in nodes)), *args, dtype=dtype)


def _logic(function: str, names: Names, *args: Any) -> Value:
    def formula(*nodes: Node) -> Node:
        needed = [x for x in nodes if function != "and" or not is_true(x)]
        return apply(function, *nodes) if len(needed) == len(nodes) else (needed or nodes)[0]

    return mapped(names, formula, *args, dtype=BOOL)


for _row, _table in ((_function, _FUNCTIONS), (_test, _TESTS), (_logic, _LOGIC)):
    ROWS.update({operator: functools.partial(_row, function) for operator, function in _table.items()})


def _bitwise(logic: str, names: Names, *args: Any) -> Value:
    return _logic(logic, names, *args) if names.dtype == BOOL else _function(f"bit_{logic}", names, *args)


ROWS.update(bitwise_and=functools.partial(_bitwise, "and"), bitwise_or=functools.partial(_bitwise, "or"))


def _sum(function: str, names: Names, x: Any, other: Any, alpha: Any = 1) -> Value:
    if other == 0 and not names.dtype.is_float:
        return mapped(names, lambda x: x, x)
    is_tanh = isinstance(x, Value) and isinstance(x.node, Apply) and x.node.function.name == "tanh"
    if is_tanh and (function, other, alpha) == ("+", 1, 1):  # as GELU is written out. This is cheaper, and exact.
        two = build.literal(2)
        return Value(apply("*", two, apply("logistic", apply("*", two, *x.node.args))), x.axes)
    return mapped(names, lambda x, y, a: apply(function, x, y if alpha == 1 else apply("*", a, y)), x, other, alpha)


ROWS.update(add=functools.partial(_sum, "+"), sub=functools.partial(_sum, "-"))


@ROWS.of("div.Tensor_mode div.Scalar_mode floor_divide")
def _floor_divide(names: Names, x: Value, other: Any, rounding_mode: str | None = "floor") -> Value:
    require(not rounding_mode or not names.dtype.is_float, "this rounding")
    if rounding_mode == "trunc":
        return mapped(names, lambda x, y: apply("//", apply("-", x, _signed_rest(x, y)), y), x, other)
    return _function("//" if rounding_mode else "/", names, x, other)


@ROWS.of("remainder")
def _remainder(names: Names, x: Any, other: Any) -> Value:
    require(not names.dtype.is_float, "floats")
    return _function("%", names, x, other)


def _signed_rest(x: Node, y: Node) -> Node:
    """It has the sign of `x`, where `%` has that of `y`."""
    rest, zero = apply("%", x, y), build.literal(0)
    differ = apply("!=", apply("<", x, zero), apply("<", y, zero))
    return apply("where", apply("and", rest, differ), apply("-", rest, y), rest)


@ROWS.of("fmod")
def _fmod(names: Names, x: Value, other: Any) -> Value:
    require(not names.dtype.is_float, "floats")
    return mapped(names, _signed_rest, x, other)


@ROWS.of("sign")
def _sign(names: Names, x: Value) -> Value:
    """That of NaN is 0."""
    return Value(apply("-", *(apply(test, x.node, build.literal(0)) for test in "><")), x.axes)


@ROWS.of("isinf")
def _is_infinite(names: Names, x: Value) -> Value:
    return Value(apply("==", apply("abs", x.node), build.literal(math.inf)), x.axes)


@ROWS.of("log10")
def _log10(names: Names, x: Value) -> Value:
    return mapped(names, lambda x: apply("*", apply("log2", x), number(math.log10(2), names.dtype)), x)


@ROWS.of("bitwise_xor")
def _xor(names: Names, x: Any, other: Any) -> Value:
    return mapped(names, lambda x, y: apply("-", apply("bit_or", x, y), apply("bit_and", x, y)), x, other)


@ROWS.of("reciprocal")
def _reciprocal(names: Names, x: Value) -> Value:
    if isinstance(x.node, Apply) and x.node.function.name == "sqrt":  # as BatchNorm is decomposed
        return Value(apply("rsqrt", *x.node.args), x.axes)
    return _function("/", names, 1, x)


@ROWS.of("mul")
def _multiply(names: Names, x: Any, other: Any) -> Value:
    return mapped(names, lambda x: x, x) if other == 1 else _function("*", names, x, other)


@ROWS.of("bitwise_not")
def _invert(names: Names, x: Value) -> Value:
    if names.dtype == BOOL:
        return _logic("not", names, x)
    return mapped(names, lambda x: apply("-", build.literal(-1), x), x)


@ROWS.of("pow")
def _power(names: Names, x: Any, exponent: Any) -> Value:
    if exponent in (1, 2, 3):
        return mapped(names, lambda x: functools.reduce(functools.partial(apply, "*"), [x] * int(exponent)), x)
    require(names.dtype.is_float, "integers")
    if exponent in (0.5, -0.5):
        return _function("sqrt" if exponent > 0 else "rsqrt", names, x)
    return _function("pow", names, x, exponent)


@ROWS.of("gelu")
def _gelu(names: Names, x: Value, approximate: str = "none") -> Value:
    return _function("gelu_tanh" if approximate == "tanh" else "gelu_erf", names, x)


@ROWS.of("leaky_relu")
def _leaky_relu(names: Names, x: Value, negative_slope: float = 0.01) -> Value:
    return _function("leaky_relu", names, x, negative_slope)


@ROWS.of("clamp")
def _clamp(names: Names, x: Value, min: Any = None, max: Any = None) -> Value:
    function = "min" if min is None else "max" if max is None else "clamp"
    return _function(function, names, x, *(bound for bound in (min, max) if bound is not None))


@ROWS.of("where.self")
def _where(names: Names, condition: Value, x: Value, other: Value) -> Value:
    axes = names.broadcast([x, other, condition])
    options = (converted(names.under(option, axes), names.dtype) for option in (x, other))
    return Value(apply("where", names.under(condition, axes), *options), axes)


@ROWS.of("clone _to_copy lift_fresh_copy prims.convert_element_type")
def _copy(names: Names, x: Value, *settings: Any, **keywords: Any) -> Value:
    return Value(x.node, x.axes)


@ROWS.of("copy")
def _overwrite(names: Names, x: Value, src: Value, non_blocking: bool = False) -> Value:
    require(isinstance(src, Value), "a number")
    return Value(names.under(src, axes := names.broadcast([src, x])), axes)


@ROWS.of("full.default full_like fill.Scalar")
def _full(names: Names, like: Any, fill_value: Any, **keywords: Any) -> Value:
    return Value(number(fill_value, names.dtype), tuple(map(names.axis, names.result.shape)))


@ROWS.of("empty.memory_format empty_permuted empty_strided")
def _empty(names: Names, *layout: Any, **keywords: Any) -> Any:
    return _full(names, None, 0)


@ROWS.of("scalar_tensor")
def _scalar(names: Names, value: Any, **keywords: Any) -> Value:
    return Value(number(value, names.dtype), ())


@ROWS.of("arange.start arange.start_step")
def _range(names: Names, start: Any, end: Any, step: Any = 1, **keywords: Any) -> Value:
    is_whole = isinstance(start, int) and isinstance(step, int)
    require(is_whole or names.dtype.is_float, "fractions for integers")
    dtype, axis = S64 if is_whole else F64, names.axis(names.result.shape[0])
    node = names.index(axis) if step == 1 else apply("*", names.index(axis), number(step, dtype))
    return Value(apply("+", node, number(start, dtype)) if start else node, (axis,))


@ROWS.of("arange.default")
def _count(names: Names, end: Any, **keywords: Any) -> Value:
    return Value(names.index(axis := names.axis(names.result.shape[0])), (axis,))


def is_arithmetic(operator: Any) -> bool:
    """Whether it takes floats and gives them, with no use for their rounding."""
    return getattr(operator, "namespace", "") == "aten" and operator.overloadpacket.__name__ in _ARITHMETIC
