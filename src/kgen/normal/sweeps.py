"""The normal form of a region with no product: one loop nest, whose reductions all have the same rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kgen.model.graph import Cast, Dims, Index, Node, Pick, Reduce, walk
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


def plain_sum(node: Node) -> Reduce | None:
    """The sum of floats, with no mask, that a value is, or is cast from."""
    node = node.args[0] if isinstance(node, Cast) else node
    if isinstance(node, Reduce) and node.reduction.name == "sum" and len(node.args) == 1 and node.dtype.is_float:
        return node
    return None


def sweep_of(program: Program, sizes: Values) -> Sweep:
    reduction = next((node for node in program.nodes if isinstance(node, Reduce)), None)
    space, over = (reduction.space, reduction.over) if reduction else (program.outputs[0].dims, ())
    return _sweep(program, sizes, space, over, {})


def tallied_sweep_of(program: Program, sizes: Values) -> Sweep:
    """A *tally* is a sum down the columns of a nest that works along rows. The last output is one."""
    sums = {node: found for node in program.results if (found := plain_sum(node))}
    last = sums[program.results[-1]]
    summands = {node: found.args[0] for node, found in sums.items() if set(found.over) == set(last.over)}
    return _sweep(program, sizes, last.space, last.dims, summands)


def _sweep(program: Program, sizes: Values, space: Dims, over: Dims, summands: Mapping[Node, Node]) -> Sweep:
    dimensions = Dimensions.of(program, sizes, _taps(program, over, sizes))
    kept = dimensions.group(dim for dim in dimensions.loops if dim in space and dim not in over)
    reduced = dimensions.group(dim for dim in dimensions.loops if dim in over)
    values = folded((summands.get(node, node) for node in program.results), extent_of(reduced))
    found = addressed(program, values, dimensions, sizes, fills=True)
    stores = [
        Store(value, dimensions.access(tensor, tensor.dims), tallies=result in summands)
        for tensor, result, value in zip(program.outputs, program.results, found.results, strict=True)
    ]
    return Sweep(nest_of(kept, reduced, found.leaves, stores, sizes), found.conditions, program.math)
