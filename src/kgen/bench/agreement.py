"""Whether a peer computed the same thing as kgen. How accurate kgen is, is the validator's business."""

from collections.abc import Sequence
from typing import Any

import torch

from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.operations import convert
from kgen.bench.peers import stand_ins
from kgen.bench.rows import joined
from kgen.check.kept import beneath_casts
from kgen.model.graph import Cast, Load, Node, Top
from kgen.model.program import Program
from kgen.tables.dtypes import F32, TF32, DType

_ROUNDINGS = 8  # eager PyTorch rounds to the data's type after every step
_SUMS = 400  # roundoffs of f32 or f64, for long sums in another order, and for cuDNN's Winograd and FFT algorithms
_CHUNK = 1 << 26


def is_comparable(program: Program) -> bool:
    """The low bits that `wrap` keeps of a product are those that a stand-in rounds away."""
    return not (stand_ins(program) and any(isinstance(node, Cast) and node.wraps for node in program.nodes))


def tolerance(program: Program) -> float:
    """The largest difference between two right results, as a share of their norm."""
    if all(isinstance(node, Load) for node in program.results):
        return 0.0
    dtypes = [*(node.dtype for node in program.nodes), *stand_ins(program).values(), *[TF32] * ("tf32" in program.math)]
    # PyTorch works on fp8 in f16, and `difference` allows for the rounding of an fp8 output.
    roundoffs = (
        (d.roundoff if d.bits > 8 else TF32.roundoff) * (_SUMS if d == d.work and d != TF32 else _ROUNDINGS)
        for d in dtypes
        if d.is_float
    )
    return max(roundoffs, default=0.0)


def untied(eager: Eager, outputs: Sequence[Any]) -> list[Any]:
    """`torch.topk` takes equals in any order, so where an output is its positions, what lies there is compared."""

    def comparable(node: Node, dims: Dims, tensor: Any) -> Any:
        if not isinstance(top := beneath_casts(node), Top) or not top.gives_positions or set(dims) != set(top.dims):
            return tensor
        x, before, after = joined(eager.value(top.args[0]), top.over)
        return x.gather(len(before), Named(tensor, dims).aligned((*before, top.to, *after)).long())

    program = eager.program
    return list(map(comparable, program.results, (tensor.dims for tensor in program.outputs), outputs))


def difference(program: Program, ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The norm of the difference over the norm of kgen's result, for the output where that is largest."""
    rounds = tolerance(program) > 0
    pairs = zip(program.results, ours, theirs, strict=True)
    return max(
        _difference(a, b, F32, False)
        if _are_places(node)
        else _difference(a, b, node.dtype, rounds and isinstance(node, Cast))
        for node, a, b in pairs
    )


def _are_places(node: Node) -> bool:
    return isinstance(top := beneath_casts(node), Top) and top.gives_positions


def _difference(ours: Any, theirs: Any, dtype: DType, rounds: bool) -> float:
    errors = squares = 0.0
    for our_part, their_part in zip(ours.reshape(-1).split(_CHUNK), theirs.reshape(-1).split(_CHUNK), strict=True):
        a, b = (
            x.to(torch.float64 if dtype.bits == 64 else torch.float32) for x in (our_part, convert(their_part, dtype))
        )
        gap = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))
        if rounds and (dtype.bits <= 8 or not dtype.is_float):
            # Near a tie, the least difference before rounding becomes a whole step.
            gap = (gap - (a.abs() * 2 * dtype.roundoff if dtype.is_float else 1)).clamp(min=0)
        errors += float(torch.linalg.vector_norm(gap, dtype=torch.float64)) ** 2
        squares += float(torch.linalg.vector_norm(a.nan_to_num(0, 0, 0), dtype=torch.float64)) ** 2
    return min(float((errors / (squares or 1)) ** 0.5), 1.0)
