"""The work in a problem, and the least time that a chip needs for it."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from kgen.model.graph import Product, uncast
from kgen.model.program import Program
from kgen.normal.precision import operand_types
from kgen.symbolic import Values
from kgen.tables.targets import Target

LAUNCH_US = 1.2


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int
    floor_us: float


def work_of(program: Program, sizes: Values, target: Target, in_halves: Collection[Product] = ()) -> Work:
    """The floor is the largest of: the products at the unit's rate, each tensor once at memory's rate, one launch.

    The products `in_halves` are counted as if their operands had 16 bits.
    """
    passes = {name: (name in program.loaded) + (tensor in program.outputs) for name, tensor in program.tensors.items()}
    bits = sum(
        passes[name] * t.dtype.bits * math.prod(sizes[dim] for dim in t.dims) for name, t in program.tensors.items()
    )
    flops = [_flops(node, sizes) for node in program.products]
    widths = [16 if node in in_halves else _bits(node) for node in program.products]
    compute_us = sum(count / _rate(bits, program, target) for count, bits in zip(flops, widths, strict=True))
    memory_us = bits / 8 / target.bytes_per_us
    return Work(sum(flops), bits // 8, max(compute_us, memory_us, LAUNCH_US))


def _flops(node: Product, sizes: Values) -> int:
    images = {window.image for window in node.windows}
    dims = {dim for part in (node, *node.args) for dim in part.dims} - images
    return 2 * math.prod(sizes[dim] for dim in dims)


def _bits(node: Product) -> int:
    return min(max(uncast(arg).dtype.bits for arg in node.args), operand_types(node)[0].bits)


def _rate(bits: int, program: Program, target: Target) -> float:
    if bits >= 32:
        return target.tensor_flops_per_us / 2 if "tf32" in program.math and bits == 32 else target.fma_flops_per_us
    return target.tensor_flops_per_us * (1.875 if bits == 8 else 1)
