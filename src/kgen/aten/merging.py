"""Gives one name to dimensions that were only renamed into each other, since work fuses under common names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kgen.model.graph import Collective, Concat, Dims, Index, Node, Pick, Product, Unfold, rewrite, walk

_RUNS_OF_NAMES = ("dims", "over", "picked", "parts")  # fields of nodes


def merged_names(roots: Sequence[Node], layouts: Iterable[Dims], ties: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A new name for each dimension. Two that are tied share one, unless some node or layout has them both."""
    spaces = list(dict.fromkeys([*map(_space, walk(roots)), *layouts]))
    groups = {dim: frozenset([dim]) for space in spaces for dim in space}
    for one, other in ties:
        if one in groups and other in groups and groups[one] != groups[other]:
            both = groups[one] | groups[other]
            if all(len(both.intersection(space)) < 2 for space in spaces):
                groups |= dict.fromkeys(both, both)
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups.values()))}
    return {dim: f"d{numbers[group]}" for dim, group in groups.items()}


def _space(node: Node) -> Dims:
    """The dimensions that a node must tell apart."""
    is_wide = isinstance(node, Collective | Concat | Unfold)
    return (*(dim for arg in node.args if is_wide for dim in arg.dims), *node.dims)


def renamed(roots: Sequence[Node], names: Mapping[str, str]) -> tuple[Node, ...]:
    def rule(node: Node) -> Node:
        fields = vars(node)
        new: dict[str, Any] = {x: tuple(map(names.get, fields[x])) for x in _RUNS_OF_NAMES if x in fields}
        if "to" in fields:
            new["to"] = names[fields["to"]]
        if isinstance(node, Product | Unfold):
            new["windows"] = tuple(
                replace(w, image=names[w.image], tap=names[w.tap], convolved=names[w.convolved]) for w in node.windows
            )
        node = replace(node, **new)
        if not isinstance(node, Pick):
            return node
        moved = {dim: at for dim, at in node.positions.items() if not (isinstance(at, Index) and at.dims == (dim,))}
        return replace(node, args=(node.args[0], *moved.values()), picked=tuple(moved)) if moved else node.args[0]

    return rewrite(roots, rule)
