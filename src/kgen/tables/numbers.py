"""What conversion to each dtype means, on float64 arrays of NumPy or CuPy."""

from typing import Any

from kgen.tables.dtypes import BOOL, F64, DType
from kgen.tables.functions import Array


def spacing(xp: Any, x: Array, dtype: DType) -> Array:
    """The distance between neighbouring values of the dtype around x."""
    if not dtype.is_float:
        return 1.0
    exponent_bits = xp.asarray(x).view(xp.int64) & 0x7FF0000000000000
    binade = xp.clip(xp.asarray(exponent_bits).view(xp.float64), dtype.smallest * 2**dtype.mantissa_bits, 2.0**1023)
    return binade * 2.0**-dtype.mantissa_bits


def saturate(xp: Any, x: Array, dtype: DType) -> Array:
    """Limit x to the dtype's range, if conversion to it does."""
    if dtype.is_float and not dtype.is_packed:
        return xp.clip(x, dtype.lowest, dtype.largest) if dtype.saturates else x
    return xp.clip(xp.where(xp.isnan(x), 0.0, x), float(dtype.lowest), float(dtype.largest))


def round_to(xp: Any, x: Array, dtype: DType, wraps: bool = False) -> Array:
    """The dtype's nearest value, ties to even."""
    if dtype == F64:
        return x
    if dtype == BOOL:
        return (x != 0).astype(xp.float64)
    if wraps:
        return x if dtype.bits == 64 else (x - dtype.lowest) % 2.0**dtype.bits + dtype.lowest
    x = saturate(xp, x, dtype)
    step = spacing(xp, x, dtype)
    rounded = xp.rint(x / step) * step
    if dtype.is_float and not dtype.saturates:
        return xp.where(xp.abs(rounded) > dtype.largest, xp.copysign(xp.inf, rounded), rounded)
    return rounded
