"""What an importer is. Each module or package here that has an `IMPORTER` is one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kgen.errors import Errors, Location
from kgen.model.syntax import Kernel


@dataclass(frozen=True)
class Source:
    path: Path
    text: str  # decoded, with "\n" for every line end
    dtype: str | None = None  # `--dtype`, for formats that give none


@dataclass(frozen=True)
class Skipped:
    """A problem of an imported file that no kernel can express."""

    name: str
    at: Location
    reason: str
    repeat: int = 1


@dataclass(frozen=True)
class Imported:
    specs: Mapping[str, tuple[Kernel, ...]]  # by the stem of the file that `kgen import` writes them to
    skipped: tuple[Skipped, ...] = ()
    report: Mapping[str, Any] = field(default_factory=dict)  # what `kgen import --json` adds for this format

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernels in self.specs.values() for kernel in kernels]


@dataclass(frozen=True)
class Importer:
    name: str  # as `--from` takes it
    recognises: Callable[[str], bool]  # from the text
    read: Callable[[Source, Errors], Imported]  # it adds each line that it cannot read to the errors
    takes_dtype: bool = False
