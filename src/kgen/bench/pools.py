"""Windows: PyTorch's pools in the kernel's own layout, and views of the padded image for anything else."""

import math
from typing import Any

import torch
from torch.nn import functional

from kgen.bench.eager import Eager, Named
from kgen.model.graph import Node, Reduce, Unfold

_FILLS = {"max": -math.inf, "mean": 0, "sum": 0}


def pool(eager: Eager, node: Node) -> Named | None:
    if not isinstance(node, Reduce) or len(node.args) > 1:
        return None
    unfold, name = eager.simplified(node.args[0]), node.reduction.name
    if not isinstance(unfold, Unfold) or set(node.over) != {window.tap for window in unfold.windows}:
        return None
    taps, stride, dilation, before, after = _geometry(eager, unfold)
    rank, fill = len(taps), eager.number(unfold.args[1])
    if name not in _FILLS or rank > 3 or fill is None or not node.dtype.is_float:
        return None
    if name != "max" and (max(dilation) > 1 or (name == "sum" and rank == 1)):
        return None
    # A pool pads both sides alike, by at most half a window.
    is_slight = all(2 * pad <= count for pad, count in zip(before, taps, strict=True))
    pads_itself = before == after and is_slight and fill == _FILLS[name]
    call = f"{'max' if name == 'max' else 'avg'}_pool{rank}d"
    options: dict[str, Any] = (
        {"dilation": dilation} if name == "max" else {"divisor_override": 1} if name == "sum" else {}
    )

    def pooled(x: Any) -> Any:
        if not pads_itself and any(before + after):
            x = functional.pad(x, sum(zip(before[::-1], after[::-1], strict=True), ()), value=fill)
        return getattr(functional, call)(x, taps, stride, before if pads_itself else 0, **options)

    eager.calls.append(call)
    return eager.on_images(unfold.args[0], {window.image: window.convolved for window in unfold.windows}, pooled)


def windows(eager: Eager, node: Node) -> Named | None:
    if not isinstance(node, Unfold):
        return None
    x, fill = eager.value(node.args[0]), eager.value(node.args[1])
    dims = tuple(dict.fromkeys(x.dims + fill.dims))
    tensor, border = x.expanded(dims, eager), fill.aligned(dims)
    for window, taps, stride, dilation, before, after in zip(node.windows, *_geometry(eager, node), strict=True):
        axis = dims.index(window.image)
        if before or after:
            shape = list(tensor.shape)
            sides = [border.to(tensor.dtype).expand([*shape[:axis], n, *shape[axis + 1 :]]) for n in (before, after)]
            tensor = torch.cat((sides[0], tensor, sides[1]), axis)
        tensor = tensor.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        dims = (*dims[:axis], window.convolved, *dims[axis + 1 :], window.tap)
        border = border[..., None] if fill.dims else border
    eager.calls.append("unfold")
    return Named(tensor, dims)


def _geometry(eager: Eager, node: Unfold) -> list[list[int]]:
    """For each axis: the taps, the stride, the dilation, and the padding before and after."""
    parts = ("stride", "dilation", "pad_before", "pad_after")
    geometry = ([getattr(window.geometry, part)(eager.sizes) for window in node.windows] for part in parts)
    return [[eager.sizes[window.tap] for window in node.windows], *geometry]
