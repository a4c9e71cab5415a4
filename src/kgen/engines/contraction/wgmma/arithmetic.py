"""The ways in which wgmma can multiply a contraction's operands."""

from dataclasses import dataclass

from kgen.normal.contraction import Contraction
from kgen.tables.dtypes import BF16, F16, F32, TF32, DType


@dataclass(frozen=True)
class Arithmetic:
    a_type: DType  # in shared memory
    b_type: DType
    # An f32 is the sum of three bf16 pieces. b is split by a pre-pass, and a in registers.
    split: bool = False
    # Tensor cores truncate as they accumulate, so each step starts from zero and is then added in f32.
    promotes: bool = False

    @property
    def products(self) -> int:
        return len(SPLIT_PRODUCTS) if self.split else 1

    @property
    def b_planes(self) -> int:
        return 3 if self.split else 1

    @property
    def depths(self) -> tuple[int, ...]:
        """The steps in k that it can take, deepest first: a row of b is one swizzle wide."""
        return tuple(width // self.b_type.bytes for width in ((128, 64) if self.split else (128, 64, 32)))


# (piece of a, piece of b), smallest product first; piece 0 is the largest. The three left out are below 2^-25.
SPLIT_PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


def arithmetic_of(form: Contraction) -> Arithmetic | str:
    """How wgmma takes the operands, or why it cannot."""
    a, b = form.a.dtype, form.b.dtype
    if "fma" in form.math:
        return "`math fma` forbids it"
    if a == F32:
        return Arithmetic(TF32, TF32) if "tf32" in form.math else Arithmetic(F32, BF16, split=True, promotes=True)
    if a.bits == 8 and a.is_float:
        # wgmma keeps only 14 bits of an fp8 sum.
        native = "fp8" in form.math and {a.name, b.name} <= {"f8e4m3", "f8e5m2"}
        wider = F16 if F16.holds(a) and F16.holds(b) else BF16
        return Arithmetic(a, b, promotes=True) if native else Arithmetic(wider, wider)
    return Arithmetic(a, b) if a.bits in (8, 16) else f"it has no form for {a}"
