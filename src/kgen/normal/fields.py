"""Nibbles and bytes that a kernel picks out of wider integers are loads of a narrower type from the same memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kgen.model.build import cast
from kgen.model.graph import Apply, Const, Index, Load, Node, rewrite, uncast
from kgen.normal.leaves import Addressed
from kgen.normal.loops import Access, Affine
from kgen.normal.precision import narrowed_integers
from kgen.symbolic import Int, Values, lift
from kgen.tables.dtypes import U4, U8

_BY_MASK = {dtype.largest: dtype for dtype in (U4, U8)}


def with_fields_loaded(found: Addressed, sizes: Values) -> Addressed:
    """Rewrites `bit_and(shift_right(word, n), mask)` where the loops alone decide n. All targets are little-endian."""
    leaves, conditions = dict(found.leaves), list(found.conditions)

    def assume(more: Sequence[Int]) -> bool:
        if hold := all(condition(sizes) for condition in more):
            conditions.extend(more)
        return hold

    def rule(node: Node) -> Node:
        if not (anded := _arguments(node, "bit_and")):
            return node
        shifted, mask = sorted(anded, key=lambda arg: isinstance(arg, Const))
        dtype, parts = _BY_MASK.get(mask.value) if isinstance(mask, Const) else None, _arguments(shifted, "shift_right")
        word, shift = (leaves.get(parts[0]), _linear(parts[1], leaves)) if parts else (None, None)
        if not (dtype and word and shift and word.is_affine and word.dtype.bits > dtype.bits):
            return node
        steps = {loop: x.value for loop, x in shift.coefficients.items()}
        last = shift.constant.value + sum(step * (loop.extent(sizes) - 1) for loop, step in steps.items())
        are_whole = all(x >= 0 and x % dtype.bits == 0 for x in (shift.constant.value, *steps.values()))
        if not (are_whole and last < word.dtype.bits and assume([x.extent.equals(x.extent(sizes)) for x in steps])):
            return node
        count = lift(word.dtype.bits // dtype.bits)
        place = Affine({loop: lift(x // dtype.bits) for loop, x in steps.items()}, shift.constant // dtype.bits)
        leaf = Load(dtype, node.dims, (), f"<field {len(leaves)}>")
        leaves[leaf] = replace(word, dtype=dtype, offset=word.offset * count + place, span=word.span * count)
        return cast(leaf, node.dtype)

    results = rewrite(found.results, rule)
    if results == found.results:
        return found
    return Addressed(narrowed_integers(results, assume), leaves, tuple(conditions))


def _arguments(node: Node, function: str) -> list[Node]:
    return [uncast(arg) for arg in node.args] if isinstance(node, Apply) and node.function.name == function else []


def _linear(node: Node, leaves: Mapping[Node, Access], depth: int = 6) -> Affine | None:
    """A short sum of positions, each times a constant."""
    if isinstance(node, Const):
        return Affine({}, lift(int(node.value)))
    if isinstance(node, Index):
        offset = leaves[node].offset
        return offset if all(x.is_const for x in offset.coefficients.values()) else None
    for name in ("+", "*") if depth else ():
        terms = [x for arg in _arguments(node, name) if (x := _linear(arg, leaves, depth - 1))]
        if len(terms) == 2:
            fixed, other = sorted(terms, key=lambda term: len(term.coefficients))
            return fixed + other if name == "+" else None if fixed.coefficients else other * fixed.constant
    return None
