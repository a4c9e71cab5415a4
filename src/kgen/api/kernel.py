"""A kernel as a Python callable. docs/python.md is its manual."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from kgen.api import dlpack
from kgen.api.arrays import Kind, kind_of
from kgen.api.binding import Prepared
from kgen.api.call import Caller, check_keywords, overlap_error, read_only_error
from kgen.api.sizes import plain, scalars_of
from kgen.dispatch.pool import remember
from kgen.errors import Error, suggest
from kgen.gradient.backward import gradient
from kgen.lang.checker import check_family
from kgen.model import syntax
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.sources import Library

if TYPE_CHECKING:
    from kgen.api.autograd import Recorder


class _Memory(threading.local):
    """Each thread packs its own arguments, so calls need no lock."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Prepared] = {}
        self.scalars: dict[Hashable, Scalars] = {}


class Kernel:
    """Call it with its inputs, in the declared order or by name. Outputs, scalars and sizes are keywords."""

    def __init__(self, program: Program, caller: Caller | None = None) -> None:
        self._program, self._memory = program, _Memory()
        self._tensors, self._scalars = frozenset(program.tensors), frozenset(s.name for s in program.scalars)
        self._positional = tuple(operand.name for operand in program.kernel.inputs)
        self._caller = caller or Caller(program)
        self._in_place: dict[tuple[str, str], Kernel] = {}
        self._first = next(iter(program.tensors))

    @property
    def name(self) -> str:
        return self._program.name

    def __repr__(self) -> str:
        outputs = ", ".join(tensor.name for tensor in self._program.outputs)
        return f"<kgen.Kernel {self.name}({', '.join(self._positional)}) -> {outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._program.kernel,)

    def __call__(self, /, *inputs: Any, **given: Any) -> Any:
        """The output, or a tuple of several. GPU work is queued on the current stream."""
        if inputs:
            count = len(inputs) + len(given)
            given = dict(zip(self._positional, inputs, strict=False), **given)
            if len(given) != count:
                raise Error(f"{self.name} takes each of {', '.join(self._positional)} once", hint="name its outputs")
        kind = kind_of(given.get(self._first)) or self._kind(given)
        if kind is None:
            return self._through_dlpack(given)
        key: list[Any] = [kind]
        arrays, addresses, scalar_items = [], [], []
        for name, value in given.items():
            if name in self._tensors:
                if not isinstance(value, kind.type):
                    cause = f"{name} must be a {kind.name}, as the first operand is, not {type(value).__name__}"
                    raise Error(cause, hint="convert it first; leave an output out to get a new one")
                layout, address = kind.glance(value)
                key += name, layout, address % 16
                arrays.append(value)
                addresses.append(address)
            elif name in self._scalars:
                scalar_items.append((name, value))
            else:
                key += name, repr(value)
        memory, scalar_key = self._memory, repr(scalar_items) if scalar_items else ""  # by repr, 0.0 is not -0.0
        if (scalars := memory.scalars.get(scalar_key)) is None:
            scalars = remember(memory.scalars, scalar_key, scalars_of(self._program, dict(scalar_items)))
        call = memory.calls.get(tuple(key))
        if call is None or call.device != kind.device():
            if cast := kind.autocast(given, self._program.inputs):
                return self(**{**given, **cast})
            if any(getattr(x, "requires_grad", False) for x in arrays) and self._recorder.takes(given):
                return self._recorder.call(kind, tuple(key), given)
            layouts = [item for item in key if type(item) is tuple]
            call = remember(memory.calls, tuple(key), self._caller.prepared(kind, given, layouts, addresses, scalars))
        for output, other, overlap in call.overlaps:
            if addresses[output] - addresses[other] in overlap:
                return self._overlapping(kind, given, call.names[output], call.names[other])
        for allocate in call.allocators:
            array, address = allocate()
            arrays.append(array)
            addresses.append(address)
        call.run(addresses, scalars, kind.stream(call.device))
        for output in call.given_outputs:
            kind.written(arrays[output])
        return arrays[call.outputs[0]] if len(call.outputs) == 1 else tuple(arrays[index] for index in call.outputs)

    def prepare(self, /, **sizes: Any) -> None:
        """Compiles and loads all that calls with these sizes need. A dimension may be a `range`."""
        self._caller.prepare(sizes)

    def gradient(self, *inputs: str) -> Kernel:
        """A kernel that gives the gradients of these inputs, in order, or else of all that have one.

        It takes this kernel's inputs, and then `d` + the name of each float output.
        """
        return Kernel(gradient(self._program, inputs))

    @functools.cached_property
    def _recorder(self) -> Recorder:
        from kgen.api.autograd import Recorder

        return Recorder(self, self._program)

    def torch_op(self, name: str | None = None, /, **sizes: Any) -> Callable[..., Any]:
        """Registers the kernel with `torch.library`, as `name` or under `kgen::`, and returns the op.

        `sizes` are the keywords that every call of the op will have, such as `stride`.
        """
        from kgen.api.torch_op import register

        check_keywords(self._program, sizes)
        return register(self, self._program, name, {k: plain(v) for k, v in sizes.items()})

    def _kind(self, given: Mapping[str, Any]) -> Kind | None:
        check_keywords(self._program, given)
        first = next((name for name in self._program.tensors if name in given), None)
        if first is None:
            raise Error(f"{self.name} needs {self._first}", hint=f"pass {self._first}=...")
        return kind_of(given[first])

    def _overlapping(self, kind: Kind, given: Mapping[str, Any], output: str, other: str) -> Any:
        """An output may be the very array of an input."""
        (ours, address), (theirs, start) = kind.glance(given[output]), kind.glance(given[other])
        if self._program.tensors[other] not in self._program.inputs or (ours[:3], address) != (theirs[:3], start):
            raise overlap_error(self._program, output, other)
        if (kernel := self._in_place.get((output, other))) is None:
            caller = self._caller.in_place(output, other)
            kernel = self._in_place[output, other] = Kernel(caller.program, caller)
        return kernel(**{name: value for name, value in given.items() if name != other})

    def _through_dlpack(self, given: Mapping[str, Any]) -> Any:
        arrays, outputs = {}, self._program.outputs
        for name, tensor in self._program.tensors.items():
            if name in given:
                arrays[name], writable = dlpack.imported(name, given[name])
                if tensor in outputs and not writable:
                    raise read_only_error(self._program, name)
        results, like = self(**{**given, **arrays}), given[next(iter(arrays))]
        dlpack.hold_until_read(list(arrays.values()))
        returned = tuple(
            given[tensor.name] if tensor.name in given else dlpack.exported(tensor.name, result, like)
            for tensor, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True)
        )
        return returned if len(outputs) > 1 else returned[0]


def _restored(kernel: syntax.Kernel) -> Kernel:
    return Kernel(check_family(kernel)[0])


class _NoSuchKernel(Error, KeyError):
    """A mapping's users expect a KeyError."""


class _Kernels(dict[str, Kernel]):
    def __missing__(self, name: str) -> Kernel:
        raise _NoSuchKernel(f"there is no kernel called {name}", hint=suggest(str(name), list(self)[:500]))


def kernels_of(library: Library) -> Mapping[str, Kernel]:
    for item in library.skipped:
        warnings.warn(f"{item.at}: {item.name} is unsupported, and has no kernel: {item.reason}", stacklevel=3)
    return _Kernels({program.name: Kernel(program) for program in library.programs})
