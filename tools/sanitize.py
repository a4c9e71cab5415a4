"""Runs compute-sanitizer's memcheck and racecheck over small instances of every template: `python tools/sanitize.py`.

It needs a Hopper GPU and the CUDA toolkit. It fails too if tools/templates.kgen leaves a template out.
"""

import subprocess
import sys
from pathlib import Path

from kgen.check.validate import validate
from kgen.emit.templates import environment
from kgen.engines.pins import pinned
from kgen.model.problem import Problem
from kgen.partition.search import choose
from kgen.plan import Choice
from kgen.runtime.gpu import Gpu
from kgen.sources import load_paths
from kgen.tables.targets import TARGETS

SAMPLES = Path(__file__).with_name("templates.kgen")
# Without the option, memcheck reports the driver look-ups that CuPy makes as it starts.
TOOLS = {"memcheck": ["--report-api-errors", "no"], "racecheck": []}
NOT_FOR_NVIDIA = {"contraction/multiply_wave.j2"}
_TARGET = TARGETS["sm_90a"]
_INSIDE = "--inside"


def samples() -> list[tuple[Problem, Choice]]:
    return [
        (problem, choose(problem.program, problem.sizes, _TARGET, pins, tuned=False))
        for problem in load_paths([SAMPLES]).problems
        for pins in pinned(problem.program.kernel, _TARGET)
    ]


def unused_templates() -> set[str]:
    samples()
    used = {template.name for template in (environment().cache or {}).values()}
    kernels = {
        name for name in environment().list_templates(["j2"]) if not name.startswith(("wrappers/", "export/", "report"))
    }
    return kernels - used - NOT_FOR_NVIDIA


def run_samples() -> None:
    gpu = Gpu()
    for problem, choice in samples():
        print(problem.name, choice.schedule, flush=True)
        validate(gpu, problem.program, choice, problem.sizes, problem.scalars)


def main() -> bool:
    if unused := unused_templates():
        print(f"no kernel of {SAMPLES.name} uses {', '.join(sorted(unused))}", flush=True)
    patient = ["--launch-timeout", "0"]  # on a busy machine, Python is slow to reach its first CUDA call
    common = [*patient, "--error-exitcode", "1", "--kernel-name", "kns=kgen_", sys.executable, __file__, _INSIDE]
    runs = [subprocess.Popen(["compute-sanitizer", "--tool", tool, *own, *common]) for tool, own in TOOLS.items()]
    return any([*(run.wait() for run in runs), unused])


if __name__ == "__main__":
    if _INSIDE in sys.argv:
        run_samples()
    else:
        sys.exit(main())
