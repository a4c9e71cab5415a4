"""`kgen bench`: a build whose measurement is a race."""

import functools
import os
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from kgen.build.pipeline import build
from kgen.build.results import listed
from kgen.build.settings import Settings
from kgen.build.tasks import Check, Fields, Tracker
from kgen.model.problem import Problem
from kgen.sources import Library


def bench(library: Library, settings: Settings, track: Tracker, compiled: bool) -> dict[str, Any]:
    """The content of the results file. A problem that equals an earlier one has its results, and names it."""
    firsts: dict[Hashable, Problem] = {}
    first_of = {problem: firsts.setdefault(_work(problem), problem) for problem in library.problems}
    distinct = replace(library, problems=tuple(firsts.values()))
    results = build(distinct, settings, track, functools.partial(_measure, compiled))
    rows = {row["name"]: _judged(row) | {"same_as": None} for row in results["problems"]}
    problems = [
        rows[first.name]
        | listed(problem.name, problem.program.name, problem.repeat, problem.at)
        | {"same_as": None if first is problem else first.name}
        for problem, first in first_of.items()
    ]
    return results | {"problems": [*problems, *(rows[item.name] for item in library.skipped)]}


def _work(problem: Problem) -> Hashable:
    """What decides a problem's time. A float scalar does not, unless it can spare the read of an output."""
    program = problem.program
    reads_outputs = any(tensor.name in program.loaded for tensor in program.outputs)
    scalars = (x if isinstance(x, int) else reads_outputs and x == 0 for x in problem.scalars.values())
    return program, frozenset(problem.sizes.items()), *scalars


def _measure(compiled: bool, check: Check) -> Fields:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or it warns that choosing a BLAS library is experimental
    from kgen.bench.measure import race_peers  # only the worker pays for importing PyTorch

    return race_peers(check, compiled)


def _judged(row: dict[str, Any]) -> dict[str, Any]:
    for run in row["runs"]:
        for peer in run["peers"] or ():
            if not peer.get("agrees", True):
                reason = f"kgen and {peer['name']} disagree, by {peer['difference']:.2g} of the result's norm"
                return row | {"status": "failed", "reason": reason}
    return row
