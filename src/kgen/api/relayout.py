"""Kernels that are made from a caller's, to suit the arrays that it is given."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kgen.api.sizes import astray_axes
from kgen.errors import NOWHERE, Error
from kgen.lang.checker import check_family
from kgen.lang.parser import parse_part
from kgen.model import syntax
from kgen.model.graph import Load
from kgen.model.problem import keywords_of
from kgen.model.program import Program
from kgen.symbolic import Values
from kgen.tables.dtypes import DType

Strides = tuple[str | int | None, ...]  # as each axis would declare its own


def strides_for(program: Program, name: str, shape: Sequence[int], strides: Sequence[int], sizes: Values) -> Strides:
    """A declaration that this array fits. Only 0 and 1 are baked in, and an axis follows on from the next if it can."""
    taken = {*keywords_of(program), *program.tensors, *(let.name for let in program.kernel.lets)}
    tensor, found, dense = program.tensors[name], list[str | int | None](), 1
    for at in reversed(range(len(shape))):
        declared, stride = tensor.axes[at].stride, strides[at]
        wanted = dense if declared is None else sizes[declared] if isinstance(declared, str) else declared
        if shape[at] == 1 or stride == wanted:
            found.append(declared)
            stride = wanted
        elif stride in (dense, 0, 1):
            found.append(None if stride == dense else stride)
        else:
            spellings = (f"{name}_stride{at}{'_' * count}" for count in itertools.count())
            found.append(next(spelling for spelling in spellings if spelling not in taken))
        dense = stride * shape[at]
    return tuple(reversed(found))


def cache_slices(program: Program, sizes: Values, changing: Collection[str]) -> tuple[dict[str, Strides], Values]:
    """A dimension that changes and that no output has is mostly a cache's length, and its inputs slices of that cache.

    These are the declarations that such slices fit, and values for the strides that they name.
    """
    lengths = set(changing).difference(*(tensor.dims for tensor in program.outputs))
    longer = {**sizes, **{dim: 2 * sizes[dim] for dim in lengths}}
    declarations, values = {}, dict[str, int]()
    for tensor in (tensor for tensor in program.inputs if tensor.is_dense):
        shape, strides = [x(sizes) for x in tensor.shape], [x(longer) for x in tensor.axis_strides]
        if astray_axes(tensor, shape, strides, sizes):
            own = declarations[tensor.name] = strides_for(program, tensor.name, shape, strides, sizes)
            values |= {name: stride for name, stride in zip(own, strides, strict=True) if isinstance(name, str)}
    return declarations, values


def with_strides(program: Program, strides: Mapping[str, Strides]) -> Program:
    def declared(operand: syntax.Input) -> syntax.Input:
        if operand.axes is None or operand.name not in strides:
            return operand
        pairs = zip(operand.axes, strides[operand.name], strict=True)
        return replace(operand, axes=tuple(replace(axis, stride=stride) for axis, stride in pairs))

    return _checked(program, replace(program.kernel, inputs=tuple(map(declared, program.kernel.inputs))))


def in_place(program: Program, output: str, source: str) -> Program:
    """It reads the output's previous value where the kernel reads the input. The two are one array."""
    written, read, kernel = program.tensors[output], program.tensors[source], program.kernel
    spellings = {node.dims for node in program.nodes if isinstance(node, Load) and node.tensor == source}
    if [axis.dims for axis in read.axes] != [axis.dims for axis in written.axes] or spellings - {read.dims}:
        raise in_place_error(output, source)
    (operand,) = (operand for operand in kernel.inputs if operand.name == source)

    def with_fixed_sizes(out: syntax.Output) -> syntax.Output:
        pairs = zip(out.axes, operand.axes or (), strict=True)
        return replace(out, axes=tuple(replace(a, fixed=tuple(dict.fromkeys(a.fixed + b.fixed))) for a, b in pairs))

    kernel = replace(
        kernel,
        inputs=tuple(other for other in kernel.inputs if other is not operand),
        lets=(syntax.Let(source, syntax.Call("old", (syntax.Name(output),)), at=operand.at), *kernel.lets),
        outputs=tuple(with_fixed_sizes(out) if out.name == output else out for out in kernel.outputs),
    )
    try:
        return _checked(program, kernel)
    except Error:
        raise in_place_error(output, source) from None


def in_place_error(output: str, source: str) -> Error:
    cause = f"the output {output} overlaps {source}, and would overwrite elements of it that are still to be read"
    copy = f"to have kgen copy it first, declare only {output} and write old({output}) where the kernel reads {source}"
    return Error(cause, hint=f"give {output} memory of its own; or, {copy}")


def copier(dtype: DType, flipped: Sequence[bool]) -> Program:
    """A permute from `x` to a dense `y`. It reverses the `flipped` axes."""
    dims = [f"i{at}" for at in range(len(flipped))]
    flips = ", ".join(f"{dim} = size({dim}) - 1 - index({dim})" for dim in itertools.compress(dims, flipped))
    axes = tuple(syntax.Axis((dim,)) for dim in dims)
    value = parse_part(f"x[{flips}]", "expr", NOWHERE) if flips else syntax.Name("x")
    x, y = syntax.Input("x", dtype.name, axes), syntax.Output("y", dtype.name, axes, value)
    return check_family(syntax.Kernel("copy", (x,), (y,)))[0]


def _checked(origin: Program, kernel: syntax.Kernel) -> Program:
    """Without the defaults of strides that are gone, or the `size` lines, which are about other arrays."""
    layouts = (*(x.axes or () for x in kernel.inputs), *(out.axes for out in kernel.outputs))
    kept = {axis.stride for axes in layouts for axis in axes}
    defaults = tuple(x for x in kernel.defaults if x.name in kept or x.name not in origin.stride_names)
    return check_family(replace(kernel, defaults=defaults, sizes=()))[0]
