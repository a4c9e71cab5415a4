"""Chooses the layouts of the values that only kernels see."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from kgen.aten.lowering import FxNode, is_view, results_of

_CONVOLUTION, _PERMUTE = torch.ops.aten.convolution.default, torch.ops.aten.permute.default


def put_channels_last(operators: Collection[FxNode]) -> None:
    """In what convolutions read and give, and in what is worked out from that: TMA reads only such images in place.

    `operators` are those that kernels will run, in order. This changes the strides that the graph has on record.
    """
    images: set[FxNode] = set()
    for node in operators:
        for result in results_of(node):
            rank = result.meta["val"].ndim
            follows = any(x in images and x.meta["val"].ndim == rank for x in node.all_input_nodes)
            is_read = any(user.target is _CONVOLUTION and user.args[0] is result for user in result.users)
            if follows or is_read or node.target is _CONVOLUTION:
                images.add(result)
    for image in images:
        tensor = image.meta["val"]
        if tensor.stride(1) > 1 and _is_private(image, operators):
            _restride(image, tensor.new_empty_strided(tensor.shape, _channels_last(tensor.shape)))


def _channels_last(shape: Sequence[int]) -> list[int]:
    strides = [math.prod(shape[place + 1 :]) * shape[1] for place in range(2, len(shape))]
    return [math.prod(shape[1:]), 1, *strides]


def _is_private(node: FxNode, operators: Collection[FxNode]) -> bool:
    """Of views, only a permutation can be made of any strides."""
    return all(_is_private(x, operators) if x.target is _PERMUTE else x in operators for x in node.users)


def _restride(node: FxNode, tensor: Any) -> None:
    node.meta["val"] = tensor
    for view in filter(is_view, node.users):
        _restride(view, tensor.permute(view.args[1]))
