"""What the peers of matmul and convolution share: finding the post-ops that a library can fuse."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from kgen.bench.eager import Eager, Named
from kgen.model.graph import Cast, Node, Product


@dataclass(frozen=True)
class Affine:
    """activation(alpha * product + each addend times its factor)"""

    product: Product
    alpha: float
    addends: list[tuple[float, Node]]
    activation: str | None


def affine(eager: Eager, node: Node) -> Affine | None:
    activation = next((name for name in ("relu", "gelu_tanh") if eager.operands(node, name)), None)
    terms = terms_of(eager, eager.operands(node, activation)[0] if activation else node)
    products = [(factor, term) for factor, term in terms if isinstance(term, Product)]
    if len(products) != 1 or products[0][1] in eager.known:
        return None
    alpha, product = products[0]
    # A product that something else needs too, such as a statistic, is made once, bare.
    if node is not product and sum(product in other.args for other in eager.program.nodes) > 1:
        return None
    addends = [(factor, term) for factor, term in terms if term is not product and eager.number(term) != 0]
    if not all(set(term.dims) <= set(product.dims) for _, term in addends):
        return None
    return Affine(product, alpha, addends, activation)


def terms_of(eager: Eager, node: Node, factor: float = 1.0) -> list[tuple[float, Node]]:
    """The terms of a sum, each with the number that it is multiplied by."""
    node = eager.simplified(node)
    if sides := eager.operands(node, "+"):
        return [term for side in sides for term in terms_of(eager, side, factor)]
    if (sides := eager.operands(node, "/")) and (divisor := eager.number(sides[1])):
        return terms_of(eager, sides[0], factor / divisor)
    parts = eager.flattened(node, "*")
    tensors = [part for part in parts if eager.number(part) is None]
    if len(tensors) == 1 < len(parts):
        numbers = (number for part in parts if (number := eager.number(part)) is not None)
        return terms_of(eager, tensors[0], factor * math.prod(numbers))
    return [(factor, node)]


def factors(eager: Eager, node: Product) -> tuple[Named, Named]:
    """The two operands, in one type that the libraries multiply."""
    a, b = (eager.value(beneath_widening(arg)) for arg in node.args)
    floats = [x.tensor.dtype for x in (a, b) if x.tensor.is_floating_point() and x.tensor.itemsize > 1]
    dtype: Any = torch.promote_types(floats[0], floats[-1]) if floats else torch.float32
    return Named(a.tensor.to(dtype), a.dims), Named(b.tensor.to(dtype), b.dims)


def beneath_widening(node: Node) -> Node:
    """Unlike `uncast`, this stops at a cast to f64 or to 16 bits, since those choose what the product works in."""
    widens = isinstance(node, Cast) and node.dtype.bits == 32 and node.dtype.holds(node.args[0].dtype)
    return beneath_widening(node.args[0]) if widens else node
