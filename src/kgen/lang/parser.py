"""Parses `.kgen` text, or one value of a YAML spec, into syntax."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import lark
from lark import Token
from lark.lark import PostLex

from kgen.errors import Error, Location
from kgen.lang.syntax_errors import syntax_error
from kgen.model import syntax
from kgen.reading import check_problem_count
from kgen.resources import data_dir

CONSTANTS = {"inf": math.inf, "nan": math.nan}
MAX_NESTING = 64
MAX_DIGITS = 64
MAX_STATEMENT = 20_000
_PROBLEM_START = re.compile(r"(?:^|[;{])[^\S\n]*size\s", re.MULTILINE)
_STARTS = ["file", "operand_type", "output_type", "expr", "value", "options", "knobs", "row", "variables"]
_CONTINUES_LINE = {",", "=", "|", "+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=", "\n", ";"}


class _PastLimit(Exception):
    """Its arguments are the token, the cause and a hint."""


class _LineJoiner(PostLex):
    always_accept = ("_END",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth, length, previous = 0, 0, ""
        for token in stream:
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if depth > MAX_NESTING:
                raise _PastLimit(token, f"brackets nest more than {MAX_NESTING} deep", "name the parts with `let`")
            if length > MAX_STATEMENT:
                raise _PastLimit(token, f"this statement has more than {MAX_STATEMENT:,} words and signs", "split it")
            if token.type != "_END" or not (depth or previous in _CONTINUES_LINE):
                previous, length = str(token), 0 if token.type == "_END" else length + 1
                yield token


@functools.cache
def _parser() -> lark.Lark:
    grammar = (data_dir("grammar") / "kgen.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", start=_STARTS, postlex=_LineJoiner(), propagate_positions=True)


def parse(text: str, file: str) -> list[syntax.Kernel]:
    check_problem_count(len(_PROBLEM_START.findall(text)), Location(file))  # parsing that many would take long
    kernels: list[syntax.Kernel] = parse_part(text, "file", Location(file))
    return kernels


def parse_part(text: str, rule: str, origin: Location) -> Any:
    """Parse text by one rule of the grammar. `origin` is where the text starts in its file."""
    builder = _Builder(text, origin)
    try:
        return builder.transform(_parser().parse(text, start=rule))
    except lark.UnexpectedInput as error:
        raise syntax_error(error, _parser(), builder.locate) from None
    except _PastLimit as error:
        token, cause, hint = error.args
        raise Error(cause, builder.locate(token), hint) from None
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None


@lark.v_args(meta=True)
class _Builder(lark.visitors.Transformer_NonRecursive[Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, text: str, origin: Location) -> None:
        super().__init__()
        self._lines, self._origin = text.split("\n"), origin

    def locate(self, place: Any) -> Location:
        line, column, origin = max(getattr(place, "line", 1), 1), max(getattr(place, "column", 1), 1), self._origin
        if origin.text:  # a YAML value, whose columns are the file's unless it was folded or escaped
            is_verbatim = len(self._lines) == 1 and origin.text.startswith(self._lines[0], origin.column - 1)
            return replace(origin, column=origin.column + column - 1) if is_verbatim else origin
        return Location(origin.file, line, column, self._lines[line - 1])

    def _number(self, token: Token) -> int | float:
        if len(token) > MAX_DIGITS or math.isinf(float(token)):
            raise Error("this number is too long or too large", self.locate(token), "infinity is written inf")
        return int(token) if token.replace("_", "").isdigit() else float(token)

    def _whole(self, token: Token) -> int:
        if not isinstance(value := self._number(token), int):
            raise Error(f"{token} is not a whole number", self.locate(token), "write it with digits alone")
        return value

    def file(self, meta: Any, items: list[Any]) -> list[syntax.Kernel]:
        return items

    def kernel(self, meta: Any, items: list[Any]) -> syntax.Kernel:
        name, *parts = items
        flat = [item for part in parts for item in (part if isinstance(part, list) else [part])]

        def all_of(kind: type) -> tuple[Any, ...]:
            return tuple(item for item in flat if isinstance(item, kind))

        return syntax.Kernel(
            str(name),
            inputs=all_of(syntax.Operand),
            outputs=all_of(syntax.Output),
            lets=all_of(syntax.Let),
            math=all_of(syntax.Name),
            defaults=all_of(syntax.Setting),
            sizes=all_of(syntax.Size),
            schedules=all_of(syntax.Schedule),
            families=all_of(syntax.Family),
            at=self.locate(name),
        )

    def family(self, meta: Any, items: list[Any]) -> syntax.Family:
        return syntax.Family(items[0], tuple(items[1:]), at=self.locate(meta))

    def names(self, meta: Any, items: list[Any]) -> tuple[str, ...]:
        return tuple(map(str, items))

    variables = group = names

    def row(self, meta: Any, items: list[Any]) -> tuple[Any, ...]:
        return tuple(str(item) if isinstance(item, Token) else item for item in items)

    values = layout = knobs = arguments = row

    def value(self, meta: Any, items: list[Any]) -> Any:
        return str(items[0]) if isinstance(items[0], Token) else items[0]

    def operand(self, meta: Any, items: list[Any]) -> Any:
        return replace(items[1], name=str(items[0]), at=self.locate(items[0]))

    output = operand

    def operand_name(self, meta: Any, items: list[Any]) -> Any:
        return items[0]

    def tensor_type(self, meta: Any, items: list[Any]) -> syntax.Operand:
        return syntax.Operand("", str(items[0]), items[1], at=self.locate(meta))

    def scalar_type(self, meta: Any, items: list[Any]) -> syntax.Operand:
        default = self.value(meta, items[1:]) if items[1:] else None
        return syntax.Operand("", str(items[0]), None, default, at=self.locate(meta))

    def output_type(self, meta: Any, items: list[Any]) -> syntax.Output:
        return syntax.Output("", str(items[0]), items[1], items[2], at=self.locate(meta))

    def let(self, meta: Any, items: list[Any]) -> syntax.Let:
        return syntax.Let(str(items[0]), items[1], at=self.locate(items[0]))

    def axis(self, meta: Any, items: list[Any]) -> syntax.Axis:
        extent, stride = items
        if stride is not None:
            stride = str(stride) if stride.type == "NAME" else self._whole(stride)
        if isinstance(extent, Token) and extent.type == "NUMBER":
            if extent != "1":
                hint = f"name the dimension, and give its size on a `size` line: size n={extent}"
                raise Error("an axis is a name, or 1", self.locate(extent), hint)
            extent = ()
        return syntax.Axis((str(extent),) if isinstance(extent, Token) else extent, stride, at=self.locate(meta))

    def size(self, meta: Any, items: list[Any]) -> syntax.Size:
        *settings, repeat = items
        return syntax.Size(tuple(settings), 1 if repeat is None else self._whole(repeat), at=self.locate(meta))

    def default(self, meta: Any, items: list[Any]) -> list[syntax.Setting]:
        return items

    def setting(self, meta: Any, items: list[Any]) -> syntax.Setting:
        return syntax.Setting(str(items[0]), self.value(meta, items[1:]), at=self.locate(meta))

    def signed(self, meta: Any, items: list[Any]) -> int | float:
        minus, token = items
        if token.type == "NAME" and token not in CONSTANTS:
            raise Error(f"-{token} is not a number", self.locate(token), "write digits, or -inf")
        value = CONSTANTS[token] if token.type == "NAME" else self._number(token)
        return -value if minus else value

    def schedule(self, meta: Any, items: list[Any]) -> syntax.Schedule:
        return syntax.Schedule(items[0], items[1] or (), at=self.locate(meta))

    def knob(self, meta: Any, items: list[Any]) -> syntax.Knob:
        return syntax.Knob(str(items[0]), items[1], at=self.locate(meta))

    def options(self, meta: Any, items: list[Any]) -> tuple[syntax.KnobValue, ...]:
        def read(token: Token) -> syntax.KnobValue:
            if token.type == "SHAPE":
                return tuple(self._whole(token.update(value=side)) for side in token.lower().split("x"))
            return str(token) if token.type == "NAME" else self._whole(token)

        return tuple(map(read, items))

    def math(self, meta: Any, items: list[Any]) -> list[syntax.Name]:
        return [syntax.Name(str(token), at=self.locate(token)) for token in items]

    def operator(self, meta: Any, items: list[Any]) -> syntax.Call:
        return syntax.Call(str(items[1]), (items[0], items[2]), at=self.locate(items[1]))

    def negation(self, meta: Any, items: list[Any]) -> syntax.Expr:
        if isinstance(items[1], syntax.Number):
            return syntax.Number(-items[1].value, at=self.locate(meta))
        return syntax.Call("neg", (items[1],), at=self.locate(meta))

    def number(self, meta: Any, items: list[Any]) -> syntax.Number:
        return syntax.Number(self._number(items[0]), at=self.locate(meta))

    def name(self, meta: Any, items: list[Any]) -> syntax.Name:
        return syntax.Name(str(items[0]), *items[1:], at=self.locate(meta))

    def call(self, meta: Any, items: list[Any]) -> syntax.Call:
        return syntax.Call(str(items[0]), *items[1:], at=self.locate(meta))
