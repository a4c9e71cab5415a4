"""Scores that are worked out again for each sum that they weigh, so that they need never be stored.

A region owns the products that it computes. So each such sum gets copies of its own, in a further form of the graph.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from kgen.model.graph import Apply, Collective, Dims, Node, Pick, Product, rewrite, uncast, walk
from kgen.symbolic import Values

MOST_STORED_WEIGHTS = 1 << 26  # at once, where they do go through memory
_MOST_TILE_CHANNELS = 256
_MOST_JOINT_CHANNELS = 128  # with more, the registers do not hold two sums at once


@dataclass(frozen=True, eq=False, repr=False)
class Repeated(Product):
    """A copy of a product. Those with the same purpose are for one region."""

    purpose: tuple[Dims, ...] = ()


@dataclass(frozen=True)
class Weighing:
    """A product whose weights follow, element by element, from other products."""

    mixed: Product
    weights: Node
    values: Node
    scores: tuple[Product, ...]

    def sides(self, scores: Product) -> tuple[Node, Node]:
        """The operand that is the same all along the sum, and the other."""
        a, b = scores.args
        return (b, a) if set(a.dims) & set(self.mixed.over) else (a, b)

    def channels(self, sizes: Values) -> int:
        return math.prod(sizes[dim] for dim in self.values.dims if dim not in self.weights.dims)

    def suits_strips(self, sizes: Values) -> bool:
        """Whether it is too wide for one tile, and its weights are one product's epilogue."""
        return len(self.scores) == 1 and self.channels(sizes) > _MOST_TILE_CHANNELS


def is_foreign(node: Node) -> bool:
    """Whether elementwise work ends at it."""
    return isinstance(node, Collective | Pick)


def weighing_of(mixed: Node) -> Weighing | None:
    if not isinstance(mixed, Product) or mixed.windows or not mixed.dtype.is_float:
        return None
    for weights, values in (map(uncast, args) for args in (mixed.args, mixed.args[::-1])):
        scores = tuple(
            x
            for x in walk([weights], is_foreign)
            if isinstance(x, Product) and not x.windows and x.dtype == mixed.dtype
            if not set(x.over) & set(weights.dims) and sum(bool({*y.dims} & {*mixed.over}) for y in x.args) == 1
        )
        if scores and weights not in scores:
            return Weighing(mixed, weights, values, scores)
    return None


def _is_softmax(found: Weighing) -> bool:
    """Whether its weights have the exponential of a logit less its row's logsumexp, or something of that form."""

    def is_scored(node: Node) -> bool:
        return not set(found.scores).isdisjoint(walk([node], is_foreign))

    powers = (x.args[0] for x in walk([found.weights], is_foreign) if isinstance(x, Apply) and x.function.name == "exp")
    differences = (x.args for x in powers if isinstance(x, Apply) and x.function.name == "-")
    return any(is_scored(logit) and shift.dims and not is_scored(shift) for logit, shift in differences)


def copies_last(anchors: Iterable[Collective]) -> list[Collective]:
    """Each copy comes just before the sum that it is for, so that no other region's epilogue takes it in."""

    def placed(anchor: Collective) -> list[Collective]:
        copies = (x for x in walk(anchor.args, is_foreign) if isinstance(x, Repeated))
        return [*(x for copy in copies for x in placed(copy)), anchor]

    return list(dict.fromkeys(x for anchor in anchors if not isinstance(anchor, Repeated) for x in placed(anchor)))


def repeating(sizes: Values, for_strips: bool) -> Callable[[Node], Node]:
    """A rule. Sums over the same dimensions share their copies, unless they are wide. In strips all do."""

    def rule(node: Node) -> Node:
        if not (found := weighing_of(node)) or not _is_softmax(found):
            return node
        is_wide = found.channels(sizes) > _MOST_JOINT_CHANNELS
        purpose = (tuple(sorted(found.mixed.over)), found.values.dims if is_wide else ())
        purpose = ((), ()) if for_strips and found.suits_strips(sizes) else purpose
        known = {x: x for x in walk(node.args, is_foreign) if is_foreign(x)}
        known |= {x: Repeated(x.dtype, x.dims, x.args, x.over, x.kind, (), purpose) for x in found.scores}
        args = (rewrite([arg], known=known)[0] if uncast(arg) is found.weights else arg for arg in node.args)
        return replace(node, args=tuple(args))

    return rule
