"""Gives each attention its own copy of the arithmetic on positions that makes its mask.

A model makes its mask once, for all layers. Stored, it would be read for every score. As an expression it costs
nothing in a tile that it leaves empty or full.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from kgen.aten.lowering import FxNode, is_plain, maker
from kgen.aten.operators import COLLECTIVE_ROWS, attention, row_of

_MOST_COPIED = 40
_IS_COPY = "kgen_mask"
_LOOK_UPS = (torch.ops.aten.embedding.default, torch.ops.aten.index.Tensor)


def repeat_masks(graph: Any) -> None:
    for node, mask, sources in list(_masks(graph)):
        copies: dict[FxNode, FxNode] = {}
        with graph.inserting_before(node):
            for source in sorted(sources):
                copies[source] = graph.node_copy(source, lambda x, copies=copies: copies.get(x, x))
                copies[source].meta[_IS_COPY] = True
        node.replace_input_with(mask, copies[mask])


def is_in_mask(node: FxNode) -> bool:
    return _IS_COPY in node.meta


def is_whole(node: FxNode) -> bool:
    """Whether it gives whole numbers or bools."""
    value = node.meta.get("val")
    return is_plain(value, getattr(value, "device", None)) and not value.is_floating_point()


def never_save_masks(joint: Any) -> None:
    """The backward pass then has the arithmetic too."""
    for _, _, sources in _masks(joint):
        for source in sources:
            source.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def shared_biases(graph: Any) -> set[FxNode]:
    """Those that several layers take from one table. Each is stored anyway, so the first layer should read it."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.kgen.attention.default)
    counts = Counter(x for node in calls if node.args[3] is not None for x in _look_ups(node.args[3]))
    return {node for node, count in counts.items() if count > 1}


def _look_ups(bias: FxNode) -> set[FxNode]:
    """Those that it follows from element by element."""
    seen, pending = set[FxNode](), [bias]
    while pending and len(seen) <= _MOST_COPIED:
        if (node := maker(pending.pop())) not in seen and row_of(node.target) and not is_whole(node):
            seen.add(node)
            pending += node.all_input_nodes if torch.Tag.pointwise in node.target.tags else []
    return {node for node in seen if node.target in _LOOK_UPS}


def _masks(graph: Any) -> Iterator[tuple[FxNode, FxNode, set[FxNode]]]:
    for node in (x for x in graph.nodes if row_of(x.target) in attention.ROWS.values()):
        # A bias may have a mask put on it first.
        choices = (x for x in node.all_input_nodes if x.target is torch.ops.aten.where.self and not is_whole(x))
        for reader in (node, *(x for x in choices if len(x.users) == 1)):
            for mask in reader.all_input_nodes:
                if 0 < len(sources := _sources(mask)) <= _MOST_COPIED:
                    yield reader, mask, sources


def _sources(mask: FxNode) -> set[FxNode]:
    """The operators that give whole numbers or bools, element by element, on the way to it."""
    found, pending = set[FxNode](), [mask]
    while pending and len(found) <= _MOST_COPIED:
        node = pending.pop()
        row = row_of(node.target)
        if row and row not in COLLECTIVE_ROWS and is_whole(node) and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
