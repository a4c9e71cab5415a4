"""Checks what works with positions: picks and renamings, `index` and `size`, scatters, segments, top-k and the like."""

from dataclasses import replace

from kgen.errors import Error, Location, suggest
from kgen.lang.printer import print_expr
from kgen.lang.scope import Form, Scope, require_dims, require_new
from kgen.model import build
from kgen.model.graph import Load, Node
from kgen.model.relations import Rule
from kgen.model.syntax import Call, Expr, Name, Select
from kgen.symbolic import product, total, var


def select(scope: Scope, expr: Select) -> Node:
    x = scope.build(expr.value)
    renames: dict[str, str] = {}
    positions: dict[str, Node] = {}
    for item in expr.subscripts:
        if item.dim not in x.dims:
            hint = f"it has [{', '.join(x.dims)}]"
            raise Error(f"{print_expr(expr.value)[:60]} has no dimension {item.dim}", item.at, hint)
        if item.dim in renames or item.dim in positions:
            raise Error(f"{item.dim} is named twice", item.at, "name each once")
        if isinstance(item.value, str):
            renames[item.dim] = item.value
        else:
            positions[item.dim] = _whole(scope, item.value, "a position")
    return renamed(scope, x, renames, expr.at, positions)


def renamed(
    scope: Scope, x: Node, renames: dict[str, str], at: Location, positions: dict[str, Node] | None = None
) -> Node:
    """A renaming is a pick of every position, along a dimension that is made just as long."""
    renames = {old: new for old, new in renames.items() if old != new}
    dims = [renames.get(dim, dim) for dim in x.dims if dim not in (positions or {})]
    for new in renames.values():
        if dims.count(new) > 1:
            old = next(old for old in renames if renames[old] == new)
            raise Error(
                f"this would have the dimension {new} twice", at, f"for the diagonal, write [{old}=index({new})]"
            )
    scope.ties += renames.items()
    if isinstance(x, Load) and not positions:
        return replace(x, dims=tuple(dims))
    return build.pick(x, {old: build.index(new) for old, new in renames.items()} | (positions or {}))


def _whole(scope: Scope, expr: Expr, role: str) -> Node:
    node = scope.build(expr)
    if node.dtype.is_float:
        hint = "use // to divide whole numbers; s32(...) rounds a float to the nearest"
        raise Error(f"{role} is a whole number, and {print_expr(expr)[:60]} is a float", expr.at, hint)
    return node


def _dimension(scope: Scope, call: Call) -> str:
    name = call.args[0]
    if not isinstance(name, Name) or name.dims is not None:
        raise Error(f"{call.function} takes the name of a dimension", name.at, f"write {call.function}(n)")
    if name.name not in scope.dims:
        raise Error(f"there is no dimension {name.name}", name.at, suggest(name.name, scope.dims))
    return name.name


def _one(call: Call, clause: str) -> str:
    dim, *others = getattr(call, clause)
    if others:
        raise Error(f"{call.function} takes one dimension after `{clause}`", call.at, _write(call))
    return str(dim)


def _write(call: Call) -> str:
    return f"write {FORMS[call.function].example}"


def _concat(scope: Scope, call: Call) -> Node:
    args, parts, to = list(map(scope.build, call.args)), call.over or (), _one(call, "to")
    parts = parts * len(args) if len(parts) == 1 else parts
    if len(parts) != len(args):
        raise Error(
            f"concat has {len(args)} arguments, and {len(parts)} dimensions after `over`", call.at, _write(call)
        )
    for arg, part in zip(args, parts, strict=True):
        require_dims(call, (part,), arg.dims, "an operand")
        require_new(call, arg.dims)
    scope.definitions.append((to, total(map(var, parts))))
    return build.concat(args, parts, to)


def _segment(scope: Scope, call: Call) -> Node:
    ends, over = _whole(scope, call.args[0], "an end"), _one(call, "over")
    require_dims(call, (over,), ends.dims)
    require_new(call, ends.dims)
    return build.segment(ends, over, _one(call, "to"))


def _cumsum(scope: Scope, call: Call) -> Node:
    x, over = scope.build(call.args[0]), call.over or ()
    require_dims(call, over, x.dims)
    if call.where:
        x = build.apply("where", scope.build(call.where), x, build.literal(0))
    return build.scan(x, over)


def _top(scope: Scope, call: Call) -> Node:
    x, over, to = scope.build(call.args[0]), call.over or (), _one(call, "to")
    require_dims(call, over, x.dims)
    require_new(call, x.dims)
    cause = f"{call.function} cannot take {to}={{0}} of {' * '.join(over)}={{1}}"
    scope.limits.append(Rule(var(to), product(map(var, over)), False, cause, f"give a smaller {to}"))
    return build.top(x, over, to, gives_positions=call.function == "argtopk")


def _scatter(scope: Scope, call: Call) -> Node:
    *base, x = map(scope.build, call.args[:-1])
    positions, over, to = _whole(scope, call.args[-1], "a position"), call.over or (), _one(call, "to")
    require_dims(call, over, x.dims + positions.dims, "an operand")
    require_new(call, x.dims + positions.dims)
    for node in base:
        require_dims(call, (to,), node.dims if node.dims else (to,), "the base")
        if clash := [dim for dim in over if dim in node.dims]:
            raise Error(f"the base of a scatter over {clash[0]} cannot have that dimension", call.at, _write(call))
    return build.scatter(x, positions, over, to, *base)


FORMS = {
    "index": Form(lambda scope, call: build.index(_dimension(scope, call)), "index(n)", 1),
    "size": Form(lambda scope, call: build.extent(var(_dimension(scope, call))), "size(n)", 1),
    "concat": Form(_concat, "concat(a, b over i, j to n)", None, requires="over to"),
    "segment": Form(_segment, "segment(ends over g to t)", 1, requires="over to"),
    "cumsum": Form(_cumsum, "cumsum(x over n)", 1, requires="over", allows="where"),
    "topk": Form(_top, "topk(x over e to r)", 1, requires="over to"),
    "argtopk": Form(_top, "argtopk(x over e to r)", 1, requires="over to"),
    "scatter": Form(_scatter, "scatter(base, x, i over t to s)", 3, requires="over to"),
    "scatter_sum": Form(_scatter, "scatter_sum(x, i over t to s)", 2, requires="over to"),
}
