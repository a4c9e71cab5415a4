"""Takes stock of the cache, and removes what has gone longest without use."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen.errors import Error
from kgen.toolchain.cache import cache_dir

# KGEN_CACHE_DIR may name a folder that holds other things, so only names of these forms are kgen's.
_NAME = re.compile(r"(?P<key>[0-9a-f]{32})(\.json)?|\.[0-9a-f]{32}\.partial")
_RECORD_START = b'{"format": '
_WRITING_S = 3600  # a partial file younger than this may belong to a running build


@dataclass(frozen=True)
class Held:
    kind: str
    files: tuple[Path, ...]
    bytes: int
    used: float  # seconds since the epoch
    partial: bool


def contents() -> list[Held]:
    """The least recently used first."""
    held = []
    for folder in cache_dir().glob("*/"):
        groups: dict[str, list[Path]] = {}
        for path in folder.glob("*"):
            if found := _NAME.fullmatch(path.name):
                groups.setdefault(found["key"] or path.name, []).append(path)
        if folder.is_symlink() or not any(_is_record(folder / f"{key}.json") for key in groups):
            continue
        for key, files in groups.items():
            with contextlib.suppress(FileNotFoundError):  # another process has removed it
                statuses = [file.lstat() for file in files]
                size, used = sum(status.st_size for status in statuses), max(status.st_mtime for status in statuses)
                held.append(Held(folder.name, tuple(files), size, used, partial=key.startswith(".")))
    return sorted(held, key=lambda item: item.used)


def prune(held: Sequence[Held], max_age_s: float, max_bytes: float) -> list[Held]:
    """Remove what is older, and then the least recently used until the rest fits. Returns what was removed."""
    now, total, removed = time.time(), sum(item.bytes for item in held), []
    for item in held:
        age_s = now - item.used
        if age_s > _WRITING_S if item.partial else age_s >= max_age_s or total > max_bytes:
            for file in item.files:
                try:
                    file.unlink(missing_ok=True)
                except OSError as error:
                    raise Error(f"cannot remove {file}: {error.strerror}") from None
            total -= item.bytes
            removed.append(item)
    return removed


def _is_record(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return False
    return start.startswith(_RECORD_START) and b'"digest"' in start
