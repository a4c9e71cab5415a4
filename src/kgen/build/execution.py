"""Compiles, checks and times instances in a pool. What has passed before is taken from the cache."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kgen.build.fingerprints import validator_digest
from kgen.build.runs import Chosen, Groups, Run, Source
from kgen.build.settings import Settings
from kgen.build.tasks import (
    KEPT_GPU_BYTES,
    Check,
    Compiled,
    Fields,
    Measure,
    OutOfMemory,
    Tracker,
    check_edges,
    check_problem,
    compile_packed,
    raise_if_fatal,
    run_on_device,
    time_check,
)
from kgen.build.workers import WHOLE_GPU, Pool, Task
from kgen.errors import Error
from kgen.toolchain import cache
from kgen.toolchain.binary import Binary, compiler_version, find_binary

_COMPILE_LIMIT_S = 600.0
_WORKER_BYTES = KEPT_GPU_BYTES + (1 << 30)  # with its context
_MAX_GPU_JOBS = 12  # the card serves one process at a time, so more gain nothing
_COPIES = 5  # of a problem's tensors, at the peak of its check


@dataclass(eq=False)
class Step:
    """A check or a measurement. Equal problems share one."""

    function: Measure
    run: Run  # the first that needs it
    chosen: Chosen
    key: str | None  # in the cache, if its result may be kept
    edges_of: Source | None = None  # for a check of one instance alone
    result: Fields | Error | None = None
    cached: bool = False

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.edges_of,) if self.edges_of else self.chosen.sources


@dataclass
class Outcomes:
    compiled: dict[Source, Compiled | Error] = field(default_factory=dict)
    steps: dict[Run, list[Step]] = field(default_factory=dict)

    def binary(self, source: Source) -> Binary | Error:
        compiled = self.compiled[source]
        return compiled.binary if isinstance(compiled, Compiled) else compiled


def gpu_jobs(settings: Settings) -> int:
    """Idle workers may hold up to half of the card."""
    return max(1, min(settings.jobs, _MAX_GPU_JOBS, settings.machine.gpu_bytes // (2 * _WORKER_BYTES)))


class Execution:
    def __init__(self, groups: Groups, settings: Settings, pool: Pool, track: Tracker) -> None:
        self._groups, self._settings, self._pool, self._track = groups, settings, pool, track
        self._context = cache.digest([validator_digest(), settings.machine.identity, compiler_version(settings.target)])
        self._shared: dict[tuple[Measure, str], Step] = {}
        self._runs = dict(pair for group in groups.values() for pair in group)
        self._waiting: dict[Source, list[Step]] = {}  # the checks that need each instance
        self._submitted: dict[Task, Step] = {}
        self.outcomes = Outcomes()

    def check(self) -> None:
        """An instance's checks start as soon as it is compiled, so the device and the compilers work at once."""
        compiling: dict[Task, Source] = {}
        wanted = self._checks()
        for step in wanted:
            for source in step.sources:
                self._waiting.setdefault(source, []).append(step)
        for source, group in self._groups.items():
            binary = find_binary(source.text, self._settings.target)
            emulated = source in self._waiting and self._settings.device == "cpu"
            if binary and not emulated:
                self._start(source, Compiled(binary, (binary.path,)))
                continue
            function = functools.partial(compile_packed, name=source.name, emulated=emulated)
            limit_s = max(_COMPILE_LIMIT_S, self._settings.limit_s)
            task = Task(function, group[0][1].packed, limit_s, inputs=(binary.path,) if binary else ())
            compiling[task] = source
            self._pool.submit(task)
        doing = "compiling and checking" if wanted else "compiling"
        for task, result in self._track(doing, self._pool.finished(), len(wanted) + len(compiling)):
            if task in compiling:
                self._start(compiling[task], raise_if_fatal(result))
            else:
                self._finish(task, result)

    def measure(self, function: Measure) -> None:
        """One at a time, once all else is done. Only the build's own timing is kept: a race is always run anew."""
        if self._settings.device == "none" or (self._settings.device == "cpu" and function is time_check):
            return
        wanted: dict[Step, None] = {}
        for run, chosen in self._runs.items():
            steps = self.outcomes.steps[run]
            has_passed = self._are_compiled(chosen.sources) and not any(isinstance(x.result, Error) for x in steps)
            if has_passed and not chosen.within:
                steps.append(step := self._step(function, run, chosen, keep=function is time_check))
                if step.result is None:
                    wanted[step] = None
        for step in wanted:
            self._submit(step, WHOLE_GPU)
        for task, result in self._track("timing", self._pool.finished(), len(wanted)):
            self._finish(task, result)

    def _checks(self) -> list[Step]:
        """Give each run its steps, and return those that are still to be done."""
        if self._settings.device == "none":
            return []
        edges = {
            source: self._step(check_edges, *min(group, key=lambda pair: pair[1].key), edges_of=source)
            for source, group in self._groups.items()
            if self._settings.edges
        }
        for run, chosen in self._runs.items():
            own = (edges[source] for source in chosen.sources if edges)
            self.outcomes.steps[run] = [self._step(check_problem, run, chosen), *own]
        steps = dict.fromkeys(step for steps in self.outcomes.steps.values() for step in steps)
        return [step for step in steps if step.result is None]

    def _step(
        self, function: Measure, run: Run, chosen: Chosen, keep: bool = True, edges_of: Source | None = None
    ) -> Step:
        values = repr(sorted({**run.problem.scalars, **run.problem.contents}.items()))
        problem = cache.digest([self._context, chosen.key, values, edges_of.name if edges_of else ""])
        if (function, problem) not in self._shared:
            key = cache.digest([problem, function.__name__]) if keep else None
            entry = cache.find("passed", key) if key and not self._settings.recheck else None
            step = Step(function, run, chosen, key, edges_of, entry.facts if entry else None, cached=bool(entry))
            self._shared[function, problem] = step
        return self._shared[function, problem]

    def _are_compiled(self, sources: Sequence[Source]) -> bool:
        return all(isinstance(self.outcomes.compiled.get(source), Compiled) for source in sources)

    def _start(self, source: Source, compiled: Compiled | Error) -> None:
        self.outcomes.compiled[source] = compiled
        for step in (step for step in self._waiting.get(source, ()) if self._are_compiled(step.sources)):
            needed = 1 if step.edges_of else 1 + _COPIES * (step.chosen.work.bytes + step.chosen.workspace_bytes)
            self._submit(step, min(WHOLE_GPU, needed / max(1, self._settings.machine.gpu_bytes // 2)))

    def _submit(self, step: Step, gpu_share: float, evicts: bool = False) -> None:
        problem, compiled = step.run.problem, [self.outcomes.compiled[source] for source in step.sources]
        on_gpu = self._settings.device == "gpu"
        kernel = replace(problem.program.kernel, sizes=(), schedules=())
        check = Check(
            "gpu" if on_gpu else "cpu",
            kernel,
            step.chosen.packed,
            step.chosen.within or problem.sizes,
            problem.scalars,
            {} if step.chosen.within else problem.contents,
            instance=step.edges_of.name if step.edges_of else "",
        )
        inputs = tuple(entry for one in compiled if isinstance(one, Compiled) for entry in one.entries)
        function = functools.partial(run_on_device, step.function)
        task = Task(function, check, self._settings.limit_s, gpu_share * on_gpu, inputs, evicts)
        self._submitted[task] = step
        self._pool.submit(task)

    def _finish(self, task: Task, result: Fields | Error) -> None:
        step = self._submitted.pop(task)
        if isinstance(result, OutOfMemory) and task.gpu_share and not task.evicts:
            self._submit(step, WHOLE_GPU, evicts=True)
            return
        step.result = raise_if_fatal(result)
        if step.key and isinstance(result, Error):
            cache.forget("passed", step.key)
        elif step.key and not isinstance(result, Error):
            cache.store("passed", step.key, b"", dict(result))
