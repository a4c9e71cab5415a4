"""Writes elementwise graphs as C++."""

import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

from kgen.emit.params import Params
from kgen.model.graph import Apply, Cast, Const, Extent, Node, Param, is_join, walk
from kgen.normal.precision import holders
from kgen.tables.dtypes import BOOL, F32, F64, S32, S64, DType
from kgen.tables.functions import JOIN, Function

_LONGEST_INLINE = 72
# `library/indexing.cuh` defines it, for values that have no arithmetic.
_SELECT = Function("select", "c x y", "c ? x : y", lambda xp, c, x, y: xp.where(c, x, y))


def scalar_code(
    roots: Sequence[Node], leaves: Mapping[Node, str], params: Params, prefix: str = "t"
) -> tuple[list[str], list[str]]:
    """Statements, and then an expression for each root. `leaves` has the C++ of the loads, sums and reductions."""
    nodes = walk(roots, stop=leaves.__contains__)
    uses = Counter([*roots, *(arg for node in nodes if node not in leaves for arg in node.args)])
    lines: list[str] = []
    text: dict[Node, str] = dict(leaves)
    infix: set[Node] = set()
    for node in nodes:
        if node in leaves:
            continue
        args = [text[arg] for arg in node.args]
        match node:
            case Const():
                text[node] = literal(node.value, node.dtype)
            case Param():
                text[node] = params.scalar(node)
            case Extent():
                text[node] = params.extent(node)
            case Cast():
                text[node] = convert(args[0], node.args[0].dtype, node.dtype, node.wraps)
            case Apply() if node.function.is_operator:
                left, right = (f"({text[arg]})" if arg in infix else text[arg] for arg in node.args)
                text[node] = f"{left} {node.function.name} {right}"
                infix.add(node)
            case Apply():
                text[node] = f"{node.function.c_name}({', '.join(args)})"
            case _:
                raise TypeError(f"{type(node).__name__} must be given as a leaf")
        if node.args and (uses[node] > 1 or len(text[node]) > _LONGEST_INLINE):
            name = f"{prefix}{len(lines)}"
            lines.append(f"const {node.dtype} {name} = {text[node]};")
            text[node] = name
            infix.discard(node)
    return lines, [text[root] for root in roots]


def vector_code(results: Mapping[str, Node], vectors: Mapping[Node, str], width: int, params: Params) -> list[str]:
    """Statements that declare each result as a `Vec` of `width` elements. `vectors` names the leaves' own `Vec`s."""
    before, after = [], []
    vectors, joins = _joined(results, vectors)
    computed: dict[str, Node] = {}
    for name, result in results.items():
        node = _moved(result, vectors)
        if node in vectors:
            after.append(f"const Vec<{node.dtype}, {width}> {name} = {vectors[node]};")
        elif isinstance(node, Cast) and _converts_in_pairs(node.dtype) and node.args[0].dtype == F32:
            wide = vectors.get(node.args[0], f"wide_{name}")
            computed |= {} if node.args[0] in vectors else {wide: node.args[0]}
            after.append(f"const Vec<{node.dtype}, {width}> {name} = to_{node.dtype}({wide});")
        else:
            computed[name] = node
    if computed:
        lines, values = scalar_code(list(computed.values()), {n: f"{v}[i]" for n, v in vectors.items()}, params)
        lines += [f"{name}.set(i, {value});" for name, value in zip(computed, values, strict=True)]
        before = [f"Vec<{node.dtype}, {width}> {name} = {{}};" for name, node in computed.items()]
        before += [f"UNROLL for (int i = 0; i < {width}; ++i) {{", *(f"  {line}" for line in lines), "}"]
    return joins + before + after


def _joined(results: Mapping[str, Node], vectors: Mapping[Node, str]) -> tuple[dict[Node, str], list[str]]:
    """Pieces are joined a whole `Vec` at a time. Returns the `Vec`s with those, and the statements that make them."""
    found, lines = dict(vectors), list[str]()
    for node in walk(results.values(), stop=vectors.__contains__):
        if is_join(node) and node not in found and found.keys() >= {*node.args}:
            found[node] = f"{next(iter(results))}_joined{len(lines)}"
            lines.append(f"const auto {found[node]} = {JOIN.c_name}({', '.join(found[x] for x in node.args)});")
    return found, lines


def _moved(result: Node, vectors: Mapping[Node, str]) -> Node:
    """A narrow float that is only chosen from among others of its type is never converted."""
    if not isinstance(result, Cast) or not _is_narrow_float(dtype := result.dtype) or result in vectors:
        return result
    found: dict[Node, Node | None] = {}
    for node in walk([result], stop=vectors.__contains__):
        moved: Node | None = None
        if node in vectors:
            moved = node if node.dtype == dtype else None
        elif isinstance(node, Const):
            moved = Cast(dtype, (), (node,)) if node.dtype == F32 and dtype in holders(node) else None
        elif isinstance(node, Cast) and node.dtype.holds(dtype):
            moved = found[node.args[0]]
        elif isinstance(node, Apply) and node.function.name == "where":
            condition, x, y = node.args[0], found[node.args[1]], found[node.args[2]]
            if isinstance(condition, Cast) and condition not in vectors:
                condition = condition.args[0] if condition.args[0].dtype == BOOL else condition
            moved = x and y and Apply(dtype, node.dims, (condition, x, y), _SELECT)
        found[node] = moved
    return found[result] or result


def literal(value: int | float, dtype: DType) -> str:
    if not dtype.is_float:
        return str(value) if dtype == S32 and value > S32.lowest else f"{dtype}({int(value) % (1 << 64)}ull)"
    if not math.isfinite(value):
        bits = struct.unpack("I", struct.pack("f", value))[0]
        return f"{dtype}(bit_cast<f32>({bits:#x}u))"
    if dtype == F64:
        return repr(float(value))
    exact = struct.pack("f", value)
    shortest = next(x for digits in range(1, 10) if _as_f32(x := float(f"{value:.{digits}g}")) == exact)
    return f"{shortest!r}f"


def typed_literal(value: int | float, dtype: DType) -> str:
    """Of any type that holds it."""
    return convert(literal(value, dtype.work), dtype.work, dtype, wraps=True)


def _as_f32(value: float) -> bytes:
    return struct.pack("f", value) if abs(value) < F32.largest * (1 + F32.roundoff / 2) else b""


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _converts_in_pairs(dtype: DType) -> bool:
    return _is_narrow_float(dtype) and not (dtype.is_packed or dtype.is_exponent)


def convert(text: str, source: DType, to: DType, wraps: bool = False) -> str:
    """C++ that converts a value: to nearest even, and saturating where `to` does."""
    if source == to:
        return text
    if _is_narrow_float(source):
        return convert(f"from_{source}({text})", F32, to)
    if _is_narrow_float(to):
        return f"to_{to}({convert(text, source, F32) if F32.holds(source) else f'to_odd_f32({text})'})"
    if source.is_packed and to == F32:
        return f"from_nibble({text})"
    if to.is_packed and wraps:
        return f"low_nibble<{to}>(u32({text}))"
    if to.is_float or to == BOOL or wraps or to.holds(source):
        return f"{to}({text})"
    if source.is_float:
        whole = S64 if to == S64 else S32
        return convert(f"round_to_{whole}({text})", whole, to)
    return f"{to}(op_clamp<{source.work}>({text}, {int(to.lowest)}, {int(to.largest)}))"
