"""The element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    kind: Literal["float", "signed", "unsigned", "bool"]
    numpy: str  # the type in NumPy or ml_dtypes that holds one element
    mantissa_bits: int = 0  # as stored, without the leading one
    exponent_bias: int = 0
    largest_float: float = 0.0
    saturates: bool = False  # a float that converts overflow to its largest value, not to infinity
    unsigned_zero: bool = False  # a float whose only NaN has the code of -0, and which has no infinity

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_packed(self) -> bool:
        """Whether memory holds two elements to a byte, the first in the low bits."""
        return self.bits == 4

    @property
    def is_exponent(self) -> bool:
        """Whether its values are the powers of two, and NaN. It has neither a sign nor a zero."""
        return self.is_float and not self.mantissa_bits

    @property
    def bytes(self) -> int:
        """Bytes of the smallest addressable unit that holds an element."""
        return max(1, self.bits // 8)

    @property
    def largest(self) -> float:
        if self.is_float:
            return self.largest_float
        return 1 if self.kind == "bool" else (1 << (self.bits - (self.kind == "signed"))) - 1

    @property
    def lowest(self) -> float:
        if self.is_exponent:
            return self.smallest
        return -self.largest if self.is_float else -self.largest - 1 if self.kind == "signed" else 0

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to this type."""
        return 2.0 ** -(self.mantissa_bits + 1) if self.is_float else 0.0

    @property
    def work(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if self.bits == 64:
            return self
        return F32 if self.is_float else S32

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is exactly a value of this type."""
        if self.is_exponent:
            return other == self
        if other.is_float and (not self.is_float or self.mantissa_bits < other.mantissa_bits):
            return False
        if self.is_float and not other.is_float:
            return other.largest <= 1 << (self.mantissa_bits + 1)
        if self.is_float and (self.smallest > other.smallest or self.unsigned_zero > other.unsigned_zero):
            return False
        return self.lowest <= other.lowest and other.largest <= self.largest

    @property
    def smallest(self) -> float:
        """A float's least value above zero."""
        return 2.0 ** (1 - self.is_exponent - self.exponent_bias - self.mantissa_bits)

    def __str__(self) -> str:
        return self.name


F64 = DType("f64", 64, "float", "float64", 52, 1023, 1.7976931348623157e308)
F32 = DType("f32", 32, "float", "float32", 23, 127, 3.4028234663852886e38)
F16 = DType("f16", 16, "float", "float16", 10, 15, 65504.0)
BF16 = DType("bf16", 16, "float", "bfloat16", 7, 127, 3.3895313892515355e38)
F8E4M3 = DType("f8e4m3", 8, "float", "float8_e4m3fn", 3, 7, 448.0, saturates=True)
F8E5M2 = DType("f8e5m2", 8, "float", "float8_e5m2", 2, 15, 57344.0, saturates=True)
# gfx942's flavour of fp8. The same bits mean half as much.
F8E4M3FNUZ = DType("f8e4m3fnuz", 8, "float", "float8_e4m3fnuz", 3, 8, 240.0, saturates=True, unsigned_zero=True)
F8E5M2FNUZ = DType("f8e5m2fnuz", 8, "float", "float8_e5m2fnuz", 2, 16, 57344.0, saturates=True, unsigned_zero=True)
# The elements and the scales of OCP's microscaling formats. The first has no NaN, and makes 0 of one.
F4E2M1 = DType("f4e2m1", 4, "float", "float4_e2m1fn", 1, 1, 6.0, saturates=True)
F8E8M0 = DType("f8e8m0", 8, "float", "float8_e8m0fnu", 0, 127, 2.0**127, saturates=True)
S64 = DType("s64", 64, "signed", "int64")
S32 = DType("s32", 32, "signed", "int32")
S8 = DType("s8", 8, "signed", "int8")
U8 = DType("u8", 8, "unsigned", "uint8")
S4 = DType("s4", 4, "signed", "int8")
U4 = DType("u4", 4, "unsigned", "uint8")
BOOL = DType("bool", 8, "bool", "bool")

_FLOATS = (F64, F32, F16, BF16, F8E4M3, F8E5M2, F8E4M3FNUZ, F8E5M2FNUZ, F8E8M0, F4E2M1)
DTYPES = {dtype.name: dtype for dtype in (*_FLOATS, S64, S32, S8, U8, S4, U4, BOOL)}

# What tensor cores make of f32 under `math tf32`. No tensor has this type.
TF32 = DType("tf32", 32, "float", "float32", 10, 127, 3.4011621342146535e38)


def promote(*dtypes: DType) -> DType:
    """The type in which values of these types meet."""
    floats = [dtype.work for dtype in dtypes if dtype.is_float]
    return max(floats or [dtype.work for dtype in dtypes], key=lambda dtype: dtype.bits)
