"""Reads and writes whole files, so that a run which is killed leaves none half written."""

import contextlib
import functools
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
            clear_partials(path.resolve().parent)
            write_atomically(path.resolve(), content)
    except OSError as error:
        raise cannot(f"write {path}", error) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        while True:
            partial.write_bytes(content)
            with contextlib.suppress(FileNotFoundError):  # another run has just cleared the folder's partial files
                partial.replace(path)
                return
    finally:
        partial.unlink(missing_ok=True)


def clear_partials(folder: Path) -> None:
    """Removes what killed runs were writing. A folder may be large, so each process looks only once."""
    with contextlib.suppress(OSError):  # whoever writes there next will say what is wrong with it
        _clear_once(folder.absolute())


@functools.cache
def _clear_once(folder: Path) -> None:
    for path in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        with contextlib.suppress(OSError):  # it is gone, or it is another user's
            path.unlink()
