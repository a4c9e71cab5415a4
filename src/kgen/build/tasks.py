"""The work that is done in worker processes. Tasks and their results are plain data."""

import contextlib
import functools
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kgen.check.edges import edge_sizes, reduced_sizes
from kgen.check.timing import time_choice
from kgen.check.validate import validate
from kgen.errors import Error, Failure, Unsupported
from kgen.lang.checker import check_family
from kgen.model import syntax
from kgen.model.problem import Contents
from kgen.model.program import Program
from kgen.plan import Choice
from kgen.runtime.device import Device, Scalars
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu
from kgen.symbolic import Values
from kgen.toolchain import host
from kgen.toolchain.binary import Binary, compile_instance

KEPT_GPU_BYTES = 2 << 30  # what a worker may hold on to between tasks, since allocating is slow


@dataclass(frozen=True)
class Check:
    device: Literal["gpu", "cpu"]
    kernel: syntax.Kernel
    packed: bytes
    sizes: Values
    scalars: Scalars
    contents: Contents = field(default_factory=dict)
    instance: str = ""  # the one whose edges are to be checked

    @functools.cached_property
    def program(self) -> Program:
        return program_of(self.kernel)

    @functools.cached_property
    def choice(self) -> Choice:
        return _unpack(self.packed)


@dataclass(frozen=True)
class Compiled:
    binary: Binary
    entries: tuple[Path, ...]  # of the cache, which checks of the instance read


class OutOfMemory(Unsupported):
    """It may yet fit when it has the device to itself."""


Fields = Mapping[str, Any]  # some of a `RunResult`'s
# Runs in a worker, with the GPU to itself, once a check has passed. It is a module's function or a `partial` of one.
Measure = Callable[[Check], Fields]
# Shows progress through some items: (what is being done, the items, how many there are).
Tracker = Callable[[str, Iterable[Any], int], Iterable[Any]]


def raise_if_fatal(result: Any) -> Any:
    """An error that is not about one kernel, such as a full disk, ends the build."""
    if isinstance(result, Error) and not isinstance(result, Failure | Unsupported):
        raise result
    return result


def program_of(kernel: syntax.Kernel) -> Program:
    (program,) = check_family(kernel)
    return program


@functools.cache
def open_device(kind: str) -> Device:
    return Gpu() if kind == "gpu" else Emulator()


def compile_packed(packed: bytes, name: str, emulated: bool) -> Compiled:
    instance = next(instance for instance in _unpack(packed).instances if instance.name == name)
    binary = compile_instance(instance)
    return Compiled(binary, (binary.path, host.instance_library(instance)) if emulated else (binary.path,))


def check_problem(check: Check) -> Fields:
    sizes = check.sizes if check.device == "gpu" else reduced_sizes(check.program, check.choice.plan, check.sizes)
    error = _validate(check, check.program, check.choice, sizes)
    return {"checked_size": "full" if sizes == check.sizes else "reduced", "error": error}


def check_edges(check: Check) -> Fields:
    part = next(part for part in check.choice.parts if part.instance.name == check.instance)
    program = check.program if len(check.choice.parts) == 1 else part.region.program
    edges = edge_sizes(program, part.plan, check.sizes)
    return {"error": max((_validate(check, program, part.alone, sizes) for sizes in edges), default=0.0)}


def time_check(check: Check) -> Fields:
    device = open_device(check.device)
    if not isinstance(device, Gpu):
        return {}
    time_us = time_choice(device, check.program, check.choice, check.sizes, check.scalars, check.contents)
    return {"time_us": round(time_us, 3)}


def run_on_device(function: Measure, check: Check) -> Fields:
    device, fields = open_device(check.device), None
    with contextlib.suppress(MemoryError):
        fields = function(check)
    if device.kind == "gpu" and (pool := device.xp.get_default_memory_pool()).free_bytes() > KEPT_GPU_BYTES:
        pool.free_all_blocks()
    if fields is None:
        raise OutOfMemory(f"with what checking it needs, it does not fit in the memory that the {device.name} has free")
    return fields


def _unpack(packed: bytes) -> Choice:
    choice: Choice = pickle.loads(zlib.decompress(packed))
    return choice


def _validate(check: Check, program: Program, choice: Choice, sizes: Values) -> float:
    try:
        return validate(open_device(check.device), program, choice, sizes, check.scalars)
    except Failure as failure:
        if sizes == check.sizes:
            raise
        where = ", ".join(f"{name}={sizes[name]}" for name in program.free)
        raise Failure(f"at {where}: {failure}") from None
