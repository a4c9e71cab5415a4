"""PyTorch's operators along a row: `cat`, `cumsum`, `topk`, `searchsorted`, masked reductions and cross-entropy."""

import math
from typing import Any

import torch
from torch.nn import functional

from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.operations import reduce, torch_dtype
from kgen.bench.picks import is_inside
from kgen.model.graph import Concat, Node, Pick, Reduce, Scan, Segment, Top


def along_rows(eager: Eager, node: Node) -> Named | None:
    match node:
        case Concat():
            return _concat(eager, node)
        case Scan():
            return _cumsum(eager, node)
        case Top():
            return _top(eager, node)
        case Segment():
            return _segment(eager, node)
        case Reduce() if len(node.args) > 1:
            return _masked(eager, node)
    return None


def joined(x: Named, over: Dims) -> tuple[Any, Dims, Dims]:
    """The tensor with these dimensions as one axis, and the dimensions before and after that axis."""
    last = max(map(x.dims.index, over))
    before, after = tuple(dim for dim in x.dims[:last] if dim not in over), x.dims[last + 1 :]
    return x.aligned(before + over + after).flatten(len(before), len(before) + len(over) - 1), before, after


def _concat(eager: Eager, node: Concat) -> Named:
    dims = eager.layout(node)
    parts = [
        eager.value(arg).expanded(tuple(part if dim == node.to else dim for dim in dims), eager)
        for arg, part in zip(node.args, node.parts, strict=True)
    ]
    eager.calls.append("cat")
    return Named(torch.cat(parts, dims.index(node.to)), dims)


def _cumsum(eager: Eager, node: Scan) -> Named:
    x, before, after = joined(eager.value(node.args[0]), node.over)
    dtype = torch_dtype(node.dtype) if eager.is_wide or not x.is_floating_point() else None
    dims = before + node.over + after
    eager.calls.append("cumsum")
    return Named(x.cumsum(len(before), dtype=dtype).view(eager.shape(dims)), dims)


def _top(eager: Eager, node: Top) -> Named:
    """One call gives both the values and their positions."""
    x, before, after = joined(eager.value(node.args[0]), node.over)
    found = [Named(part, (*before, node.to, *after)) for part in x.topk(eager.sizes[node.to], len(before))]
    eager.calls.append("topk")
    own = [eager.simplified(node.args[0]), node]
    for other in eager.program.nodes:
        if isinstance(other, Top) and (other.args, other.over, other.to) == (node.args, node.over, node.to):
            eager.known[other] = found[other.gives_positions]
        elif isinstance(other, Pick) and other.picked == node.over and list(map(eager.simplified, other.args)) == own:
            eager.known[other] = found[0]
    return found[node.gives_positions]


def _segment(eager: Eager, node: Segment) -> Named:
    ends, before, after = joined(eager.value(node.args[0]), node.over)
    ends = ends.movedim(len(before), -1).contiguous()
    if not eager.remembered(("sorted", node), lambda: bool((ends.diff() >= 0).all())):
        ends = ends.cummax(-1).values
    dims = (*before, *after, node.to)
    eager.calls.append("searchsorted")
    return Named(
        torch.searchsorted(ends, eager.positions(node.to).expanded(dims, eager).contiguous(), right=True), dims
    )


def _masked(eager: Eager, node: Reduce) -> Named:
    """The others become a value that changes nothing."""
    name, dims = node.reduction.name, node.space
    x, keep = eager.value(node.args[0]).aligned(dims), eager.value(node.args[1]).aligned(dims)
    axes, kept = [dims.index(dim) for dim in node.over], tuple(dim for dim in dims if dim in node.dims)
    if name in ("mean", "var"):
        dtype = torch_dtype(node.dtype) if eager.is_wide else None
        count = eager.value(node.args[1]).expanded(dims, eager).sum(axes, keepdim=True)
        result = torch.where(keep, x, 0).sum(axes, keepdim=True, dtype=dtype) / count
        if name == "var":
            result = torch.where(keep, x - result, 0).square().sum(axes, keepdim=True) / count
        return Named(result.squeeze(axes), kept)
    if name.endswith(("sum", "amax", "norm2")):
        neutral = 0.0 if x.is_floating_point() else 0
    elif x.is_floating_point():
        neutral = math.inf if name.endswith("min") else -math.inf
    else:
        neutral = torch.iinfo(x.dtype).max if name.endswith("min") else torch.iinfo(x.dtype).min
    result = reduce(node, torch.where(keep, x, neutral), axes, eager.is_wide)
    if node.reduction.keeps_dims and has_empty_row(eager, node.args[1], node.over):
        result = torch.where(keep, result, 0 if name == "softmax" else -math.inf)
    return Named(result, kept)


def has_empty_row(eager: Eager, keep: Node, over: Dims) -> bool:
    """In the data that is timed."""

    def look() -> bool:
        mask = eager.value(keep)
        return not mask.tensor.any([axis for axis, dim in enumerate(mask.dims) if dim in over]).all()

    return eager.remembered(("empty", keep, over), look)


def cross_entropy(eager: Eager, node: Node) -> Named | None:
    """`logsumexp(z over v) - z[v=label]`"""
    total, chosen = eager.operands(node, "-") or (None, None)
    if not isinstance(total, Reduce) or total.reduction.name != "logsumexp" or not isinstance(chosen, Pick):
        return None
    if len(total.args) > 1 or len(total.over) > 1 or chosen.picked != total.over or set(node.dims) != set(total.dims):
        return None
    logits, label, classes = eager.simplified(total.args[0]), chosen.args[1], eager.extent(total.over)
    if eager.simplified(chosen.args[0]) is not logits or not is_inside(eager, label, classes):
        return None
    z = eager.value(logits)
    rows = tuple(dim for dim in z.dims if dim not in total.over)
    labels = eager.value(label).expanded(rows, eager).reshape(-1).long()
    eager.calls.append("cross_entropy")
    losses = functional.cross_entropy(z.aligned(rows + total.over).reshape(-1, classes), labels, reduction="none")
    return Named(losses.view(eager.shape(rows)), rows)
