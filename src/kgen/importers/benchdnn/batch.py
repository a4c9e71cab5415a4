"""Runs through a batch file as benchdnn does: options stick, and each descriptor expands over their lists."""

import functools
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kgen.errors import Error, Errors, Location, Unsupported
from kgen.importers import shell
from kgen.importers.benchdnn import values
from kgen.importers.benchdnn.case import Case, Shape
from kgen.importers.benchdnn.options import OPTIONS, Choice, choices, list_name
from kgen.importers.benchdnn.tokens import INCLUDE
from kgen.importers.benchdnn.transcripts import REPORT, RUN, Token
from kgen.reading import MAX_PROBLEMS, check_problem_count

_DESCRIPTOR = re.compile(r"([0-9x:]+)(?:_?n(.*))?", re.IGNORECASE)
_COUNTED = re.compile(r"(.*)\*([1-9][0-9]{0,8})")
# A repeated group that holds a repeat or a choice, as in (a+)+, can take exponential time to match.
_EXPLOSIVE = re.compile(r"[*+?}|].*\)[*+{]")
_MAX_PATTERN = 200
_DEFAULT = (Choice(),)
_UNKNOWN = "unknown"  # among the lists, for an option that could have been any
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

    @property
    def meaning(self) -> object:
        """Equal for problems that differ only in spelling, or in what has no bearing on the result."""
        refused = frozenset((choice.text, choice.refusal) for choice in self.choices if choice.refusal)
        return self.case, refused


def shapes_of(text: str) -> tuple[tuple[Shape, Shape], tuple[Choice, ...]]:
    """The shapes of src and wei, or a choice that refuses them."""
    try:
        return values.dimensions(text), ()
    except Unsupported as refusal:
        return ((), ()), (Choice(text, refusal=refusal.cause),)


class _Descriptor(NamedTuple):
    token: Token
    lists: Lists
    pattern: re.Pattern[str] | None
    is_report: bool


def entries(tokens: Iterable[Token], errors: Errors) -> Iterator[Entry]:
    """All problems are counted before any is expanded. benchdnn reports a problem many times, and it counts once."""
    descriptors = list(_descriptors(tokens, errors))
    has_reports, seen = any(descriptor.is_report for descriptor in descriptors), set()
    for descriptor in descriptors:
        with errors.at(descriptor.token.at):
            for entry in _expand(descriptor):
                key = (entry.meaning, entry.repeat, entry.comment) if has_reports else None
                if not (descriptor.is_report and key in seen):
                    yield entry
                seen.add(key)


def _descriptors(tokens: Iterable[Token], errors: Errors) -> Iterator[_Descriptor]:
    lists: dict[str, tuple[Choice, ...]] = {}
    unused: list[Token] = []
    pattern, count, total, parse, report = None, 1, 0, functools.cache(choices), None
    for token in tokens:
        text = token.text
        if text in (RUN, REPORT) or text.lower() == "--reset":
            _warn_of_unused(unused if text in (RUN, REPORT) else [])
            lists, pattern, count, unused = {}, None, 1, []
            report = token.place[:2] if text == REPORT else report
        elif text[0].isdigit() or not (text[0] in "-$" or "=" in text):
            count, unused = count or _count(lists), []
            total += count
            if total > MAX_PROBLEMS:
                check_problem_count(total, token.at)
            yield _Descriptor(token, lists, pattern, token.place[:2] == report)
        else:
            try:
                if text.lower().startswith("--match="):
                    pattern = _pattern(text.partition("=")[2])
                    unused.append(token)
                elif text.lower().startswith(INCLUDE):
                    hint = f"put it beside {Path(token.at.file).name}"
                    raise Error(f"cannot find the batch file {text[len(INCLUDE) :]!r}", hint=hint)
                elif option := parse(text):
                    lists, count = {**lists, option[0]: option[1]}, 0
                    unused += [token] * (option[1] != _DEFAULT)
            except Error as error:
                errors.add(shell.blame_variable(error, text), token.at)
                # If the error is skipped, what the option would have changed is another problem without it.
                refusal = Choice(text, refusal=f"it needs {text[:40]} of line {token.at.line}, which cannot be read")
                lists, count = {**lists, list_name(text) or _UNKNOWN: (refusal,)}, 0
    _warn_of_unused(unused)


def _warn_of_unused(options: list[Token]) -> None:
    if options:
        listed = " ".join(token.text for token in options[:8])
        warnings.warn(f"{options[0].at}: {listed} does nothing: options apply to the problems after them", stacklevel=1)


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
        raise shell.blame_variable(Error(f"{text[:40]!r} is neither a problem nor an option", hint=hint), text)
    (shapes, refusal), name = shapes_of(match[1].lower()), (match[2] or "").strip('"')
    counted = _COUNTED.fullmatch(name)
    comment, repeat = (counted[1], int(counted[2])) if counted else (name, 1)
    others = (lists[name] for name in (_UNKNOWN, *OPTIONS) if name in lists and not name.startswith("bia"))
    biases = [(dtype, mask) for dtype, masks in _biases(lists) for mask in masks]
    for chosen, bias in itertools.product(itertools.product(*others), biases):
        printed = " ".join([*(choice.text for choice in (*chosen, *bias) if choice.text), text])
        if not descriptor.pattern or descriptor.pattern.search(printed):
            yield Entry(printed, (*chosen, *bias, *refusal), shapes, at, repeat, comment)
