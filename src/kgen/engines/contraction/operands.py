"""The device functions that read an operand: any layout, any expression, zeros outside it."""

from collections.abc import Mapping
from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.emit.expression import vector_code
from kgen.emit.params import Params
from kgen.emit.vectors import load_text, run_conditions
from kgen.engines.contraction.facts import Layout
from kgen.engines.draft import Draft
from kgen.model.build import cast
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.loops import Group, Loop
from kgen.tables.dtypes import DType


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


@dataclass(frozen=True)
class MatrixReader(Reader):
    row: str  # m or n
    k_major: bool


def readers(
    draft: Draft,
    params: Params,
    form: Contraction,
    layouts: tuple[Layout, Layout],
    widths: tuple[int, int],
    copies: tuple[bool, bool] = (False, False),
) -> list[MatrixReader]:
    """`copies` ask for cp.async, for an operand that allows it."""
    sides = (("a", "m", form.a, form.m), ("b", "n", form.b, form.n))
    return [
        reader(draft, params, name, operand, {"batch": form.batch, row: rows, "k": form.k}, layout, width, copy)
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
    return MatrixReader(name, dtype, width, list(groups), declarations, exists, lines, address, row, layout.k_major)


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
