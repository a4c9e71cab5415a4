"""How a warp multiplies tiles that are in shared memory: by a matrix instruction, or by FMA."""

from dataclasses import dataclass, replace

from kgen.normal.contraction import Contraction
from kgen.tables.dtypes import BF16, F16, F32, TF32
from kgen.tables.matrix import MatrixInstruction, instructions_for
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Multiplier:
    form: Contraction  # with the operand types that it takes
    instruction: MatrixInstruction | None  # None: FMA
    granule: tuple[int, int, int]  # a warp's tile is a multiple of this
    macs_per_cycle: float  # on one SM


def fma_multiplier(form: Contraction, target: Target) -> Multiplier:
    return Multiplier(form, None, (target.lanes // 8, 8, 4), 128 if form.accumulator == F32 else 64)


def matrix_multipliers(form: Contraction, target: Target, engine: str) -> list[Multiplier]:
    """With the operands' own types if there is an instruction for them; else with a wider one that holds them."""
    a, b = form.a.dtype, form.b.dtype
    if "fma" in form.math:
        return []
    choices = [(TF32, TF32)] if a == F32 and "tf32" in form.math else []
    choices += [(a, b), *((half, half) for half in (F16, BF16) if a.is_float and half.holds(a) and half.holds(b))]
    for a_type, b_type in choices:
        if rows := [row for row in instructions_for(target, a_type, b_type, form.math) if row.engine == engine]:
            typed = (
                form
                if a_type == TF32
                else replace(form, a=replace(form.a, dtype=a_type), b=replace(form.b, dtype=b_type))
            )
            rate = 0.6 * target.tensor_flops_per_us / 2 / target.sm_count / 1700 * 16 / a_type.bits
            # ldmatrix loads the fragments of two instructions' B at once.
            return [Multiplier(typed, row, (row.m, max(row.n, 16), row.k), rate) for row in rows]
    return []
