"""Runs an instance at one size on hostile memory, and judges what it did."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgen.check.compare import Expected, Sight, compare, expectations
from kgen.check.inputs import DataKind, data_kinds, make_inputs
from kgen.check.masks import first_true
from kgen.check.memory import OTHER_POISON, POISON, Memory, element_name, repeated_byte
from kgen.check.reference import Reference
from kgen.check.regions import RegionChecker, flushed_below, naming
from kgen.check.whole import compare_whole
from kgen.errors import Failure
from kgen.model.program import Program, Tensor
from kgen.plan import Choice
from kgen.runtime.device import Device, Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

# Up to here the reference runs on the host even for a GPU: CuPy compiles a kernel for each new kind of operation.
_HOST_ELEMENTS, _HOST_TERMS = 1 << 19, 1 << 29
_KEPT_ELEMENTS = 1 << 24  # about a gigabyte of bounds
_MOST_PIECES = 128  # of an output, on all but the first set of data; they take some 2^30 values to work out


@dataclass(frozen=True)
class _Trial:
    reference: Reference
    expected: Mapping[str, Iterable[Expected]]  # by output
    most_pieces: int | None


_Sights = defaultdict[str, Sight]  # by the tensor that a region stores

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
    sights: _Sights = defaultdict(Sight)

    def run(program: Program, choice: Choice, kinds: Sequence[DataKind]) -> float:
        memory = Memory(device, program, sizes, choice, offsets, np if _is_small(program, sizes) else device.xp)
        trials = enumerate(_trials(memory, choice, scalars, kinds))
        return max(_judge(memory, choice, trial, sights, twice=index == 0) for index, trial in trials)

    with np.errstate(all="ignore"):
        kinds = data_kinds(program, sizes, scalars)
        if len(choice.parts) == 1:
            worst = run(program, choice, kinds)
        else:
            # Whole numbers do not stay small through a chain of products, so each region gets its own. That also
            # gives every temporary guard bands.
            worst = run(program, choice, ["normal", "repeats", "wild"] if "wild" in kinds else ["normal"])
            for part in choice.parts:
                own = data_kinds(part.region.program, sizes, scalars)
                with naming(choice, part):
                    worst = max(worst, run(part.region.program, part.alone, own[1:] or own))
        if any(sight.is_blind for sight in sights.values()):
            # A function at its limit gives ties, which leave every position that is chosen among them in doubt.
            worst = max(worst, run(program, choice, ["small"]))
    if blind := [name for name, sight in sights.items() if sight.is_blind]:
        raise Failure(f"{blind[0]} cannot be validated: its bound is so wide that zeros would pass")
    return worst


def _judge(memory: Memory, choice: Choice, trial: _Trial, sights: _Sights, twice: bool) -> float:
    reference, program = trial.reference, memory.program
    regions = RegionChecker(memory, choice, reference, sights, trial.most_pieces) if len(choice.parts) > 1 else None
    outputs = memory.run(choice, reference.scalars, reference.tensors, after_each=regions.check if regions else None)
    again = memory.run(choice, reference.scalars, reference.tensors, OTHER_POISON) if twice else {}
    worst = regions.finish(outputs) if regions else 0.0
    for tensor, node in zip(program.outputs, program.results, strict=True):
        bits, second = outputs.pop(tensor.name), again.pop(tensor.name, None)
        differs = None if second is None else first_true(bits != second)
        if differs is not None:
            _check_written(tensor, bits, second)
        if regions:
            worst = max(worst, compare_whole(reference, tensor, node, bits, trial.most_pieces))
        else:
            expected = sights[tensor.name].watching(memory.xp, trial.expected[tensor.name])
            worst = max(worst, compare(memory.xp, tensor, bits, expected))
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


def _trials(memory: Memory, choice: Choice, scalars: Scalars, kinds: Sequence[DataKind]) -> Iterable[_Trial]:
    program, sizes, flushed = memory.program, memory.sizes, flushed_below(choice.instances)
    graph = (program.outputs, program.results, program.inputs, program.math)
    problem = (memory.xp, *graph, dict(sizes), dict(scalars), kinds, flushed)
    trials = _new_trials(memory, scalars, kinds, flushed)
    if len(choice.parts) == 1 and _kept and _kept[0][0] == problem:
        return _kept[0][1]
    _kept.clear()
    if len(choice.parts) > 1 or max(tensor.span(sizes) for tensor in program.tensors.values()) > _KEPT_ELEMENTS:
        return trials
    _kept.append((problem, [replace(t, expected={name: list(x) for name, x in t.expected.items()}) for t in trials]))
    return _kept[0][1]


def _new_trials(memory: Memory, scalars: Scalars, kinds: Sequence[DataKind], flushed: float) -> Iterator[_Trial]:
    program, sizes = memory.program, memory.sizes
    for kind in kinds:
        tensors = memory.settle(make_inputs(memory.xp, program, sizes, scalars, kind))
        reference = Reference(memory.xp, program, sizes, scalars, tensors, kind in ("whole", "cancelling"), flushed)
        outputs, most = zip(program.outputs, program.results, strict=True), None if kind == "normal" else _MOST_PIECES
        yield _Trial(reference, {t.name: expectations(reference, t, node, most) for t, node in outputs}, most)


def _check_written(tensor: Tensor, first: Array, second: Array) -> None:
    """The two runs started from different poisons, so an element that still has both was written by neither."""
    unwritten = (first == repeated_byte(POISON, first)) & (second == repeated_byte(OTHER_POISON, first))
    if (missed := first_true(unwritten)) is not None:
        raise Failure(f"{element_name(tensor, missed)} was never written")
