"""Times a kernel and its peers in one race, on the same operands. This runs in the worker that holds the GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kgen.bench import agreement
from kgen.bench.eager import Tensors
from kgen.bench.operations import torch_dtype
from kgen.bench.peers import Peer, configure, peers_of, prepared
from kgen.build.tasks import Check, Fields, open_device
from kgen.check.floor import work_of
from kgen.check.memory import Memory
from kgen.check.timing import Call, operand_sets, race
from kgen.runtime.gpu import Gpu


def race_peers(check: Check, compiled: bool) -> Fields:
    gpu = open_device(check.device)
    assert isinstance(gpu, Gpu)
    program = check.program
    sets = operand_sets(gpu, program, check.choice, check.sizes, check.scalars)
    ours = [gpu.prepare(check.choice, memory.arguments(check.scalars)) for memory in sets]
    gpu.synchronise()
    configure(program)
    with _shared_stream(gpu):
        try:
            entries = list(_entries(gpu, check, sets, ours[0], compiled))
        except torch.OutOfMemoryError:
            raise MemoryError from None
        except (NotImplementedError, RuntimeError) as refusal:
            reason = f"PyTorch could not compute it: {str(refusal).splitlines()[0]}"
            return {"time_us": race(gpu, [ours], _capture)[0], "peers": [], "reason": reason}
        time_us, *times = race(gpu, [ours, *(calls for _, calls in entries)], _capture)
    peers = [record | {"time_us": time} for (record, _), time in zip(entries, times, strict=True)]
    best = min((peer for peer in peers if peer["role"] == "whole"), key=lambda peer: peer["time_us"])
    return {"time_us": time_us, "peer": best["name"], "peer_us": best["time_us"], "peers": peers}


def tensors_of(memory: Memory) -> Tensors:
    """PyTorch's views of a set of operands."""
    if packed := [tensor.dtype for tensor in memory.program.inputs if tensor.dtype.is_packed]:
        raise NotImplementedError(f"it has no {packed[0]}")
    tensors = memory.program.tensors.items()
    return {name: torch.from_dlpack(memory.elements(name)).view(torch_dtype(t.dtype)) for name, t in tensors}


def _entries(
    gpu: Gpu, check: Check, sets: Sequence[Memory], run_ours: Call, compiled: bool
) -> Iterator[tuple[dict[str, Any], list[Call]]]:
    """Each peer's record, and its call for each set of operands."""
    program = check.program
    operands = [prepared(program, tensors_of(memory)) for memory in sets]
    first = operands[0]
    previous = {tensor.name: first[tensor.name].clone() for tensor in program.outputs if tensor.name in program.loaded}
    run_ours()
    expected = [first[tensor.name].clone() for tensor in program.outputs]
    for peer in peers_of(program, check.sizes, check.scalars, first, compiled):
        record: dict[str, Any] = {"name": peer.name, "role": peer.role, "calls": peer.calls}
        if peer.role != "bare" and agreement.is_comparable(program):
            for name, content in previous.items():
                first[name].copy_(content)
            difference = agreement.difference(program, expected, peer.run(first))
            record |= {"difference": difference, "agrees": difference <= agreement.tolerance(program)}
        yield record, [_holding(peer, tensors) for tensors in operands]
    if not program.products:
        floats = -(-work_of(program, check.sizes, gpu.target).bytes // 8)
        sources = [torch.randn(floats, device="cuda") for _ in sets]
        copies: list[Call] = [functools.partial(torch.neg, x, out=torch.empty_like(x)) for x in sources]
        yield {"name": "copy", "role": "copy", "calls": "neg"}, copies


def _holding(peer: Peer, tensors: Tensors) -> Call:
    """Keeps each set's results, so that the peer's outputs rotate through memory as kgen's do."""
    held: list[Any] = []

    def call() -> None:
        held.clear()
        held.extend(peer.run(tensors))

    return call


@functools.cache
def _streams(gpu: Gpu) -> tuple[Any, Any]:
    stream = gpu.xp.cuda.Stream()
    return stream, torch.cuda.ExternalStream(stream.ptr)


@contextlib.contextmanager
def _shared_stream(gpu: Gpu) -> Iterator[None]:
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
    finally:
        graph.capture_end()
    replay: Callable[[], None] = graph.replay
    return replay
