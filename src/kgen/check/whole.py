"""Compares what several regions made with the kernel as it is written. It finds faults in the cutting itself.

Worst cases multiply from one product to the next, and soon allow anything. So the reference is run again with noise of
the typical size added at each step, and the change in its result shows what errors can do.
"""

import math
import random
from dataclasses import replace
from typing import Any

from kgen.check.bounds import Value
from kgen.check.compare import compare, expectations, pieces, squares_of
from kgen.check.data import Distribution, decode, random_bits
from kgen.check.reference import Reference
from kgen.errors import Failure
from kgen.model.graph import Apply, Cast, Collective, Node, Product, Reduce, Top, walk
from kgen.model.program import Tensor
from kgen.tables.dtypes import F32
from kgen.tables.functions import Array
from kgen.tables.numbers import spacing

_MARGIN = 2  # over the change that the noise makes, which is already several times a right kernel's error
_ATTEMPTS = 12  # noise may happen to cancel, in an output of few elements


def compare_whole(reference: Reference, tensor: Tensor, node: Node, bits: Array, most_pieces: int | None) -> float:
    """The error as a share of its bound. Raises `Failure` if it is over."""
    inexact = _inexact(node)
    if _depth(node) < 2 or any(map(_jumps, inexact)):
        return compare(reference.xp, tensor, bits, expectations(reference, tensor, node, most_pieces))
    widest = 0.0
    for attempt in range(_ATTEMPTS):
        error, bound = norms(reference, tensor, node, bits, most_pieces, attempt)
        if error <= bound:
            return error / bound if error else 0.0
        widest = max(widest, bound)
    found = f"the norm of its error is {error:.3g}, over {widest:.3g}"
    raise Failure(f"each region is right, yet {tensor.name} is not what the kernel says: {found}")


def norms(
    reference: Reference, tensor: Tensor, node: Node, bits: Array, most_pieces: int | None = None, seed: int = 0
) -> tuple[float, float]:
    """Of an output's error, and of what it may be. Elements that are not finite in the reference are left out."""
    xp, inexact, draws = reference.xp, _inexact(node), random.Random(seed)
    plain = replace(reference, alter=lambda _, value: replace(value, slack=None))
    noisy = replace(reference, alter=lambda part, value: _with_noise(xp, part, value, part in inexact, draws))
    errors = changes = 0.0
    for window in pieces(reference, tensor, node, most_pieces):
        exact, moved = (judge.value(node, window).aligned(tensor.dims).exact for judge in (plain, noisy))
        got = decode(xp, bits[(*(window.get(dim, slice(None)) for dim in tensor.dims), ...)], tensor.dtype)
        counts = xp.broadcast_to(xp.isfinite(exact) & xp.isfinite(moved), got.shape)
        errors += squares_of(xp.where(counts, got - exact, 0.0))
        changes += squares_of(xp.where(counts, moved - exact, 0.0))
    return math.sqrt(errors), _MARGIN * math.sqrt(changes)


def _with_noise(xp: Any, node: Node, value: Value, is_inexact: bool, draws: random.Random) -> Value:
    """Part of the noise leans one way, as truncation does. Zeros stay, since a mask makes them."""
    if isinstance(node, Cast) and is_inexact and not node.dtype.holds(node.args[0].dtype):
        size = spacing(xp, value.exact, node.dtype) * 0.5  # next to a tie, any error at all moves it a step
    elif value.slack:
        size = value.slack.typical
    else:
        return value
    bits = random_bits(xp, value.exact.shape, F32, Distribution("normal"), str(draws.random()))
    noise = size * (decode(xp, bits, F32) + xp.sign(value.exact) * draws.gauss(0, 0.5))
    return Value(value.exact + xp.where(xp.isfinite(noise) & (value.exact != 0), noise, 0.0), value.dims)


def _inexact(root: Node) -> set[Node]:
    """The values that two right kernels may differ in."""
    found: set[Node] = set()
    for node in walk([root]):
        rounds = isinstance(node, Collective) or (isinstance(node, Apply) and node.function.roundoffs)
        if (rounds and node.dtype.is_float) or any(arg in found for arg in node.args):
            found.add(node)
    return found


def _jumps(node: Node) -> bool:
    """Whether the least change in an argument may change the result by any amount. Noise might miss that."""
    if isinstance(node, Apply):
        return node.function.kind in ("test", "rounding") or node.function.name == "sign"
    return isinstance(node, Cast | Reduce | Top) and not node.dtype.is_float


def _depth(root: Node) -> int:
    """The most products that feed one another."""
    depths: dict[Node, int] = {}
    for node in walk([root]):
        depths[node] = isinstance(node, Product) + max((depths[arg] for arg in node.args), default=0)
    return depths[root]
