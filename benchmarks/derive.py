"""Writes the matmuls that are raced with no tuning, under names of their own: `derive.py DIR [BENCHDNN_FILE]`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kgen.check.floor import work_of
from kgen.lang.printer import print_kernels
from kgen.model.problem import Problem
from kgen.sources import load_paths
from kgen.tables.targets import DEFAULT_TARGET

ONEDNN = Path(__file__).resolve().parents[1] / "specs" / "onednn"
LARGE_US = 50


def is_f32(problem: Problem) -> bool:
    return problem.program.inputs[0].dtype.name == "f32"


def spec_of(problems: Sequence[Problem]) -> str:
    """Their kernels, with just their sizes."""
    places = {problem.at for problem in problems}
    kernels = {problem.program.name: problem.program.kernel for problem in problems}.values()
    return print_kernels(replace(x, sizes=tuple(size for size in x.sizes if size.at in places)) for x in kernels)


def main(folder: Path, *others: Path) -> None:
    matmuls = load_paths([ONEDNN]).problems
    large = [p for p in matmuls if is_f32(p) and work_of(p.program, p.sizes, DEFAULT_TARGET).floor_us >= LARGE_US]
    texts = {
        "fma": spec_of(large).replace("\n}", "\n  math fma\n}"),
        "untuned": spec_of(matmuls),
        "unseen": spec_of(load_paths(others).problems) if others else "",
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if text:
            (folder / f"{name}.kgen").write_text(re.sub("^kernel ", f"kernel {name}_", text, flags=re.MULTILINE))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
