"""Runs instances on an NVIDIA GPU: CuPy's RawModule loads them, and the driver launches them."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, Literal

from kgen.errors import Error, Failure
from kgen.plan import Choice, Instance, Launch
from kgen.runtime.device import Arguments, pack_params
from kgen.runtime.tensor_maps import MapValues, evaluate_map
from kgen.tables.dtypes import TF32
from kgen.tables.functions import Array
from kgen.tables.targets import TARGETS, Target
from kgen.toolchain.binary import compile_instance


def is_present() -> bool:
    try:
        import cupy

        return bool(cupy.cuda.is_available())
    except (ImportError, RuntimeError):
        return False


class Gpu:
    """The GPU that is current in CuPy."""

    kind: Literal["gpu", "cpu"] = "gpu"

    def __init__(self) -> None:
        if not is_present():
            raise Error("no GPU was found", hint="it needs a driver and CuPy: pip install 'kgen[cuda13]'")
        import cupy

        self.xp: Any = cupy
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        self.name: str = properties["name"].decode()
        self.sm_count: int = properties["multiProcessorCount"]
        architecture = f"sm_{properties['major']}{properties['minor']}"
        target = TARGETS.get(architecture) or TARGETS.get(f"{architecture}a")
        if target is None:
            raise Error(f"{self.name} is {architecture}, which is no target", hint=f"they are {', '.join(TARGETS)}")
        self.target: Target = target
        self._functions: dict[tuple[str, str], Any] = {}

    def can_run(self, target: Target) -> bool:
        """Whether source for `target` works here, once it is compiled for this chip."""
        mine = self.target
        return (
            target.dialect == mine.dialect
            and target.features <= mine.features
            and target.shared_bytes <= mine.shared_bytes
        )

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def synchronise(self) -> None:
        try:
            self.xp.cuda.get_current_stream().synchronize()
        except self.xp.cuda.runtime.CUDARuntimeError as error:
            raise Failure(f"the GPU reported {error}") from None

    def function(self, instance: Instance, launch: Launch) -> Any:
        key = (instance.name, launch.entry)
        if key not in self._functions:
            module = self.xp.RawModule(path=str(compile_instance(instance, self.target).path))
            self._functions[key] = module.get_function(launch.entry)
            self._functions[key].max_dynamic_shared_size_bytes = launch.shared_bytes
        return self._functions[key]

    def prepare(self, choice: Choice, arguments: Arguments, reverse: bool = False) -> Callable[[], None]:
        from cuda.bindings import driver

        values = arguments.values(self.sm_count)
        launches = []
        for launch in choice.plan.launches:
            if blocks := launch.blocks(values):
                params = pack_params(
                    launch, arguments, values, lambda m: encode_map(evaluate_map(m, arguments, values))
                )
                function = driver.CUfunction(self.function(choice.instance, launch).kernel.ptr)
                config = launch_config(launch, blocks, choice.instance.target)
                launches.append((config, function, ctypes.c_void_p(params.ctypes.data), params))

        def run() -> None:
            stream = driver.CUstream(self.xp.cuda.get_current_stream().ptr)
            for config, function, pointer, _ in launches:
                config.hStream = stream
                checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointer), 0))

        return run


def launch_config(launch: Launch, blocks: int, target: Target) -> Any:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    if target.has("dependent_launch"):
        # Every kernel calls await_previous_kernel before it touches memory, so its start may overlap the one before.
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0] != 0:
        raise Failure(f"the driver reported {result[0].name}")
    return result[-1]


@functools.cache
def _needs_small_tensor_fix() -> bool:
    from cuda.bindings import driver

    return bool(checked(driver.cuDriverGetVersion()) <= 13010)


def encode_map(described: MapValues) -> bytes:
    from cuda.bindings import driver

    def u32s(items: tuple[int, ...]) -> list[Any]:
        return [driver.cuuint32_t(item) for item in items]

    def u64s(items: tuple[int, ...]) -> list[Any]:
        return [driver.cuuint64_t(item) for item in items]

    kind = "TFLOAT32" if described.dtype == TF32 else f"UINT{described.dtype.bits}"
    swizzle = f"{described.swizzle_bytes}B" if described.swizzle_bytes else "NONE"
    rank = len(described.extents)
    head = (getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"), rank, described.address)
    shape = (u64s(described.extents), u64s(described.strides_bytes or (16,)))
    tail = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if described.steps:
        window = (list(described.lower), list(described.upper), *described.box, u32s((1, *described.steps, 1)))
        opaque = checked(driver.cuTensorMapEncodeIm2col(*head, *shape, *window, *tail))
    else:
        opaque = checked(driver.cuTensorMapEncodeTiled(*head, *shape, u32s(described.box), u32s((1,) * rank), *tail))
    content = bytearray(ctypes.string_at(opaque.getPtr(), 128))
    if described.end - described.address < 128 << 10 and _needs_small_tensor_fix():
        content[10] &= ~(1 << 5)  # bit 21 of the second word, which CUTLASS clears for these drivers too
    return bytes(content)
