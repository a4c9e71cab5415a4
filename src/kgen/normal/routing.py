"""Rewrites the products whose rows choose their groups, so that they work on rows that are sorted by group.

A sorted value keeps its dimensions: its rows only count through them in another order. Work that treats each row
alone stays in that order, and so products that share a choice share one sort. The rest picks its rows back.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from kgen.model import build
from kgen.model.graph import Apply, Cast, Collective, Index, Node, Pick, Product, Reduce, walk
from kgen.model.program import Program
from kgen.normal.grouping import Grouping, grouping_of
from kgen.normal.outline import storable
from kgen.symbolic import Values


def with_rows_sorted(program: Program, sizes: Values) -> Program:
    passed: set[Node] = set()
    while product := next((x for x in program.products if x not in passed and _choice(program, x, sizes)), None):
        passed.add(product)
        program = _Sorter(program, sizes, product).program()
    return program


def _choice(program: Program, product: Product, sizes: Values) -> Grouping | None:
    """Pages of a cache are picked in the same way, but rows do not share them, and attention has engines of its own."""
    grouping = grouping_of(product, sizes)
    if not grouping or grouping.is_sorted:
        return None
    softmaxes = (x for x in program.nodes if isinstance(x, Reduce) and x.reduction.name == "softmax")
    for softmax in (x for x in softmaxes if set(x.over) & set(grouping.position.dims)):
        scores = _sources(softmax)
        if product in scores or (softmax in _sources(product) and any(isinstance(x, Product) for x in scores)):
            return None
    return grouping


def _sources(node: Node) -> list[Node]:
    """What reaches it element by element."""
    return walk(node.args, stop=lambda x: not _is_elementwise(x))


class _Sorter:
    """For all the products that share one's choice."""

    def __init__(self, program: Program, sizes: Values, first: Product) -> None:
        choices = {x: choice for x in program.products if (choice := _choice(program, x, sizes))}
        self._source, self._sizes, self._position = program, sizes, choices[first].position
        self._dim, self._rows = choices[first].dim, self._position.dims
        self._products = {x: g for x, g in choices.items() if (g.position, g.dim) == (self._position, self._dim)}
        self._sources, self._places = (
            {dim: build.sort(self._position, self._dim, gives, dim) for dim in self._rows}
            for gives in ("sources", "places")
        )
        *outer, last = self._rows
        self._group = build.segment(build.sort(self._position, self._dim, "ends"), self._dim, last, tuple(outer))
        self._plain: dict[Node, Node] = {}  # each value, with its rows in their own order
        self._sorted: dict[Node, Node] = {}  # those that are worked out from the sorted products
        self._bytes: dict[Node, float] = {}  # the fewest through which each of those can go back to its own order

    def program(self) -> Program:
        for node in self._source.nodes:
            self._plain[node] = replace(node, args=tuple(self._plain[arg] for arg in node.args))
            if node in self._products:
                self._add_product(node)
            elif self._is_rowwise(node) and any(arg in self._sorted for arg in node.args):
                self._add_follower(node)
        named = [(node, label) for node, label in self._source.labels.items() if node in self._plain]
        labels = {new[node]: label for new in (self._plain, self._sorted) for node, label in named if node in new}
        return replace(self._source, results=tuple(self._plain[x] for x in self._source.results), labels=labels)

    def _is_rowwise(self, node: Node) -> bool:
        mixed = node.picked if isinstance(node, Pick) else node.over if isinstance(node, Reduce) else self._rows
        return isinstance(node, Apply | Cast) or not set(mixed) & set(self._rows)

    def _add_product(self, node: Node) -> None:
        assert isinstance(node, Product)
        # A row with no group has another position once it is sorted, which only a whole mask cannot tell.
        grouping = self._products[node]
        tests = dict(zip(grouping.tests(self._position), grouping.tests(self._group), strict=True))
        args = tuple(
            self._in_order(x, tests if grouping.weights in (None, at) else {}) for at, x in enumerate(node.args)
        )
        if grouping.weights is None:
            self._plain[node] = replace(node, args=args)
            return
        # Rows that are summed, as a token's experts may be, meet only once they are back in their own order.
        summed = tuple(dim for dim in node.over if dim in self._rows)
        over = tuple(dim for dim in node.over if dim not in summed)
        product = replace(node, args=args, dims=(*summed, *node.dims), over=over)
        back = self._back(product)
        self._plain[node] = build.reduce("sum", back, summed) if summed else back
        if not summed:
            self._sorted[node], self._bytes[node] = product, self._size(node)

    def _add_follower(self, node: Node) -> None:
        self._sorted[node] = self._rebuilt(node, [self._in_order(arg, {}) for arg in node.args])
        self._bytes[node] = sum(self._bytes.get(arg, 0) for arg in set(node.args))
        # Another product's epilogue is a better place for the work that it has a part in.
        others = walk((arg for arg in node.args if arg not in self._sorted), stop=lambda x: not _is_elementwise(x))
        is_own = not any(isinstance(x, Product) for x in others)
        if is_own and not node.dtype.is_packed and self._size(node) <= self._bytes[node]:
            self._plain[node] = replace(self._back(self._sorted[node]), dims=node.dims)
            self._bytes[node] = self._size(node)
        elif not is_own:
            self._bytes[node] = 0

    def _back(self, node: Node) -> Node:
        return replace(build.pick(node, self._places), dims=node.dims)

    def _size(self, node: Node) -> float:
        return math.prod(self._sizes[dim] for dim in node.dims) * node.dtype.bytes

    def _rebuilt(self, node: Node, args: list[Node]) -> Node:
        """A value that had only some of the rows' dimensions has them all once it is sorted."""
        missing = (dim for dim in self._rows if dim not in node.dims)
        return replace(node, args=tuple(args), dims=args[0].dims if isinstance(node, Cast) else (*node.dims, *missing))

    def _in_order(self, root: Node, tests: Mapping[Node, Node]) -> Node:
        """A value with its rows sorted. What is only read is gathered as it is read, and `tests` are replaced."""
        found: dict[Node, Node] = {}

        def is_given(node: Node) -> bool:
            return node in self._sorted or node in tests or not set(node.dims) & set(self._rows)

        def is_stored(node: Node) -> bool:
            parts = walk([node], stop=lambda x: is_given(x) or not _is_elementwise(x))
            is_worked_out = any(isinstance(x, Collective) and not is_given(x) for x in parts)
            return is_worked_out and storable(node) is node and not any(x in tests for x in parts)

        for node in walk([root], stop=lambda x: is_given(x) or isinstance(x, Collective) or is_stored(x)):
            if is_given(node):
                found[node] = tests.get(node) or self._sorted.get(node) or self._plain[node]
            elif isinstance(node, Index) and len(node.dims) == 1:
                found[node] = build.cast(self._sources[node.dims[0]], node.dtype)
            elif isinstance(node, Pick):
                found[node] = self._pick_in_order(node, found)
            elif _is_elementwise(node) and not is_stored(node):
                found[node] = self._rebuilt(node, [found[arg] for arg in node.args])
            else:
                found[node] = build.pick(self._plain[node], self._sources)
        return found[root]

    def _pick_in_order(self, node: Pick, found: dict[Node, Node]) -> Node:
        positions = {
            dim: self._group if (dim, at) == (self._dim, self._position) else found[at]
            for dim, at in node.positions.items()
        }
        return build.pick(self._plain[node.args[0]], self._sources | positions)


def _is_elementwise(node: Node) -> bool:
    return isinstance(node, Apply | Cast)
