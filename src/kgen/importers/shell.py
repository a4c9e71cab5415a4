"""Finds a program's commands in a script, a log, or text that was pasted from a terminal or a page."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kgen.errors import Error, Location

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;`])+|[;`]""")
_ENDS_COMMAND = re.compile(r"[#;`|&]|\d?>")
_COMMENT = re.compile(r"(?<!\S)#(?!\d)")  # a log may number its workers: #3
# Root's prompt may end in a # that stands alone: "box:~/build #", "(venv) [root@box build] #", "/src #".
_PROMPT = re.compile(r"\s*(?:\(\S{1,80}\) )?(?:[\w.@-]+:[~/]\S*|[\w.-]+@[\w.-]+(?: [~/]\S*)?|\[[^\]]*\]|[~/]\S*) #\s")
_OPEN_QUOTE = re.compile(r"""(["'])[^\s"']*$""")
_BREAK = re.compile(r"\s[`^]\s*$")  # PowerShell's and cmd's
_SECOND_PROMPT = re.compile(r"(?:>+\s+(?=-|\d))?")
_WRAPPED = re.compile(r"\s*(?:--[a-z]|-[A-Za-z]\s)")
_PREFIX_LENGTH = 500
VARIABLE = r"\$\{?\w+\}?"


@dataclass(frozen=True)
class Word:
    text: str  # with its backslashes, and without its quotes
    at: Location


@dataclass(frozen=True)
class Command:
    program: str
    before: str  # on its line: a prompt, a path, a logger's tag
    words: tuple[Word, ...]
    at: Location
    is_commented: bool

    @property
    def lines(self) -> range:
        return range(self.at.line, (self.words[-1] if self.words else self).at.line + 1)


def commands(program: re.Pattern[str], lines: Sequence[str], file: str) -> Iterator[Command]:
    """`program` matches up to the first argument."""
    last = 0
    for number, line in enumerate(lines, start=1):
        if not program.search(line):
            continue
        prompt = _PROMPT.match(line, 0, _PREFIX_LENGTH)
        comment = _COMMENT.search(line, prompt.end() if prompt else 0)
        matches = list(program.finditer(line))
        for match, end in zip(matches, [*(later.start() for later in matches[1:]), len(line)], strict=True):
            if number <= last and not match[0].strip():  # the line before has named the program
                continue
            before = line[max(0, match.start() - _PREFIX_LENGTH) : match.start()]
            words = _words(program, lines, Location(file, number, match.end() + 1, line), end, before + match[0])
            at = Location(file, number, match.start() + 1, line)
            command = Command(match[0], before, tuple(words), at, bool(comment and comment.start() < match.start()))
            last = last if command.is_commented else command.lines[-1]
            yield command


def _words(program: re.Pattern[str], lines: Sequence[str], origin: Location, end: int, opening: str) -> Iterator[Word]:
    quote = _OPEN_QUOTE.search(opening)
    closer = quote[1] if quote and opening.count(quote[1]) % 2 else ")" * (opening.count("(") > opening.count(")"))
    number, line, start = origin.line, origin.text, origin.column - 1
    while True:
        if closer and (closed := line.find(closer, start, end)) >= 0:
            end = closed
        goes_on = end == len(line)
        broken = _BREAK.search(line, start) if goes_on and "`" not in opening else None
        for match in _WORD.finditer(line, start, broken.start() if broken else end):
            if _ENDS_COMMAND.match(match[0]):
                return
            if text := re.sub("[\"']", "", match[0]):
                yield Word(text, Location(origin.file, number, match.start() + 1, line))
        if not goes_on or number == len(lines):
            return
        is_continued, line = broken or line.rstrip().endswith("\\"), lines[number]
        if not (is_continued or _WRAPPED.match(line)):
            return
        prompt, following = _SECOND_PROMPT.match(line), program.search(line)
        number, start = number + 1, prompt.end() if prompt else 0
        end = line.rfind(" ", 0, following.start()) + 1 if following and following[0].strip() else len(line)


def blame_variable(error: Error, arguments: str) -> Error:
    """`error`, unless the arguments that caused it are the shell's to expand."""
    if variable := re.search(rf"{VARIABLE}|\$[@*(]", arguments):
        hint = "kgen does not run a script: put echo before the command, run it, and import what it prints"
        return Error(f"only the shell knows the value of {variable[0]}", error.at, hint)
    return error
