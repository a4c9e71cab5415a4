"""Runs through a batch file as benchdnn does: options stick, and each descriptor expands over their lists."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kgen.errors import Error, Errors, Location
from kgen.importers.benchdnn import values
from kgen.importers.benchdnn.case import Case, Shape
from kgen.importers.benchdnn.options import OPTIONS, Choice, choices
from kgen.importers.benchdnn.tokens import Token
from kgen.reading import MAX_PROBLEMS, check_problem_count

_DESCRIPTOR = re.compile(r"([0-9x:]+)(?:_?n(.*))?", re.IGNORECASE)
_COUNTED = re.compile(r"(.*)\*([1-9][0-9]{0,8})")
_PROGRAM = re.compile(r"(.*[/\\])?benchdnn(\.exe)?")
# A repeated group that holds a repeat or a choice, as in (a+)+, can take exponential time to match.
_EXPLOSIVE = re.compile(r"[*+?}|].*\)[*+{]")
_MAX_PATTERN = 200
_DEFAULT = (Choice(),)
Lists = Mapping[str, tuple[Choice, ...]]


@dataclass(frozen=True)
class Entry:
    """One problem of a file."""

    printed: str
    choices: tuple[Choice, ...]
    shapes: tuple[Shape, Shape]
    at: Location
    repeat: int = 1
    comment: str = ""

    @property
    def case(self) -> Case:
        return Case(*self.shapes, **dict(choice.setting for choice in self.choices if choice.setting))


class _Descriptor(NamedTuple):
    token: Token
    lists: Lists
    pattern: re.Pattern[str] | None


def entries(tokens: Iterable[Token], errors: Errors) -> Iterator[Entry]:
    """All problems are counted before any is expanded."""
    for descriptor in list(_descriptors(tokens, errors)):
        with errors.at(descriptor.token.at):
            yield from _expand(descriptor)


def _descriptors(tokens: Iterable[Token], errors: Errors) -> Iterator[_Descriptor]:
    lists: dict[str, tuple[Choice, ...]] = {}
    pattern, count, total, parse = None, 1, 0, functools.cache(choices)
    for token in tokens:
        text = token.text
        if text[0] != "-":
            if not _PROGRAM.fullmatch(text):
                count = count or _count(lists)
                total += count
                if total > MAX_PROBLEMS:
                    check_problem_count(total, token.at)
                yield _Descriptor(token, lists, pattern)
            continue
        try:
            if text.lower() == "--reset":
                lists, pattern, count = {}, None, 1
            elif text.lower().startswith("--match="):
                pattern = _pattern(text.partition("=")[2])
            elif option := parse(text):
                lists, count = {**lists, option[0]: option[1]}, 0
        except Error as error:
            errors.add(error, token.at)


def _pattern(text: str) -> re.Pattern[str]:
    core = text.removeprefix(".*").removesuffix(".*") if not text.endswith("\\.*") else text
    if len(text) > _MAX_PATTERN or _EXPLOSIVE.search(core) or len(re.findall(r"[*+{]", core)) > 3:
        hint = f"use up to {_MAX_PATTERN} characters and three repeats, with no repeat around a repeat or a choice"
        raise Error("this pattern could take too long to match", hint=hint)
    try:
        return re.compile(core)
    except (re.error, OverflowError) as error:
        raise Error(f"this is not a regular expression: {error}", hint="write --match=.*BERT.*") from None


def _biases(lists: Lists) -> Iterator[tuple[Choice, tuple[Choice, ...]]]:
    """Each bias type with its masks. No bias counts once, however many masks there are."""
    for dtype in lists.get("bia-dt", _DEFAULT):
        yield dtype, lists.get("bia_mask", _DEFAULT) if dtype.setting or dtype.refusal else _DEFAULT


def _count(lists: Lists) -> int:
    others = math.prod(len(items) for name, items in lists.items() if not name.startswith("bia"))
    return others * sum(len(masks) for _, masks in _biases(lists))


def _expand(descriptor: _Descriptor) -> Iterator[Entry]:
    text, lists, at = descriptor.token.text, descriptor.lists, descriptor.token.at
    if not (match := _DESCRIPTOR.fullmatch(text)):
        hint = "write MxK:KxN or --option=a,b; neither may hold a space, and a comment starts with #"
        raise Error(f"{text[:40]!r} is neither a problem nor an option", hint=hint)
    shapes, name = values.dimensions(match[1].lower()), (match[2] or "").strip('"')
    counted = _COUNTED.fullmatch(name)
    comment, repeat = (counted[1], int(counted[2])) if counted else (name, 1)
    others = (lists[name] for name in OPTIONS if name in lists and not name.startswith("bia"))
    biases = [(dtype, mask) for dtype, masks in _biases(lists) for mask in masks]
    for chosen, bias in itertools.product(itertools.product(*others), biases):
        printed = " ".join([*(choice.text for choice in (*chosen, *bias) if choice.text), text])
        if not descriptor.pattern or descriptor.pattern.search(printed):
            yield Entry(printed, (*chosen, *bias), shapes, at, repeat, comment)
