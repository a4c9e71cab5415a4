"""Small sizes, derived from an instance's own schedule, that its plan accepts."""

import math
from collections.abc import Callable, Iterator, Sequence

from kgen.errors import Error
from kgen.model.problem import complete
from kgen.model.program import Program
from kgen.plan import Plan, Tiling, plan_values
from kgen.symbolic import Values

_SEARCH = 64  # how far from a wanted extent to look for one that the plan accepts
_SMALL = 3
_REDUCED_TAPS = 7
_REDUCED_ELEMENTS = 1 << 19  # in the largest tensor or set of outputs


def edge_sizes(program: Program, plan: Plan, sizes: Values) -> list[Values]:
    """1; just under, at and just over a tile; more steps than stages; more tiles than blocks; another window."""
    tiled = {dim for tiling in plan.tilings for dim in tiling.dims}
    kept = {dim for node in program.products for dim in node.dims}
    small = _nearest(program, plan, sizes, [(tiling, 1) for tiling in plan.tilings])

    def with_taps(tiling: Tiling, extent: int) -> int:
        """A convolution's taps multiply either the length of its sums or the number of its outputs."""
        taps = (w.tap for w in program.windows if w.tap not in tiled and (w.tap in kept) != tiling.summed)
        return max(min(extent, 2), -(-extent // math.prod(small[tap] for tap in taps)))

    def under(tiling: Tiling) -> int:
        return max(1, tiling.tile - 1)

    wanted: list[Callable[[Tiling], int]] = [
        lambda tiling: 1,
        lambda tiling: -under(tiling),
        lambda tiling: tiling.tile,
        lambda tiling: tiling.tile + (tiling.tile > 1 or tiling.summed),
        lambda tiling: with_taps(tiling, tiling.many) if tiling.summed else -with_taps(tiling, under(tiling)),
        # Three steps, so that a ring of stages wraps around in the middle of a block's second or third tile.
        lambda tiling: with_taps(tiling, min(tiling.many, 2 * tiling.tile + 1) if tiling.summed else tiling.many),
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
            reach = max(sizes[window.tap], axis.dilation(sizes))
            changed = {**sizes, name: sizes[name] + 1, window.image: sizes[window.image] + reach}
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
    if work <= 16 * _REDUCED_ELEMENTS and all(t.span(sizes) <= _REDUCED_ELEMENTS for t in program.tensors.values()):
        return sizes

    def shrunk(tiling: Tiling) -> int:
        extent = _extent(program, sizes, tiling.dims)
        return min(
            extent, tiling.tile + (extent % tiling.tile or (tiling.tile if tiling.summed or tiling.tile == 1 else 0))
        )

    # Enough pixels that every tap meets some, and that one is clear of the padding before them.
    axes = ((window.image, window.geometry) for window in program.windows)
    pixels = {image: -(-axis.pad_before(sizes) // axis.stride(sizes)) + 2 for image, axis in axes}
    taps = {window.tap: _REDUCED_TAPS for window in program.windows}
    return _nearest(program, plan, sizes, [(tiling, shrunk(tiling)) for tiling in plan.tilings], pixels | taps)


def _extent(program: Program, sizes: Values, dims: Sequence[str]) -> int:
    """Tiles count an image's pixels once they are convolved."""
    convolved = {window.image: window.convolved for window in program.windows}
    return math.prod(sizes[convolved.get(dim, dim)] for dim in dims)


def _nearest(
    program: Program, plan: Plan, sizes: Values, wanted: Sequence[tuple[Tiling, int]], least: Values | None = None
) -> Values:
    """Move one dimension at a time, as near to its goal as the plan allows. A negative goal means "at most"."""
    current, least = _accepted(program, plan, sizes, dict(sizes)) or sizes, least or {}
    tiled = {dim for tiling, _ in wanted for dim in tiling.dims}
    untiled = [(dim, _SMALL) for dim in program.free if dim not in tiled and dim not in program.stride_names]
    outer = [(dim, 2 if abs(goal) > 1 else 1) for tiling, goal in wanted for dim in tiling.dims[:-1]]
    for dim, goal in [*untiled, *outer]:
        if _extent(program, current, [dim]) > least.get(dim, goal):
            current = _move(program, plan, current, dim, least.get(dim, goal))
    for tiling, goal in wanted:
        if tiling.dims:
            last = -(-goal // max(1, _extent(program, current, tiling.dims[:-1])))
            floor = min(least.get(tiling.dims[-1], 1), _extent(program, sizes, tiling.dims[-1:]))
            last = max(last, floor) if goal > 0 else min(-1, last)
            current = _move(program, plan, current, tiling.dims[-1], last)
    return current


def _move(program: Program, plan: Plan, sizes: Values, dim: str, goal: int) -> Values:
    derived = program.derived.get(dim)
    if derived is not None and derived.op != "var":
        return sizes
    dim = derived.name if derived else dim
    now = _extent(program, sizes, [dim])
    step = next((window.geometry.stride(sizes) for window in program.windows if window.image == dim), 1)
    for extent in _around(goal):
        if extent == now:
            break
        moved = sizes[dim] + (extent - now) * step
        if moved >= 1 and (trial := _accepted(program, plan, sizes, {**sizes, dim: moved})):
            return trial
    return sizes


def _around(goal: int) -> Iterator[int]:
    if goal < 0:
        yield from range(-goal, max(0, -goal - _SEARCH), -1)
    yield from range(abs(goal), abs(goal) + _SEARCH)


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
