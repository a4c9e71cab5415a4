"""Tuning tables: for one GPU, the schedule that was measured to be fastest on each normalised problem."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kgen.engines.schedule import Knobs
from kgen.errors import NOWHERE, Error, Location
from kgen.lang.parser import parse_part
from kgen.model.program import Program
from kgen.resources import data_dir
from kgen.tables.targets import Target

FORMAT = 1
FOLDER = "tuning"
_FIRST_LINE = f"# kgen tuning table, format {FORMAT}"
_HEADER = "problem\tgpu\ttime_us\tschedule"
_JOINT = re.compile(" then |; ")
_NUMBER = re.compile(r"\b(?:bf|tf|f|s|u)\d\w*|(\d+)")  # the digits of a dtype are no size
_NEAR = 1.25  # the most by which any extent or stride may differ from a row's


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
        return read_knobs(self.schedule, self.at)


def read_knobs(schedule: str, at: Location = NOWHERE) -> Knobs:
    return {knob.name: knob.options[0] for knob in parse_part(schedule, "knobs", at)}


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


def look_up_near(program: Program, target: Target, signature: str) -> Entry | None:
    """The nearest row that differs only in its extents and strides, and by little."""
    pattern, numbers = _apart(signature)
    for path in table_paths(program, target):
        near = []
        for key, entry in read_table(path).items():
            if (other := _apart(key))[0] == pattern:
                ratios = [(max(a, b) + 1) / (min(a, b) + 1) for a, b in zip(numbers, other[1], strict=True)]
                near += [(math.prod(ratios), entry)] if max(ratios, default=1) <= _NEAR else []
        if near:
            return min(near, key=lambda pair: pair[0])[1]
    return None


@functools.lru_cache(maxsize=1 << 14)
def _apart(signature: str) -> tuple[str, list[int]]:
    pattern = _NUMBER.sub(lambda match: "\0" if match[1] else match[0], signature)
    return pattern, [int(digits[:20]) for digits in _NUMBER.findall(signature) if digits]


def look_up_whole(program: Program, target: Target, signatures: Iterable[str]) -> tuple[str, Entry] | None:
    """A row that release 0.1.0 wrote for a whole kernel of several regions, with its key. It acts as a schedule."""
    rows = [row for path in table_paths(program, target) for row in read_table(path).items() if _JOINT.search(row[0])]
    wanted = _pieces(" then ".join(signatures)) if rows else None
    return next((row for row in rows if _pieces(row[0]) == wanted), None)


def _pieces(key: str) -> list[str]:
    """The contraction and the loop nests that a key names, without the words before and the math modes after a nest."""
    pieces = (re.sub(r"^(map|reduction) ", "", piece) for piece in _JOINT.split(key))
    return sorted(piece if piece.startswith("contraction") else piece[: piece.rfind("]")] for piece in pieces)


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
