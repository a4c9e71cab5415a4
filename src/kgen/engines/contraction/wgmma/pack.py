"""The pre-pass that writes an operand to the workspace as TMA needs it: evaluated, aligned, turned and in pieces."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.engines.contraction.facts import Layout
from kgen.engines.contraction.operands import MatrixReader, reader
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.engines.pipeline.tma import Slot
from kgen.normal.contraction import Operand
from kgen.normal.loops import Access, Group, Loop, dense_access, extent_of
from kgen.symbolic import ceil_div, lift, round_up
from kgen.tables.dtypes import TF32, DType

_THREADS = 256
_BYTES_PER_OP = 0.2
_LANES_ALONG = 4  # when turning: this many lanes write side by side, and the others read side by side
LINE_ALIGNMENT = 16 * _LANES_ALONG  # bytes


def varying(group: Group, operand: Operand) -> Group:
    """The loops that the operand is not broadcast along."""
    affines = [affine for access in operand.loads.values() for affine in access.affines]
    return tuple(loop for loop in group if any(loop in affine.coefficients for affine in affines))


def pack_cost(layout: Layout, elements: int, written_bytes: int) -> float:
    """What a pre-pass reads and writes, with its work on addresses counted as the bytes that take as long."""
    return layout.total_bytes + written_bytes + elements / layout.width * layout.address_ops * _BYTES_PER_OP + 1


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "contraction/wgmma/pack.j2"
    slot: Slot
    stored: DType
    run: int
    lines: int
    turned: bool
    count: str
    declarations: list[str]
    batch: str
    first: str
    first_line: str
    line_count: str
    address: str
    plane_stride: str | None
    reader: MatrixReader


def pack(
    draft: Draft, slot: Slot, operand: Operand, groups: tuple[Group, Group, Group], layout: Layout
) -> tuple[Access, list[Group]]:
    """Add the pre-pass. `groups` are the batch, the rows and k. Returns the copy, and its axes from the fastest."""
    batch, rows, k = groups
    fast, slow = (Loop(extent_of(group)) for group in ((k, rows) if slot.k_major else (rows, k)))
    planes, matrices = (Loop(lift(slot.planes)),) if slot.planes > 1 else (), (Loop(extent_of(batch)),) if batch else ()
    outer = planes + matrices
    run, turned = 16 // slot.dtype.bytes, layout.k_major != slot.k_major
    pitch = round_up(fast.extent, _LANES_ALONG * run)
    size = extent_of((*outer, slow)) * pitch * slot.dtype.bytes
    stored = operand.dtype if slot.dtype == TF32 else slot.dtype
    copy = dense_access(draft.scratch(size), stored, [*outer, slow, fast], pitch)

    width = min(layout.width, 4 if turned else run)
    lines = width if turned else 1
    along, across = Loop(pitch // (_LANES_ALONG * run)), Loop(ceil_div(slow.extent, lines))
    threads = (*matrices, *((along, across) if turned else (across, along)), Loop(lift(_LANES_ALONG)))
    draft.require([extent_of(threads).at_most(INDEX_LIMIT)])
    params = draft.params([*operand.loads.values(), copy])
    indices, read_as = (
        Indices(params, {"index": threads}),
        operand if slot.planes > 1 else replace(operand, dtype=stored),
    )
    places = {"batch": matrices, "line": (slow,), "first": (fast,)}
    code = _Code(
        slot=slot,
        stored=stored,
        run=run,
        lines=lines,
        turned=turned,
        count=params.count("threads", extent_of(threads)),
        declarations=indices.split("index"),
        batch=indices.name(threads[0]) if batch else "0",
        first=f"({indices.name(along)} * {_LANES_ALONG} + {indices.name(threads[-1])}) * RUN",
        first_line=f"{indices.name(across)} * LINES",
        line_count=params.count("lines", slow.extent),
        address=Indices(params, places).address("copy", copy, writable=True),
        plane_stride=params.offset("plane", copy.stride(planes[0])) if planes else None,
        reader=reader(draft, params, slot.name, read_as, {"batch": batch, slot.row: rows, "k": k}, layout, width),
    )
    draft.launch(f"pack_{slot.name}", code, params, blocks=ceil_div(extent_of(threads), _THREADS), threads=_THREADS)
    return copy, [(loop,) for loop in (fast, slow, *reversed(outer))]
