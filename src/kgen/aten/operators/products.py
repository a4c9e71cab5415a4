"""Matmuls, convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

from kgen.aten.operators.rows import Rows
from kgen.aten.values import Axes, Names, Value, joined, number, require, spread, whole
from kgen.model import build
from kgen.model.build import apply
from kgen.model.graph import Dims, Geometry, Node, Window, shared_geometry
from kgen.symbolic import lift, var

ROWS = Rows()
Ints = Sequence[int]
_SHORT_SUM = 32  # beside a vector, it gains nothing from tensor cores, and as a reduction it can share a launch


def contracted(a: Node, b: Node, over: Dims) -> Node:
    return build.matmul(spread(a, over), spread(b, over), over) if over else apply("*", a, b)


def _added_up(x: Node, over: Dims) -> Node:
    """The gradients' `total` would multiply by the size of a dimension that `x` lacks, and sizes are not renamed."""
    return build.reduce("sum", spread(x, over), over) if over else x


@ROWS.of("mm.default bmm.default")
def _matmul(names: Names, a: Value, b: Value) -> Any:
    *batch, rows, summed = a.axes
    columns = names.apart(b.axes[-1], a.dims)
    right, axes = names.under(b, (*batch, summed, columns)), (*batch, rows, columns)
    if not (rows and columns) and names.size(summed) <= _SHORT_SUM:
        return Value(_added_up(apply("*", a.node, right), summed), axes)
    return Value(contracted(a.node, right, summed), axes)


@ROWS.of("addmm.default baddbmm.default")
def _linear(names: Names, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    def scaled(node: Node, factor: Any) -> Node:
        return node if factor == 1 else apply("*", node, number(factor, names.dtype))

    product: Any = _matmul(names, a, b)
    node = scaled(product.node, alpha)
    return Value(apply("+", node, scaled(names.under(bias, product.axes), beta)) if beta else node, product.axes)


@ROWS.of("_grouped_mm")
def _grouped_matmul(
    names: Names, a: Value, b: Value, offs: Value | None = None, bias: Value | None = None, out_dtype: Any = None
) -> Value:
    require(offs and not bias and (len(a.axes), len(b.axes)) == (2, 3), "groups that are not of rows")
    assert offs
    row, group, summed = names.single(a.axes[0]), names.dim(names.size(offs.dims)), a.axes[1]
    columns = names.apart(b.axes[2], a.dims)
    ends = spread(names.under(offs, ((group,),)), (group,))
    weights = spread(names.under(b, ((group,), summed, columns)), (group,))
    picked = build.pick(weights, {group: build.segment(ends, group, row)})
    return names.without_units(contracted(names.under(a, ((row,), summed)), picked, summed), ((row,), columns))


def _each(setting: Ints, rank: int) -> Ints:
    return list(setting) * rank if len(setting) == 1 else setting


def _windows(names: Names, roles: Sequence[Dims], stride: Ints, pad: Ints, dilation: Ints) -> tuple[Window, ...]:
    """`roles` are the dimensions of the image, of the taps and of the convolved."""
    windows, settings = [], [_each(setting, len(roles[0])) for setting in (stride, dilation, pad)]
    for axis, (image, tap, convolved) in enumerate(zip(*roles, strict=True)):
        step, gap, before = (setting[axis] for setting in settings)
        # With `ceil_mode`, a pool's last window may pass the padding.
        reach = (names.sizes[convolved] - 1) * step + (names.sizes[tap] - 1) * gap + 1
        after = max(before, reach - before - names.sizes[image])
        parts = zip(vars(shared_geometry(axis)).values(), (step, gap, before, after), strict=True)
        fixed = {f"{shared.name}={setting}": lift(setting) for shared, setting in parts}
        windows.append(window := Window(image, tap, convolved, Geometry(*map(var, fixed))))
        names.geometry |= fixed
        extent = window.convolved_extent(names.sizes | {name: value.value for name, value in fixed.items()})
        require(extent == names.sizes[convolved], "a last window that is left out")
    return tuple(windows)


def _singles(dims: Dims) -> Axes:
    return tuple((dim,) for dim in dims)


def _grouped(names: Names, x: Value, groups: int) -> tuple[Node, Dims, Dims, Dims, Dims]:
    """An image, with the dimensions of its batch, its groups, the channels of one, and its spatial axes."""
    spatial = tuple(map(names.single, x.axes[2:]))
    node = spread(names.under(x, (*x.axes[:2], *_singles(spatial))), spatial)
    channels = names.size(x.axes[1])
    split = names.reshaped(Value(node, (x.axes[1],)), (groups, channels // groups))
    group, channel = split.axes
    return spread(split.node, x.axes[0] + group + channel), x.axes[0], group, channel, spatial


def _convolve(names: Names, x: Value, f: Value, shape: Ints, groups: int, back: bool, *geometry: Ints) -> Value:
    """`back` makes it the gradient of a convolution's image, which PyTorch also calls a transposed convolution."""
    node, batch, group, summed, given = _grouped(names, x, groups)
    kept, made = names.axis(shape[1] // groups), tuple(map(names.dim, shape[2:]))
    taps = tuple(map(names.dim, names.shape(f)[2:]))
    axes = (*((group + summed, kept) if back else (group + kept, summed)), *_singles(taps))
    windows = _windows(names, (made, taps, given) if back else (given, taps, made), *geometry)
    kind, weights = "conv_bwd_data" if back else "conv", spread(names.under(f, axes), joined(axes))
    product = build.product(kind, node, weights, batch + group + kept + made, summed, windows)
    return names.without_units(product, (batch, group + kept, *_singles(made)))


@ROWS.of("convolution")
def _convolution(
    names: Names, x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int,
) -> Value:  # fmt: skip
    require(len(x.axes) == len(weight.axes) and min(padding) >= 0, "no batch, or negative padding")
    y = _convolve(names, x, weight, names.result.shape, groups, transposed, stride, padding, dilation)
    return Value(apply("+", y.node, names.under(bias, y.axes[1:2])), y.axes) if bias else y


@ROWS.of("convolution_backward")
def _convolution_gradients(
    names: Names, dy: Value, x: Value, weight: Value, bias_sizes: Any, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int, output_mask: Sequence[bool],
) -> list[Value]:  # fmt: skip
    of_image = _convolve(names, dy, weight, names.shape(x), groups, not transposed, stride, padding, dilation)
    of_bias = Value(_added_up(dy.node, dy.axes[0] + joined(dy.axes[2:])), dy.axes[1:2])
    x, dy = (dy, x) if transposed else (x, dy)
    node, batch, group, kept, convolved = _grouped(names, dy, groups)
    _, channels, *extents = names.shape(weight)
    channel, taps = names.axis(channels), tuple(map(names.dim, extents))
    image = tuple(map(names.dim, names.shape(x)[2:]))
    axes = (batch, group + channel, *_singles(image))
    windows = _windows(names, (image, taps, convolved), stride, padding, dilation)
    pixels = spread(names.under(x, axes), joined(axes))
    product = build.product("conv_bwd_weight", pixels, node, group + kept + channel + taps, batch, windows)
    return [of_image, names.without_units(product, (group + kept, channel, *_singles(taps))), of_bias]


def _pooled(names: Names, function: str, x: Value, shape: Ints, extents: Ints, *geometry: Ints) -> Value:
    require(names.dtype.is_float, "integers")
    image, made = tuple(map(names.single, x.axes[-2:])), tuple(map(names.dim, shape[-2:]))
    taps = tuple(map(names.dim, _each(extents, 2)))
    node = spread(names.under(x, (*x.axes[:-2], *_singles(image))), image)
    fill = build.cast(number(-math.inf if function == "max" else 0, names.dtype), names.dtype)
    unfolded = build.unfold(node, fill, _windows(names, (image, taps, made), *geometry))
    return names.without_units(build.reduce(function, unfolded, taps), (*x.axes[:-2], *_singles(made)))


@ROWS.of("max_pool2d_with_indices")
def _max_pool(
    names: Names, x: Value, kernel_size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> list[Value]:  # fmt: skip
    return [_pooled(names, "max", x, names.result[0].shape, kernel_size, stride or kernel_size, padding, dilation)]


@ROWS.of("avg_pool2d")
def _mean_pool(
    names: Names, x: Value, kernel_size: Ints, stride: Ints = (), padding: Ints = (0,), ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    shape, stride = names.result.shape, stride or kernel_size
    if not divisor_override and not ceil_mode and (count_include_pad or not any(padding)):
        return _pooled(names, "mean", x, shape, kernel_size, stride, padding, (1,))
    total = _pooled(names, "sum", x, shape, kernel_size, stride, padding, (1,))
    counts = []
    settings = (_each(setting, 2) for setting in (kernel_size, stride, padding))
    for axis, size, taps, step, pad in zip(total.axes[-2:], names.shape(x)[-2:], *settings, strict=True):
        start, counted = whole("-", whole("*", names.index(axis), step), pad), pad if count_include_pad else 0
        counts.append(apply("-", whole("min", whole("+", start, taps), size + counted), whole("max", start, -counted)))
    divisor = build.literal(divisor_override) if divisor_override else apply("*", *counts)
    return Value(apply("/", total.node, build.cast(divisor, total.node.dtype)), total.axes)
