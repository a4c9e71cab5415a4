"""Evaluates a kernel's graph as a PyTorch user would write it: one call for each operation, in the data's own type."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from kgen.bench.operations import apply, convert, reduce, torch_dtype
from kgen.model import build
from kgen.model.graph import Apply, Cast, Const, Extent, Index, Load, Node, Param, Product, Reduce, Top
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import F32, S64
from kgen.tables.numbers import round_to

Dims = tuple[str, ...]
Fact = TypeVar("Fact")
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

    def expanded(self, dims: Dims, eager: "Eager") -> Any:
        """As `aligned`, and repeated along the names that it lacks."""
        return self.aligned(dims).expand(eager.shape(dims))


def arguments(node: Node) -> tuple[Node, ...]:
    """The graph converts the condition of a `where` to the values' type. PyTorch wants it as it was."""
    is_choice = isinstance(node, Apply) and node.function.name == "where" and isinstance(node.args[0], Cast)
    return (node.args[0].args[0], *node.args[1:]) if is_choice else node.args


# Computes a node, and perhaps several beneath it, by one library call. None if the node is not of its kind.
Rule = Callable[["Eager", Node], Named | None]


class Eager:
    """One evaluation. `calls` collects the names of the library calls that the rules made.

    `memory` is shared by a peer's evaluations. It holds what a user would work out once: tables that follow from
    positions alone, and facts about the timed data. With `fuses`, a compiler will make masks and positions for free.
    """

    def __init__(
        self,
        program: Program,
        sizes: Values,
        scalars: Scalars,
        tensors: Tensors,
        rules: Sequence[Rule],
        memory: dict[Hashable, Any] | None = None,
        fuses: bool = False,
    ) -> None:
        self._memory, self._fuses = memory, fuses
        self.device = next(iter(tensors.values())).device
        # Whether sums are wanted in the accumulator's type, where PyTorch would round them to the data's.
        self.is_wide = all(tensor.dtype.bits >= 32 for tensor in program.outputs)
        self.in_place: set[Node] = set()  # the values that have been written to their outputs
        self._constants: dict[Node, bool] = {}
        self.program, self.sizes, self._scalars, self._tensors, self._rules = program, sizes, scalars, tensors, rules
        self.known: dict[Node, Named] = {}
        self.calls: list[str] = []
        self._numbers: dict[Node, float | None] = {}

    def extent(self, dims: Dims) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def shape(self, dims: Dims) -> list[int]:
        return [self.sizes[dim] for dim in dims]

    def layout(self, node: Node) -> Dims:
        """The order in which to lay a value out: that of an output with its dimensions, if there is one."""
        return next((tensor.dims for tensor in self.program.outputs if set(tensor.dims) == set(node.dims)), node.dims)

    def remembered(self, key: Hashable, work_out: Callable[..., Fact], *arguments: Any) -> Fact:
        memory = {} if self._memory is None else self._memory
        if key not in memory:
            memory[key] = work_out(*arguments)
        fact: Fact = memory[key]
        return fact

    def is_constant(self, node: Node) -> bool:
        if node not in self._constants:
            is_local = isinstance(node, Apply | Cast | Index) and all(map(self.is_constant, node.args))
            self._constants[node] = is_local or self.number(node) is not None
        return self._constants[node]

    def positions(self, dim: str) -> Named:
        return self.value(build.index(dim))

    def on_images(self, node: Node, renamed: Mapping[str, str], call: Callable[[Any], Any]) -> Named:
        """`call` gets the value as [batch, channels, *spatial], in the order in which it lies in memory."""
        x = self.laid_out(node)
        start = max(map(x.dims.index, renamed))
        batch, channels = tuple(dim for dim in x.dims[:start] if dim not in renamed), x.dims[start + 1 :]
        spatial, new = tuple(renamed), tuple(renamed.values())
        if channels:
            shape = [self.extent(batch), *self.shape(spatial), self.extent(channels)]
            result = call(x.aligned(batch + spatial + channels).reshape(shape).movedim(-1, 1)).movedim(1, -1)
        else:
            result = call(x.aligned(batch + spatial).reshape(self.extent(batch[:-1]), -1, *self.shape(spatial)))
        return Named(result.reshape(self.shape(batch + new + channels)), batch + new + channels)

    def laid_out(self, node: Node) -> Named:
        """The value, with its dimensions in the order in which they lie in memory."""
        x = self.value(node)
        if isinstance(self.simplified(node), Load):
            return x
        dims = tuple(sorted(x.dims, key=lambda dim: -x.tensor.stride(x.dims.index(dim))))
        return Named(x.aligned(dims), dims)

    def number(self, node: Node) -> float | None:
        """The node's value, if the host knows it."""
        if node not in self._numbers:
            value = self._number(node)
            self._numbers[node] = value if value is None or node.dtype.is_float else int(value)
        return self._numbers[node]

    def _number(self, node: Node) -> float | None:
        if isinstance(node, Const | Param):
            return node.value if isinstance(node, Const) else self._scalars[node.name]
        if isinstance(node, Extent):
            return node.value(self.sizes)
        if isinstance(node, Load):
            return self._scalars.get(node.tensor)
        if isinstance(node, Apply) and (chosen := self.simplified(node)) is not node:
            return self.number(chosen)
        if node.dims or not isinstance(node, Apply | Cast) or any(self.number(arg) is None for arg in node.args):
            return None
        args = [np.array(self.number(arg), float if arg.dtype.is_float else np.int64) for arg in node.args]
        if isinstance(node, Cast):
            return float(round_to(np, args[0].astype(float), node.dtype, node.wraps))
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
        if node not in self.known and self._is_table(node):
            alone = Eager(self.program, self.sizes, self._scalars, self._tensors, ())
            self.known[node] = self.remembered(node, alone.value, node)
        if node not in self.known:
            answers = (rule(self, node) for rule in self._rules)
            self.known[node] = next(filter(None, answers), None) or self._compute(node)
        return self.known[node]

    def _is_table(self, node: Node) -> bool:
        is_kept = self._memory is not None and (node.dtype.is_float or not self._fuses)
        return is_kept and bool(node.dims) and self.is_constant(node)

    def operand(self, node: Node, dims: Dims) -> Any:
        number = self.number(node)
        return self.value(node).aligned(dims) if number is None else number

    def _compute(self, node: Node) -> Named:
        if (number := self.number(node)) is not None:
            return Named(torch.full((), number, dtype=torch_dtype(node.dtype), device=self.device), ())
        match node:
            case Load():
                return Named(self._tensors[node.tensor], node.dims)
            case Index():
                return Named(
                    torch.arange(self.extent(node.dims), device=self.device).view(self.shape(node.dims)), node.dims
                )
            case Cast():
                inner = self.value(node.args[0])
                return Named(convert(inner.tensor, node.dtype, node.wraps), inner.dims)
            case Apply():
                return Named(apply(node.function, [self.operand(x, node.dims) for x in arguments(node)]), node.dims)
            case Reduce():
                inner = self.value(node.args[0])
                axes = [inner.dims.index(dim) for dim in node.over]
                kept = tuple(dim for dim in inner.dims if dim in node.dims)
                return Named(reduce(node, inner.tensor, axes, self.is_wide), kept)
        raise NotImplementedError(f"PyTorch has no call for {type(node).__name__}")

    def output(self, node: Node, dims: Dims) -> Any:
        """The node's value in memory of its own, laid out as `dims` says. Nothing is copied that need not be."""
        dtype, node = torch_dtype(node.dtype), self.simplified(node)
        if isinstance(node, Cast) and node.dtype.is_float and not node.dtype.saturates:
            node = self.simplified(node.args[0])
        tensor = self.value(node).expanded(dims, self)
        if node in self.in_place:
            return tensor
        if isinstance(node, Top) and node.gives_positions:
            dtype = torch_dtype(S64)  # as PyTorch's users keep them
        storage = tensor.untyped_storage()
        is_view = any(storage is x.untyped_storage() for x in self._tensors.values())
        is_input = isinstance(node, Load) or (is_view and not isinstance(node, Apply | Product))
        if is_input or self._is_table(node) or not tensor.is_contiguous() or tensor.dtype != dtype:
            return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return tensor
