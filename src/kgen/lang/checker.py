"""Checks a kernel's names, types and dimensions, and makes a program of it."""

from collections.abc import Sequence
from dataclasses import replace

from kgen.errors import Error, raise_all, suggest
from kgen.lang.builder import CONSTANTS
from kgen.lang.expressions import GraphBuilder, check_depth
from kgen.lang.family import expand
from kgen.model import syntax
from kgen.model.graph import Node, Product, walk
from kgen.model.problem import GEOMETRY, scalar_value
from kgen.model.program import Program, Scalar, Tensor, geometry
from kgen.symbolic import Int, var
from kgen.tables.dtypes import DTYPES, DType

MATH_MODES = ("tf32", "fp8", "fma", "atomic")
MAX_RANK = 24


def check_family(kernel: syntax.Kernel) -> list[Program]:
    for value in (*(let.value for let in kernel.lets), *(out.value for out in kernel.outputs)):
        check_depth(value)
    return [_check(member) for member in expand(kernel)]


def _check(kernel: syntax.Kernel) -> Program:
    _check_names(kernel)
    inputs = {operand.name: _input(operand) for operand in kernel.inputs}
    outputs = {out.name: _tensor(out, out.axes) for out in kernel.outputs}
    builder = GraphBuilder(kernel, inputs, outputs)
    results, errors = [], []
    for out in kernel.outputs:
        try:
            results.append(_result(builder, out, outputs[out.name]))
        except Error as error:
            errors.append(error)
    raise_all(errors)
    named: list[syntax.Let | syntax.Operand] = [*kernel.lets, *kernel.inputs]
    for unused in named:
        if unused.name not in builder.used:
            raise Error(f"{unused.name} is never used", unused.at, "use it in an output, or remove it")
    tensors = [operand for operand in inputs.values() if isinstance(operand, Tensor)]
    declared = dict.fromkeys(dim for tensor in (*tensors, *outputs.values()) for dim in tensor.dims)
    derived = _derived_dims(list(declared), builder.ties, results)
    program = Program(
        kernel,
        tuple(tensors),
        tuple(operand for operand in inputs.values() if isinstance(operand, Scalar)),
        tuple(outputs.values()),
        tuple(results),
        _math(kernel),
        free=tuple(dim for dim in declared if dim not in derived),
        derived=derived,
    )
    return _with_strides(program)


def _check_names(kernel: syntax.Kernel) -> None:
    if not kernel.outputs:
        raise Error(f"{kernel.name} has no output", kernel.at, "add a line such as: out y: f32[n] = x")
    seen = set()
    items: list[syntax.Operand | syntax.Let | syntax.Output] = [*kernel.inputs, *kernel.lets, *kernel.outputs]
    for item in items:
        if item.name in seen:
            raise Error(f"{item.name} is declared twice", item.at, "give one of them another name")
        seen.add(item.name)


def _dtype(declaration: syntax.Operand | syntax.Output) -> DType:
    if declaration.dtype not in DTYPES:
        at = declaration.at
        found = at.text.find(declaration.dtype, at.column - 1 + len(declaration.name))
        at = replace(at, column=found + 1) if found >= 0 else at
        raise Error(f"unknown type {declaration.dtype}", at, suggest_dtype(declaration.dtype))
    return DTYPES[declaration.dtype]


def suggest_dtype(word: str) -> str:
    """Other tools' names for a type are not near enough to kgen's to be taken for typos."""
    foreign = {dtype.numpy: dtype.name for dtype in DTYPES.values() if dtype.bits >= 8} | {
        "half": "f16",
        "float": "f32",
        "double": "f64",
    }
    foreign |= {f"i{name[1:]}": name for name in DTYPES if name.startswith("s")}
    return suggest(foreign.get(word.lower(), word), DTYPES)


def _input(operand: syntax.Operand) -> Tensor | Scalar:
    if operand.axes is not None:
        return _tensor(operand, operand.axes)
    scalar, default = Scalar(operand.name, _dtype(operand), None), operand.default
    if default is None:
        return scalar
    try:
        return replace(scalar, default=scalar_value(scalar, constant(default)))
    except Error as error:
        raise Error(error.cause, operand.at, error.hint) from None


def constant(value: syntax.Value) -> syntax.Value:
    """`inf` and `nan` as numbers; anything else as it is."""
    return CONSTANTS.get(value, value) if isinstance(value, str) else value


def _tensor(declaration: syntax.Operand | syntax.Output, axes: tuple[syntax.Axis, ...]) -> Tensor:
    tensor = Tensor(declaration.name, _dtype(declaration), axes)
    if max(len(axes), len(tensor.dims)) > MAX_RANK:
        raise Error(f"{tensor.name} has more than {MAX_RANK} dimensions", declaration.at, "merge neighbours into one")
    for axis in reversed(axes):
        for dim in axis.dims:
            if tensor.dims.count(dim) > 1:
                hint = "give the second another name, and the same size"
                raise Error(f"{tensor.name} has the dimension {dim} twice", axis.at, hint)
    return tensor


def _result(builder: GraphBuilder, out: syntax.Output, tensor: Tensor) -> Node:
    if tensor.dtype.is_packed:
        raise Error(f"{out.name} cannot be {tensor.dtype}: 4-bit types are for inputs", out.at, "store it as s8 or u8")
    node = builder.definition(out.name, out.at)
    if extra := [dim for dim in node.dims if dim not in tensor.dims]:
        raise Error(
            f"the value of {out.name} has the dimension {extra[0]}, and {out.name} does not",
            out.at,
            f"add {extra[0]} to its layout, or reduce it: sum(... over {extra[0]})",
        )
    return node


def _math(kernel: syntax.Kernel) -> frozenset[str]:
    for mode in kernel.math:
        if mode.name not in MATH_MODES:
            raise Error(f"unknown math mode {mode.name}", mode.at, suggest(mode.name, MATH_MODES))
    modes = frozenset(mode.name for mode in kernel.math)
    if {"tf32", "fma"} <= modes:
        raise Error("`math fma` forbids what `math tf32` allows", kernel.math[-1].at, "keep one of them")
    return modes


def _derived_dims(declared: list[str], ties: Sequence[tuple[str, str]], results: Sequence[Node]) -> dict[str, Int]:
    derived: dict[str, Int] = {}
    for node in walk(results):
        for index, window in enumerate(node.windows if isinstance(node, Product) else ()):
            axis = geometry(index)
            reach = (var(window.tap) - 1) * axis.dilation + 1
            derived[window.convolved] = (
                var(window.image) + axis.pad_before + axis.pad_after - reach
            ) // axis.stride + 1
    # Tied dimensions all take the size of the one that is declared first.
    order = list(dict.fromkeys([*derived, *declared, *(dim for pair in ties for dim in pair)]))
    leaders = {dim: dim for dim in order}
    for pair in ties:
        leader, follower = sorted((leaders[dim] for dim in pair), key=order.index)
        leaders = {dim: leader if led_by == follower else led_by for dim, led_by in leaders.items()}
    tied = {dim: var(leader) for dim, leader in leaders.items() if dim != leader}
    return {dim: extent.substitute(tied) for dim, extent in derived.items()} | tied


def _with_strides(program: Program) -> Program:
    """Add the named strides to the free sizes, and check that a `size` line can tell all its names apart."""
    program = replace(program, free=(*program.free, *program.stride_names))
    sizes = {*program.free, *program.derived}
    for operand in program.kernel.inputs:
        if operand.axes is None and operand.name in sizes:
            raise Error(
                f"{operand.name} is both a scalar and a size", operand.at, "a `size` line sets both; rename one"
            )
    if program.windows and (clash := sorted({*sizes, *(s.name for s in program.scalars)} & set(GEOMETRY))):
        raise Error(f"{clash[0]} is part of the convolution's geometry", program.kernel.at, "choose another name")
    return program
