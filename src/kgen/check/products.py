"""The reference for matmul and convolution."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.check.bounds import (
    EXACT_SUM_LIMIT,
    Dims,
    Slack,
    Value,
    add_up,
    align_axes,
    is_small_whole,
    summation_slack,
    typical_size,
    uniform,
)
from kgen.check.masks import any_true
from kgen.model.graph import Apply, Cast, Collective, Load, Node, Product, Reduce, uncast, up_to_collectives, walk
from kgen.symbolic import Values
from kgen.tables.dtypes import BF16, F16, F32, TF32
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

_FP8_ROUNDOFF = 2.0**-10  # under `math fp8`: 14 bits, truncated, relative to a partial sum of up to 128 terms


@dataclass(frozen=True)
class Arithmetic:
    """What a product's bound depends on besides its operands."""

    math: frozenset[str]
    whole: bool  # the data are small whole numbers, so that the answer may be exact
    flushed_below: float  # the matrix instructions take smaller operands as 0


def weights_of(operand: Node) -> Cast | None:
    """The cast to 16 bits of a softmax of a product, which may round the weights before they are divided."""
    cast = uncast(operand)
    if not isinstance(cast, Cast) or cast.dtype not in (F16, BF16):
        return None
    return cast if any(isinstance(node, Product) for node in walk(softmaxes(cast))) else None


def softmaxes(operand: Node) -> list[Reduce]:
    """Those that reach an operand element by element."""
    reached = up_to_collectives([operand])
    return [x for x in reached if isinstance(x, Reduce) and x.reduction.name in ("softmax", "logsumexp")]


def product(xp: Any, node: Product, operands: Sequence[Value], sizes: Values, arithmetic: Arithmetic) -> Value:
    """An operand that has `weights_of` comes as it is before that cast."""
    a, b = operands
    a, b = _without_unused(xp, a, b, node.args[1]), _without_unused(xp, b, a, node.args[0])

    def multiply(left: Array, right: Array) -> Array:
        left, right = xp.broadcast_to(left, a.exact.shape), xp.broadcast_to(right, b.exact.shape)
        if node.windows:
            return _convolve(xp, node, left, a.dims, right, b.dims, sizes)
        return _contract(xp, left, a.dims, right, b.dims, node.dims)

    exact = multiply(a.exact, b.exact)
    slack = None
    if node.dtype.is_float:
        magnitudes = multiply(a.magnitude, b.magnitude)
        is_whole = arithmetic.whole and is_small_whole(xp, a) and is_small_whole(xp, b)
        if not is_whole or any_true(magnitudes >= EXACT_SUM_LIMIT):
            slack = _rounding_slack(xp, node, (a, b), exact, magnitudes, sizes, arithmetic)
        for cast in filter(None, map(weights_of, node.args)):
            # Each weight is rounded once, and so is each term of the sum that divides them.
            spread = xp.sqrt(multiply(a.exact * a.exact, b.exact * b.exact))
            slack = Slack(2.01 * magnitudes, 2 * spread + xp.abs(exact)) * cast.dtype.roundoff + slack
    else:
        exact = round_to(xp, exact, node.dtype, wraps=True)
    for arg, operand, other, order in zip(node.args, (a, b), (b, a), (1, -1), strict=True):
        if inherited := add_up([operand.slack, _underflow(xp, arg, operand, arithmetic.flushed_below)]):
            worst = multiply(*(inherited.worst, other.magnitude)[::order])
            # A softmax's worst bound grows with its row, and the bound above covers the error that a row shares.
            errors = inherited.typical if weights_of(arg) else inherited.worst
            squares = multiply(*(errors * errors, other.exact * other.exact)[::order])
            slack = Slack(worst, xp.minimum(worst, 4 * xp.sqrt(squares))) + slack
    return Value(exact, node.dims, slack)


def _without_unused(xp: Any, values: Value, weights: Value, source: Node) -> Value:
    """A member that a softmax's `where` leaves out of every row adds nothing, whatever it is multiplied with."""
    if not any(len(node.args) > 1 for node in softmaxes(source)) or not any_true(~xp.isfinite(values.exact)):
        return values
    rows = tuple(axis for axis, dim in enumerate(weights.dims) if dim not in values.dims)
    shared = tuple(dim for dim in weights.dims if dim in values.dims)
    used = align_axes(xp.asarray(weights.magnitude.sum(axis=rows) != 0), shared, values.dims)
    return values.map(lambda array: xp.where(used, array, 0), values.dims)


def _underflow(xp: Any, arg: Node, operand: Value, flushed_below: float) -> Slack | None:
    """Of subnormal operands that the hardware flushes, and of weights that are rounded to subnormals."""
    errors = None
    if (cast := weights_of(arg)) and cast.dtype == F16:
        errors = xp.minimum(operand.magnitude, 2.0**-F16.exponent_bias * 2 * F16.roundoff)
    if flushed_below:
        lost = xp.where(operand.magnitude < flushed_below, operand.magnitude, 0.0)
        errors = errors if not any_true(lost != 0) else lost if errors is None else lost + errors
    return None if errors is None else uniform(errors)


def _multiplied(operand: Node, node: Product) -> Node:
    """What tensor cores may get of an operand: itself, or its one factor that reads a tensor all along the sum.

    The other factors may then be applied to blocks of the sum. That rounds less often than applying them to each term.
    """

    def is_scaling(x: Node) -> bool:
        return isinstance(x, Apply) and x.function.name == "*" and x.dtype == F32

    def spans(factor: Node) -> list[Node]:
        return [x for x in walk([factor]) if isinstance(x, Load | Collective) and set(node.over) <= set(x.dims)]

    operand = uncast(operand)
    cores = [uncast(x) for x in walk([operand], stop=lambda x: not is_scaling(x)) if not is_scaling(x) and spans(x)]
    if not is_scaling(operand) or node.windows or len(cores) != 1:
        return operand
    return cores[0] if cores[0].dtype.is_float else max(spans(cores[0]), key=lambda x: x.dtype.bits)


def _rounding_slack(
    xp: Any,
    node: Product,
    operands: Sequence[Value],
    exact: Array,
    magnitudes: Array,
    sizes: Values,
    arithmetic: Arithmetic,
) -> Slack:
    terms, bits = node.terms(sizes), [_multiplied(arg, node).dtype.bits for arg in node.args]
    as_tf32 = "tf32" in arithmetic.math and node.dtype == F32
    # Tensor cores may take any operands whose values fit 16 bits, however those were worked out.
    narrow = node.dtype == F32 and all(width < 32 or x.is_short for width, x in zip(bits, operands, strict=True))
    slack = summation_slack(xp, exact, magnitudes, terms, node.dtype.roundoff, truncates=narrow or as_tf32)
    coarse = _FP8_ROUNDOFF if "fp8" in arithmetic.math and max(bits) == 8 else TF32.roundoff if as_tf32 else 0
    if coarse:
        slack += Slack(magnitudes * 2.01, typical_size(xp, exact, magnitudes, terms) * 2.01) * coarse
    # A term below the least normal number is rounded to a fixed step, or else flushed.
    step = 2.0 ** (1 - F32.exponent_bias) if arithmetic.flushed_below else node.dtype.smallest
    return slack + uniform(xp.minimum(magnitudes, terms * step))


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
