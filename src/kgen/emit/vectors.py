"""Writes loads and stores of several elements along one loop, as wide as each tensor allows."""

from collections.abc import Callable, Iterable

from kgen.emit.addressing import Indices
from kgen.normal.loops import Access, Loop
from kgen.symbolic import ZERO, Int

# Says whether some conditions hold for the problem at hand, and may record that they were relied on.
Assume = Callable[[Iterable[Int]], bool]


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
    address, kind = indices.address(name, access), "_packed" if access.dtype.is_packed else ""
    if width > 1 and access.stride(along) == ZERO:
        return f"repeat<{width}>(load{kind}<1>({address}))"
    if assume(access.aligned(along, width)):
        return f"load{kind}<{width}>({address})"
    return f"gather{kind}<{width}>({address}, {indices.params.offset(f'{name}_step', access.stride(along))})"


def store_text(
    assume: Assume, indices: Indices, name: str, access: Access, along: Loop | None, width: int, value: str
) -> str:
    address = indices.address(name, access, writable=True)
    if assume(access.aligned(along, width)):
        return f"store({address}, {value});"
    return f"scatter({address}, {indices.params.offset(f'{name}_step', access.stride(along))}, {value});"
