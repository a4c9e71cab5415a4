"""Times work on the GPU. docs/performance.md describes the method."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from kgen.check.floor import work_of
from kgen.check.inputs import make_inputs
from kgen.check.memory import Memory
from kgen.model.problem import Contents
from kgen.model.program import Program
from kgen.plan import Choice
from kgen.runtime.device import Scalars
from kgen.runtime.gpu import Gpu
from kgen.symbolic import Values

Call = Callable[[], Any]
_ROTATED_BYTES = 150e6  # three times an H100's L2
_MAX_SETS, _MOST_BYTES = 16, 4e9
_MAX_LAUNCHES = 32
_GRAPH_US = 3000
_REPLAYS = 5


def operand_sets(
    gpu: Gpu, program: Program, choice: Choice, sizes: Values, scalars: Scalars, contents: Contents | None = None
) -> list[Memory]:
    """Enough copies of the operands, with random data, that using them in turn gets past L2."""
    size = sum(tensor.span_bytes(sizes) for tensor in program.tensors.values())
    touched = min(size, work_of(program, sizes, gpu.target, contents or {}).bytes)  # less, where rows are picked
    count = min(_MAX_SETS, math.ceil(_ROTATED_BYTES / max(touched, 1)), math.ceil(_MOST_BYTES / max(size, 1)))
    tensors = make_inputs(gpu.xp, program, sizes, scalars, "normal", contents)
    sets = [Memory(gpu, program, sizes, choice) for _ in range(count)]
    for memory in sets:
        memory.fill(tensors)
    return sets


def time_choice(
    gpu: Gpu, program: Program, choice: Choice, sizes: Values, scalars: Scalars, contents: Contents | None = None
) -> float:
    sets = operand_sets(gpu, program, choice, sizes, scalars, contents)
    return race(gpu, [[gpu.prepare(choice, memory.arguments(scalars)) for memory in sets]])[0]


def race(
    gpu: Gpu,
    contenders: Sequence[Sequence[Call]],
    capture: Callable[[Call], Call] | None = None,
    replays: int = _REPLAYS,
) -> list[float]:
    """Microseconds per call for each contender, which has one call for each operand set.

    `capture` records what a function launches as a graph, and returns a function that replays it on CuPy's current
    stream. Replays take turns, so that a drifting clock slows all contenders alike.
    """
    for calls in contenders:
        calls[0]()
    # All graphs are equally long, so that the cost of starting one weighs on all contenders alike.
    quickest_us = max(1, min(_elapsed_us(gpu, calls[0]) for calls in contenders))
    count = max(*map(len, contenders), min(_MAX_LAUNCHES, int(_GRAPH_US / quickest_us) + 1))

    def launch_all(calls: Sequence[Call]) -> None:
        for index in range(count):
            calls[index % len(calls)]()

    record = capture or functools.partial(_capture, gpu)
    graphs = [record(functools.partial(launch_all, calls)) for calls in contenders]
    rounds = [[_elapsed_us(gpu, replay) / count for replay in graphs] for _ in range(1 + replays)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _capture(gpu: Gpu, launch_all: Call) -> Call:
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        launch_all()
        replay: Call = stream.end_capture().launch
    return replay


def _elapsed_us(gpu: Gpu, call: Call) -> float:
    start, end = gpu.xp.cuda.Event(), gpu.xp.cuda.Event()
    start.record()
    call()
    end.record()
    gpu.synchronise()
    return float(gpu.xp.cuda.get_elapsed_time(start, end)) * 1e3
