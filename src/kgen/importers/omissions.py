"""Names the lines of a file that an import leaves out."""

import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path

from kgen.errors import Error, Errors, Location
from kgen.reading import check_problem_count

COMMENTED = "a command after # is taken for a comment and left out; if the # is root's prompt, remove it"
_NAMED_LINES = 20


class Unreadable(Errors):
    """The lines that cannot be read. They stop an import, unless it was asked to `skip` them."""

    def __init__(self, skip: bool = False) -> None:
        super().__init__()
        self.skip = skip
        self.lines: dict[tuple[str, int], tuple[Error, Location]] = {}  # the first error of each

    def add(self, error: Error, at: Location) -> None:
        at = error.at if error.at and error.at.text else at  # a place in a generated kernel is of no use
        self.lines.setdefault((at.file, at.line), (error, at))
        check_problem_count(len(self.lines), at)
        if not self.skip:
            super().add(error, at)

    def first(self) -> list[Error]:
        return [Error(error.cause, at, error.hint) for error, at in self.lines.values()][:_NAMED_LINES]


def with_offer(error: Error, path: Path) -> Error:
    offer = f"to import the rest, run: kgen import {shlex.quote(str(path))} --out specs --skip-unreadable"
    return Error(error.cause, error.at, f"{error.hint}\n  hint: {offer}" if error.hint else offer)


def warn_of_lines(file: str | Path, numbers: Sequence[int], message: str) -> None:
    """One warning for all of them, since a log may have millions."""
    if not numbers:
        return
    first, *others = dict.fromkeys(numbers)
    listed = ", ".join(map(str, others[:_NAMED_LINES]))
    unlisted = f" and {len(others) - _NAMED_LINES:,} more" if len(others) > _NAMED_LINES else ""
    also = f" (also line{'s' * (len(others) > 1)} {listed}{unlisted})" if others else ""
    warnings.warn(f"{file}:{first}: {message}{also}", stacklevel=1)
