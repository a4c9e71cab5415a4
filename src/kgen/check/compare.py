"""Compares an output with the reference, element by element and as a whole."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.check.bounds import align_axes
from kgen.check.data import decode
from kgen.check.masks import any_true, first_true
from kgen.check.memory import element_name
from kgen.check.reference import Reference, Window
from kgen.errors import Failure
from kgen.model.graph import Cast, Load, Node
from kgen.model.program import Tensor
from kgen.tables.dtypes import BOOL
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to, saturate, spacing

_NEARLY_ZERO = 2.0**-14  # data are near 1, so a smaller result is what is left where terms cancel
_NO_ACCIDENT = 16  # so many elements do not all lie within their bounds of 0 by chance


@dataclass(frozen=True)
class Bits:
    """An output that is a copy: it keeps every bit, a NaN's too."""

    bits: Array


@dataclass(frozen=True)
class Interval:
    """What a part of an output may be."""

    part: tuple[slice, ...]
    exact: Array
    low: Array
    high: Array
    bound: Array | None = None  # on the error before the output is rounded
    allowed_squares: float = 0.0  # on the sum of the squares of those errors


Expected = Bits | Interval


def pieces(reference: Reference, tensor: Tensor, node: Node, most: int | None = None) -> list[Window]:
    if not all(reference.sizes[dim] for dim in tensor.dims):
        return []
    windows = list(reference.windows(tensor.dims, [node]))
    if most is None or len(windows) <= most:
        return windows
    return [windows[at * (len(windows) - 1) // (most - 1)] for at in range(most)]


def expectations(reference: Reference, tensor: Tensor, node: Node, most: int | None = None) -> Iterator[Expected]:
    """They are worked out one at a time, so that a large output's need not all fit in memory.

    With `most`, they are for no more than so many of its pieces, evenly spread.
    """
    xp, dtype = reference.xp, tensor.dtype
    if isinstance(node, Load):
        yield Bits(align_axes(reference.tensors[node.tensor], node.dims, tensor.dims))
        return
    for window in pieces(reference, tensor, node, most):
        if isinstance(node, Cast) and not node.wraps and dtype != BOOL:
            value = reference.value(node.args[0], window).aligned(tensor.dims)
        else:
            value = reference.value(node, window).aligned(tensor.dims)
        part = tuple(window.get(dim, slice(0, None)) for dim in tensor.dims)
        exact = saturate(xp, value.exact, dtype)
        if value.slack is None:
            rounded = round_to(xp, exact, dtype)
            yield Interval(part, exact, rounded, rounded)
            continue
        finite = xp.isfinite(value.exact)
        bound, typical = (xp.where(finite, x, 0.0) for x in (value.slack.worst, value.slack.typical))
        if any_true(free := ~xp.isfinite(bound)):  # a position or a member is in doubt
            bound, typical = xp.where(free, math.inf, bound), xp.where(free, 0.0, typical)
        # A right kernel rounds some number within the bound, so its result lies between the roundings of the two ends.
        ends = (value.exact - bound, value.exact + bound)
        low, high = ends if dtype == BOOL else (round_to(xp, end, dtype) for end in ends)
        count = math.prod(len(range(reference.sizes[dim])[cut]) for dim, cut in zip(tensor.dims, part, strict=True))
        yield Interval(part, exact, low, high, bound, squares_of(xp.fmax(typical, 0.0)) * count / typical.size)
    reference.forget()


def compare(xp: Any, tensor: Tensor, bits: Array, expected: Iterable[Expected]) -> float:
    """The worst error as a share of its bound. Raises `Failure` at the first wrong element."""
    worst = excess_squares = allowed_squares = 0.0
    witness = ""
    for piece in expected:
        if isinstance(piece, Bits):
            return _compare_bits(xp, tensor, bits, piece.bits)
        got = decode(xp, bits[(*piece.part, ...)], tensor.dtype)
        right = ((piece.low <= got) & (got <= piece.high)) | ((got != got) & (piece.exact != piece.exact))
        if (position := first_true(~right)) is not None:
            least, most = (float(xp.broadcast_to(end, got.shape)[position]) for end in (piece.low, piece.high))
            allowed = f"{least!r}" if least == most or math.isnan(least) else f"{least!r} to {most!r}"
            raise Failure(f"{_describe(xp, tensor, piece, got, position)}, which allows {allowed}")
        if piece.bound is None:
            continue
        # The error that the output's own rounding does not explain.
        excess = xp.fmax(xp.abs(got - piece.exact) - spacing(xp, got, tensor.dtype) * 0.5, 0.0)
        excess = xp.where(xp.isfinite(got) & xp.isfinite(piece.bound), excess, 0.0)
        shares = xp.fmax(excess / piece.bound, 0.0)
        worst, squares = max(worst, float(shares.max())), squares_of(excess)
        if squares > piece.allowed_squares and not witness:
            farthest = tuple(map(int, np.unravel_index(int(shares.argmax()), got.shape)))
            witness = _describe(xp, tensor, piece, got, farthest)
        excess_squares, allowed_squares = excess_squares + squares, allowed_squares + piece.allowed_squares
    if excess_squares > allowed_squares:
        norms = f"the norm of its error is {math.sqrt(excess_squares):.3g}, over {math.sqrt(allowed_squares):.3g}"
        raise Failure(f"{witness}; {tensor.name} is less accurate than its types promise: {norms}")
    return max(min(worst, 1.0), math.sqrt(excess_squares / allowed_squares) if excess_squares else 0.0)


class Sight:
    """Whether one output's bounds can tell it from zeros, on any of the data that it is checked on."""

    def __init__(self) -> None:
        self._refuses_zeros = self._should = False

    @property
    def is_blind(self) -> bool:
        return self._should and not self._refuses_zeros

    def watching(self, xp: Any, expected: Iterable[Expected]) -> Iterator[Expected]:
        clear = squares = allowed_squares = 0.0
        for piece in expected:
            if isinstance(piece, Interval) and not self._refuses_zeros:
                self._refuses_zeros = any_true((piece.low > 0) | (piece.high < 0))
                if piece.bound is not None and not self._refuses_zeros:
                    sizes = xp.where(xp.isfinite(piece.exact), xp.abs(piece.exact), 0.0)
                    # At a jump, as in trunc(tanh(50)), 0 is as right as 1: no tighter bound could refuse it.
                    at_jump = (sizes == 1) & (piece.bound == 1)
                    clear += float(((sizes > _NEARLY_ZERO) & ~at_jump).sum()) * any_true(piece.low != piece.high)
                    squares += squares_of(xp.where(xp.isfinite(piece.bound) & (piece.low != piece.high), sizes, 0.0))
                    allowed_squares += piece.allowed_squares
            yield piece
        self._refuses_zeros |= squares > allowed_squares
        self._should |= clear >= _NO_ACCIDENT


def squares_of(x: Array) -> float:
    return float((x * x).sum())


def _describe(xp: Any, tensor: Tensor, piece: Interval, got: Array, position: tuple[int, ...]) -> str:
    name = element_name(tensor, tuple(cut.start + index for cut, index in zip(piece.part, position, strict=True)))
    wanted = float(xp.broadcast_to(piece.exact, got.shape)[position])
    return f"{name} is {float(got[position])!r}; the reference is {wanted!r}"


def _compare_bits(xp: Any, tensor: Tensor, bits: Array, expected: Array) -> float:
    if (position := first_true(bits != expected)) is not None:
        found, wanted = int(bits[position]), int(xp.broadcast_to(expected, bits.shape)[position])
        raise Failure(f"{element_name(tensor, position)} has the bits {found:#x}; the reference has {wanted:#x}")
    return 0.0
