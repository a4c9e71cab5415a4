"""The options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


class DeviceChoice(StrEnum):
    AUTO = "auto"
    GPU = "gpu"
    CPU = "cpu"
    NONE = "none"


def _not_a_spec(path: Path | None) -> Path | None:
    """`--json specs/*.kgen` would otherwise put results in the place of the first spec."""
    if path:
        from kgen.sources import SPEC_SUFFIXES

        if path.suffix.lower() in SPEC_SUFFIXES:
            raise BadParameter(f"{path} is named like a spec, and would be overwritten")
    return path


Paths = Annotated[list[Path], Argument(metavar="PATH...", help="Folders of specs, specs, or files to import.")]
TargetName = Annotated[
    str | None,
    Option("--target", help="The GPU to generate for, such as sm_90a. Default: the one present, else sm_90a."),
]
DeviceKind = Annotated[DeviceChoice, Option("--device", help="Where to validate; cpu is the emulator.")]
Only = Annotated[
    list[str] | None, Option("--only", metavar="GLOB", help="Only these kernels or problems; brackets are literal.")
]
Jobs = Annotated[int | None, Option("--jobs", min=1, help="Worker processes. Default: one for each core.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="Where to write.")]
JsonFile = Annotated[
    Path | None, Option("--json", metavar="FILE", callback=_not_a_spec, help="Write the results to this file.")
]
TimeLimit = Annotated[float, Option("--timeout", min=0.1, metavar="SECONDS", help="Fail a slower check.")]
NoTuning = Annotated[bool, Option("--no-tuning", help="Ignore the tuning tables.")]
ShardText = Annotated[str | None, Option("--shard", metavar="I/N", help="Only the Ith of N parts, counted from 1.")]
JunitFile = Annotated[
    Path | None, Option("--junit", metavar="FILE", callback=_not_a_spec, help="Write the results as JUnit XML.")
]

DEFAULT_OUT = Path("generated")
DEFAULT_TIME_LIMIT = 120.0
