"""`kgen bench`: a build whose measurement is a race."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from kgen.bench.environment import set_environment
from kgen.bench.summary import NO_PEER
from kgen.build.execution import gpu_jobs
from kgen.build.pipeline import build
from kgen.build.results import TROUBLED, listed
from kgen.build.settings import Settings
from kgen.build.tasks import Check, Fields, Tracker, program_of
from kgen.build.workers import run_tasks
from kgen.model import syntax
from kgen.model.problem import Contents, Problem
from kgen.runtime.device import Scalars
from kgen.sources import Library
from kgen.symbolic import Values

Row = dict[str, Any]
COMPILER_MODES = ("default", "max-autotune-no-cudagraphs")  # the race makes the graphs
_COMPILE_LIMIT_S = 600.0


def bench(library: Library, settings: Settings, track: Tracker, modes: Sequence[str]) -> dict[str, Any]:
    """The content of the results file. A problem that equals an earlier one has its results, and names it.

    `modes` are those in which `torch.compile` is raced.
    """
    firsts: dict[Hashable, Problem] = {}
    first_of = {problem: firsts.setdefault(_work(problem), problem) for problem in library.problems}
    distinct = replace(library, problems=tuple(firsts.values()))
    if modes:
        _compile_peers(distinct.problems, settings, track, modes)
    results = build(distinct, settings, track, functools.partial(_measure, modes))
    raced = {row["name"]: row for row in results["problems"]}
    raced |= _timed_alone(distinct, raced, settings, track)
    rows = {name: _judged(_with_refusals(row)) | {"same_as": None} for name, row in raced.items()}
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
    return program, frozenset(problem.sizes.items()), frozenset(problem.contents.items()), *scalars


def _compile_peers(problems: Sequence[Problem], settings: Settings, track: Tracker, modes: Sequence[str]) -> None:
    """Side by side, ahead of the races, which take turns. What goes wrong here will show again in its race.

    Inductor judges a candidate by its least time over many runs, so sharing the card hardly sways its tuning.
    """
    jobs = [(replace(x.program.kernel, sizes=(), schedules=()), x.sizes, x.scalars, x.contents) for x in problems]
    done = run_tasks(
        functools.partial(_compile, modes), jobs, gpu_jobs(settings), max(_COMPILE_LIMIT_S, settings.limit_s)
    )
    list(track("compiling with torch.compile", done, len(jobs)))


def _compile(modes: Sequence[str], job: tuple[syntax.Kernel, Values, Scalars, Contents]) -> None:
    set_environment()
    from kgen.bench.measure import fill_compiler_cache

    kernel, sizes, scalars, contents = job
    fill_compiler_cache(program_of(kernel), sizes, scalars, contents, modes)


def _measure(modes: Sequence[str], check: Check) -> Fields:
    set_environment()
    from kgen.bench.measure import race_peers  # only the worker pays for importing PyTorch

    return race_peers(check, modes)


def _timed_alone(library: Library, rows: dict[str, Row], settings: Settings, track: Tracker) -> dict[str, Row]:
    """New rows for the problems whose only trouble was a peer's. The build has tried those twice that lacked memory."""
    reasons = {}
    for name, row in rows.items():
        troubles = [run["reason"] for run in row["runs"] if run["status"] in TROUBLED]
        if troubles and all(reason.startswith(NO_PEER) for reason in troubles):
            reasons[name] = troubles[0].splitlines()[0]
    if not reasons:
        return {}

    def explained(result: Row, name: str) -> Row:
        return result | {"peers": [], "reason": result["reason"] or reasons[name]}

    alone = replace(library, problems=tuple(x for x in library.problems if x.name in reasons), skipped=())
    return {
        row["name"]: explained(row, row["name"]) | {"runs": [explained(run, row["name"]) for run in row["runs"]]}
        for row in build(alone, replace(settings, whole=False), track)["problems"]
    }


def _with_refusals(row: Row) -> Row:
    """A worker reports them among its peers. In the file, every peer has a time."""

    def parted(result: Row) -> Row:
        tried = result["peers"]
        timed = tried and [peer for peer in tried if "error" not in peer]
        return result | {"peers": timed, "refusals": [peer for peer in tried or () if "error" in peer]}

    return parted(row) | {"runs": list(map(parted, row["runs"]))}


def _judged(row: Row) -> Row:
    for run in row["runs"]:
        for peer in run["peers"] or ():
            if not peer.get("agrees", True):
                reason = f"kgen and {peer['name']} disagree, by {peer['difference']:.2g} of the result's norm"
                return row | {"status": "failed", "reason": reason}
    return row
