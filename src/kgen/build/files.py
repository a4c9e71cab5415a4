"""Reads and writes the files that a user asks for."""

from pathlib import Path

from kgen.errors import Error
from kgen.toolchain.cache import write_atomically


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def write_file(path: Path, content: bytes) -> None:
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/null, which must not be replaced
            path.write_bytes(content)
        else:
            write_atomically(path.resolve(), content)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
