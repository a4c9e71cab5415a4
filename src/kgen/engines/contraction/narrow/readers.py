"""The device functions by which the stencil and patch kernels read their operands."""

from collections.abc import Mapping
from dataclasses import replace

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.emit.vectors import run_conditions
from kgen.engines.contraction.narrow.stencil_blocking import Blocking, rows_of
from kgen.engines.contraction.operands import Reader, value_lines
from kgen.engines.draft import Draft
from kgen.normal.contraction import Operand
from kgen.normal.convolution import through_filter, through_window
from kgen.normal.loops import Access, Affine, Group, Loop, innermost
from kgen.symbolic import lift

_BOUNDED = ("group", "filter", "channel")  # the indices that a thread's share may overrun
_MOST_FIXED_STEP = 1 << 13


class _AlongStrip(Indices):
    """Addresses the element `ahead` of a strip's first. All of a strip's reads then share one pointer."""

    def __init__(self, params: Params, groups: Mapping[str, Group], loop: Loop) -> None:
        super().__init__(params, groups)
        self.loop = loop
        self.pointers: list[str] = []

    def address(self, name: str, access: Access, writable: bool = False) -> str:
        self.pointers.append(f"const auto first_{name} = {super().address(name, access, writable)};")
        return f"first_{name} + ahead * {self.params.offset(f'{name}_ahead', access.stride(self.loop))}"


def fixed_step(draft: Draft, access: Access, loop: Loop | None) -> Access:
    """Bake in the step between a strip's pixels, which makes their addresses constant offsets."""
    stride = access.stride(loop)
    value = stride(draft.values)
    if loop is None or not 0 < value <= _MOST_FIXED_STEP:
        return access
    draft.require([stride.equals(value)])
    return replace(access, offset=Affine({**access.offset.coefficients, loop: lift(value)}, access.offset.constant))


def image_reader(draft: Draft, params: Params, blocking: Blocking) -> Reader:
    sliding = blocking.form.sliding
    # The kernel skips the taps that a phase lacks.
    outer = [replace(axis, tap_guards=()) for axis in sliding.axes[:-1]]
    image = sliding.image.mapped(lambda access: through_window(access, outer))
    groups = {"row": rows_of(sliding), "tap": sliding.taps[:-1], "group": sliding.groups, "channel": sliding.channels}
    indices = _AlongStrip(params, {**groups, "place": (sliding.axes[-1].position,)}, sliding.axes[-1].position)
    along = sliding.groups if blocking.depthwise else sliding.channels
    return reader(draft, indices, "image", image, innermost(along), blocking.image_width)


def gradient_reader(draft: Draft, params: Params, blocking: Blocking) -> Reader:
    sliding = blocking.form.sliding
    groups = {"row": rows_of(sliding), "group": sliding.groups, "filter": sliding.filters, "place": sliding.pixels[-1:]}
    along = innermost(sliding.groups if blocking.depthwise else sliding.filters)
    indices = _AlongStrip(params, groups, sliding.pixels[-1])
    return reader(draft, indices, "gradient", sliding.other, along, blocking.other_width)


def filter_reader(draft: Draft, params: Params, blocking: Blocking, taps: Mapping[str, Group]) -> Reader:
    sliding = blocking.form.sliding
    groups = {**taps, "group": sliding.groups, "filter": sliding.filters, "channel": sliding.channels}
    weights = sliding.other.mapped(lambda access: through_filter(access, sliding.axes))
    return reader(draft, Indices(params, groups), "weight", weights, None, 1)


def reader(
    draft: Draft, indices: Indices, name: str, operand: Operand, along: Loop | None, width: int, copy: bool = False
) -> Reader:
    """A function of all the indices. Those called `place` may be negative."""
    arguments, declarations = list(indices.groups), indices.declarations(operand.loads.values())
    draft.require(run_conditions(operand.main, operand.loads.values(), along, width))
    ahead = " + ahead" if isinstance(indices, _AlongStrip) else ""
    tests = [f"{index} < {indices.extent(index)}" for index in _BOUNDED if index in arguments]
    tests += indices.guards(operand.loads.values())
    tests += [f"u32({x}{ahead}) < u32({indices.extent(x)})" for x in arguments if x.startswith("place")]
    # With no short circuit, the tests that neighbouring reads have in common are made once.
    exists = " & ".join(f"({test})" for test in tests)
    address = indices.address(name, operand.plain) if copy and operand.plain else None
    if address:
        lines = []
    elif isinstance(indices, _AlongStrip):
        loop = indices.loop
        lines = value_lines(draft, indices, name, operand.mapped(lambda x: fixed_step(draft, x, loop)), along, width)
        arguments, declarations = [*arguments, "ahead"], declarations + indices.pointers
    else:
        lines = value_lines(draft, indices, name, operand, along, width)
    return Reader(name, operand.dtype, width, arguments, declarations, exists, lines=lines, address=address)
