"""The work in a problem, and the least time that a chip needs for it."""

import math
from dataclasses import dataclass

from kgen.model.graph import Product, uncast
from kgen.model.program import Program
from kgen.symbolic import Values
from kgen.tables.targets import Target

LAUNCH_US = 1.2


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int
    floor_us: float


def work_of(program: Program, sizes: Values, target: Target) -> Work:
    """The floor is the largest of: the products at the unit's rate, each tensor once at memory's rate, one launch."""
    passes = {name: (name in program.loaded) + (tensor in program.outputs) for name, tensor in program.tensors.items()}
    bits = sum(
        passes[name] * t.dtype.bits * math.prod(sizes[dim] for dim in t.dims) for name, t in program.tensors.items()
    )
    flops = [_flops(node, sizes) for node in program.products]
    compute_us = sum(count / _rate(node, program, target) for count, node in zip(flops, program.products, strict=True))
    memory_us = bits / 8 / target.bytes_per_us
    return Work(sum(flops), bits // 8, max(compute_us, memory_us, LAUNCH_US))


def _flops(node: Product, sizes: Values) -> int:
    images = {window.image for window in node.windows}
    dims = {dim for part in (node, *node.args) for dim in part.dims} - images
    return 2 * math.prod(sizes[dim] for dim in dims)


def _rate(node: Product, program: Program, target: Target) -> float:
    bits = max(uncast(arg).dtype.bits for arg in node.args)
    if bits >= 32:
        return target.tensor_flops_per_us / 2 if "tf32" in program.math and bits == 32 else target.fma_flops_per_us
    return target.tensor_flops_per_us * (1.875 if bits == 8 else 1)
