"""What a reduction's masks leave of its operand."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.model import build
from kgen.model.graph import Apply, Cast, Const, Extent, Index, Node, Reduce, uncast, walk
from kgen.symbolic import Values
from kgen.tables.dtypes import BOOL
from kgen.tables.numbers import round_to

_MASK_SAMPLES = 1 << 17  # a larger mask is judged by so many of its elements


def beneath_casts(node: Node) -> Node:
    while isinstance(node, Cast):
        node = node.args[0]
    return node


def unmasked(node: Reduce) -> tuple[Node, list[Node]]:
    """The operand, and the masks: the reduction's own, and those of `where(keep, x, -inf)` under an exponential."""
    x, *masks = node.args
    while node.reduction.name in ("softmax", "logsumexp") and isinstance(x, Apply) and x.function.name == "where":
        keep, kept, fill = x.args
        if not all(isinstance(part, Apply | Const) for part in walk([fill])):
            break
        if _evaluated([fill], {}, {})[fill] != -math.inf:
            break
        x, masks = kept, [*masks, build.cast(uncast(keep), BOOL)]
    return x, masks


def kept_share(node: Reduce, sizes: Values) -> float:
    """By those conditions of its mask that follow from positions alone."""
    masks = unmasked(node)[1]

    def is_and(part: Node) -> bool:
        return isinstance(part, Apply) and part.function.name == "and"

    tests = [
        test
        for test in walk(masks, stop=lambda part: not is_and(part))
        if not is_and(test) and all(isinstance(part, Apply | Cast | Const | Extent | Index) for part in walk([test]))
    ]
    shape = {dim: sizes[dim] for test in tests for dim in test.dims}
    if not shape or 0 in shape.values():
        return 1
    if math.prod(shape.values()) <= _MASK_SAMPLES:
        points = list(np.indices(list(shape.values())))
    else:
        random = np.random.default_rng(0)
        points = [random.integers(extent, size=_MASK_SAMPLES) for extent in shape.values()]
    values = _evaluated(tests, sizes, dict(zip(shape, points, strict=True)))
    return float(np.all(np.broadcast_arrays(*(values[test] for test in tests)), axis=0).mean())


@np.errstate(all="ignore")
def _evaluated(roots: list[Node], sizes: Values, positions: Mapping[str, Any]) -> dict[Node, Any]:
    values: dict[Node, Any] = {}
    for node in walk(roots):
        args = [values[arg] for arg in node.args]
        match node:
            case Const():
                value: Any = node.value
            case Extent():
                value = node.value(sizes)
            case Index():
                value = positions[node.dims[0]]
            case Apply():
                value = node.function.reference(np, *args)
            case _:
                value = round_to(np, args[0].astype(float), node.dtype)
        values[node] = np.asarray(value).astype(float if node.dtype.is_float else np.int64)
    return values
