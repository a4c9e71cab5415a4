"""Packs the workspace: buffers that are never needed at the same time share their bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kgen.model.program import Tensor
from kgen.plan import WORKSPACE_ALIGNMENT, Choice, Part, scratch_name
from kgen.symbolic import ZERO, Int, Values, maximum, round_up


@dataclass(frozen=True)
class _Buffer:
    name: str
    bytes: Int
    first: int  # the parts that use it
    last: int

    def meets(self, other: "_Buffer") -> bool:
        return self.first <= other.last and other.first <= self.last


def joined(parts: Sequence[Part], temporaries: Iterable[Tensor], schedule: str, values: Values) -> Choice:
    """The order of the buffers is chosen at these sizes. Each then starts above those below it, at any sizes."""
    buffers = [_Buffer(scratch_name(at), part.plan.workspace_bytes, at, at) for at, part in enumerate(parts)]
    for tensor in temporaries:
        if users := [at for at, part in enumerate(parts) if tensor.name in part.region.program.tensors]:
            buffers.append(_Buffer(tensor.name, round_up(tensor.span_bytes, WORKSPACE_ALIGNMENT), users[0], users[-1]))
    ends: dict[_Buffer, Int] = {}
    places = {}
    for buffer in _from_the_bottom([buffer for buffer in buffers if buffer.bytes != ZERO], values):
        places[buffer.name] = _highest({other: end for other, end in ends.items() if other.meets(buffer)})
        ends[buffer] = places[buffer.name] + buffer.bytes
    return Choice(tuple(parts), schedule, tuple(places.items()), _highest(ends))


def _highest(ends: dict[_Buffer, Int]) -> Int:
    """Of buffers in their order. One that a later one lies on cannot be the highest."""
    order = list(ends)
    tops = (ends[x] for at, x in enumerate(order) if not any(x.meets(above) for above in order[at + 1 :]))
    return maximum(*(dict.fromkeys(tops) or [ZERO]))


def _from_the_bottom(buffers: Sequence[_Buffer], values: Values) -> list[_Buffer]:
    """The largest first, each in the lowest gap that holds it."""
    starts: dict[_Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: -buffer.bytes(values)):
        start = 0
        for other in sorted((other for other in starts if other.meets(buffer)), key=starts.__getitem__):
            if starts[other] - start >= buffer.bytes(values):
                break
            start = max(start, starts[other] + other.bytes(values))
        starts[buffer] = start
    return sorted(starts, key=starts.__getitem__)
