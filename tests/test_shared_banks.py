"""Operand tiles on AMD's chips are stored and read with no bank conflict, by the rules that AMD publishes."""

import itertools
from collections import Counter

import pytest

from kgen.engines.contraction.facts import facts_of
from kgen.engines.contraction.multipliers import matrix_multipliers
from kgen.engines.contraction.operand_tiles import operand_tile
from kgen.engines.schedule import Request
from kgen.normal.contraction import matmul_form
from kgen.plan import plan_values
from kgen.sources import load_text
from kgen.tables.targets import TARGETS

BANKS, THREADS = 32, 256
# CDNA serves a 16-byte read to these lanes together, and to the like in a wave's other half.
READ_PHASES = [[*range(a, a + 4), *range(b, b + 4)] for a, b in ((0, 20), (4, 16), (8, 28), (12, 24))]


def worst_conflict(offsets, size_bytes, cdna_read=False):
    """The most distinct words that one bank has to serve in one phase."""
    together = BANKS * 4 // max(4, size_bytes)
    phases = [range(first, first + together) for first in range(0, len(offsets), together)]
    if cdna_read and size_bytes == 16:
        phases = [[half + lane for lane in phase] for half in (0, 32) for phase in READ_PHASES]
    words = ({(offsets[lane] + byte) // 4 for lane in phase for byte in range(size_bytes)} for phase in phases)
    return max(max(Counter(word % BANKS for word in phase).values()) for phase in words)


def evaluate(c_expression, **names):
    return eval(c_expression.replace("/", "//"), names)


def test_the_model_sees_a_conflict():
    assert worst_conflict([lane % 16 * 64 + lane // 16 * 16 for lane in range(64)], 16, cdna_read=True) == 2


@pytest.mark.parametrize("layout", ["m, k", "k, m"])
@pytest.mark.parametrize(
    ("name", "engine", "dtype"),
    [
        *(("gfx942", "mfma", dtype) for dtype in ("f16", "s8", "f32", "f64")),
        ("gfx90a", "mfma", "s8"),
        *((name, "wmma", dtype) for name in ("gfx1100", "gfx1201") for dtype in ("f16", "s8")),
    ],
)
def test_no_bank_is_asked_twice(name, engine, dtype, layout):
    text = f"""kernel k {{
      a: {dtype}[{layout}]; b: {dtype}[n, k]; out y: f32[m, n] = matmul(a, b); size m=512, n=512, k=512
    }}"""
    (problem,), target = load_text(text).problems, TARGETS[name]
    form = matmul_form(problem.program, problem.sizes)
    request = Request(target, plan_values(problem.sizes, target.sm_count, dict.fromkeys("aby", 0)))
    (multiplier,) = matrix_multipliers(form, target, engine)
    op, size, memory = multiplier.instruction, form.a.dtype.bytes, facts_of(form, request).a
    for (rows, warp_rows), depth in itertools.product(((128, 64), (64, 32), (16, 16), (256, 128)), (64, 128, 256)):
        block_k = depth // size
        stage = operand_tile(target, multiplier, form.a, memory, (rows, block_k), (warp_rows, block_k), THREADS)
        place, repeats = stage.placement, multiplier.repeats(block_k)

        per_line = (block_k if stage.k_major else rows) // stage.width
        lines = [(lane // per_line, lane % per_line * stage.width) for lane in range(target.lanes)]
        stores = [evaluate(place.offset, row=x, k=y) for x, y in (p if stage.k_major else p[::-1] for p in lines)]
        assert worst_conflict(stores, stage.width * size) == 1, (rows, block_k)

        for first_k in range(0, block_k, op.k * repeats):
            own = [[evaluate(x, lane=lane, e=0) for x in (op.a.row, op.a.column)] for lane in range(target.lanes)]
            reads = [evaluate(place.offset, row=row * place.row_run, k=first_k + k * repeats) for row, k in own]
            width = 16 if stage.k_major else place.row_run * size
            assert worst_conflict(reads, width, cdna_read=engine == "mfma") == 1, (rows, block_k, first_k)
