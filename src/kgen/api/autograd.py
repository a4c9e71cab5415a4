"""Records a kernel's backward pass with PyTorch's autograd."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kgen.api.arrays import Kind
from kgen.api.call import check_keywords
from kgen.api.sizes import plain, sizes_of
from kgen.api.training import Pass, Training
from kgen.dispatch.pool import remember
from kgen.model.program import Program

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Call:
    """One call's, from its forward pass to its backward pass."""

    training: Training
    forward: Pass
    run: Callable[[Pass, Tensors], Sequence[torch.Tensor]]  # at this call's sizes, with its scalars

    def keep(self, context: Any, inputs: Tensors, outputs: Sequence[torch.Tensor]) -> None:
        """Holds on to what the backward pass reads, and to nothing else."""
        training, made = self.training, self.training.step(self.forward).program.outputs
        read = training.step(self.forward._replace(through=training.floats)).program.loaded
        known = {**inputs, **{tensor.name: output for tensor, output in zip(made, outputs, strict=True)}}
        context.call, context.names = self, [name for name in known if name in read]
        context.shapes = {name: tensor.shape for name, tensor in inputs.items()}
        context.save_for_backward(*(known[name] for name in context.names))
        context.set_materialize_grads(False)


@torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """One for each input that was kept. The kernel's further inputs are the gradients given, in order."""
    call, program = context.call, context.call.training.program
    pairs = zip(program.outputs, gradients, strict=True)
    given = {tensor.name: g for tensor, g in pairs if g is not None and tensor.dtype.is_float}
    which, found = call.forward._replace(through=tuple(given)), {}
    if reached := call.training.reached(which):
        names = (tensor.name for tensor in call.training.step(which).program.inputs[len(program.inputs) :])
        tensors = dict(zip(names, given.values(), strict=False))
        results = call.run(which, tensors | dict(zip(context.names, context.saved_tensors, strict=True)))
        found = dict(zip(reached, results, strict=True))
    # An array may leave out the axes that are declared as 1.
    return tuple(found[name].view(shape) if name in found else None for name, shape in context.shapes.items())


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: Call, names: Sequence[str], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(names, tensors, strict=True))
        outputs = call.run(call.forward, inputs)
        call.keep(context, inputs, outputs)
        return tuple(outputs[: len(call.training.program.outputs)])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *backward(context, *gradients)


def wanted_of(training: Training, inputs: Tensors) -> tuple[str, ...]:
    return tuple(name for name, tensor in inputs.items() if tensor.requires_grad and name in training.sources)


def recorded(call: Call, inputs: Tensors) -> Any:
    """The output, or a tuple of several."""
    outputs = _Recorded.apply(call, tuple(inputs), *inputs.values())
    return outputs if len(outputs) > 1 else outputs[0]


class Recorder:
    """For direct calls of one kernel."""

    def __init__(self, kernel: Callable[..., Any], program: Program) -> None:
        self._kernel, self._training = kernel, Training(program)
        self._layouts: dict[Hashable, tuple[Pass, Mapping[str, int]]] = {}

    def takes(self, given: Mapping[str, Any]) -> bool:
        """Autograd cannot follow a write to an output that is given."""
        program = self._training.program
        makes_outputs = not any(tensor.name in given for tensor in program.outputs)
        return torch.is_grad_enabled() and makes_outputs and program.loaded <= given.keys()

    def call(self, kind: Kind, layout: Hashable, given: Mapping[str, Any]) -> Any:
        training = self._training
        inputs = {tensor.name: given[tensor.name] for tensor in training.program.inputs if tensor.name in given}
        keywords = {name: value for name, value in given.items() if name not in inputs}
        if (known := self._layouts.get(layout)) is None:
            known = remember(self._layouts, layout, self._planned(kind, inputs, keywords))
        forward, dims = known
        if not forward.wanted:
            with torch.no_grad():
                return self._kernel(**given)
        return recorded(Call(training, forward, functools.partial(self._run, {**keywords, **dims})), inputs)

    def _run(self, keywords: Mapping[str, Any], which: Pass, tensors: Tensors) -> Sequence[torch.Tensor]:
        return self._training.step(which).run(tensors, keywords)

    def _planned(self, kind: Kind, inputs: Tensors, keywords: Mapping[str, Any]) -> tuple[Pass, Mapping[str, int]]:
        """The backward pass is told every dimension, since it may not keep the tensors that showed them."""
        program = self._training.program
        check_keywords(program, keywords)
        scalars = {scalar.name for scalar in program.scalars}
        with torch.no_grad():
            views = {name: kind.view(name, tensor) for name, tensor in inputs.items()}
        sizes = sizes_of(program, views, {name: plain(x) for name, x in keywords.items() if name not in scalars})
        dims = {name: sizes[name] for name in program.free if name not in program.stride_names}
        return Pass(wanted_of(self._training, inputs), self._training.storing(sizes)), dims
