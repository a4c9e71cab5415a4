"""The kinds of array that a kernel takes. What runs on every call is kept to a few attribute reads."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kgen.errors import Error
from kgen.model.program import Tensor
from kgen.plan import WORKSPACE_ALIGNMENT, Choice
from kgen.runtime.device import Arguments, Buffer, Scalars, numpy_dtype
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu, device_count, is_present
from kgen.symbolic import Values
from kgen.tables.dtypes import U8, DType
from kgen.tables.targets import DEFAULT_TARGET, Target
from kgen.toolchain import host

Run = Callable[[Sequence[int], Scalars, int], None]  # (addresses, scalars, stream)
Bind = Callable[[Values, Sequence[int]], Run]  # (a plan's variables, each buffer's bytes)
Allocator = Callable[[], tuple[Any, int]]  # to new memory on the current stream, and its address
Layout = tuple[Any, ...]  # the shape, the strides, and whatever else tells arrays apart
_OPENING_GPU = threading.Lock()  # there is one `Gpu` for each device, since it keeps the modules loaded


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    dtype: str  # as NumPy or ml_dtypes names it
    writable: bool = True


class Runner(Protocol):
    sm_count: int
    target: Target

    def load(self, choice: Choice) -> None: ...

    def binder(self, choice: Choice, arguments: Arguments) -> Bind:
        """For any sizes that the plan accepts, with buffers that are named, ordered and aligned as these are."""


class Kind(Protocol):
    name: str
    type: Any
    counts_bytes: bool  # in the strides of a glance, rather than elements

    def glance(self, array: Any) -> tuple[Layout, int]:
        """A key that is equal for arrays to which `view` gives the same answer, and the array's address."""

    def autocast(self, given: Mapping[str, Any], inputs: Sequence[Tensor]) -> Mapping[str, Any]:
        """The inputs that the library wants cast to their declared types, once they are."""

    def view(self, name: str, array: Any) -> View:
        """Raises `Error` if a kernel cannot run on this array here."""

    def device(self) -> int: ...

    def runner(self) -> Runner: ...

    def stream(self, device: int) -> int: ...

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Allocator:
        """For an uninitialised array. Strides are in elements."""

    def workspace(self, size: int) -> Allocator:
        """For bytes that nothing else may use until the kernel has ended, though they are dropped at once."""

    def written(self, array: Any) -> None: ...


class _EmulatorRunner:
    sm_count, target = Emulator.sm_count, DEFAULT_TARGET

    def load(self, choice: Choice) -> None:
        for instance in choice.instances:
            host.instance_library(instance)

    def binder(self, choice: Choice, arguments: Arguments) -> Bind:
        def run(values: Values, spans: Sequence[int], addresses: Sequence[int], scalars: Scalars, stream: int) -> None:
            rows = zip(arguments.buffers.items(), addresses, spans, strict=True)
            buffers = {name: Buffer(address, span, buffer.writable) for (name, buffer), address, span in rows}
            Emulator().prepare(choice, Arguments(values, scalars, buffers))()

        return lambda values, spans: functools.partial(run, values, spans)


_EMULATOR = _EmulatorRunner()


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


class _OnEmulator:
    """What the kinds of array in host memory have in common."""

    def device(self) -> int:
        return 0

    def runner(self) -> Runner:
        return _EMULATOR

    def stream(self, device: int) -> int:
        return 0

    def workspace(self, size: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            memory = np.empty(size + WORKSPACE_ALIGNMENT, np.uint8)
            start = -memory.ctypes.data % WORKSPACE_ALIGNMENT
            return memory[start : start + size], memory.ctypes.data + start

        return allocate


class _NumPyLike:
    counts_bytes = True

    def autocast(self, given: Mapping[str, Any], inputs: Sequence[Tensor]) -> Mapping[str, Any]:
        return {}

    def written(self, array: Any) -> None:
        """No record is kept of writes."""


class _NumPy(_NumPyLike, _OnEmulator):
    name, type = "NumPy array", np.ndarray

    def glance(self, array: Any) -> tuple[Layout, int]:
        return (array.shape, array.strides, array.dtype, array.flags.writeable), array.ctypes.data

    def view(self, name: str, array: Any) -> View:
        return View(array.shape, array.strides, str(array.dtype), array.flags.writeable)

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Allocator:
        allocate_bytes = self.workspace(_span(shape, strides) * dtype.bytes)

        def allocate() -> tuple[Any, int]:
            memory, address = allocate_bytes()
            return np.ndarray(shape, numpy_dtype(dtype), memory, 0, [x * dtype.bytes for x in strides]), address

        return allocate


@functools.cache
def _gpu(device: int) -> Gpu:
    device_count()  # says what is missing
    sys.modules["cupy"].cuda.runtime.setDevice(device)  # PyTorch may have noted a device, and not yet told CUDA
    return Gpu()


def _gpu_runner(device: int) -> Runner:
    with _OPENING_GPU:
        gpu = _gpu(device)
    gpu.xp.cuda.runtime.setDevice(device)  # a new thread has no context until it asks for one
    return gpu


def current_runner() -> Runner:
    """For work with no arrays to say where: the current GPU, or the emulator if there is none."""
    return _gpu_runner(sys.modules["cupy"].cuda.runtime.getDevice()) if is_present() else _EMULATOR


class _CuPy(_NumPyLike):
    name = "CuPy array"

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.type = cupy, cupy.ndarray
        self._captured: list[Any] = []

    def glance(self, array: Any) -> tuple[Layout, int]:
        data = array.data
        return (array.shape, array.strides, array.dtype, data.device_id), data.ptr

    def view(self, name: str, array: Any) -> View:
        if array.size and (found := array.data.device_id) != self.device():
            cause = f"{name} is on GPU {found}, and the current one is {self.device()}"
            raise Error(cause, hint="move it, or switch to its GPU")
        return View(array.shape, array.strides, str(array.dtype))

    def device(self) -> int:
        device: int = self._cupy.cuda.runtime.getDevice()
        return device

    def runner(self) -> Runner:
        return _gpu_runner(self.device())

    def stream(self, device: int) -> int:
        stream: int = self._cupy.cuda.get_current_stream(device).ptr
        return stream

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Allocator:
        size, strides_bytes = _span(shape, strides) * dtype.bytes, tuple(x * dtype.bytes for x in strides)
        alloc, ndarray, element = self._cupy.cuda.alloc, self.type, numpy_dtype(dtype)

        def allocate() -> tuple[Any, int]:
            memory = alloc(size)
            return ndarray(shape, element, memory, strides_bytes), memory.ptr

        return allocate

    def workspace(self, size: int) -> Allocator:
        cuda = self._cupy.cuda

        def allocate() -> tuple[Any, int]:
            memory, stream = cuda.alloc(size), cuda.get_current_stream()
            if stream.ptr and stream.is_capturing():
                self._captured.append(memory)  # CuPy's pool knows nothing of graphs, and would hand it out again
            return memory, memory.ptr

        return allocate


def cast_floats(torch: Any, given: Mapping[str, Any], inputs: Sequence[Tensor]) -> dict[str, Any]:
    """Those that are floats of another type than the declared one, through PyTorch's cast, which autograd follows."""
    floats = (tensor for tensor in inputs if tensor.dtype.is_float and not tensor.dtype.is_packed)
    rows = ((tensor.name, given.get(tensor.name), getattr(torch, tensor.dtype.numpy)) for tensor in floats)
    return {
        name: array.to(dtype)
        for name, array, dtype in rows
        if isinstance(array, torch.Tensor) and array.is_floating_point() and array.dtype != dtype
    }


class _Torch:
    """What PyTorch's tensors have in common, on a GPU or on the CPU."""

    name, counts_bytes, _device_type = "PyTorch tensor", False, "cpu"

    def __init__(self, torch: Any) -> None:
        self._torch, self.type, self._records_gradients = torch, torch.Tensor, torch.is_grad_enabled
        self._makers: dict[tuple[str, int], Any] = {}

    def glance(self, array: Any) -> tuple[Layout, int]:
        needs_gradient = array.requires_grad and self._records_gradients()
        try:
            key = (array.shape, array.stride(), array.dtype, array.device, needs_gradient, array.is_neg())
            return key, array.data_ptr()
        except RuntimeError:  # it has no strides or no memory, and `view` will say so
            return ((), ()), 0

    def autocast(self, given: Mapping[str, Any], inputs: Sequence[Tensor]) -> Mapping[str, Any]:
        return cast_floats(self._torch, given, inputs) if self._torch.is_autocast_enabled(self._device_type) else {}

    def view(self, name: str, array: Any) -> View:
        if array.requires_grad and self._records_gradients():
            cause = f"{name} needs a gradient, and a call that is given an output records none"
            raise Error(cause, hint=f"leave the outputs out, pass {name}.detach(), or use no_grad")
        has_no_memory = array.numel() and not self.glance(array)[1]  # as with a meta tensor, or a fake one
        if self.glance(array)[0] == ((), ()) or array.is_neg() or has_no_memory:
            raise Error(
                f"{name} is not a plain strided tensor", hint="under torch.compile, call the kernel's torch_op()"
            )
        if str(array.device) != (place := self._place()):
            hint = f'pass {name}.to("{place}"): operands are all on the current GPU, or all on the CPU for the emulator'
            raise Error(f"{name} is on {array.device}, and this call runs on {place}", hint=hint)
        strides = tuple(stride * array.itemsize for stride in array.stride())
        return View(tuple(array.shape), strides, str(array.dtype).removeprefix("torch."))

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Allocator:
        if (new := self._makers.get(key := (dtype.numpy, self.device()))) is None:
            like = self._torch.empty(0, dtype=getattr(self._torch, dtype.numpy), device=self._place())
            new = self._makers[key] = like.new_empty_strided

        def allocate() -> tuple[Any, int]:
            tensor = new(shape, strides)
            return tensor, tensor.data_ptr()

        return allocate

    def written(self, array: Any) -> None:
        """Autograd must learn of it, in case it saved the earlier value."""
        self._torch.autograd.graph.increment_version(array)

    def device(self) -> int:
        return 0

    def _place(self) -> str:
        return "cpu"


class _CpuTorch(_Torch, _OnEmulator):
    pass


class _GpuTorch(_Torch):
    _device_type = "cuda"

    def device(self) -> int:
        device: int = self._torch._C._cuda_getDevice()
        return device

    def runner(self) -> Runner:
        return _gpu_runner(self.device())

    def stream(self, device: int) -> int:
        # What Triton and PyTorch's own compiler call. The public route costs a tenth of a whole call's time.
        stream: int = self._torch._C._cuda_getCurrentRawStream(device)
        return stream

    def workspace(self, size: int) -> Allocator:
        return self.allocator((size,), (1,), U8)

    def _place(self) -> str:
        return f"cuda:{self.device()}"


def kind_of(array: Any) -> Kind | None:
    array_type: type = type(array)
    on_cpu, on_gpu = _kinds(array_type)
    return on_gpu if on_gpu is on_cpu or array.is_cuda else on_cpu


@functools.cache
def _kinds(array_type: type) -> tuple[Kind | None, Kind | None]:
    """For its arrays on the CPU and on a GPU. Only PyTorch has one type for both.

    A library that has not been imported cannot have made the array, so none is imported here. Nor can one that
    another thread is still importing.
    """
    kind: Kind | None = None
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if issubclass(array_type, getattr(torch, "Tensor", ())):
        return _CpuTorch(torch), _GpuTorch(torch)
    if issubclass(array_type, np.ndarray):
        kind = _NumPy()
    elif issubclass(array_type, getattr(cupy, "ndarray", ())):
        kind = _CuPy(cupy)
    return kind, kind
