"""Chooses data for a problem's tensors such that errors can show."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from kgen.check.data import Distribution, random_bits
from kgen.check.reference import Reference
from kgen.model.graph import Apply, Cast, Load, Node, Product, Reduce, walk
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

_POSITIVE_ARGUMENT = {"sqrt": 0, "rsqrt": 0, "log": 0, "log1p": 0, "pow": 0, "/": 1}
_PROBE_ELEMENTS = 4096
_LONG_SUM = 2048  # of more whole terms than this, a 16-bit output may round one away
_MANY_OUTPUTS = 4096  # among so many sums, some are small by chance

DataKind = Literal["normal", "whole", "cancelling", "bits"]


def data_kinds(program: Program, sizes: Values) -> list[DataKind]:
    """The sets of data that a problem is checked on."""
    if all(isinstance(node, Load) for node in program.results):
        return ["bits"]
    if not any(isinstance(node, Product | Reduce) for node in program.nodes):
        return ["normal"]
    hides_a_term = any(tensor.dtype.bits < 32 for tensor in program.outputs) and any(
        node.terms(sizes) > _LONG_SUM and node.over and math.prod(sizes[dim] for dim in node.dims) < _MANY_OUTPUTS
        for node in program.products
    )
    return ["normal", "whole", "cancelling"] if hides_a_term else ["normal", "whole"]


def make_inputs(xp: Any, program: Program, sizes: Values, scalars: Scalars, kind: DataKind) -> dict[str, Array]:
    """The bits of every tensor that is read, with an axis for each declared dimension."""
    if kind == "cancelling":
        return _cancelling(xp, program.products[0], sizes, make_inputs(xp, program, sizes, scalars, "whole"))
    positive = _must_be_positive(program)
    distributions = {name: Distribution(kind, positive=name in positive) for name in sorted(program.loaded)}

    def draw(scales: Mapping[str, float]) -> dict[str, Array]:
        return {
            name: random_bits(
                xp,
                tuple(sizes[dim] for dim in program.tensors[name].dims),
                program.tensors[name].dtype,
                replace(distribution, scale=scales.get(name, 1.0)),
                seed=str(index),
            )
            for index, (name, distribution) in enumerate(distributions.items())
        }

    if kind != "normal" or not program.products:
        return draw({})
    # Sums start near 1, where activations bend. Then they are moved to fill an output whose range is short.
    node = program.products[0]
    factors = [_main_load(arg) for arg in node.args]
    gain = 1.0 if not node.dtype.is_float else 1 / math.sqrt(max(1, node.terms(sizes)))
    for _ in range(4):
        scale = 2.0 ** (round(2 * math.log2(gain)) / 4)
        tensors = draw({load.tensor: scale for load in factors if load and (load.dtype.is_float or scale < 1)})
        correction = _correction(Reference(xp, program, sizes, scalars, tensors))
        if 0.6 < correction < 1.6:
            break
        gain *= correction
    return tensors


def _cancelling(xp: Any, node: Product, sizes: Values, tensors: dict[str, Array]) -> dict[str, Array]:
    """Mirror the factors along a summed dimension, one of them negated, so that any lost term is all of the sum."""
    dim = max(node.over, key=sizes.__getitem__)
    half, negated = sizes[dim] // 2, False
    for load in map(_main_load, node.args):
        if load and dim in load.dims:
            bits = xp.moveaxis(tensors[load.tensor], load.dims.index(dim), 0)
            mirrored = bits[:half][::-1].copy()
            if not negated and load.dtype.kind in ("float", "signed"):
                sign = bits.dtype.type(1 << load.dtype.bits - 1)
                mirrored, negated = mirrored ^ sign if load.dtype.is_float else -mirrored, True
            bits[sizes[dim] - half :] = mirrored
    return tensors


def _main_load(node: Node) -> Load | None:
    return max((n for n in walk([node]) if isinstance(n, Load)), key=lambda load: len(load.dims), default=None)


def _correction(reference: Reference) -> float:
    """The factor that would leave 1% of a narrow output at its limits, or keep a wider one from overflowing."""
    program, xp = reference.program, reference.xp
    node = min(program.results, key=lambda result: result.dtype.largest)
    if not isinstance(node, Cast) or node.wraps or not 1 < node.dtype.largest < 1e5:
        return 1.0
    spatial = {dim for w in program.windows for dim in (w.image, w.tap, w.convolved)}
    side = max(2, round(_PROBE_ELEMENTS ** (1 / max(1, len(node.dims)))))
    values = reference.value(node.args[0], {dim: slice(side) for dim in node.dims if dim not in spatial}).exact
    finite = xp.where(xp.isfinite(values), values, 0.0)
    if not (reach := 2.6 * math.sqrt(float((finite * finite).sum()) / max(1, finite.size))):
        return 1.0
    if node.dtype.bits == 8 and node.dtype.largest < 1000:
        return min(node.dtype.largest / reach, 64.0)
    return min(node.dtype.largest / (4 * reach), 1.0)


def _must_be_positive(program: Program) -> set[str]:
    """Tensors, such as a variance or a divisor, that reach a root, a logarithm or a division elementwise."""
    roots = [
        node.args[_POSITIVE_ARGUMENT[node.function.name]]
        for node in program.nodes
        if isinstance(node, Apply) and node.function.name in _POSITIVE_ARGUMENT
    ]
    reached = walk(roots, stop=lambda node: not isinstance(node, Apply | Cast))
    return {node.tensor for node in reached if isinstance(node, Load)}
