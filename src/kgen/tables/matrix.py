"""The warp-wide matrix instructions and their fragment layouts, which templates and the emulator both read."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from kgen.tables.dtypes import BF16, F8E4M3, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F16, F32, F64, S8, S32, TF32, U8, DType
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Fragment:
    """Which elements of a matrix a lane holds. `row` and `column` are C expressions over `lane` and `e`.

    A and B both count k as their column, so a row of B is a column of the result.
    """

    count: int  # elements in each lane
    row: str
    column: str
    run: int = 1  # this many elements in turn lie side by side in a row


@dataclass(frozen=True)
class MatrixInstruction:
    """D (m by n) += A (m by k) times B (n by k)."""

    engine: str  # what a schedule calls it
    targets: tuple[str, ...]  # names or families
    spelling: str  # the PTX instruction or the builtin
    m: int
    n: int
    k: int
    a_type: DType
    b_type: DType
    d_type: DType
    a: Fragment
    b: Fragment
    d: Fragment
    operand_type: str = ""  # the C type in which a builtin takes A and B
    math: str | None = None  # the `math` mode that allows it, where its sums are less accurate than its type
    # Subnormal operands and sums become zero. The target decides it, so it adds nothing to an instance's name.
    flushes: bool = field(default=False, repr=False)


PTX_TYPES = {F64: "f64", F32: "f32", TF32: "tf32", F16: "f16", BF16: "bf16", F8E4M3: "e4m3", F8E5M2: "e5m2"}
PTX_TYPES |= {S32: "s32", S8: "s8", U8: "u8"}


def _mma_sync(
    a: DType, b: DType, d: DType, targets: tuple[str, ...] = ("nvidia",), math: str | None = None
) -> MatrixInstruction:
    """Every m16n8 shape covers 32 bytes of k, and each register holds 4 of them; f64 is laid out as tf32 is."""
    run = max(1, 32 // a.bits)
    k = 8 * run
    types = ".".join(PTX_TYPES[dtype] for dtype in (d, a, b, d))
    within = f"lane % 4 * {run} + e % {run}"
    return MatrixInstruction(
        "mma",
        targets,
        f"mma.sync.aligned.m16n8k{k}.row.col.{types}",
        *(16, 8, k, a, b, d),
        a=Fragment(4 * run, f"lane / 4 + e / {run} % 2 * 8", f"{within} + e / {2 * run} * {k // 2}"),
        b=Fragment(2 * run, "lane / 4", f"{within} + e / {run} * {k // 2}"),
        d=Fragment(4, "lane / 4 + e / 2 * 8", "lane % 4 * 2 + e % 2", 2),
        math=math,
    )


def _mfma(suffix: str, k: int, a: DType, b: DType, d: DType, targets: tuple[str, ...] = ("cdna",)) -> MatrixInstruction:
    """Each quarter of a wave holds a quarter of k. The 32x32 shapes multiply no faster, and fit fewer tiles."""
    operand = Fragment(k // 4, "lane % 16", f"lane / 16 * {k // 4} + e")
    result = Fragment(4, "e * 4 + lane / 16" if d == F64 else "lane / 16 * 4 + e", "lane % 16")
    spelling = f"__builtin_amdgcn_mfma_{_AMD_TYPES[d]}_16x16x{k}{suffix}"
    held = _vector(a, k // 4) if a.bits == 16 else f"s{2 * k}" if a.bits == 8 else a.name
    return MatrixInstruction("mfma", targets, spelling, 16, 16, k, a, b, d, operand, operand, result, held)


def _wmma(a: DType, b: DType, d: DType, target: str) -> MatrixInstruction:
    types = f"{_AMD_TYPES[a]}_{_AMD_TYPES[b]}" if a in _FP8 else _AMD_TYPES[a]
    spelling = f"__builtin_amdgcn_wmma_{_AMD_TYPES[d]}_16x16x16_{types}_w32"
    if target == "gfx1100":  # both halves of a wave hold all of A and B
        operand, result = Fragment(16, "lane % 16", "e"), Fragment(8, "e * 2 + lane / 16", "lane % 16")
    else:
        # The manual deals 16-bit elements out in fours. A and B are dealt alike, so eights give the same sum.
        operand, result = (
            Fragment(8, "lane % 16", "lane / 16 * 8 + e"),
            Fragment(8, "lane / 16 * 8 + e", "lane % 16"),
        )
        spelling += "_gfx12"
    held = _vector(a, operand.count)
    return MatrixInstruction("wmma", (target,), spelling, 16, 16, 16, a, b, d, operand, operand, result, held)


def _vector(dtype: DType, count: int) -> str:
    element = {F16: "_Float16", BF16: "short"}.get(dtype, "int")
    return f"{element} __attribute__((vector_size({count * dtype.bytes})))"


_AMD_TYPES = {F64: "f64", F32: "f32", F16: "f16", BF16: "bf16", S32: "i32", S8: "iu8", U8: "iu8"}
_AMD_TYPES |= {F8E4M3: "fp8", F8E5M2: "bf8", F8E4M3FNUZ: "fp8", F8E5M2FNUZ: "bf8"}
_FP8, _FNUZ, _BYTES, _RDNA = (F8E4M3, F8E5M2), (F8E4M3FNUZ, F8E5M2FNUZ), (S8, U8), ("gfx1100", "gfx1201")
INSTRUCTIONS = (
    *(_mma_sync(dtype, dtype, F32) for dtype in (F16, BF16, TF32)),
    *(_mma_sync(a, b, S32) for a in _BYTES for b in _BYTES),
    _mma_sync(F64, F64, F64, ("sm_90a", "sm_100")),
    # These two chips widen the operands to f16, and sum in f32.
    *(_mma_sync(a, b, F32, ("sm_90a", "sm_100")) for a in _FP8 for b in _FP8),
    # sm_89 keeps 13 bits of a sum's mantissa (arXiv 2411.10958), and no manual says what sm_120 keeps.
    *(_mma_sync(a, b, F32, ("sm_89", "sm_120"), math="fp8") for a in _FP8 for b in _FP8),
    _mfma("f16", 16, F16, F16, F32),
    _mfma("bf16_1k", 16, BF16, BF16, F32),
    _mfma("f32", 4, F32, F32, F32),
    _mfma("f64", 4, F64, F64, F64),
    _mfma("i8", 16, S8, S8, S32, ("gfx90a",)),
    _mfma("_i8", 32, S8, S8, S32, ("gfx942", "gfx950")),
    *(_mfma(f"_{_AMD_TYPES[a]}_{_AMD_TYPES[b]}", 32, a, b, F32, ("gfx950",)) for a in _FP8 for b in _FP8),
    *(_mfma(f"_{_AMD_TYPES[a]}_{_AMD_TYPES[b]}", 32, a, b, F32, ("gfx942",)) for a in _FNUZ for b in _FNUZ),
    *(_wmma(dtype, dtype, F32, target) for dtype in (F16, BF16) for target in _RDNA),
    *(_wmma(a, b, S32, target) for a in _BYTES for b in _BYTES for target in _RDNA),
    *(_wmma(a, b, F32, "gfx1201") for a in _FP8 for b in _FP8),
)


def instructions_for(target: Target, a: DType, b: DType, math: Collection[str] = ()) -> list[MatrixInstruction]:
    """The target's instructions that multiply exactly these types, and that these `math` modes allow."""
    rows = (row for row in INSTRUCTIONS if (row.a_type, row.b_type) == (a, b) and row.math in (None, *math))
    flushes = a.name in target.flushed_operands
    return [replace(row, flushes=flushes) for row in rows if any(map(target.is_called, row.targets))]


def engines_of(target: Target) -> set[str]:
    return {row.engine for row in INSTRUCTIONS if any(map(target.is_called, row.targets))}


@dataclass(frozen=True)
class WarpgroupInstruction:
    """Hopper's wgmma: D (64 by n) += A times B over 32 bytes of k. B is in shared memory, and A may be."""

    n: int
    a_type: DType
    b_type: DType
    d_type: DType
    a_in_registers: bool = False
    a_transposed: bool = False  # contiguous along m, not k; 16-bit types only
    b_transposed: bool = False

    @property
    def k(self) -> int:
        return 256 // self.a_type.bits

    @property
    def spelling(self) -> str:
        types = ".".join(PTX_TYPES[dtype] for dtype in (self.d_type, self.a_type, self.b_type))
        return f"wgmma.mma_async.sync.aligned.m64n{self.n}k{self.k}.{types}"

    @property
    def immediates(self) -> list[int]:
        """What follows scale-d: the signs of A and B for floats, then the transposition flags for 16-bit types."""
        flags = [int(self.b_transposed)] if self.a_in_registers else [int(self.a_transposed), int(self.b_transposed)]
        return ([1, 1] if self.d_type.is_float else []) + (flags if self.a_type.bits == 16 else [])


Instruction = MatrixInstruction | WarpgroupInstruction
