"""What both kernels ask of a problem before they choose, and what both record when they begin."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.engines.attention.loads import sharing_conditions
from kgen.engines.attention.parts import key_bytes, key_parts
from kgen.engines.attention.ranges import surveyed
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.schedule import Request
from kgen.model.graph import Apply, Cast, Const, Extent, Node, up_to_collectives, walk
from kgen.normal.attention import Attention, Scored, varies
from kgen.normal.loops import Access, Group, dims_of, extent_of, format_extents
from kgen.plan import Tiling
from kgen.symbolic import ONE, Values, ceil_div
from kgen.tables.dtypes import BOOL
from kgen.tables.targets import Target

_SAMPLED_ROWS, _SAMPLED_KEYS = 16, 256
_BANDED_SHARE = 0.25


@dataclass(frozen=True)
class Facts:
    target: Target
    batch: int
    m: int
    n: int
    d: int
    e: int
    kept: tuple[float, ...]  # a guess at the share of the keys that the mask keeps, for rows from first to last
    edges: float  # and at how often a row changes between kept and not
    logit_work: float  # instructions for each score
    operand_work: float  # and for each element of k or v that is worked out as it is loaded
    query_work: float  # and of q
    key_bytes: int  # that the logit and the mask read for each key
    surveys: int
    operand_bytes: float  # of q and the outputs, and of as much of k and v as the mask keeps

    @property
    def spread(self) -> float:
        """The longest row's keys over the average."""
        return max(self.kept) * len(self.kept) / (sum(self.kept) or 1)

    def moved_us(self, busy_sms: int) -> float:
        """An SM alone can read more than its share."""
        return self.operand_bytes / self.target.bytes_per_us * max(1, 0.7 * self.target.sm_count / busy_sms)

    def fixed_terms(self, parts: int) -> dict[str, float]:
        partials_us = 8 * parts * self.batch * self.m * self.e / self.target.bytes_per_us
        return {"launch": 2.4 + 2.0 * self.surveys, "merge": (parts > 1) * (1.0 + parts / 80 + partials_us)}

    def steps(self, rows: int, keys: int, parts: int) -> float:
        """The blocks of keys that a part of a tile visits, on average."""
        overhang = self.edges * (min(rows, self.m) + keys - math.gcd(rows, keys)) / 2
        kept = (sum(self.kept) / len(self.kept) * self.n + overhang) / keys
        return min(ceil_div(self.n, keys * parts), max(1, kept / parts))


def facts_of(form: Scored, request: Request) -> Facts:
    batch, m, n, d, e = (extent_of(group)(request.values) for group in _groups(form))
    kept, edges = _sampled_mask(form, request.values) if form.keep and m and n else ((1.0,), 0)
    heads = extent_of(tuple(loop for loop in form.batch if varies(form.k.value, (loop,))))(request.values)
    shares = isinstance(form, Attention) and request.holds(sharing_conditions(form))
    cached = sum(
        channels * (x.main.dtype if x.main else x.dtype).bits / 8
        for x, channels in ((form.k, d), (None if shares else form.operands.get("v"), e))
        if x
    )
    moved = heads * n * max(kept) * cached + batch * m * (d + e) * form.q.dtype.bytes
    counts = _work(form), _operand_work(form, "kv"), _operand_work(form, "q"), key_bytes(form), len(surveyed(form))
    return Facts(request.target, batch, m, n, d, e, kept, edges, *counts, moved)


def _work(form: Scored) -> float:
    """The forward kernels' costs were fitted to a count that includes the parts that a score is given."""

    def is_given(node: Node) -> bool:
        return node in given or not varies(node, form.n)

    def count(nodes: Iterable[Node]) -> float:
        return sum(2 * x.function.roundoffs - 1 if isinstance(x, Apply) and x.function.roundoffs else 1 for x in nodes)

    given = [*form.products, *([] if isinstance(form, Attention) else key_parts(form))]
    nodes = walk(form.formulas, stop=is_given)
    return count(nodes) - 1 if isinstance(form, Attention) else count(x for x in nodes if not is_given(x))


def _operand_work(form: Scored, names: str) -> float:
    passing = [x for name, x in form.operands.items() if name in names]
    steps = (sum(isinstance(node, Apply) for node in walk([x.value])) + 4 * (len(x.loads) - 1) for x in passing)
    return sum(steps) / len(passing)


def _groups(form: Scored) -> tuple[Group, ...]:
    return form.batch, form.m, form.n, form.d, form.e


def _sampled_mask(form: Scored, values: Values) -> tuple[tuple[float, ...], float]:
    """Each row's share of keys, and its edges. A test that needs a tensor or a scalar is guessed at."""
    assert form.keep
    positions = {}
    for group, shape in ((form.m, (_SAMPLED_ROWS, 1)), (form.n, (1, _SAMPLED_KEYS))):
        flat = (2 * np.arange(max(shape)).reshape(shape) + 1) * extent_of(group)(values) // (2 * max(shape))
        for loop in reversed(group):
            flat, positions[loop] = np.divmod(flat, loop.extent(values))
    known: dict[Node, Any] = {}
    for node in walk([form.keep]):
        args = [known[arg] for arg in node.args if arg in known]
        if isinstance(node, Const | Extent):
            known[node] = np.array(node.value if isinstance(node, Const) else node.value(values))
        elif node in form.leaves and (access := form.leaves[node]).counts:
            known[node] = sum((access.stride(x)(values) * at for x, at in positions.items()), np.array(0))
        elif isinstance(node, Apply) and len(args) == len(node.args):
            with np.errstate(all="ignore"):
                known[node] = node.function.reference(np, *args)
        elif args and (isinstance(node, Cast) or (isinstance(node, Apply) and node.function.name == "and")):
            known[node] = args[0]
    kept = np.broadcast_to(known.get(form.keep, True), (_SAMPLED_ROWS, _SAMPLED_KEYS)) != 0
    # Such a test of rows against keys is most often for documents or a window, and else it is for padding.
    guessed = (x for x in walk([form.keep]) if x not in known and x.dtype == BOOL)
    is_banded = any(varies(x, form.m) and varies(x, form.n) for x in guessed) and extent_of(form.m)(values) > 64
    shares = kept.mean(axis=1) * (_BANDED_SHARE if is_banded else 1)
    return tuple(shares.tolist()), float(np.diff(kept).sum(axis=1).mean()) + is_banded


def begin(draft: Draft, form: Scored, engine: str, tile: tuple[int, int], head: tuple[int, int], steps: int) -> None:
    """`tile` is rows by keys, `head` the channels of k and v that it has, and `steps` make its ring wrap around."""
    draft.label = f"{engine}_{form.operands.get('v', form.k).dtype}_{tile[0]}x{tile[1]}x{head[0]}"
    extents = [extent_of(group) for group in _groups(form)]
    draft.require([*form.conditions, *(x for e in extents for x in (ONE.at_most(e), e.at_most(INDEX_LIMIT)))])
    cuts = [(1, 5), (tile[0], 2 * tile[0] + 1), (tile[1], steps * tile[1] + 1), *((side, side) for side in head)]
    tilings = {
        dims_of(group): Tiling(dims_of(group), side, many, summed=group is form.n)
        for group, (side, many) in zip(_groups(form), cuts, strict=True)
    }
    draft.tilings += [tiling for dims, tiling in tilings.items() if dims]


def signature(form: Scored, values: Values) -> str:
    loops = [(letter, loop) for letter, group in zip("bmnde", _groups(form), strict=True) for loop in group]

    def tensor(access: Access) -> str:
        strides = sorted(((access.stride(loop)(values), letter) for letter, loop in loops), reverse=True)
        order = "".join(letter for stride, letter in strides if stride)
        return f"{'index' if access.counts else access.dtype}[{order}]{'@' * len(access.lookups)}"

    def part(name: str, roots: Iterable[Node], stores: Iterable[Access] = ()) -> str:
        nodes = up_to_collectives(roots)
        tensors = [*(form.leaves[x] for x in nodes if x in form.leaves), *stores]
        words = [*map(tensor, tensors), *(x.function.name for x in nodes if isinstance(x, Apply))]
        words += [str(x.value) for x in nodes if isinstance(x, Const) and not x.dtype.is_float]  # a window's width
        return f"{name}={','.join(words)}" if words else ""

    kind, formula = ("attention", "logit") if isinstance(form, Attention) else ("weighted", "weights")
    parts = [
        f"{kind} " + "x".join(map(functools.partial(format_extents, values=values), _groups(form))),
        *(part(name, [x.value]) for name, x in form.operands.items()),
        "in=" + ",".join(str(x.dtype) for name, x in form.operands.items() if name in "kv"),
        part(formula, form.formulas),
        part("keep", filter(None, [form.keep])),
        part("out", (node for node, _ in form.stores), (access for _, access in form.stores)),
        *sorted(form.math),
    ]
    return " ".join(filter(None, parts))
