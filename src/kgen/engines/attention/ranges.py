"""Which tiles a mask leaves empty or full: its expression over a whole tile, in the ranges of `library/ranges.cuh`.

A position has the range of the tile. A part that is the same for the whole tile is worked out. A part that reads
memory across the tile is *surveyed*: a small launch first finds its least and its greatest value in each tile.
What is left, such as a test of floats, may be anything that its type holds, which is always safe.
"""

from dataclasses import dataclass

from kgen.engines.attention.writing import Writer, outermost
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.model.graph import Apply, Cast, Node, walk
from kgen.normal.attention import Scored, varies
from kgen.normal.loops import Access, Group, Loop, dense_access, extent_of
from kgen.symbolic import ONE, ZERO, ceil_div
from kgen.tables.dtypes import BOOL, S64

_SURVEY_THREADS = 512  # for a tile of rows by keys. A warp alone would wait for memory hundreds of times in turn.
_RULES = {
    "+": "sum",
    "-": "difference",
    "*": "product",
    "//": "quotient",
    "%": "remainder",
    "neg": "negated",
    "<": "less",
    "<=": "at_most",
    ">": "greater",
    ">=": "at_least",
    "==": "equal",
    "!=": "unequal",
    "and": "least",
    "or": "greatest",
    "not": "opposite",
    "min": "least",
    "max": "greatest",
    "abs": "magnitude",
    "where": "choice",
    "clamp": "clamped",
    "shift_right": "shifted",
}


@dataclass(frozen=True)
class Survey:
    """A table with the two ends of a value's range in each tile."""

    table: Access
    tiles: dict[str, Group]  # the indices `m_tile` and `n_tile`, each of which has no loop if the value ignores it


@dataclass(frozen=True, kw_only=True)
class _SurveyCode(KernelCode):
    template = "attention/survey.j2"
    value: list[str]
    split: list[str]
    sides: tuple[int, int]
    extents: tuple[str, str]
    address: str


def _is_surveyed(form: Scored, node: Node) -> bool:
    """Only where that costs about as much as reading it once."""
    axes = [group for group in (form.m, form.n) if varies(node, group)]
    loads = [x for x in walk([node]) if x in form.leaves and not form.leaves[x].counts]
    whole = [x for x in loads if all(varies(x, axis) for axis in axes)]
    # Floats that each head has to itself are a bias, whose -inf are too rare to be worth a second read.
    if form.batch and any(x.dtype.is_float and all(varies(x, (y,)) for y in (*form.batch, *form.m)) for x in whole):
        return False
    return bool(axes) and not node.dtype.is_float and any(len(axes) == 1 or form.leaves[x].is_affine for x in whole)


def surveyed(form: Scored) -> list[Node]:
    return outermost(filter(None, [form.keep]), lambda node: _is_surveyed(form, node))


def launch_surveys(draft: Draft, form: Scored, tile: tuple[int, int]) -> dict[Node, Survey]:
    return {node: _launch_survey(draft, form, node, tile) for node in surveyed(form)}


def _launch_survey(draft: Draft, form: Scored, node: Node, tile: tuple[int, int]) -> Survey:
    axes = {name: side for name, side in zip("mn", tile, strict=True) if varies(node, getattr(form, name))}
    tiles: dict[str, Group] = {"m_tile": (), "n_tile": ()}
    tiles |= {f"{name}_tile": (Loop(ceil_div(extent_of(getattr(form, name)), side)),) for name, side in axes.items()}
    batch = tuple(loop for loop in form.batch if varies(node, (loop,)))
    cells = (*batch, *tiles["m_tile"], *tiles["n_tile"])
    draft.require([extent_of(cells).at_most(INDEX_LIMIT)])
    table = dense_access(draft.scratch(extent_of(cells) * 2 * S64.bytes), S64, (*cells, Loop(ONE + ONE)))
    writer = Writer(draft, draft.params([*form.accesses, table]), form)
    where = writer.indices(cell=cells)
    firsts = {"m": "0", "n": "0"} | {x: f"{where.name(tiles[x + '_tile'][0])} * {side}" for x, side in axes.items()}
    split = [*where.split("cell"), *(f"const int {name} = {first};" for name, first in firsts.items())]
    split.append(f"const int batch = {where.value('batch', dense_access(table.pointer, S64, batch).offset)};")
    code = _SurveyCode(
        value=writer.function(writer.indices("m", "n", batch=batch), node, {}),
        split=split,
        sides=(axes.get("m", 1), axes.get("n", 1)),
        extents=(writer.extent("m"), writer.extent("n")),
        address=where.address("ranges", table, writable=True),
    )
    threads = _SURVEY_THREADS if len(axes) == 2 else draft.target.lanes
    warps = threads // draft.target.lanes
    ends_bytes = 2 * S64.bytes * warps * (warps > 1)
    draft.launch("survey", code, writer.params, blocks=extent_of(cells), threads=threads, shared_bytes=ends_bytes)
    return Survey(table, tiles)


def range_code(writer: Writer[Scored], surveys: dict[Node, Survey]) -> list[str]:
    """The body of `range_of_mask(p, batch, m_tile, n_tile, first_m, last_m, first_n, last_n)`."""
    form = writer.form
    if not form.keep:
        return []

    def is_point(node: Node) -> bool:
        return not varies(node, form.m) and not varies(node, form.n)

    def follows(node: Node) -> bool:
        has_rule = isinstance(node, Cast) or (isinstance(node, Apply) and node.function.name in _RULES)
        is_whole = not any(arg.dtype.is_float for arg in node.args)
        return has_rule and is_whole and node not in surveys and not is_point(node)

    nodes = walk([form.keep], stop=lambda node: not follows(node))
    points = [node for node in nodes if is_point(node)]
    lines, values = writer.scalars(writer.indices("batch"), points, {}, [x.table for x in surveys.values()])
    text = {node: f"exactly({value})" for node, value in zip(points, values, strict=True)}
    positions = {x: form.leaves[x] for x in nodes if x in form.leaves and form.leaves[x].counts and x not in text}
    loops: dict[Loop, str] = {}
    for name in "mn":
        if any(varies(node, getattr(form, name)) for node in positions):
            lines += _loop_ranges(writer, name, loops)
    for node in (node for node in nodes if node not in text):
        args = ", ".join(text[arg] for arg in node.args if arg in text)
        if node in surveys:
            address = writer.indices("batch", **surveys[node].tiles).address("ranges", surveys[node].table)
            value = f"bit_cast<Range>(load<2>({address}))"
        elif node in positions and len(node.dims) == 1:
            (loop,) = (loop for loop in loops if positions[node].stride(loop) != ZERO)
            value = loops[loop]
        elif isinstance(node, Apply) and follows(node):
            value = _held(f"range_{_RULES[node.function.name]}({args})", node)
        elif follows(node):
            value = f"range_unequal({args}, exactly(0))" if node.dtype == BOOL else _held(args, node)
        else:
            value = _held("any_value()", node) if node.dtype != BOOL else "Range{0, 1}"
        text[node] = f"range{len(text)}"
        lines.append(f"const Range {text[node]} = {value};")
    return [*lines, f"return {text[form.keep]};"]


def _held(value: str, node: Node) -> str:
    """Arithmetic that leaves its type wraps, or saturates."""
    return value if node.dtype in (BOOL, S64) else f"held_in({value}, {node.dtype.lowest}ll, {node.dtype.largest}ll)"


def _loop_ranges(writer: Writer[Scored], name: str, found: dict[Loop, str]) -> list[str]:
    """An inner loop runs through all its values unless the outer ones stand still."""
    group = getattr(writer.form, name)
    ends = writer.indices(**{f"first_{name}": group}), writer.indices(**{f"last_{name}": group})
    lines = [*ends[0].split(f"first_{name}"), *ends[1].split(f"last_{name}")]
    still: list[str] = []
    for place, loop in enumerate(group):
        first, last = (end.name(loop) for end in ends)
        value, found[loop] = f"Range{{{first}, {last}}}", f"along_{name}{place}"
        if still:
            value = f"{' && '.join(still)} ? {value} : Range{{0, {writer.params.count(name, loop.extent)} - 1}}"
        lines.append(f"const Range {found[loop]} = {value};")
        still.append(f"{first} == {last}")
    return lines
