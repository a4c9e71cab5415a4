"""Finds the whole numbers and bools that depend on no input and have one value throughout.

A model that is given no positions counts them itself, and then masks by the documents that they show. There is just
one, and without that test its attention is a plain causal one.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.node import map_arg

from kgen.aten.lowering import FxNode, is_view
from kgen.aten.masks import is_whole
from kgen.aten.operators import row_of

_MOST_ELEMENTS = 1 << 18  # of a value that is worked out while compiling
_FULL = torch.ops.aten.full.default


def fold_uniform_values(graph: Any) -> None:
    known: dict[FxNode, Any] = {}
    uniform: set[FxNode] = set()
    for node in graph.nodes:
        if not (row_of(node.target) and is_whole(node) and all(x in known for x in node.all_input_nodes)):
            continue
        # A position outside, or a division by zero, is left to the kernels.
        with unset_fake_temporarily(), contextlib.suppress(RuntimeError, IndexError):
            like, inputs = node.meta["val"], node.all_input_nodes
            if torch.Tag.pointwise in node.target.tags and uniform.issuperset(inputs):
                value = _worked_out(node, {x: _corner(known[x]) for x in inputs})
            elif like.numel() <= _MOST_ELEMENTS:
                value = _worked_out(node, known)
            else:
                continue
            known[node] = value.expand(like.shape)
            if (value == _corner(value)).all():
                uniform.add(node)
                _fill(node, _corner(value).item())


def _corner(tensor: Any) -> Any:
    """Its first element, with as many axes, since those decide how types are promoted."""
    return tensor[(slice(1),) * tensor.ndim]


def _worked_out(node: FxNode, values: Mapping[FxNode, Any]) -> Any:
    args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **{**keywords, **({"device": "cpu"} if "device" in keywords else {})})


def _fill(node: FxNode, number: int) -> None:
    like = node.meta["val"]
    if node.all_input_nodes and not is_view(node) and like.is_contiguous():
        node.target, node.args = _FULL, (list(like.shape), number)
        node.kwargs = {"dtype": like.dtype, "device": like.device}
