"""A kernel as a Python callable."""

from collections.abc import Mapping
from dataclasses import dataclass

from kgen.model.program import Program
from kgen.sources import Library


@dataclass(frozen=True)
class Kernel:
    program: Program


def kernels_of(library: Library) -> Mapping[str, Kernel]:
    return {program.name: Kernel(program) for program in library.programs}
