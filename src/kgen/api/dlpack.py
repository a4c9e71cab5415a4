"""Arrays of any other library, by way of DLPack: as NumPy's if they are in host memory, and as CuPy's if not."""

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kgen.errors import Error
from kgen.runtime.device import numpy_dtype
from kgen.tables.dtypes import BF16, F8E4M3, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F8E8M0

# These and the two structures are as in dlpack.h.
_HOST, _UNSIGNED, _READ_ONLY = 1, 1, 1
# NumPy's DLPack has none of these types, and CuPy's only the first. They cross it as unsigned integers.
_NARROW_FLOATS = {4: BF16, 10: F8E4M3, 11: F8E4M3FNUZ, 12: F8E5M2, 13: F8E5M2FNUZ, 14: F8E8M0}
_CODES = {dtype.numpy: code for code, dtype in _NARROW_FLOATS.items()}
_REFUSALS = (BufferError, ImportError, RuntimeError, TypeError, ValueError)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, and so of a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "rank")),
        ("type_code", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("major", "minor")),
        *((name, ctypes.c_void_p) for name in ("context", "deleter")),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """An array as DLPack shows it, with another code for its type. It notes what the array's own library said."""

    def __init__(self, array: Any, codes: dict[int, int]) -> None:
        self._array, self._codes, self.__dlpack_device__ = array, codes, array.__dlpack_device__
        self.type_code, self.writable = _UNSIGNED, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        address = _capsule_address(capsule, name := _capsule_name(capsule))
        if name == b"dltensor_versioned":
            versioned = _VersionedTensor.from_address(address)
            if versioned.major != 1:
                raise BufferError(f"it speaks version {versioned.major} of DLPack")
            tensor, self.writable = versioned.tensor, not versioned.flags & _READ_ONLY
        else:  # this form cannot say that memory may be written, so NumPy takes it as read-only too
            tensor = _Tensor.from_address(address)
        self.type_code = tensor.type_code
        tensor.type_code = self._codes.get(self.type_code, self.type_code)
        return capsule


def imported(name: str, array: Any) -> tuple[Any, bool]:
    """A view of the same memory, and whether it may be written, which CuPy's view does not remember."""
    if not hasattr(array, "__dlpack_device__") or isinstance(array, type):
        hint = "pass an array of NumPy, CuPy, PyTorch or another library with DLPack"
        raise Error(f"{name} must be an array, not {type(array).__name__}", hint=hint)
    source = _Relabelled(array, dict.fromkeys(_NARROW_FLOATS, _UNSIGNED))
    try:
        if array.__dlpack_device__()[0] == _HOST:
            view = np.from_dlpack(source)
        else:
            import cupy

            view = cupy.from_dlpack(source)
        dtype = _NARROW_FLOATS.get(source.type_code)
        return view.view(numpy_dtype(dtype)) if dtype else view, source.writable
    except _REFUSALS as error:
        raise Error(
            f"{name} cannot be taken through DLPack: {error}", hint="convert it to a NumPy, CuPy or PyTorch array"
        ) from None


def exported(name: str, result: Any, like: Any) -> Any:
    """The result as an array of `like`'s library, if that follows the array API standard and so can be found."""
    if not hasattr(like, "__array_namespace__"):
        return result
    code = _CODES.get(result.dtype.name)
    source = _Relabelled(result.view(f"u{result.itemsize}"), {_UNSIGNED: code}) if code else result
    try:
        returned = like.__array_namespace__().from_dlpack(source)
    except _REFUSALS as error:
        hint = "declare a type and a layout that its library has, or call with NumPy, CuPy or PyTorch arrays"
        raise Error(f"{name} cannot be returned as {type(like).__name__}: {error}", hint=hint) from None
    if result.itemsize == 8 and (dtype := imported(name, returned)[0].dtype) != result.dtype:
        hint = "declare it with 32 bits, or let that library have 64, as JAX's jax_enable_x64 does"
        raise Error(f"{name} is {result.dtype}, which {type(like).__name__} would narrow to {dtype}", hint=hint)
    return returned


def hold_until_read(views: Sequence[Any]) -> None:
    """Dropping a view tells its library that the memory is free, and the kernel that reads it is only queued."""
    if isinstance(views[0], np.ndarray):
        return
    from cupy import cuda

    stream = cuda.get_current_stream()
    if not (stream.ptr and stream.is_capturing()):  # whoever keeps a graph keeps its arrays
        _waiter().submit(_wait, cuda.Device(), stream.record(cuda.Event(block=True, disable_timing=True)), views)


@functools.cache
def _waiter() -> ThreadPoolExecutor:
    """A stream's own callback would not do: a library may call CUDA to free memory, and a callback must not."""
    return ThreadPoolExecutor(1, "kgen-dlpack")


def _wait(device: Any, event: Any, views: Sequence[Any]) -> None:
    device.use()
    event.synchronize()
