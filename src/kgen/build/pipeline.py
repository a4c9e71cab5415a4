"""`kgen build`: generate, compile, validate, time."""

import contextlib
import shlex
import warnings
from dataclasses import asdict, replace
from typing import Any

from kgen.build.choosing import choose_all
from kgen.build.execution import Execution, Outcomes, gpu_jobs
from kgen.build.generate import source_path, write_sources
from kgen.build.results import InstanceResult, Paragraphs, RunResult, listed, summarised
from kgen.build.runs import Chosen, Run, Source, by_instance
from kgen.build.settings import Settings
from kgen.build.shards import in_shard
from kgen.build.tasks import Measure, Tracker, time_check
from kgen.build.workers import LocalPool, Pool
from kgen.errors import Error, Unsupported
from kgen.gradient.backward import SUFFIX
from kgen.model.graph import Collective
from kgen.model.problem import Problem
from kgen.model.program import Program
from kgen.sources import Library
from kgen.toolchain import cache, host


def build(library: Library, settings: Settings, track: Tracker, measure: Measure = time_check) -> dict[str, Any]:
    """The content of the results file. What `measure` returns for a check is added to its runs' fields."""
    shard, target = settings.shard, settings.target
    with contextlib.ExitStack() as stack:
        pool: Pool = stack.enter_context(contextlib.closing(LocalPool(settings.jobs, gpu_jobs(settings))))
        every_run = choose_all(library.problems, target, settings.tuned, pool, track)
        runs = in_shard(every_run, shard) if shard else every_run
        groups = by_instance(runs)
        _advise(runs)
        write_sources(settings.out, target, groups, remove_stale=settings.whole and not shard)
        if settings.scheduler:
            from kgen.build.cluster import ClusterPool

            pool.close()
            pool = stack.enter_context(contextlib.closing(ClusterPool(settings.scheduler)))
        elif settings.device == "cpu" and groups:
            host.emulator_library()  # once, rather than in every worker
        execution = Execution(groups, settings, pool, track)
        execution.check()
        execution.measure(measure)
    by_problem: dict[Problem, list[Run]] = {}
    for run in runs:
        by_problem.setdefault(run.problem, []).append(run)
    paragraphs = Paragraphs()
    return {
        "target": target.name,
        "device": settings.device_name,
        "specs": _specs_digest(library, every_run),
        "shard": asdict(shard) if shard else None,
        "problems": [
            *(_problem_result(problem, group, execution.outcomes, settings) for problem, group in by_problem.items()),
            *(
                listed(item.name, None, item.repeat, item.at)
                | {"kind": None, "flops": None, "bytes": None}
                | summarised([RunResult("unsupported", reason=item.reason)])
                for item in library.skipped
                if not shard or shard.holds(item.name)
            ),
        ],
        "instances": [
            vars(_instance_result(source, execution.outcomes, settings)) | {"text": paragraphs.add(source.text)}
            for source in groups
        ],
        "paragraphs": paragraphs.texts,
    }


def _advise(runs: list[Run]) -> None:
    """Once for each kernel, however many sizes it has."""
    advised: set[Program] = set()
    for run in runs:
        if isinstance(run.chosen, Chosen) and run.chosen.advice and run.problem.program not in advised:
            advised.add(run.problem.program)
            for text in run.chosen.advice:
                warnings.warn(f"{run.problem.at}: {run.problem.name}: {text}", stacklevel=1)


def _specs_digest(library: Library, runs: list[Run]) -> str:
    """The same in all the shards of a build, wherever they ran."""
    parts = [
        f"{run.problem.name} {run.problem.repeat} {run.problem.scalars} "
        + (run.chosen.key if isinstance(run.chosen, Chosen) else "")
        for run in runs
    ]
    return cache.digest(sorted([*parts, *(item.name for item in library.skipped)]))


def _problem_result(problem: Problem, runs: list[Run], outcomes: Outcomes, settings: Settings) -> dict[str, Any]:
    work = next((run.chosen.work for run in runs if isinstance(run.chosen, Chosen)), None)
    return (
        listed(problem.name, problem.program.name, problem.repeat, problem.at)
        | {"kind": _kind(problem.program), "flops": work and work.flops, "bytes": work and work.bytes}
        | summarised([_run_result(run, outcomes, settings) for run in runs])
    )


def _kind(program: Program) -> str:
    if program.products:
        return "convolution" if any(node.windows for node in program.products) else "matmul"
    return "reduction" if any(isinstance(node, Collective) for node in program.nodes) else "map"


def _run_result(run: Run, outcomes: Outcomes, settings: Settings) -> RunResult:
    if not isinstance(run.chosen, Chosen):
        return _with_error(RunResult("unsupported"), run.chosen, run.problem, settings)
    chosen = run.chosen
    result = RunResult(
        "compiled",
        chosen.source.name,
        chosen.schedule,
        floor_us=round(chosen.work.floor_us, 3),
        launches=chosen.launches,
        workspace_bytes=chosen.workspace_bytes,
        instances=[source.name for source in chosen.sources],
        within={name: chosen.within[name] for name in run.problem.ranges} if chosen.within else None,
    )
    for binary in map(outcomes.binary, chosen.sources):
        if isinstance(binary, Error):
            return _with_error(result, binary, run.problem, settings)
    if not (steps := outcomes.steps.get(run)):
        return result
    fields: dict[str, Any] = {}
    # A wrong answer outranks a check that could not be made.
    for step in sorted(steps, key=lambda step: isinstance(step.result, Unsupported)):
        if isinstance(step.result, Error):
            return _with_error(replace(result, checked_on=settings.device), step.result, step.run.problem, settings)
        found = step.result or {}
        fields |= {**found, "error": max(fields.get("error", 0.0), found.get("error", 0.0))}
    reused = all(step.cached for step in steps)
    return replace(result, status="passed", checked_on=settings.device, reused=reused, **fields)


def _with_error(result: RunResult, error: Error, problem: Problem, settings: Settings) -> RunResult:
    if isinstance(error, Unsupported):
        return replace(result, status="unsupported", reason=str(error), checked_on=None)
    options = ["--only", problem.name, "--target", settings.target.name, "--device", settings.device]
    options += ["--grad"] * problem.program.name.endswith(SUFFIX)
    command = shlex.join(["kgen", "build", problem.at.file, *options, *([] if settings.tuned else ["--no-tuning"])])
    return replace(result, status="failed", reason=f"{error}\nto repeat it: {command}")


def _instance_result(source: Source, outcomes: Outcomes, settings: Settings) -> InstanceResult:
    file = str(settings.out / source_path(settings.target, source))
    result = InstanceResult(source.name, source.engine, file, source.schedule)
    if isinstance(binary := outcomes.binary(source), Error):
        return result
    return replace(result, **{key: value for key, value in vars(binary).items() if key != "path"})
