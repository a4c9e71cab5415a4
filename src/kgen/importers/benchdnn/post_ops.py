"""oneDNN's post-ops as expressions."""

from collections.abc import Callable

from kgen.errors import Unsupported
from kgen.importers.benchdnn.case import Binary, Eltwise, Extra, PostOp, Sum
from kgen.importers.benchdnn.draft import Draft, call
from kgen.importers.benchdnn.layouts import Frame, masked
from kgen.model.syntax import Expr, Name, Number

_PLAIN = ("abs", "square", "sqrt", "exp", "log", "tanh", "round", "logistic", "mish", "gelu_erf", "gelu_tanh")


def _function(name: str) -> Callable[..., Expr]:
    return lambda *args: call(name, *args)


# For each algorithm: how many of alpha and beta it uses, and its expression.
ELTWISE: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (0, _function(name)) for name in _PLAIN},
    **{name: (1, _function(name)) for name in ("elu", "swish", "soft_relu")},
    **{name: (2, _function(name)) for name in ("hardsigmoid", "hardswish")},
    "relu": (1, _function("leaky_relu")),
    "clip": (2, _function("clamp")),
    "linear": (2, lambda x, alpha, beta: call("+", call("*", alpha, x), beta)),
    "pow": (2, lambda x, alpha, beta: call("*", alpha, call("pow", x, beta))),
    "bounded_relu": (1, lambda x, alpha: call("clamp", x, Number(0), alpha)),
    "logsigmoid": (0, lambda x: call("soft_relu", x, Number(-1))),
}
_COMPARISONS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!="}
BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "max": "max", "min": "min", "prelu": "leaky_relu"}
BINARY |= _COMPARISONS


def apply(draft: Draft, op: PostOp, x: Expr, dst: Frame, dst_dtype: str) -> Expr:
    draft.features.append("sum" if isinstance(op, Sum) else op.algorithm)
    match op:
        case Sum():
            return call("+", x, _previous(draft, op, dst_dtype))
        case Eltwise("relu", 0):
            return call("relu", x)
        case Eltwise(algorithm, alpha, beta):
            count, expression = ELTWISE[algorithm]
            return expression(x, *map(draft.scalar, ("alpha", "beta")[:count], (alpha, beta)))
    return _binary(draft, op, x, dst)


def _previous(draft: Draft, op: Sum, dst_dtype: str) -> Expr:
    old = call("old", Name("dst"))
    if op.dtype and op.dtype != dst_dtype:
        if {op.dtype, dst_dtype} != {"s8", "u8"}:
            raise Unsupported(f"sum cannot read the bytes of {dst_dtype} as {op.dtype}; only s8 and u8 can be swapped")
        old = call(op.dtype, call("wrap", old))
    if op.zero_point:
        old = call("-", old, draft.scalar("sum_zp", op.zero_point, "s32"))
    return old if op.scale == 1 else call("*", draft.scalar("sum_scale", op.scale), old)


def _binary(draft: Draft, op: Binary, x: Expr, dst: Frame) -> Expr:
    def declare(name: str, extra: Extra) -> Expr:
        if draft.groups and extra.mask == 0:  # it then has a value for each group
            return draft.of_group(draft.tensor(name, extra.dtype, (*draft.groups, None)))
        return draft.tensor(name, extra.dtype, masked(dst, extra.mask), extra.tag, extra.strides)

    y = declare("slope" if op.algorithm == "prelu" else f"{op.algorithm}_src", op.operand)
    if op.condition:
        return call("where", declare("condition", op.condition), x, y)
    if op.algorithm not in _COMPARISONS:
        return call(BINARY[op.algorithm], x, y)
    x = draft.let("v", x)  # it is used twice, as oneDNN's comparisons pass a NaN on
    return call("where", call("isnan", call("max", x, y)), Name("nan"), call(BINARY[op.algorithm], x, y))
