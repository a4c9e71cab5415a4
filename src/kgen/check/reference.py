"""Evaluates a kernel as it is written, in float64. It shares no index arithmetic with the generator."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.check.bounds import Slack, Value, add_up, uniform
from kgen.check.data import decode
from kgen.check.masks import any_true
from kgen.check.products import product
from kgen.check.reductions import reduce
from kgen.model.graph import Apply, Cast, Const, Load, Node, Param, Product, Reduce, walk
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import F32
from kgen.tables.functions import Array
from kgen.tables.numbers import round_to

Window = Mapping[str, slice]  # the part of each dimension that is wanted; all of any that it leaves out
_CHUNK_ELEMENTS = 1 << 23  # a few dozen such arrays of float64 are alive at once
_FACTOR_ROOM = 4  # a product's factors need few copies, and are decoded again for every chunk


@dataclass(frozen=True)
class Reference:
    xp: Any
    program: Program
    sizes: Values
    scalars: Scalars
    tensors: Mapping[str, Array]  # raw bits, with an axis for each declared dimension
    whole: bool = False  # the data are small whole numbers

    def value(self, node: Node, window: Window) -> Value:
        return self._evaluate(node, window, {})

    def _evaluate(self, node: Node, window: Window, known: dict[tuple[Node, str], Value]) -> Value:
        window = {dim: part for dim, part in window.items() if dim in node.dims}
        key = (node, repr(sorted(window.items())))
        if key not in known and (branch := self._branch_taken(node, known)):
            known[key] = self._evaluate(branch, window, known).aligned(node.dims)
        if key not in known:
            reduced = node.over if isinstance(node, Reduce) else ()
            inner = {dim: part for dim, part in window.items() if dim not in reduced}
            known[key] = self._compute(node, [self._evaluate(arg, inner, known) for arg in node.args], window)
        return known[key]

    def _branch_taken(self, node: Node, known: dict[tuple[Node, str], Value]) -> Node | None:
        """Where scalars alone decide a choice, the other branch need not be worked out."""
        if not isinstance(node, Apply) or node.function.name != "where" or node.args[0].dims:
            return None
        condition = self._evaluate(node.args[0], {}, known)
        branch = node.args[1 if condition.exact else 2]
        return branch if condition.slack is None and len(branch.dims) == len(node.dims) else None

    def _compute(self, node: Node, args: list[Value], window: Window) -> Value:
        xp = self.xp
        match node:
            case Const() | Param():
                number = node.value if isinstance(node, Const) else self.scalars[node.name]
                return Value(xp.asarray(round_to(np, np.asarray(float(number)), node.dtype)), ())
            case Load():
                bits = self.tensors[node.tensor][(*(window.get(dim, slice(None)) for dim in node.dims), ...)]
                return Value(decode(xp, bits, node.dtype), node.dims)
            case Cast():
                return _cast(xp, node, args[0])
            case Apply():
                return _apply(xp, node, [arg.aligned(node.dims) for arg in args])
            case Product():
                return product(xp, node, args[0], args[1], self.sizes, self.program.math, self.whole)
            case Reduce():
                return reduce(xp, node, args[0], self.whole)
        raise TypeError(node)

    def windows(self, dims: tuple[str, ...]) -> Iterator[Window]:
        """Pieces of an output with these dimensions, small enough that their float64 values fit in memory."""
        nodes = self.program.nodes
        whole = {dim for node in nodes if isinstance(node, Reduce) for dim in node.over}
        whole |= {dim for w in self.program.windows for dim in (w.image, w.tap, w.convolved)}
        factors = set(walk(arg for node in self.program.products for arg in node.args))
        steps = {dim: max(1, self.sizes[dim]) for dim in dims if dim not in whole}

        def largest(trial: Mapping[str, int]) -> list[int]:
            extents = {**self.sizes, **trial}
            shapes = [(dims, 1), *((node.dims, _FACTOR_ROOM if node in factors else 1) for node in nodes)]
            return sorted((math.prod(extents[dim] for dim in shape) // room for shape, room in shapes), reverse=True)

        while (now := largest(steps))[0] > _CHUNK_ELEMENTS:
            trials = [steps | {dim: (step + 1) // 2} for dim, step in steps.items() if step > 1]
            best = min(trials, key=largest, default=steps)
            if largest(best)[: now.count(now[0])] == now[: now.count(now[0])]:
                break
            steps = best
        for starts in itertools.product(*(range(0, self.sizes[dim], step) for dim, step in steps.items())):
            yield {dim: slice(start, start + steps[dim]) for dim, start in zip(steps, starts, strict=True)}


def before_conversion(xp: Any, node: Cast, value: Value) -> Value:
    """The value that a cast rounds. Narrow floats are reached by way of f32, which may round once more."""
    if node.dtype.is_float and node.dtype.bits < 32 and not F32.holds(node.args[0].dtype):
        return Value(
            value.exact, value.dims, uniform(xp.abs(round_to(xp, value.exact, F32) - value.exact)) + value.slack
        )
    return value


def _cast(xp: Any, node: Cast, value: Value) -> Value:
    if node.dtype.holds(node.args[0].dtype):
        return value
    value = before_conversion(xp, node, value)
    exact = round_to(xp, value.exact, node.dtype, node.wraps)
    if value.slack is None:
        return Value(exact, node.dims)
    # Next to a tie the result may be a whole step away, however small the error before it.
    ends = (round_to(xp, value.exact + sign * value.slack.worst, node.dtype, node.wraps) for sign in (-1, 1))
    return Value(exact, node.dims, uniform(_farthest(xp, exact, *ends)))


def _farthest(xp: Any, centre: Array, low: Array, high: Array) -> Array:
    """Past the edge of a function's domain, and between equal infinities, the distance is NaN, and is passed over."""
    return xp.fmax(xp.fmax(xp.abs(low - centre), xp.abs(high - centre)), 0.0)


def _apply(xp: Any, node: Apply, args: list[Value]) -> Value:
    function, dtype = node.function, node.args[0].dtype
    exacts = [arg.exact for arg in args]

    def at(index: int, shift: Array) -> Array:
        moved = [x + shift if i == index else x for i, x in enumerate(exacts)]
        return xp.asarray(function.reference(xp, *moved), dtype=xp.float64)

    if dtype.is_float:
        exact = at(-1, None)
    else:
        # A product of two s32 may need more bits than float64 has, and it is the low ones that are kept.
        whole = function.reference(xp, *(x.astype(dtype.work.numpy) for x in exacts))
        exact = xp.asarray(whole).astype(xp.float64)
    slacks = []
    for index, arg in enumerate(args):
        slack = arg.slack
        if dtype.is_float and function.roundoffs > 1 and not function.is_operator:
            # A function of several steps is right for an argument a few roundoffs away.
            slack = uniform(xp.abs(arg.exact) * (4 * dtype.roundoff)) + slack
        if slack is None or function.name in ("+", "-"):
            slacks.append(slack)
        elif function.name == "*":
            other = args[1 - index]
            slacks.append(slack * (xp.abs(other.exact) + (other.slack.worst if other.slack else 0)))
        else:
            slacks.append(
                Slack(*(_farthest(xp, exact, at(index, -e), at(index, e)) for e in (slack.worst, slack.typical)))
            )
    if dtype == F32 and function.name in ("+", "-", "*") and not any(slacks):
        # The rounding is known, and is often none. A tie that follows must then go the right way.
        error = xp.fmax(xp.abs(exact.astype(xp.float32) - exact), 0.0)
        exact = xp.where(xp.isinf(error), xp.copysign(xp.inf, exact), exact)
        slacks.append(uniform(2 * error) if any_true(error != 0) else None)
    elif dtype.is_float and function.roundoffs:
        size = xp.abs(exact) + (function.cancels(xp, *exacts) if function.cancels else 0)
        # Subnormal results may be flushed on the way, and then multiplied by an argument of a hundred or so.
        slacks.append(uniform(size * (function.roundoffs * dtype.roundoff) + 2.0 ** (9 - dtype.exponent_bias)))
        exact = xp.where(xp.abs(exact) > dtype.largest, xp.copysign(xp.inf, exact), exact)
    total = add_up(slacks)
    if total and exact.ndim:
        total = Slack(*(xp.broadcast_to(bound, exact.shape) for bound in (total.worst, total.typical)))
    return Value(exact, node.dims, total)
