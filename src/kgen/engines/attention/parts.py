"""The work on each score, without the parts that are the same for a whole row or a whole key."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kgen.engines.attention.writing import Writer, outermost
from kgen.model.graph import Const, Extent, Node, Param, walk
from kgen.normal.attention import Scored, varies

_MOST_KEY_BYTES = 16


@dataclass(frozen=True)
class PartsCode:
    """What `attention/parts.j2` spells out."""

    row_members: list[str]  # the parts of the formulas and the mask that are the same for all keys
    row: list[str]
    key_members: list[str]  # those that read memory, and are the same for all rows
    key: list[str]
    key_bytes: int
    loads: bool  # a formula reads memory for each score
    keeps: list[str]  # none if there is no mask


def _roots(form: Scored) -> list[Node]:
    return [*form.formulas, *filter(None, [form.keep])]


def _reads(form: Scored, root: Node, known: Collection[Node] = ()) -> bool:
    """Whether it reads memory for each key."""
    loads = (x for x in walk([root], stop=known.__contains__) if x in form.leaves and x not in known)
    return any(not form.leaves[x].counts and varies(x, form.n) for x in loads)


def key_parts(form: Scored) -> list[Node]:
    """The widest first, so that a struct of them has no gaps."""

    def is_part(node: Node) -> bool:
        return not varies(node, form.m) and not form.is_scored(node) and _reads(form, node)

    parts = sorted(outermost(_roots(form), is_part, form.products), key=lambda node: -node.dtype.bytes)
    ends = itertools.accumulate(node.dtype.bytes for node in parts)
    return [node for node, end in zip(parts, ends, strict=True) if end <= _MOST_KEY_BYTES]


def key_bytes(form: Scored) -> int:
    used = sum(node.dtype.bytes for node in key_parts(form))
    return next(size for size in (0, 4, 8, _MOST_KEY_BYTES) if used <= size)


def parts_code(writer: Writer[Scored], members: Mapping[str, Node]) -> tuple[PartsCode, list[list[str]]]:
    """With the body of a function for each formula. A `Row` also has these `members`."""
    form = writer.form

    def is_fixed(node: Node) -> bool:
        return not isinstance(node, Const | Extent | Param) and not varies(node, form.n) and not form.is_scored(node)

    of_key = {node: f"part{number}" for number, node in enumerate(key_parts(form))}
    fixed = outermost(_roots(form), is_fixed, [*form.products, *of_key])
    of_row = {node: f"part{number}" for number, node in enumerate(fixed)}
    known = {x: f"score{number or ''}" for number, x in enumerate(form.products)}
    known |= {x: f"row.{name}" for x, name in of_row.items()} | {x: f"key.{name}" for x, name in of_key.items()}
    row_lines, row_values = writer.scalars(writer.indices("batch", "m"), [*members.values(), *of_row], {})
    key_lines, key_values = writer.scalars(writer.indices("batch", "n"), list(of_key), {})
    indices = writer.indices("batch", "m", "n")
    bodies = [writer.function(indices, formula, known) for formula in form.formulas]
    code = PartsCode(
        row_members=[*(f"Sum {name};" for name in members), *(f"{x.dtype} {name};" for x, name in of_row.items())],
        row=[*row_lines, f"return {{{', '.join(['batch', 'm', *row_values])}}};"],
        key_members=[f"{node.dtype} {name};" for node, name in of_key.items()],
        key=[*key_lines, f"return {{{', '.join(key_values)}}};"],
        key_bytes=key_bytes(form),
        loads=any(_reads(form, formula, known) for formula in form.formulas),
        keeps=writer.function(indices, form.keep, known) if form.keep else [],
    )
    return code, bodies
