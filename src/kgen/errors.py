"""What a user is told when something is wrong."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_SHOWN_COLUMNS = 160
_SHOWN_ERRORS = 20
_LONG_NAME = 6  # without its last letter, a longer one is no other word
_REMEDIES: dict[int | None, str] = {
    errno.ENOENT: "check the path; a relative one starts from the working directory",
    errno.EISDIR: "name a file, not a folder",
    errno.ENOSPC: "free some space, or name a place on another disk",
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR), "a file stands where the path needs a folder; name another place"),
    **dict.fromkeys((errno.EACCES, errno.EPERM), "change its permissions, or name another place"),
}


@dataclass(frozen=True)
class Location:
    """A place in a user's file. Lines and columns count from 1."""

    file: str
    line: int = 1
    column: int = 1
    text: str = ""  # the whole line, for showing

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> list[str]:
        """The line, cut to fit a terminal, and a caret under the column."""
        if not self.text.strip():
            return []
        start = max(0, self.column - _SHOWN_COLUMNS // 2) if len(self.text) > _SHOWN_COLUMNS else 0
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : start + _SHOWN_COLUMNS])
        return [f"  {shown.rstrip()}", "  " + " " * (self.column - 1 - start) + "^"]


NOWHERE = Location("<generated>")


class Error(Exception):
    """Any error that a user can cause."""

    def __init__(self, cause: str, at: Location | None = None, hint: str | None = None) -> None:
        super().__init__(cause, at, hint)
        self.cause, self.at, self.hint = cause, at, hint

    def __str__(self) -> str:
        lines = [f"{self.at}: {self.cause}", *self.at.excerpt()] if self.at else [self.cause]
        return "\n".join([*lines, f"  hint: {self.hint}"] if self.hint else lines)


class Unsupported(Error):
    """Valid input that kgen cannot build."""


class Failure(Error):
    """A kernel did not compile, did not run to its end, or gave a wrong answer."""


def cannot(action: str, error: OSError) -> Error:
    """For a file that could not be read or written."""
    return Error(f"cannot {action}: {error.strerror}", hint=_REMEDIES.get(error.errno, "name another place"))


def raise_all(errors: Iterable[Error]) -> None:
    """Raise the errors as one, if there are any, so that one run reports them all."""
    distinct = {str(error): error for error in errors}
    if len(distinct) > 1:
        raise Error("\n".join(distinct))
    for error in distinct.values():
        raise error


class Errors:
    """Gathers the errors of one file, up to as many as anyone would read."""

    def __init__(self) -> None:
        self._found: dict[str, Error] = {}

    def add(self, error: Error, at: Location) -> None:
        """`at` is for an error that has no place of its own."""
        located = Error(error.cause, error.at or at, error.hint)
        self._found[str(located)] = located
        if len(self._found) >= _SHOWN_ERRORS:
            raise_all([*self._found.values(), Error(f"{at.file}: stopped after {_SHOWN_ERRORS} errors")])

    @contextlib.contextmanager
    def at(self, at: Location) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.add(error, at)

    def check(self) -> None:
        raise_all(self._found.values())


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for a word that is not one of `known`."""
    spellings = {name.lower(): name for name in sorted(known)}
    if variants := [name for lower, name in spellings.items() if lower.startswith(f"{word.lower()}_")]:
        return f"did you mean {' or '.join(variants[:3])}?"
    if close := difflib.get_close_matches(word.lower(), spellings, n=1):
        return f"did you mean {spellings[close[0]]}?"
    return f"known: {', '.join(spellings.values())}" if spellings else "none is declared"


def suggest_spelling(word: str, known: Iterable[str]) -> str:
    """For a function or a type. One that kgen lacks is often a letter away from another, which gives other numbers.

    So this offers only what a slip of the fingers explains: two letters swapped, or one lost or doubled.
    """
    names, typed = sorted(known), word.lower()

    def slips(name: str) -> Iterator[str]:
        yield from (name, name.replace("_", ""))
        yield from [name[:-1]] * (len(name) > _LONG_NAME and name[-1].isalpha() and name[-2].isalpha())
        for i in range(len(name) - 1):
            yield name[:i] + name[i + 1] + name[i] + name[i + 2 :]
            if i and name[i].isalpha():
                yield from (name[:i] + name[i + 1 :], name[:i] + name[i] + name[i:])

    likely = [name for name in names if name.startswith(f"{typed}_") or typed in slips(name)]
    return f"did you mean {' or '.join(likely[:3])}?" if likely else f"known: {', '.join(names)}"
