"""A program with sizes and scalar values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from kgen.errors import Error, Location, suggest
from kgen.model.graph import shared_geometry
from kgen.model.program import GEOMETRY, Program, Scalar, Tensor
from kgen.model.syntax import Value
from kgen.symbolic import Values

Contents = Mapping[str, tuple[int, ...]]  # by integer tensor: one value for all its elements, or those of its last axis
Ranges = Mapping[str, range]  # by dimension; each rises, and none is empty
MAX_ELEMENTS = 1 << 48  # keeps every byte offset, and products of a few sizes, inside 64 bits


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    program: Program
    sizes: Values  # every dimension, stride and geometry variable
    scalars: Mapping[str, int | float]
    repeat: int
    at: Location
    contents: Contents = field(default_factory=dict)  # what some tensors hold when it is timed
    ranges: Ranges = field(default_factory=dict)  # `sizes` has their upper ends


def bind(program: Program, given: Mapping[str, Value]) -> tuple[dict[str, int], dict[str, int | float]]:
    """Sizes and scalar values, from what a `size` line or a call gives and the kernel's defaults."""
    settings = {setting.name: setting.value for setting in program.kernel.defaults} | dict(given)
    for name in settings:
        check_setting(program, name)
    if missing := [name for name in program.free if name not in settings]:
        raise Error(f"no size is given for {', '.join(missing)}", hint=f"add {missing[0]}=...")
    sizes = {name: _whole(name, settings[name], 0) for name in program.free}
    sizes |= geometry_values(program.spatial_rank, settings)
    sizes = complete(program, sizes)
    for name in program.derived:
        if settings.get(name, sizes[name]) != sizes[name]:
            why = "is fixed at" if program.derived[name].is_const else "follows from the other sizes and is"
            raise Error(f"{name} {why} {sizes[name]}", hint=f"leave {name} out")
    return sizes, {s.name: scalar_value(s, settings.get(s.name, s.default)) for s in program.scalars}


def check_range(program: Program, name: str) -> None:
    if name not in (dims := [dim for dim in program.free if dim not in program.stride_names]):
        hint = f"give it one value; a range is for {', '.join(dims)}" if dims else "give it one value"
        raise Error(f"{name} cannot be a range, since it is not a dimension that is free to change", hint=hint)


def keywords_of(program: Program) -> list[str]:
    """The sizes and scalars that a `size` line or a call may set."""
    derived = (name for name in program.derived if "." not in name)
    return [*program.free, *derived, *(s.name for s in program.scalars), *program.geometry_settings]


def _fillable(program: Program) -> list[Tensor]:
    keywords = keywords_of(program)
    return [tensor for tensor in program.inputs if not tensor.dtype.is_float and tensor.name not in keywords]


def contents_of(program: Program, settings: Mapping[str, Value], sizes: Values) -> Contents:
    contents = {}
    for tensor in (tensor for tensor in _fillable(program) if tensor.name in settings):
        name, dtype, given = tensor.name, tensor.dtype, settings[tensor.name]
        items = given if isinstance(given, tuple) else (given,)
        contents[name] = tuple(x for x in items if isinstance(x, int) and dtype.lowest <= x <= dtype.largest)
        if len(contents[name]) < len(items):
            raise Error(f"{name} cannot hold {given!r}", hint=f"give whole numbers that {dtype} holds")
        if len(items) not in (1, length := tensor.shape[-1](sizes) if tensor.shape else 1):
            raise Error(f"{name} is given {len(items)} values, and its last axis has {length}", hint="give one, or all")
    return contents


def check_setting(program: Program, name: str) -> None:
    known = [*keywords_of(program), *(tensor.name for tensor in _fillable(program))]
    if name not in known:
        hint = "end the `size` line with `repeat N`, with no comma or =" if name == "repeat" else suggest(name, known)
        if name in GEOMETRY and program.windows:
            hint = f"every window here has its own {name}; leave one of the two out"
        raise Error(f"{program.name} has no size or scalar called {name}", hint=hint)


def complete(program: Program, free: Values) -> dict[str, int]:
    """Add the dimensions that follow from the free ones, and check that the sizes make sense together."""
    sizes = dict(free)
    for name, extent in program.derived.items():
        sizes[name] = extent(sizes)
    for window in program.windows:
        if sizes[window.tap] < 1 or sizes[window.convolved] < 1:
            raise Error(
                f"a filter of {window.tap}={sizes[window.tap]} does not fit "
                f"the padded {window.image}={sizes[window.image]}",
                hint="give a larger image, more padding or less dilation",
            )
    for rule in program.rules:
        rule.check(sizes)
    for tensor in program.tensors.values():
        if max([tensor.span(sizes), *(sizes[dim] for dim in tensor.dims)]) > MAX_ELEMENTS:
            raise Error(f"{tensor.name} is too large", hint="the limit is 2^48 elements")
    for tensor in program.outputs:
        if not tensor.is_dense and _overlaps_itself(tensor, sizes):
            raise Error(f"the strides of {tensor.name} put two elements in one place", hint="give larger strides")
    return sizes


def scalar_value(scalar: Scalar, value: Value | None) -> int | float:
    if value is None:
        raise Error(f"the scalar {scalar.name} has no value", hint=f"give it a default, or add {scalar.name}=...")
    dtype = scalar.dtype
    if not isinstance(value, int | float):
        raise Error(f"{scalar.name} must be a number, not {value!r}", hint=f"write {scalar.name}=1")
    finite = isinstance(value, int) or math.isfinite(value)
    # Rounding brings a float just past the largest one back to it.
    in_range = dtype.lowest * (1 + dtype.roundoff) <= value <= dtype.largest * (1 + dtype.roundoff)
    if dtype.is_float and (in_range or not finite):
        return float(value)
    if not in_range or value != int(value):
        raise Error(f"{scalar.name}={value} is not a value of {dtype}", hint="declare it with a wider type")
    return int(value)


def _whole(name: str, value: Value, least: int) -> int:
    if not isinstance(value, int) or not least <= value <= MAX_ELEMENTS:
        raise Error(f"{name} cannot be {value!r}", hint=f"give a whole number from {least} to 2^48")
    return value


def geometry_values(rank: int, settings: Mapping[str, Value]) -> dict[str, int]:
    def each_axis(name: str, default: int) -> tuple[Value, ...]:
        value = settings.get(name, default)
        if not isinstance(value, tuple):
            return (value,) * rank
        if name == "pad" and rank == 1 and len(value) == 2:
            return (value,)
        if len(value) != rank:
            raise Error(f"{name} has {len(value)} values for {rank} spatial axes", hint="give one, or one for each")
        return value

    sizes = {}
    for index in range(rank):
        names, pad = shared_geometry(index), each_axis("pad", 0)[index]
        sides = pad if isinstance(pad, tuple) else (pad, pad)
        if len(sides) != 2:
            raise Error("an axis is padded on two sides", hint="write pad=((before, after), ...)")
        sizes[names.stride.name] = _whole("stride", each_axis("stride", 1)[index], 1)
        sizes[names.dilation.name] = _whole("dilation", each_axis("dilation", 1)[index], 1)
        sizes[names.pad_before.name], sizes[names.pad_after.name] = (_whole("pad", side, 0) for side in sides)
    return sizes


def _overlaps_itself(tensor: Tensor, sizes: Values) -> bool:
    axes = sorted(
        (stride(sizes), extent(sizes)) for stride, extent in zip(tensor.axis_strides, tensor.shape, strict=True)
    )
    if any(extent == 0 for _, extent in axes):
        return False
    reach = 0
    for stride, extent in axes:
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False
