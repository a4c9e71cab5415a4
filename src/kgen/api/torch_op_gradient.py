"""Gives a kernel's op its gradient, in a way that `torch.compile` can trace.

Two more ops serve it. `NAME_pass` runs a forward or a backward pass. `NAME_recorded` is the kernel as a composite of
those, so it can store what the op itself does not return. Both exist from the start: a graph from PyTorch's cache
uses them without being traced.
"""

import ast
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kgen.api.arrays import cast_floats
from kgen.api.autograd import Call, Tensors, backward, recorded, wanted_of
from kgen.api.sizes import declared_shape, dimensions, extents
from kgen.api.training import Pass, Training
from kgen.model.program import Program

_NAMESPACE = "kgen_gradients"  # apart from the names that users choose


def add_gradient(op: Any, name: str, schema: str, program: Program, sizes: Mapping[str, Any]) -> None:
    """The op returns its outputs. `schema` is its own, and `sizes` are the keywords that it was registered with."""
    own_name = re.sub(r"\W", "_", name)
    name = f"{_NAMESPACE}::{own_name}"
    passes = _Passes(name, program, sizes, torch._C.parse_schema(f"op{schema}").arguments[len(program.inputs) :])
    op.register_autograd(passes.backward, setup_context=passes.keep if program.scalars else passes.keep_plainly)
    # PyTorch's cache knows an op only by its name, and what is stored changes when a spec is edited.
    suffix = f"recorded_{hashlib.sha256(repr(program.kernel).encode()).hexdigest()[:8]}"
    torch.library.define(f"{name}_{suffix}", schema)
    torch.library.impl(f"{name}_{suffix}", "CompositeImplicitAutograd", passes.record)
    composite, original = getattr(getattr(torch.ops, _NAMESPACE), f"{own_name}_{suffix}").default, type(op)

    def call(self: Any, /, *arrays: Any, **values: Any) -> Any:
        if self.is_derived and torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arrays):
            return composite(*arrays, **values)
        return original.__call__(self, *arrays, **values)

    def register_autograd(self: Any, *args: Any, **keywords: Any) -> None:
        original.register_autograd(self, *args, **keywords)
        self.is_derived = False

    op.__class__ = type(original.__name__, (original,), {"__call__": call, "register_autograd": register_autograd})
    op.is_derived = True


class _Passes:
    def __init__(self, name: str, program: Program, sizes: Mapping[str, Any], scalars: Sequence[Any]) -> None:
        self._program, self._sizes, self._training = program, sizes, Training(program)
        self._dims = [dim for dim in program.free if dim not in program.stride_names]
        self._scalars = {argument.name: scalar.name for argument, scalar in zip(scalars, program.scalars, strict=True)}
        declared = "".join(f", {'float' if s.dtype.is_float else 'int'}? s{i}" for i, s in enumerate(program.scalars))
        schema = f"(str which, Tensor?[] tensors, SymInt[] dims{declared}) -> Tensor[]"
        self._op = torch.library.custom_op(f"{name}_pass", self._run, mutates_args=(), schema=schema)
        self._op.register_fake(self._trace)

    def record(self, *arrays: Any, **values: Any) -> Any:
        inputs = self._named(arrays)
        if arrays and torch.is_autocast_enabled("cuda" if arrays[0].is_cuda else "cpu"):
            inputs = {**inputs, **cast_floats(torch, inputs, self._program.inputs)}
        call = self._call(inputs, values, stores=True)
        if call.forward.wanted:
            return recorded(call, inputs)
        with torch.no_grad():
            outputs = call.run(call.forward, inputs)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def keep(self, ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Mapping[str, Any], output: Any) -> None:
        """For a call through `torch.ops`, whose forward pass has run already, and has stored nothing."""
        call = self._call(named := self._named(inputs), keyword_only_inputs, stores=False)
        ctx.call = None
        if call.forward.wanted:
            call.keep(ctx, named, output if isinstance(output, tuple) else (output,))

    def keep_plainly(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self.keep(ctx, inputs, {}, output)

    def backward(self, context: Any, *gradients: Any) -> Any:
        return backward(context, *gradients) if context.call else (None,) * len(self._program.inputs)

    def _named(self, arrays: Sequence[Any]) -> Tensors:
        return {tensor.name: array for tensor, array in zip(self._program.inputs, arrays, strict=True)}

    def _call(self, inputs: Tensors, values: Mapping[str, Any], stores: bool) -> Call:
        program, training = self._program, self._training
        shapes = {name: declared_shape(program.tensors[name], tensor.shape) for name, tensor in inputs.items()}
        dims = dimensions(program, shapes, self._sizes)[0]
        storing = training.storing(extents(program, dims, self._sizes)) if stores else (False,) * len(program.products)

        def run(which: Pass, tensors: Tensors) -> Any:
            given = [tensors.get(tensor.name) for tensor in training.step(which).program.inputs]
            return self._op(
                repr(tuple(which)), given, [dims[dim] for dim in self._dims], *map(values.get, self._scalars)
            )

        return Call(training, Pass(wanted_of(training, inputs), storing), run)

    def _run(self, which: str, tensors: Sequence[Any], dims: Sequence[int], *scalars: Any) -> Any:
        step = self._training.step(Pass(*ast.literal_eval(which)))
        arrays = {t.name: x for t, x in zip(step.program.inputs, tensors, strict=True) if x is not None}
        values = {name: x for name, x in zip(self._scalars.values(), scalars, strict=True) if x is not None}
        return list(step.run(arrays, {**dict(zip(self._dims, dims, strict=True)), **self._sizes, **values}))

    def _trace(self, which: str, tensors: Sequence[Any], dims: Sequence[int], *scalars: Any) -> Any:
        program = self._training.step(Pass(*ast.literal_eval(which))).program
        known = extents(program, dict(zip(self._dims, dims, strict=True)), self._sizes)
        return empty_outputs(program, known, next(x for x in tensors if x is not None))


def empty_outputs(program: Program, sizes: Mapping[str, int], like: Any) -> list[Any]:
    return [
        like.new_empty([extent(sizes) for extent in tensor.shape], dtype=getattr(torch, tensor.dtype.numpy))
        for tensor in program.outputs
    ]
