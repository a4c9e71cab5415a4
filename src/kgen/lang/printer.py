"""Writes kernels as `.kgen` text that parses back to the same kernels."""

import re
from collections.abc import Iterable, Iterator

from kgen.model import syntax
from kgen.model.syntax import Axis, Call, Expr, Kernel, Name, Number, Select, Subscript

_WIDTH = 120
_BREAKS = re.compile(r"(?<=[,|+*/%-]) ")  # the spaces at which the grammar lets a line break
_EITHER, _BOTH, _COMPARISON, _SUM, _TERM, _FACTOR, _ATOM = range(7)
_BINDING = dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), _COMPARISON)
_BINDING |= {"or": _EITHER, "and": _BOTH, "+": _SUM, "-": _SUM, **dict.fromkeys(("*", "/", "//", "%"), _TERM)}


def print_kernels(kernels: Iterable[Kernel]) -> str:
    return "\n".join("".join(f"{line}\n" for line in _lines(kernel)) for kernel in kernels)


def print_comment(text: str) -> str:
    """One line of comment, whatever the text holds."""
    return ("# " + "".join(c if c.isprintable() else " " for c in text)).rstrip()


def print_value(value: syntax.Value, separator: str = ", ") -> str:
    if isinstance(value, tuple):
        return f"({separator.join(print_value(item, separator) for item in value)})"
    return str(value)


def _lines(kernel: Kernel) -> Iterator[str]:
    yield from map(print_comment, kernel.comment.splitlines())
    heading = [f"kernel {kernel.name}", *map(_family, kernel.families)]
    if len(line := " ".join(heading) + " {") <= _WIDTH:
        yield line
    else:
        yield heading[0]
        yield from (_wrapped(f"    {family}", "        ") for family in heading[1:])
        yield "{"
    yield from (_wrapped(f"  {statement}") for statement in _declarations(kernel))
    for size in kernel.sizes:
        line = _wrapped(f"  size {_settings(size.settings)}" + (f" repeat {size.repeat}" if size.repeat != 1 else ""))
        yield f"{line}  {print_comment(size.comment)}" if size.comment else line
    for schedule in kernel.schedules:
        knobs = ", ".join(f"{knob.name}={' | '.join(map(syntax.format_knob, knob.options))}" for knob in schedule.knobs)
        yield _wrapped(f"  schedule {knobs}" + (f" on {', '.join(schedule.targets)}" if schedule.targets else ""))
    yield "}"


def _declarations(kernel: Kernel) -> Iterator[str]:
    for operand in kernel.inputs:
        layout = "" if operand.axes is None else _layout(operand.axes)
        default = "" if operand.default is None else f" = {print_value(operand.default)}"
        yield f"{operand.name}: {operand.dtype}{layout}{default}"
    for let in kernel.lets:
        yield f"let {let.name} = {print_expr(let.value)}"
    for out in kernel.outputs:
        yield f"out {out.name}: {out.dtype}{_layout(out.axes)} = {print_expr(out.value)}"
    if kernel.math:
        yield f"math {', '.join(mode.name for mode in kernel.math)}"
    if kernel.defaults:
        yield f"default {_settings(kernel.defaults)}"


def _wrapped(line: str, indent: str = "      ") -> str:
    first, *pieces = _BREAKS.split(line)
    lines = [first]
    for piece in pieces:
        if len(lines[-1]) + len(piece) < _WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(indent + piece)
    return "\n".join(lines)


def _group(items: Iterable[str]) -> str:
    words = list(items)
    return words[0] if len(words) == 1 else f"({', '.join(words)})"


def _family(family: syntax.Family) -> str:
    rows = (_group(_layout(value) if isinstance(value, tuple) else str(value) for value in row) for row in family.rows)
    return f"for {_group(family.variables)} in {', '.join(rows)}"


def _layout(axes: tuple[Axis, ...]) -> str:
    return f"[{', '.join(map(_axis, axes))}]"


def _axis(axis: Axis) -> str:
    fixed = {setting.name: _settings([setting]) for setting in axis.fixed}
    dims = _group([fixed.get(dim, dim) for dim in axis.dims] or ["1"])
    return dims if axis.stride is None else f"{dims} stride {axis.stride}"


def _settings(settings: Iterable[syntax.Setting]) -> str:
    return ", ".join(map(print_setting, settings))


def print_setting(setting: syntax.Setting, separator: str = ", ") -> str:
    start = "" if setting.first is None else f"{print_value(setting.first, separator)} to "
    return f"{setting.name}={start}{print_value(setting.value, separator)}"


def print_expr(expr: Expr, context: int = _EITHER) -> str:
    """In brackets, if it binds less tightly than its context."""
    match expr:
        case Number(value):
            return f"({value})" if context == _ATOM else str(value)
        case Name(name, dims):
            return name if dims is None else f"{name}[{', '.join(dims)}]"
        case Select(value, subscripts):
            return f"{print_expr(value, _ATOM)}[{', '.join(map(_subscript, subscripts))}]"
        case Call(symbol, (left, right), None, None, (), None) if symbol in _BINDING:
            binding = _BINDING[symbol]
            first = print_expr(left, binding + (binding == _COMPARISON))
            text = f"{first} {symbol} {print_expr(right, binding + 1)}"
            return f"({text})" if binding < context else text
        case Call("neg", (Name() | Call() | Select() as operand,), None, None, (), None) if context < _ATOM:
            return f"-{print_expr(operand, _FACTOR)}"
    arguments = [*map(print_expr, expr.args), *([_settings(expr.settings)] if expr.settings else [])]
    clauses = "".join(f" {word} {', '.join(dims)}" for word, dims in (("over", expr.over), ("to", expr.to)) if dims)
    where = f" where {print_expr(expr.where)}" if expr.where else ""
    return f"{expr.function}({', '.join(arguments)}{clauses}{where})"


def _subscript(item: Subscript) -> str:
    return f"{item.dim} to {item.value}" if isinstance(item.value, str) else f"{item.dim}={print_expr(item.value)}"
