"""The part of a call that is done once for each size: the choice of an instance, and packing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kgen.api.arrays import Allocator, Bind, Kind, Run
from kgen.dispatch.dispatcher import Dispatcher
from kgen.dispatch.pool import Option, remember
from kgen.errors import Error
from kgen.plan import WORKSPACE, plan_values
from kgen.runtime.device import Arguments, Buffer, Scalars
from kgen.runtime.evaluator import Evaluator, evaluator
from kgen.symbolic import Values

UNALLOCATED = 1 << 40  # an aligned address, to pack with until a call has the real one


@dataclass(slots=True)
class Prepared:
    """Buffers are numbered: the arrays given, in the call's order; the outputs made; the workspace; any copies."""

    device: int
    run: Run
    allocators: tuple[Allocator, ...]
    outputs: tuple[int, ...]
    given_outputs: tuple[int, ...]
    names: tuple[str, ...]
    # An output and another buffer, and the range of their addresses' differences in which they overlap.
    overlaps: tuple[tuple[int, int, range], ...]


class Binding:
    """For calls that differ only in their sizes: the same arrays by name, on one device, aligned alike."""

    def __init__(self, dispatcher: Dispatcher, kind: Kind, given: Sequence[str], refusals: Mapping[str, Error]) -> None:
        """`refusals` are by the temporaries that a plan must do without."""
        program, self._dispatcher = dispatcher.chooser.program, dispatcher
        self._kind, self._device, self._runner, self._refusals = kind, kind.device(), kind.runner(), refusals
        self._made = [tensor for tensor in program.outputs if tensor.name not in given]
        self._tensors = [*(program.tensors[name] for name in given), *self._made]
        self._names = (*(tensor.name for tensor in self._tensors), WORKSPACE)
        self._outputs = tuple(self._names.index(tensor.name) for tensor in program.outputs)
        self._given_outputs = tuple(at for at in self._outputs if at < len(given))
        self._pairs = [(out, other) for out in self._given_outputs for other in range(len(given)) if other != out]
        self._fixed = plan_values({}, self._runner.sm_count, dispatcher.chooser.addresses)
        self._layouts = [evaluator([*tensor.shape, *tensor.axis_strides]) for tensor in self._made]
        self._bound: dict[Option, tuple[Evaluator, Bind]] = {}

    def prepared(self, sizes: Values, scalars: Scalars) -> Prepared:
        kind, values = self._kind, {**sizes, **self._fixed}
        option = self._dispatcher.option(values)
        measure, bind = self._bound.get(option) or self._first_use(option, values, scalars)
        spans, allocators = measure(values), []
        for tensor, layout in zip(self._made, self._layouts, strict=True):
            numbers, rank = layout(values), len(tensor.axes)
            allocators.append(kind.allocator(numbers[:rank], numbers[rank:], tensor.dtype))
        allocators.append(kind.workspace(spans[-1]) if spans[-1] else _no_workspace)
        overlaps = tuple([(a, b, range(1 - spans[a], spans[b])) for a, b in self._pairs if spans[a] and spans[b]])
        run = bind(values, spans)
        return Prepared(self._device, run, tuple(allocators), self._outputs, self._given_outputs, self._names, overlaps)

    def _first_use(self, option: Option, values: Values, scalars: Scalars) -> tuple[Evaluator, Bind]:
        for temporary, _ in option.choice.places:
            if temporary in self._refusals:
                raise self._refusals[temporary]
        measure = evaluator([*(tensor.span_bytes for tensor in self._tensors), option.choice.workspace_bytes])
        low_bits, written = self._dispatcher.chooser.addresses, {*self._outputs, len(self._tensors)}
        buffers = {
            name: Buffer(UNALLOCATED + low_bits.get(name, 0), span, at in written)
            for at, (name, span) in enumerate(zip(self._names, measure(values), strict=True))
        }
        bind = self._runner.binder(option.choice, Arguments(values, scalars, buffers))
        return remember(self._bound, option, (measure, bind))


def _no_workspace() -> tuple[None, int]:
    return None, UNALLOCATED
