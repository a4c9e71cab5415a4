"""Reads one row as a permute. Output axis i is input axis `order[i]`, as in `numpy.transpose`."""

import re
from dataclasses import dataclass

from kgen.errors import Error, Unsupported, suggest
from kgen.importers.op_table.rows import TENSOR, Row
from kgen.lang.checker import MAX_RANK

_PERMUTES = ("stablehlo.transpose", "ttnn.permute", "ttnn.transpose", "aten.permute", "aten.transpose", "aten.t")
# A permute only moves bits, so a type that kgen lacks stands in as another of its width.
_TYPES = {"f64": "f64", "f32": "f32", "f16": "f16", "bf16": "bf16", "i1": "bool", "ui8": "u8"}
_TYPES |= {"i8": "s8", "si8": "s8", "i16": "bf16", "si16": "bf16", "ui16": "bf16", "u16": "bf16", "u8": "u8"}
_TYPES |= {f"{sign}{bits}": f"s{bits}" for sign in ("i", "si", "ui", "u") for bits in (32, 64)}
_ORDER = re.compile(
    r"\b(?:dims|permutation)\s*[:=]\s*(?:\[([^\[\]]*)\]|array<\s*i(?:32|64)\s*:?([^<>]*)>)", re.IGNORECASE
)
_SWAPPED = re.compile(r"\bdim([01])\s*[:=]\s*(-?\w+(?:\.\w+)?)", re.IGNORECASE)
_WHOLE = re.compile(r"-?[0-9]{1,15}")
_SYMBOLIC = re.compile(r"\?|(?:^|\W)[a-z]")
_EXAMPLE = "a row holds something like: Tensor<[2,3,4]>, dims: [0, 2, 1]"


@dataclass(frozen=True)
class Permute:
    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: str | None


def permute(row: Row) -> Permute:
    if other := next((op for op in row.ops if op not in _PERMUTES), None):
        raise Unsupported(f"{other} is not a permute, and op tables are read for those alone")
    tensors = list(TENSOR.finditer(row.text))
    if not tensors:
        raise Error("this row has no tensor that kgen can read", hint=_EXAMPLE)
    shape, dtype = _tensor(tensors[0])
    order = _order(row, len(shape))
    permuted = tuple(shape[axis] for axis in order)
    if tensors[1:] and _tensor(tensors[-1])[0] != permuted:
        cause = f"the output's shape is {list(_tensor(tensors[-1])[0])}, and the permute gives {list(permuted)}"
        raise Error(cause, hint="output axis i is input axis dims[i]")
    return Permute(shape or (1,), order or (0,), dtype)


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split("[,;]", text.lower())] if text.strip() else []


def _tensor(match: re.Match[str]) -> tuple[tuple[int, ...], str | None]:
    items = _items(match[1] if match[2] is None else match[2].partition(",")[0].replace("x", ","))
    dtype = _TYPES[items.pop()] if items and items[-1] in _TYPES else None
    if dtype is None and items and (match[0].startswith("tensor") and re.fullmatch(r"(b?f|[su]?i)\w+", items[-1])):
        raise Error(f"unknown type {items[-1]}", hint=suggest(items[-1], _TYPES))
    if len(items) > MAX_RANK:
        raise Error(f"the rank is more than {MAX_RANK}", hint="merge the axes that stay together")
    if symbolic := [item for item in items if _SYMBOLIC.search(item)]:
        raise Unsupported(f"the size {symbolic[0]} is symbolic")
    for item in items:
        if not _WHOLE.fullmatch(item) or int(item) < 0:
            raise Error(f"a size cannot be {item!r}", hint="give whole numbers, separated by commas")
    return tuple(map(int, items)), dtype


def _order(row: Row, rank: int) -> tuple[int, ...]:
    orders, swapped = _ORDER.findall(row.text), _SWAPPED.findall(row.text)
    order = list(range(rank))
    if len(orders) == 1 and not swapped:
        written = _items("".join(orders[0]))
        order = [_axis(item, rank) for item in written]
        if sorted(order) != list(range(rank)):
            raise Error(f"[{', '.join(written)}] is no order of {rank} axes", hint=f"name each of 0 to {rank - 1} once")
    elif not orders and sorted(which for which, _ in swapped) == ["0", "1"]:
        first, second = (_axis(item, rank) for _, item in swapped)
        order[first], order[second] = second, first
    elif orders or swapped:
        raise Error("this row must give one order, or one pair of axes to swap", hint="put each row on its own line")
    elif "aten.t" in row.ops and rank <= 2:
        order.reverse()
    else:
        hint = f"{_EXAMPLE}; a table of aten.t needs that title, and matrices"
        raise Error("this row does not say how its axes move", hint=hint)
    return tuple(order)


def _axis(text: str, rank: int) -> int:
    if not _WHOLE.fullmatch(text) or not -rank <= int(text) < rank:
        raise Error(f"a tensor of rank {rank} has no axis {text}", hint="axes count from 0, or back from -1")
    return int(text) % rank
