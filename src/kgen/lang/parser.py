"""Parses `.kgen` text, or one value of a YAML spec, into syntax."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import lark
from lark import Token
from lark.lark import PostLex

from kgen.errors import Error, Location
from kgen.lang.builder import TEXT, Builder, Text
from kgen.lang.syntax_errors import syntax_error
from kgen.model import syntax
from kgen.reading import check_problem_count
from kgen.resources import data_dir

MAX_NESTING = 64
MAX_STATEMENT = 20_000
_PARTS = ("operand_type", "output_type", "expr", "value", "size_value", "options", "row", "variables")
_CONTINUES_LINE = {",", "=", "|", "+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!=", "\n", ";"}
_NESTS = {"(": 1, "[": 1, ")": -1, "]": -1}


class _LineJoiner(PostLex):
    always_accept = ("_END",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth, length, continues = 0, 0, False
        for token in stream:
            depth += _NESTS.get(token.value, 0)
            if depth > MAX_NESTING:
                cause = f"brackets nest more than {MAX_NESTING} deep"
                raise Error(cause, TEXT.get().locate(token), "name the parts with `let`")
            if length > MAX_STATEMENT:
                cause = f"this statement has more than {MAX_STATEMENT:,} words and signs"
                raise Error(cause, TEXT.get().locate(token), "split it")
            if token.type != "_END" or not (depth or continues):
                # By their type, since a tensor may be called `and`.
                continues = token.value in _CONTINUES_LINE or token.type in ("AND", "OR")
                length = 0 if token.type == "_END" else length + 1
                yield token


@functools.cache
def _parser(starts: tuple[str, ...]) -> lark.Lark:
    grammar = (data_dir("grammar") / "kgen.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", start=list(starts), postlex=_LineJoiner(), transformer=Builder())


def parse(text: str, file: str) -> list[syntax.Kernel]:
    for keyword in ("size", "kernel"):  # parsing too many of these would take long
        check_problem_count(len(re.findall(rf"{keyword}[ \t]+\w+[ \t]*[={{]", text)), Location(file))
    kernels: list[syntax.Kernel] = parse_part(text, "file", Location(file))
    return kernels


def parse_part(text: str, rule: str, origin: Location) -> Any:
    """Parse text by one rule of the grammar. `origin` is where the text starts in its file."""
    parser, source = _parser(_PARTS if rule in _PARTS else (rule,)), Text(text.split("\n"), origin)
    outer = TEXT.set(source)
    try:
        return parser.parse(text, start=rule)
    except lark.UnexpectedInput as error:
        raise syntax_error(error, parser, source.locate) from None
    finally:
        TEXT.reset(outer)
