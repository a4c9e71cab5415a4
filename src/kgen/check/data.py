"""Test data as raw bits. It is the same on every device, so a failure on one can be looked into on another."""

import functools
import math
import zlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kgen.runtime.device import numpy_dtype
from kgen.tables.dtypes import BOOL, DType
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

_POOL = 1 << 16
_CHUNK = 1 << 26
_INTEGER_SPREAD = 48  # the standard deviation of integer data at a scale of 1; it reaches both ends of a byte


@dataclass(frozen=True)
class Distribution:
    # "whole" is -2, -1, 1 and 2: no term of a sum is 0, and sums are exact. "bits" is any pattern, NaNs too.
    kind: Literal["normal", "whole", "bits"]
    scale: float = 1.0
    positive: bool = False


def bits_type(dtype: DType) -> str:
    return f"uint{8 * dtype.bytes}"


def encode(values: Array, dtype: DType) -> Array:
    """NumPy values to the bits of the nearest values of the dtype."""
    return round_to(np, np.asarray(values, float), dtype).astype(numpy_dtype(dtype)).view(bits_type(dtype))


def decode(xp: Any, bits: Array, dtype: DType) -> Array:
    """Bits to float64."""
    if dtype.is_float and dtype.bits < 32:
        return xp.asarray(_every_value(xp, dtype).take(bits & 15 if dtype.is_packed else bits))
    return bits.view("uint8" if dtype == BOOL else dtype.numpy).astype(xp.float64)


@functools.cache
def _every_value(xp: Any, dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        return xp.asarray(np.arange(1 << dtype.bits, dtype=bits_type(dtype)).view(numpy_dtype(dtype)).astype(float))


@functools.lru_cache(maxsize=256)
def _pool(xp: Any, dtype: DType, distribution: Distribution) -> Array:
    random = np.random.default_rng(0)
    if dtype == BOOL:
        return xp.asarray(random.integers(0, 2, _POOL, np.uint8))
    if dtype.is_packed and dtype.is_float and distribution.kind != "whole":
        return xp.asarray(random.integers(*((1, 8) if distribution.positive else (0, 16)), _POOL, np.uint8))
    if dtype.is_packed and distribution.kind != "whole":
        return xp.asarray(
            encode(random.integers(int(distribution.positive or dtype.lowest), int(dtype.largest) + 1, _POOL), dtype)
        )
    if distribution.kind == "bits":
        return xp.asarray(np.frombuffer(random.bytes(_POOL * dtype.bytes), bits_type(dtype)))
    if distribution.kind == "whole":
        values = random.choice([-2.0, -1.0, 1.0, 2.0], _POOL)
    else:
        spread = 1 if dtype.is_float else _INTEGER_SPREAD * (2 if dtype.kind == "unsigned" else 1)
        values = random.standard_normal(_POOL) * (distribution.scale * spread)
    if distribution.positive or dtype.lowest >= 0:
        values = np.abs(values) + (distribution.positive and distribution.kind == "normal") * (
            0.25 if dtype.is_float else 1
        )
    return xp.asarray(encode(values, dtype))


def random_bits(xp: Any, shape: tuple[int, ...], dtype: DType, distribution: Distribution, seed: str) -> Array:
    """Each element is drawn from a pool of values by a hash of its position."""
    pool, count = _pool(xp, dtype, distribution), math.prod(shape)
    bits = xp.empty(count, pool.dtype)
    for start in range(0, count, _CHUNK):
        state = xp.arange(min(_CHUNK, count - start), dtype=xp.uint32)
        state += xp.uint32(zlib.crc32(f"{seed} {start}".encode()))
        for multiplier, shift in ((0x9E3779B1, 15), (0x85EBCA77, 13)):
            state *= xp.uint32(multiplier)
            state ^= state >> xp.uint32(shift)
        state *= xp.uint32(0xC2B2AE3D)
        bits[start : start + _CHUNK] = pool.take(state >> xp.uint32(16))
    return bits.reshape(shape)
