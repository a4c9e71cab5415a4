"""Sizes that are so near to each other that one instance serves them. There are four cells between powers of two."""

import itertools
import math
from collections.abc import Iterator

from kgen.errors import Error
from kgen.model.problem import Ranges, complete
from kgen.model.program import Program
from kgen.symbolic import Values

_MOST_CELLS = 128  # of several ranges together; past it, neighbours are joined
_RESIDUES = 16  # so many sizes in a row meet every remainder that an instance asks about


def cell_top(extent: int) -> int:
    """The largest extent in the cell. Tiles end there too, so what is best for it is seldom bad below it."""
    shift = (extent - 1).bit_length() - 3
    return extent if shift <= 0 else ((extent - 1 >> shift) + 1) << shift


def cells_of(ranges: Ranges) -> list[Ranges]:
    """The largest sizes first."""
    axes = {dim: list(_pieces(extents)) for dim, extents in ranges.items()}
    while math.prod(map(len, axes.values())) > _MOST_CELLS:
        dim = max(axes, key=lambda dim: len(axes[dim]))
        pairs = (axes[dim][at : at + 2] for at in range(0, len(axes[dim]), 2))
        axes[dim] = [range(pair[0].start, pair[-1].stop, pair[0].step) for pair in pairs]
    return [dict(zip(axes, cell, strict=True)) for cell in itertools.product(*(x[::-1] for x in axes.values()))]


def _pieces(extents: range) -> Iterator[range]:
    while extents:
        piece = extents[: (cell_top(extents[0]) - extents[0]) // extents.step + 1]
        yield piece
        extents = extents[len(piece) :]


def samples(cell: Ranges) -> Iterator[dict[str, int]]:
    """Its upper corner, and then enough others that instances which accept them all accept the whole cell."""
    for end in (-1, 0):
        corner = {dim: extents[end] for dim, extents in cell.items()}
        yield corner
        for at in range(1, _RESIDUES + 1):
            inner = {dim: x[-1 - at if end else at] for dim, x in cell.items() if at < len(x)}
            yield from ({**corner, dim: extent} for dim, extent in inner.items())
            if len(inner) > 1:
                yield corner | inner


def changed(program: Program, sizes: Values, changes: Values) -> Values | None:
    """With those that follow from them; nothing if they make no sense together."""
    try:
        return complete(program, {**sizes, **changes})
    except Error:
        return None
