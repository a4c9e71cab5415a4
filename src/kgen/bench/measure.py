"""Times a kernel and its peers in one race, on the same operands. This runs in the worker that holds the GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kgen.bench import agreement
from kgen.bench.cublaslt import Heats
from kgen.bench.eager import Eager, Tensors
from kgen.bench.operations import torch_dtype
from kgen.bench.peers import (
    Peer,
    Refusal,
    compiled_peers,
    configure,
    first_line,
    is_attention,
    is_out_of_memory,
    peers_of,
    plain_rules,
    prepared,
)
from kgen.bench.summary import NO_PEER
from kgen.build.tasks import Check, Fields, OutOfMemory, open_device
from kgen.check.data import decode
from kgen.check.floor import work_of
from kgen.check.inputs import make_inputs
from kgen.check.memory import Memory
from kgen.check.timing import Call, operand_sets, race
from kgen.errors import Failure
from kgen.model.problem import Contents
from kgen.model.program import Program, Tensor
from kgen.runtime.device import Scalars
from kgen.runtime.gpu import Gpu
from kgen.symbolic import Values, ceil_div

_HEAT_REPLAYS = 2


def race_peers(check: Check, modes: Sequence[str]) -> Fields:
    """An error that begins with `NO_PEER` is not kgen's. A `Failure` also ends the worker and its context."""
    gpu = open_device(check.device)
    assert isinstance(gpu, Gpu)
    configure(check.program)
    with shared_stream(gpu):
        try:
            return _race(gpu, check, modes)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    # Raised out here, where no traceback holds the tensors any more.
    raise OutOfMemory(f"{NO_PEER}the race does not fit in the memory of the {gpu.name}")


def fill_compiler_cache(
    program: Program, sizes: Values, scalars: Scalars, contents: Contents, modes: Sequence[str]
) -> None:
    """Compiles and tunes for tensors like the race's, which then finds the result in Inductor's cache."""

    def like_the_races(tensor: Tensor) -> Any:
        flat = torch.randn(tensor.span(sizes), device="cuda").to(torch_dtype(tensor.dtype))
        array = flat.as_strided([sizes[dim] for dim in tensor.dims], [stride(sizes) for stride in tensor.strides])
        if tensor.name in integers:
            array.copy_(torch.from_dlpack(bits[tensor.name]).view(array.dtype))
        return array

    # The calls that a peer makes depend on the positions that it is given.
    integers = {tensor.name for tensor in program.inputs if not tensor.dtype.is_float}
    bits = make_inputs(open_device("gpu").xp, program, sizes, scalars, "normal", contents) if integers else {}

    configure(program)
    sample = prepared(program, sizes, {name: like_the_races(tensor) for name, tensor in program.tensors.items()})
    list(compiled_peers(program, sizes, scalars, sample, modes))
    torch.cuda.empty_cache()


def heats_on(gpu: Gpu, sets: int) -> Heats | None:
    """None with ROCm's PyTorch, which has no cuBLASLt."""
    return Heats(sets, lambda calls: race(gpu, calls, _capture, _HEAT_REPLAYS)) if torch.version.cuda else None


def _race(gpu: Gpu, check: Check, modes: Sequence[str]) -> Fields:
    sets = operand_sets(gpu, check.program, check.choice, check.sizes, check.scalars, check.contents)
    ours = [gpu.prepare(check.choice, memory.arguments(check.scalars)) for memory in sets]
    entries = list(_entries(gpu, check, sets, ours[0], modes))
    running = [(record, calls) for record, calls in entries if calls]
    refusals = [record for record, calls in entries if not calls]
    time_us, *times = race(gpu, [ours, *(calls for _, calls in running)], _capture)
    peers = [record | {"time_us": time} for (record, _), time in zip(running, times, strict=True)]
    fields = {"time_us": time_us, "peers": peers + refusals}
    if best := min((peer for peer in peers if peer["role"] == "whole"), key=lambda peer: peer["time_us"], default=None):
        return fields | {"peer": best["name"], "peer_us": best["time_us"]}
    return fields | {"reason": f"{NO_PEER}PyTorch could not compute it: {refusals[0]['error']}"}


def tensors_of(memory: Memory) -> Tensors:
    """PyTorch's views of a set of operands. Those of 4 bits have an element to themselves."""

    def view(tensor: Tensor) -> Any:
        bits = memory.elements(tensor.name)
        if tensor.dtype.is_packed and tensor.dtype.is_float:
            return torch.from_dlpack(decode(memory.xp, bits, tensor.dtype)).to(torch_dtype(tensor.dtype))
        return torch.from_dlpack(bits).view(torch_dtype(tensor.dtype))

    return {name: view(tensor) for name, tensor in memory.program.tensors.items()}


def _entries(
    gpu: Gpu, check: Check, sets: Sequence[Memory], run_ours: Call, modes: Sequence[str]
) -> Iterator[tuple[dict[str, Any], list[Call]]]:
    """Each peer's record, and its call for each set of operands. One that refused has no calls."""
    program = check.program
    with _blaming("PyTorch"):
        operands = [prepared(program, check.sizes, tensors_of(memory)) for memory in sets]
    first = operands[0]
    previous = {tensor.name: first[tensor.name].clone() for tensor in program.outputs if tensor.name in program.loaded}
    run_ours()
    gpu.synchronise()  # any fault from here on is a peer's
    untied = functools.partial(agreement.untied, Eager(program, check.sizes, check.scalars, first, plain_rules()))
    with _blaming("PyTorch"):
        expected = untied([first[tensor.name].clone() for tensor in program.outputs])
    for peer in peers_of(program, check.sizes, check.scalars, first, modes, heats_on(gpu, len(sets))):
        with _blaming(peer.way if isinstance(peer, Refusal) else peer.name):
            torch.cuda.synchronize()
        if isinstance(peer, Refusal):
            yield vars(peer), []
            continue
        record: dict[str, Any] = {"name": peer.name, "role": peer.role, "calls": peer.calls}
        if peer.role != "bare" and agreement.is_comparable(program):
            for name, content in previous.items():
                first[name].copy_(content)
            with _blaming(peer.name):
                difference = agreement.difference(program, expected, untied(peer.run(first)))
            record |= {"difference": difference, "agrees": difference <= agreement.tolerance(program)}
        calls = [_holding(peer, tensors) for tensors in operands]
        for call in calls if peer.prepares else ():
            call()
        yield record, calls
    work = work_of(program, check.sizes, gpu.target)
    if not program.products or (is_attention(program) and work.floor_us <= work.bytes / gpu.target.bytes_per_us):
        floats = ceil_div(work.bytes, 8)
        sources = [torch.randn(floats, device="cuda") for _ in sets]
        copies: list[Call] = [functools.partial(torch.neg, x, out=torch.empty_like(x)) for x in sources]
        yield {"name": "copy", "role": "copy", "calls": "neg"}, copies


def _holding(peer: Peer, tensors: Tensors) -> Call:
    """Keeps each set's results, so that the peer's outputs rotate through memory as kgen's do."""
    held: list[Any] = []

    def call() -> None:
        held.clear()
        with _blaming(peer.name):
            held.extend(peer.run(tensors))

    return call


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """For what cannot be passed over, such as a fault on the GPU or a call that a graph cannot hold."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Failure(f"{NO_PEER}{name} broke the race: {first_line(error)}") from None


@functools.cache
def _streams(gpu: Gpu) -> tuple[Any, Any]:
    stream = gpu.xp.cuda.Stream()
    return stream, torch.cuda.ExternalStream(stream.ptr)


@contextlib.contextmanager
def shared_stream(gpu: Gpu) -> Iterator[None]:
    """Makes one stream current in CuPy and PyTorch, and keeps their two pools from filling the GPU between them."""
    ours, theirs = _streams(gpu)
    share, pool = torch.cuda.get_device_properties().total_memory // 4, gpu.xp.get_default_memory_pool()
    if pool.free_bytes() > share:
        pool.free_all_blocks()
    with ours, torch.cuda.stream(theirs):
        yield
    if torch.cuda.memory_reserved() > share:
        torch.cuda.empty_cache()


def _capture(launch_all: Call) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        launch_all()
    except Exception:
        with contextlib.suppress(RuntimeError):  # it would hide the cause
            graph.capture_end()
        raise
    graph.capture_end()
    replay: Callable[[], None] = graph.replay
    return replay
