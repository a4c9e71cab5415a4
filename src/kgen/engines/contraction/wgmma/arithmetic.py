"""The ways in which wgmma can multiply a contraction's operands. A step is: load, transform, multiply, fold.

A transform's template defines `Operands`, whose `multiply(sums, stage, first_block, add)` issues one stage's products
and does not wait for them. A fold's template has two macros: `steps`, the loop that runs a tile's steps into `sums`,
and `settle`, after which the sums are whole and every stage has been released. It may have `definitions` too.
"""

from dataclasses import dataclass

from kgen.normal.contraction import Contraction
from kgen.tables.dtypes import BF16, F16, F32, TF32, DType


@dataclass(frozen=True, kw_only=True)
class Transform:
    """What happens to the operands between the ring and wgmma. Only a can pass through registers."""

    template: str
    label: str = "wgmma"  # starts an instance's name
    a_pieces: int = 0  # what an element of a becomes in registers, in b's type; 0 if wgmma reads a from the ring
    b_planes: int = 1
    products: tuple[tuple[int, int], ...] = ((0, 0),)  # each of a piece of a and a plane of b
    line_bytes: tuple[int, ...] = (128, 64, 32)  # that a row of b may have in one step

    @property
    def in_registers(self) -> bool:
        return self.a_pieces > 0


PLAIN = Transform(template="contraction/wgmma/transforms/plain.j2")
PAIRED_TEMPLATE = "contraction/wgmma/transforms/paired.j2"  # the plain one, where an operand has a twin
# An f32 is the sum of three bf16 pieces, of which piece 0 is the largest. b is cut before it reaches the ring.
# The smallest products come first, and the three that are left out are below 2^-25.
PIECES = Transform(
    template="contraction/wgmma/transforms/pieces.j2",
    label="wgmma_bf16x6",
    a_pieces=3,
    b_planes=3,
    products=((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)),
    line_bytes=(128, 64),
)
# a is worked out from elements of 4 or 8 bits. So few bytes need deep steps to keep memory busy.
WIDENED = Transform(
    template="contraction/wgmma/transforms/widened.j2", label="wgmma_widened", a_pieces=1, line_bytes=(512, 256, 128)
)


@dataclass(frozen=True, kw_only=True)
class StepFold:
    """How a step's products join the tile's sums."""

    template: str
    sets: int  # of sums, in registers
    overlaps: bool  # a step's products run on while the next step's are issued


CHAINED = StepFold(template="contraction/wgmma/folds/chained.j2", sets=1, overlaps=True)
# Tensor cores truncate as they accumulate, so each step starts from zero and is then added in f32.
PROMOTED = StepFold(template="contraction/wgmma/folds/promoted.j2", sets=2, overlaps=False)
# Likewise, and each step is multiplied by the factors that its operands were stripped of.
SCALED = StepFold(template="contraction/wgmma/folds/scaled.j2", sets=2, overlaps=False)


@dataclass(frozen=True)
class Arithmetic:
    a_type: DType  # in shared memory
    b_type: DType
    transform: Transform = PLAIN
    fold: StepFold = CHAINED

    @property
    def depths(self) -> tuple[int, ...]:
        """The steps in k that it can take, deepest first."""
        return tuple(width // self.b_type.bytes for width in self.transform.line_bytes)

    @property
    def is_plain(self) -> bool:
        """wgmma reads both operands from the ring, and adds to the sums itself."""
        return (self.transform, self.fold) == (PLAIN, CHAINED)

    def a_registers(self, block_k: int) -> int:
        """A thread's, for one step of 64 rows: each of 128 threads has half a row, in registers of 4 bytes."""
        return self.transform.a_pieces * block_k // 2 * self.b_type.bytes // 4


def arithmetic_of(form: Contraction) -> Arithmetic | str:
    """How wgmma takes the operands, or why it cannot."""
    a, b = form.a.dtype, form.b.dtype
    if "fma" in form.math:
        return "`math fma` forbids it"
    if a == F32 and "tf32" in form.math:
        return Arithmetic(TF32, TF32)
    if a == F32:
        return (
            "it does not pair products of split f32"
            if form.a.twin or form.b.twin
            else Arithmetic(F32, BF16, PIECES, PROMOTED)
        )
    if a.bits == 8 and a.is_float:
        # wgmma keeps only 14 bits of an fp8 sum.
        native = "fp8" in form.math and {a.name, b.name} <= {"f8e4m3", "f8e5m2"}
        wider = F16 if F16.holds(a) and F16.holds(b) else BF16
        return Arithmetic(a, b, fold=PROMOTED) if native else Arithmetic(wider, wider)
    return Arithmetic(a, b) if a.bits in (8, 16) else f"it has no form for {a}"
