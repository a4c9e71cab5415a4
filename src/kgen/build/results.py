"""The results file. Its field names are public; a fact that was not measured is null."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from kgen.errors import Error, Location
from kgen.toolchain.cache import write_atomically

FORMAT = 1
Status = Literal["passed", "compiled", "unsupported", "failed"]
_WORST_LAST: tuple[Status, ...] = ("passed", "compiled", "unsupported", "failed")


@dataclass(frozen=True)
class RunResult:
    status: Status
    instance: str | None = None
    schedule: str | None = None
    reason: str | None = None
    checked_on: str | None = None
    checked_size: str | None = None
    error: float | None = None
    time_us: float | None = None
    floor_us: float | None = None
    peer: str | None = None
    peer_us: float | None = None
    peers: Any = None  # every peer that `kgen bench` tried, as JSON


@dataclass(frozen=True)
class InstanceResult:
    name: str
    engine: str
    file: str
    cached: bool | None = None
    compile_s: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None


def listed(name: str, kernel: str | None, repeat: int, at: Location) -> dict[str, Any]:
    return {"name": name, "kernel": kernel, "repeat": repeat, "source": f"{at.file}:{at.line}"}


def summarised(runs: Sequence[RunResult]) -> dict[str, Any]:
    """A problem shows the worst status of its runs, and the fastest instance."""
    worst = max(runs, key=lambda run: _WORST_LAST.index(run.status))
    fastest = min(runs, key=lambda run: (run.time_us is None, run.time_us, run.instance is None))
    errors = [run.error for run in runs if run.error is not None]
    overall = {"status": worst.status, "reason": worst.reason, "error": max(errors, default=None)}
    return asdict(fastest) | overall | {"runs": [asdict(run) for run in runs]}


def write_json(path: Path, content: dict[str, Any]) -> None:
    try:
        write_atomically(path, (json.dumps({"format": FORMAT, **content}, indent=1) + "\n").encode())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
