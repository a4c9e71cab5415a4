"""Writes loads and stores of several elements along one loop, as wide as each tensor allows."""

from collections.abc import Iterable
from dataclasses import replace

from kgen.emit.addressing import Indices
from kgen.emit.expression import scalar_code, typed_literal
from kgen.model.graph import Node
from kgen.normal.loops import Access, Assume, Loop
from kgen.symbolic import ZERO, Int
from kgen.tables.dtypes import S32


def run_conditions(main: Access | None, others: Iterable[Access], along: Loop | None, width: int) -> list[Int]:
    """When runs of `width` elements along a loop exist whole or not at all, and `main` moves them in wide words."""
    if width == 1:
        return []
    if along is None or main is None or any(g.position.along(along) != ZERO for x in (main, *others) for g in x.guards):
        return [ZERO]
    return [along.extent.multiple_of(width), *main.aligned(along, width)]


def widest_run(holds: Assume, main: Access | None, others: Iterable[Access], along: Loop | None) -> int:
    """The most elements, up to 16 bytes of `main`, for which `run_conditions` hold."""
    width, others = 128 // main.dtype.bits if main else 1, list(others)
    while not holds(run_conditions(main, others, along, width)):
        width //= 2
    return width


def load_text(assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int) -> str:
    """An expression for a `Vec`."""
    lines, value = load_code(assume, indices, name, access, along, width)
    return "\n  ".join(["[&] {", *(f"  {line}" for line in lines), f"  return {value};", "}()"]) if lines else value


def load_code(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int
) -> tuple[list[str], str]:
    """Statements, and then an expression for a `Vec`."""
    if width > 1 and access.stride(along) == ZERO:
        lines, value = load_code(assume, indices, name, access, along, 1)
        return lines, f"repeat<{width}>({value})"
    if access.lookups:
        return _lookup_code(assume, indices, name, access, along, width)
    if not access.counts:
        return [], _run_text(assume, indices, name, access, along, width, indices.address(name, access))
    first = f"{access.dtype}({indices.offset(name, access)})"
    return (
        [],
        f"single({first})" if width == 1 else f"count_up<{width}>({first}, {_step(indices, name, access, along)})",
    )


def _step(indices: Indices, name: str, access: Access, along: Loop | None) -> str:
    return indices.params.offset(f"{name}_step", access.stride(along))


def _run_text(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int, address: str
) -> str:
    kind = "_packed" if access.dtype.is_packed else ""
    if assume(access.aligned(along, width)):
        return f"load{kind}<{width}>({address})"
    return f"gather{kind}<{width}>({address}, {_step(indices, name, access, along)})"


def _lookup_code(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int
) -> tuple[list[str], str]:
    """No address is used until its positions are known to be inside, so no value can lead it astray."""
    together = assume(access.uniform(along, width))
    loads, lines, offset, inside = _found(assume, indices, name, access, along, 1 if together else width)
    address, count = f"{indices.params.pointer(name, access)} + ({offset})", width if together else 1
    fill = f"Vec<{access.dtype}, {count}>{{}}"
    if not access.fills_with_zero_bits:
        fill = f"repeat<{count}>(single({typed_literal(access.fill, access.dtype)}))"
    if not access.dtype.is_packed and assume(access.aligned(along, count)):
        found = f"load_if({inside}, {address}, {fill})"
    else:
        found = f"({inside} ? {_run_text(assume, indices, name, access, along, count, address)} : {fill})"
    if together:
        return loads + lines, found
    lines.append(f"{name}_run.set(i, {found}[0]);")
    loop = [f"UNROLL for (int i = 0; i < {width}; ++i) {{", *(f"  {line}" for line in lines), "}"]
    return [*loads, f"Vec<{access.dtype}, {width}> {name}_run = {{}};", *loop], f"{name}_run"


def found_offset(assume: Assume, indices: Indices, name: str, access: Access) -> tuple[list[str], str, str]:
    """Statements; the offset of an element that is looked up; and whether it is inside, without which that is wild."""
    loads, lines, offset, inside = _found(assume, indices, name, access, None, 1)
    return loads + lines, offset, inside


def _found(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int
) -> tuple[list[str], list[str], str, str]:
    """Statements for the run and for its element `i`, that one's offset, and whether it is inside."""
    assert access.base
    params, base = indices.params, replace(access, offset=access.base, lookups=(), base=None)
    together, unsigned = width == 1, "u32" if params.offset_type == "int" else "u64"
    loads, lines, positions = _positions(assume, indices, name, access, along, width)
    terms, tests = [indices.offset(name, base), "0" if together else _times("i", _step(indices, name, base, along))], []
    for number, (lookup, position) in enumerate(zip(access.lookups, positions, strict=True)):
        at = f"{name}_at{number if len(positions) > 1 else ''}"
        lines.append(f"const {lookup.position.dtype} {at} = {position};")
        tests.append(f"is_inside({at}, {params.offset(f'{name}_limit', lookup.limit)})")
        # A wild position may wrap, which only unsigned numbers may do.
        terms.append(_times(f"{unsigned}({at})", params.offset(f"{name}_pitch", lookup.stride)))
    return loads, lines, " + ".join(term for term in terms if term != "0") or "0", " & ".join(tests)


def _times(index: str, stride: str) -> str:
    return "0" if stride == "0" else index if stride == "1" else f"{index} * {stride}"


def _positions(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int
) -> tuple[list[str], list[str], list[str]]:
    """Statements for the run, statements for its element `i` (the only one, if the width is 1), and each position."""
    sums: dict[Node, str] = {}
    known: dict[Node, str] = {}
    loads: list[str] = []
    for lookup in access.lookups:
        if lookup.affine and lookup.position.dtype == S32:
            sums[lookup.position] = indices.value(f"{name}_at", lookup.affine)
            if width > 1 and (step := lookup.affine.along(along)) != ZERO:
                sums[lookup.position] += " + " + _times("i", indices.params.count(f"{name}_step", step))
    for lookup in (lookup for lookup in access.lookups if lookup.position not in sums):
        for node, leaf in (pair for pair in lookup.leaves.items() if pair[0] not in known):
            by = f"{name}_by{len(known) or ''}"
            lines, value = load_code(assume, indices, by, leaf, along, width)
            loads += [*lines, f"const auto {by} = {value};"]
            known[node] = f"{by}[{'i' if width > 1 else '0'}]"
    roots = [lookup.position for lookup in access.lookups]
    lines, texts = scalar_code([x for x in roots if x not in sums], known, indices.params, prefix=f"{name}_part")
    return loads, lines, [sums.get(root) or texts.pop(0) for root in roots]


def store_text(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int, value: str
) -> str:
    address = indices.address(name, access, writable=True)
    if assume(access.aligned(along, width)):
        return f"store({address}, {value});"
    return f"scatter({address}, {_step(indices, name, access, along)}, {value});"
