"""Arrays of any other library, by way of DLPack: as NumPy's if they are in host memory, and as CuPy's if not."""

from typing import Any

import numpy as np

from kgen.errors import Error

_HOST = 1  # kDLCPU


def imported(name: str, array: Any) -> Any:
    """A view of the same memory."""
    if not hasattr(array, "__dlpack_device__") or isinstance(array, type):
        hint = "pass an array of NumPy, CuPy, PyTorch or another library with DLPack"
        raise Error(f"{name} must be an array, not {type(array).__name__}", hint=hint)
    try:
        if array.__dlpack_device__()[0] == _HOST:
            return np.from_dlpack(array)
        import cupy

        return cupy.from_dlpack(array)
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"{name} cannot be taken through DLPack: {error}", hint="convert it to a NumPy, CuPy or PyTorch array"
        ) from None


def exported(result: Any, like: Any) -> Any:
    """The result as an array of `like`'s library, if that follows the array API standard and so can be found."""
    return like.__array_namespace__().from_dlpack(result) if hasattr(like, "__array_namespace__") else result
