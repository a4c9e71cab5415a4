"""The work that is done in worker processes. Tasks and their results are plain data."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kgen.check.edges import edge_sizes, reduced_sizes
from kgen.check.timing import time_choice
from kgen.check.validate import validate
from kgen.errors import Failure, Unsupported
from kgen.lang.checker import check_family
from kgen.model import syntax
from kgen.model.program import Program
from kgen.plan import Choice
from kgen.runtime.device import Device, Scalars
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu
from kgen.symbolic import Values


@dataclass(frozen=True)
class Check:
    device: Literal["gpu", "cpu"]
    kernel: syntax.Kernel
    choice: Choice
    sizes: Values
    scalars: Scalars
    edges: bool  # check the instance's edge sizes too; one of its problems is asked to

    @functools.cached_property
    def program(self) -> Program:
        (program,) = check_family(self.kernel)
        return program


Fields = Mapping[str, Any]  # some of a `RunResult`'s
# Runs in the worker once a check has passed, so it must be a module's function or a `partial` of one.
Measure = Callable[[Check], Fields]


@functools.cache
def open_device(kind: str) -> Device:
    return Gpu() if kind == "gpu" else Emulator()


def time_check(check: Check) -> Fields:
    device = open_device(check.device)
    if not isinstance(device, Gpu):
        return {}
    return {"time_us": time_choice(device, check.program, check.choice, check.sizes, check.scalars)}


def run_check(measure: Measure, check: Check) -> Fields:
    device, program, choice = open_device(check.device), check.program, check.choice
    sizes = check.sizes if device.kind == "gpu" else reduced_sizes(program, choice.plan, check.sizes)
    edges = edge_sizes(program, choice.plan, check.sizes) if check.edges else []
    try:
        error = max(_validate(device, program, check, each) for each in (*edges, sizes))
        return {"checked_size": "full" if sizes == check.sizes else "reduced", "error": error, **measure(check)}
    except MemoryError:
        raise Unsupported(f"it does not fit in the memory of the {device.name}") from None


def _validate(device: Device, program: Program, check: Check, sizes: Values) -> float:
    try:
        return validate(device, program, check.choice, sizes, check.scalars)
    except Failure as failure:
        if sizes == check.sizes:
            raise
        raise Failure(f"at {', '.join(f'{name}={sizes[name]}' for name in program.free)}: {failure}") from None
