"""Reads a user's file as text, and states how much input kgen takes."""

import re
from pathlib import Path

from kgen.errors import Error, Location, cannot

MAX_SPEC_BYTES = 8 << 20
MAX_FILE_BYTES = 128 << 20  # of a log or a table
MAX_PROBLEMS = 100_000


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """With "\\n" for every line end. A byte that is not UTF-8 becomes U+FFFD, which only a comment can hold."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(limit + 1) if path.stat().st_size <= limit else None
    except OSError as error:
        raise cannot(f"read {path}", error) from None
    if text is None or len(text) > limit:
        raise Error(f"the file is larger than {limit >> 20} MiB", Location(str(path)), "split it")
    if "\0" in text[:1024]:
        raise Error(
            "the file is not UTF-8 text", Location(str(path)), "if it is UTF-16 or a workbook, save it as UTF-8"
        )
    return text


def without_markup(text: str) -> str:
    """Without a terminal's colours and markdown's code fences, which come along when text is copied. Lines stay put."""
    text = re.sub(r"\x1b\[[0-9;]{0,40}[mK]", "", text)
    return re.sub(r"(?m)^ {0,8}```+[\w-]* *$", "", text) if "```" in text else text


def check_problem_count(count: int, at: Location | None = None) -> None:
    if count > MAX_PROBLEMS:
        raise Error(f"this makes more than {MAX_PROBLEMS:,} problems", at, "list fewer, or build them in parts")
