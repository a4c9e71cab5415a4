"""The slow part of a call, done once for each layout of arguments: checks, the choice of an instance, packing."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kgen.api.arrays import Allocator, Kind, Run
from kgen.api.sizes import plain, sizes_of
from kgen.engines.pins import pinned
from kgen.errors import Error, Unsupported, suggest
from kgen.model.problem import keywords_of
from kgen.model.program import Program
from kgen.partition.search import choose
from kgen.plan import WORKSPACE, Choice, plan_values
from kgen.runtime.device import Arguments, Buffer, Scalars
from kgen.tables.targets import Target

Items = tuple[tuple[str, int], ...]
_UNALLOCATED = 1 << 40  # an aligned address, to pack with until a call has the real one


@dataclass(frozen=True, slots=True)
class Prepared:
    """Buffers are numbered: the arrays given, in the call's order; the outputs made; the workspace."""

    device: int
    run: Run
    allocators: tuple[Allocator, ...]
    outputs: tuple[int, ...]
    given_outputs: tuple[int, ...]
    names: tuple[str, ...]
    # An output and another buffer, and the range of their addresses' differences in which they overlap.
    overlaps: tuple[tuple[int, int, range], ...]


def prepare(program: Program, kind: Kind, given: Mapping[str, Any], scalars: Scalars) -> Prepared:
    _check_names(program, given)
    arrays = {name: value for name, value in given.items() if name in program.tensors}
    views = {name: kind.view(name, array) for name, array in arrays.items()}
    keywords = {name: plain(x) for name, x in given.items() if name not in arrays and name not in scalars}
    sizes = sizes_of(program, views, keywords)
    made = [tensor for tensor in program.outputs if tensor.name not in arrays]
    addresses = {name: kind.glance(array)[1] for name, array in arrays.items()}
    addresses |= {tensor.name: _UNALLOCATED for tensor in made}
    buffers = {}
    for name, address in addresses.items():
        tensor = program.tensors[name]
        buffers[name] = Buffer(address, tensor.span_bytes(sizes), tensor in program.outputs)
        if address % tensor.dtype.bytes:
            raise Error(f"{name} does not start at a multiple of its element's size", hint="make a copy of it")
        if buffers[name].writable and name in views and not views[name].writable:
            raise read_only_error(program, name)
    runner = kind.runner()
    low_bits = tuple(sorted((name, address % 16) for name, address in addresses.items()))
    choice = _choice(program, runner.target, tuple(sorted(sizes.items())), low_bits)
    allocators = [
        kind.allocator(tuple(n(sizes) for n in t.shape), tuple(stride(sizes) for stride in t.axis_strides), t.dtype)
        for t in made
    ]
    workspace_bytes = choice.plan.workspace_bytes(plan_values(sizes, runner.sm_count, addresses))
    buffers[WORKSPACE] = Buffer(_UNALLOCATED, workspace_bytes, writable=True)
    allocators.append(kind.workspace(workspace_bytes) if workspace_bytes else _no_workspace)
    outputs = tuple(list(buffers).index(tensor.name) for tensor in program.outputs)
    given_outputs, spans = tuple(x for x in outputs if x < len(arrays)), [buffers[name].bytes for name in arrays]
    overlaps = tuple(
        (output, other, range(1 - spans[output], span))
        for output in given_outputs
        for other, span in enumerate(spans)
        if other != output and span and spans[output]
    )
    run = runner.bind(choice, Arguments(sizes, scalars, buffers))
    return Prepared(kind.device(), run, tuple(allocators), outputs, given_outputs, tuple(buffers), overlaps)


def read_only_error(program: Program, output: str) -> Error:
    hint = "pass one that can be written" if output in program.loaded else "leave it out to get a new one"
    return Error(f"{output} is an output, and the array is read-only", hint=hint)


def overlap_error(program: Program, output: str, other: str) -> Error:
    hint = f"give {output} memory of its own"
    if program.tensors[other] in program.inputs:
        hint += f"; or, to work in place, declare only {output} and write old({output}) where the kernel reads {other}"
    return Error(f"the output {output} overlaps {other}", hint=hint)


def _no_workspace() -> tuple[None, int]:
    return None, _UNALLOCATED


def check_keywords(program: Program, names: Mapping[str, Any]) -> None:
    known = [*program.tensors, *keywords_of(program)]
    for name in names:
        if name not in known:
            raise Error(f"{program.name} has no operand or size called {name}", hint=suggest(name, known))


def _check_names(program: Program, given: Mapping[str, Any]) -> None:
    check_keywords(program, given)
    for name, tensor in program.tensors.items():
        if name in program.loaded and name not in given:
            why = ", whose previous value it reads" if tensor in program.outputs else ""
            raise Error(f"{program.name} needs {name}{why}", hint=f"pass {name}=...")


@functools.lru_cache(maxsize=256)
def _choice(program: Program, target: Target, sizes: Items, addresses: Items) -> Choice:
    """Of the kernel's own schedules, the one that should be fastest here. If none can run, kgen's."""
    choices, refusals = [], []
    for pins in pinned(program.kernel, target):
        try:
            choices.append(choose(program, dict(sizes), target, pins, dict(addresses)))
        except Unsupported as refusal:
            if not pins:
                raise
            refusals.append(refusal)
    if choices:
        return min(choices, key=lambda choice: choice.estimate_us)
    warnings.warn(f"{program.name}: kgen chooses a schedule for these arrays, since {refusals[0]}", stacklevel=5)
    return choose(program, dict(sizes), target, {}, dict(addresses))
