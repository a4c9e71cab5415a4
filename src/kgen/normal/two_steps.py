"""A product and maps that have the workspace between them."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from kgen.model import build
from kgen.model.build import apply, literal
from kgen.model.graph import Cast, Load, Node, Window, rewrite
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.symbolic import Int, Values, ceil_div, product, round_up, var
from kgen.tables.dtypes import S32

_PITCH, _PITCH_GRANULE = "<pixels>", 32


@dataclass(frozen=True)
class TwoSteps:
    product: Program
    maps: tuple[Program, ...]
    between: tuple[Tensor, ...]
    variables: Mapping[str, Int] = field(default_factory=dict)
    conditions: tuple[Int, ...] = ()
    maps_come_first: bool = False


def _ending(program: Program, known: dict[Node, Node], *between: Tensor) -> Program:
    """What is left of it once those values are read from the workspace."""
    results = rewrite(program.results, known=known)
    return program.computing(dict(zip(program.outputs, results, strict=True)), between)


def packed_form(program: Program) -> TwoSteps:
    """The maps that copy a matmul's operands, and the matmul of those copies, whose sum is a single loop."""
    (matmul,) = program.products
    order = (*(dim for dim in program.outputs[0].dims if dim in matmul.dims), *matmul.dims, *matmul.over)
    copies = {
        x: Tensor(f"<packed_{name}>", x.dtype, tuple(Axis((dim,)) for dim in dict.fromkeys(order) if dim in x.dims))
        for name, x in zip("ab", matmul.args, strict=True)
    }
    known: dict[Node, Node] = {x: Load(copy.dtype, copy.dims, (), copy.name) for x, copy in copies.items()}
    packs, between = tuple(program.computing({copy: x}) for x, copy in copies.items()), tuple(copies.values())
    return TwoSteps(_ending(program, known, *between), packs, between, maps_come_first=True)


def turned_form(program: Program) -> TwoSteps:
    """The product stores its channels last, where each phase of a stride writes whole sectors."""
    (convolution,) = program.products
    pixels, other = {window.image for window in convolution.windows}, convolution.args[1]
    (result, *others), dims = program.results, program.outputs[0].dims
    value = result if not others and result.args == (convolution,) and isinstance(result, Cast) else convolution
    order = sorted((dim for dim in dims if dim in value.dims), key=lambda dim: dim in other.dims and dim not in pixels)
    between = Tensor("<turned>", value.dtype, tuple(Axis((dim,)) for dim in order))
    ending = _ending(program, {value: Load(between.dtype, between.dims, (), between.name)}, between)
    return TwoSteps(program.computing({between: value}), (ending,), (between,))


def layers(window: Window, sizes: Values) -> int:
    """The most windows that reach one pixel of an axis."""
    return ceil_div(sizes[window.tap], window.geometry.stride(sizes))


def overlap_form(program: Program, sizes: Values) -> TwoSteps:
    """A matmul gives each convolved pixel's whole window, and the map adds where they overlap. It takes no dilation.

    The taps are then columns of one product, so a result with only a few channels still fills a tile.
    """
    (convolution,) = program.products
    image, other = convolution.args
    whole = build.matmul(image, other, convolution.over)
    # With the pixels last, the map's neighbouring threads read neighbouring elements whatever the result's layout.
    pixels = tuple(dim for dim in whole.dims if dim not in other.dims)
    shared, own = (tuple(x for x in other.dims if x in whole.dims and (x in image.dims) == y) for y in (True, False))
    windows = Tensor("<windows>", whole.dtype, (Axis(shared + own, _PITCH), Axis(pixels)))
    stored = Load(windows.dtype, windows.dims, (), windows.name)
    reaching = itertools.product(*(_reaching(window, sizes) for window in convolution.windows))
    terms = (build.pick(stored, {dim: at for axis in axes for dim, at in axis.items()}) for axes in reaching)
    ending = _ending(program, {convolution: functools.reduce(functools.partial(apply, "+"), terms)}, windows)
    conditions = []
    for window in convolution.windows:
        stride = window.geometry.stride(sizes)
        conditions += [window.geometry.stride.equals(stride), window.geometry.dilation.equals(1)]
        conditions.append(var(window.tap).at_most(layers(window, sizes) * stride))
    return TwoSteps(
        program.computing({windows: whole}),
        (ending,),
        (windows,),
        {_PITCH: round_up(product(map(var, pixels)), _PITCH_GRANULE)},
        tuple(conditions),
    )


def _reaching(window: Window, sizes: Values) -> list[dict[str, Node]]:
    """Where each window that may reach a pixel has it. A pick gives 0 for one that does not exist, or ends too soon."""
    stride = window.geometry.stride(sizes)
    padded = apply("+", build.index(window.image, dtype=S32), build.extent(window.geometry.pad_before, S32))
    last, tap = (apply(name, padded, literal(stride)) for name in ("//", "%"))
    return [
        {window.convolved: apply("-", last, literal(back)), window.tap: apply("+", tap, literal(back * stride))}
        for back in range(layers(window, sizes))
    ]
