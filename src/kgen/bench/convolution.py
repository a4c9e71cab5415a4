"""A convolution by cuDNN, in the kernel's own layout where that is channels first or channels last."""

from dataclasses import dataclass
from typing import Any

import torch

from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.products import affine, beneath_widening, factors
from kgen.model.graph import Node, Product


@dataclass(frozen=True)
class _Layout:
    """One tensor's dimensions, grouped as PyTorch's axes are."""

    outer: Dims
    channels: Dims
    spatial: Dims

    def order(self, channels_last: bool) -> Dims:
        return self.outer + (self.spatial + self.channels if channels_last else self.channels + self.spatial)

    def shape(self, eager: Eager) -> list[int]:
        """A 1-D tensor gets a height of 1, since PyTorch has channels last only from two dimensions up."""
        height = [1] * (len(self.spatial) == 1)
        return [eager.extent(self.outer), eager.extent(self.channels), *height, *eager.shape(self.spatial)]


def convolution(eager: Eager, node: Node, fuse: bool = False) -> Named | None:
    """With `fuse`, bias, a skip connection and ReLU go into cuDNN's own kernel."""
    if isinstance(node, Product) and node.windows:
        return _convolve(eager, node, None)
    # A clamp from 0, such as ReLU6, is a ReLU and then an upper limit.
    clamped = eager.operands(node, "clamp")
    limit = eager.number(clamped[2]) if clamped and eager.number(clamped[1]) == 0 else None
    found = affine(eager, node if limit is None else clamped[0]) if fuse else None
    wanted = ("conv", 1, "relu" if limit is None else None)
    if not found or (found.product.kind, found.alpha, found.activation) != wanted:
        return None
    channels = set(found.product.dims) & set(found.product.args[1].dims)
    biases = [term for _, term in found.addends if set(term.dims) <= channels]
    skips = [term for _, term in found.addends if set(term.dims) == set(found.product.dims)]
    if len(biases) != 1 or len(found.addends) != 1 + len(skips[:1]) or any(x != 1 for x, _ in found.addends):
        return None
    result = _convolve(eager, found.product, *map(eager.value, biases + skips[:1]))
    if limit is not None and limit < torch.finfo(result.tensor.dtype).max:
        result.tensor.clamp_(max=limit)
    return result


def _convolve(eager: Eager, node: Product, bias: Named | None, skip: Named | None = None) -> Named:
    a, b = factors(eager, node)
    made = eager.layout(node)
    image, taps, convolved = {
        "conv": (a.dims, b.dims, made),
        "conv_bwd_data": (made, b.dims, a.dims),
        "conv_bwd_weight": (a.dims, made, b.dims),
    }[node.kind]
    groups = tuple(dim for dim in image if dim in taps and dim in convolved)
    batch, ins, outs = (
        tuple(dim for dim in one if dim in other and dim not in groups)
        for one, other in ((image, convolved), (image, taps), (taps, convolved))
    )
    of_x = _Layout(batch, groups + ins, tuple(window.image for window in node.windows))
    of_w = _Layout(groups + outs, ins, tuple(window.tap for window in node.windows))
    of_y = _Layout(batch, groups + outs, tuple(window.convolved for window in node.windows))
    fastest = image[-1] if node.kind == "conv_bwd_data" else eager.laid_out(beneath_widening(node.args[0])).dims[-1]
    last = fastest not in of_x.spatial

    def given(value: Named, layout: _Layout) -> Any:
        return _viewed(value.aligned(layout.order(last)).reshape(-1), layout.shape(eager), last)

    def unread(shape: list[int]) -> Any:
        return _viewed(a.tensor.new_empty(shape).view(-1), shape, last)

    axes = [window.geometry for window in node.windows]
    stride, dilation, before, after = (
        [neutral] * (len(axes) == 1) + [getattr(axis, name)(eager.sizes) for axis in axes]
        for name, neutral in (("stride", 1), ("dilation", 1), ("pad_before", 0), ("pad_after", 0))
    )
    # cuDNN pads both sides alike. What one side has over the other is added to the image.
    pad = list(map(min, before, after))
    extra = [side - both for *sides, both in reversed(list(zip(before, after, pad, strict=True))) for side in sides]

    def padded(x: Any, sign: int = 1) -> Any:
        return torch.nn.functional.pad(x, [sign * side for side in extra]) if any(extra) else x

    window, count = (stride, pad, dilation, False, [0] * len(pad)), eager.extent(groups)
    backward = torch.ops.aten.convolution_backward
    eager.calls.append("cudnn_convolution_relu" if bias else node.kind)
    if bias:
        vector = bias.aligned(of_y.channels).expand(eager.shape(of_y.channels)).reshape(-1).to(a.tensor.dtype)
        x, w = padded(given(a, of_x)), given(b, of_w)
        fused = torch.cudnn_convolution_add_relu if skip else torch.cudnn_convolution_relu
        added = (given(skip, of_y).to(x.dtype), 1) if skip else ()
        result, layout = fused(x, w, *added, vector, stride, pad, dilation, count), of_y
    elif node.kind == "conv":
        result, layout = torch.convolution(padded(given(a, of_x)), given(b, of_w), None, *window, count), of_y
    elif node.kind == "conv_bwd_data":
        shape = of_x.shape(eager)
        shape[2:] = [n + i + j - 2 * both for n, i, j, both in zip(shape[2:], before, after, pad, strict=True)]
        dx = backward(given(a, of_y), unread(shape), given(b, of_w), None, *window, count, (True, False, False))[0]
        result, layout = padded(dx, -1), of_x
    else:
        operands = given(b, of_y), padded(given(a, of_x)), unread(of_w.shape(eager))
        result, layout = backward(*operands, None, *window, count, (False, True, False))[1], of_w
    dims = layout.order(channels_last=False)
    return Named(result.reshape(eager.shape(dims)), dims)


def _viewed(flat: Any, shape: list[int], channels_last: bool) -> Any:
    """PyTorch tells a layout from strides, so even axes of length 1 get the stride that it expects."""
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else flat.view(shape)
