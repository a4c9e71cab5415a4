"""Compares an output with the reference, element by element and as a whole."""

import math
from typing import Any

from kgen.check.bounds import align_axes
from kgen.check.data import decode
from kgen.check.masks import first_true
from kgen.check.reference import Reference, Window, before_conversion
from kgen.errors import Failure
from kgen.model.graph import Cast, Load, Node
from kgen.model.program import Tensor
from kgen.tables.dtypes import BOOL
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to, saturate, spacing


def compare(reference: Reference, tensor: Tensor, node: Node, bits: Array) -> float:
    """The worst error as a share of its bound. Raises `Failure` at the first wrong element."""
    xp, dtype = reference.xp, tensor.dtype
    if isinstance(node, Load):
        return _compare_bits(xp, tensor, bits, align_axes(reference.tensors[node.tensor], node.dims, tensor.dims))
    worst = excess_squares = allowed_squares = 0.0
    for window in reference.windows(tensor.dims) if bits.size else ():
        if isinstance(node, Cast) and not node.wraps and dtype != BOOL:
            value = before_conversion(xp, node, reference.value(node.args[0], window)).aligned(tensor.dims)
        else:
            value = reference.value(node, window).aligned(tensor.dims)
        got = decode(xp, bits[(*(window.get(dim, slice(None)) for dim in tensor.dims), ...)], dtype)
        exact = saturate(xp, value.exact, dtype)
        bound = xp.where(xp.isfinite(value.exact), value.slack.worst, 0.0) if value.slack else 0.0
        # A right kernel rounds some number within the bound, so its result lies between the roundings of the two ends.
        if dtype == BOOL:
            low, high = exact - bound, exact + bound
        elif value.slack:
            low, high = (round_to(xp, value.exact + sign * bound, dtype) for sign in (-1, 1))
        else:
            low = high = round_to(xp, exact, dtype)
        right = ((low <= got) & (got <= high)) | (xp.isnan(got) & xp.isnan(exact))
        if (position := first_true(~right)) is not None:
            found, wanted, least, most = (
                float(xp.broadcast_to(x, got.shape)[position]) for x in (got, exact, low, high)
            )
            allowed = f"{least!r}" if least == most or math.isnan(least) else f"{least!r} to {most!r}"
            where = element_name(tensor, position, window)
            raise Failure(f"{where} is {found!r}; the reference is {wanted!r}, which allows {allowed}")
        if value.slack:
            # The error that the output's own rounding does not explain.
            excess = xp.where(xp.isfinite(got), xp.fmax(xp.abs(got - exact) - spacing(xp, got, dtype) * 0.5, 0.0), 0.0)
            worst = max(worst, float(xp.fmax(excess / bound, 0.0).max()))
            typical = xp.where(xp.isfinite(got), xp.fmax(value.slack.typical, 0.0), 0.0)
            excess_squares += float((excess * excess).sum())
            allowed_squares += float((typical * typical).sum())
    if excess_squares > allowed_squares:
        norms = f"{math.sqrt(excess_squares):.3g}, and {math.sqrt(allowed_squares):.3g} is allowed"
        raise Failure(f"{tensor.name} is less accurate than its types promise: the norm of its error is {norms}")
    return max(min(worst, 1.0), math.sqrt(excess_squares / allowed_squares) if excess_squares else 0.0)


def _compare_bits(xp: Any, tensor: Tensor, bits: Array, expected: Array) -> float:
    if (position := first_true(bits != expected)) is not None:
        found, wanted = int(bits[position]), int(xp.broadcast_to(expected, bits.shape)[position])
        raise Failure(f"{element_name(tensor, position, {})} has the bits {found:#x}; the reference has {wanted:#x}")
    return 0.0


def element_name(tensor: Tensor, position: tuple[int, ...], window: Window) -> str:
    starts = (window[dim].start if dim in window else 0 for dim in tensor.dims)
    indices = (f"{dim}={start + index}" for dim, start, index in zip(tensor.dims, starts, position, strict=True))
    return f"{tensor.name}[{', '.join(indices)}]"
