"""Splits a batch file into tokens, and follows its includes."""

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kgen.errors import Error, Location
from kgen.importers.benchdnn.transcripts import REPORT, RUN, STARTS_TOKEN, Token, words
from kgen.reading import MAX_SPEC_BYTES, read_text

MAX_INCLUDE_DEPTH = 32
MAX_INCLUDES = 10_000
MAX_TOKENS = 300_000
INCLUDE = "--batch="


def _glued(found: Iterable[Token]) -> Iterator[Token]:
    """A word that ends in a backslash is glued to the next, and so is the one before a lone backslash.

    A shell's lone backslash separates. It is taken so between whole tokens, which no batch file would glue.
    """
    pieces: list[str] = []
    place, glued, lone = ("", 1, 1, ""), False, False
    for word, word_place in found:
        is_whole = lone and pieces and not pieces[-1].endswith((",", ":", "+", "=")) and STARTS_TOKEN.match(word)
        if is_whole or word in (RUN, REPORT) or (pieces and pieces[0] in (RUN, REPORT)):
            glued = False
        if pieces and not glued and word != "\\":
            yield Token("".join(pieces), place)
            pieces = []
        if not pieces:
            place = word_place
        glued, lone = word[-1] == "\\", word == "\\"
        if not lone:
            pieces.append(word.removesuffix("\\"))
    if pieces:
        yield Token("".join(pieces), place)


class Stream:
    """The tokens of a file, with those of each included file in place of its `--batch`, if it is found."""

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
        for token in _glued(words(text, str(path))):
            self._tokens += 1
            if self._tokens > MAX_TOKENS:
                raise Error(f"there are more than {MAX_TOKENS:,} options and problems", token.at, "build it in parts")
            if token.text[: len(INCLUDE)].lower() == INCLUDE and (included := self._include(token, path)):
                yield from self.read(*included)
            else:
                yield token
        self._open.pop()

    def _include(self, token: Token, including: Path) -> tuple[Path, str] | None:
        name = token.text[len(INCLUDE) :]
        self._includes += 1
        if self._includes > MAX_INCLUDES:
            raise Error(f"there are more than {MAX_INCLUDES:,} includes", token.at, "build the file in parts")
        if len(self._open) > MAX_INCLUDE_DEPTH:
            raise Error(f"includes nest more than {MAX_INCLUDE_DEPTH} deep", token.at, "include the files side by side")
        if (including, name) not in self._found:
            candidates = (folder / name.replace("\\", "/") for folder in (including.parent, *self._folders, Path()))
            if not (path := next(filter(os.path.isfile, candidates), None)):
                return None
            self._found[including, name] = path, read_text(path, MAX_SPEC_BYTES)
        found = self._found[including, name]
        if self._resolve(found[0]) in self._open:
            raise Error(f"{name} includes itself", token.at, "remove the --batch that closes the cycle")
        return found
