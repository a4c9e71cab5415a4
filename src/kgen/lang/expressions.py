"""Checks a kernel's expressions, and turns them into a typed graph."""

from collections.abc import Mapping

from kgen.errors import Error, Location, suggest, suggest_spelling
from kgen.lang import indexing, products
from kgen.lang.builder import CONSTANTS
from kgen.lang.dimensions import named_dims, needed_dims
from kgen.lang.scope import Form, Scope, expect, require_dims
from kgen.model import build, syntax
from kgen.model.graph import Const, Dims, Load, Node, Param
from kgen.model.program import Scalar, Tensor
from kgen.model.syntax import Call, Expr, Name, Number, Select, parts_of
from kgen.tables.dtypes import DTYPES, S64, DType
from kgen.tables.functions import FUNCTIONS, REDUCTIONS

MAX_DEPTH = 150
_CLAUSES = {
    "over": "only reductions, products and the like do",
    "to": "only what makes a new dimension does, such as a convolution",
    "where": "only reductions do; elsewhere write where(c, x, y)",
}


def check_depth(expr: Expr) -> None:
    """Refuse an expression that later stages could not recurse through."""
    pending = [(expr, 1)]
    while pending:
        part, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(part.at)
        pending += [(inner, depth + 1) for inner in parts_of(part)]


def _too_deep(at: Location) -> Error:
    return Error(f"this expression is more than {MAX_DEPTH} operations deep", at, "split the kernel in two")


def _reduce(scope: Scope, call: Call) -> Node:
    x, keep = scope.build(call.args[0]), scope.build(call.where) if call.where else None
    if not call.over:
        example = f"{call.function}(x over {x.dims[-1] if x.dims else 'n'})"
        raise Error(f"{call.function} needs `over`", call.at, f"write {example}")
    require_dims(call, call.over, x.dims + (keep.dims if keep else ()))
    return build.reduce(call.function, x, call.over, keep)


def _choose(scope: Scope, call: Call) -> Node:
    selector, *options = map(scope.build, call.args)
    if selector.dims or selector.dtype.is_float or len(options) < 2:
        hint = "write choose(op, v, relu(v)) with op: s32"
        raise Error("choose takes an integer scalar and at least two options", call.at, hint)
    result = options[-1]
    for index in reversed(range(len(options) - 1)):
        result = build.apply("where", build.apply("==", selector, build.literal(index)), options[index], result)
    return result


FORMS = {
    **{name: Form(_reduce, f"{name}(x over n)", 1, allows="over where") for name in REDUCTIONS},
    "choose": Form(_choose, "choose(op, a, b)", None),
    **products.FORMS,
    **indexing.FORMS,
}
_CALLS = {*FUNCTIONS, *FORMS, *DTYPES, "old", "wrap"}


def _check_clauses(call: Call, form: Form | None) -> None:
    requires, allows = (form.requires.split(), form.allows.split()) if form else ([], [])
    if call.settings and "settings" not in allows:
        first = call.settings[0]
        is_axis = first.name in ("dim", "axis")
        hint = (
            "name the dimension after `over`: sum(x over n)" if is_axis else "arguments go by position, with no names"
        )
        raise Error(f"{call.function} takes no {first.name}=", first.at, hint)
    for clause, hint in _CLAUSES.items():
        if getattr(call, clause) is None and form and clause in requires:
            raise Error(f"{call.function} needs `{clause}`", call.at, f"write {form.example}")
        if getattr(call, clause) is not None and clause not in requires + allows:
            raise Error(f"{call.function} takes no `{clause}`", call.at, hint)
    for dims in (() if call.function == "concat" else call.over or (), call.to or ()):
        if len(set(dims)) != len(dims):
            raise Error("a dimension is named twice", call.at, "name each once")


class GraphBuilder:
    """Builds the graph of one kernel. `used`, `values` and `scope` collect what it meets on the way."""

    def __init__(
        self, kernel: syntax.Kernel, inputs: Mapping[str, Tensor | Scalar], outputs: Mapping[str, Tensor]
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._definitions: dict[str, syntax.Let | syntax.Output] = {let.name: let for let in kernel.lets}
        self._definitions |= {out.name: out for out in kernel.outputs}
        self._open: list[str] = []
        self._nesting = 0
        self.used: set[str] = set()
        self.values: dict[str, Node] = {}
        self.scope = Scope(self._build, named_dims(kernel), needed_dims(kernel))

    def definition(self, name: str, at: Location) -> Node:
        """The value of a `let`, or of an output as it is stored."""
        if name in self._open:
            hint = f"its previous value is old({name})" if name in self._outputs else "give the new value a new name"
            raise Error(f"{name} is defined in terms of itself", at, hint)
        if name not in self.values:
            self._open.append(name)
            value = self._definitions[name].value
            try:
                node = self._convert(value, self._outputs[name].dtype) if name in self._outputs else self._build(value)
            finally:
                self._open.pop()
            self.values[name] = node
        return self.values[name]

    def _build(self, expr: Expr) -> Node:
        self._nesting += 1
        try:
            if self._nesting > MAX_DEPTH:
                raise _too_deep(expr.at)
            match expr:
                case Number(value):
                    node = build.literal(value)
                case Name():
                    node = self._name(expr)
                case Select():
                    node = indexing.select(self.scope, expr)
                case Call():
                    node = self._call(expr)
        finally:
            self._nesting -= 1
        if node.depth > 2 * MAX_DEPTH:
            raise _too_deep(expr.at)
        return node

    def _convert(self, expr: Expr, dtype: DType) -> Node:
        if not (isinstance(expr, Call) and expr.function == "wrap"):
            return build.cast(self._build(expr), dtype)
        _check_clauses(expr, None)
        (inner,) = expect(expr, 1)
        if dtype.kind not in ("signed", "unsigned"):
            raise Error(f"wrap keeps an integer's low bits, and {dtype} is no integer", expr.at, "leave wrap out")
        if isinstance(inner, Call) and inner.function == dtype.name and len(inner.args) == 1:
            inner = inner.args[0]
        node = self._build(inner)
        return build.cast(build.cast(node, S64) if node.dtype.is_float else node, dtype, wraps=True)

    def _name(self, expr: Name) -> Node:
        name, operand = expr.name, self._inputs.get(expr.name)
        self.used.add(name)
        if isinstance(operand, Tensor):
            return self._load(operand, expr)
        if operand is None and name not in self._definitions and name not in CONSTANTS:
            if name in self.scope.dims:
                hint = f"write index({name}) for the position along it, or size({name}) for its extent"
                raise Error(f"{name} is a dimension, not a value", expr.at, hint)
            hint = suggest(name, [*self._inputs, *self._definitions])
            if expr.at.text[: expr.at.column - 1].rstrip().endswith("//") and not hint.endswith("?"):
                hint = "// divides; a comment starts with #"
            raise Error(f"unknown name {name}", expr.at, hint)
        if expr.dims is not None:
            hint = f"its dimensions have no order, so name each: {name}[i to {expr.dims[0]}]"
            raise Error("only an input tensor's dimensions can be renamed by position", expr.at, hint)
        if operand is not None:
            return Param(operand.dtype, (), (), operand.name)
        return self.definition(name, expr.at) if name in self._definitions else build.literal(CONSTANTS[name])

    def _load(self, tensor: Tensor, expr: Name) -> Node:
        dims = tensor.dims if expr.dims is None else expr.dims
        if len(dims) != len(tensor.dims) or len(set(dims)) != len(dims):
            hint = self.look_up_hint(tensor.name, dims) or f"it is declared with [{', '.join(tensor.dims)}]"
            raise Error(f"{tensor.name} takes {len(tensor.dims)} different names", expr.at, hint)
        load = Load(tensor.dtype, tensor.dims, (), tensor.name)
        return indexing.renamed(self.scope, load, dict(zip(tensor.dims, dims, strict=True)), expr.at)

    def look_up_hint(self, name: str, dims: Dims) -> str | None:
        """For `table[ids, d]`, which renames, where the user meant to look values up."""
        tensor = self._inputs.get(name)
        for old, new in zip(tensor.dims if isinstance(tensor, Tensor) else (), dims, strict=False):
            if old != new and (new in self._inputs or new in self._definitions):
                return f"{name}[{', '.join(dims)}] only renames {old}; to look {new} up, write {name}[{old}={new}]"
        return None

    def _call(self, call: Call) -> Node:
        name = call.function
        if name not in _CALLS:
            raise Error(f"unknown function {name}", call.at, suggest_spelling(name, filter(str.isidentifier, _CALLS)))
        # `max` and `min` are reductions with one argument, and functions with two.
        form = FORMS.get(name) if name not in FUNCTIONS or call.over or len(call.args) == 1 else None
        _check_clauses(call, form)
        if form:
            expect(call, form.arity or len(call.args), f"write {form.example}")
            return form.check(self.scope, call)
        if name in FUNCTIONS:
            return self._apply(call)
        if name in DTYPES:
            return self._convert(expect(call, 1)[0], DTYPES[name])
        if name == "old":
            return self._old(call)
        inner = expect(call, 1)[0]
        if not (isinstance(inner, Call) and inner.function in DTYPES):
            raise Error("wrap has no type to wrap to", call.at, "write s8(wrap(x)), or wrap an output's whole value")
        return self._convert(call, DTYPES[inner.function])

    def _apply(self, call: Call) -> Node:
        function = FUNCTIONS[call.function]
        missing = function.arity - len(call.args)
        if not 0 <= missing <= len(function.defaults):
            expect(call, function.arity, f"write {function.name}({', '.join(function.params.split())})")
        args = [
            *map(self._build, call.args),
            *map(build.literal, function.defaults[len(function.defaults) - missing :]),
        ]
        if function.kind == "whole" and any(arg.dtype.is_float for arg in args):
            hint = {"//": "write floor(x / y)", "%": "write x - y * floor(x / y)"}.get(function.name, "cast: s32(x)")
            raise Error(f"{function.name} takes whole numbers, not floats", call.at, hint)
        node = build.apply(function, *args)
        if function.name == "*" and node.dtype.is_float:
            for factor, other in (args, args[::-1]):
                if isinstance(factor, Param | Const) and isinstance(other, Load) and other.tensor in self._outputs:
                    # As in BLAS, a factor of 0 means that the previous output may hold anything, NaN included.
                    zero = build.literal(0)
                    return build.apply("where", build.apply("!=", factor, zero), node, zero)
        return node

    def _old(self, call: Call) -> Node:
        target = expect(call, 1)[0]
        if not isinstance(target, Name) or target.name not in self._outputs or target.dims is not None:
            raise Error("old takes the name of an output", call.at, f"write old({next(iter(self._outputs))})")
        tensor = self._outputs[target.name]
        return Load(tensor.dtype, tensor.dims, (), tensor.name)
