"""Checked expressions: a graph whose nodes know their type and dimensions.

Equal nodes are one object, however they were made, so nodes compare by identity. Every conversion is an explicit
`Cast`. `model/build.py` works out a new node's type and dimensions, and `rewrite` applies a rule to a whole graph.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from kgen.symbolic import Int, var
from kgen.tables.dtypes import DType
from kgen.tables.functions import JOIN, Function, Reduction

Dims = tuple[str, ...]

_NODES: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


class _Shared(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = super().__call__(*args, **kwargs)
        # Numbers go by their text, so that 0.0 and -0.0 stay apart, and NaN equals itself.
        key = (cls, *(repr(x) if isinstance(x, float | int) else x for x in vars(node).values()))
        vars(node)["depth"] = 1 + max((arg.depth for arg in node.args), default=0)
        with _LOCK:
            return _NODES.setdefault(key, node)


class _Operation(metaclass=_Shared):
    depth: int  # of the longest chain of nodes that ends here


@dataclass(frozen=True, eq=False, repr=False)
class Node(_Operation):
    dtype: DType
    dims: Dims
    args: tuple[Node, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        """Without its arguments, which written out as a tree may be exponentially long."""
        return f"<{type(self).__name__} {self.dtype}[{', '.join(self.dims)}]>"


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    value: int | float


@dataclass(frozen=True, eq=False, repr=False)
class Param(Node):
    """A run-time scalar."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Extent(Node):
    """A number that follows from the sizes."""

    value: Int


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    """The position along its dimensions, counted row-major."""


@dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    """An input, or an output's previous value. `dims` name the tensor's declared dimensions, one for one."""

    tensor: str


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    function: Function


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Node):
    wraps: bool = False  # keep an integer's low bits, and do not saturate


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Node):
    """The first argument at the positions that the others give, or 0 where one of those is outside its dimension."""

    picked: Dims  # the first argument's dimension, for each position

    @property
    def positions(self) -> dict[str, Node]:
        return dict(zip(self.picked, self.args[1:], strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """Its arguments one after the other, along the dimension `to`."""

    parts: Dims  # each argument's own dimension
    to: str


@dataclass(frozen=True)
class Geometry:
    """The variables that hold one window's geometry. No name of a user's has a dot."""

    stride: Int
    dilation: Int
    pad_before: Int
    pad_after: Int


def shared_geometry(axis: int) -> Geometry:
    """What `size` lines and calls set, for every window that has no geometry of its own."""
    return Geometry(*(var(f"{field.name}.{axis}") for field in fields(Geometry)))


@dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution: image = convolved * stride + tap * dilation - padding."""

    image: str
    tap: str
    convolved: str
    geometry: Geometry

    @property
    def convolved_extent(self) -> Int:
        axis = self.geometry
        reach = (var(self.tap) - 1) * axis.dilation + 1
        return (var(self.image) + axis.pad_before + axis.pad_after - reach) // axis.stride + 1


@dataclass(frozen=True, eq=False, repr=False)
class Unfold(Node):
    """The windows that a convolution would read of the first argument. The second fills the padding."""

    windows: tuple[Window, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Collective(Node):
    """A value that takes many elements of its arguments to work out. Regions form around these."""

    over: Dims

    @property
    def space(self) -> Dims:
        """All the dimensions of its arguments."""
        return tuple(dict.fromkeys(dim for arg in self.args for dim in arg.dims))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Collective):
    """Of a value in the accumulator's type, and perhaps a bool that says which of its elements are members.

    An index counts row-major through `over`, as written.
    """

    reduction: Reduction


@dataclass(frozen=True, eq=False, repr=False)
class Segment(Collective):
    """For each position along `to`, the first of some ends that lies beyond it, or else their count."""

    to: str
    outer: Dims = ()  # the positions count row-major through these as well


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Collective):
    """Rows, counted row-major through `over`, in a stable order by their place along `to`. Those outside it come last.

    It gives where each sorted row came from along one of `over`, or where each row went, or each group's end.
    No kernel is written with it: `normal/routing.py` brings it in.
    """

    to: str
    gives: Literal["sources", "places", "ends"]
    along: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Collective):
    """Running sums, row-major through `over`."""


@dataclass(frozen=True, eq=False, repr=False)
class Top(Collective):
    """The largest elements along `to`, falling, or else their positions, row-major through `over`."""

    to: str
    gives_positions: bool


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Collective):
    """Values, each sent to its position along `to`. With a third argument they replace its elements; else they add."""

    to: str

    @property
    def base(self) -> Node | None:
        return self.args[2] if len(self.args) > 2 else None


@dataclass(frozen=True, eq=False, repr=False)
class Product(Collective):
    """A matmul or a convolution. Its arguments keep their own types, and it has the accumulator's.

    `over` are the summed dimensions that both arguments have.
    """

    kind: str  # matmul, conv, conv_bwd_data or conv_bwd_weight
    windows: tuple[Window, ...] = ()

    def terms(self, sizes: Mapping[str, int]) -> int:
        """The most terms in one sum."""
        slid = (w.convolved if self.kind == "conv_bwd_weight" else w.tap for w in self.windows)
        return math.prod(sizes[dim] for dim in (*self.over, *slid))


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Each node once, arguments first. A node that `stop` accepts is listed, and not entered."""
    seen: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, entered = pending.pop()
        if entered:
            seen[node] = None
        elif node not in seen:
            pending.append((node, True))
            if node.args and not stop(node):
                pending += [(arg, False) for arg in reversed(node.args)]
    return list(seen)


def up_to_collectives(roots: Iterable[Node]) -> list[Node]:
    """What some values follow from, as far back as the nearest collectives, which are listed too."""
    return walk(roots, stop=lambda node: isinstance(node, Collective))


def rewrite(
    roots: Iterable[Node], rule: Callable[[Node], Node] = lambda node: node, known: Mapping[Node, Node] | None = None
) -> tuple[Node, ...]:
    """Rebuild a graph from its leaves up. `rule` gets each node with its new arguments; `known` are simply replaced."""
    roots, rebuilt = list(roots), dict(known or {})
    for node in walk(roots, stop=rebuilt.__contains__):
        if node not in rebuilt:
            args = tuple(rebuilt[arg] for arg in node.args)
            rebuilt[node] = rule(node if args == node.args else replace(node, args=args))
    return tuple(rebuilt[root] for root in roots)


def is_join(node: Node) -> bool:
    return isinstance(node, Apply) and node.function is JOIN


def uncast(node: Node) -> Node:
    """The node beneath any casts that lose nothing."""
    while isinstance(node, Cast) and node.dtype.holds(node.args[0].dtype):
        node = node.args[0]
    return node
