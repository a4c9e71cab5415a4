"""Picks benchdnn's arguments out of a batch file, a script that runs benchdnn, or what benchdnn printed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kgen.errors import Location
from kgen.importers import shell
from kgen.importers.omissions import COMMENTED, warn_of_lines

# These hold a space, so that no file can. A run starts from the defaults, and a report restates one problem.
RUN, REPORT = "a run", "a report"
STARTS_TOKEN = re.compile(r"--[a-z]|[0-9]+x[0-9x]+:[0-9]", re.IGNORECASE)  # an option or a problem
_WORD = re.compile(r"\S+")
_PROGRAM = re.compile(
    r"""(?<![\w.-])benchdnn(?:\.exe)?["']?(?=\s*$|\s+["']?(?:-[-v]|\d+x|[\\$`^]))"""
    rf"""|{shell.VARIABLE}"?(?=(?:\s+-\S+){{0,20}}\s+--matmul\b)""",
    re.IGNORECASE,
)
_REPORT = re.compile(
    r"__REPRO:([^`]*)|^\s*(?:run|create): +(--.*)|^\s*perf,(?:[^,]*,){1,8}?(--[^,]*(?:,[^,\d][^,]*)*)", re.IGNORECASE
)
_LOOKALIKE = re.compile(r"(?<!\S)(?:\d\w{0,200}:\d+x\d|\d+x[\dx]+:|--matmul\b|--batch=)", re.IGNORECASE)


class Token(NamedTuple):
    text: str
    place: tuple[str, int, int, str]  # a Location's fields; few tokens ever need one

    @property
    def at(self) -> Location:
        return Location(*self.place)


def holds_command(text: str) -> bool:
    found = shell.commands(_PROGRAM, text.split("\n"), "") if re.search("(?i)benchdnn", text) else ()
    return any(map(_has_problem, found))


def words(text: str, file: str) -> Iterator[Token]:
    """All that a batch file holds outside its comments. Of a script or a log, only what concerns benchdnn."""
    lines = text.split("\n")
    runs: dict[int, list[shell.Command]] = defaultdict(list)
    commented = []
    for command in shell.commands(_PROGRAM, lines, file):
        if STARTS_TOKEN.match(command.at.text.lstrip()) and not command.is_commented:  # the name of a problem or a file
            continue
        if not command.is_commented:
            runs[command.at.line].append(command)
        elif _has_problem(command):
            commented.append(command.at.line)
    warn_of_lines(file, commented, COMMENTED)
    is_batch, read_to, is_continued = not runs and not any(map(_report, lines)), 0, False
    for number, line in enumerate(lines, start=1):
        found: list[Token] = []
        for command in runs.get(number, ()):
            found.append(Token(RUN, (file, number, command.at.column, line)))
            found += (Token(word.text, (file, word.at.line, word.at.column, word.at.text)) for word in command.words)
            read_to = command.lines[-1]
        if number <= read_to:
            own: Iterable[Token] = found
        elif not is_batch and (span := _report(line)):
            own = (Token(REPORT, (file, number, 1, line)), *_line_words(file, number, line, *span))
        elif is_batch or is_continued or STARTS_TOKEN.match(line.lstrip()) or _LOOKALIKE.search(line.partition("#")[0]):
            own = _line_words(file, number, line, 0, len(line))
        else:
            continue
        for token in own:
            is_continued = token.text.endswith("\\")
            yield token


def _has_problem(command: shell.Command) -> bool:
    return any(_LOOKALIKE.match(word.text) and word.text.lower() != "--matmul" for word in command.words)


def _report(line: str) -> tuple[int, int] | None:
    match = None if line.lstrip().startswith("#") else _REPORT.search(line)
    return match.span(match.lastindex or 0) if match else None


def _line_words(file: str, number: int, line: str, start: int, end: int) -> Iterator[Token]:
    for match in _WORD.finditer(line, start, end):
        if match[0][0] == "#":
            return
        yield Token(match[0], (file, number, match.start() + 1, line))
