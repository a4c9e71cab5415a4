"""What can be said of a kernel's dimensions from its text alone, before any value is built."""

from collections.abc import Iterator

from kgen.model import syntax
from kgen.model.graph import Dims
from kgen.model.syntax import Call, Expr, Name, Select, parts_of


def declared_dims(kernel: syntax.Kernel) -> Dims:
    layouts = (*(operand.axes or () for operand in kernel.inputs), *(out.axes for out in kernel.outputs))
    return tuple(dict.fromkeys(dim for axes in layouts for axis in axes for dim in axis.dims))


def named_dims(kernel: syntax.Kernel) -> Dims:
    """The declared ones, and those that an expression brings in."""
    names = list(declared_dims(kernel))
    pending = [*(let.value for let in kernel.lets), *(out.value for out in kernel.outputs)]
    while pending:
        pending += parts_of(expr := pending.pop())
        match expr:
            case Name(_, dims) | Call(_, _, _, dims):
                names += dims or ()
            case Select(_, subscripts):
                names += [dim for x in subscripts if isinstance(x.value, str) for dim in (x.dim, x.value)]
        if isinstance(expr, Call):
            names += expr.over or ()
    return tuple(dict.fromkeys(names))


def needed_dims(kernel: syntax.Kernel) -> dict[int, Dims]:
    """For each call, by id: the dimensions that an output or an `over` further out still needs."""
    values = {let.name: let.value for let in kernel.lets} | {out.name: out.value for out in kernel.outputs}
    needed: dict[int, Dims] = {}
    reaching: dict[str, Dims] = {}
    pending = [(out.value, tuple(dim for axis in out.axes for dim in axis.dims)) for out in reversed(kernel.outputs)]
    while pending:
        expr, dims = pending.pop()
        if isinstance(expr, Call):
            needed[id(expr)] = tuple(dict.fromkeys(needed.get(id(expr), ()) + dims))
        pending += _inner_needs(expr, dims)
        if isinstance(expr, Name) and expr.name in values:
            merged = tuple(dict.fromkeys(reaching.get(expr.name, ()) + dims))
            if merged != reaching.get(expr.name):
                reaching[expr.name] = merged
                pending.append((values[expr.name], merged))
    return needed


def _inner_needs(expr: Expr, dims: Dims) -> Iterator[tuple[Expr, Dims]]:
    if isinstance(expr, Select):
        new = [item.value for item in expr.subscripts if isinstance(item.value, str)]
        yield expr.value, (*(dim for dim in dims if dim not in new), *(item.dim for item in expr.subscripts))
        yield from ((position, dims) for position in parts_of(expr)[1:])
    elif isinstance(expr, Call) and expr.function not in ("old", "index", "size"):
        inner = (*(dim for dim in dims if dim not in (expr.to or ())), *(expr.over or ()))
        yield from ((part, inner) for part in parts_of(expr))
