"""The results file. Its field names are public; a fact that was not measured is null."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kgen.errors import Location
from kgen.files import write_file

FORMAT = 1
Status = Literal["passed", "compiled", "unsupported", "failed"]
STATUSES: tuple[Status, ...] = ("passed", "compiled", "unsupported", "failed")  # the worst last
TROUBLED = STATUSES[2:]
_COMPUTE_BOUND = 64  # operations per byte, from which TFLOP/s says more than GB/s


@dataclass(frozen=True)
class RunResult:
    status: Status
    instance: str | None = None
    schedule: str | None = None
    reason: str | None = None
    checked_on: str | None = None
    checked_size: str | None = None
    reused: bool | None = None  # the pass, and the time, came from the cache
    error: float | None = None
    time_us: float | None = None
    floor_us: float | None = None
    peer: str | None = None
    peer_us: float | None = None
    peers: Any = None  # every peer that `kgen bench` tried, as JSON
    launches: int | None = None
    workspace_bytes: int | None = None
    instances: list[str] | None = None  # of all its regions; `instance` is the first
    within: dict[str, int] | None = None  # where it was checked, if it serves a range below its upper end


@dataclass(frozen=True)
class InstanceResult:
    name: str
    engine: str
    file: str
    schedule: str
    cached: bool | None = None
    compile_s: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    static_shared_bytes: int | None = None


class Paragraphs:
    """Sources share most of their text, so a file holds each paragraph once, and a source as a list of indices."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}

    def add(self, text: str) -> list[int]:
        return [self._indices.setdefault(part, len(self._indices)) for part in text.split("\n\n")]

    @property
    def texts(self) -> list[str]:
        return list(self._indices)


def listed(name: str, kernel: str | None, repeat: int, at: Location) -> dict[str, Any]:
    return {"name": name, "kernel": kernel, "repeat": repeat, "source": f"{at.file}:{at.line}"}


def summarised(runs: Sequence[RunResult]) -> dict[str, Any]:
    rows = [dict(vars(run)) for run in runs]
    return overall(rows) | {"runs": rows}


def overall(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A problem shows the worst status of its runs, and the fastest instance."""
    worst = max(runs, key=lambda run: STATUSES.index(run["status"]))
    at_the_top = [run for run in runs if not run.get("within")] or runs
    fastest = min(at_the_top, key=lambda run: (run["time_us"] or math.inf, not run["instance"], run["instance"] or ""))
    errors = [run["error"] for run in runs if run["error"] is not None]
    return fastest | {"status": worst["status"], "reason": worst["reason"], "error": max(errors, default=None)}


def spoken_time(us: float) -> str:
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:,.2f} ms"


def spoken_rate(problem: dict[str, Any]) -> str:
    time_us, flops, size = problem["time_us"], problem["flops"] or 0, problem["bytes"]
    if not time_us or size is None:
        return ""
    return (
        f"{flops / time_us / 1e6:,.1f} TFLOP/s"
        if flops > _COMPUTE_BOUND * size
        else f"{size / time_us / 1e3:,.0f} GB/s"
    )


def write_json(path: Path, content: dict[str, Any]) -> None:
    """One line for each item of a list, which is both quick to write and easy to search."""

    def spelled(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
        return json.dumps(value)

    members = (f" {json.dumps(key)}: {spelled(value)}" for key, value in {"format": FORMAT, **content}.items())
    write_file(path, ("{\n" + ",\n".join(members) + "\n}\n").encode())
