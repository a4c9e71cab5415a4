"""Checks each region of a kernel on the inputs that it really read, so that no bound has to span several."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from kgen.check.compare import Sight, compare, expectations
from kgen.check.masks import first_true
from kgen.check.memory import Memory, element_name
from kgen.check.reference import Reference
from kgen.errors import Failure
from kgen.model.program import Tensor
from kgen.plan import Choice, Instance, Part, plan_values
from kgen.tables.dtypes import DTYPES
from kgen.tables.functions import Array
from kgen.tables.matrix import MatrixInstruction


def flushed_below(instances: Iterable[Instance]) -> float:
    """The least operand that all their matrix instructions keep."""
    flushed = (
        DTYPES[name]
        for instance in instances
        for name in instance.target.flushed_operands
        if any(isinstance(op, MatrixInstruction) and op.a_type.name == name for _, op in instance.instructions)
    )
    return max((2.0 ** (1 - dtype.exponent_bias) for dtype in flushed), default=0.0)


@contextlib.contextmanager
def naming(choice: Choice, part: Part) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        place = f"region {choice.parts.index(part) + 1} of {len(choice.parts)}"
        raise Failure(f"in {place}, {part.instance.name}: {failure}") from None


class RegionChecker:
    """Follows one run, part by part. Temporaries share bytes, so it keeps a copy of each while it is needed."""

    def __init__(
        self, memory: Memory, choice: Choice, whole: Reference, sights: Mapping[str, Sight], most_pieces: int | None
    ) -> None:
        self._memory, self._choice, self._whole, self._sights, self._most = memory, choice, whole, sights, most_pieces
        values = plan_values(memory.sizes, memory.device.sm_count, {})
        self._places = {name: place(values) for name, place in choice.places}
        self._stored = dict(whole.tensors)
        self._worst = 0.0

    def check(self, part: Part) -> None:
        """Right after it has run."""
        program, xp = part.region.program, self._memory.xp
        read = {name: self._stored[name] for name in program.loaded}
        reference = replace(self._whole, program=program, tensors=read, flushed_below=flushed_below([part.instance]))
        with naming(self._choice, part):
            for tensor in (tensor for tensor in program.inputs if tensor.name in self._places):
                self._check_kept(tensor, self._bits(tensor))
            for tensor, node in zip(program.outputs, program.results, strict=True):
                bits = self._stored[tensor.name] = self._bits(tensor).copy()
                expected = self._sights[tensor.name].watching(xp, expectations(reference, tensor, node, self._most))
                self._worst = max(self._worst, compare(xp, tensor, bits, expected))
        later = self._choice.parts[self._choice.parts.index(part) + 1 :]
        for name in self._places.keys() - {name for x in later for name in x.region.program.loaded}:
            self._stored.pop(name, None)

    def finish(self, outputs: Mapping[str, Array]) -> float:
        """The worst error in any region, as a share of its bound."""
        for tensor in self._memory.program.outputs:
            self._check_kept(tensor, outputs[tensor.name])
        return self._worst

    def _bits(self, tensor: Tensor) -> Array:
        if tensor.name in self._places:
            return self._memory.temporary(tensor, self._places[tensor.name])
        return self._memory.elements(tensor.name)

    def _check_kept(self, tensor: Tensor, bits: Array) -> None:
        if (position := first_true(bits != self._stored[tensor.name])) is not None:
            raise Failure(f"{element_name(tensor, position)} was overwritten while it was still needed")
