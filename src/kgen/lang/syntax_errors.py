"""Says what a syntax error is, in the user's terms."""

import re
from collections.abc import Callable
from typing import Any

import lark

from kgen.errors import Error, Location, suggest

_STATEMENTS = ("out", "let", "size", "default", "schedule", "math")
_SPOKEN = {"NAME": "a name", "NUMBER": "a number", "SHAPE": "a shape", "COMPARE": "a comparison"}
_SPOKEN |= {"_END": "the end of the line", "$END": "the end of the text"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def syntax_error(error: lark.UnexpectedInput, parser: lark.Lark, locate: Callable[[Any], Location]) -> Error:
    at = locate(error)
    if isinstance(error, lark.UnexpectedToken):
        kind, expected = error.token.type, error.accepts or error.expected
        found = _SPOKEN[kind] if kind in ("_END", "$END") else repr(error.token[:40])
    else:
        kind, found, expected = "", repr(getattr(error, "char", "")), getattr(error, "allowed", None) or set()
    before = re.findall(r"\w+|\S", at.text[max(0, at.column - 100) : at.column - 1])
    previous = before[-1] if before else ""
    if bracket := _open_bracket(error):
        next_begins = previous == "kernel" if bracket == "{" else not previous and found[1:-1] in (*_STATEMENTS, "}")
        if kind == "$END" or next_begins:
            return Error(f"this {bracket} is never closed", locate(bracket), f"add {_CLOSERS[bracket]}")
    words = {_SPOKEN.get(name) or repr(parser.get_terminal(name).pattern.value) for name in expected}
    hint = f"expected {' or '.join(sorted(words))}"
    if expected == {"COLON"} and (keyword := suggest(previous, _STATEMENTS)).endswith("?"):
        hint = keyword
    elif (previous, found) == ("]", "'='"):
        hint = "an input has no value, and an output starts with `out`"
    return Error(f"did not expect {found} here", at, hint)


def _open_bracket(error: lark.UnexpectedInput) -> lark.Token | None:
    opened: list[lark.Token] = []
    for item in getattr(getattr(error, "state", None), "value_stack", ()):
        if isinstance(item, lark.Token) and item in _CLOSERS:
            opened.append(item)
        elif isinstance(item, lark.Token) and item in _CLOSERS.values():
            opened.pop()
    return opened[-1] if opened else None
