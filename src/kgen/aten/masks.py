"""Gives each attention its own copy of the arithmetic on positions that makes its mask.

A model makes its mask once, for all layers. Stored, it would be read for every score. As an expression it costs
nothing in a tile that it leaves empty or full.
"""

from typing import Any

from kgen.aten.lowering import FxNode, is_plain
from kgen.aten.operators import COLLECTIVE_ROWS, attention, row_of

_MOST_COPIED = 40


def repeat_masks(graph: Any) -> None:
    for node in [x for x in graph.nodes if row_of(x.target) in attention.ROWS.values()]:
        for mask in node.all_input_nodes:
            if len(sources := _sources(mask)) > _MOST_COPIED:
                continue
            copies: dict[FxNode, FxNode] = {}
            with graph.inserting_before(node):
                for source in sorted(sources):
                    copies[source] = graph.node_copy(source, lambda x, copies=copies: copies.get(x, x))
            node.replace_input_with(mask, copies.get(mask, mask))


def _sources(mask: FxNode) -> set[FxNode]:
    """The operators that give whole numbers or bools, element by element, on the way to it."""
    found, pending = set[FxNode](), [mask]
    while pending and len(found) <= _MOST_COPIED:
        node = pending.pop()
        row, value = row_of(node.target), node.meta.get("val")
        is_whole = is_plain(value, getattr(value, "device", None)) and not value.is_floating_point()
        if row and row not in COLLECTIVE_ROWS and is_whole and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
