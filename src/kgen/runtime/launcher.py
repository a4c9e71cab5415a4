"""Packs a plan's arguments. A new size writes only its numbers, and running it again only addresses and scalars."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from kgen.plan import Choice, Instance, Launch, Pointer, ScalarArgument, TensorMap
from kgen.runtime.device import Arguments, Scalars, blank_params, scalar_bytes
from kgen.runtime.evaluator import evaluator
from kgen.runtime.tensor_maps import map_with, numbers_of
from kgen.symbolic import Int, Values

_ADDRESS = struct.Struct("<Q")
_NUMBERS = {1: struct.Struct("<B"), 2: struct.Struct("<H"), 4: struct.Struct("<I"), 8: _ADDRESS}
_MAP_BYTES = 128

Loader = Callable[[Instance, Launch], Any]


class Launcher:
    """A plan at one size, for any buffers that are aligned as those it was made for. For one thread at a time."""

    __slots__ = ("address_slots", "params", "scalar_slots", "scalars", "starts")

    def __init__(self) -> None:
        self.scalars: Scalars | None = None  # those that are packed
        self.address_slots: list[tuple[Callable[[int], None], int, int]] = []  # writer, buffer, offset in the buffer
        self.scalar_slots: list[tuple[memoryview, ScalarArgument]] = []
        self.starts: list[Callable[[int], None]] = []
        self.params: list[memoryview] = []  # kept alive, since the driver is given only their addresses

    def __call__(self, addresses: Sequence[int], scalars: Scalars, stream: int) -> None:
        """`addresses` are in the order of the buffers that it was made with."""
        for write, buffer, offset in self.address_slots:
            write(addresses[buffer] + offset)
        if scalars is not self.scalars:
            for slot, scalar in self.scalar_slots:
                slot[:] = scalar_bytes(scalars[scalar.name], scalar.dtype)
            self.scalars = scalars
        for start in self.starts:
            start(stream)


class Binder:
    """Makes one plan's launchers, for buffers that are named, ordered and aligned as those of `arguments` are."""

    def __init__(self, choice: Choice, arguments: Arguments, load: Loader) -> None:
        self._packers = [_Packer(*pair, arguments, load) for pair in choice.launches]

    def __call__(self, values: Values, spans: Sequence[int] = ()) -> Launcher:
        """Only the emulator holds a kernel to the buffers' `spans`."""
        launcher = Launcher()
        for packer in self._packers:
            packer.add_to(launcher, values)
        return launcher


@dataclass(slots=True)
class _MapSlot:
    tensor_map: TensorMap
    position: int
    buffer: int
    base: int  # an address with the buffer's alignment
    offset: int  # these two are among the launch's numbers
    numbers: slice
    last: tuple[tuple[int, ...], bytes] | None = None  # as it was last encoded: a weight's seldom changes


class _Packer:
    """For one launch."""

    def __init__(self, instance: Instance, launch: Launch, arguments: Arguments, load: Loader) -> None:
        self._launch, self._target, self._load = launch, instance.target, partial(load, instance, launch)
        self._bytes = sum(field.bytes for field in launch.fields)
        self._function: Any = None
        self._driver: Any = None
        if instance.target.dialect == "cuda":
            from kgen.runtime import cuda_driver

            self._driver = cuda_driver
        self._integers: list[tuple[Callable[..., None], int, int, int]] = []  # writer, position, number, mask
        self._pointers: list[tuple[int, int, int]] = []  # position, buffer, offset's number
        self._maps: list[_MapSlot] = []
        self._scalars: list[tuple[slice, ScalarArgument]] = []
        numbers, position, order = list[Int](), 0, list(arguments.buffers)
        for field in launch.fields:
            value, at = field.value, len(numbers)
            match value:
                case TensorMap(base):
                    numbers += base.offset_bytes, *numbers_of(value)
                    buffer, address = order.index(base.buffer), arguments.buffers[base.buffer].address
                    self._maps.append(_MapSlot(value, position, buffer, address, at, slice(at + 1, len(numbers))))
                case Pointer():
                    numbers.append(value.offset_bytes)
                    self._pointers.append((position, order.index(value.buffer), at))
                case ScalarArgument():
                    self._scalars.append((slice(position, position + field.bytes), value))
                case Int():
                    numbers.append(value)
                    self._integers.append((_NUMBERS[field.bytes].pack_into, position, at, (1 << 8 * field.bytes) - 1))
            position += field.bytes
        # Apart, since the numbers of a launch with no blocks may divide by 0.
        self._blocks, self._numbers = evaluator([launch.blocks]), evaluator(numbers)

    def add_to(self, launcher: Launcher, values: Values) -> None:
        if not (blocks := self._blocks(values)[0]):
            return
        numbers = self._numbers(values)
        if self._function is None:
            self._function = self._load()
        (memory, address), slots = blank_params(self._bytes), launcher.address_slots
        launcher.params.append(memory)
        for write, position, number, mask in self._integers:
            write(memory, position, numbers[number] & mask)
        for position, buffer, number in self._pointers:
            slots.append((partial(_ADDRESS.pack_into, memory, position), buffer, numbers[number]))
        for slot in self._maps:
            own, offset, last = numbers[slot.numbers], numbers[slot.offset], slot.last
            if last is None or last[0] != own:
                last = slot.last = own, self._driver.encode_map(map_with(slot.tensor_map, slot.base + offset, own))
            memory[slot.position : slot.position + _MAP_BYTES] = last[1]
            slots.append((self._driver.map_mover(address + slot.position), slot.buffer, offset))
        for place, scalar in self._scalars:
            launcher.scalar_slots.append((memory[place], scalar))
        if self._driver:
            launcher.starts.append(self._driver.starter(self._function, self._launch, blocks, address, self._target))
        else:
            launcher.starts.append(cupy_starter(self._function, self._launch, blocks, memory))


def cupy_starter(function: Any, launch: Launch, blocks: int, params: memoryview) -> Callable[[int], None]:
    """Launches through CuPy, as ROCm needs. It passes an array of one element by value, and reads a stream's `ptr`."""
    by_value = (np.frombuffer(params, np.dtype((np.void, len(params)))),)
    shape = (blocks,), (launch.threads,)
    return lambda stream: function.kernel(*shape, by_value, launch.shared_bytes, SimpleNamespace(ptr=stream))
