"""The lock: a digest of every generated source, so that a repository need not hold the sources themselves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kgen.errors import Error, Location
from kgen.reading import read_text
from kgen.toolchain.cache import digest

FORMAT = 1
LOCK_NAME = "kgen.lock"
_FIRST_LINE = "# kgen lock, format {}. `kgen generate` writes it."
_ENTRY = re.compile(r"([0-9a-f]{12})\s+(\S+/\S+)")


@dataclass(frozen=True)
class Lock:
    digests: Mapping[str, str] = field(default_factory=dict)  # by the source's path below the output folder
    keep: tuple[str, ...] = ()  # the specs whose sources belong in version control; with none, all do
    damage: tuple[Location, ...] = ()  # lines that mean nothing, such as a merge's markers


def short_digest(text: str) -> str:
    return digest([text])[:12]


def read_lock(out: Path) -> Lock:
    path = out / LOCK_NAME
    lines = [line.strip() for line in read_text(path).split("\n")] if path.exists() else []
    if not any(lines):
        return Lock()
    version = re.match(r"# kgen lock, format (\d+)", first := next(filter(None, lines)))
    at = Location(str(path), lines.index(first) + 1, 1, first)
    if not version:
        raise Error("kgen did not write this file, and leaves it alone", at, "move it away, or choose another --out")
    if version[1] != str(FORMAT):
        raise Error(f"this lock is of format {version[1]}, and this kgen knows {FORMAT}", at, "upgrade kgen")
    digests, keep, damage = {}, [], []
    for number, line in enumerate(lines, start=1):
        if entry := _ENTRY.fullmatch(line):
            digests[entry[2]] = entry[1]
        elif line.startswith("keep "):
            keep.append(line.removeprefix("keep "))
        elif line and not line.startswith("#"):
            damage.append(Location(str(path), number, 1, line))
    return Lock(digests, tuple(dict.fromkeys(keep)), tuple(damage))


def format_lock(lock: Lock) -> str:
    entries = (f"{value} {name}" for name, value in sorted(lock.digests.items()))
    return "\n".join([_FIRST_LINE.format(FORMAT), *(f"keep {path}" for path in sorted(lock.keep)), *entries]) + "\n"
