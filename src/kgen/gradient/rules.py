"""For each kind of node, the gradient of one of its arguments, given its own.

Gradients are in the type that arithmetic is done in. They are rounded only where they enter a product.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kgen.errors import Unsupported
from kgen.gradient import formulas
from kgen.gradient.broadcasts import ZERO, fitted, flat_index, is_zero, joined, masked, size, spread, total, unmasked
from kgen.gradient.picks import Twin, unpicked
from kgen.lang.products import MAX_SPATIAL
from kgen.model import build, graph
from kgen.model.build import apply, cast, index
from kgen.model.graph import Node, Window, uncast
from kgen.normal.precision import operand_types
from kgen.tables.dtypes import BF16, S32, DType

# For each operand of a convolution, the one that gives its gradient: which it is, and whether `g` comes first.
_CONVOLUTIONS = {
    "conv": (("conv_bwd_data", True), ("conv_bwd_weight", False)),
    "conv_bwd_data": (("conv", True), ("conv_bwd_weight", True)),
    "conv_bwd_weight": (("conv_bwd_data", False), ("conv", False)),
}


@dataclass(frozen=True)
class Step:
    g: Node
    place: int  # of the argument
    twin: Twin
    known: Mapping[Node, Node]  # the gradients of the values that come after it


def _apply(node: graph.Apply, step: Step) -> Node:
    """Masks stay outermost, so that what one leaves out gets 0 even where its derivative is NaN."""
    g, tests = unmasked(step.g)
    values = dict(zip(node.function.params.split(), node.args, strict=True))
    if node.function.name == "where":
        values["c"] = node.args[0].args[0]
    g = formulas.evaluate(formulas.FUNCTIONS[node.function.name][step.place], values | {"g": g, "out": node}, {})
    return g if is_zero(g) else fitted(functools.reduce(masked, tests, g), node.dims, node.args[step.place])


def _cast(node: graph.Cast, step: Step) -> Node:
    g, tests = unmasked(step.g)
    return functools.reduce(masked, tests, cast(g, node.args[0].dtype.work))


def _reduce(node: graph.Reduce, step: Step) -> Node:
    x, keep = node.args[0], node.args[1] if node.args[1:] else None
    calls: Mapping[str, Callable[[Node], Node]] = {
        "sum": lambda value: total(value, node.over, keep),
        "mean": lambda value: build.reduce("mean", value, node.over, keep),
    }
    if node.reduction.name in ("max", "min") and isinstance(uncast(x), graph.Unfold):
        # Of equals in a window, the first gets it all, as in PyTorch's pooling.
        first = build.reduce(f"arg{node.reduction.name}", x, node.over, keep)
        g = masked(step.g, apply("==", flat_index(node.over), first))
    else:
        g = formulas.evaluate(formulas.REDUCTIONS[node.reduction.name], {"x": x, "g": step.g, "out": node}, calls)
    return fitted(masked(g, keep) if keep else g, node.space, x)


def rounded_type(node: graph.Product) -> DType:
    """What a product's result and its gradient are in PyTorch, without autocast. Few bits of fp8 are not enough."""
    dtype = operand_types(node)[0]
    return node.dtype if not dtype.is_float else BF16 if dtype.bits == 8 else dtype


def product(node: graph.Product, step: Step, last: Collection[str] = ()) -> Node:
    """Any of the dimensions in `last` that it sums are summed after the product."""
    own, other = node.args[step.place], node.args[1 - step.place]
    summed = [dim for dim in other.dims if dim in node.dims and dim not in own.dims]
    over = tuple(dim for dim in summed if dim not in last)
    g = cast(uncast(step.g), rounded_type(node))
    if not over and not node.windows:
        return fitted(apply("*", g, other), node.space, own)
    g = spread(g, node.dims)
    if node.windows:
        kind, g_first = _CONVOLUTIONS[node.kind][step.place]
        return _convolution(kind, *((g, other) if g_first else (other, g)), own.dims, node.windows)
    # The operand that has the result's last dimension comes second, where a product stores best.
    parts = build.matmul(*((g, other) if own.dims[-1] in node.over else (other, g)), over)
    return total(parts, (dim for dim in summed if dim in last))


def _convolution(kind: str, a: Node, b: Node, dims: graph.Dims, windows: tuple[Window, ...]) -> Node:
    over = tuple(dim for dim in a.dims if dim in b.dims and dim not in dims)
    return build.product(kind, a, b, dims, over, windows)


def _pick(node: graph.Pick, step: Step) -> Node:
    return unpicked(step.g, node.args[0].dims, node.positions, step.twin)


def _concat(node: graph.Concat, step: Step) -> Node:
    own, part = node.args[step.place], node.parts[step.place]
    g = total(step.g, (dim for dim in node.dims if dim != node.to and (dim == part or dim not in own.dims)))
    return build.pick(g, {node.to: joined("+", [index(part), *map(size, node.parts[: step.place])])})


def _unfold(node: graph.Unfold, step: Step) -> Node:
    """A spec has no word for a stride's value, so a convolution whose filter picks each tap adds up the windows."""
    (x, fill), windows = node.args, node.windows
    if step.place:
        outside = build.unfold(spread(ZERO, (w.image for w in windows)), build.literal(1), windows)
        return fitted(masked(step.g, outside), node.dims, fill)
    if len(windows) > MAX_SPATIAL:
        raise Unsupported(f"a window over more than {MAX_SPATIAL} dimensions has no gradient", hint="nest two windows")
    made = [dim for w in windows for dim in (w.convolved, w.tap)]
    extra = [dim for dim in node.dims if dim not in (*x.dims, *made)]
    g = spread(total(step.g, extra), (dim for dim in node.dims if dim not in extra))
    twins = tuple(replace(w, tap=step.twin(w.tap)) for w in windows)
    pairs = ((index(w.tap), index(twin.tap)) for w, twin in zip(windows, twins, strict=True))
    same = joined("and", (apply("==", tap, build.pick(tap, {tap.dims[0]: twin})) for tap, twin in pairs))
    return _convolution("conv_bwd_data", g, cast(same, g.dtype), x.dims, twins)


def _scan(node: graph.Scan, step: Step) -> Node:
    flips = {dim: apply("-", apply("-", size(dim), build.literal(1)), index(dim)) for dim in node.over}
    return build.pick(build.scan(build.pick(spread(step.g, node.over), flips), node.over), flips)


def _top(node: graph.Top, step: Step) -> Node:
    place, positions = build.top(node.args[0], node.over, node.to, gives_positions=True), {}
    for dim in reversed(node.over[1:]):
        positions[dim], place = apply("%", place, size(dim)), apply("//", place, size(dim))
    return unpicked(step.g, node.args[0].dims, positions | {node.over[0]: place}, step.twin)


def _scatter(node: graph.Scatter, step: Step) -> Node:
    own, at = node.args[step.place], node.args[1]
    g = build.pick(spread(step.g, [node.to]), {node.to: at})
    if node.base:
        sender = cast(flat_index(node.over), S32)
        stored = build.scatter(sender, at, node.over, node.to, build.literal(-1))
        if step.place:
            return fitted(masked(step.g, apply("<", stored, ZERO)), node.dims, own)
        g = masked(g, apply("==", build.pick(stored, {node.to: at}), sender))
    return fitted(g, (*(dim for dim in node.dims if dim != node.to), *node.over), own)


RULES: Mapping[type, Callable[[Any, Step], Node]] = {
    graph.Apply: _apply,
    graph.Cast: _cast,
    graph.Reduce: _reduce,
    graph.Product: product,
    graph.Pick: _pick,
    graph.Concat: _concat,
    graph.Unfold: _unfold,
    graph.Scan: _scan,
    graph.Top: _top,
    graph.Scatter: _scatter,
}
