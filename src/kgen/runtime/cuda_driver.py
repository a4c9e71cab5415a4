"""Launches through NVIDIA's driver, which takes tensor maps and overlaps launches. CuPy's launch does neither."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from kgen.errors import Failure
from kgen.plan import Launch
from kgen.runtime.tensor_maps import MapValues
from kgen.tables.dtypes import TF32
from kgen.tables.targets import Target

_REMEDIES = {
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "a small part of a GPU holds fewer blocks in a cluster; add `schedule cluster=1`"
}


def starter(function: Any, launch: Launch, blocks: int, params_address: int, target: Target) -> Callable[[int], None]:
    """A function that launches on a stream, with what then lies at that address."""
    config, handle = _config(launch, blocks, target), driver.CUfunction(function.kernel.ptr)
    pointer = ctypes.c_void_p(params_address)
    launch_kernel, last_stream = driver.cuLaunchKernelEx, 0

    def start(stream: int) -> None:
        nonlocal last_stream
        if stream != last_stream:
            config.hStream, last_stream = driver.CUstream(stream), stream
        if (result := launch_kernel(config, handle, ctypes.addressof(pointer), 0))[0]:
            _checked(result)

    return start


def map_mover(address: int) -> Callable[[int], None]:
    """A function that points the tensor map at this address to another tensor, for far less than encoding costs."""
    tensor_map, replace = driver.CUtensorMap(_ptr=address), driver.cuTensorMapReplaceAddress

    def move(base: int) -> None:
        if (result := replace(tensor_map, base))[0]:
            _checked(result)

    return move


def _config(launch: Launch, blocks: int, target: Target) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    if target.has("dependent_launch"):
        config.attrs, config.numAttrs = [_overlap()], 1
    return config


@functools.cache
def _overlap() -> Any:
    """Every kernel calls await_previous_kernel before it touches memory, so its start may overlap the one before."""
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    return overlap


def _checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0] != 0:
        raise Failure(f"the driver reported {result[0].name}", hint=_REMEDIES.get(result[0].name))
    return result[-1]


@functools.cache
def _needs_small_tensor_fix() -> bool:
    return bool(_checked(driver.cuDriverGetVersion()) <= 13010)


@functools.lru_cache(maxsize=256)
def _u32s(items: tuple[int, ...]) -> list[Any]:
    return list(map(driver.cuuint32_t, items))


_u64 = functools.lru_cache(maxsize=1024)(driver.cuuint64_t)


@functools.cache
def _map_modes(dtype_name: str, bits: int, swizzle_bytes: int) -> tuple[Any, tuple[Any, ...]]:
    """A map's data type, and its last four arguments."""
    kind = "TFLOAT32" if dtype_name == TF32.name else f"UINT{bits}"
    swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
    return getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"), (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def encode_map(described: MapValues) -> bytes:
    kind, tail = _map_modes(described.dtype.name, described.dtype.bits, described.swizzle_bytes)
    rank = len(described.extents)
    extents, strides = [*map(_u64, described.extents)], [*map(_u64, described.strides_bytes or (16,))]
    head = (kind, rank, described.address, extents, strides)
    if described.steps:
        window = (list(described.lower), list(described.upper), *described.box, _u32s((1, *described.steps, 1)))
        opaque = _checked(driver.cuTensorMapEncodeIm2col(*head, *window, *tail))
    else:
        opaque = _checked(driver.cuTensorMapEncodeTiled(*head, _u32s(described.box), _u32s((1,) * rank), *tail))
    content = ctypes.string_at(opaque.getPtr(), 128)
    # Bit 21 of the second word, which CUTLASS clears for these drivers too.
    if content[10] & 1 << 5 and _needs_small_tensor_fix() and described.end - described.address < 128 << 10:
        return b"%b%c%b" % (content[:10], content[10] & ~(1 << 5), content[11:])
    return content
