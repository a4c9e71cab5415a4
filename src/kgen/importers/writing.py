"""Writes imported kernels as specs. A checksum in the first line tells later imports whether someone edited one."""

import hashlib
from pathlib import Path

from kgen.errors import Error, Location, cannot, raise_all
from kgen.files import write_atomically
from kgen.importers.importer import Imported
from kgen.lang.printer import print_comment, print_kernels
from kgen.reading import read_text

FORMAT = 1


def write_specs(imported: Imported, origin: Path, folder: Path, force: bool = False) -> list[Path]:
    """Writes all of the specs or, if one would replace someone's work, none."""
    bodies = {folder / f"{stem}.kgen": print_kernels(kernels) for stem, kernels in imported.specs.items() if kernels}
    cause = f"this spec was edited, or was not imported from {origin.name}"
    raise_all(
        Error(cause, Location(str(path)), "import to another folder, or replace it with --force")
        for path in bodies
        if not force and path.exists() and not _is_untouched(path, origin)
    )
    for path, body in bodies.items():
        try:
            write_atomically(path, _stamped(body, origin).encode())
        except OSError as error:
            raise cannot(f"write {path}", error) from None
    return list(bodies)


def _stamped(body: str, origin: Path) -> str:
    checksum = hashlib.sha256(body.encode()).hexdigest()[:16]
    return f"{print_comment(f'Imported from {origin.name} (format {FORMAT}, checksum {checksum}).')}\n\n{body}"


def _is_untouched(path: Path, origin: Path) -> bool:
    text = read_text(path)
    return text == _stamped(text.partition("\n\n")[2], origin)
