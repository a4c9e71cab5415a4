"""Evaluates a kernel's graph as a PyTorch user would write it: one call for each operation, in the data's own type."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kgen.bench.operations import apply, convert, reduce, torch_dtype
from kgen.model.graph import Apply, Cast, Const, Load, Node, Param, Product, Reduce
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import F32
from kgen.tables.numbers import round_to

Dims = tuple[str, ...]
Tensors = Mapping[str, Any]  # PyTorch's, with an axis for each declared dimension


@dataclass(frozen=True)
class Named:
    """A tensor whose axes have names."""

    tensor: Any
    dims: Dims

    def aligned(self, dims: Dims) -> Any:
        """A view with its axes in this order, and an axis of length 1 for each name that it lacks."""
        if dims == self.dims or not self.dims:
            return self.tensor
        turned = self.tensor.permute([self.dims.index(dim) for dim in dims if dim in self.dims])
        return turned[tuple(slice(None) if dim in self.dims else None for dim in dims)]


# Computes a node, and perhaps several beneath it, by one library call. None if the node is not of its kind.
Rule = Callable[["Eager", Node], Named | None]


class Eager:
    """One evaluation. `calls` collects the names of the library calls that the rules made."""

    def __init__(
        self, program: Program, sizes: Values, scalars: Scalars, tensors: Tensors, rules: Sequence[Rule]
    ) -> None:
        self.program, self.sizes, self._scalars, self._tensors, self._rules = program, sizes, scalars, tensors, rules
        self.known: dict[Node, Named] = {}
        self.calls: list[str] = []
        self._numbers: dict[Node, float | None] = {}

    def extent(self, dims: Dims) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def shape(self, dims: Dims) -> list[int]:
        return [self.sizes[dim] for dim in dims]

    def number(self, node: Node) -> float | None:
        """The node's value, if the host knows it."""
        if node not in self._numbers:
            value = self._number(node)
            self._numbers[node] = value if value is None or node.dtype.is_float else int(value)
        return self._numbers[node]

    def _number(self, node: Node) -> float | None:
        if isinstance(node, Const | Param):
            return node.value if isinstance(node, Const) else self._scalars[node.name]
        if isinstance(node, Load):
            return self._scalars.get(node.tensor)
        if isinstance(node, Apply) and (chosen := self.simplified(node)) is not node:
            return self.number(chosen)
        if node.dims or not isinstance(node, Apply | Cast) or any(self.number(arg) is None for arg in node.args):
            return None
        args = [np.array(self.number(arg), float) for arg in node.args]
        if isinstance(node, Cast):
            return float(round_to(np, args[0], node.dtype, node.wraps))
        return float(node.function.reference(np, *args))

    def simplified(self, node: Node) -> Node:
        """The node beneath any widening of floats, and any step that these scalars make idle."""
        if isinstance(node, Cast) and node.args[0].dtype.is_float and node.dtype.holds(node.args[0].dtype):
            return node if node.dtype.bits == 64 else self.simplified(node.args[0])
        if isinstance(node, Cast) and isinstance(node.args[0], Product) and node.dtype == F32:
            return node.args[0]  # PyTorch makes even an integer product in floats
        if not isinstance(node, Apply):
            return node
        name, numbers = node.function.name, [self.number(arg) for arg in node.args]
        if name == "where" and numbers[0] is not None:
            return self.simplified(node.args[1 if numbers[0] else 2])
        idle = {"+": 0, "-": 0, "*": 1, "/": 1}.get(name, math.nan)
        if numbers[-1] == idle:
            return self.simplified(node.args[0])
        return self.simplified(node.args[1]) if numbers[0] == idle and name in ("+", "*") else node

    def operands(self, node: Node, function: str) -> list[Node]:
        """The node's arguments if it applies this function, else nothing."""
        node = self.simplified(node)
        applies = isinstance(node, Apply) and node.function.name == function
        return [self.simplified(arg) for arg in node.args] if applies else []

    def flattened(self, node: Node, operator: str) -> list[Node]:
        """The terms of a sum, or the factors of a product."""
        parts = [part for arg in self.operands(node, operator) for part in self.flattened(arg, operator)]
        return parts or [self.simplified(node)]

    def value(self, node: Node) -> Named:
        node = self.simplified(node)
        if node not in self.known:
            answers = (rule(self, node) for rule in self._rules)
            self.known[node] = next(filter(None, answers), None) or self._compute(node)
        return self.known[node]

    def operand(self, node: Node, dims: Dims) -> Any:
        number = self.number(node)
        return self.value(node).aligned(dims) if number is None else number

    def _compute(self, node: Node) -> Named:
        if (number := self.number(node)) is not None:
            device = next(iter(self._tensors.values())).device
            return Named(torch.full((), number, dtype=torch_dtype(node.dtype), device=device), ())
        match node:
            case Load():
                return Named(self._tensors[node.tensor], node.dims)
            case Cast():
                inner = self.value(node.args[0])
                return Named(convert(inner.tensor, node.dtype, node.wraps), inner.dims)
            case Apply():
                return Named(apply(node.function, [self.operand(arg, node.dims) for arg in node.args]), node.dims)
            case Reduce():
                inner = self.value(node.args[0])
                axes = [inner.dims.index(dim) for dim in node.over]
                kept = tuple(dim for dim in inner.dims if dim in node.dims)
                wide = all(tensor.dtype.bits >= 32 for tensor in self.program.outputs)
                return Named(reduce(node, inner.tensor, axes, wide), kept)
        raise NotImplementedError(f"PyTorch has no call for {type(node).__name__}")

    def output(self, node: Node, dims: Dims) -> Any:
        """The node's value in memory of its own, laid out as `dims` says. Nothing is copied that need not be."""
        dtype, node = torch_dtype(node.dtype), self.simplified(node)
        if isinstance(node, Cast) and node.dtype.is_float and not node.dtype.saturates:
            node = self.simplified(node.args[0])
        tensor = self.value(node).aligned(dims).expand(self.shape(dims))
        if isinstance(node, Load) or not tensor.is_contiguous() or tensor.dtype != dtype:
            return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return tensor
