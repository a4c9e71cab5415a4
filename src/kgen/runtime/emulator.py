"""Runs instances on the host. `templates/emulator/machine.h` describes the chip that they see."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from kgen.errors import Failure
from kgen.plan import Choice, Instance, TensorMap
from kgen.runtime.device import Arguments, pack_params
from kgen.runtime.tensor_maps import MapValues, evaluate_map
from kgen.tables.dtypes import TF32
from kgen.tables.functions import Array
from kgen.toolchain import host

_LOCK = threading.Lock()  # the chip's state is global
_BUILDING = threading.Lock()  # or each thread that makes a first call would compile the emulator


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("writable", ctypes.c_int64),
        ("name", ctypes.c_char_p),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "params", "regions")),
        *((name, ctypes.c_int64) for name in ("region_count", "blocks", "threads", "shared_bytes")),
        *((name, ctypes.c_int64) for name in ("cluster", "lanes", "reversed")),
    )


class Emulator:
    kind: Literal["gpu", "cpu"] = "cpu"
    name = "emulator"
    sm_count = 4  # few, so that persistent kernels loop at small sizes
    xp: Any = np

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def synchronise(self) -> None:
        """Launches here are over when they return."""

    def prepare(self, choice: Choice, arguments: Arguments, reverse: bool = False) -> Callable[[], None]:
        values = arguments.values(self.sm_count)
        with _BUILDING:
            run_launch = _emulator().emu_run
        buffers = [_Region(b.address, b.bytes, b.writable, name.encode()) for name, b in arguments.buffers.items()]
        regions = (_Region * len(buffers))(*buffers)

        def encode(instance: Instance, tensor_map: TensorMap) -> bytes:
            described = evaluate_map(tensor_map, arguments, values)
            buffer = arguments.buffers[tensor_map.base.buffer]
            if described.end > buffer.address + buffer.bytes:
                raise Failure(f"{instance.name}: a tensor map is longer than its tensor, {tensor_map.base.buffer}")
            return _encode(described)

        launches = [
            (instance, launch, blocks, pack_params(launch, arguments, values, functools.partial(encode, instance)))
            for instance, launch in choice.launches
            if (blocks := launch.blocks(values))
        ]

        def run() -> None:
            for instance, launch, blocks, params in launches:
                if (
                    launch.shared_bytes > instance.target.shared_bytes
                    or launch.threads > 1024
                    or blocks % launch.cluster
                ):
                    raise Failure(
                        f"{instance.name}: {instance.target.name} cannot launch {launch.entry} with this shape"
                    )
                request = _Launch(
                    ctypes.cast(getattr(_library(instance), launch.entry), ctypes.c_void_p),
                    *(params.ctypes.data, ctypes.addressof(regions), len(regions)),
                    *(blocks, launch.threads, launch.shared_bytes, launch.cluster, instance.target.lanes, reverse),
                )
                with _LOCK:
                    fault = run_launch(ctypes.byref(request))
                if fault:
                    raise Failure(f"{instance.name}: {launch.entry}: {fault.decode(errors='replace')}")

        return run


@functools.cache
def _emulator() -> ctypes.CDLL:
    library = ctypes.CDLL(str(host.emulator_library()), ctypes.RTLD_GLOBAL)
    library.emu_run.restype = ctypes.c_char_p
    return library


@functools.lru_cache(maxsize=256)
def _library(instance: Instance) -> ctypes.CDLL:
    return ctypes.CDLL(str(host.instance_library(instance)))


def _encode(described: MapValues) -> bytes:
    """As `emu::TensorMap`."""

    def padded(items: tuple[int, ...], count: int) -> tuple[int, ...]:
        return items + (0,) * (count - len(items))

    return struct.pack(
        "<Q5q5I5H3h3h3B5B",
        described.address,
        *padded((described.dtype.bytes, *described.strides_bytes), 5),
        *(*padded(described.extents, 5), *padded(described.box, 5)),
        *(*padded(described.lower, 3), *padded(described.upper, 3), *padded(described.steps, 3)),
        *(len(described.extents), described.dtype.bytes, described.swizzle_bytes),
        *(described.dtype == TF32, bool(described.steps)),
    ).ljust(128, b"\0")
