"""The narrowest types that hold values exactly: for a product's operands, and for arithmetic on positions."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from kgen.model import build
from kgen.model.graph import Apply, Cast, Const, Extent, Index, Load, Node, Pick, Product, Reduce, rewrite, uncast, walk
from kgen.symbolic import Int, lift, maximum, product, total, var
from kgen.tables.dtypes import BF16, BOOL, F16, F32, S8, S32, S64, U8, DType

_HALVES = (F16, BF16)
_NARROW = (S8, U8, *_HALVES, F32)
_MOST_FACTORS = 8


@dataclass(frozen=True)
class _Values:
    """What is known of all the values that a node may have."""

    holders: frozenset[DType]  # of the narrow types
    span: tuple[float, float] | None = None  # the least and the greatest, if all are whole numbers


def _whole(low: float, high: float) -> _Values:
    def holds(dtype: DType) -> bool:
        limit = 1 << dtype.mantissa_bits + 1
        return -limit <= low and high <= limit if dtype.is_float else dtype.lowest <= low and high <= dtype.largest

    return _Values(frozenset(filter(holds, _NARROW)), (low, high))


def _any_of(dtype: DType) -> _Values:
    if not dtype.is_float:
        return _whole(dtype.lowest, dtype.largest)
    return _Values(frozenset(holder for holder in _NARROW if holder.holds(dtype)))


def _constant(value: float) -> _Values:
    def holds(dtype: DType) -> bool:
        if not math.isfinite(value):
            return True
        step = 2.0 ** (max(math.frexp(value)[1] - 1, 1 - dtype.exponent_bias) - dtype.mantissa_bits)
        return abs(value) <= dtype.largest and (value / step).is_integer()

    floats = frozenset(dtype for dtype in _NARROW if dtype.is_float and holds(dtype))
    if not float(value).is_integer():
        return _Values(floats)
    return _Values(floats | _whole(value, value).holders, (value, value))


def _applied(node: Apply, args: list[_Values]) -> _Values | None:
    name, args = node.function.name, args[node.function.name == "where" :]
    spans = [arg.span for arg in args if arg.span]
    if name == "bit_and" and (masks := [high for low, high in spans if low >= 0]):
        return _whole(0, min(masks))
    if len(spans) == len(args) and name in ("+", "-", "*"):
        ends = [node.function.reference(None, x, y) for x in spans[0] for y in spans[1]]
        return _whole(min(ends), max(ends))
    if len(spans) == len(args) and node.function.selects:
        reach = max(abs(end) for span in spans for end in span)
        return _whole(-reach if name == "neg" else min(0, *(low for low, _ in spans)), reach)
    floats = [frozenset(x for x in arg.holders if x.is_float) for arg in args]
    if node.function.selects or node.function.kind == "rounding":
        return _Values(frozenset.intersection(*floats))
    if name == "*" and spans and -1 <= spans[0][0] <= spans[0][1] <= 1:  # a mask, or a sign
        return _Values(frozenset.intersection(*floats))
    return None


def holders(root: Node) -> frozenset[DType]:
    """Those of s8, u8, f16, bf16 and f32 that hold every value that a node may have."""
    found: dict[Node, _Values] = {}
    for node in walk([root], stop=lambda node: not isinstance(node, Apply | Cast | Pick)):
        own, inherited = _any_of(node.dtype), None
        if isinstance(node, Const):
            inherited = _constant(node.value)
        elif isinstance(node, Pick):
            source = found[node.args[0]]
            inherited = replace(source, span=source.span and (min(0, source.span[0]), max(0, source.span[1])))
        elif isinstance(node, Apply) and node.dtype != BOOL:
            inherited = _applied(node, [found[arg] for arg in node.args])
        elif isinstance(node, Cast):
            inherited = found[node.args[0]]
        # What was worked out stands only if the node's own type neither rounds nor wraps it.
        is_exact = inherited and any(map(node.dtype.holds, inherited.holders))
        is_exact = is_exact or (isinstance(node, Cast) and node.dtype.holds(node.args[0].dtype))
        found[node] = inherited if inherited and is_exact else own
    return found[root].holders


def operand_types(node: Product) -> tuple[DType, DType]:
    """The narrowest types that hold the operands exactly and that hardware multiplies with each other."""
    a, b = map(uncast, node.args)
    if node.dtype.bits == 32:
        if node.dtype.is_float and all(x.dtype.is_float and x.dtype.bits == 8 for x in (a, b)):
            return a.dtype, b.dtype
        of_a, of_b = holders(a), holders(b)
        for half in _HALVES if node.dtype.is_float else ():
            if half in of_a & of_b:
                return half, half
        bytes_a, bytes_b = ([dtype for dtype in (S8, U8) if dtype in some] for some in (of_a, of_b))
        if bytes_a and bytes_b and not node.dtype.is_float and BOOL not in (a.dtype, b.dtype):
            return bytes_a[0], bytes_b[0]
    return node.dtype, node.dtype


def factors_of(node: Node) -> list[Node]:
    """The values whose product in f32 it is, if they are few; or else itself."""
    factors = [node]
    for _ in range(_MOST_FACTORS):
        products = (x for x in factors if isinstance(x, Apply) and x.function.name == "*" and x.dtype == F32)
        if found := next(products, None):
            factors[factors.index(found) : factors.index(found) + 1] = found.args
    return factors


def scaled_operands(node: Node) -> Node:
    """A rule: a sum of scaled products, one for each block, is one product of scaled operands."""
    if not isinstance(node, Reduce) or node.reduction.name != "sum" or node.args[1:]:
        return node
    factors = factors_of(node.args[0])
    product = next((x for x in factors if isinstance(x, Product) and not x.windows and x.dtype == F32), None)
    if not product or not all(set(node.over) <= set(x.dims) and uncast(x).dtype.bits <= 16 for x in product.args):
        return node
    factors.remove(product)
    operands = list(product.args)
    for factor in factors:
        sides = [side for side, x in enumerate(product.args) if set(factor.dims) <= set(x.dims) - set(product.over)]
        if not sides:
            return node
        operands[sides[0]] = build.apply("*", operands[sides[0]], factor)
    over = (*node.over, *product.over)
    return build.product(product.kind, operands[0], operands[1], node.dims, over) if factors else node


def narrowed_operands(node: Node) -> Node:
    """A rule: an operand that is worked out in a wide type says how narrow it is, in case it goes through memory."""
    if not isinstance(node, Product):
        return node

    def narrowed(arg: Node, dtype: DType) -> Node:
        value = uncast(arg)
        is_wide = value.dtype.bits > dtype.bits and not isinstance(value, Load)
        return build.cast(value, dtype, wraps=not (dtype.is_float or value.dtype.is_float)) if is_wide else arg

    return replace(node, args=tuple(map(narrowed, node.args, operand_types(node))))


def narrowed_integers(roots: Iterable[Node], assume: Callable[[Sequence[Int]], bool]) -> tuple[Node, ...]:
    """Positions and sizes are s64. Arithmetic on them is done in s32 wherever the sizes show that it fits."""
    reach: dict[Node, Int] = {}  # of s32 values: a bound on the magnitude

    def narrow(node: Node) -> Node | None:
        """The s32 value that an s64 one only widens."""
        if not isinstance(node, Cast) or node.dtype != S64 or not S32.holds(node.args[0].dtype):
            return None
        inner = node.args[0]
        bound = abs(inner.value) if isinstance(inner, Const) else max(-inner.dtype.lowest, inner.dtype.largest)
        reach.setdefault(value := build.cast(inner, S32), lift(int(bound)))
        return value

    def widened(node: Node, bound: Int) -> Node | None:
        if not assume([bound.at_most(int(S32.largest))]):
            return None
        reach[node] = bound
        return build.cast(node, S64)

    def rule(node: Node) -> Node:
        if isinstance(node, Index | Extent) and node.dtype == S64:
            bound = node.value if isinstance(node, Extent) else product(map(var, node.dims))
            return widened(replace(node, dtype=S32), bound) or node
        args = [value for value in map(narrow, node.args) if value]
        if not args or len(args) < len(node.args):
            return node
        if isinstance(node, Cast):
            return build.cast(args[0], node.dtype, node.wraps)
        if isinstance(node, Apply) and node.dtype == BOOL:
            return replace(node, args=tuple(args))
        if isinstance(node, Apply) and (grown := _reach(node, [reach[arg] for arg in args])):
            return widened(replace(node, dtype=S32, args=tuple(args)), grown) or node
        return node

    return rewrite(roots, rule)


def _reach(node: Apply, args: list[Int]) -> Int | None:
    name = node.function.name
    if node.function.selects:
        return maximum(*args)
    rules: dict[str, Callable[[list[Int]], Int]] = {"+": total, "-": total, "*": product}
    rules |= {"//": lambda args: args[0], "%": lambda args: args[1], "bit_and": total}
    return rules[name](args) if name in rules else None
