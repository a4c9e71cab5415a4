"""The device functions that read an operand: any layout, any expression, zeros outside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kgen.emit.addressing import Indices
from kgen.emit.expression import vector_code
from kgen.emit.params import Params
from kgen.emit.vectors import load_text, run_conditions
from kgen.engines.contraction.facts import Layout
from kgen.engines.draft import Draft
from kgen.model.build import cast
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.loops import Group, Loop
from kgen.symbolic import ZERO
from kgen.tables.dtypes import DType

_LEAST_HELD = 2  # elements for each load; fewer would take more registers than their values do


@dataclass(frozen=True)
class Reader:
    """What `contraction/reader.j2` spells out."""

    name: str
    dtype: DType
    width: int
    arguments: list[str]
    declarations: list[str]
    exists: str
    lines: list[str]  # these declare `value`
    address: str | None  # if it is copied asynchronously
    is_hot: bool = field(default=False, kw_only=True)  # all blocks read its few lines, and would queue for them at L2


@dataclass(frozen=True)
class Held:
    """An operand's loads as they come. Nothing waits for them until `lines` work out `value`."""

    members: list[str]
    loads: list[str]
    lines: list[str]


@dataclass(frozen=True)
class MatrixReader(Reader):
    row: str  # m or n
    k_major: bool
    held: Held | None = None


def readers(
    draft: Draft,
    params: Params,
    form: Contraction,
    layouts: tuple[Layout, Layout],
    widths: tuple[int, int],
    copies: tuple[bool, bool] = (False, False),
    holds: bool = False,
) -> list[MatrixReader]:
    """`copies` ask for cp.async, for an operand that allows it. `holds` keeps widening apart from loading."""
    sides = (("a", "m", form.a, form.m), ("b", "n", form.b, form.n))
    return [
        reader(draft, params, name, operand, {"batch": form.batch, row: rows, "k": form.k}, layout, width, copy, holds)
        for (name, row, operand, rows), layout, width, copy in zip(sides, layouts, widths, copies, strict=True)
    ]


def can_copy(operand: Operand, width: int) -> bool:
    return operand.plain is not None and width * operand.dtype.bits >= 32


def reader(
    draft: Draft,
    params: Params,
    name: str,
    operand: Operand,
    groups: Mapping[str, Group],  # batch, the rows and k
    layout: Layout,
    width: int,
    copy: bool = False,
    holds: bool = False,
) -> MatrixReader:
    _, row, _ = groups
    indices, accesses, (own, *twins) = Indices(params, groups), operand.accesses, operand.halves
    for half in operand.halves:
        draft.require(run_conditions(half.main, accesses, layout.along, width))
    declarations = indices.declarations(accesses)
    exists = " && ".join([*(f"{index} < {indices.extent(index)}" for index in (row, "k")), *indices.guards(accesses)])
    copied = operand.plain if copy and can_copy(operand, width) else None
    lines = [] if copied else value_lines(draft, indices, name, own, layout.along, width)
    address, dtype = indices.address(name, copied) if copied else None, operand.dtype
    for twin in twins:
        is_odd = f"{row} & 1"  # written so, the compiler knows it wherever a thread has neighbouring rows
        if address and twin.plain:
            address = f"{is_odd} ? {indices.address('twin', twin.plain)} : {address}"
        else:
            others = [*value_lines(draft, indices, "twin", twin, layout.along, width), "return value;"]
            lines = [f"if ({is_odd}) {{", *(f"  {line}" for line in others), "}", *lines]
    is_widened = operand.main is not None and operand.main.dtype.bits < operand.dtype.bits <= 16
    holds = holds and is_widened and not twins and width >= _LEAST_HELD * len(operand.loads)
    held = _held(draft, indices, name, own, layout.along, width) if holds else None
    return MatrixReader(
        name, dtype, width, list(groups), declarations, exists, lines, address, row, layout.k_major, held
    )


def _held(draft: Draft, indices: Indices, name: str, operand: Operand, along: Loop | None, width: int) -> Held:
    members, loads, vectors = [], [], {}
    for index, (node, access) in enumerate(operand.loads.items()):
        member, count = f"{name}{index or ''}", 1 if access.stride(along) == ZERO else width
        if access.dtype.is_packed and access.is_affine and draft.assume(access.aligned(along, count)):
            kind, load = "Nibbles", f"load_nibbles<{count}>({indices.address(member, access)})"
        else:
            kind, load = "Vec", load_text(draft.assume, indices, member, access, along, count)
        members.append(f"{kind}<{node.dtype}, {count}> {member};")
        loads.append(load)
        vectors[node] = f"held.{member}" if count == width else f"repeat<{width}>(single(held.{member}[0]))"
    return Held(
        members, loads, vector_code({"value": cast(operand.value, operand.dtype)}, vectors, width, indices.params)
    )


def value_lines(
    draft: Draft, indices: Indices, name: str, operand: Operand, along: Loop | None, width: int
) -> list[str]:
    """Statements that declare `value`: `width` elements of the operand along a loop."""
    names = {node: f"{name}{index or ''}" for index, node in enumerate(operand.loads)}
    texts = {n: load_text(draft.assume, indices, names[n], x, along, width) for n, x in operand.loads.items()}
    if operand.plain:
        return vector_code({"value": operand.value}, texts, width, indices.params)
    lines = [f"const Vec<{node.dtype}, {width}> {names[node]} = {text};" for node, text in texts.items()]
    return lines + vector_code({"value": cast(operand.value, operand.dtype)}, names, width, indices.params)
