"""How each kind of node is spelled, given the spellings of its arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.errors import Unsupported
from kgen.model import build, graph
from kgen.model.graph import Dims, Node, Window
from kgen.model.program import Program
from kgen.model.syntax import Call, Expr, Name, Number, Select, Setting, Subscript, Value
from kgen.symbolic import Int
from kgen.tables.dtypes import F32

Args = Sequence[Expr]


@dataclass(frozen=True)
class Speller:
    program: Program

    def spell(self, node: Node, args: Args) -> Expr:
        """It may lack a last conversion to the node's type."""
        return _SPELLINGS[type(node)](self, node, args)

    def leader(self, dim: str) -> str:
        """The same for all dimensions that renamings make equally long."""
        follows = self.program.derived.get(dim)
        return follows.name if follows and follows.op == "var" else dim

    def geometry(self, windows: Sequence[Window]) -> tuple[Setting, ...]:
        """What a call must say itself, since problems do not set it."""
        fixed = self.program.derived

        def each(part: str) -> list[Value]:
            names = (getattr(window.geometry, part).name for window in windows)
            return [fixed[name].value for name in names if name in fixed]

        sides = zip(each("pad_before"), each("pad_after"), strict=True)
        own: Mapping[str, list[Value]] = {
            "stride": each("stride"),
            "pad": [before if before == after else (before, after) for before, after in sides],
            "dilation": each("dilation"),
        }
        return tuple(
            Setting(name, values[0] if len(set(values)) == 1 and isinstance(values[0], int) else tuple(values))
            for name, values in own.items()
            if values
        )


def chained(operator: str, terms: Args) -> Expr:
    return functools.reduce(lambda left, right: Call(operator, (left, right)), terms)


def index(dim: str) -> Expr:
    return Call("index", (Name(dim),))


def _constant(_: Speller, node: graph.Const, args: Args) -> Expr:
    """With the fewest digits that give it back."""
    if node.dtype != F32:
        return Number(node.value)
    shorter = (float(f"{node.value:.{digits}g}") for digits in range(1, 10))
    return Number(next((x for x in shorter if build.constant(x, F32) is node), node.value))


def _size(value: Int) -> Expr:
    if value.is_const:
        return Number(value.value)
    if value.op != "var":
        return chained(value.op, [_size(arg) for arg in value.args])
    if not value.name.isidentifier():
        raise Unsupported(f"a spec cannot use a window's {value.name.partition('.')[0]} as a value")
    return Call("size", (Name(value.name),))


def _index(_: Speller, node: graph.Index, args: Args) -> Expr:
    position = index(node.dims[0])
    for dim in node.dims[1:]:
        position = Call("+", (Call("*", (position, Call("size", (Name(dim),)))), index(dim)))
    return position


def _load(speller: Speller, node: graph.Load, args: Args) -> Expr:
    tensor, name = speller.program.tensors[node.tensor], Name(node.tensor)
    value = Call("old", (name,)) if tensor in speller.program.outputs else name
    renames = tuple(Subscript(old, new) for old, new in zip(tensor.dims, node.dims, strict=True) if old != new)
    return Select(value, renames) if renames else value


def _cast(_: Speller, node: graph.Cast, args: Args) -> Expr:
    return Call(node.dtype.name, (Call("wrap", tuple(args)),) if node.wraps else tuple(args))


def _pick(speller: Speller, node: graph.Pick, args: Args) -> Expr:
    source = node.args[0]
    taken = {dim for dim in source.dims if dim not in node.picked}
    subscripts = []
    for (dim, at), spelled in zip(node.positions.items(), args[1:], strict=True):
        new = at.dims[0] if isinstance(at, graph.Index) and len(at.dims) == 1 else dim
        renames = new not in (dim, *taken) and speller.leader(new) == speller.leader(dim)
        subscripts.append(Subscript(dim, new if renames else spelled))
        taken |= {new} if renames else set()
    if isinstance(source, graph.Load) and all(isinstance(item.value, str) for item in subscripts):
        # That would read back as a load under other names, and this is a pick.
        subscripts[0] = Subscript(subscripts[0].dim, args[1])
    return Select(args[0], tuple(subscripts))


def spatial_dims(node: graph.Product) -> tuple[Dims, Dims, Dims]:
    """Of a convolution's first operand, its second and its result."""
    image, tap, convolved = (tuple(getattr(w, role) for w in node.windows) for role in ("image", "tap", "convolved"))
    return {
        "conv": (image, tap, convolved),
        "conv_bwd_data": (convolved, tap, image),
        "conv_bwd_weight": (image, convolved, tap),
    }[node.kind]


def _product(speller: Speller, node: graph.Product, args: Args) -> Expr:
    if not node.windows:
        return Call(node.kind, tuple(args), node.over)
    first, second, result = spatial_dims(node)
    return Call(node.kind, tuple(args), (*first, *second, *node.over), result, speller.geometry(node.windows))


def _unfold(speller: Speller, node: graph.Unfold, args: Args) -> Expr:
    made = (*(w.convolved for w in node.windows), *(w.tap for w in node.windows))
    return Call("window", tuple(args), tuple(w.image for w in node.windows), made, speller.geometry(node.windows))


def _scatter(_: Speller, node: graph.Scatter, args: Args) -> Expr:
    return Call("scatter" if node.base else "scatter_sum", (*args[2:], *args[:2]), node.over, (node.to,))


_SPELLINGS: dict[type, Callable[[Speller, Any, Args], Expr]] = {
    graph.Const: _constant,
    graph.Param: lambda _, node, args: Name(node.name),
    graph.Extent: lambda _, node, args: _size(node.value),
    graph.Index: _index,
    graph.Load: _load,
    graph.Apply: lambda _, node, args: Call(node.function.name, tuple(args)),
    graph.Cast: _cast,
    graph.Pick: _pick,
    graph.Concat: lambda _, node, args: Call("concat", tuple(args), node.parts, (node.to,)),
    graph.Unfold: _unfold,
    graph.Reduce: lambda _, x, args: Call(x.reduction.name, (args[0],), x.over, where=args[1] if args[1:] else None),
    graph.Segment: lambda _, node, args: Call("segment", tuple(args), node.over, (node.to,)),
    graph.Scan: lambda _, node, args: Call("cumsum", tuple(args), node.over),
    graph.Top: lambda _, x, args: Call("argtopk" if x.gives_positions else "topk", tuple(args), x.over, (x.to,)),
    graph.Scatter: _scatter,
    graph.Product: _product,
}
