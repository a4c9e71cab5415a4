"""A convolution as a contraction: one operand, the image, is read through a sliding window.

Forward, and in backward data with the taps reversed, the result has the pixels and the taps are summed.
In backward weight the result has the taps and the pixels are summed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

from kgen.errors import Unsupported
from kgen.model.graph import Node, Product, uncast
from kgen.model.program import Program
from kgen.normal.contraction import Contraction, Epilogue, Operand, assemble
from kgen.normal.leaves import addressed
from kgen.normal.loops import Access, Affine, Dimensions, Group, Guard, Merger, extent_of, substituted
from kgen.normal.windows import MAX_PADDED, Slide, SlidingAxis, slide
from kgen.symbolic import ONE, Values

_MAX_PHASES = 1 << 20


@dataclass(frozen=True, eq=False)
class Sliding:
    """The loops by role, for engines that make use of the window. Only the channels are merged."""

    sums_pixels: bool  # backward weight
    groups: Group
    images: Group
    channels: Group  # the image's own
    filters: Group  # the channels that the image lacks
    axes: tuple[SlidingAxis, ...]  # slowest first
    image: Operand  # addressed by position, with no guards
    other: Operand  # the filter, addressed by its own taps; in backward weight, the gradient
    epilogue: Epilogue

    @property
    def pixels(self) -> Group:
        return tuple(axis.pixel for axis in self.axes)

    @property
    def taps(self) -> Group:
        return tuple(axis.tap for axis in self.axes)

    @property
    def phases(self) -> Group:
        return tuple(loop for axis in self.axes for loop in axis.phases)


@dataclass(frozen=True, eq=False)
class Convolution(Contraction):
    sliding: Sliding
    program: Program = field(kw_only=True)


def convolution_form(program: Program, sizes: Values) -> Contraction:
    """A `Convolution`, or a plain contraction if no window slides, or an operand's positions are worked out."""
    dimensions = Dimensions.of(program, sizes)
    found = addressed(program, program.results, dimensions, sizes)
    source, program = program, replace(program, results=found.results)
    (product,), kept = program.products, program.outputs[0].dims
    image, other = product.args
    spatial = {dim for window in product.windows for dim in (window.image, window.tap, window.convolved)}
    slides = [slide(window, sizes, backward_data=product.kind == "conv_bwd_data") for window in product.windows]
    if not all(condition(sizes) for one in slides for condition in one.conditions):
        raise Unsupported(f"a padded image has at most 2^{MAX_PADDED.bit_length() - 1} pixels along an axis")
    if extent_of(tuple(loop for one in slides for loop in one.axis.phases))(sizes) > _MAX_PHASES:
        raise Unsupported(f"in backward data the strides multiply to at most {_MAX_PHASES:,}")
    loads = {node: _slid(access, node.dims, dimensions, slides) for node, access in found.leaves.items()}
    stores = tuple(_slid(dimensions.access(x, x.dims), x.dims, dimensions, slides) for x in program.outputs)

    axes = tuple(one.axis for one in slides)
    batch, m, n, k = _groups(program, product, dimensions, slides)
    form = assemble(
        program,
        batch=batch,
        m=m,
        n=n,
        k=k,
        accesses=(
            {node: through_window(access, axes) for node, access in loads.items()},
            {node: through_filter(access, axes) for node, access in loads.items()},
            loads,
        ),
        stores=stores,
        conditions=(*found.conditions, *(condition for one in slides for condition in one.conditions)),
    )
    is_affine = all(access.is_affine for operand in (form.a, form.b) for access in operand.loads.values())
    if all(axis.is_pointwise for axis in axes) or not is_affine:
        return form

    def loops(dims: Iterable[str], in_image: bool, in_other: bool) -> Group:
        return dimensions.group(
            x for x in dims if x not in spatial and (x in image.dims, x in other.dims) == (in_image, in_other)
        )

    def unmerged(part: Mapping[Node, Access]) -> dict[Node, Access]:
        return {node: merger.access(access) for node, access in loads.items() if node in part}

    sums_pixels = product.kind == "conv_bwd_weight"
    summed, own = loops((dim for dim in image.dims if dim in product.over), True, True), loops(kept, True, False)
    a, b = (form.a, form.b) if form.a.value is uncast(image) else (form.b, form.a)
    merger = Merger([*loads.values(), *stores])
    channels = merger.group(own if sums_pixels else summed)
    sliding = Sliding(
        sums_pixels,
        groups=(*loops(kept, False, False), *loops(kept, True, True)),
        images=summed if sums_pixels else own,
        channels=channels,
        filters=loops(kept, False, True),
        axes=tuple(axis for axis in axes if not (axis.is_pointwise and axis.pixel.extent == ONE)),
        image=replace(a, loads=unmerged(a.loads)),
        other=replace(b, loads=unmerged(b.loads)),
        epilogue=replace(form.epilogue, loads=unmerged(form.epilogue.loads), stores=tuple(map(merger.access, stores))),
    )
    form = replace(form, program=source)
    return Convolution(**{x.name: getattr(form, x.name) for x in fields(form)}, sliding=sliding)


def through_window(access: Access, axes: Sequence[SlidingAxis]) -> Access:
    """An access of the image by pixel and tap. Where a phase lacks a tap both operands are 0, as 0 * NaN is NaN."""
    places = {axis.position: axis.place for axis in axes}
    guards = [guard for axis in axes for guard in (*axis.guards, *axis.tap_guards)]
    return replace(access.mapped(lambda affine: substituted(affine, places)), guards=_without_units(guards))


def through_filter(access: Access, axes: Sequence[SlidingAxis]) -> Access:
    """An access of the filter by tap and phase."""
    taps = {axis.source: axis.in_filter for axis in axes}
    guards = [guard for axis in axes for guard in axis.tap_guards]
    return replace(access.mapped(lambda affine: substituted(affine, taps)), guards=_without_units(guards))


def _slid(access: Access, dims: Sequence[str], dimensions: Dimensions, slides: Sequence[Slide]) -> Access:
    """An access of a value with these dimensions, in terms of the windows' loops."""
    known = {name: value for one in slides for name, value in one.known.items()}
    indices = {dimensions.loops[dim]: x for one in slides for dim, x in one.indices.items() if dim in dimensions.loops}

    def change(affine: Affine) -> Affine:
        strides = {loop: stride.substitute(known) for loop, stride in affine.coefficients.items()}
        return substituted(Affine(strides, affine.constant), indices)

    guards = [guard for one in slides for dim in dims for guard in one.guards.get(dim, ())]
    return replace(access.mapped(change), guards=_without_units(guards))


def _without_units(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    return tuple(replace(guard, position=substituted(guard.position, {})) for guard in guards)


def _groups(program: Program, product: Product, dimensions: Dimensions, slides: Sequence[Slide]) -> list[Group]:
    """The batch, m, n and k. The image is the operand that has m."""
    (image, other), kept = product.args, program.outputs[0].dims
    loops, sliding = dict(dimensions.loops), set()
    for window, one in zip(product.windows, slides, strict=True):
        loops |= {window.image: one.axis.pixel, window.convolved: one.axis.pixel, window.tap: one.axis.tap}
        sliding |= {window.image, window.convolved, window.tap}

    def group(dims: Iterable[str]) -> Group:
        return tuple(loops[dim] for dim in dims if dim in loops and loops[dim].extent != ONE)

    def side(dim: str) -> tuple[bool, bool]:
        return dim in image.dims or dim in sliding, dim in other.dims

    summed = [dim for dim in other.dims if dim not in kept]
    last = slides[-1].axis
    has_next_pixel = last.stride == ONE and last.pixel.extent != ONE
    if product.kind != "conv_bwd_weight" and (image.dims[-1] not in sliding or has_next_pixel):
        # Neighbouring loads then follow the image's channels, or else its pixels.
        summed.sort(key=lambda dim: dim in product.over)
    batch = group(dim for dim in kept if side(dim) in ((True, True), (False, False)))
    m, n = (group(dim for dim in kept if side(dim) == own) for own in ((True, False), (False, True)))
    phases = tuple(loop for one in slides for loop in one.axis.phases)
    if any(one.axis.tap_guards for one in slides):
        return [(*phases, *batch), m, n, group(summed)]
    # All phases read the same pixels of the image, so they are more columns of one product.
    return [batch, m, (*n, *phases) if kept[-1] in sliding else (*phases, *n), group(summed)]
