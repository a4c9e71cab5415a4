"""Tuning tables: for one GPU, the schedule that was measured to be fastest on each normalised problem."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kgen.engines.schedule import Knobs
from kgen.errors import Error, Location
from kgen.lang.parser import parse_part
from kgen.model.program import Program
from kgen.resources import data_dir
from kgen.tables.targets import Target

FORMAT = 1
FOLDER = "tuning"
_FIRST_LINE = f"# kgen tuning table, format {FORMAT}"
_HEADER = "problem\tgpu\ttime_us\tschedule"


class StaleTuningWarning(UserWarning):
    """A table names a schedule that kgen no longer has for that problem."""


@dataclass(frozen=True)
class Entry:
    gpu: str  # the card that it was measured on
    time_us: float
    schedule: str
    at: Location

    @property
    def knobs(self) -> Knobs:
        return {knob.name: knob.options[0] for knob in parse_part(self.schedule, "knobs", self.at)}


Table = Mapping[str, Entry]  # by the problem's signature


def table_path(folder: Path, target: Target) -> Path:
    return folder / FOLDER / f"{target.name}.tsv"


def table_paths(program: Program, target: Target) -> list[Path]:
    """The tables that bear on a kernel: beside its file or in a folder above, nearest first, then kgen's own."""
    folders = [*Path(program.kernel.at.file).resolve().parents, data_dir("specs")]
    return [path for folder in dict.fromkeys(folders) if (path := table_path(folder, target)).is_file()]


def nearest_table(path: Path, target: Target) -> Path:
    """The table that specs at this path would use first, or else where to start one."""
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    existing = (table for above in (folder, *folder.parents) if (table := table_path(above, target)).is_file())
    return next(existing, table_path(folder, target))


def look_up(program: Program, target: Target, signature: str) -> Entry | None:
    tables = (read_table(path) for path in table_paths(program, target))
    return next((table[signature] for table in tables if signature in table), None)


def read_table(path: Path) -> Table:
    status = path.stat()
    return _read(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=32)
def _read(path: Path, *version: int) -> Table:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    if not lines or lines[0].strip() != _FIRST_LINE:
        at = Location(str(path), text="".join(lines[:1]))
        raise Error(f"this is not a tuning table of format {FORMAT}", at, "upgrade kgen, or move the file away")
    table = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip() or line.startswith("#") or line.strip() == _HEADER:
            continue
        at = Location(str(path), number, 1, line)
        try:
            signature, gpu, time_us, schedule = (cell.strip().strip('"') for cell in line.strip().split("\t"))
            table[signature] = Entry(gpu, float(time_us), schedule, at)
        except ValueError:
            hint = f"it has four cells with tabs between them: {', '.join(_HEADER.split())}"
            raise Error("this row cannot be read", at, hint) from None
    return table


def format_table(table: Table) -> str:
    rows = (f"{key}\t{entry.gpu}\t{entry.time_us:.2f}\t{entry.schedule}" for key, entry in sorted(table.items()))
    return "\n".join([_FIRST_LINE, _HEADER, *rows]) + "\n"
