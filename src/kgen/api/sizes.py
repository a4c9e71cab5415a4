"""Works out a call's sizes from its arrays and keywords, and holds the arrays to them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from kgen.api.arrays import View
from kgen.errors import Error
from kgen.lang.checker import constant
from kgen.model.problem import bind, geometry_values, scalar_value
from kgen.model.program import GEOMETRY, Program, Tensor
from kgen.model.syntax import Axis
from kgen.runtime.device import Scalars
from kgen.symbolic import Values


@dataclass(frozen=True)
class Division:
    """A dimension that was found by dividing a merged axis by its other dimensions."""

    dim: str
    tensor: str
    dims: tuple[str, ...]  # the axis
    extent: int


def plain(value: Any) -> Any:
    """A keyword's value as a spec would hold it: Python's own numbers, and tuples for lists."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else value


def defaults_of(program: Program) -> dict[str, Any]:
    return {setting.name: constant(setting.value) for setting in program.kernel.defaults}


def scalars_of(program: Program, given: Mapping[str, Any]) -> Scalars:
    for name, value in given.items():
        if not isinstance(value, Real | None):
            dtype = next(scalar.dtype for scalar in program.scalars if scalar.name == name)
            hint = f"pass a number; or, to pass an array of one, declare {name}: {dtype}[]"
            raise Error(f"{name} must be a number, not {type(value).__name__}", hint=hint)
    values = {**defaults_of(program), **given}
    return {s.name: scalar_value(s, plain(values.get(s.name, s.default))) for s in program.scalars}


def in_elements(tensor: Tensor, view: View) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The array's shape and strides, counted in the tensor's elements."""
    name, dtype = tensor.name, tensor.dtype
    wanted = "uint8" if dtype.is_packed else dtype.numpy
    if view.dtype != wanted and not (dtype.is_exponent and view.dtype == "uint8"):  # as checkpoints store them
        hint = _packing_hint(name, view.dtype) if dtype.is_packed else "convert it first"
        raise Error(f"{name} must be {wanted}, as it is declared {dtype}, and is {view.dtype}", hint=hint)
    shape = declared_shape(tensor, view.shape)
    if any(stride % dtype.bytes for stride in view.strides_bytes):
        raise Error(f"the strides of {name} are not whole elements", hint="make a contiguous copy of it")
    strides = with_unit_axes(tensor, [stride // dtype.bytes for stride in view.strides_bytes])
    if dtype.is_packed and strides:
        strides = (*(2 * stride for stride in strides[:-1]), strides[-1] if shape[-1] > 2 else 1)
    return shape, strides


def _packing_hint(name: str, found: str) -> str:
    """Packing what is already packed would lose most of it."""
    if found in ("int32", "uint32"):
        return (
            "it is probably packed already, eight to an element, as GPTQ's weights are: make the packed axis the last "
            f"(in PyTorch, {name}.T.contiguous()), and view it as uint8"
        )
    formula = f"{name}[..., 0::2] & 15 | {name}[..., 1::2] << 4"
    return f"if it is packed already, view it as uint8; if each element is one value, pass {formula}, as uint8"


def declared_shape(tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """An array's shape with an extent for each declared axis, in elements."""
    if len(shape) not in (len(tensor.axes), sum(bool(axis.dims) for axis in tensor.axes)):
        cause = f"{tensor.name} must have the axes {_axes(tensor)}, and its shape is {tuple(shape)}"
        raise Error(cause, hint="reshape it, or declare the axes that it has")
    shape = with_unit_axes(tensor, shape)
    return (*shape[:-1], 2 * shape[-1]) if tensor.dtype.is_packed and shape else shape


def with_unit_axes(tensor: Tensor, items: Sequence[Any]) -> tuple[Any, ...]:
    """An array may leave out the axes that are declared as 1."""
    given = iter(items)
    return tuple(next(given) if axis.dims or len(items) == len(tensor.axes) else 1 for axis in tensor.axes)


def dimensions(
    program: Program, shapes: Mapping[str, Sequence[int]], keywords: Mapping[str, Any]
) -> tuple[dict[str, int], list[Division]]:
    """Every free dimension. The first to give one decides it: a keyword, an array, a default.

    Extents may be PyTorch's symbolic integers.
    """
    ties = ties_of(program)
    known = {ties.get(name, name): value for name, value in keywords.items() if name not in GEOMETRY}
    known |= _fixed(program)
    axes = [
        (name, tuple(ties.get(dim, dim) for dim in axis.dims), extent)
        for name, shape in shapes.items()
        for axis, extent in zip(program.tensors[name].axes, shape, strict=True)
    ]
    axes.sort(key=lambda axis: len(axis[1]))
    wanted, defaults = [dim for dim in program.free if dim not in program.stride_names], defaults_of(program)
    divisions = []
    while missing := [dim for dim in wanted if dim not in known]:
        for name, dims, extent in axes:
            others = [known[dim] for dim in dims if dim in known]
            if len(others) == len(dims) - 1 and all(other > 0 for other in others):
                found = next(dim for dim in dims if dim not in known)
                known[found] = extent // math.prod(others)
                if others:
                    divisions.append(Division(found, name, dims, extent))
                break
        else:
            if not (fallback := next((dim for dim in missing if dim in defaults), None)):
                raise Error(f"the arrays leave {', '.join(missing)} open", hint=f"pass {missing[0]}=...")
            known[fallback] = defaults[fallback]
    return {dim: known[dim] for dim in wanted}, [x for x in divisions if set(x.dims) <= {*wanted, *_fixed(program)}]


def ties_of(program: Program) -> dict[str, str]:
    return {dim: extent.name for dim, extent in program.derived.items() if extent.op == "var"}


def _fixed(program: Program) -> dict[str, int]:
    return {dim: extent.value for dim, extent in program.derived.items() if extent.is_const}


def sizes_of(program: Program, views: Mapping[str, View], keywords: Mapping[str, Any], warns: bool = True) -> Values:
    """Inputs may have other strides than these sizes give them, unless a keyword says what they are."""
    for name, value in keywords.items():
        if (name not in GEOMETRY or not program.windows) and not (isinstance(value, int) and value >= 0):
            raise Error(f"{name} cannot be {value!r}", hint="give a whole number")
    layouts = {name: in_elements(program.tensors[name], view) for name, view in views.items()}
    free, divisions = dimensions(program, {name: shape for name, (shape, _) in layouts.items()}, keywords)
    for division in divisions:
        _check_remainder(division, free | _fixed(program))
    free |= _named_strides(program, layouts, free, keywords)
    sizes = _bound(program, {**free, **keywords})
    for name, (shape, strides) in layouts.items():
        tensor = program.tensors[name]
        _check_shape(tensor, shape, sizes)
        astray = astray_axes(tensor, shape, strides, sizes)
        if astray and (tensor in program.outputs or any(axis.stride in keywords for axis in astray)):
            wanted = tuple(stride(sizes) for stride in tensor.axis_strides)
            hint = "pass one that has them, or declare the layout that it has"
            raise Error(f"{name} must have the strides {wanted}, in elements, and has {strides}", hint=hint)
    for division in divisions if warns else ():
        _warn_if_not_default(program, division, sizes)
    return sizes


def _check_remainder(division: Division, sizes: Values) -> None:
    if division.extent != math.prod(sizes[dim] for dim in division.dims):
        others = " times ".join(f"{dim}={sizes[dim]}" for dim in division.dims if dim != division.dim)
        cause = f"{_told(division)}, and {division.extent} is no multiple of {others}"
        raise Error(cause, hint=f"pad or crop {division.tensor} to a multiple")


def _warn_if_not_default(program: Program, division: Division, sizes: Values) -> None:
    """A last block that is cut short looks just like smaller blocks, and then every value is wrong."""
    dim, found = division.dim, sizes[division.dim]
    if division.extent and (default := defaults_of(program).get(dim, found)) != found:
        warnings.warn(
            f"{program.name}: {_told(division)}, so this call takes {dim}={found}, though the default is {default}. "
            f"If its last block is cut short, pad {division.tensor} to whole blocks; if not, pass {dim}={found}",
            stacklevel=5,
        )


def _told(division: Division) -> str:
    return f"{division.tensor} has {division.extent} along ({', '.join(division.dims)})"


def _bound(program: Program, given: Mapping[str, Any]) -> Values:
    """A default for a size that follows from others does not bind a call, and scalars are checked apart."""
    kept = tuple(setting for setting in program.kernel.defaults if setting.name in GEOMETRY)
    return bind(replace(program, kernel=replace(program.kernel, defaults=kept), scalars=()), given)[0]


def _named_strides(
    program: Program,
    layouts: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]],
    dims: Values,
    keywords: Mapping[str, Any],
) -> dict[str, int]:
    """A stride that neither a keyword, an array nor a default settles leaves no gap."""
    found = {name: keywords[name] for name in program.stride_names if name in keywords}
    for name, (shape, strides) in layouts.items():
        for axis, extent, stride in zip(program.tensors[name].axes, shape, strides, strict=True):
            if axis.stride in program.stride_names and extent > 1 and 0 not in shape and stride >= 0:
                found.setdefault(str(axis.stride), stride)
    defaults = {name: value for name, value in defaults_of(program).items() if name in program.stride_names}
    sizes = extents(program, dims, keywords) | defaults | found
    for tensor in program.tensors.values():
        for index, axis in reversed(list(enumerate(tensor.axes))):
            if axis.stride in program.stride_names and axis.stride not in sizes:
                inner = (*tensor.shape[index + 1 : index + 2], *tensor.axis_strides[index + 1 : index + 2])
                sizes[str(axis.stride)] = math.prod(factor(sizes) for factor in inner)
    return {name: sizes[name] for name in program.stride_names}


def extents(program: Program, dims: Values, keywords: Mapping[str, Any]) -> dict[str, int]:
    """The free dimensions, and those that follow from them."""
    sizes = {**dims, **geometry_values(program.spatial_rank, {**defaults_of(program), **keywords})}
    for name, extent in program.derived.items():
        sizes[name] = extent(sizes)
    return sizes


def _check_shape(tensor: Tensor, shape: tuple[int, ...], sizes: Values) -> None:
    name, wanted_shape = tensor.name, tuple(extent(sizes) for extent in tensor.shape)
    if shape != wanted_shape:
        hint = ", ".join(f"{dim}={sizes[dim]}" for dim in tensor.dims) + ", by the keywords and the other arrays"
        raise Error(f"{name} must be {_axes(tensor)} = {wanted_shape}, and is {shape}", hint=hint if shape else None)


def astray_axes(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], sizes: Values) -> list[Axis]:
    """Those whose strides are not the declared ones, where that matters."""
    rows = zip(tensor.axes, shape, strides, tensor.axis_strides, strict=True)
    return [] if 0 in shape else [axis for axis, n, found, wanted in rows if n > 1 and found != wanted(sizes)]


def _axes(tensor: Tensor) -> str:
    def spelled(axis: Axis) -> str:
        return f"({', '.join(axis.dims)})" if len(axis.dims) > 1 else "".join(axis.dims) or "1"

    return f"[{', '.join(map(spelled, tensor.axes))}]"
