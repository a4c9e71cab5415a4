"""Builds syntax as the parser recognises it, with no parse tree in between."""

import math
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import lark
from lark import Token

from kgen.errors import Error, Location
from kgen.model import syntax

CONSTANTS = {"inf": math.inf, "nan": math.nan}
MAX_DIGITS = 64


@dataclass(frozen=True)
class Text:
    """What is being parsed, and where it starts in its file."""

    lines: list[str]
    origin: Location

    def locate(self, place: Any) -> Location:
        line, column, origin = max(place.line or 1, 1), max(place.column or 1, 1), self.origin
        if not origin.text:
            return Location(origin.file, line, column, self.lines[line - 1])
        # A YAML value, whose columns are the file's unless it was folded or escaped.
        is_verbatim = len(self.lines) == 1 and origin.text.startswith(self.lines[0], origin.column - 1)
        return replace(origin, column=origin.column + column - 1) if is_verbatim else origin


TEXT: ContextVar[Text] = ContextVar("text")  # one parser, and so one builder, serves every text and thread


def _at(token: Token) -> Location:
    return TEXT.get().locate(token)


def _number(token: Token) -> int | float:
    if len(token) > MAX_DIGITS or math.isinf(float(token)):
        raise Error("this number is too long or too large", _at(token), "infinity is written inf")
    return int(token) if token.replace("_", "").isdigit() else float(token)


def _whole(token: Token) -> int:
    if not isinstance(value := _number(token), int):
        raise Error(f"{token} is not a whole number", _at(token), "write it with digits alone")
    return value


def _plain(item: Any) -> Any:
    return item.value if isinstance(item, Token) else item


class Builder(lark.Transformer[Token, Any]):
    """One method for each rule of the grammar."""

    def file(self, items: list[Any]) -> list[syntax.Kernel]:
        return items

    def kernel(self, items: list[Any]) -> syntax.Kernel:
        name, *parts = items
        flat = [item for part in parts for item in (part if isinstance(part, list) else [part])]

        def all_of(kind: type) -> tuple[Any, ...]:
            return tuple(item for item in flat if isinstance(item, kind))

        return syntax.Kernel(
            name.value,
            inputs=all_of(syntax.Input),
            outputs=all_of(syntax.Output),
            lets=all_of(syntax.Let),
            math=all_of(syntax.Name),
            defaults=all_of(syntax.Setting),
            sizes=all_of(syntax.Size),
            schedules=all_of(syntax.Schedule),
            families=all_of(syntax.Family),
            at=_at(name),
        )

    def family(self, items: list[Any]) -> syntax.Family:
        return syntax.Family(items[1], tuple(items[2:]), at=_at(items[0]))

    def row(self, items: list[Any]) -> tuple[Any, ...]:
        return tuple(map(_plain, items))

    names = variables = values = layout = knobs = arguments = row

    def value(self, items: list[Any]) -> Any:
        return _plain(items[0])

    def operand(self, items: list[Any]) -> Any:
        return replace(items[1], name=items[0].value, at=_at(items[0]))

    output = operand

    def operand_name(self, items: list[Any]) -> Any:
        return items[0]

    def tensor_type(self, items: list[Any]) -> syntax.Input:
        return syntax.Input("", items[0].value, items[1])

    def scalar_type(self, items: list[Any]) -> syntax.Input:
        return syntax.Input("", items[0].value, None, _plain(items[1]) if items[1:] else None)

    def output_type(self, items: list[Any]) -> syntax.Output:
        return syntax.Output("", items[0].value, items[1], items[2])

    def let(self, items: list[Any]) -> syntax.Let:
        return syntax.Let(items[0].value, items[1], at=_at(items[0]))

    def axis(self, items: list[Any]) -> syntax.Axis:
        *parts, stride = items
        dims = [part[0] if isinstance(part, tuple) else part for part in parts]
        fixed = tuple(part[1] for part in parts if isinstance(part, tuple))
        first = dims[0]
        if stride is not None:
            stride = stride.value if stride.type == "NAME" else _whole(stride)
        if first.type == "NUMBER" and first.value != "1":
            hint = f"name the dimension, as in [n={first}], or give its size on a `size` line: size n={first}"
            raise Error("an axis is a name, or 1", _at(first), hint)
        return syntax.Axis(self.row(dims) if first.type == "NAME" else (), stride, fixed, at=_at(first))

    def fixed(self, items: list[Any]) -> tuple[Token, syntax.Setting]:
        name, value = items
        return name, syntax.Setting(name.value, value.value if value.type == "NAME" else _whole(value), at=_at(name))

    def size(self, items: list[Any]) -> syntax.Size:
        keyword, *settings, repeat = items
        return syntax.Size(tuple(settings), 1 if repeat is None else _whole(repeat), at=_at(keyword))

    def default(self, items: list[Any]) -> list[syntax.Setting]:
        return items

    def setting(self, items: list[Any]) -> syntax.Setting:
        return syntax.Setting(items[0].value, _plain(items[1]), at=_at(items[0]))

    def size_setting(self, items: list[Any]) -> syntax.Setting:
        return syntax.Setting(items[0].value, items[1].value, items[1].first, at=_at(items[0]))

    def size_value(self, items: list[Any]) -> syntax.Setting:
        *first, last = (_plain(item) for item in items if item is not None)
        return syntax.Setting("", last, *first)

    def signed(self, items: list[Any]) -> int | float:
        minus, token = items
        if token.type == "NAME" and token not in CONSTANTS:
            raise Error(f"-{token} is not a number", _at(token), "write digits, or -inf")
        value = CONSTANTS[token] if token.type == "NAME" else _number(token)
        return -value if minus else value

    def schedule(self, items: list[Any]) -> syntax.Schedule:
        return syntax.Schedule(items[1], items[2] or (), at=_at(items[0]))

    def knob(self, items: list[Any]) -> syntax.Knob:
        return syntax.Knob(items[0].value, items[1], at=_at(items[0]))

    def options(self, items: list[Any]) -> tuple[syntax.KnobValue, ...]:
        def read(token: Token) -> syntax.KnobValue:
            if token.type == "SHAPE":
                return tuple(_whole(token.update(value=side)) for side in token.lower().split("x"))
            return str(token) if token.type == "NAME" else _whole(token)

        return tuple(map(read, items))

    def math(self, items: list[Any]) -> list[syntax.Name]:
        return [syntax.Name(token.value, at=_at(token)) for token in items]

    def operator(self, items: list[Any]) -> syntax.Call:
        return syntax.Call(items[1].value, (items[0], items[2]), at=_at(items[1]))

    def negation(self, items: list[Any]) -> syntax.Expr:
        if isinstance(items[1], syntax.Number):
            return syntax.Number(-items[1].value, at=_at(items[0]))
        return syntax.Call("neg", (items[1],), at=_at(items[0]))

    def number(self, items: list[Any]) -> syntax.Number:
        return syntax.Number(_number(items[0]), at=_at(items[0]))

    def name(self, items: list[Any]) -> syntax.Name:
        return syntax.Name(items[0].value, at=_at(items[0]))

    def subscript(self, items: list[Any]) -> syntax.Subscript | Token:
        name, *value = items
        return syntax.Subscript(name.value, _plain(value[0]), at=_at(name)) if value else name

    def select(self, items: list[Any]) -> syntax.Expr:
        value, *subscripts = items
        bare = [item for item in subscripts if isinstance(item, Token)]
        if not bare:
            return syntax.Select(value, tuple(subscripts), at=value.at)
        if len(bare) < len(subscripts) or not isinstance(value, syntax.Name) or value.dims is not None:
            hint = f"write `i to {bare[0]}` to rename a dimension, or `i={bare[0]}` to pick along it"
            raise Error("a bare name here must say which dimension it is for", _at(bare[0]), hint)
        return replace(value, dims=self.row(bare))

    def call(self, items: list[Any]) -> syntax.Call:
        name, arguments, over, to, where = items
        args = tuple(item for item in arguments if not isinstance(item, syntax.Setting))
        settings = tuple(item for item in arguments if isinstance(item, syntax.Setting))
        return syntax.Call(name.value, args, over, to, settings, where, at=_at(name))
