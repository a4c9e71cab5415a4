"""The normal form of a region with no product: one loop nest, whose reductions all have the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kgen.model.graph import Dims, Index, Pick, Reduce, walk
from kgen.model.program import Program
from kgen.normal.folds import folded
from kgen.normal.leaves import addressed
from kgen.normal.loops import Access, Dimensions, Loop, dense_access, extent_of
from kgen.normal.nest import Nest, Store, nest_of
from kgen.plan import Pointer
from kgen.symbolic import ZERO, Int, Values
from kgen.tables.dtypes import DType

_MOST_TAPS = 64


@dataclass(frozen=True, eq=False)
class Sweep:
    nest: Nest
    conditions: tuple[Int, ...]
    math: frozenset[str]

    def describe(self, values: Values) -> str:
        return " ".join([self.nest.describe(values), *sorted(self.math)])


def temporary(temporaries: dict[str, Int], prefix: str, dtype: DType, loops: Sequence[Loop]) -> Access:
    """Add a dense tensor to `temporaries`."""
    name = f"<{prefix}{len(temporaries)}>"
    temporaries[name] = extent_of(tuple(loops)) * dtype.bytes
    return dense_access(Pointer(name, ZERO), dtype, loops)


def _taps(program: Program, over: Dims, sizes: Values) -> set[str]:
    """Short reduced dimensions that move a pick, as a window's do. With constant extents they need no divisions."""
    positions = (position for node in program.nodes if isinstance(node, Pick) for position in node.positions.values())
    taps = {dim for node in walk(positions) if isinstance(node, Index) for dim in node.dims if dim in over}
    return taps if math.prod(sizes[dim] for dim in taps) <= _MOST_TAPS else set()


def sweep_of(program: Program, sizes: Values) -> Sweep:
    reduction = next((node for node in program.nodes if isinstance(node, Reduce)), None)
    space, over = (reduction.space, reduction.over) if reduction else (program.outputs[0].dims, ())
    dimensions = Dimensions.of(program, sizes, _taps(program, over, sizes))
    kept = dimensions.group(dim for dim in dimensions.loops if dim in space and dim not in over)
    reduced = dimensions.group(dim for dim in dimensions.loops if dim in over)
    found = addressed(program, folded(program.results, extent_of(reduced)), dimensions, sizes, fills=True)
    stores = [Store(x, dimensions.access(t, t.dims)) for t, x in zip(program.outputs, found.results, strict=True)]
    return Sweep(nest_of(kept, reduced, found.leaves, stores, sizes), found.conditions, program.math)
