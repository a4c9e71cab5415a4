"""Finds the products whose work falls into groups, such as the rows that one expert serves."""

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.model.build import apply, index, inside
from kgen.model.graph import (
    Apply,
    Cast,
    Collective,
    Const,
    Index,
    Load,
    Node,
    Pick,
    Product,
    Segment,
    uncast,
    up_to_collectives,
    walk,
)
from kgen.symbolic import Values


@dataclass(frozen=True)
class Grouping:
    """Either one operand is picked by each row's group, or each group has a sum of its own over its rows."""

    position: Node  # the group of each row
    dim: str  # that counts the groups
    weights: int | None  # the place of the operand that is picked, unless the rows are summed

    @property
    def is_sorted(self) -> bool:
        return isinstance(self.position, Segment)

    def tests(self, position: Node) -> list[Node]:
        """Those that hold for a row wherever it has a part in the product."""
        if self.weights is not None:
            return inside(position, self.dim)
        return [apply("==", position, index(self.dim)), apply("==", index(self.dim), position)]


def grouping_of(product: Node, sizes: Values) -> Grouping | None:
    """Rows that are sorted already come first."""
    if not isinstance(product, Product) or product.windows:
        return None
    of_rows = (x for x in _of_rows(product) if x.weights is not None and _vanishes(product.args[x.weights], x))
    found = (x for x in (*of_rows, *_of_sums(product)) if _is_usable(x, product, sizes))
    return max(found, key=lambda grouping: grouping.is_sorted, default=None)


def missed_grouping(product: Product, sizes: Values) -> Grouping | None:
    """One that it would have, if its weights were 0 for a row with no group."""
    if product.windows or grouping_of(product, sizes):
        return None
    return next((x for x in _of_rows(product) if _is_usable(x, product, sizes)), None)


def _is_usable(grouping: Grouping, product: Product, sizes: Values) -> bool:
    position = grouping.position
    if not position.dims or not all(sizes[dim] for dim in (grouping.dim, *position.dims)):
        return False
    if isinstance(position, Segment):
        (over,) = position.over
        is_one_list = position.args[0].dims == (over,) and sizes[over] == sizes[grouping.dim]
        return is_one_list and (grouping.weights is None or set(position.dims) <= set(product.dims))
    return any(isinstance(node, Load) for node in walk([position]))


def _elementwise(root: Node) -> list[Node]:
    return walk([root], stop=lambda node: not isinstance(node, Apply | Cast))


def _of_rows(product: Product) -> Iterator[Grouping]:
    for place in (1, 0):
        weights, other = product.args[place], product.args[1 - place]
        picks = (x for x in up_to_collectives([weights]) if isinstance(x, Pick))
        for dim, position in dict.fromkeys(pair for pick in picks for pair in pick.positions.items()):
            rows, grouping = set(position.dims), Grouping(position, dim, place)
            has_columns = bool(set(weights.dims) - rows - set(other.dims)) and bool(set(product.over) - rows)
            is_named_once = dim not in product.space
            if has_columns and is_named_once and rows & set(other.dims) and _is_alike_in_a_group(weights, grouping):
                yield grouping


def _of_sums(product: Product) -> Iterator[Grouping]:
    for operand in product.args:
        for test in (x for x in _elementwise(operand) if isinstance(x, Apply) and x.function.name == "=="):
            for position, counter in (map(uncast, test.args), map(uncast, test.args[::-1])):
                if isinstance(counter, Index) and counter.dims[0] in product.dims and not position.dtype.is_float:
                    grouping = Grouping(position, counter.dims[0], None)
                    masks = [x for x in product.args if grouping.dim in x.dims]
                    is_summed = set(position.dims) <= set(product.over) and grouping.dim not in position.dims
                    if is_summed and all(unmasked(x, grouping) for x in masks):
                        yield grouping


def unmasked(operand: Node, grouping: Grouping) -> Node | None:
    """What an operand is within a group, if it is that and else 0, and does not otherwise depend on the group."""
    node = operand
    while isinstance(node, Cast):
        node = node.args[0]
    if not _is_mask(node, grouping) or grouping.dim in node.args[1].dims:
        return None
    return uncast(node.args[1])


def _is_call(node: Node, *names: str) -> bool:
    return isinstance(node, Apply) and node.function.name in names


def _is_mask(node: Node, grouping: Grouping) -> bool:
    if not _is_call(node, "where") or not isinstance(fill := uncast(node.args[2]), Const) or fill.value != 0:
        return False
    condition, tests = uncast(node.args[0]), set(grouping.tests(grouping.position))
    if grouping.weights is None:
        return condition in tests
    return tests <= set(walk([condition], stop=lambda part: not _is_call(part, "and")))


def _is_alike_in_a_group(weights: Node, grouping: Grouping) -> bool:
    """Whether only their group tells the rows apart, and a loader can work the value out."""
    rows, tests = set(grouping.position.dims), grouping.tests(grouping.position)
    for node in walk([weights], stop=lambda node: node in tests or not isinstance(node, Apply | Cast)):
        parts = [node]
        if isinstance(node, Pick):
            others = (at for dim, at in node.positions.items() if (dim, at) != (grouping.dim, grouping.position))
            # A position may itself be picked by the group, as an expert's codes are before their codebook.
            parts = [node.args[0], *(at for at in others if not _is_alike_in_a_group(at, grouping))]
        elif isinstance(node, Collective):
            return False
        if not isinstance(node, Apply | Cast) and any(rows & set(part.dims) for part in parts):
            return False
    return True


def _vanishes(weights: Node, grouping: Grouping) -> bool:
    """Whether they are 0 for a row that has no group, which then needs no product."""
    zeros: set[Node] = set()
    for node in _elementwise(weights):
        found = [arg in zeros for arg in node.args]
        if isinstance(node, Pick):
            is_zero = node.positions.get(grouping.dim) is grouping.position and not node.dtype.is_exponent
        elif _is_call(node, "*"):
            is_zero = any(found)
        else:
            is_zero = _is_mask(node, grouping) or (all(found) and (isinstance(node, Cast) or _is_call(node, "+", "-")))
        zeros |= {node} if is_zero else set()
    return weights in zeros
