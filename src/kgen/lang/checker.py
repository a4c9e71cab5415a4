"""Checks a kernel's names, types and dimensions, and makes a program of it."""

from collections.abc import Sequence
from dataclasses import replace

from kgen.errors import Error, raise_all, suggest, suggest_spelling
from kgen.lang.builder import CONSTANTS
from kgen.lang.dimensions import declared_dims
from kgen.lang.expressions import GraphBuilder, check_depth
from kgen.lang.family import expand
from kgen.lang.scope import Scope
from kgen.model import syntax
from kgen.model.graph import Extent, Load, Node, walk
from kgen.model.problem import MAX_ELEMENTS, scalar_value
from kgen.model.program import GEOMETRY, Program, Scalar, Tensor
from kgen.model.relations import Relations, variables
from kgen.symbolic import lift
from kgen.tables.dtypes import DTYPES, DType

MATH_MODES = ("tf32", "fp8", "fma", "atomic")
MAX_RANK = 24
IDLE = "_"  # starts the name of a `let` that need not be used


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
    idle = [builder.definition(let.name, let.at) for let in kernel.lets if let.name.startswith(IDLE)]
    named: list[syntax.Let | syntax.Input] = [*(x for x in kernel.lets if not x.name.startswith(IDLE)), *kernel.inputs]
    for unused in named:
        if unused.name not in builder.used:
            hint = _look_up_hint(builder, results, unused.name) or "use it in an output, or remove it"
            raise Error(f"{unused.name} is never used", unused.at, hint)
    tensors = [operand for operand in inputs.values() if isinstance(operand, Tensor)]
    program = Program(
        kernel,
        tuple(tensors),
        tuple(operand for operand in inputs.values() if isinstance(operand, Scalar)),
        tuple(outputs.values()),
        tuple(results),
        _math(kernel),
        _relations(kernel, [*tensors, *outputs.values()], builder.scope, results + idle),
        {node: name for name, node in builder.values.items()},
        tuple(idle),
    )
    _check_settings_differ(program)
    return program


def _check_names(kernel: syntax.Kernel) -> None:
    if not kernel.outputs:
        raise Error(f"{kernel.name} has no output", kernel.at, "add a line such as: out y: f32[n] = x")
    seen = set()
    items: list[syntax.Input | syntax.Let | syntax.Output] = [*kernel.inputs, *kernel.lets, *kernel.outputs]
    for item in items:
        if item.name in seen:
            raise Error(f"{item.name} is declared twice", item.at, "give one of them another name")
        seen.add(item.name)


def _dtype(declaration: syntax.Input | syntax.Output) -> DType:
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
    foreign |= {f"fp{name[1:]}": name for name in DTYPES if name.startswith("f")}
    return suggest_spelling(foreign.get(word.lower(), word), DTYPES)


def _input(operand: syntax.Input) -> Tensor | Scalar:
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


def _tensor(declaration: syntax.Input | syntax.Output, axes: tuple[syntax.Axis, ...]) -> Tensor:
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
        raise _extra_dimension(builder, out, node, extra[0], tensor)
    return node


def _extra_dimension(builder: GraphBuilder, out: syntax.Output, value: Node, dim: str, tensor: Tensor) -> Error:
    reached = walk([value], stop=lambda node: dim not in node.dims)
    bringers = [node.tensor for node in reached if isinstance(node, Load) and dim in node.dims]
    cause = f"the value of {out.name} has the dimension {dim}"
    cause += f", from {' and '.join(dict.fromkeys(bringers))}" if bringers else ""
    hint = f"add {dim} to its layout, or reduce it: sum(... over {dim})"
    # A name that just one tensor has, and that is nearly another, is more likely a slip.
    if len(set(bringers)) == 1 and (near := suggest(dim, tensor.dims)).endswith("?"):
        hint = f"{near} If not, {hint}"
    return Error(f"{cause}, and {out.name} does not", out.at, _look_up_hint(builder, [value], dim) or hint)


def _look_up_hint(builder: GraphBuilder, roots: Sequence[Node], name: str) -> str | None:
    loads = (node for node in walk(roots) if isinstance(node, Load) and name in node.dims)
    return next(filter(None, (builder.look_up_hint(load.tensor, load.dims) for load in loads)), None)


def _math(kernel: syntax.Kernel) -> frozenset[str]:
    for mode in kernel.math:
        if mode.name not in MATH_MODES:
            raise Error(f"unknown math mode {mode.name}", mode.at, suggest(mode.name, MATH_MODES))
    modes = frozenset(mode.name for mode in kernel.math)
    if {"tf32", "fma"} <= modes:
        raise Error("`math fma` forbids what `math tf32` allows", kernel.math[-1].at, "keep one of them")
    return modes


def _relations(kernel: syntax.Kernel, tensors: Sequence[Tensor], scope: Scope, results: Sequence[Node]) -> Relations:
    axes = [axis for tensor in tensors for axis in tensor.axes]
    fixed: dict[str, int] = {}
    for setting in (setting for axis in axes for setting in axis.fixed):
        if not isinstance(setting.value, int) or not 0 <= setting.value <= MAX_ELEMENTS:
            raise Error(f"{setting.name} cannot be {setting.value}", setting.at, "give a whole number from 0 to 2^48")
        if fixed.setdefault(setting.name, setting.value) != setting.value:
            raise Error(f"{setting.name} is fixed at {fixed[setting.name]} already", setting.at, "keep one of them")
    used = [*declared_dims(kernel), *(dim for pair in scope.ties for dim in pair)]
    for node in walk(results):
        used += [*node.dims, *(variables(node.value) if isinstance(node, Extent) else ())]
    strides = (axis.stride for axis in axes if isinstance(axis.stride, str) and axis.stride not in used)
    definitions = (*((name, lift(value)) for name, value in fixed.items()), *scope.definitions)
    dims = tuple(dict.fromkeys(used))
    return Relations(dims, tuple(dict.fromkeys(strides)), definitions, tuple(scope.ties), tuple(scope.limits))


def _check_settings_differ(program: Program) -> None:
    """A `size` line must be able to tell all its names apart."""
    sizes = {*program.free, *program.derived}
    for operand in program.kernel.inputs:
        if operand.axes is None and operand.name in sizes:
            raise Error(
                f"{operand.name} is both a scalar and a size", operand.at, "a `size` line sets both; rename one"
            )
    if program.windows and (clash := sorted({*sizes, *(s.name for s in program.scalars)} & set(GEOMETRY))):
        raise Error(f"{clash[0]} is part of the convolution's geometry", program.kernel.at, "choose another name")
