"""The options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from kgen.errors import Error


class DeviceChoice(StrEnum):
    AUTO = "auto"
    GPU = "gpu"
    CPU = "cpu"
    NONE = "none"


def check_output(path: Path | None) -> Path | None:
    """Before the work, so that no long run ends with nowhere to put its results."""
    if path is None or path.is_char_device() or path.is_fifo():
        return path
    from kgen.sources import SPEC_SUFFIXES

    if path.suffix.lower() in SPEC_SUFFIXES:  # as after `--json specs/*.kgen`
        raise Error(f"{path} is named like a spec, and would be overwritten", hint="name another file")
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a folder", hint="name a file in it")
    if (real := Path(os.path.realpath(path))).is_symlink():
        raise Error(f"cannot write {path}: its links form a loop", hint="name another file")
    nearest = next(parent for parent in real.parents if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Error(f"cannot write {path}: {nearest} is no folder that you may write to", hint="name another place")
    return path


def check_input(context: Context, path: Path) -> Path:
    """Options are read before arguments, so the outputs are known here."""
    for output in filter(None, map(context.params.get, ("json_file", "junit_file"))):
        if os.path.realpath(output) == os.path.realpath(path):
            raise Error(f"{path} is an input, and would be overwritten", hint="name another file for the results")
    return path


def _check_inputs(context: Context, paths: list[Path]) -> list[Path]:
    return [check_input(context, path) for path in paths]


Paths = Annotated[
    list[Path],
    Argument(metavar="PATH...", callback=_check_inputs, help="Folders of specs, specs, or files to import."),
]
TargetName = Annotated[
    str | None,
    Option("--target", help="The GPU to generate for, such as sm_90a. Default: the one present, else sm_90a."),
]
DeviceKind = Annotated[DeviceChoice, Option("--device", help="Where to validate; cpu is the emulator.")]
Only = Annotated[
    list[str] | None, Option("--only", metavar="GLOB", help="Only these kernels or problems; brackets are literal.")
]
Grad = Annotated[bool, Option("--grad", help="Also take each kernel's gradient, as NAME_grad.")]
Jobs = Annotated[int | None, Option("--jobs", min=1, help="Worker processes. Default: one for each core.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="Where to write.")]
JsonFile = Annotated[
    Path | None, Option("--json", metavar="FILE", callback=check_output, help="Write the results to this file.")
]
TimeLimit = Annotated[float, Option("--timeout", min=0.1, metavar="SECONDS", help="Fail a slower check.")]
NoTuning = Annotated[bool, Option("--no-tuning", help="Ignore the tuning tables.")]
ShardText = Annotated[str | None, Option("--shard", metavar="I/N", help="Only the Ith of N parts, counted from 1.")]
JunitFile = Annotated[
    Path | None, Option("--junit", metavar="FILE", callback=check_output, help="Write the results as JUnit XML.")
]

DEFAULT_OUT = Path("generated")
DEFAULT_TIME_LIMIT = 120.0
