"""Chooses data for a problem's tensors such that errors can show."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from kgen.check.data import Distribution, bits_type, encode, random_bits
from kgen.check.products import softmaxes
from kgen.check.reference import Reference
from kgen.check.unused import unused
from kgen.check.uses import Temper, draw_for_use, is_known, uses_of
from kgen.model.graph import Apply, Cast, Collective, Load, Node, Pick, Product, Reduce, up_to_collectives, walk
from kgen.model.problem import Contents
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

_POSITIVE_ARGUMENT = {"sqrt": 0, "rsqrt": 0, "log": 0, "log2": 0, "log1p": 0, "pow": 0, "/": 1}
_PROBE_ELEMENTS = 4096
_LONG_SUM = 2048  # of more whole terms than this, a 16-bit output may round one away
_MANY_OUTPUTS = 4096  # among so many sums, some are small by chance
_SMALL_SCALE = 1 / 64  # at which even integers leave an activation short of its limits

# "repeats" and "wild" are normal numbers, with awkward positions. "wild" also has NaN wherever it must not matter.
DataKind = Literal["normal", "small", "whole", "cancelling", "bits", "repeats", "wild"]
_TEMPERS: dict[DataKind, Temper] = {"whole": "repeats", "repeats": "repeats", "wild": "wild"}


def data_kinds(program: Program, sizes: Values, scalars: Scalars) -> list[DataKind]:
    """The sets of data that a problem is checked on."""
    if all(isinstance(node, Load) for node in program.results):
        return ["bits"]
    has_positions = bool(uses_of(program, sizes, scalars))
    kinds: list[DataKind] = ["normal"]
    overflows = _sums_bare_exponentials(program)
    if any(isinstance(node, Collective) for node in program.nodes) and not overflows:
        kinds.append("whole")
    elif has_positions:
        kinds.append("repeats")
    if any(tensor.dtype.bits < 32 for tensor in program.outputs) and _hiding_sums(program, sizes) and not overflows:
        kinds.append("cancelling")
    if has_positions or any(isinstance(node, Reduce) and node.args[1:] for node in program.nodes):
        kinds.append("wild")
    return kinds


def _sums_bare_exponentials(program: Program) -> bool:
    """With no softmax to shift them, those of whole numbers' products overflow, and the sum may or may not be NaN."""
    terms = up_to_collectives(arg for node in program.products for arg in node.args)
    powers = (x for x in terms if isinstance(x, Apply) and x.function.name in ("exp", "exp2", "expm1"))
    return any(not softmaxes(x) and any(isinstance(y, Product) for y in up_to_collectives([x])) for x in powers)


def _hiding_sums(program: Program, sizes: Values) -> list[Product]:
    """Those in which a narrow output could round a lost term away."""
    long = (node for node in program.products if node.terms(sizes) > _LONG_SUM and node.over)
    return [node for node in long if math.prod(sizes[dim] for dim in node.dims) < _MANY_OUTPUTS]


def make_inputs(
    xp: Any, program: Program, sizes: Values, scalars: Scalars, kind: DataKind, contents: Contents | None = None
) -> dict[str, Array]:
    """The bits of every tensor that is read, with an axis for each declared dimension."""
    if kind == "cancelling":
        whole = make_inputs(xp, program, sizes, scalars, "whole")
        return _cancelling(xp, _hiding_sums(program, sizes)[0], sizes, whole)
    positive, fixed = _must_be_positive(program), _integers(program, sizes, scalars, kind, contents or {})
    numbers = Distribution(kind if kind == "whole" or kind == "bits" else "normal")
    usual_scale = _SMALL_SCALE if kind == "small" else 1.0

    def draw(scales: Mapping[str, float]) -> dict[str, Array]:
        return {
            name: xp.asarray(fixed[name])
            if name in fixed
            else random_bits(
                xp,
                tuple(sizes[dim] for dim in program.tensors[name].dims),
                program.tensors[name].dtype,
                replace(numbers, scale=scales.get(name, usual_scale), positive=name in positive),
                seed=str(index),
            )
            for index, name in enumerate(sorted(program.loaded))
        }

    known, gain = Reference(np, program, sizes, scalars, {}), 1.0
    # Sums start near 1, where activations bend. A lone one is then moved to fill an output whose range is short.
    for _ in range(4):
        tensors = draw(_scales(known, gain) if numbers.kind == "normal" else {})
        reference = Reference(xp, program, sizes, scalars, tensors)
        correction = _correction(reference) if numbers.kind == "normal" and len(program.products) == 1 else 1
        if 0.6 < correction < 1.6:
            break
        gain *= correction
    return _with_nans(reference) if kind == "wild" else tensors


def _integers(
    program: Program, sizes: Values, scalars: Scalars, kind: DataKind, contents: Contents
) -> dict[str, Array]:
    """The bits of the tensors whose use, or whose problem, says what they hold."""
    temper, found = _TEMPERS.get(kind, "ordinary"), {}
    for seed, (name, use) in enumerate(sorted(uses_of(program, sizes, scalars).items())):
        found[name] = draw_for_use(program, program.tensors[name], sizes, use, temper, seed)
    for name in contents.keys() & program.loaded:
        tensor = program.tensors[name]
        given = np.resize(np.array(contents[name], np.int64), [extent(sizes) for extent in tensor.shape])
        found[name] = given.reshape([sizes[dim] for dim in tensor.dims])
    dtypes = {name: program.tensors[name].dtype for name in found}
    return {name: x.astype(dtypes[name].numpy).view(bits_type(dtypes[name])) for name, x in found.items()}


def _with_nans(reference: Reference) -> dict[str, Array]:
    tensors = dict(reference.tensors)
    for name, left_out in unused(reference).items():
        if (dtype := reference.program.tensors[name].dtype).is_float and not dtype.is_packed:
            tensors[name] = reference.xp.where(left_out, encode([math.nan], dtype)[0], tensors[name])
    return tensors


def _scales(known: Reference, gain: float) -> dict[str, float]:
    """Each product in turn shares the scale that it needs among those of its factors that have none yet."""
    scales: dict[str, float] = {}
    for node in known.program.products:
        needed = gain / _temperature(known, node)
        if node.dtype.is_float and not any(map(softmaxes, node.args)):
            needed /= math.sqrt(max(1, node.terms(known.sizes)))
        loads = [load for load in map(_main_load, node.args) if load]
        needed /= math.prod(scales.get(load.tensor, 1) for load in loads)
        free = [load for load in loads if load.tensor not in scales]
        for load in free:
            scale = 2.0 ** (round(4 * math.log2(needed) / len(free)) / 4)
            scales[load.tensor] = scale if load.dtype.is_float else min(scale, 1)
    return scales


def _temperature(known: Reference, node: Product) -> float:
    """What multiplies a product on its way to a softmax. Left in, it would make all the weights alike."""
    for softmax in (x for x in known.program.nodes if isinstance(x, Reduce) and x.reduction.name == "softmax"):
        for step in up_to_collectives(softmax.args[:1]):
            if isinstance(step, Apply) and step.function.name in ("*", "/") and node in step.args:
                other = step.args[step.args[0] is node]
                factor = abs(float(known.value(other, {}).exact)) if not other.dims and is_known(other) else 1
                if 2.0**-10 < factor < 2.0**10:
                    return factor if step.function.name == "*" else 1 / factor
    return 1.0


def _cancelling(xp: Any, node: Product, sizes: Values, tensors: dict[str, Array]) -> dict[str, Array]:
    """Mirror the factors along a summed dimension, one of them negated, so that any lost term is all of the sum."""
    dim = max(node.over, key=sizes.__getitem__)
    half, negated = sizes[dim] // 2, False
    for load in map(_main_load, node.args):
        if load and dim in load.dims:
            bits = xp.moveaxis(tensors[load.tensor], load.dims.index(dim), 0)
            mirrored = bits[:half][::-1].copy()
            if not negated and load.dtype.lowest < 0:
                sign = bits.dtype.type(1 << load.dtype.bits - 1)
                mirrored, negated = mirrored ^ sign if load.dtype.is_float else -mirrored, True
            bits[sizes[dim] - half :] = mirrored
    return tensors


def _main_load(node: Node) -> Load | None:
    """The tensor that gives an operand its size, unless an earlier product does."""
    if any(isinstance(part, Product) for part in walk([node])):
        return None
    positions = {at for part in walk([node]) if isinstance(part, Pick) for at in part.args[1:]}
    loads = (part for part in walk([node], positions.__contains__) if isinstance(part, Load) and part not in positions)
    return max(loads, key=lambda load: len(load.dims), default=None)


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
    reached = walk(roots, stop=lambda node: not isinstance(node, Apply | Cast | Pick))
    return {node.tensor for node in reached if isinstance(node, Load)}
