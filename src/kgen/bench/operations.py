"""PyTorch's call for each cast, elementwise function and reduction."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from kgen.model.graph import Reduce
from kgen.tables.dtypes import BOOL, DType
from kgen.tables.functions import Function


def torch_dtype(dtype: DType) -> Any:
    """PyTorch does no arithmetic on fp4, which f16 holds."""
    return torch.float16 if dtype.is_packed and dtype.is_float else getattr(torch, dtype.numpy)


def convert(tensor: Any, dtype: DType, wraps: bool = False) -> Any:
    """As kgen converts. PyTorch's own cast truncates, and does not saturate."""
    wanted = torch_dtype(dtype)
    if tensor.dtype == wanted or wraps or dtype == BOOL or (dtype.is_float and not dtype.saturates):
        return tensor.to(wanted)
    if tensor.is_floating_point():
        tensor = tensor.half() if tensor.itemsize == 1 else tensor
        if dtype.bits <= 8:
            tensor = tensor.clamp(dtype.lowest, dtype.largest)
        return (tensor if dtype.is_float else tensor.round()).to(wanted)
    narrows = tensor.itemsize >= dtype.bytes and tensor.dtype != torch.bool
    if narrows and tensor.itemsize == 1:
        tensor = tensor.short()
    return (tensor.clamp(dtype.lowest, dtype.largest) if narrows else tensor).to(wanted)


def _bound(tensors: Callable[..., Any], side: str) -> Callable[..., Any]:
    def call(x: Any, y: Any) -> Any:
        if torch.is_tensor(x) and torch.is_tensor(y):
            return tensors(x, y)
        return x.clamp(**{side: y}) if torch.is_tensor(x) else y.clamp(**{side: x})

    return call


_maximum, _minimum = _bound(torch.maximum, "min"), _bound(torch.minimum, "max")


def _numbers(*args: Any) -> bool:
    return not any(map(torch.is_tensor, args))


def _truth(x: Any) -> Any:
    return x.bool() if torch.is_tensor(x) else bool(x)


def _hardsigmoid(x: Any, a: Any, b: Any) -> Any:
    return functional.hardsigmoid(x) if _is_usual_slope(a, b) else (a * x + b).clamp(0, 1)


def _is_usual_slope(a: Any, b: Any) -> bool:
    return _numbers(a, b) and math.isclose(a, 1 / 6, rel_tol=1e-6) and b == 0.5


_CALLS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "pow": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda x, y: _truth(x) & _truth(y),
    "or": lambda x, y: _truth(x) | _truth(y),
    "not": torch.logical_not,
    "//": operator.floordiv,
    "%": operator.mod,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "max": _maximum,
    "min": _minimum,
    "fmax": _bound(torch.fmax, "min"),
    "fmin": _bound(torch.fmin, "max"),
    "clamp": lambda x, lo, hi: x.clamp(lo, hi) if _numbers(lo, hi) else _minimum(_maximum(x, lo), hi),
    "logistic": torch.sigmoid,
    "silu": functional.silu,
    "mish": functional.mish,
    "swish": lambda x, a: functional.silu(x) if _numbers(a) and a == 1 else x * torch.sigmoid(a * x),
    "leaky_relu": lambda x, a: (
        functional.leaky_relu(x, a) if _numbers(a) and x.is_floating_point() else torch.where(x > 0, x, a * x)
    ),
    "elu": lambda x, a: functional.elu(x, a) if _numbers(a) else torch.where(x > 0, x, a * x.expm1()),
    "soft_relu": lambda x, a: functional.softplus(x, a) if _numbers(a) else functional.softplus(a * x) / a,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x, a, b: functional.hardswish(x) if _is_usual_slope(a, b) else x * _hardsigmoid(x, a, b),
    "gelu_erf": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def apply(function: Function, args: Sequence[Any]) -> Any:
    """`args` are tensors and numbers. A function with no row above has the same name in PyTorch."""
    call = _CALLS.get(function.name) or getattr(torch, function.name, None)
    if call is None:
        raise NotImplementedError(f"PyTorch has no {function.name}")
    # PyTorch stores fp8, and does no arithmetic in it.
    args = [x.half() if torch.is_tensor(x) and x.is_floating_point() and x.itemsize == 1 else x for x in args]
    # It refuses a bound that the tensor's type cannot hold, such as f32's largest value beside f16 data.
    floats = [x.dtype for x in args if torch.is_tensor(x) and x.is_floating_point()]
    limit = max((torch.finfo(dtype).max for dtype in floats), default=math.inf)
    return call(*(x * math.inf if _numbers(x) and abs(x) > limit else x for x in args))


def reduce(node: Reduce, x: Any, axes: list[int], wide: bool) -> Any:
    """`wide` asks for the result in the accumulator's type, where PyTorch would round it to the data's."""
    name = node.reduction.name
    x = x.half() if x.is_floating_point() and x.itemsize == 1 else x
    dtype = torch_dtype(node.args[0].dtype) if wide or not x.is_floating_point() else None
    if name in ("sum", "nansum", "mean"):
        return getattr(torch, name)(x, axes, dtype=dtype)
    if name == "norm2" or (name == "amax" and x.is_floating_point()):
        return torch.linalg.vector_norm(x, 2 if name == "norm2" else math.inf, axes, dtype=dtype)
    if name == "logsumexp":
        return torch.logsumexp(x.to(dtype or x.dtype), axes)
    if name == "var":
        return torch.var(x.to(dtype or x.dtype), axes, correction=0)
    if node.reduction.keeps_dims:
        if len(axes) == 1:
            return getattr(torch, name)(x, axes[0], dtype=dtype)
        axes = sorted(axes)
        rows, together = _joined(x, axes)
        result = getattr(torch, name)(rows, together[0], dtype=dtype)
        return result.unflatten(together[0], [x.shape[axis] for axis in axes]).movedim(together, axes)
    x = x.abs() if name.endswith("amax") else x
    least = name.endswith("min")
    if name.startswith("nan") and x.is_floating_point():
        x = x.nan_to_num(math.inf if least else -math.inf, math.inf, -math.inf)
    if node.reduction.kind != "index":
        return (torch.amin if least else torch.amax)(x, axes)
    rows, together = _joined(x, axes)
    return (torch.argmin if least else torch.argmax)(rows, together[0])


def _joined(x: Any, axes: list[int]) -> tuple[Any, list[int]]:
    """The tensor with these axes made into one, and the places that they were first moved to."""
    together = list(range(max(axes) + 1 - len(axes), max(axes) + 1))
    return x.movedim(axes, together).flatten(together[0], together[-1]), together
