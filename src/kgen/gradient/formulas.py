"""The derivatives of the functions and the reductions, in kgen's own language. At a kink they follow PyTorch.

`out` is the result, and `g` its gradient. A test fails for a row of `tables/functions.py` that has none here.
"""

import functools
from collections.abc import Callable, Mapping

from kgen.errors import NOWHERE
from kgen.lang.parser import parse_part
from kgen.model import build
from kgen.model.graph import Node
from kgen.model.syntax import Call, Expr, Name, Number

_CUBIC = "x * (1.5957691216057308 + 0.07135481627260025 * x * x)"
_SLOPED = "a * x + b > 0 and a * x + b < 1"


def _gated(inner: str, slope: str) -> str:
    """Of x * logistic(inner)."""
    return f"g * (logistic({inner}) * (1 + x * ({slope}) * (1 - logistic({inner}))))"


# For each function whose result may be a float, the gradient of each parameter.
FUNCTIONS: Mapping[str, tuple[str, ...]] = {
    "+": ("g", "g"),
    "-": ("g", "-g"),
    "*": ("g * y", "g * x"),
    "/": ("g / y", "-g * (out / y)"),
    "neg": ("-g",),
    "where": ("0", "where(c, g, 0)", "where(not(c), g, 0)"),
    **dict.fromkeys(("sign", "round", "trunc", "floor", "ceil"), ("0",)),
    "abs": ("g * sign(x)",),
    "square": ("g * (2 * x)",),
    "max": ("where(not(x < y), where(x == y, g * 0.5, g), 0)", "where(not(y < x), where(x == y, g * 0.5, g), 0)"),
    "min": ("where(not(x > y), where(x == y, g * 0.5, g), 0)", "where(not(y > x), where(x == y, g * 0.5, g), 0)"),
    "fmax": ("where(x >= y or isnan(y), g, 0)", "where(not(x >= y or isnan(y)), g, 0)"),
    "fmin": ("where(x <= y or isnan(y), g, 0)", "where(not(x <= y or isnan(y)), g, 0)"),
    "clamp": ("where(x >= lo and x <= hi, g, 0)", "where(x < lo and lo < hi, g, 0)", "where(x > hi or hi < lo, g, 0)"),
    "relu": ("where(not(out <= 0), g, 0)",),
    "sqrt": ("g / (2 * out)",),
    "rsqrt": ("g * (-0.5 * out * out * out)",),
    "exp": ("g * out",),
    "exp2": ("g * (out * 0.6931471805599453)",),
    "expm1": ("g * exp(x)",),
    "log": ("g / x",),
    "log2": ("g / (x * 0.6931471805599453)",),
    "log1p": ("g / (1 + x)",),
    "pow": ("where(y != 0, g * (y * pow(x, y - 1)), 0)", "where(x != 0 or y < 0, g * (out * log(x)), 0)"),
    "sin": ("g * cos(x)",),
    "cos": ("-g * sin(x)",),
    "tanh": ("g * (1 - out * out)",),
    "erf": ("g * (1.1283791670955126 * exp(-x * x))",),
    **dict.fromkeys(("logistic", "sigmoid"), ("g * (out * (1 - out))",)),
    "silu": ("g * (logistic(x) * (1 + x * (1 - logistic(x))))",),
    "swish": (_gated("a * x", "a"), "g * (x * out * (1 - logistic(a * x)))"),
    "leaky_relu": ("where(x > 0, g, g * a)", "where(not(x > 0), g * x, 0)"),
    "elu": ("where(x > 0, g, g * (a * exp(x)))", "where(not(x > 0), g * expm1(x), 0)"),
    "soft_relu": ("g * logistic(a * x)", "g * ((x * logistic(a * x) - out) / a)"),
    "mish": ("g * (tanh(soft_relu(x, 1)) + x * logistic(x) * (1 - square(tanh(soft_relu(x, 1)))))",),
    "hardsigmoid": tuple(f"where({_SLOPED}, {slope}, 0)" for slope in ("g * a", "g * x", "g")),
    "hardswish": (
        f"g * (hardsigmoid(x, a, b) + where({_SLOPED}, a * x, 0))",
        *(f"where({_SLOPED}, {slope}, 0)" for slope in ("g * x * x", "g * x")),
    ),
    "gelu_erf": ("g * (0.5 + 0.5 * erf(x * 0.7071067811865476) + x * 0.3989422804014327 * exp(-0.5 * x * x))",),
    "gelu_tanh": (_gated(_CUBIC, "1.5957691216057308 + 0.21406444881780073 * x * x"),),
}

# These find their elements again by comparing them with the result, which must therefore never be rounded or saved.
EXTREMES = {
    **dict.fromkeys(("max", "min", "nanmax", "nanmin"), "(x == out) * (g / sum(x == out))"),
    **dict.fromkeys(("amax", "nanamax"), "where(abs(x) == out, sign(x), 0) * (g / sum(abs(x) == out))"),
}

# For each reduction whose result may be a float, the gradient of a member. `sum` and `mean` are over the members.
REDUCTIONS: Mapping[str, str] = {
    **EXTREMES,
    "sum": "g",
    "nansum": "where(not(isnan(x)), g, 0)",
    "mean": "g / sum(1)",
    "var": "(x - mean(x)) * (2 * g / sum(1))",
    "norm2": "where(out != 0, x * (g / out), 0)",
    "logsumexp": "g * exp(x - out)",
    "softmax": "out * (g - sum(g * out))",
    "log_softmax": "g - exp(out) * sum(g)",
}


def evaluate(formula: str, values: Mapping[str, Node], calls: Mapping[str, Callable[[Node], Node]]) -> Node:
    def built(expr: Expr) -> Node:
        if isinstance(expr, Number | Name):
            return build.literal(expr.value) if isinstance(expr, Number) else values[expr.name]
        assert isinstance(expr, Call)
        args = list(map(built, expr.args))
        return calls[expr.function](*args) if expr.function in calls else build.apply(expr.function, *args)

    return built(_parsed(formula))


@functools.cache
def _parsed(formula: str) -> Expr:
    expr: Expr = parse_part(formula, "expr", NOWHERE)
    return expr
