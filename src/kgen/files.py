"""Reads and writes whole files, so that a run which is killed leaves none half written."""

import uuid
from pathlib import Path

from kgen.errors import cannot


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise cannot(f"read {path}", error) from None


def write_file(path: Path, content: bytes) -> None:
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/null, which must not be replaced
            path.write_bytes(content)
        else:
            write_atomically(path.resolve(), content)
    except OSError as error:
        raise cannot(f"write {path}", error) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
