"""Tells convolution commands from the rest of a file, and names the lines that only look like one."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kgen.errors import Location
from kgen.importers import shell
from kgen.importers.conv_commands import ck_profiler, miopen
from kgen.importers.omissions import COMMENTED, warn_of_lines

_OPERATION = rf"(?:{'|'.join(miopen.OPERATIONS)})\s+(?:-[a-z]|--\w+)\s+[\w$]|grouped_conv_\w{{1,40}}\s+\d+\s+\d"
# A script may keep the program's path in a variable, and a list may leave it out.
_PROGRAM = re.compile(
    rf"""(?:MIOpenDriver|ckProfiler)(?:\.exe)?["':]?(?=\s+\S)|(?:{shell.VARIABLE}"?\s+|^\s*+)(?={_OPERATION})""",
    re.IGNORECASE,
)
_LOOKALIKE = re.compile(rf"(?<![\w-])(?:{_OPERATION})|\[LogCmd|^\s*(?:-[a-z]\s+\d+\s+){{2}}", re.IGNORECASE)
_SIGN = re.compile(r"MIOpenDriver|ckProfiler|conv\w{0,20}\s+[-\d]", re.IGNORECASE)
_LOGGED = re.compile(r"MIOpen(?:\(\w+\))?:|\[LogCmd", re.IGNORECASE)
_ARGUMENT = re.compile(r"-|\d|\$")


@dataclass(frozen=True)
class Command:
    program: Literal["miopendriver", "ckprofiler"]
    words: tuple[shell.Word, ...]  # the operation, then its arguments
    at: Location
    role: Literal["typed", "call", "search"]  # MIOpen logs each call, and each search for an algorithm


def holds_convolution(text: str) -> bool:
    return bool(_SIGN.search(text)) and any(map(_is_convolution, _commands(text.split("\n"), "")))


def convolutions(text: str, file: str) -> Iterator[Command]:
    lines, previous = text.split("\n"), None
    named: set[int] = set()
    omitted: dict[str, list[int]] = defaultdict(list)
    for found in _commands(lines, file):
        if not _is_convolution(found):
            if found.words[1:] and _ARGUMENT.match(found.words[1].text) and not found.is_commented:
                omitted[f"{found.words[0].text!r} is not a convolution, and is left out"].append(found.at.line)
                named.update(found.lines)
            continue
        named.update(found.lines)
        if found.is_commented:
            omitted[COMMENTED].append(found.at.line)
        elif not _echoes(found, previous):
            yield _command(found)
        previous = None if found.is_commented else found
    omitted["this looks like part of a command, and is left out: it follows no MIOpenDriver or ckProfiler"] = [
        number for number, line in enumerate(lines, start=1) if number not in named and _LOOKALIKE.search(line)
    ]
    for message, numbers in omitted.items():
        warn_of_lines(file, numbers, message)


def _commands(lines: list[str], file: str) -> Iterator[shell.Command]:
    """Without the backslashes that break lines, and that flags such as -# and -$ need."""
    for found in shell.commands(_PROGRAM, lines, file):
        words = (
            shell.Word(word.text.replace("\\", ""), word.at) if "\\" in word.text else word for word in found.words
        )
        yield replace(found, words=tuple(word for word in words if word.text))


def _is_convolution(found: shell.Command) -> bool:
    """Or may be one. A title such as "MIOpenDriver convolutions" is none."""
    if not found.words:
        return False
    operation, has_arguments = found.words[0].text.lower(), any(_ARGUMENT.match(word.text) for word in found.words[1:])
    if operation in miopen.OPERATIONS or operation in ck_profiler.OPERATIONS:
        return has_arguments or not found.is_commented
    if found.is_commented:
        return "conv" in operation and has_arguments
    return operation[0] == "$" or ((operation[0] == "-" or "conv" in operation) and has_arguments)


def _echoes(found: shell.Command, typed: shell.Command | None) -> bool:
    """The driver starts by printing its arguments, after its bare name."""
    if not (typed and typed.before.strip()) or found.before.strip() or found.at.line != typed.lines[-1] + 1:
        return False
    return [word.text for word in found.words] == [word.text for word in typed.words]


def _command(found: shell.Command) -> Command:
    program, words = found.program.lower(), found.words
    is_ck = "ckprofiler" in program or ("miopendriver" not in program and words[0].text.lower().startswith("grouped"))
    is_logged, is_search = _LOGGED.search(found.before), "[logcmdfind" in found.before.lower()
    role: Literal["typed", "call", "search"] = "search" if is_search else "call" if is_logged else "typed"
    return Command("ckprofiler" if is_ck else "miopendriver", words, found.at, role)
