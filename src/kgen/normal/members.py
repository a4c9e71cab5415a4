"""A member that a softmax's `where` leaves out of every row adds nothing to a product with its weights."""

from collections.abc import Collection
from dataclasses import replace

from kgen.model import build
from kgen.model.graph import Cast, Node, Product, Reduce, walk
from kgen.tables.dtypes import S32


def without_left_out(node: Node, owned: Collection[Node]) -> Node:
    """A product whose weights come from memory would take 0 times NaN, so its other operand gets zeros there."""
    if not isinstance(node, Product) or node.windows:
        return node
    for side, (weights, values) in enumerate((node.args, node.args[::-1])):
        while isinstance(weights, Cast):
            weights = weights.args[0]
        is_masked = isinstance(weights, Reduce) and weights.reduction.name == "softmax" and weights.args[1:]
        if is_masked and weights not in owned and values.dtype.is_float:
            used = weights.args[1]
            if any(isinstance(part, Product) for part in walk([used])):
                # That product may never have been stored, and the weights have.
                used = build.apply("!=", node.args[side], build.literal(0))
            if rows := tuple(dim for dim in used.dims if dim not in values.dims):
                used = build.reduce("max", build.cast(used, S32), rows)
            zero = build.literal(0)
            kept = build.cast(build.apply("where", build.apply(">", used, zero), values, zero), values.dtype)
            return replace(node, args=(kept, node.args[1]) if side else (node.args[0], kept))
    return node
