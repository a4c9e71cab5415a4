"""How a warp multiplies tiles that are in shared memory: by a matrix instruction, or by FMA."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.normal.contraction import Contraction
from kgen.tables.dtypes import BF16, F16, F32, S8, TF32, U8, DType
from kgen.tables.matrix import MatrixInstruction, instructions_for
from kgen.tables.targets import Target

WIDEST_READ = 16  # bytes of shared memory, for each lane


@dataclass(frozen=True)
class Multiplier:
    form: Contraction  # with the operand types that it takes
    template: str
    instruction: MatrixInstruction | None  # None: FMA
    granule: tuple[int, int, int]  # a warp's tile is a multiple of this
    macs_per_cycle: float  # on one SM
    most_repeats: int = 1  # how many instructions the widest read of shared memory can feed

    @property
    def preferred(self) -> tuple[int, int, int]:
        """The granule at which reads of shared memory are widest."""
        m, n, k = self.granule
        return m, n, k * self.most_repeats

    def repeats(self, warp_k: int) -> int:
        return math.gcd(warp_k // self.granule[2], self.most_repeats)

    @property
    def unsigned(self) -> list[str]:
        """The operands that are u8 where the instruction takes s8."""
        op = self.instruction
        sides = (("a", self.form.a, op.a_type), ("b", self.form.b, op.b_type)) if op else ()
        return [name for name, operand, taken in sides if (operand.dtype, taken) == (U8, S8)]


def fma_multiplier(form: Contraction, target: Target) -> Multiplier:
    rate = 128 if form.accumulator == F32 else 64
    return Multiplier(form, "contraction/multiply_fma.j2", None, (target.lanes // 8, 8, 4), rate)


def matrix_multipliers(form: Contraction, target: Target, engine: str) -> list[Multiplier]:
    """With the operands' own types if there is an instruction for them; else with others that give the same sum."""
    if "fma" in form.math:
        return []
    for taken, held in _choices(form):
        if rows := [row for row in instructions_for(target, *taken, form.math) if row.engine == engine]:
            typed = replace(form, a=replace(form.a, dtype=held[0]), b=replace(form.b, dtype=held[1]))
            return [_multiplier(typed, target, row) for row in rows]
    return []


def _choices(form: Contraction) -> Iterator[tuple[tuple[DType, DType], tuple[DType, DType]]]:
    """Types for an instruction to take, the best first, each with the types that shared memory then holds."""
    own = a, b = form.a.dtype, form.b.dtype
    if a == F32 and "tf32" in form.math:
        yield (TF32, TF32), own
    yield own, own
    if {a, b} <= {S8, U8}:
        yield (S8, S8), own
    yield from (((half, half),) * 2 for half in (F16, BF16) if a.is_float and half.holds(a) and half.holds(b))


def _multiplier(form: Contraction, target: Target, op: MatrixInstruction) -> Multiplier:
    full_precision = op.a_type == form.accumulator
    # Hopper's mma widens fp8 to f16 in registers first.
    bits = 16 if op.a_type.is_float and op.a_type.bits == 8 and target.has("wgmma") else op.a_type.bits
    flops = target.fma_flops_per_us if full_precision else 0.6 * target.tensor_flops_per_us * 16 / bits
    rate = flops / 2 / target.sm_count / 1700
    if target.has("ldmatrix"):  # it loads the fragments of two instructions' B at once
        return Multiplier(form, "contraction/multiply_matrix.j2", op, (op.m, 2 * op.n, op.k), rate)
    repeats = max(1, WIDEST_READ // (op.a.count * op.a_type.bytes))
    return Multiplier(form, "contraction/multiply_wave.j2", op, (op.m, op.n, op.k), rate, repeats)
