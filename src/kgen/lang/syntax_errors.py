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
# What other languages have taught. Each pattern is of the line, with a NUL where the parser stopped.
_HABITS = {
    r"\0@": "write a product as matmul(a, b)",
    r"\0\.(T|t\(|transpose|permute)": "dimensions go by name, so nothing needs transposing: declare the layout",
    r"\*\0\*|\0\^": "write a power as pow(x, y) or square(x)",
    r"\0/[/*]|/\0[/*]|//[\w\s]*\0": "a comment starts with #",
    r"\0(&&?|\|\|)": "write `and` and `or`, or bit_and(x, y) and bit_or(x, y)",
    r"\w\[[^=\]]*\0[-+*:\d(\[]": "name the dimension to pick along: x[n=3], or x[n=index(j) + 1] for a slice",
    r"\0\?": "write a choice as where(c, x, y)",
    r"=.*\(\s*\w+\s*\0=": "arguments go by position, with no names",
    r"\bout\s+\w+\s*\0=": "an output has a type and a layout: out y: f32[m, n] = ...",
    r":\s*\w+\s*\0\(": "a layout goes in square brackets: f32[m, n]",
    r"\d,\0\d{3}\b": "write a number with no commas: 4096 or 4_096",
    r"\bsize\b.*\d\s*\0\|": "give each problem a `size` line of its own",
    r"\bkernel\s+(\w+\0[-.]|\0\d)": "a name has letters, digits and _, and does not start with a digit",
}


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
    marked = f"{at.text[max(0, at.column - 100) : at.column - 1]}\0{at.text[at.column - 1 : at.column + 20]}"
    hint = next((advice for habit, advice in _HABITS.items() if re.search(habit, marked)), hint)
    return Error(f"did not expect {found} here", at, hint)


def _open_bracket(error: lark.UnexpectedInput) -> lark.Token | None:
    opened: list[lark.Token] = []
    for item in getattr(getattr(error, "state", None), "value_stack", ()):
        if isinstance(item, lark.Token) and item in _CLOSERS:
            opened.append(item)
        elif isinstance(item, lark.Token) and item in _CLOSERS.values():
            opened.pop()
    return opened[-1] if opened else None
