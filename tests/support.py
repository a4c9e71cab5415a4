"""Builds and checks specs in this process."""

import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np

from kgen.check.data import decode, encode
from kgen.check.edges import edge_sizes
from kgen.check.memory import Memory
from kgen.check.validate import validate
from kgen.engines.pins import pinned
from kgen.partition.search import Search, choose
from kgen.sources import load_text
from kgen.tables.targets import target_named
from kgen.toolchain.binary import compile_instance

ROOT = Path(__file__).resolve().parents[1]
only_emulated = False  # for the running test; see `--compile-one-in`


@functools.cache
def commit():
    """A seed that is new for each commit, and the same for each run of it. Outside a repository it is empty."""
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()


def choices(text, target="sm_90a"):
    """Each problem of a spec, with each instance that its schedules ask for."""
    chip = target_named(target)
    return [
        (problem, choose(problem.program, problem.sizes, chip, pins, tuned=False))
        for problem in load_text(text).problems
        for pins in pinned(problem.program.kernel, chip)
    ]


def launches(choice):
    return [launch.entry.removeprefix("kgen_") for launch in choice.plan.launches]


def region_of(problem):
    """Of a kernel that is one region."""
    (region,) = Search(problem.program, problem.sizes, target_named("sm_90a")).cover({}).regions
    return region


def check(device, text, target="sm_90a", edges=True):
    """Compile a spec for the target, and validate it at its sizes and its instances' edges. Returns the choices."""
    chosen = choices(text, target)
    for problem, choice in chosen:
        for instance in () if only_emulated else choice.instances:
            compile_instance(instance)
        extra = edge_sizes(problem.program, choice.plan, problem.sizes) if edges else []
        for sizes in (problem.sizes, *extra):
            validate(device, problem.program, choice, sizes, problem.scalars)
    return [choice for _, choice in chosen]


def compute(device, problem, choice, offsets=None, **arrays):
    """Run an instance on given arrays, between guard bands. Returns its outputs as float64."""
    program = problem.program
    memory = Memory(device, program, problem.sizes, choice, offsets, np)
    tensors = {name: encode(values, program.tensors[name].dtype) for name, values in arrays.items()}
    outputs = memory.run(choice, problem.scalars, tensors)
    return {name: decode(np, bits, program.tensors[name].dtype) for name, bits in outputs.items()}
