"""A kernel as a `torch.library` op, which `torch.compile` can trace through without a break."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kgen.api.sizes import declared_shape, dimensions, extents
from kgen.errors import Error
from kgen.model.program import Program


def register(kernel: Callable[..., Any], program: Program, name: str, sizes: Mapping[str, Any]) -> Callable[..., Any]:
    """Outputs that are read or have gaps cannot be made by the op. Then it takes them all, and returns nothing."""
    in_place = any(tensor.name in program.loaded or not tensor.is_dense for tensor in program.outputs)
    written = [tensor.name for tensor in program.outputs] if in_place else []
    tensors = [*(tensor.name for tensor in program.inputs), *written]
    parameters = [f"Tensor(a{index}!) {x}" if x in written else f"Tensor {x}" for index, x in enumerate(tensors)]
    scalars = [f"{'float' if s.dtype.is_float else 'int'}? {s.name}=None" for s in program.scalars]
    results = [] if in_place else ["Tensor"] * len(program.outputs)
    schema = f"({', '.join(parameters + ['*'] * bool(scalars) + scalars)}) -> ({', '.join(results)})"

    def run(*arrays: Any, **values: Any) -> Any:
        given = {scalar: value for scalar, value in values.items() if value is not None}
        outputs = kernel(**dict(zip(tensors, arrays, strict=True)), **{**sizes, **given})
        return None if in_place else outputs

    def trace(*arrays: Any, **values: Any) -> Any:
        if in_place:
            return None
        shapes = {t.name: declared_shape(t, array.shape) for t, array in zip(program.inputs, arrays, strict=True)}
        known = extents(program, dimensions(program, shapes, sizes), sizes)
        outputs = tuple(
            arrays[0].new_empty([extent(known) for extent in tensor.shape], dtype=getattr(torch, tensor.dtype.numpy))
            for tensor in program.outputs
        )
        return outputs if len(outputs) > 1 else outputs[0]

    try:
        op = torch.library.custom_op(name, run, mutates_args=written, schema=schema)
    except (RuntimeError, ValueError) as refusal:
        raise Error(f"PyTorch refused the op {name}: {refusal}", hint="an op's name is namespace::name") from None
    op.register_fake(trace)
    registered: Callable[..., Any] = op
    return registered
