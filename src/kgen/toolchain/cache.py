"""A folder of files named by what they were made from. Builds may share it, and may be killed at any moment."""

import contextlib
import functools
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.errors import Error
from kgen.files import write_atomically

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    path: Path
    facts: dict[str, Any]
    cached: bool


@dataclass(frozen=True)
class Parcel:
    """An entry on its way to another machine's cache."""

    kind: str
    key: str
    content: bytes
    facts: dict[str, Any]


def cache_dir() -> Path:
    return _folder(*map(os.environ.get, ("KGEN_CACHE_DIR", "XDG_CACHE_HOME", "HOME"))).absolute()


@functools.cache
def _folder(own: str | None, caches: str | None, home: str | None) -> Path:
    return Path(own) if own else (Path(caches) if caches else Path(home or Path.home(), ".cache")) / "kgen"


def digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()[:32]


def find(kind: str, key: str) -> Entry | None:
    """The entry, unless it is absent or damaged."""
    path = cache_dir().joinpath(kind, key)
    try:
        record = json.loads(_read(f"{path}.json"))
        if record["format"] == FORMAT and record["digest"] == digest([_read(path), json.dumps(record["facts"])]):
            with contextlib.suppress(OSError):  # a cache that cannot be written to still serves
                os.utime(path)  # for pruning by last use
            return Entry(path, record["facts"], cached=True)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _read(path: str | Path) -> bytes:
    with io.FileIO(path) as file:  # unbuffered, since a build with nothing to do reads thousands
        return file.readall()


def store(kind: str, key: str, content: bytes, facts: dict[str, Any]) -> Entry:
    path = cache_dir() / kind / key
    record = {"format": FORMAT, "digest": digest([content, json.dumps(facts)]), "facts": facts}
    try:
        write_atomically(path, content)
        write_atomically(path.with_suffix(".json"), json.dumps(record).encode())
    except OSError as error:
        hint = "free some space, or set KGEN_CACHE_DIR to another folder"
        raise Error(f"cannot write to the cache at {cache_dir()}: {error.strerror}", hint=hint) from None
    return Entry(path, facts, cached=False)


def forget(kind: str, key: str) -> None:
    path = cache_dir() / kind / key
    for file in (path.with_suffix(".json"), path):
        with contextlib.suppress(OSError):
            file.unlink()


def find_or_make(kind: str, key: str, make: Callable[[], tuple[bytes, dict[str, Any]]]) -> Entry:
    return find(kind, key) or store(kind, key, *make())


def export(path: Path) -> Parcel | None:
    entry = find(path.parent.name, path.name)
    return Parcel(path.parent.name, path.name, path.read_bytes(), entry.facts) if entry else None


def adopt(parcel: Parcel) -> Path:
    return find_or_make(parcel.kind, parcel.key, lambda: (parcel.content, parcel.facts)).path
