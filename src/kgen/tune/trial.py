"""Times one problem's shortlist on the GPU, and validates the winner."""

from collections.abc import Sequence
from dataclasses import dataclass

from kgen.check.timing import operand_sets, race
from kgen.check.validate import validate
from kgen.errors import Failure, Unsupported
from kgen.model.program import Program
from kgen.plan import Choice, plan_values
from kgen.runtime.gpu import Gpu
from kgen.tune.shortlist import Subject

_FINALISTS = 3
_CLOSE = 1.06  # a first time within this factor of the best may be noise


@dataclass(frozen=True)
class Timing:
    schedule: str
    estimate_us: float
    time_us: float
    reason: str | None = None  # why it may not win


@dataclass(frozen=True)
class Verdict:
    winner: Timing | None  # with its second time
    timings: list[Timing]


def try_out(gpu: Gpu, subject: Subject, choices: Sequence[Choice]) -> Verdict:
    program = subject.region.program
    try:
        first = dict(zip(choices, _time(gpu, program, subject, choices, replays=2), strict=True))
        reasons: dict[Choice, str] = {}
        winner, left = None, sorted(choices, key=first.__getitem__)
        while left and winner is None:
            # The least of many noisy times is too low, so the finalists are timed afresh.
            finalists = [choice for choice in left[:_FINALISTS] if first[choice] <= _CLOSE * first[left[0]]]
            times = _time(gpu, program, subject, finalists, replays=5)
            time_us, best = min(zip(times, finalists, strict=True), key=lambda pair: pair[0])
            try:
                validate(gpu, program, best, subject.sizes, subject.scalars)
                winner = Timing(best.schedule, best.estimate_us, time_us)
            except Failure as failure:
                reasons[best] = str(failure)
                left.remove(best)
    except MemoryError:
        raise Unsupported(f"it does not fit in the memory of the {gpu.name}") from None
    return Verdict(winner, [Timing(x.schedule, x.estimate_us, first[x], reasons.get(x)) for x in choices])


def _time(gpu: Gpu, program: Program, subject: Subject, choices: Sequence[Choice], replays: int) -> list[float]:
    values = plan_values(subject.sizes, gpu.sm_count, {})
    hungriest = max(choices, key=lambda choice: choice.plan.workspace_bytes(values))
    sets = operand_sets(gpu, program, hungriest, subject.sizes, subject.scalars, subject.contents)
    arguments = [memory.arguments(subject.scalars) for memory in sets]
    return race(gpu, [[gpu.prepare(choice, each) for each in arguments] for choice in choices], replays=replays)
