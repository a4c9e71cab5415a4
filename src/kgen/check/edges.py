"""Small sizes, derived from an instance's own schedule, that its plan accepts."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgen.check.reference import Reference
from kgen.check.uses import is_known, largest_of
from kgen.errors import Error
from kgen.model.graph import Param, Pick, Scatter, walk
from kgen.model.problem import complete
from kgen.model.program import Program
from kgen.model.relations import variables
from kgen.plan import Plan, Tiling, plan_values
from kgen.symbolic import Values, ceil_div

_SEARCH = 64  # how far from a wanted extent to look for one that the plan accepts
_SMALL = 3
_SMALL_TABLE = 13  # the extent of a dimension that a tensor's values pick from or send to
_NUDGE = 5040  # a change of size that every usual stride divides
_REDUCED_TAPS = 7
_REDUCED_ELEMENTS = 1 << 19  # in the largest tensor or set of outputs


@dataclass(frozen=True)
class _Goal:
    extent: int
    at_most: bool = False  # a smaller extent is a better stand-in than a larger one

    def stand_ins(self, now: int) -> Iterator[int]:
        """The best first. The last are for a plan that serves only large extents, or multiples of a large one."""
        if self.at_most:
            yield from range(self.extent, max(0, self.extent - _SEARCH), -1)
        yield from range(self.extent, self.extent + _SEARCH)
        yield from (1 << power for power in range(self.extent.bit_length(), (now - 1).bit_length()))


def edge_sizes(program: Program, plan: Plan, sizes: Values) -> list[Values]:
    """1; just under, at and just over a tile; more steps than stages; more tiles than blocks; another window."""
    tiled = {dim for tiling in plan.tilings for dim in tiling.dims}
    kept = {dim for node in program.products for dim in node.dims}
    small = _nearest(program, plan, sizes, [(tiling, _Goal(1)) for tiling in plan.tilings])

    def with_taps(tiling: Tiling, extent: int) -> int:
        """A convolution's taps multiply either the length of its sums or the number of its outputs."""
        taps = (w.tap for w in program.windows if w.tap not in tiled and (w.tap in kept) != tiling.summed)
        return max(min(extent, 2), ceil_div(extent, math.prod(small[tap] for tap in taps)))

    def under(tiling: Tiling) -> int:
        return max(1, tiling.tile - 1)

    def long_sum(tiling: Tiling) -> _Goal:
        return _Goal(with_taps(tiling, tiling.many if tiling.summed else under(tiling)), at_most=not tiling.summed)

    def many_tiles(tiling: Tiling) -> _Goal:
        """Three steps, so that a ring of stages wraps around in the middle of a block's second or third tile."""
        return _Goal(with_taps(tiling, min(tiling.many, 2 * tiling.tile + 1) if tiling.summed else tiling.many))

    wanted: list[Callable[[Tiling], _Goal]] = [
        lambda tiling: _Goal(1),
        lambda tiling: _Goal(under(tiling), at_most=True),
        lambda tiling: _Goal(tiling.tile),
        lambda tiling: _Goal(tiling.tile + (tiling.tile > 1 or tiling.summed)),
        long_sum,
        many_tiles,
    ]
    edges = [_nearest(program, plan, sizes, [(tiling, extent(tiling)) for tiling in plan.tilings]) for extent in wanted]
    edges.append(_other_window(program, plan, edges[0]))
    return list({tuple(edge.items()): edge for edge in edges}.values())


def _other_window(program: Program, plan: Plan, sizes: Values) -> Values:
    """A convolution's taps, stride, dilation and padding, each one greater wherever the plan leaves it open."""
    for window in program.windows:
        axis = window.geometry
        for name in (axis.pad_before.name, window.tap, axis.dilation.name, axis.stride.name):
            # The image grows too, so that the filter still fits it.
            growth = max(sizes[window.tap], axis.dilation(sizes))
            changed = {**sizes, name: sizes[name] + 1, window.image: sizes[window.image] + growth}
            sizes = _accepted(program, plan, sizes, changed) or sizes
    return sizes


def _accepted(program: Program, plan: Plan, before: Values, changed: dict[str, int]) -> Values | None:
    try:
        trial = complete(program, _with_strides(program, before, changed))
    except Error:
        return None
    return trial if plan.accepts(plan_values(trial, 4, dict.fromkeys(program.tensors, 0))) else None


def reduced_sizes(program: Program, plan: Plan, sizes: Values) -> Values:
    """The sizes themselves if they are small; else smaller ones that end in the same part of a tile."""
    work = sum(math.prod(sizes[dim] for dim in node.dims) * node.terms(sizes) for node in program.products)
    work = max([work, *(4 * math.prod(sizes[dim] for dim in node.dims) for node in program.nodes)])
    if work <= 16 * _REDUCED_ELEMENTS and all(t.span(sizes) <= _REDUCED_ELEMENTS for t in program.tensors.values()):
        return sizes

    def shrunk(tiling: Tiling) -> int:
        extent = _extent(program, sizes, tiling.dims)
        return min(
            extent, tiling.tile + (extent % tiling.tile or (tiling.tile if tiling.summed or tiling.tile == 1 else 0))
        )

    # Enough pixels that every tap meets some, and that one is clear of the padding before them.
    axes = ((window.image, window.geometry) for window in program.windows)
    pixels = {image: ceil_div(axis.pad_before(sizes), axis.stride(sizes)) + 2 for image, axis in axes}
    taps = {window.tap: _REDUCED_TAPS for window in program.windows}
    return _nearest(program, plan, sizes, [(tiling, _Goal(shrunk(tiling))) for tiling in plan.tilings], pixels | taps)


def _extent(program: Program, sizes: Values, dims: Sequence[str]) -> int:
    """Tiles count an image's pixels once they are convolved."""
    slid = (window for node in program.products for window in node.windows)
    convolved = {window.image: window.convolved for window in slid}
    return math.prod(sizes[convolved.get(dim, dim)] for dim in dims)


def _nearest(
    program: Program, plan: Plan, sizes: Values, wanted: Sequence[tuple[Tiling, _Goal]], least: Values | None = None
) -> Values:
    """Move one dimension at a time, as near to its goal as the plan allows."""
    current, least = _accepted(program, plan, sizes, dict(sizes)) or sizes, least or {}
    movable = [([dim for dim in tiling.dims if _lever(program, dim)], tiling, goal) for tiling, goal in wanted]
    tiled = {dim for dims, _, _ in movable for dim in dims}
    picks = [(dim, at) for node in program.nodes if isinstance(node, Pick) for dim, at in node.positions.items()]
    tables = {dim for dim, at in picks if not is_known(at)}
    tables |= {node.to for node in program.nodes if isinstance(node, Scatter)}
    loose = [dim for dim in program.free if dim not in tiled and dim not in program.stride_names]
    untiled = [(dim, _SMALL_TABLE if dim in tables else _SMALL) for dim in loose]
    outer = [(dim, min(2, goal.extent)) for dims, _, goal in movable for dim in dims[:-1]]
    # A rule, such as top-k's, may hold one dimension back until another has moved.
    for _ in range(2 if program.rules else 1):
        for dim, extent in [*untiled, *outer]:
            if _extent(program, current, [dim]) > least.get(dim, extent):
                current = _move(program, plan, current, dim, _Goal(least.get(dim, extent)))
        for dims, tiling, goal in (item for item in movable if item[0]):
            others = max(1, _extent(program, current, [dim for dim in tiling.dims if dim != dims[-1]]))
            floor = min(least.get(dims[-1], 1), _extent(program, sizes, dims[-1:]))
            last = max(1, goal.extent // others) if goal.at_most else max(floor, ceil_div(goal.extent, others))
            current = _move(program, plan, current, dims[-1], replace(goal, extent=last))
    # A slice of a dimension that has shrunk would be all zeros.
    levers = {_lever(program, dim) for dim in tiled}
    for dim, at in picks:
        if dim in loose and dim not in levers and is_known(at) and not any(isinstance(x, Param) for x in walk([at])):
            end = largest_of(Reference(np, program, current, {}, {}), at) + 1
            if current[dim] < end <= _REDUCED_ELEMENTS:
                current = _move(program, plan, current, dim, _Goal(end))
    return current


def _lever(program: Program, dim: str) -> str | None:
    """The free dimension that changes this one: itself, what it is tied to, a concat's part or a window's image."""
    if dim not in program.derived:
        return dim if dim in program.free else None
    images = [window.image for window in program.windows if window.convolved == dim]
    sources = sorted(variables(program.derived[dim]), key=lambda name: name not in images)
    return next(filter(None, (_lever(program, name) for name in sources)), None)


def _move(program: Program, plan: Plan, sizes: Values, dim: str, goal: _Goal) -> Values:
    if (lever := _lever(program, dim)) is None:
        return sizes
    now, nudged = _extent(program, sizes, [dim]), {**sizes, lever: sizes[lever] + _NUDGE}
    for name, follows in program.derived.items():
        nudged[name] = follows(nudged)
    if (growth := _extent(program, nudged, [dim]) - now) <= 0:
        return sizes
    # A plan may tie two dimensions together, as one that reads a diagonal does.
    together = [{lever}, *({lever, name} for name in program.free if name != lever and sizes[name] == sizes[lever])]
    for extent in goal.stand_ins(now):
        if extent == now:
            break
        moved = sizes[lever] + ceil_div((extent - now) * _NUDGE, growth)
        for names in together if moved >= 1 else ():
            if trial := _accepted(program, plan, sizes, {**sizes, **dict.fromkeys(names, moved)}):
                return trial
    return sizes


def _with_strides(program: Program, before: Values, sizes: dict[str, int]) -> dict[str, int]:
    """Refit each named stride to the new extents, with its order and its alignment kept."""
    for name, extent in program.derived.items():
        sizes[name] = extent(sizes)
    refitted: dict[str, int] = {}
    for tensor in program.tensors.values():
        reach = 1
        # An axis of one element has the stride of the one outside it, and must come first.
        axes = reversed(list(zip(tensor.axes, tensor.shape, tensor.axis_strides, strict=True)))
        for axis, extent, stride in sorted(axes, key=lambda item: item[2](before)) if not tensor.is_dense else ():
            if axis.stride in program.stride_names and stride(before):
                fitted = reach + (stride(before) - reach) % 16
                sizes[stride.name] = refitted[stride.name] = max(fitted, refitted.get(stride.name, 0))
            reach += stride(sizes) * max(0, extent(sizes) - 1)
    return sizes
