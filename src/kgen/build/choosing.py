"""Chooses and lowers problems' instances in the pool, through the cache."""

import gc
import itertools
import pickle
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kgen.build.fingerprints import generator_digest
from kgen.build.runs import Chosen, Run, Source
from kgen.build.tasks import Tracker, program_of, raise_if_fatal
from kgen.build.workers import Pool, Task, attempt
from kgen.check.advice import advice
from kgen.check.floor import work_of
from kgen.dispatch.ranges import each_once, range_variants
from kgen.emit.source import EMULATOR, source
from kgen.engines.pins import pinned
from kgen.engines.schedule import Knobs
from kgen.engines.tuning import table_paths
from kgen.errors import Error, Failure
from kgen.model import syntax
from kgen.model.problem import Problem, Ranges
from kgen.model.program import Program
from kgen.partition.search import choose
from kgen.plan import Choice, Part, plan_values
from kgen.symbolic import Values
from kgen.tables.targets import Target
from kgen.toolchain import cache

_BATCH = 32  # requests in one task and one entry of the cache


@dataclass(frozen=True)
class _Batch:
    kernel: syntax.Kernel  # without its `size` and `schedule` lines
    requests: tuple[tuple[Values, Knobs], ...]
    target: Target
    tuned: bool
    ranges: Ranges | None = None  # then it is about one problem, and the kernel has kept its `schedule` lines


@dataclass(frozen=True)
class _Answers:
    chosen: list[Chosen | Error]
    warnings: list[Warning | str]


def choose_all(problems: Sequence[Problem], target: Target, tuned: bool, pool: Pool, track: Tracker) -> list[Run]:
    """One run for each problem and each distinct schedule that its kernel asks for or its ranges need."""
    batches = list(_batches(problems, target, tuned))
    answers: dict[str, _Answers] = {}
    tasks: dict[Task, str] = {}
    for key, batch in {key: batch for key, batch, _ in batches}.items():
        if entry := cache.find("chosen", key):
            answers[key] = pickle.loads(entry.path.read_bytes())
        else:
            tasks[Task(_answer, batch)] = key
    for task in tasks:
        pool.submit(task)
    for task, result in track("choosing schedules", pool.finished(), len(tasks)):
        if isinstance(raise_if_fatal(result), Error):
            result = _Answers([result] * len(task.argument.requests), [])
        if not any(isinstance(raise_if_fatal(chosen), Failure) for chosen in result.chosen):
            cache.store("chosen", tasks[task], pickle.dumps(result), {})
        answers[tasks[task]] = result
    runs: dict[tuple[Problem, str], Run] = {}
    for key, _, askers in batches:
        for message in answers[key].warnings:
            warnings.warn(message, stacklevel=1)
        # A range has one asker, and any number of answers.
        for problem, chosen in zip(itertools.cycle(askers), answers[key].chosen):
            distinct = str(chosen) if isinstance(chosen, Error) else chosen.key if chosen.within else chosen.schedule
            if problem.contents and isinstance(chosen, Chosen) and not chosen.within:
                chosen = replace(chosen, work=work_of(problem.program, problem.sizes, target, problem.contents))
            runs.setdefault((problem, distinct), Run(problem, chosen))
    return list(runs.values())


def _batches(problems: Sequence[Problem], target: Target, tuned: bool) -> Iterator[tuple[str, _Batch, list[Problem]]]:
    """Each batch, with its key in the cache and the problem behind each of its requests."""
    by_program: dict[Program, list[Problem]] = {}
    for problem in problems:
        by_program.setdefault(problem.program, []).append(problem)
    tables: dict[str, str] = {}
    for program, group in by_program.items():
        kernel, pins = replace(program.kernel, sizes=(), schedules=()), pinned(program.kernel, target)
        if kernel.at.file not in tables:
            tables[kernel.at.file] = cache.digest(map(Path.read_bytes, table_paths(program, target) if tuned else ()))
        common = cache.digest([generator_digest(), tables[kernel.at.file], target.name, repr(kernel)])
        pairs = [(problem, knobs) for problem in group for knobs in pins]
        for start in range(0, len(pairs), _BATCH):
            part = pairs[start : start + _BATCH]
            batch = _Batch(kernel, tuple((problem.sizes, knobs) for problem, knobs in part), target, tuned)
            yield cache.digest([common, repr(batch.requests)]), batch, [problem for problem, _ in part]
        for problem in (problem for problem in group if problem.ranges):
            batch = _Batch(replace(program.kernel, sizes=()), ((problem.sizes, {}),), target, tuned, problem.ranges)
            yield cache.digest([common, repr((batch.kernel.schedules, batch.requests, batch.ranges))]), batch, [problem]


def _answer(batch: _Batch) -> _Answers:
    program = program_of(batch.kernel)
    meaning = repr(replace(batch.kernel, name="", defaults=()))
    sources: dict[str, Source] = {}

    def source_of(part: Part) -> Source:
        if (instance := part.instance).name not in sources:
            text = source(instance)
            both = cache.digest([text, source(instance, EMULATOR)])
            sources[instance.name] = Source(instance.name, instance.engine, text, both, part.schedule)
        return sources[instance.name]

    def answer(sizes: Mapping[str, int], pins: Knobs) -> Chosen:
        choice = choose(program, sizes, batch.target, pins, tuned=batch.tuned)
        return described(choice, sizes, () if pins else tuple(advice(program, sizes, choice)))

    def below_the_top(ranges: Ranges) -> list[Chosen | Error]:
        variants = each_once(range_variants(program, batch.requests[0][0], ranges, batch.target, batch.tuned))
        return [replace(described(x.choice, x.sizes, ()), within=x.sizes) for x in variants[1:]]

    def described(choice: Choice, sizes: Values, advised: tuple[str, ...]) -> Chosen:
        own = tuple(dict.fromkeys(map(source_of, sorted(choice.parts, key=lambda part: -part.estimate_us))))
        values = plan_values(sizes, batch.target.sm_count, {})
        return Chosen(
            own,
            choice.schedule,
            work_of(program, sizes, batch.target),
            launches=sum(launch.blocks(values) > 0 for launch in choice.plan.launches),
            workspace_bytes=choice.workspace_bytes(values),
            advice=advised,
            key=cache.digest([meaning, repr(sorted(sizes.items())), *(x.digest for x in own), repr(choice.plan)]),
            packed=zlib.compress(pickle.dumps(choice), 1),
        )

    gc.disable()  # a survey makes thousands of small objects, and few cycles
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        chosen: list[Chosen | Error]
        if batch.ranges:
            chosen = [found] if isinstance(found := attempt(below_the_top, batch.ranges), Error) else found
        else:
            chosen = [attempt(answer, sizes, pins) for sizes, pins in batch.requests]
    gc.enable()
    return _Answers(chosen, [warning.message for warning in caught])
