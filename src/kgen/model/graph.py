"""Checked expressions: a graph whose nodes know their type and dimensions.

Equal nodes are one object, so nodes compare by identity. Every conversion is an explicit `Cast`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from kgen.tables.dtypes import DType
from kgen.tables.functions import Function, Reduction


@dataclass(frozen=True, eq=False)
class Node:
    dtype: DType
    dims: tuple[str, ...]
    args: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Const(Node):
    value: int | float


@dataclass(frozen=True, eq=False)
class Param(Node):
    """A run-time scalar."""

    name: str


@dataclass(frozen=True, eq=False)
class Load(Node):
    """An input, or an output's previous value. `dims` name the tensor's declared dimensions, one for one."""

    tensor: str


@dataclass(frozen=True, eq=False)
class Apply(Node):
    function: Function


@dataclass(frozen=True, eq=False)
class Cast(Node):
    wraps: bool = False  # keep an integer's low bits, and do not saturate


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Its argument has the accumulator's type. An index counts row-major through `over`, as written."""

    reduction: Reduction
    over: tuple[str, ...]


@dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution: image = convolved * stride + tap * dilation - padding."""

    image: str
    tap: str
    convolved: str


@dataclass(frozen=True, eq=False)
class Product(Node):
    """A matmul or a convolution. Its arguments keep their own types, and it has the accumulator's."""

    kind: str  # matmul, conv, conv_bwd_data or conv_bwd_weight
    over: tuple[str, ...]  # the summed dimensions that both arguments have
    windows: tuple[Window, ...] = ()

    def terms(self, sizes: Mapping[str, int]) -> int:
        """The most terms in one sum."""
        slid = (w.convolved if self.kind == "conv_bwd_weight" else w.tap for w in self.windows)
        return math.prod(sizes[dim] for dim in (*self.over, *slid))


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Each node once, arguments first. A node that `stop` accepts is listed, and not entered."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in () if stop(node) else node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def uncast(node: Node) -> Node:
    """The node beneath any casts that lose nothing."""
    while isinstance(node, Cast) and node.dtype.holds(node.args[0].dtype):
        node = node.args[0]
    return node
