"""The problems that a command's paths and options ask for."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from kgen.build import runs
from kgen.errors import Unsupported
from kgen.gradient.backward import SUFFIX, gradient, sources
from kgen.importers.importer import Skipped
from kgen.lang.sizes import problems_of
from kgen.model.problem import Problem
from kgen.sources import Library, load_paths


def load(paths: Sequence[Path], only: Sequence[str] | None, grad: bool) -> Library:
    library, patterns = load_paths(paths), only or ()
    return _with_gradients(library, patterns) if grad else runs.only(library, patterns)


def _with_gradients(library: Library, patterns: Sequence[str]) -> Library:
    """A problem brings its gradient's along. A pattern may also choose a gradient alone."""

    def is_chosen(problem: Problem, suffix: str = "") -> bool:
        kernel = problem.program.name
        return runs.matches(patterns, kernel + suffix, kernel + suffix + problem.name.removeprefix(kernel))

    names = {program.name for program in library.programs}
    derived, brought, refused = list[Problem](), list[Problem](), []
    for program, group in itertools.groupby(library.problems, key=lambda problem: problem.program):
        problems, name, at = list(group), program.name + SUFFIX, program.kernel.at
        if not any(is_chosen(problem) or is_chosen(problem, SUFFIX) for problem in problems):
            continue
        if name in names or not sources(program):
            why = "a kernel has that name already" if name in names else "no input has a gradient"
            print(f"{at}: {name} is not derived: {why}", file=sys.stderr)
            continue
        try:
            own = problems_of(gradient(program))
        except Unsupported as refusal:
            refused.append(Skipped(name, at, refusal.cause))
        else:
            derived += own
            brought += itertools.compress(own, map(is_chosen, problems))
    matched = runs.only(Library(library.programs, (*library.problems, *derived), library.skipped), patterns)
    taken = tuple(dict.fromkeys([*matched.problems, *brought]))
    return Library(tuple(dict.fromkeys(problem.program for problem in taken)), taken, (*matched.skipped, *refused))
