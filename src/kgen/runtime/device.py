"""What a GPU and the emulator have in common."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from kgen.plan import WORKSPACE, Choice, Launch, Pointer, ScalarArgument, TensorMap, plan_values
from kgen.symbolic import Values
from kgen.tables.dtypes import DType
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

Scalars = Mapping[str, int | float]

_PARAMS_PADDING = 64  # a compiler rounds the size of `Params` up to its alignment, and the driver copies all of that


@dataclass(frozen=True)
class Buffer:
    address: int
    bytes: int
    writable: bool


@dataclass(frozen=True)
class Arguments:
    sizes: Values
    scalars: Scalars
    buffers: Mapping[str, Buffer]  # by tensor, and WORKSPACE

    def values(self, sm_count: int) -> Values:
        addresses = {name: buffer.address for name, buffer in self.buffers.items() if name != WORKSPACE}
        return plan_values(self.sizes, sm_count, addresses)

    def address(self, pointer: Pointer, values: Values) -> int:
        return self.buffers[pointer.buffer].address + pointer.offset_bytes(values)


class Device(Protocol):
    kind: Literal["gpu", "cpu"]
    name: str
    sm_count: int
    xp: Any  # NumPy or CuPy

    def address(self, array: Array) -> int: ...

    def prepare(self, choice: Choice, arguments: Arguments, reverse: bool = False) -> Callable[[], None]:
        """A function that runs the plan. `reverse` asks for blocks and warps in another order, if it can be had."""

    def synchronise(self) -> None: ...


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    import ml_dtypes  # slow to load, and a build that runs nothing does without it

    return np.dtype(getattr(ml_dtypes, dtype.numpy, dtype.numpy))


def scalar_bytes(value: int | float, dtype: DType) -> bytes:
    exact = round_to(np, np.array([value], float), dtype) if dtype.is_float else np.array([value])
    return bytes(exact.astype(numpy_dtype(dtype)).tobytes())


def pack_params(launch: Launch, arguments: Arguments, values: Values, encode: Callable[[TensorMap], bytes]) -> Array:
    """The bytes of the kernel's `Params`, 64-byte aligned. `encode` makes a device's 128 bytes of a tensor map."""
    parts = []
    for field in launch.fields:
        match field.value:
            case TensorMap():
                parts.append(encode(field.value))
            case Pointer():
                parts.append(arguments.address(field.value, values).to_bytes(8, "little"))
            case ScalarArgument(name, dtype):
                parts.append(scalar_bytes(arguments.scalars[name], dtype))
            case _:
                # A stride along an axis of one element may not fit, and is only ever multiplied by 0.
                parts.append((field.value(values) % (1 << 8 * field.bytes)).to_bytes(field.bytes, "little"))
    content = b"".join(parts)
    params, _ = blank_params(len(content))
    params[: len(content)] = content
    return np.frombuffer(params, np.uint8)


def blank_params(size_bytes: int) -> tuple[memoryview, int]:
    """Zeros, with padding after them, and their address, which is a multiple of 64. NumPy takes thrice as long."""
    padded = bytearray(size_bytes + _PARAMS_PADDING + 64)
    address = ctypes.addressof(ctypes.c_char.from_buffer(padded))
    start = -address % 64
    return memoryview(padded)[start : start - 64], address + start
