"""Runs an instance at one size on hostile memory, and judges what it did."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from kgen.check.compare import compare, element_name
from kgen.check.inputs import make_inputs
from kgen.check.masks import first_true
from kgen.check.memory import POISON, Memory, repeated_byte
from kgen.check.reference import Reference
from kgen.errors import Failure
from kgen.model.graph import Load, Product, Reduce
from kgen.model.program import Program, Tensor
from kgen.plan import Choice
from kgen.runtime.device import Device, Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

_OTHER_POISON = 0x5A


def validate(
    device: Device,
    program: Program,
    choice: Choice,
    sizes: Values,
    scalars: Scalars,
    offsets: Mapping[str, int] | None = None,
) -> float:
    """The worst error as a share of its bound. Raises `Failure` if the instance is wrong in any way."""
    memory = Memory(device, program, sizes, choice, offsets)

    def run(tensors: Mapping[str, Array], poison: int) -> dict[str, Array]:
        memory.fill(tensors, poison)
        device.prepare(choice, memory.arguments(scalars), reverse=poison != POISON)()
        device.synchronise()
        return memory.take_outputs(tensors, poison)

    worst = 0.0
    with np.errstate(all="ignore"):
        for index, kind in enumerate(_data_kinds(program)):
            tensors = memory.settle(make_inputs(device.xp, program, sizes, scalars, kind))
            outputs = run(tensors, POISON)
            if index == 0:
                again = run(tensors, _OTHER_POISON)
                for tensor in program.outputs:
                    _check_repeats(tensor, outputs[tensor.name], again.pop(tensor.name), "atomic" in program.math)
            reference = Reference(device.xp, program, sizes, scalars, tensors, whole=kind == "whole")
            for tensor, node in zip(program.outputs, program.results, strict=True):
                worst = max(worst, compare(reference, tensor, node, outputs[tensor.name]))
    return worst


def _data_kinds(program: Program) -> list[Literal["normal", "whole", "bits"]]:
    if all(isinstance(node, Load) for node in program.results):
        return ["bits"]
    return ["normal", "whole"] if any(isinstance(node, Product | Reduce) for node in program.nodes) else ["normal"]


def _check_repeats(tensor: Tensor, first: Array, second: Array, may_differ: bool) -> None:
    """The two runs started from different poisons, so an element that neither wrote differs too."""
    if (position := first_true(first != second)) is None:
        return
    unwritten = (first == repeated_byte(POISON, first)) & (second == repeated_byte(_OTHER_POISON, first))
    if (missed := first_true(unwritten)) is not None:
        raise Failure(f"{element_name(tensor, missed, {})} was never written")
    if not may_differ:
        bits = f"{int(first[position]):#x}, then {int(second[position]):#x}"
        raise Failure(f"{element_name(tensor, position, {})} differs between two runs: its bits were {bits}")
