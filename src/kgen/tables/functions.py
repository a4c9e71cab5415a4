"""The elementwise functions, each with its device text beside its reference, and the reductions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Array = Any  # NumPy's or CuPy's; `xp` is its module


@dataclass(frozen=True)
class Function:
    name: str
    params: str  # space-separated
    device: str  # C++ over the params, all of type T; it may call another row as `op_<name>`
    reference: Callable[..., Array]  # (xp, *float64 arrays)
    # "float": integers are converted first. "any": integers stay integers. "test": the result is a bool.
    # "rounding": an integer is its own result. "whole": floats are refused. "logic": bools in, and a bool out.
    kind: Literal["float", "any", "test", "rounding", "whole", "logic"] = "float"
    roundoffs: float = 0  # the device's error, in roundoffs of the result; 0 is exact
    cancels: Callable[..., Array] | None = None  # the size of terms that cancel inside, to which that error is relative
    defaults: tuple[float, ...] = ()  # of the last params
    selects: bool = False  # the result is one of the arguments, perhaps negated, or a small whole number

    def __reduce__(self) -> tuple[Any, ...]:
        return _function, (self.name,)

    @property
    def arity(self) -> int:
        return len(self.params.split())

    @property
    def is_operator(self) -> bool:
        """Whether C++ writes it as kgen does."""
        return self.device == f"x {self.name} y"

    @property
    def c_name(self) -> str:
        return f"op_{_SPELLED.get(self.name, self.name)}"


_SPELLED = {"//": "floor_divide", "%": "remainder"}


# Of two values, one of which is all zero bits. It is kgen's own, and `library/indexing.cuh` defines it.
JOIN = Function("join", "x y", "x | y", lambda xp, x, y: xp.where(x == 0, y, x), "any", selects=True)


def _function(name: str) -> Function:
    return JOIN if name == JOIN.name else FUNCTIONS[name]


def _divided(xp: Any, x: Array, y: Array) -> tuple[Array, Array]:
    """Dividing by -1 negates, which may wrap."""
    safe = xp.where((y == 0) | (y == -1), 1, y).astype(y.dtype)
    return xp.where(y == 0, 0, xp.where(y == -1, -x, x // safe)), x % safe


def _shift(xp: Any, x: Array, count: Array, left: bool) -> Array:
    last = 8 * x.dtype.itemsize - 1
    within = (count >= 0) & (count <= last)
    limited = xp.where(within, count, last).astype(x.dtype)
    return xp.where(within, x << limited, 0) if left else x >> limited


def _logistic(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _erf(xp: Any, x: Array) -> Array:
    if xp.__name__ == "numpy":
        return xp.vectorize(math.erf, otypes=[float])(x)
    from cupyx.scipy.special import erf

    return erf(x)


def _test(symbol: str, reference: Callable[..., Array]) -> Function:
    return Function(symbol, "x y", f"x {symbol} y", reference, "test")


_ROWS = (
    Function("+", "x y", "x + y", lambda xp, x, y: x + y, "any", 1),
    Function("-", "x y", "x - y", lambda xp, x, y: x - y, "any", 1),
    Function("*", "x y", "x * y", lambda xp, x, y: x * y, "any", 1),
    Function("/", "x y", "x / y", lambda xp, x, y: x / y, "float", 4),
    _test("<", lambda xp, x, y: x < y),
    _test("<=", lambda xp, x, y: x <= y),
    _test(">", lambda xp, x, y: x > y),
    _test(">=", lambda xp, x, y: x >= y),
    _test("==", lambda xp, x, y: x == y),
    _test("!=", lambda xp, x, y: x != y),
    Function("isnan", "x", "x != x", lambda xp, x: xp.isnan(x), "test"),
    Function("and", "x y", "x & y", lambda xp, x, y: (x != 0) & (y != 0), "logic"),
    Function("or", "x y", "x | y", lambda xp, x, y: (x != 0) | (y != 0), "logic"),
    Function("not", "x", "!x", lambda xp, x: x == 0, "logic"),
    Function(
        "//",
        "x y",
        "y == 0 ? 0 : y == -1 ? T(0ull - x) : x / y - (x % y != 0 && (x ^ y) < 0)",
        lambda xp, x, y: _divided(xp, x, y)[0],
        "whole",
    ),
    Function(
        "%",
        "x y",
        "y == 0 || y == -1 ? 0 : x % y + (x % y != 0 && (x ^ y) < 0 ? y : 0)",
        lambda xp, x, y: _divided(xp, x, y)[1],
        "whole",
    ),
    Function("bit_and", "x y", "x & y", lambda xp, x, y: x & y, "whole"),
    Function("bit_or", "x y", "x | y", lambda xp, x, y: x | y, "whole"),
    Function(
        "shift_left",
        "x n",
        "n >= 0 && n < 8 * sizeof(T) ? T(u64(x) << n) : 0",
        lambda xp, x, n: _shift(xp, x, n, left=True),
        "whole",
    ),
    Function(
        "shift_right",
        "x n",
        "x >> (n >= 0 && n < 8 * sizeof(T) ? n : 8 * sizeof(T) - 1)",
        lambda xp, x, n: _shift(xp, x, n, left=False),
        "whole",
    ),
    Function(
        "sign",
        "x",
        "x > 0 ? T(1) : x < 0 ? T(-1) : x",
        lambda xp, x: xp.where(x > 0, 1, xp.where(x < 0, -1, x)),
        "any",
        selects=True,
    ),
    Function("neg", "x", "-x", lambda xp, x: -x, "any", selects=True),
    Function("where", "c x y", "c != 0 ? x : y", lambda xp, c, x, y: xp.where(c != 0, x, y), "any", selects=True),
    Function("abs", "x", "magnitude(x)", lambda xp, x: xp.abs(x), "any", selects=True),
    Function("square", "x", "x * x", lambda xp, x: x * x, "any", 1),
    Function("max", "x y", "maximum(x, y)", lambda xp, x, y: xp.maximum(x, y), "any", selects=True),
    Function("min", "x y", "minimum(x, y)", lambda xp, x, y: xp.minimum(x, y), "any", selects=True),
    Function("fmax", "x y", "x > y || y != y ? x : y", lambda xp, x, y: xp.fmax(x, y), "any", selects=True),
    Function("fmin", "x y", "x < y || y != y ? x : y", lambda xp, x, y: xp.fmin(x, y), "any", selects=True),
    Function(
        "clamp",
        "x lo hi",
        "minimum(maximum(x, lo), hi)",
        lambda xp, x, lo, hi: xp.minimum(xp.maximum(x, lo), hi),
        "any",
        selects=True,
    ),
    Function("relu", "x", "maximum(x, T(0))", lambda xp, x: xp.maximum(x, 0), "any", selects=True),
    Function("round", "x", "math_rint(x)", lambda xp, x: xp.rint(x), "rounding"),
    Function("trunc", "x", "math_trunc(x)", lambda xp, x: xp.trunc(x), "rounding"),
    Function("floor", "x", "math_floor(x)", lambda xp, x: xp.floor(x), "rounding"),
    Function("ceil", "x", "-math_floor(-x)", lambda xp, x: xp.ceil(x), "rounding"),
    Function("sqrt", "x", "math_sqrt(x)", lambda xp, x: xp.sqrt(x), roundoffs=2),
    Function("rsqrt", "x", "math_rsqrt(x)", lambda xp, x: 1 / xp.sqrt(x), roundoffs=4),
    Function("exp", "x", "math_exp(x)", lambda xp, x: xp.exp(x), roundoffs=8),
    Function("exp2", "x", "math_exp2(x)", lambda xp, x: xp.exp2(x), roundoffs=8),
    Function("expm1", "x", "math_expm1(x)", lambda xp, x: xp.expm1(x), roundoffs=8),
    Function("log", "x", "math_log(x)", lambda xp, x: xp.log(x), roundoffs=8),
    Function("log2", "x", "math_log2(x)", lambda xp, x: xp.log2(x), roundoffs=8),
    Function("log1p", "x", "math_log1p(x)", lambda xp, x: xp.log1p(x), roundoffs=8),
    Function("pow", "x y", "math_pow(x, y)", lambda xp, x, y: xp.power(x, y), roundoffs=16),
    Function("sin", "x", "math_sin(x)", lambda xp, x: xp.sin(x), roundoffs=8),
    Function("cos", "x", "math_cos(x)", lambda xp, x: xp.cos(x), roundoffs=8),
    Function("tanh", "x", "math_tanh(x)", lambda xp, x: xp.tanh(x), roundoffs=8),
    Function("erf", "x", "math_erf(x)", _erf, roundoffs=8),
    Function("logistic", "x", "fast_reciprocal(1 + fast_exp(-x))", _logistic, roundoffs=12),
    Function("sigmoid", "x", "op_logistic(x)", _logistic, roundoffs=12),
    Function("silu", "x", "x * op_logistic(x)", lambda xp, x: x * _logistic(xp, x), roundoffs=14),
    Function(
        "swish", "x a", "x * op_logistic(a * x)", lambda xp, x, a: x * _logistic(xp, a * x), roundoffs=14, defaults=(1,)
    ),
    Function(
        "leaky_relu", "x a", "x > 0 ? x : a * x", lambda xp, x, a: xp.where(x > 0, x, a * x), "any", 1, defaults=(0.01,)
    ),
    Function(
        "elu",
        "x a",
        "x > 0 ? x : a * math_expm1(x)",
        lambda xp, x, a: xp.where(x > 0, x, a * xp.expm1(x)),
        roundoffs=10,
        defaults=(1,),
    ),
    Function(
        "soft_relu",
        "x a",
        "(maximum(a * x, T(0)) + math_log1p(math_exp(-magnitude(a * x)))) / a",
        lambda xp, x, a: xp.logaddexp(a * x, 0) / a,
        roundoffs=24,
        defaults=(1,),
    ),
    Function(
        "mish",
        "x",
        "x * math_tanh(op_soft_relu(x, T(1)))",
        lambda xp, x: x * xp.tanh(xp.logaddexp(x, 0)),
        roundoffs=32,
    ),
    Function(
        "hardsigmoid",
        "x a b",
        "op_clamp(a * x + b, T(0), T(1))",
        lambda xp, x, a, b: xp.clip(a * x + b, 0, 1),
        roundoffs=2,
        defaults=(1 / 6, 0.5),
    ),
    Function(
        "hardswish",
        "x a b",
        "x * op_hardsigmoid(x, a, b)",
        lambda xp, x, a, b: x * xp.clip(a * x + b, 0, 1),
        roundoffs=3,
        defaults=(1 / 6, 0.5),
    ),
    Function(
        "gelu_erf",
        "x",
        "x * normal_cdf(x)",
        lambda xp, x: 0.5 * x * (1 + _erf(xp, x / math.sqrt(2))),
        roundoffs=8,
        cancels=lambda xp, x: xp.abs(x),
    ),
    # (1 + tanh z) / 2 is logistic(2 z), which is cheaper and does not cancel.
    Function(
        "gelu_tanh",
        "x",
        "x * op_logistic(x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x))",
        lambda xp, x: x * _logistic(xp, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
        roundoffs=16,
    ),
)
FUNCTIONS = {row.name: row for row in _ROWS}


@dataclass(frozen=True)
class Reduction:
    name: str
    # "float": integers are converted first. "any": integers stay integers. "index": the result is a position.
    kind: Literal["float", "any", "index"]
    keeps_dims: bool = False


REDUCTIONS = {
    row.name: row
    for row in (
        *(Reduction(name, "any") for name in ("sum", "min", "max", "amax", "nansum", "nanmin", "nanmax", "nanamax")),
        *(Reduction(name, "float") for name in ("mean", "var", "norm2", "logsumexp")),
        *(Reduction(f"{nan}arg{op}", "index") for nan in ("", "nan") for op in ("min", "max", "amax")),
        *(Reduction(name, "float", keeps_dims=True) for name in ("softmax", "log_softmax")),
    )
}
