"""`kgen build`: generate, compile, validate, time."""

import functools
import shlex
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kgen.build.generate import source_path, write_sources
from kgen.build.results import InstanceResult, RunResult, listed, summarised
from kgen.build.runs import Run, runs_of
from kgen.build.tasks import Check, Fields, Measure, run_check, time_check
from kgen.build.workers import run_tasks
from kgen.check.floor import work_of
from kgen.errors import Error, Failure, Unsupported
from kgen.plan import Choice, Instance
from kgen.sources import Library
from kgen.tables.targets import Target
from kgen.toolchain import host
from kgen.toolchain.binary import Binary, compile_instance

# Shows progress through some items: (what is being done, the items, how many there are).
Tracker = Callable[[str, Iterable[Any], int], Iterable[Any]]


@dataclass(frozen=True)
class Settings:
    target: Target
    device: Literal["gpu", "cpu", "none"]
    device_name: str | None
    out: Path
    jobs: int
    limit_s: float
    tuned: bool = True


def build(library: Library, settings: Settings, track: Tracker, measure: Measure = time_check) -> dict[str, Any]:
    """The content of the results file. What `measure` returns for a check is added to its runs' fields."""
    problems = track("choosing", library.problems, len(library.problems))
    runs = {problem: runs_of(problem, settings.target, settings.tuned) for problem in problems}
    chosen = [(run, run.choice) for group in runs.values() for run in group if isinstance(run.choice, Choice)]
    instances = {choice.instance.name: choice.instance for _, choice in chosen}
    write_sources(settings.out, instances.values())
    compiled = run_tasks(compile_instance, instances.values(), settings.jobs, settings.limit_s)
    binaries = {instance.name: _raise_if_fatal(x) for instance, x in track("compiling", compiled, len(instances))}
    outcomes: dict[Run, Binary | Fields | Error] = {run: binaries[choice.instance.name] for run, choice in chosen}
    runnable = [(run, choice) for run, choice in chosen if isinstance(outcomes[run], Binary)]
    outcomes |= _check(runnable, settings, track, measure)
    return {
        "target": settings.target.name,
        "device": settings.device_name,
        "problems": [
            *(
                listed(problem.name, problem.program.name, problem.repeat, problem.at)
                | summarised([_result(run, outcomes.get(run), settings) for run in group])
                for problem, group in runs.items()
            ),
            *(
                listed(item.name, None, item.repeat, item.at)
                | summarised([RunResult("unsupported", reason=item.reason)])
                for item in library.skipped
            ),
        ],
        "instances": [asdict(_instance_result(x, binaries[name], settings)) for name, x in instances.items()],
    }


def _raise_if_fatal(result: Any) -> Any:
    """An error that is not about one kernel, such as a full disk, ends the build."""
    if isinstance(result, Error) and not isinstance(result, Failure | Unsupported):
        raise result
    return result


def _check(
    chosen: list[tuple[Run, Choice]], settings: Settings, track: Tracker, measure: Measure
) -> dict[Run, Fields | Error]:
    if settings.device == "none" or not chosen:
        return {}
    if settings.device == "cpu":
        host.emulator_library()
    first = {choice.instance.name: run for run, choice in reversed(chosen)}
    checks = {}
    for run, choice in chosen:
        problem, edges = run.problem, first[choice.instance.name] is run
        checks[run] = Check(settings.device, problem.program.kernel, choice, problem.sizes, problem.scalars, edges)
    runs = {id(check): run for run, check in checks.items()}
    done = run_tasks(
        functools.partial(run_check, measure),
        checks.values(),
        settings.jobs if settings.device == "cpu" else 1,
        settings.limit_s,
    )
    return {runs[id(check)]: _raise_if_fatal(result) for check, result in track("checking", done, len(checks))}


def _result(run: Run, outcome: Binary | Fields | Error | None, settings: Settings) -> RunResult:
    if not isinstance(run.choice, Choice):
        return RunResult("unsupported", reason=str(run.choice))
    problem = run.problem
    floor_us = work_of(problem.program, problem.sizes, settings.target).floor_us
    result = RunResult("compiled", run.choice.instance.name, run.choice.schedule, floor_us=round(floor_us, 3))
    match outcome:
        case dict():
            return replace(result, status="passed", checked_on=settings.device, **outcome)
        case Unsupported():
            return replace(result, status="unsupported", reason=str(outcome))
        case Error():
            options = ["--only", problem.name, "--target", settings.target.name, "--device", settings.device]
            command = shlex.join(["kgen", "build", problem.at.file, *options])
            return replace(result, status="failed", reason=f"{outcome}\nto repeat it: {command}")
    return result


def _instance_result(instance: Instance, binary: Binary | Error, settings: Settings) -> InstanceResult:
    result = InstanceResult(instance.name, instance.engine, str(source_path(settings.out, instance)))
    if isinstance(binary, Error):
        return result
    return replace(result, **{key: value for key, value in asdict(binary).items() if key != "path"})
