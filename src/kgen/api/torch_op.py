"""A kernel as a `torch.library` op, which `torch.compile` can trace through without a break."""

import hashlib
import keyword
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import torch

from kgen.api.arrays import cast_floats
from kgen.api.sizes import declared_shape, dimensions, extents
from kgen.api.torch_op_gradient import add_gradient, empty_outputs
from kgen.errors import Error
from kgen.model.program import Program, Tensor

Op = Callable[..., Any]

# By name, each op and what it computes. PyTorch lets a new op take a name, and the old one's callers with it.
_registered: dict[str, tuple[object, Op]] = {}
_LOCK = threading.Lock()


def register(kernel: Op, program: Program, name: str | None, sizes: Mapping[str, Any]) -> Op:
    """The same kernel and sizes give the same op again. A default name that is taken gets a suffix."""
    meaning = (program.kernel, sorted(sizes.items()))
    digest = hashlib.sha256(repr(meaning).encode()).hexdigest()[:8]
    with _LOCK:
        for full_name in [name] if name else [f"kgen::{program.name}", f"kgen::{program.name}_{digest}"]:
            namespace, _, own_name = full_name.partition("::")
            if full_name not in _registered and not hasattr(getattr(torch.ops, namespace, None), own_name):
                _registered[full_name] = meaning, _define(kernel, program, full_name, sizes)
            if full_name in _registered and _registered[full_name][0] == meaning:
                return _registered[full_name][1]
    raise Error(f"{full_name} is taken by an op that computes something else", hint="give another name, or none")


def _define(kernel: Op, program: Program, name: str, sizes: Mapping[str, Any]) -> Op:
    """Outputs that are read or have gaps cannot be made by the op. Then it takes them all, and returns nothing."""
    in_place = any(tensor.name in program.loaded or not tensor.is_dense for tensor in program.outputs)
    written = [tensor.name for tensor in program.outputs] if in_place else []
    tensors = [*(tensor.name for tensor in program.inputs), *written]
    spelled = _spellings([*tensors, *(scalar.name for scalar in program.scalars)])
    declared = {spelling: operand for operand, spelling in spelled.items()}
    parameters = [f"Tensor{f'(a{i}!)' * (x in written)} {spelled[x]}" for i, x in enumerate(tensors)]
    scalars = [f"{'float' if s.dtype.is_float else 'int'}? {spelled[s.name]}=None" for s in program.scalars]
    results = [] if in_place else ["Tensor"] * len(program.outputs)
    schema = f"({', '.join(parameters + ['*'] * bool(scalars) + scalars)}) -> ({', '.join(results)})"

    def run(*arrays: Any, **values: Any) -> Any:
        given = {declared[scalar]: value for scalar, value in values.items() if value is not None}
        outputs = kernel(**dict(zip(tensors, arrays, strict=True)), **{**sizes, **given})
        return None if in_place else outputs

    def trace(*arrays: Any, **values: Any) -> Any:
        if in_place:
            return None
        shapes = {t.name: declared_shape(t, array.shape) for t, array in zip(program.inputs, arrays, strict=True)}
        known = extents(program, dimensions(program, shapes, sizes)[0], sizes)
        outputs = tuple(empty_outputs(program, known, arrays[0]))
        return outputs if len(outputs) > 1 else outputs[0]

    try:
        op = torch.library.custom_op(name, run, mutates_args=[spelled[x] for x in written], schema=schema)
    except (RuntimeError, ValueError) as refusal:
        raise Error(f"PyTorch refused the op {name}: {refusal}", hint="an op's name is namespace::name") from None
    op.register_fake(trace)
    if not in_place:
        add_gradient(op, name, schema, program, sizes)
    if spelled != declared:
        _take_declared_names(op, spelled)
    _add_autocast(name, program.inputs)
    # The kernel counts its scalars among its positions, and the op does not.
    if not in_place and [operand.name for operand in program.kernel.inputs[: len(tensors)]] == tensors:
        _add_shortcut(op, kernel, len(tensors), sizes, {scalar.name for scalar in program.scalars})
    registered: Op = op
    return registered


def _add_autocast(name: str, inputs: Sequence[Tensor]) -> None:
    """In PyTorch's dispatcher, so that `torch.compile` traces the casts."""
    namespace, _, own_name = name.partition("::")
    op = getattr(getattr(torch.ops, namespace), own_name).default
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)

    def cast(*arrays: Any, **values: Any) -> Any:
        changed = cast_floats(torch, dict(zip((tensor.name for tensor in inputs), arrays, strict=False)), inputs)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            own = (changed.get(tensor.name, array) for tensor, array in zip(inputs, arrays, strict=False))
            return op(*own, *arrays[len(inputs) :], **values)

    for key in ("AutocastCPU", "AutocastCUDA"):
        torch.library.impl(name, key, cast)


def _add_shortcut(op: Any, kernel: Op, count: int, sizes: Mapping[str, Any], scalars: Set[str]) -> None:
    """An eager call that nothing watches or records skips PyTorch's dispatcher, which would double its time."""
    original, plain, native = type(op).__call__, (torch.Tensor, torch.nn.Parameter), torch._C
    is_compiling, records = torch.compiler.is_compiling, torch.is_grad_enabled

    def call(self: Any, /, *arrays: Any, **values: Any) -> Any:
        if not is_compiling() and len(arrays) == count and (not values or values.keys() <= scalars):
            for array in arrays:
                if type(array) not in plain or (array.requires_grad and records()):
                    break
            else:
                if not (
                    native._len_torch_dispatch_stack()
                    or native._is_torch_function_mode_enabled()
                    or native._are_functorch_transforms_active()
                    or native._is_tracing()
                    or torch.autograd.profiler._is_profiler_enabled
                ):
                    try:
                        return kernel(*arrays, **sizes, **values)
                    except Error:
                        pass  # PyTorch may know better, as with a meta tensor; if not, the error comes again
        return original(self, *arrays, **values)

    op.__class__ = type(type(op).__name__, (type(op),), {"__call__": call})


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """`torch.compile` prints a call as Python, where `lambda=2` is no argument. It becomes `lambda_`."""
    spelled = {name: name for name in names}
    for name in filter(keyword.iskeyword, spelled):
        while spelled[name] in spelled:
            spelled[name] += "_"
    return spelled


def _take_declared_names(op: Any, spelled: Mapping[str, str]) -> None:
    """The op stays a `CustomOpDef`, for the sake of `register_autograd` and `opcheck`."""

    def call(self: Any, /, *arrays: Any, **values: Any) -> Any:
        return original(self, *arrays, **{spelled.get(name, name): value for name, value in values.items()})

    original = type(op).__call__
    op.__class__ = type(type(op).__name__, (type(op),), {"__call__": call})
