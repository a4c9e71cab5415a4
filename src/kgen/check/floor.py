"""The work in a problem, and the least time that a chip needs for it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kgen.check.kept import beneath_casts, kept_share
from kgen.model.graph import Apply, Cast, Load, Node, Pick, Product, Reduce, Scatter, Segment, uncast
from kgen.model.problem import Contents
from kgen.model.program import Program, Tensor
from kgen.normal.grouping import grouping_of
from kgen.normal.precision import factors_of, operand_types
from kgen.symbolic import Values
from kgen.tables.targets import Target

LAUNCH_US = 1.2


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int
    floor_us: float


def work_of(
    program: Program,
    sizes: Values,
    target: Target,
    contents: Contents | None = None,
    in_halves: Collection[Product] = (),
) -> Work:
    """The floor is the largest of: the products at the unit's rate, the bytes touched at memory's rate, one launch.

    The products `in_halves` are counted as if their operands had 16 bits. `contents` may show that picks repeat.
    """
    written = {t: _written_share(t, node, sizes) for t, node in zip(program.outputs, program.results, strict=True)}
    shares = _needed_shares(program, sizes, written, contents or {})
    read: dict[str, float] = defaultdict(float)
    for load in (node for node in program.nodes if isinstance(node, Load)):
        read[load.tensor] += shares[load]
    bits = sum(
        round((min(1, read[name]) + written.get(tensor, 0)) * _count(tensor.dims, sizes)) * tensor.dtype.bits
        for name, tensor in program.tensors.items()
    )
    flops = [
        round(_flops(node, sizes) * shares[node] * _grouped_share(node, sizes) * _weighted_share(node, sizes))
        for node in program.products
    ]
    widths = [16 if node in in_halves else _bits(node, program) for node in program.products]
    compute_us = sum(count / _rate(bits, program, target) for count, bits in zip(flops, widths, strict=True))
    memory_us = bits / 8 / target.bytes_per_us
    return Work(sum(flops), bits // 8, max(compute_us, memory_us, LAUNCH_US))


def _count(dims: Collection[str], sizes: Values) -> int:
    return math.prod(sizes[dim] for dim in dims)


def _written_share(output: Tensor, result: Node, sizes: Values) -> float:
    """A scatter into an output's old value, or a sum that is added to it, touches only what it sends."""
    node = beneath_casts(result)
    parts = node.args if isinstance(node, Apply) and node.function.name == "+" else (node, *node.args[2:])
    scatter = next((part for part in parts if isinstance(part, Scatter)), None)
    old = Load(output.dtype, output.dims, (), output.name)
    if not scatter or old not in map(uncast, parts) or (scatter.base and scatter is not node):
        return 1
    return min(1, _count(scatter.over, sizes) / max(1, sizes[scatter.to]))


def _needed_shares(
    program: Program, sizes: Values, written: Mapping[Tensor, float], contents: Contents
) -> dict[Node, float]:
    """How much of each value the outputs depend on. Picks of one value are taken to be of different elements."""
    whole: dict[Node, float] = defaultdict(float)
    picked: dict[Node, float] = defaultdict(float)
    for tensor, node in zip(program.outputs, program.results, strict=True):
        whole[node] = max(whole[node], written[tensor])
    shares = {}
    for node in reversed(program.nodes):
        share = shares[node] = min(1, whole[node] + picked[node])
        for place, arg in enumerate(node.args):
            uses = share * _count(node.dims, sizes) / max(1, _count(arg.dims, sizes))
            if isinstance(node, Pick) and place == 0:
                picked[arg] += min(uses, _reached_share(node, sizes, contents))
                continue
            if isinstance(node, Scatter) and place == 2:
                uses = 0 if share < 1 else 1
            elif isinstance(node, Product) and share < 1:
                uses *= node.terms(sizes)
            elif isinstance(node, Reduce) and place == 0 and set(node.space) == set(arg.dims):
                uses = kept_share(node, sizes)
            elif share == 1 or not isinstance(node, Apply | Cast | Pick):
                uses = 1
            whole[arg] = max(whole[arg], uses)
    return shares


def _reached_share(node: Pick, sizes: Values, contents: Contents) -> float:
    """The share of what is picked from, such as all experts' weights, that given positions or ends can reach."""
    share = 1.0
    for dim, position in node.positions.items():
        source = uncast(position.args[0] if isinstance(position, Segment) else position)
        if not isinstance(source, Load) or not (given := contents.get(source.tensor)) or not sizes[dim]:
            continue
        reached = set(given)
        if isinstance(position, Segment):
            ends = [min(end, sizes[position.to]) for end in itertools.accumulate(given, max, initial=0)]
            reached = {group for group, (start, end) in enumerate(itertools.pairwise(ends)) if start < end}
        share *= sum(0 <= at < sizes[dim] for at in reached) / sizes[dim]
    return share


def _grouped_share(node: Product, sizes: Values) -> float:
    """Where each group sums its own rows, a row is in one sum."""
    grouping = grouping_of(node, sizes)
    return 1 / sizes[grouping.dim] if grouping and grouping.weights is None else 1


def _weighted_share(node: Product, sizes: Values) -> float:
    """The share of a product's terms that the mask of a softmax among its operands leaves."""
    operands = map(beneath_casts, node.args)
    return min(kept_share(x, sizes) if isinstance(x, Reduce) and x.reduction.name == "softmax" else 1 for x in operands)


def _flops(node: Product, sizes: Values) -> int:
    images = {window.image for window in node.windows}
    return 2 * _count({dim for part in (node, *node.args) for dim in part.dims} - images, sizes)


def _bits(node: Product, program: Program) -> int:
    factors = ([uncast(x).dtype for x in factors_of(uncast(arg))] for arg in node.args)
    if "fp8" in program.math and all(any(x.is_float and x.bits == 8 for x in some) for some in factors):
        return 8  # their scales are applied to blocks of the sum
    return min(max(uncast(arg).dtype.bits for arg in node.args), operand_types(node)[0].bits)


def _rate(bits: int, program: Program, target: Target) -> float:
    if bits >= 32:
        return target.tensor_flops_per_us / 2 if "tf32" in program.math and bits == 32 else target.fma_flops_per_us
    return target.tensor_flops_per_us * (1.875 if bits == 8 else 1)
