"""Writes the benchmarks that are variants of other specs: `python benchmarks/derive.py DIR`."""

import sys
from dataclasses import replace
from pathlib import Path

from kgen.check.floor import work_of
from kgen.lang.printer import print_kernels
from kgen.model.problem import Problem
from kgen.sources import load_paths
from kgen.tables.targets import DEFAULT_TARGET

SPECS = Path(__file__).resolve().parents[1] / "specs"
LARGE_US = 50
LARGE_PERMUTE_BYTES = 32e6


def is_f32(problem: Problem) -> bool:
    return problem.program.inputs[0].dtype.name == "f32"


def spec_of(problems: list[Problem]) -> str:
    """Their kernels, with just their sizes."""
    places = {problem.at for problem in problems}
    kernels = {problem.program.name: problem.program.kernel for problem in problems}.values()
    return print_kernels(replace(x, sizes=tuple(size for size in x.sizes if size.at in places)) for x in kernels)


def main(folder: Path) -> None:
    matmuls, permutes = (
        {p: work_of(p.program, p.sizes, DEFAULT_TARGET) for p in load_paths([SPECS / name]).problems}
        for name in ("onednn", "tt-torch")
    )
    folder.mkdir(parents=True, exist_ok=True)
    large = spec_of([p for p, work in matmuls.items() if work.floor_us >= LARGE_US and is_f32(p)])
    (folder / "fma.kgen").write_text(large.replace("\n}", "\n  math fma\n}"))
    largest = spec_of([p for p, work in permutes.items() if work.bytes >= LARGE_PERMUTE_BYTES])
    for dtype in ("s8", "f32"):
        renamed = largest.replace("kernel ", f"kernel {dtype}_").replace(": bf16", f": {dtype}")
        (folder / f"permute-{dtype}.kgen").write_text(renamed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
