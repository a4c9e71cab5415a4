"""Runs an instance at one size on hostile memory, and judges what it did."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kgen.check.compare import Expected, compare, expectations
from kgen.check.inputs import data_kinds, make_inputs
from kgen.check.masks import first_true
from kgen.check.memory import OTHER_POISON, POISON, Memory, element_name, repeated_byte
from kgen.check.reference import Reference
from kgen.errors import Failure
from kgen.model.program import Program, Tensor
from kgen.plan import Choice
from kgen.runtime.device import Device, Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

# Up to here the reference runs on the host even for a GPU: CuPy compiles a kernel for each new kind of operation.
_HOST_ELEMENTS, _HOST_TERMS = 1 << 19, 1 << 29
_KEPT_ELEMENTS = 1 << 24  # about a gigabyte of bounds


@dataclass(frozen=True)
class _Trial:
    tensors: Mapping[str, Array]
    expected: Mapping[str, Iterable[Expected]]  # by output


# The last problem and its trials. Several instances are often checked on one problem, one after the other.
_kept: list[tuple[object, list[_Trial]]] = []


def validate(
    device: Device,
    program: Program,
    choice: Choice,
    sizes: Values,
    scalars: Scalars,
    offsets: Mapping[str, int] | None = None,
) -> float:
    """The worst error as a share of its bound. Raises `Failure` if the instance is wrong in any way."""
    xp = np if _is_small(program, sizes) else device.xp
    memory = Memory(device, program, sizes, choice, offsets, xp)
    worst = 0.0
    with np.errstate(all="ignore"):
        for index, trial in enumerate(_trials(memory, scalars)):
            outputs = memory.run(choice, scalars, trial.tensors)
            again = memory.run(choice, scalars, trial.tensors, OTHER_POISON) if index == 0 else {}
            for tensor in program.outputs:
                bits, second = outputs.pop(tensor.name), again.pop(tensor.name, None)
                differs = None if second is None else first_true(bits != second)
                if differs is not None:
                    _check_written(tensor, bits, second)
                worst = max(worst, compare(xp, tensor, bits, trial.expected[tensor.name]))
                if differs is not None and second is not None and "atomic" not in program.math:
                    both = f"{int(bits[differs]):#x}, then {int(second[differs]):#x}"
                    raise Failure(f"{element_name(tensor, differs)} differs between two runs: its bits were {both}")
    return worst


def _is_small(program: Program, sizes: Values) -> bool:
    def count(dims: Iterable[str]) -> int:
        return math.prod(sizes[dim] for dim in dims)

    spans = (tensor.span(sizes) for tensor in program.tensors.values())
    terms = sum(count(node.dims) * node.terms(sizes) for node in program.products)
    return max(*spans, *(count(node.dims) for node in program.nodes)) <= _HOST_ELEMENTS and terms <= _HOST_TERMS


def _trials(memory: Memory, scalars: Scalars) -> Iterable[_Trial]:
    program, sizes = memory.program, memory.sizes
    problem = (memory.xp, program.outputs, program.results, program.inputs, program.math, dict(sizes), dict(scalars))
    if _kept and _kept[0][0] == problem:
        return _kept[0][1]
    _kept.clear()
    trials = _new_trials(memory, scalars)
    if max(tensor.span(sizes) for tensor in program.tensors.values()) > _KEPT_ELEMENTS:
        return trials
    _kept.append((problem, [_Trial(t.tensors, {name: list(x) for name, x in t.expected.items()}) for t in trials]))
    return _kept[0][1]


def _new_trials(memory: Memory, scalars: Scalars) -> Iterator[_Trial]:
    program, sizes = memory.program, memory.sizes
    for kind in data_kinds(program, sizes):
        tensors = memory.settle(make_inputs(memory.xp, program, sizes, scalars, kind))
        reference = Reference(memory.xp, program, sizes, scalars, tensors, whole=kind != "normal")
        outputs = zip(program.outputs, program.results, strict=True)
        yield _Trial(tensors, {tensor.name: expectations(reference, tensor, node) for tensor, node in outputs})


def _check_written(tensor: Tensor, first: Array, second: Array) -> None:
    """The two runs started from different poisons, so an element that still has both was written by neither."""
    unwritten = (first == repeated_byte(POISON, first)) & (second == repeated_byte(OTHER_POISON, first))
    if (missed := first_true(unwritten)) is not None:
        raise Failure(f"{element_name(tensor, missed)} was never written")
