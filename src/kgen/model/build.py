"""The one way to make a node: these work out its type and its dimensions, and convert its arguments.

They check nothing, so a caller that has a user's input checks it first.
"""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from kgen.model.graph import (
    Apply,
    Cast,
    Concat,
    Const,
    Dims,
    Extent,
    Index,
    Node,
    Pick,
    Product,
    Reduce,
    Scan,
    Scatter,
    Segment,
    Sort,
    Top,
    Unfold,
    Window,
    rewrite,
    walk,
)
from kgen.symbolic import Int, var
from kgen.tables.dtypes import BOOL, F32, F64, S32, S64, DType, promote
from kgen.tables.functions import FUNCTIONS, REDUCTIONS, Function

# The type of a float that only literals and integers have entered. It settles when it meets another type: as f64 if
# that has 64 bits, and else as f32. No finished graph has it, since every output is converted to its own type.
_UNSETTLED = replace(F32, name="float")


def literal(value: int | float) -> Node:
    """It keeps all its digits until it meets a type."""
    whole = next((t for t in (S32, S64) if isinstance(value, int) and t.lowest <= value <= t.largest), None)
    return Const(whole or _UNSETTLED, (), (), value if whole else float(value))


def constant(value: int | float, dtype: DType) -> Node:
    """Of a type that arithmetic is done in."""
    return Const(dtype, (), (), _nearest_f32(value) if dtype == F32 else float(value) if dtype.is_float else int(value))


def _nearest_f32(value: float) -> float:
    if abs(value) > F32.largest * (1 + F32.roundoff / 2):
        return math.copysign(math.inf, value)
    return float(struct.unpack("f", struct.pack("f", value))[0])


def index(*dims: str, dtype: DType = S64) -> Node:
    return Index(dtype, dims, ())


def extent(value: Int, dtype: DType = S64) -> Node:
    return Extent(dtype, (), (), value)


def cast(node: Node, dtype: DType, wraps: bool = False) -> Node:
    if node.dtype == _UNSETTLED != dtype:
        # A lone literal is rounded just once, whatever it becomes.
        in_f64 = dtype.bits == 64 or (isinstance(node, Const) and dtype not in (F32, BOOL))
        node = _settled(node, F64 if in_f64 else F32)
    if isinstance(node, Const) and dtype in (F32, F64, _UNSETTLED):
        return constant(node.value, dtype)
    return node if node.dtype == dtype else Cast(dtype, node.dims, (node,), wraps)


def _settled(root: Node, dtype: DType) -> Node:
    def settle(node: Node) -> Node:
        return constant(node.value, dtype) if isinstance(node, Const) else replace(node, dtype=dtype)

    firm = {node: node for node in walk([root], stop=lambda x: x.dtype != _UNSETTLED) if node.dtype != _UNSETTLED}
    return rewrite([root], settle, firm)[0]


def _common_type(nodes: Iterable[Node], as_float: bool = False) -> DType:
    """The type that arithmetic on these values is done in."""
    dtypes = [node.dtype for node in nodes]
    firm = [dtype for dtype in dtypes if dtype != _UNSETTLED]
    if not any(dtype.is_float for dtype in firm) and (as_float or len(firm) < len(dtypes)):
        return _UNSETTLED
    return promote(*firm)


def _alike(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Values that are only moved keep their type if they all have the same."""
    same = len({node.dtype for node in nodes}) == 1 and not nodes[0].dtype.is_packed
    return tuple(nodes) if same else tuple(cast(node, _common_type(nodes)) for node in nodes)


def _firm(dtype: DType) -> DType:
    """For a value that gives a result of another type, and so never meets one."""
    return F32 if dtype == _UNSETTLED else dtype


def _union(*dims: Iterable[str]) -> Dims:
    return tuple(dict.fromkeys(dim for some in dims for dim in some))


def _broadcast(args: Iterable[Node]) -> Dims:
    """The argument with the most dimensions sets their order."""
    return _union(*(arg.dims for arg in sorted(args, key=lambda arg: -len(arg.dims))))


def _replaced(dims: Dims, others: Mapping[str, Iterable[str]]) -> Dims:
    return _union(*(others.get(dim, (dim,)) for dim in dims))


def apply(function: str | Function, *args: Node) -> Node:
    function = FUNCTIONS[function] if isinstance(function, str) else function
    if function.kind == "logic":
        return Apply(BOOL, _broadcast(args), tuple(cast(arg, BOOL) for arg in args), function)
    condition = (cast(args[0], BOOL),) if function.name == "where" else ()
    values = args[len(condition) :]
    dtype = _common_type(values, as_float=function.kind == "float")
    if function.kind == "rounding" and not dtype.is_float:
        return cast(args[0], dtype)
    dtype = _firm(dtype) if function.kind == "test" else dtype
    converted = tuple(cast(arg, dtype) for arg in (*condition, *values))
    return Apply(BOOL if function.kind == "test" else dtype, _broadcast(args), converted, function)


def reduce(name: str, x: Node, over: Dims, keep: Node | None = None) -> Node:
    reduction, mask = REDUCTIONS[name], () if keep is None else (cast(keep, BOOL),)
    dtype = _common_type([x], as_float=reduction.kind == "float")
    args = (cast(x, _firm(dtype) if reduction.kind == "index" else dtype), *mask)
    dims = tuple(dim for dim in _union(*(arg.dims for arg in args)) if reduction.keeps_dims or dim not in over)
    return Reduce(S32 if reduction.kind == "index" else dtype, dims, args, over, reduction)


def product(kind: str, a: Node, b: Node, dims: Dims, over: Dims, windows: tuple[Window, ...] = ()) -> Node:
    dtype = _common_type([a, b])
    args = tuple(cast(arg, dtype) if arg.dtype == _UNSETTLED else arg for arg in (a, b))
    return Product(dtype, dims, args, over, kind, windows)


def matmul(a: Node, b: Node, over: Dims) -> Node:
    return product("matmul", a, b, tuple(dim for dim in _union(a.dims, b.dims) if dim not in over), over)


def _position(node: Node) -> Node:
    return cast(node, node.dtype.work)


def pick(x: Node, positions: Mapping[str, Node]) -> Node:
    """Positions along dimensions that `x` lacks are passed over."""
    picked = tuple(dim for dim in x.dims if dim in positions)
    if not picked:
        return x
    dims = _replaced(x.dims, {dim: positions[dim].dims for dim in picked})
    return Pick(x.dtype, dims, (x, *(_position(positions[dim]) for dim in picked)), picked)


def inside(position: Node, dim: str) -> list[Node]:
    """The tests that say, all together, that a pick finds its element."""
    below = apply("<", position, extent(var(dim)))
    return [below] if isinstance(position, Index) else [apply(">=", position, literal(0)), below]


def concat(args: Sequence[Node], parts: Dims, to: str) -> Node:
    args = _alike(args)
    dims = _union(*(_replaced(arg.dims, {part: (to,)}) for arg, part in zip(args, parts, strict=True)))
    return Concat(args[0].dtype, dims, args, parts, to)


def unfold(x: Node, fill: Node, windows: tuple[Window, ...]) -> Node:
    args = _alike([x, fill])
    dims = _union(_replaced(x.dims, {w.image: (w.convolved, w.tap) for w in windows}), fill.dims)
    return Unfold(args[0].dtype, dims, args, windows)


def segment(ends: Node, over: str, to: str, outer: Dims = ()) -> Node:
    return Segment(S64, _replaced(ends.dims, {over: (*outer, to)}), (_position(ends),), (over,), to, outer)


def sort(positions: Node, to: str, gives: Literal["sources", "places", "ends"], along: str = "") -> Node:
    return Sort(S32, positions.dims if along else (to,), (_position(positions),), positions.dims, to, gives, along)


def scan(x: Node, over: Dims) -> Node:
    x = cast(x, _common_type([x]))
    return Scan(x.dtype, x.dims, (x,), over)


def top(x: Node, over: Dims, to: str, gives_positions: bool) -> Node:
    x = cast(x, _firm(_common_type([x])))
    dims = _replaced(x.dims, dict.fromkeys(over, (to,)))
    return Top(S32 if gives_positions else x.dtype, dims, (x,), over, to, gives_positions)


def scatter(x: Node, positions: Node, over: Dims, to: str, base: Node | None = None) -> Node:
    x, *rest = (cast(x, _common_type([x])),) if base is None else _alike([x, base])
    sent = _replaced(_union(x.dims, positions.dims), dict.fromkeys(over, (to,)))
    return Scatter(x.dtype, _union(*(arg.dims for arg in rest), sent), (x, _position(positions), *rest), over, to)
