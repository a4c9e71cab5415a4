"""Recognises layer norm and RMS norm, which kgen spells out and PyTorch has one kernel for."""

from dataclasses import dataclass

import torch

from kgen.bench.eager import Dims, Eager, Named
from kgen.model.graph import Node, Reduce


@dataclass(frozen=True)
class _Norm:
    data: Node
    over: Dims
    eps: float
    mean: Node | None  # None in an RMS norm
    scale: Node  # 1 / sqrt(variance + eps), or that root itself where it divides
    gains: list[Node]


def norm(eager: Eager, node: Node) -> Named | None:
    terms = eager.operands(node, "+") or [node]
    for index, term in enumerate(terms):
        found, shifts = _match(eager, term), terms[:index] + terms[index + 1 :]
        if found and all(set(shift.dims) == set(found.over) and found.mean for shift in shifts):
            return _call(eager, found, shifts)
    return None


def _call(eager: Eager, found: _Norm, shifts: list[Node]) -> Named:
    data = eager.value(found.data)
    rows, over = (tuple(dim for dim in data.dims if (dim in found.over) == inner) for inner in (False, True))
    x = data.aligned(rows + over)
    gain, shift = (eager.value(part[0]).aligned(over).to(x.dtype) if part else None for part in (found.gains, shifts))
    if found.mean is None:
        eager.calls.append("rms_norm")
        return Named(torch.nn.functional.rms_norm(x, eager.shape(over), gain, found.eps), rows + over)
    eager.calls.append("layer_norm")
    y, mean, scale = torch.native_layer_norm(x, eager.shape(over), gain, shift, found.eps)
    eager.known[found.mean] = Named(mean.view(eager.shape(rows)), rows)
    if eager.operands(found.scale, "rsqrt"):
        eager.known[found.scale] = Named(scale.view(eager.shape(rows)), rows)
    return Named(y, rows + over)


def _match(eager: Eager, node: Node) -> _Norm | None:
    factors, roots = [], []
    for factor in eager.flattened(node, "*"):
        quotient = eager.operands(factor, "/")
        if quotient and (inside := eager.operands(quotient[1], "sqrt")):
            roots.append((quotient[1], inside[0]))
            factors += [part for part in eager.flattened(quotient[0], "*") if eager.number(part) != 1]
        elif inside := eager.operands(factor, "rsqrt"):
            roots.append((factor, inside[0]))
        else:
            factors.append(factor)
    if len(roots) != 1:
        return None
    scale, inside_root = roots[0]
    terms = eager.flattened(inside_root, "+")
    eps = sum(eager.number(term) or 0 for term in terms)
    spreads = [term for term in terms if eager.number(term) is None]
    for index, factor in enumerate(factors if len(spreads) == 1 else ()):
        gains = factors[:index] + factors[index + 1 :]
        data, mean = eager.operands(factor, "-") or (factor, None)
        over = _over(eager, mean, "mean", data)
        if over and _is_variance(eager, spreads[0], data, factor, over):
            found = _Norm(data, over, eps, mean, scale, gains)
        elif over := _mean_square(eager, spreads[0], factor):
            found = _Norm(factor, over, eps, None, scale, gains)
        else:
            continue
        if len(gains) <= 1 and all(set(gain.dims) == set(over) for gain in gains):
            return found
    return None


def _is_variance(eager: Eager, node: Node, data: Node, centred: Node, over: Dims) -> bool:
    if over in (_over(eager, node, "var", data), _mean_square(eager, node, centred)):
        return True
    moments = eager.operands(node, "-")
    return bool(moments) and over == _mean_square(eager, moments[0], data) == _over(
        eager, _squared(eager, moments[1]), "mean", data
    )


def _over(eager: Eager, node: Node | None, reduction: str, data: Node) -> Dims:
    """The dimensions that the node reduces, if it is this reduction of `data`."""
    if isinstance(node, Reduce) and node.reduction.name == reduction and len(node.args) == 1:
        return tuple(sorted(node.over)) if eager.simplified(node.args[0]) is data else ()
    return ()


def _mean_square(eager: Eager, node: Node, data: Node) -> Dims:
    if isinstance(node, Reduce) and _squared(eager, node.args[0]) is data:
        return _over(eager, node, "mean", eager.simplified(node.args[0]))
    return ()


def _squared(eager: Eager, node: Node) -> Node | None:
    """What the node is the square of."""
    sides = eager.operands(node, "square") or eager.operands(node, "*")
    return sides[0] if sides and sides[0] is sides[-1] else None
