"""A plan at one size, packed once, so that running it again only writes addresses and scalars."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from kgen.plan import Choice, Instance, Launch, Pointer, ScalarArgument, TensorMap
from kgen.runtime.device import Arguments, Scalars, pack_params, scalar_bytes
from kgen.runtime.tensor_maps import evaluate_map
from kgen.tables.functions import Array

_ADDRESS = struct.Struct("<Q")


class Launcher:
    """Serves any buffers that are aligned as those of `arguments` are. It is for one thread at a time."""

    def __init__(
        self, choice: Choice, arguments: Arguments, sm_count: int, load: Callable[[Instance, Launch], Any]
    ) -> None:
        self._arguments, self._values, self._scalars = arguments, arguments.values(sm_count), arguments.scalars
        self._address_slots: list[tuple[Callable[[int], None], int, int]] = []  # writer, buffer, offset in the buffer
        self._scalar_slots: list[tuple[memoryview, ScalarArgument]] = []
        self._starts: list[Callable[[int], None]] = []
        self._params: list[Array] = []  # kept alive, since the driver is given only their addresses
        target = choice.instance.target
        for instance, launch in choice.launches:
            if not (blocks := launch.blocks(self._values)):
                continue
            function, params = load(instance, launch), pack_params(launch, arguments, self._values, self._encode)
            self._params.append(params)
            self._find_slots(launch, params)
            if target.dialect == "cuda":
                from kgen.runtime import cuda_driver

                self._starts.append(cuda_driver.starter(function, launch, blocks, params, target))
            else:
                self._starts.append(cupy_starter(function, launch, blocks, params))

    def __call__(self, addresses: Sequence[int], scalars: Scalars, stream: int) -> None:
        """`addresses` are in the order of the buffers that it was made with."""
        for write, buffer, offset in self._address_slots:
            write(addresses[buffer] + offset)
        if scalars is not self._scalars:
            for slot, scalar in self._scalar_slots:
                slot[:] = scalar_bytes(scalars[scalar.name], scalar.dtype)
            self._scalars = scalars
        for start in self._starts:
            start(stream)

    def _encode(self, tensor_map: TensorMap) -> bytes:
        from kgen.runtime import cuda_driver

        return cuda_driver.encode_map(evaluate_map(tensor_map, self._arguments, self._values))

    def _find_slots(self, launch: Launch, params: Array) -> None:
        position, memory = 0, memoryview(params)
        for field in launch.fields:
            match field.value:
                case TensorMap(base):
                    from kgen.runtime import cuda_driver

                    self._add_address(cuda_driver.map_mover(params.ctypes.data + position), base)
                case Pointer():
                    self._add_address(partial(_ADDRESS.pack_into, memory, position), field.value)
                case ScalarArgument():
                    self._scalar_slots.append((memory[position : position + field.bytes], field.value))
            position += field.bytes

    def _add_address(self, write: Callable[[int], None], pointer: Pointer) -> None:
        buffer = list(self._arguments.buffers).index(pointer.buffer)
        self._address_slots.append((write, buffer, pointer.offset_bytes(self._values)))


def cupy_starter(function: Any, launch: Launch, blocks: int, params: Array) -> Callable[[int], None]:
    """Launches through CuPy, as ROCm needs. It passes an array of one element by value, and reads a stream's `ptr`."""
    by_value = (params.view(np.dtype((np.void, params.size))),)
    shape = (blocks,), (launch.threads,)
    return lambda stream: function.kernel(*shape, by_value, launch.shared_bytes, SimpleNamespace(ptr=stream))
