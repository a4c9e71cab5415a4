"""Writes instances' sources."""

from collections.abc import Iterable
from pathlib import Path

from kgen.emit.source import source
from kgen.plan import Instance
from kgen.toolchain.cache import write_atomically


def source_path(out: Path, instance: Instance) -> Path:
    return out / instance.target.name / f"{instance.name}.{'cu' if instance.target.dialect == 'cuda' else 'hip'}"


def write_sources(out: Path, instances: Iterable[Instance]) -> None:
    for instance in instances:
        path, content = source_path(out, instance), source(instance).encode()
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
