"""Compiles a graph's kernels side by side, and writes and validates them if asked to."""

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kgen.api.kernel import Kernel
from kgen.aten.cutting import Fallback, Step
from kgen.aten.kernels import Stretch
from kgen.check.validate import validate
from kgen.errors import Failure, Location, Unsupported, cannot
from kgen.files import write_atomically
from kgen.lang.printer import print_kernels
from kgen.model import syntax
from kgen.partition.search import choose
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu
from kgen.sources import check_kernels
from kgen.tables.targets import DEFAULT_TARGET
from kgen.toolchain import host
from kgen.toolchain.binary import compile_instance


@dataclass(frozen=True)
class Options:
    validate: bool = False
    specs: Path | None = None


def built(steps: Sequence[Step], device: Any, options: Options) -> tuple[list[Step], Mapping[str, Kernel]]:
    """The steps, with PyTorch in place of any kernel that this GPU has no engine for, and the kernels by name."""
    specs = {step.kernel.name: step.kernel for step in steps if isinstance(step, Stretch)}
    chosen, refusals = {}, {}
    with torch.cuda.device(device if device.type == "cuda" else -1), ThreadPoolExecutor(os.cpu_count()) as pool:
        gpu = Gpu() if device.type == "cuda" else None
        make = functools.partial(compile_instance, chip=gpu.target) if gpu else host.instance_library
        compiles = []
        for name, spec in specs.items():
            (problem,) = check_kernels([_saved(spec, options.specs) if options.specs else spec]).problems
            try:
                choice = choose(problem.program, problem.sizes, gpu.target if gpu else DEFAULT_TARGET, {})
            except Unsupported as refusal:
                refusals[name] = refusal.cause
                continue
            chosen[name] = problem, choice
            compiles += [pool.submit(make, instance) for instance in choice.instances]
        for compiled in compiles:
            compiled.result()
        for name, (problem, choice) in chosen.items() if options.validate else ():
            try:
                validate(gpu or Emulator(), problem.program, choice, problem.sizes, {})
            except Failure as failure:
                raise Failure(f"{name}: {failure.cause}", hint="the option specs writes this kernel out") from None
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Stretch) and step.kernel.name in refusals:
            kept += [Fallback(node, refusals[step.kernel.name]) for node in step.operators]
        else:
            kept.append(step)
    return kept, {name: Kernel(problem.program) for name, (problem, _) in chosen.items()}


def _saved(spec: syntax.Kernel, folder: Path) -> syntax.Kernel:
    """A kernel finds tuning tables from where its file is. Its name is a digest, so a file that is there stays."""
    path = folder / f"{spec.name}.kgen"
    try:
        if not path.exists():
            write_atomically(path, print_kernels([spec]).encode())
    except OSError as error:
        raise cannot(f"write {path}", error) from None
    return replace(spec, at=Location(str(path)))
