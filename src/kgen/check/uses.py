"""Works out from an integer tensor's use what it should hold, and draws such values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kgen.check.reference import Reference
from kgen.model.graph import (
    Apply,
    Cast,
    Collective,
    Concat,
    Load,
    Node,
    Pick,
    Reduce,
    Scan,
    Scatter,
    Segment,
    Sort,
    Unfold,
    walk,
)
from kgen.model.program import Program, Tensor
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import BOOL, S32, S64
from kgen.tables.functions import Array

# "repeats" stay in range, with many alike and some groups empty. "wild" ones are anything that the type holds.
Temper = Literal["ordinary", "repeats", "wild"]
_Role = Literal["flags", "labels", "lengths", "counts", "positions", "ends"]
_ROLES: tuple[_Role, ...] = ("flags", "labels", "lengths", "counts", "positions", "ends")  # a later one prevails
_LABELS = 4
_IGNORED_LABEL = -100  # PyTorch's


@dataclass(frozen=True)
class Use:
    role: _Role
    span: int  # positions are below this; lengths, ends and the sum of counts reach it
    along: str | int | None = None  # of ends and counts: a node's dimension, and in the end the tensor's axis


def uses_of(program: Program, sizes: Values, scalars: Scalars) -> dict[str, Use]:
    """Of the tensors that are not just numbers."""
    known = Reference(np, program, sizes, scalars, {})
    pending = [found for node in program.nodes for found in _demands(known, node)]
    seen, uses = set(), dict[str, Use]()
    while pending:
        node, use = item = pending.pop()
        if item in seen or node.dtype.is_float:
            continue
        seen.add(item)
        if isinstance(node, Load):
            use = replace(use, along=node.dims.index(use.along) if use.along in node.dims else None)
            uses[node.tensor] = max(use, uses.get(node.tensor, use), key=lambda x: (_ROLES.index(x.role), x.span))
        else:
            pending += _passed_on(known, node, use)
    return uses


def is_known(node: Node) -> bool:
    """Whether it follows from the sizes and the scalars alone."""
    return not any(isinstance(part, Load | Collective) for part in walk([node]))


def largest_of(known: Reference, node: Node) -> int:
    """The largest magnitude of such a value, at its first and its last element."""
    with np.errstate(all="ignore"):
        ends = [known.value(node, dict.fromkeys(node.dims, cut)).exact for cut in (slice(1), slice(-1, None))]
    return int(max(np.abs(np.nan_to_num(end)).max(initial=0) for end in ends))


def _demands(known: Reference, node: Node) -> Iterator[tuple[Node, Use]]:
    sizes = known.sizes
    if isinstance(node, Pick):
        yield from ((position, Use("positions", sizes[dim])) for dim, position in node.positions.items())
    elif isinstance(node, Scatter):
        yield node.args[1], Use("positions", sizes[node.to])
    elif isinstance(node, Segment):
        yield node.args[0], Use("ends", math.prod(sizes[dim] for dim in (*node.outer, node.to)), node.over[0])
    elif isinstance(node, Sort):
        yield node.args[0], Use("positions", sizes[node.to])
    elif isinstance(node, Reduce) and node.args[1:]:
        yield node.args[1], Use("flags", 2)
    elif isinstance(node, Cast) and node.dtype == BOOL:
        yield node.args[0], Use("flags", 2)
    elif isinstance(node, Apply) and node.function.kind == "test" and not node.args[0].dtype.is_float:
        parts = walk(node.args, stop=lambda part: not isinstance(part, Apply | Cast) or is_known(part))
        counters = [largest_of(known, part) + 1 for part in parts if part.dims and is_known(part)]
        matches = node.function.name in ("==", "!=")
        if counters or matches:
            use = Use("positions" if matches else "lengths", max(counters)) if counters else Use("labels", _LABELS)
            yield from ((arg, use) for arg in node.args)


def _passed_on(known: Reference, node: Node, use: Use) -> Iterator[tuple[Node, Use]]:
    """What the arguments should hold for a value to suit its use."""
    if isinstance(node, Scan):
        yield node.args[0], Use("counts", use.span, node.over[-1])
    elif isinstance(node, Pick | Unfold):
        positions = node.positions if isinstance(node, Pick) else {}
        renamed = (dim for dim, at in positions.items() if at.dims == (use.along,))
        yield node.args[0], replace(use, along=next(renamed, use.along))
    elif isinstance(node, Apply) and node.function.name in ("*", "//", "shift_right"):
        for arg, other in (node.args, node.args[::-1])[: 2 if node.function.name == "*" else 1]:
            by = max(1, largest_of(known, other)) if is_known(other) else 1
            spans = {"*": max(1, use.span // by), "//": use.span * by, "shift_right": use.span << min(by, 32)}
            yield arg, replace(use, span=min(spans[node.function.name], int(S32.largest)))
    elif isinstance(node, Cast | Concat) or (isinstance(node, Apply) and node.function.kind != "test"):
        is_choice = isinstance(node, Apply) and node.function.name == "where"
        yield from ((arg, use) for arg in node.args[is_choice:])


def draw_for_use(program: Program, tensor: Tensor, sizes: Values, use: Use, temper: Temper, seed: int) -> Array:
    """As int64, on the host."""
    shape, random = tuple(sizes[dim] for dim in tensor.dims), np.random.default_rng([seed, *sizes.values()])
    if not math.prod(shape):
        return np.zeros(shape, np.int64)
    lowest, largest = int(tensor.dtype.lowest), int(tensor.dtype.largest)
    use = replace(use, span=max(1, min(use.span, largest + (use.role in ("positions", "flags")))))
    values = np.array(_in_range(random, shape or (1,), use, temper != "ordinary"), np.int64)
    if temper == "wild" and tensor.dtype != BOOL:
        if any(_combines(node) and node.args[0].dtype == S64 for node in program.nodes):
            lowest, largest = max(lowest, int(S32.lowest)), min(largest, int(S32.largest))  # float64 must hold sums
        # A power of two times a pitch wraps round to an offset that exists, and so does one cut to 32 bits.
        wild = [-1, 0, use.span - 1, use.span, use.span + 1, -use.span, _IGNORED_LABEL, 1 << 20, 1 << 30, 1 << 32]
        pool = np.array([x for x in (*wild, lowest, lowest + 1, largest - 1, largest) if lowest <= x <= largest])
        # One huge end hides all that follow it.
        share = min(0.4, 3 / values.shape[use.along]) if isinstance(use.along, int) else 0.4
        values = np.where(random.random(values.shape) < share, random.choice(pool, values.shape), values)
    return np.clip(values, lowest, largest).reshape(shape)


def _combines(node: Node) -> bool:
    return isinstance(node, Collective) and not isinstance(node, Segment)


def _in_range(random: np.random.Generator, shape: tuple[int, ...], use: Use, repeats: bool) -> Array:
    span, count = use.span, math.prod(shape)
    axis = use.along if isinstance(use.along, int) else len(shape) - 1
    if use.role == "flags":
        kept = random.random(shape) < 0.6
        if repeats:  # whole rows and whole columns are left out
            return kept & (random.random(shape[-1]) < 0.8) & (random.random((*shape[:-1], 1)) < 0.8)
        kept[..., 0] |= ~kept.any(axis=-1)
        return kept
    if use.role == "labels":
        labels = random.integers(0, span, shape)
        return labels if repeats else np.sort(labels)
    if use.role == "lengths":
        if not repeats:
            return random.integers(span // 2 + 1, span + 1, shape)
        return np.clip(random.integers(-span // 4, span + span // 4 + 1, shape), 0, span)
    if use.role == "positions":
        if repeats:
            few = random.choice([0, span - 1, *random.integers(0, span, 3)], shape)
            drawn = np.where(random.random(shape) < 0.5, few, random.integers(0, span, shape))
            drawn[..., -1] = drawn[..., 0]  # however few there are
            return drawn
        if count <= span:
            return random.choice(span, shape, replace=False)
        rounds = np.tile(np.arange(span), (count // span + 1, 1))
        return random.permuted(rounds, axis=1).ravel()[:count].reshape(shape)
    weights = random.uniform(0.5, 1.5, shape) * (random.random(shape) < 0.6 if repeats else 1)
    shares = weights.cumsum(axis) / np.maximum(weights.sum(axis, keepdims=True), 0.5)
    ends = np.rint(shares * span * (0.85 if repeats else 1))
    return ends if use.role == "ends" else np.diff(ends, axis=axis, prepend=0)
