"""Writes loads and stores of several elements along one loop, as wide as each tensor allows."""

from collections.abc import Iterable
from dataclasses import replace

from kgen.emit.addressing import Indices
from kgen.emit.expression import scalar_code
from kgen.normal.loops import Access, Loop
from kgen.normal.loops import Assume as Assume
from kgen.symbolic import ZERO, Int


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
    if width > 1 and access.stride(along) == ZERO:
        return f"repeat<{width}>({load_text(assume, indices, name, access, along, 1)})"
    if access.counts:
        first = f"{access.dtype}({indices.offset(name, access)})"
        return (
            f"single({first})" if width == 1 else f"count_up<{width}>({first}, {_step(indices, name, access, along)})"
        )
    if access.lookups:
        return _lookup_text(assume, indices, name, access, along, width)
    return _run_text(assume, indices, name, access, along, width, indices.address(name, access))


def _step(indices: Indices, name: str, access: Access, along: Loop | None) -> str:
    return indices.params.offset(f"{name}_step", access.stride(along))


def _run_text(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int, address: str
) -> str:
    kind = "_packed" if access.dtype.is_packed else ""
    if assume(access.aligned(along, width)):
        return f"load{kind}<{width}>({address})"
    return f"gather{kind}<{width}>({address}, {_step(indices, name, access, along)})"


def _lookup_text(assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int) -> str:
    """No address is used until its positions are known to be inside, so no value can lead it astray."""
    assert access.base
    params, base = indices.params, replace(access, offset=access.base, lookups=(), base=None)
    together = assume(access.uniform(along, width))
    leaves = {node: leaf for lookup in access.lookups for node, leaf in lookup.leaves.items()}
    names = {node: f"{name}_by{number or ''}" for number, node in enumerate(leaves)}
    loads = [
        f"const auto {names[node]} = {load_text(assume, indices, names[node], leaf, along, 1 if together else width)};"
        for node, leaf in leaves.items()
    ]
    elements = {node: f"{text}[{'0' if together else 'i'}]" for node, text in names.items()}
    lines, positions = scalar_code([lookup.position for lookup in access.lookups], elements, params, prefix="part")
    address, tests = indices.address(name, base), []
    for number, (lookup, position) in enumerate(zip(access.lookups, positions, strict=True)):
        at, limit = f"at{number or ''}", params.offset(f"{name}_limit", lookup.limit)
        lines.append(f"const {lookup.position.dtype} {at} = {position};")
        tests.append(f"is_inside({at}, {limit})")
        address += f" + {params.offset_type}({at}) * {params.offset(f'{name}_pitch', lookup.stride)}"
    vector, inside = f"Vec<{access.dtype}, {width}>", " && ".join(tests)
    if together:
        body = [
            *lines,
            f"return {inside} ? {_run_text(assume, indices, name, access, along, width, address)} : {vector}{{}};",
        ]
    else:
        address += f" + i * {_step(indices, name, base, along)}" if base.stride(along) != ZERO else ""
        lines.append(f"if ({inside}) found.set(i, {_run_text(assume, indices, name, base, along, 1, address)}[0]);")
        loop = [f"UNROLL for (int i = 0; i < {width}; ++i) {{", *(f"  {line}" for line in lines), "}"]
        body = [f"{vector} found = {{}};", *loop, "return found;"]
    return "\n  ".join(["[&]() __attribute__((always_inline)) {", *(f"  {line}" for line in (*loads, *body)), "}()"])


def store_text(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int, value: str
) -> str:
    address = indices.address(name, access, writable=True)
    if assume(access.aligned(along, width)):
        return f"store({address}, {value});"
    return f"scatter({address}, {_step(indices, name, access, along)}, {value});"
