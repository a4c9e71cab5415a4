"""The reference for matmul and convolution."""

import itertools
import math
from typing import Any

from kgen.check.bounds import (
    EXACT_SUM_LIMIT,
    Dims,
    Slack,
    Value,
    align_axes,
    is_small_whole,
    summation_slack,
    typical_size,
)
from kgen.check.masks import any_true
from kgen.model.graph import Product, uncast
from kgen.symbolic import Values
from kgen.tables.dtypes import F32, TF32
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

_FP8_ROUNDOFF = 2.0**-10  # under `math fp8`: 14 bits, truncated, relative to a partial sum of up to 128 terms


def product(
    xp: Any, node: Product, a: Value, b: Value, sizes: Values, math_modes: frozenset[str], whole: bool
) -> Value:
    """`whole` says that the data are small whole numbers, so that the answer may be exact."""

    def multiply(left: Array, right: Array) -> Array:
        if node.windows:
            return _convolve(xp, node, left, a.dims, right, b.dims, sizes)
        return _contract(xp, left, a.dims, right, b.dims, node.dims)

    exact = multiply(a.exact, b.exact)
    slack = None
    if node.dtype.is_float:
        magnitudes = multiply(xp.abs(a.exact), xp.abs(b.exact))
        if not (whole and is_small_whole(xp, a) and is_small_whole(xp, b)) or any_true(magnitudes >= EXACT_SUM_LIMIT):
            slack = _rounding_slack(xp, node, exact, magnitudes, sizes, math_modes)
    else:
        exact = round_to(xp, exact, node.dtype, wraps=True)
    for operand, other, flipped in ((a, b, False), (b, a, True)):
        if operand.slack:
            errors = xp.broadcast_to(operand.slack.worst, operand.exact.shape)
            order = slice(None, None, -1 if flipped else 1)
            worst = multiply(*(errors, xp.abs(other.exact))[order])
            slack = (
                Slack(
                    worst,
                    xp.minimum(worst, 4 * xp.sqrt(multiply(*(errors * errors, other.exact * other.exact)[order]))),
                )
                + slack
            )
    return Value(exact, node.dims, slack)


def _rounding_slack(
    xp: Any, node: Product, exact: Array, magnitudes: Array, sizes: Values, math_modes: frozenset[str]
) -> Slack:
    terms = node.terms(sizes)
    widest = max(uncast(arg).dtype.bits for arg in node.args)
    as_tf32 = "tf32" in math_modes and node.dtype == F32
    slack = summation_slack(xp, exact, magnitudes, terms, node.dtype.roundoff, truncates=widest < 32 or as_tf32)
    coarse = _FP8_ROUNDOFF if "fp8" in math_modes and widest == 8 else TF32.roundoff if as_tf32 else 0
    if coarse:
        slack += Slack(magnitudes * 2.01, typical_size(xp, exact, magnitudes, terms) * 2.01) * coarse
    return slack


def _contract(xp: Any, a: Array, a_dims: Dims, b: Array, b_dims: Dims, dims: Dims) -> Array:
    extents = dict(zip(a_dims, a.shape, strict=True)) | dict(zip(b_dims, b.shape, strict=True))
    batch = tuple(dim for dim in dims if dim in a_dims and dim in b_dims)
    rows = tuple(dim for dim in dims if dim not in b_dims)
    columns = tuple(dim for dim in dims if dim not in a_dims)
    summed = tuple(dim for dim in a_dims if dim not in dims)

    def matrices(array: Array, own: Dims, *groups: Dims) -> Array:
        shape = [math.prod(extents[dim] for dim in group) for group in groups]
        return align_axes(array, own, sum(groups, ())).reshape(shape)

    try:
        result = xp.matmul(matrices(a, a_dims, batch, rows, summed), matrices(b, b_dims, batch, summed, columns))
    except RuntimeError as error:
        if "CUBLAS_STATUS_ALLOC_FAILED" in str(error):
            raise MemoryError from error
        raise
    order = batch + rows + columns
    return align_axes(result.reshape([extents[dim] for dim in order]), order, dims)


def _convolve(xp: Any, node: Product, a: Array, a_dims: Dims, b: Array, b_dims: Dims, sizes: Values) -> Array:
    """One contraction for each tap, between the pixels that it joins."""
    extents = {**sizes, **dict(zip(a_dims, a.shape, strict=True)), **dict(zip(b_dims, b.shape, strict=True))}
    result = xp.zeros([extents[dim] for dim in node.dims])
    # Within a tap, an image's pixels pair off with the convolved ones, so both go by one name.
    shared_name = {window.image: window.convolved for window in node.windows}
    taps = [window.tap for window in node.windows]

    def names(dims: Dims) -> Dims:
        return tuple(shared_name.get(dim, dim) for dim in dims if dim not in taps)

    for position in itertools.product(*(range(sizes[tap]) for tap in taps)):
        picks: dict[str, int | slice] = {}
        for window, tap in zip(node.windows, position, strict=True):
            axis = window.geometry
            stride, shift = axis.stride(sizes), tap * axis.dilation(sizes) - axis.pad_before(sizes)
            first = max(0, -(shift // stride))
            count = max(0, min(sizes[window.convolved], (sizes[window.image] - 1 - shift) // stride + 1) - first)
            picks[window.tap], picks[window.convolved] = tap, slice(first, first + count)
            picks[window.image] = slice(first * stride + shift, (first + count) * stride + shift, stride)
        at_a, at_b, at = (tuple(picks.get(dim, slice(None)) for dim in dims) for dims in (a_dims, b_dims, node.dims))
        result[at] += _contract(xp, a[at_a], names(a_dims), b[at_b], names(b_dims), names(node.dims))
    return result
