"""Rewrites a kernel's graph into what regions are cut from: elementwise work, picks and collectives."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kgen.model import build
from kgen.model.build import apply, cast, extent, index, inside
from kgen.model.graph import (
    Apply,
    Cast,
    Collective,
    Concat,
    Const,
    Index,
    Load,
    Node,
    Pick,
    Product,
    Reduce,
    Segment,
    Unfold,
    rewrite,
    walk,
)
from kgen.model.program import Program
from kgen.normal.grouping import grouping_of
from kgen.normal.precision import narrowed_operands, scaled_operands
from kgen.normal.repeats import repeating
from kgen.normal.routing import with_rows_sorted
from kgen.symbolic import Values, total, var
from kgen.tables.dtypes import S32, S64

# A larger value is stored, and then picked. Picks of picks would otherwise copy it exponentially often.
_MOST_COPIED_NODES = 120


def expansions(program: Program, sizes: Values) -> list[Program]:
    """A pick of a product or a reduction reads its stored result. In a second form it computes only what it picks.

    Likewise a sum of scaled products is as it was written, or else one product; scores are shared, or repeated; and
    rows that choose their weights are taken as they come, or sorted.
    """
    lowered = _rewritten(program, lambda node: _LOWERINGS[type(node)](node) if type(node) in _LOWERINGS else node)
    grouping = {x.position for product in lowered.products if (x := grouping_of(product, sizes))}
    kept = {(x.over, x.to) for x in walk(grouping) if isinstance(x, Segment)}
    lowered = _rewritten(lowered, lambda x: searched(x) if isinstance(x, Segment) and (x.over, x.to) not in kept else x)
    forms = [_rewritten(lowered, _Picker(program, sizes, enters).rule) for enters in (False, True)]
    forms += [_rewritten(form, scaled_operands) for form in forms]
    forms += [with_rows_sorted(form, sizes) for form in _distinct(forms)]
    forms = [_rewritten(form, narrowed_operands) for form in _distinct(forms)]
    return _distinct([*forms, *(_rewritten(form, repeating(sizes, x)) for form in forms for x in (False, True))])


def _distinct(forms: list[Program]) -> list[Program]:
    return list({form.results: form for form in forms}.values())


def _rewritten(program: Program, rule: Callable[[Node], Node]) -> Program:
    named = [node for node in program.nodes if node in program.labels]
    nodes, count = rewrite([*program.results, *named], rule), len(program.results)
    labels = {new: program.labels[old] for old, new in zip(named, nodes[count:], strict=True)}
    return program if nodes[:count] == program.results else replace(program, results=nodes[:count], labels=labels)


def _where(tests: list[Node], x: Node, otherwise: Node) -> Node:
    return cast(apply("where", functools.reduce(functools.partial(apply, "and"), tests), x, otherwise), x.dtype)


def _concat(node: Concat) -> Node:
    at, result = index(node.to), None
    for place, (arg, part) in reversed(list(enumerate(zip(node.args, node.parts, strict=True)))):
        start, end = (extent(total(map(var, node.parts[:count]))) for count in (place, place + 1))
        value = build.pick(arg, {part: apply("-", at, start) if place else at})
        result = _where([apply("<", at, end)], value, result) if result else value
    assert result
    return result


def _unfold(node: Unfold) -> Node:
    x, fill = node.args
    positions = {}
    for window in node.windows:
        axis = window.geometry
        start = apply("-", apply("*", index(window.convolved), extent(axis.stride)), extent(axis.pad_before))
        positions[window.image] = apply("+", start, apply("*", index(window.tap), extent(axis.dilation)))
    value = build.pick(x, positions)
    if isinstance(zero := walk([fill])[0], Const) and zero.value == 0 and fill in (zero, cast(zero, fill.dtype)):
        return value
    return _where([test for dim, position in positions.items() for test in inside(position, dim)], value, fill)


def searched(node: Segment) -> Node:
    """As a reduction. An end below an earlier one is never the first to lie beyond a position, so it needs no care."""
    count, rows = extent(var(node.over[0]), S32), index(*node.outer, node.to)
    candidates = apply("where", apply(">", node.args[0], rows), index(*node.over, dtype=S32), count)
    return cast(apply("min", build.reduce("min", candidates, node.over), count), S64)


_LOWERINGS: dict[type, Callable[[Any], Node]] = {Concat: _concat, Unfold: _unfold}


class _Picker:
    """Moves picks towards the loads. One that is left on another value has that value stored."""

    def __init__(self, program: Program, sizes: Values, enters_collectives: bool) -> None:
        self._derived, self._sizes, self._enters_collectives = program.derived, sizes, enters_collectives
        self._moved: dict[tuple[Any, ...], Node] = {}

    def rule(self, node: Node) -> Node:
        return self._pick(node.args[0], node.positions) if isinstance(node, Pick) else node

    def _pick(self, x: Node, positions: Mapping[str, Node]) -> Node:
        whole = build.pick(x, positions)
        has_zero = not any(arg.dtype.is_exponent for arg in x.args)
        if isinstance(x, Cast) and has_zero and (x.dtype.holds(x.args[0].dtype) or x.dtype.is_packed):
            return cast(self._pick(x.args[0], positions), x.dtype, x.wraps)  # it makes 0 of 0
        if not isinstance(whole, Pick) or whole is x or isinstance(x, Load) or not self._pays(whole):
            return whole
        moved = self._at(x, whole.positions)
        # A position that a pick hands on to its own source is tested there.
        handed = set(x.args[0].dims) - set(x.picked) if isinstance(x, Pick) else set()
        unsure = {dim: at for dim, at in whole.positions.items() if dim not in handed and not self._is_inside(at, dim)}
        tests = [test for dim, at in unsure.items() for test in inside(at, dim)]
        return _where(tests, moved, build.literal(0)) if tests else moved

    def _pays(self, pick: Pick) -> bool:
        x = pick.args[0]
        varying = walk([x], stop=lambda node: not set(node.dims) & set(pick.picked))
        if len(varying) > _MOST_COPIED_NODES and not x.dtype.is_packed:
            return False
        if not any(isinstance(node, Collective) and set(node.dims) & set(pick.picked) for node in varying):
            return True
        smaller = math.prod(self._sizes[dim] for dim in pick.dims) < math.prod(self._sizes[dim] for dim in x.dims)
        return isinstance(x, Pick) or (self._enters_collectives and smaller and _can_enter(x, pick.positions))

    def _is_inside(self, position: Node, dim: str) -> bool:
        """At any sizes."""

        def size(name: str) -> Any:
            follows = self._derived.get(name, var(name))
            return self._derived.get(follows.name, follows)

        if isinstance(position, Const):
            return bool(size(dim).is_const and 0 <= position.value < size(dim).value)
        return isinstance(position, Index) and bool(size(position.dims[0]) == size(dim))

    def _at(self, x: Node, everywhere: Mapping[str, Node]) -> Node:
        """Where a position is outside, the value is anything."""
        positions = {dim: everywhere[dim] for dim in x.dims if dim in everywhere}
        if not positions:
            return x
        if (key := (x, *positions.items())) in self._moved:
            return self._moved[key]
        moved = build.pick(x, positions)
        if isinstance(x, Index):
            moved = cast(positions[x.dims[0]], x.dtype)
        elif isinstance(x, Pick):
            inner = {dim: self._at(position, positions) for dim, position in x.positions.items()}
            moved = self._pick(x.args[0], positions | inner)
        elif _can_enter(x, positions):
            moved = _as_sum(replace(x, dims=moved.dims, args=tuple([self._at(arg, positions) for arg in x.args])))
        return self._moved.setdefault(key, moved)


def _can_enter(x: Node, positions: Mapping[str, Node]) -> bool:
    if isinstance(x, Reduce) or (isinstance(x, Product) and not x.windows):
        return not set(x.over) & {*positions, *(dim for position in positions.values() for dim in position.dims)}
    return isinstance(x, Apply | Cast)


def _as_sum(node: Node) -> Node:
    """A matmul whose operands have come to share all their dimensions uses each element once."""
    if not isinstance(node, Product) or set(node.args[0].dims) != set(node.args[1].dims):
        return node
    return build.reduce("sum", apply("*", *(cast(arg, node.dtype) for arg in node.args)), node.over)
