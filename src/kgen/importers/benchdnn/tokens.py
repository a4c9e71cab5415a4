"""Splits a batch file into tokens, and follows its includes."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kgen.errors import Error, Location
from kgen.reading import MAX_SPEC_BYTES, read_text

MAX_INCLUDE_DEPTH = 32
MAX_INCLUDES = 10_000
MAX_TOKENS = 300_000
_WORD = re.compile(r"\S+")
_STARTS_TOKEN = re.compile(r"--[a-z]|[0-9]+x[0-9x]+:[0-9]", re.IGNORECASE)  # an option or a problem
_INCLUDE = "--batch="


class Token(NamedTuple):
    text: str
    place: tuple[str, int, int, str]  # a Location's fields; few tokens ever need one

    @property
    def at(self) -> Location:
        return Location(*self.place)


def split(text: str, file: str) -> Iterator[Token]:
    """A token that ends in a backslash is glued to the next, and so is the one before a lone backslash.

    A shell's lone backslash separates. It is taken so between whole tokens, which no batch file would glue.
    """
    pieces: list[str] = []
    place, glued, lone = (file, 1, 1, ""), False, False
    for number, line in enumerate(text.split("\n"), start=1):
        for match in _WORD.finditer(line):
            word = match[0]
            if word[0] == "#":
                break
            if lone and pieces and not pieces[-1].endswith((",", ":", "+", "=")) and _STARTS_TOKEN.match(word):
                glued = False
            if pieces and not glued and word != "\\":
                yield Token("".join(pieces), place)
                pieces = []
            if not pieces:
                place = (file, number, match.start() + 1, line)
            glued, lone = word[-1] == "\\", word == "\\"
            if not lone:
                pieces.append(word.removesuffix("\\"))
    if pieces:
        yield Token("".join(pieces), place)


class Stream:
    """The tokens of a file, with those of each included file in place of its `--batch`."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._folders: dict[Path, None] = {}
        self._found: dict[tuple[Path, str], tuple[Path, str]] = {}
        self._resolve = functools.cache(os.path.realpath)
        self._tokens = self._includes = self._characters = 0

    def read(self, path: Path, text: str) -> Iterator[Token]:
        self._characters += len(text)
        if self._characters > MAX_SPEC_BYTES:
            cause = f"with its includes, the batch file is larger than {MAX_SPEC_BYTES >> 20} MiB"
            raise Error(cause, Location(str(path)), "build it in parts")
        self._open.append(self._resolve(path))
        self._folders[path.parent] = None
        for token in split(text, str(path)):
            self._tokens += 1
            if self._tokens > MAX_TOKENS:
                raise Error(f"there are more than {MAX_TOKENS:,} options and problems", token.at, "build it in parts")
            if token.text[: len(_INCLUDE)].lower() == _INCLUDE:
                yield from self.read(*self._include(token, path))
            else:
                yield token
        self._open.pop()

    def _include(self, token: Token, including: Path) -> tuple[Path, str]:
        name = token.text[len(_INCLUDE) :]
        self._includes += 1
        if self._includes > MAX_INCLUDES:
            raise Error(f"there are more than {MAX_INCLUDES:,} includes", token.at, "build the file in parts")
        if len(self._open) > MAX_INCLUDE_DEPTH:
            raise Error(f"includes nest more than {MAX_INCLUDE_DEPTH} deep", token.at, "include the files side by side")
        if (including, name) not in self._found:
            candidates = (folder / name.replace("\\", "/") for folder in (including.parent, *self._folders, Path()))
            if not (path := next(filter(os.path.isfile, candidates), None)):
                raise Error(f"cannot find the batch file {name!r}", token.at, f"put it beside {including.name}")
            self._found[including, name] = path, read_text(path, MAX_SPEC_BYTES)
        found = self._found[including, name]
        if self._resolve(found[0]) in self._open:
            raise Error(f"{name} includes itself", token.at, "remove the --batch that closes the cycle")
        return found
