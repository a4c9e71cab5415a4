"""Why a plan is several times its floor, where the reason is one that the user can change."""

from collections.abc import Iterator

from kgen.check.floor import work_of
from kgen.model.graph import Apply, Load, Node, Product, uncast, walk
from kgen.model.program import Program
from kgen.normal.grouping import missed_grouping
from kgen.normal.precision import holders, operand_types
from kgen.plan import Choice
from kgen.symbolic import Values
from kgen.tables.dtypes import BF16, F16, F32

_SEVERAL = 2.5
_NOTICEABLE_US = 20
_WIDEST_LOAD_BYTES = 16


def advice(program: Program, sizes: Values, choice: Choice) -> list[str]:
    if choice.estimate_us < _NOTICEABLE_US:
        return []
    target, found = choice.instance.target, []
    casts = {node: list(_casts(program, node)) for node in program.products}
    floor_us = work_of(program, sizes, target, in_halves=[node for node in casts if casts[node]]).floor_us
    if (ratio := choice.estimate_us / floor_us) >= _SEVERAL:
        found = [*(text for texts in casts.values() for text in texts), *_picks(program, sizes)]
        found = found or list(_pitches(program, sizes))
    return [f"it should take about {ratio:.0f} times as long as it could: {text}" for text in dict.fromkeys(found)]


def _casts(program: Program, product: Product) -> Iterator[str]:
    """For operands that are worked out in f32 from narrow data."""
    operands = [uncast(arg) for arg in product.args]
    narrow = [holders(operand) & {F16, BF16} for operand in operands]
    wide = [operand for operand, types in zip(operands, narrow, strict=True) if not types]
    if operand_types(product)[0] != F32 or "fma" in program.math or not all(map(_has_narrow_data, wide)):
        return
    given = [*(types for types in narrow if types), {x.dtype for x in walk(operands) if isinstance(x, Load)}]
    half = F16 if F16 in given[0] and BF16 not in given[0] else BF16
    for operand in wide:
        place = "first" if operand is operands[0] else "second"
        name = program.labels.get(operand)
        what = (
            f"{name}, the {place} operand of a {product.kind}," if name else f"the {place} operand of a {product.kind}"
        )
        yield f"{what} is an f32, so the product runs in f32. If it may be rounded, write {half}({name or '...'})"


def _has_narrow_data(operand: Node) -> bool:
    loads = [node for node in walk([operand]) if isinstance(node, Load)]
    largest = max(loads, key=lambda load: len(load.dims), default=None)
    return not isinstance(operand, Load) and largest is not None and largest.dtype.bits <= 16


def _picks(program: Program, sizes: Values) -> Iterator[str]:
    for grouping in filter(None, (missed_grouping(product, sizes) for product in program.products)):
        yield (
            f"weights that are picked along {grouping.dim} are not 0 for a position outside it, so each row works out "
            f"its own. Pick from the whole expression, as in (w - 8)[{grouping.dim}=...]"
        )


def _pitches(program: Program, sizes: Values) -> Iterator[str]:
    reached = walk((arg for node in program.products for arg in node.args), lambda x: isinstance(x, Product | Apply))
    for tensor in (program.tensors[node.tensor] for node in reached if isinstance(node, Load)):
        pitch = tensor.axis_strides[-2](sizes) * tensor.dtype.bits // 8 if len(tensor.axes) > 1 else 0
        if pitch % _WIDEST_LOAD_BYTES and pitch > 8 * _WIDEST_LOAD_BYTES:
            yield (
                f"the rows of {tensor.name} are {pitch} bytes apart, so they are copied or read in small pieces. "
                f"Pad them to a multiple of {_WIDEST_LOAD_BYTES} bytes, with a `stride`"
            )
