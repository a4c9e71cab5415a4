"""Runs compute-sanitizer's memcheck and racecheck over small instances of every template: `python tools/sanitize.py`.

It needs a Hopper GPU and the CUDA toolkit. Spec files may be named in place of tools/templates.kgen.
"""

import subprocess
import sys
from pathlib import Path

from kgen.build.runs import runs_of
from kgen.check.validate import validate
from kgen.errors import Unsupported
from kgen.runtime.gpu import Gpu
from kgen.sources import load_text

SAMPLES = Path(__file__).with_name("templates.kgen")
# Without the option, memcheck reports the driver look-ups that CuPy makes as it starts.
TOOLS = {"memcheck": ["--report-api-errors", "no"], "racecheck": []}
_INSIDE = "--inside"


def run_instances(paths: list[str]) -> None:
    gpu = Gpu()
    for problem in (problem for path in paths for problem in load_text(Path(path).read_text()).problems):
        for run in runs_of(problem, gpu.target, tuned=False):
            if isinstance(run.choice, Unsupported):
                raise run.choice
            print(problem.name, run.choice.schedule, flush=True)
            validate(gpu, problem.program, run.choice, problem.sizes, problem.scalars)


def sanitize(tool: str, paths: list[str]) -> int:
    options = ["--tool", tool, *TOOLS[tool], "--error-exitcode", "1", "--kernel-name", "kns=kgen_"]
    return subprocess.call(["compute-sanitizer", *options, sys.executable, __file__, _INSIDE, *paths])


if __name__ == "__main__":
    if sys.argv[1:2] == [_INSIDE]:
        run_instances(sys.argv[2:])
    else:
        sys.exit(max(sanitize(tool, sys.argv[1:] or [str(SAMPLES)]) for tool in TOOLS))
