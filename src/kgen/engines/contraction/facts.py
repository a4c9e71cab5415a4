"""The numbers of one contraction that every engine's choices and costs start from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kgen.emit.vectors import widest_run
from kgen.engines.contraction.spread import Spread, picked_bytes, spread_of
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.schedule import Request
from kgen.model.graph import Apply, Node, is_join, walk
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.folds import Fold
from kgen.normal.loops import Access, Group, Loop, dims_of, extent_of, format_extents, innermost
from kgen.plan import Tiling
from kgen.symbolic import ONE, Int, Values, ceil_div
from kgen.tables.targets import Target

_WIDEST_PAIRS = 8
_FEW_PHASES = 8
_NEAR_STRIDE = 4
_FOUR_BIT_FLOAT_OPS = 16  # to widen one alone
_PIECE_OPS = 11  # to load one more piece of a concat, and join it
_EXP_OPS = 3  # beyond a simple instruction: the special function unit is slower


@dataclass(frozen=True)
class Layout:
    """How an operand lies in memory."""

    k_major: bool  # contiguous along k; otherwise along its rows (m for a, n for b)
    along: Loop | None
    width: int  # the elements that one load can take along that loop
    element_bytes: float
    total_bytes: float
    address_ops: int = 0  # about how many instructions a load spends on splitting its indices and testing its guards
    pitch_bytes: int = 0  # from one run along that loop to the next
    value_ops: int = 0  # about how many instructions work one element out, if it has several loads


@dataclass(frozen=True)
class Facts:
    target: Target
    batch: int
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    out_width: int  # the elements that one store can take along n
    out_bytes: float  # all that the epilogue reads and writes
    epilogue_ops: int  # about how many instructions it takes for each element
    spread: Spread | None = None  # the batch then has only the groups in use, and the ragged side is one group's

    @property
    def total_bytes(self) -> float:
        return self.a.total_bytes + self.b.total_bytes + self.out_bytes

    def tiles(self, block_m: int, block_n: int) -> int:
        sides = (("m", self.m, block_m), ("n", self.n, block_n))
        counts = (
            self.spread.tiles(x) if self.spread and self.spread.side == name else ceil_div(extent, x)
            for name, extent, x in sides
        )
        return round(self.batch * math.prod(counts))

    def short_runs_us(self, layout: Layout, rows: int, block_k: int) -> float:
        """Memory is slower where a step asks for only a line of each row of an operand that is read once."""
        run_bytes = (block_k if layout.k_major else rows) * layout.element_bytes
        if not 0 < run_bytes < layout.pitch_bytes:
            return 0
        return layout.total_bytes / self.target.bytes_per_us * min(2, 128 / run_bytes) ** 2 / 16

    def both_short_runs_us(self, tile: tuple[int, int, int]) -> float:
        block_m, block_n, block_k = tile
        return self.short_runs_us(self.a, block_m, block_k) + self.short_runs_us(self.b, block_n, block_k)

    def tile_bytes(self, block_m: int, block_n: int) -> float:
        """What one tile reads of the two operands."""
        return (min(block_m, self.m) * self.a.element_bytes + min(block_n, self.n) * self.b.element_bytes) * self.k


def facts_of(form: Contraction, request: Request) -> Facts:
    values, epilogue = request.values, form.epilogue
    spread, (batch, m, n, k) = spread_of(form, values), extents_of(form, values)

    def layout(operand: Operand, rows: Group) -> Layout:
        found = layout_of(operand, rows, form.k, request)
        if not operand.is_picked:
            return found
        tensors = {access.pointer.buffer: access for access in operand.accesses}  # a pair's may be two halves of one
        return replace(found, total_bytes=picked_bytes(form, _bytes(tensors.values(), values), values))

    return Facts(
        request.target,
        *(batch, m, n, k),
        layout(form.a, form.m),
        layout(form.b, form.n),
        _out_width(form, request),
        _touched_bytes(epilogue.accesses, values),
        _folding_ops(form) if epilogue.row_folds else sum(map(_ops, epilogue.nodes)),
        spread,
    )


def extents_of(form: Contraction, values: Values) -> list[int]:
    """Of the batch, m, n and k, as `Facts` has them."""
    extents = {side: extent_of(getattr(form, side))(values) for side in ("batch", "m", "n", "k")}
    if (spread := spread_of(form, values)) and spread.side == "k":
        extents["k"] = ceil_div(spread.rows, spread.groups)
    elif spread:
        extents |= {"batch": round(extents["batch"] * spread.used / spread.groups), spread.side: spread.longest}
    elif form.groups:
        extents["batch"] = form.groups.others(form.batch)(values)
    return list(extents.values())


def _out_width(form: Contraction, request: Request) -> int:
    """In sums, of which an interleaved pair has two for each output."""
    epilogue = form.epilogue
    if epilogue.interleaved:
        return 2 * min(
            _WIDEST_PAIRS, widest_run(request.holds, epilogue.main, epilogue.accesses, innermost(form.n[:-1]))
        )
    return widest_run(request.holds, epilogue.main, epilogue.accesses, innermost(form.n))


def layout_of(operand: Operand, rows: Group, k: Group, request: Request) -> Layout:
    main = operand.main
    k_major = bool(k) and not (main and main.stride(innermost(rows)) == ONE and main.stride(innermost(k)) != ONE)
    if main and k_major:
        # Every other pixel of a row is still nearer than the next channel.
        by_row, by_k = (main.stride(innermost(group))(request.values) for group in (rows, k))
        k_major = not 1 < by_row <= _NEAR_STRIDE < by_k
    along = innermost(k if k_major else rows)
    width = min(widest_run(request.holds, x.main, x.loads.values(), along) for x in operand.halves)
    total_bytes = _touched_bytes(operand.accesses, request.values)
    if main is None:
        return Layout(k_major, along, width, 0, total_bytes)
    nodes = walk([operand.value])
    joins = sum(map(is_join, nodes))
    splits = len(rows[1:]) + len(k[1:]) if main.guards or len(k) > 1 else 0
    address_ops = 6 * splits + 8 * len(main.guards) + _PIECE_OPS * joins
    pitch_bytes = main.stride(innermost(rows if k_major else k))(request.values) * main.dtype.bits // 8
    value_ops = sum(_ops(node) for node in nodes if not is_join(node)) if len(operand.loads) > 1 else 0
    value_ops += _FOUR_BIT_FLOAT_OPS * (main.dtype.is_float and main.dtype.is_packed)
    return Layout(k_major, along, width, main.dtype.bits / 8, total_bytes, address_ops, pitch_bytes, value_ops)


def _bytes(accesses: Iterable[Access], values: Values) -> float:
    return sum(access.span(values) * access.dtype.bits / 8 for access in accesses)


def _touched_bytes(accesses: Iterable[Access], values: Values) -> float:
    """Of a table that is looked up in, such as an embedding, most may never be read."""
    return sum((x.touched(values) if x.lookups else x.span(values)) * x.dtype.bits / 8 for x in accesses)


def _folding_ops(form: Contraction) -> int:
    """What is worked out once for a row does not count."""
    folds = [node for node in form.epilogue.nodes if isinstance(node, Fold)]
    powers = [node for node in form.varying if isinstance(node, Apply) and node.function.name == "fast_exp"]
    return sum(map(_ops, form.varying)) + sum(len(fold.start) ** 2 for fold in folds) + _EXP_OPS * len(powers)


def _ops(node: Node) -> int:
    return (
        1 + int(node.function.roundoffs) if isinstance(node, Apply) and node.function.roundoffs > 1 else bool(node.args)
    )


def index_conditions(form: Contraction) -> list[Int]:
    return [extent_of(group).at_most(INDEX_LIMIT) for group in (form.batch, form.m, form.n, form.k)]


def begin(draft: Draft, form: Contraction, engine: str, tile: tuple[int, ...], k_steps: int) -> None:
    """Record what is the same for every engine. `k_steps` is how many make its loop over k wrap around."""
    draft.require([*form.conditions, *index_conditions(form)])
    kind = "grouped_" if form.ragged else "chosen_" if form.groups else ""
    draft.label = f"{kind}{engine}_{form.a.dtype}_{'x'.join(map(str, tile))}"
    block_m, block_n, block_k = tile
    draft.tilings += [
        *(Tiling(loop.dims, 3, 7) for loop in form.batch[:1] if form.groups),
        Tiling(dims_of(form.batch[bool(form.groups) :]), 1, 2),
        _side(form.m, block_m, (2 if form.batch else 4) * block_m + 1),
        _side(form.n, block_n, (4 if form.ragged == "n" else 1) * block_n + 1),
        Tiling(dims_of(form.k), block_k, k_steps * block_k + 1, summed=True),
    ]


def signature(form: Contraction, values: Values) -> str:
    groups = (form.batch, form.m, form.n, form.k)
    loops = [(letter, loop) for letter, group in zip("bmnk", groups, strict=True) for loop in group]

    def tensor(access: Access) -> str:
        strides = sorted(((access.stride(loop)(values), letter) for letter, loop in loops), reverse=True)
        dense = access.span(values) == math.prod(
            loop.extent(values) for _, loop in loops if access.stride(loop)(values)
        )
        order = "".join(f"{letter}{'' if dense else stride}" for stride, letter in strides if stride)
        windows = "".join(f"/{guard.position.constant(values)}:{guard.limit(values)}" for guard in access.guards)
        return f"{access.dtype}[{order}]{windows}{'@' * len(access.lookups)}"

    def part(nodes: Iterable[Node], accesses: Iterable[Access]) -> str:
        steps = (x.function.name if isinstance(x, Apply) else x.kind for x in nodes if isinstance(x, Apply | Fold))
        return ",".join([*map(tensor, accesses), *steps])

    def operand(x: Operand) -> str:
        return "&".join(part(walk([y.value]), y.loads.values()) + ("" if y.plain else f">{y.dtype}") for y in x.halves)

    extents = "x".join(format_extents(group, values) for group in groups)
    epilogue = part(form.epilogue.nodes, form.epilogue.accesses)
    kind = f"grouped_{form.ragged}" if form.ragged else "contraction"
    return " ".join([kind, extents, operand(form.a), operand(form.b), epilogue, *sorted(form.math)])


def _side(group: Group, tile: int, many: int) -> Tiling:
    """The phases of a stride multiply a side, and no size says so. Where they are many, its edges come sooner."""
    phases = math.prod(loop.extent.value for loop in group if not loop.dims and loop.extent.is_const)
    share = ceil_div(phases, _FEW_PHASES)
    return Tiling(dims_of(group), ceil_div(tile, share), ceil_div(many, share))
