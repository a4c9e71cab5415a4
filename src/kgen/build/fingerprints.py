"""Digests of kgen's own files, so that nothing cached outlives the code that made it."""

import functools
from collections.abc import Iterable
from pathlib import Path

from kgen.resources import PACKAGE, data_dir
from kgen.toolchain.cache import digest

# These come before a kernel, or only call what chooses and checks one.
_FRONT = ("api", "bench", "cli", "doctor.py", "export", "importers", "report", "tune")
_GENERATOR = ("emit", "engines", "normal")  # these reach a check only through a source and a plan


@functools.cache
def generator_digest() -> str:
    """Of all that decides a problem's instance and plan, tuning tables aside."""
    templates = data_dir("templates")
    sources = (path for path in templates.rglob("*") if path.is_file())
    return digest([_code_digest(without=_FRONT), _files_digest(templates, sources)])


@functools.cache
def validator_digest() -> str:
    """Of all that launches an instance, judges it and times it."""
    return _code_digest(without=(*_FRONT, *_GENERATOR))


def _code_digest(without: tuple[str, ...]) -> str:
    files = (path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in without)
    return _files_digest(PACKAGE, files)


def _files_digest(root: Path, files: Iterable[Path]) -> str:
    return digest(part for path in sorted(files) for part in (path.relative_to(root).as_posix(), path.read_bytes()))
