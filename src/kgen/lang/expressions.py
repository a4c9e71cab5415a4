"""Checks a kernel's expressions, and turns them into a typed graph."""

import math
import struct
from collections.abc import Mapping
from typing import Any, TypeVar

from kgen.errors import Error, Location, suggest
from kgen.lang.builder import CONSTANTS
from kgen.lang.products import CONVOLUTIONS, Dims, convolution_dims, matmul_dims
from kgen.model import syntax
from kgen.model.graph import Apply, Cast, Const, Load, Node, Param, Product, Reduce
from kgen.model.program import Scalar, Tensor
from kgen.model.syntax import Call, Expr, Name, Number
from kgen.tables.dtypes import BOOL, DTYPES, F32, F64, S32, S64, DType, promote
from kgen.tables.functions import FUNCTIONS, REDUCTIONS

N = TypeVar("N", bound=Node)
MAX_DEPTH = 150
_SPECIAL = ("matmul", *CONVOLUTIONS, "old", "choose", "wrap")


def check_depth(expr: Expr) -> None:
    """Refuse an expression that later stages could not recurse through."""
    pending = [(expr, 1)]
    while pending:
        part, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(part.at)
        if isinstance(part, Call):
            pending += [(arg, depth + 1) for arg in part.args]


def _too_deep(at: Location) -> Error:
    return Error(f"this expression is more than {MAX_DEPTH} operations deep", at, "split the kernel in two")


class GraphBuilder:
    """Builds the graph of one kernel. `used` and `ties` collect what it meets on the way."""

    def __init__(
        self, kernel: syntax.Kernel, inputs: Mapping[str, Tensor | Scalar], outputs: Mapping[str, Tensor]
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._definitions: dict[str, syntax.Let | syntax.Output] = {let.name: let for let in kernel.lets}
        self._definitions |= {out.name: out for out in kernel.outputs}
        self._needed = self._needed_dims(kernel)
        self._nodes: dict[tuple[Any, ...], Any] = {}
        self._depths: dict[Node, int] = {}
        self._values: dict[str, Node] = {}
        self._open: list[str] = []
        self._nesting = 0
        self.used: set[str] = set()
        self.ties: list[tuple[str, str]] = []  # dimensions that `x[n, k]` makes equally long

    def _needed_dims(self, kernel: syntax.Kernel) -> dict[int, Dims]:
        """For each call, by id: the dimensions that an output or an `over` further out still needs."""
        needed: dict[int, Dims] = {}
        reaching: dict[str, Dims] = {}
        pending: list[tuple[Expr, Dims]] = [
            (out.value, self._outputs[out.name].dims) for out in reversed(kernel.outputs)
        ]
        while pending:
            expr, dims = pending.pop()
            if isinstance(expr, Call):
                needed[id(expr)] = tuple(dict.fromkeys(needed.get(id(expr), ()) + dims))
                pending += [(arg, dims + (expr.over or ())) for arg in expr.args if expr.function != "old"]
            elif isinstance(expr, Name) and expr.name in self._definitions:
                merged = tuple(dict.fromkeys(reaching.get(expr.name, ()) + dims))
                if merged != reaching.get(expr.name):
                    reaching[expr.name] = merged
                    pending.append((self._definitions[expr.name].value, merged))
        return needed

    def _node(self, kind: type[N], dtype: DType, dims: Dims, args: tuple[Node, ...], *rest: Any) -> N:
        key = (kind, dtype.name, dims, args, *map(repr, rest))  # by repr, so that 0.0 and -0.0 stay apart
        if key not in self._nodes:
            self._nodes[key] = kind(dtype, dims, args, *rest)
            self._depths[self._nodes[key]] = 1 + max((self._depths[arg] for arg in args), default=0)
        node: N = self._nodes[key]
        return node

    def definition(self, name: str, at: Location) -> Node:
        """The value of a `let`, or of an output as it is stored."""
        if name in self._open:
            hint = f"its previous value is old({name})" if name in self._outputs else "give the new value a new name"
            raise Error(f"{name} is defined in terms of itself", at, hint)
        if name not in self._values:
            self._open.append(name)
            value = self._definitions[name].value
            try:
                node = self._convert(value, self._outputs[name].dtype) if name in self._outputs else self._build(value)
            finally:
                self._open.pop()
            self._values[name] = node
        return self._values[name]

    def _build(self, expr: Expr) -> Node:
        self._nesting += 1
        try:
            if self._nesting > MAX_DEPTH:
                raise _too_deep(expr.at)
            match expr:
                case Number(value):
                    node = self._literal(value)
                case Name():
                    node = self._name(expr)
                case Call():
                    node = self._call(expr)
        finally:
            self._nesting -= 1
        if self._depths[node] > 2 * MAX_DEPTH:
            raise _too_deep(expr.at)
        return node

    def _literal(self, value: int | float) -> Node:
        """A literal keeps all its digits until it meets a type."""
        whole = next((t for t in (S32, S64) if isinstance(value, int) and t.lowest <= value <= t.largest), None)
        return self._node(Const, whole or F32, (), (), value if whole else float(value))

    def _cast(self, node: Node, dtype: DType, wraps: bool = False) -> Node:
        if isinstance(node, Const) and dtype in (F32, F64):
            return self._node(Const, dtype, (), (), _nearest_f32(node.value) if dtype == F32 else float(node.value))
        return node if node.dtype == dtype else self._node(Cast, dtype, node.dims, (node,), wraps)

    def _convert(self, expr: Expr, dtype: DType) -> Node:
        if not (isinstance(expr, Call) and expr.function == "wrap"):
            return self._cast(self._build(expr), dtype)
        _expect(expr, 1)
        if dtype.kind not in ("signed", "unsigned"):
            raise Error(f"wrap keeps an integer's low bits, and {dtype} is no integer", expr.at, "leave wrap out")
        inner = expr.args[0]
        if isinstance(inner, Call) and inner.function == dtype.name and len(inner.args) == 1:
            inner = inner.args[0]
        node = self._build(inner)
        return self._cast(self._cast(node, S64) if node.dtype.is_float else node, dtype, wraps=True)

    def _name(self, expr: Name) -> Node:
        self.used.add(expr.name)
        operand = self._inputs.get(expr.name)
        if isinstance(operand, Tensor):
            return self._load(operand, expr)
        if operand is None and expr.name not in self._definitions and expr.name not in CONSTANTS:
            raise Error(f"unknown name {expr.name}", expr.at, suggest(expr.name, [*self._inputs, *self._definitions]))
        if expr.dims is not None:
            raise Error("only an input tensor's dimensions can be renamed", expr.at, f"write {expr.name} alone")
        if operand is not None:
            return self._node(Param, operand.dtype, (), (), operand.name)
        if expr.name in self._definitions:
            return self.definition(expr.name, expr.at)
        return self._literal(CONSTANTS[expr.name])

    def _load(self, tensor: Tensor, expr: Name) -> Node:
        dims = tensor.dims if expr.dims is None else expr.dims
        if len(dims) != len(tensor.dims) or len(set(dims)) != len(dims):
            hint = f"it is declared with [{', '.join(tensor.dims)}]"
            raise Error(f"{tensor.name} takes {len(tensor.dims)} different names", expr.at, hint)
        self.ties += [pair for pair in zip(tensor.dims, dims, strict=True) if pair[0] != pair[1]]
        return self._node(Load, tensor.dtype, dims, (), tensor.name)

    def _call(self, call: Call) -> Node:
        name = call.function
        if name not in (*FUNCTIONS, *REDUCTIONS, *DTYPES, *_SPECIAL):
            known = [word for word in (*FUNCTIONS, *REDUCTIONS, *DTYPES, *_SPECIAL) if word.isidentifier()]
            raise Error(f"unknown function {name}", call.at, suggest(name, known))
        if call.over is not None and name not in (*REDUCTIONS, "matmul"):
            raise Error(f"{name} takes no `over`", call.at, "only reductions and matmul do")
        if call.to is not None and name not in CONVOLUTIONS:
            raise Error(f"{name} takes no `to`", call.at, "only convolutions do")
        for dims in (call.over or (), call.to or ()):
            if len(set(dims)) != len(dims):
                raise Error("a dimension is named twice", call.at, "name each once")
        if name in REDUCTIONS and (call.over or name not in FUNCTIONS or len(call.args) == 1):
            return self._reduce(call)
        if name in FUNCTIONS:
            function = FUNCTIONS[name]
            missing = function.arity - len(call.args)
            if not 0 <= missing <= len(function.defaults):
                _expect(call, function.arity, f"write {name}({', '.join(function.params.split())})")
            defaults = function.defaults[len(function.defaults) - missing :]
            return self._apply(name, *map(self._build, call.args), *map(self._literal, defaults))
        if name in DTYPES:
            return self._convert(_expect(call, 1)[0], DTYPES[name])
        if name == "wrap":
            inner = _expect(call, 1)[0]
            if not (isinstance(inner, Call) and inner.function in DTYPES):
                raise Error(
                    "wrap has no type to wrap to", call.at, "write s8(wrap(x)), or wrap an output's whole value"
                )
            return self._convert(call, DTYPES[inner.function])
        if name == "old":
            return self._old(call)
        return self._choose(call) if name == "choose" else self._product(call)

    def _apply(self, name: str, *args: Node) -> Node:
        function = FUNCTIONS[name]
        condition = (self._cast(args[0], BOOL),) if name == "where" else ()
        values = args[len(condition) :]
        dtype = promote(*(arg.dtype for arg in values), *([F32] if function.kind == "float" else []))
        # The argument with the most dimensions sets their order.
        dims = tuple(dict.fromkeys(dim for arg in sorted(args, key=lambda arg: -len(arg.dims)) for dim in arg.dims))
        converted = tuple(self._cast(arg, dtype) for arg in (*condition, *values))
        node = self._node(Apply, BOOL if function.kind == "test" else dtype, dims, converted, function)
        if name == "*" and dtype.is_float:
            for factor, other in (args, args[::-1]):
                if isinstance(factor, Param | Const) and isinstance(other, Load) and other.tensor in self._outputs:
                    # As in BLAS, a factor of 0 means that the previous output may hold anything, NaN included.
                    return self._apply("where", self._apply("!=", factor, self._literal(0)), node, self._literal(0))
        return node

    def _old(self, call: Call) -> Node:
        target = _expect(call, 1)[0]
        if not isinstance(target, Name) or target.name not in self._outputs or target.dims is not None:
            raise Error("old takes the name of an output", call.at, f"write old({next(iter(self._outputs))})")
        tensor = self._outputs[target.name]
        return self._node(Load, tensor.dtype, tensor.dims, (), tensor.name)

    def _choose(self, call: Call) -> Node:
        selector, *options = map(self._build, call.args)
        if selector.dims or selector.dtype.is_float or len(options) < 2:
            hint = "write choose(op, v, relu(v)) with op: s32"
            raise Error("choose takes an integer scalar and at least two options", call.at, hint)
        result = options[-1]
        for index in reversed(range(len(options) - 1)):
            result = self._apply("where", self._apply("==", selector, self._literal(index)), options[index], result)
        return result

    def _reduce(self, call: Call) -> Node:
        (operand,) = _expect(call, 1, f"write {call.function}(x over n)")
        reduction, arg = REDUCTIONS[call.function], self._build(operand)
        if not call.over:
            example = f"{call.function}(x over {arg.dims[-1] if arg.dims else 'n'})"
            raise Error(f"{call.function} needs `over`", call.at, f"write {example}")
        for dim in call.over:
            if dim not in arg.dims:
                raise Error(f"the operand of {call.function} has no dimension {dim}", call.at, suggest(dim, arg.dims))
        dtype = promote(arg.dtype, *([F32] if reduction.kind == "float" else []))
        dims = arg.dims if reduction.keeps_dims else tuple(dim for dim in arg.dims if dim not in call.over)
        result = S32 if reduction.kind == "index" else dtype
        return self._node(Reduce, result, dims, (self._cast(arg, dtype),), reduction, call.over)

    def _product(self, call: Call) -> Node:
        a, b = map(self._build, _expect(call, 2))
        dtype, needed = promote(a.dtype, b.dtype), self._needed.get(id(call), ())
        if call.function == "matmul":
            dims, over = matmul_dims(call, a.dims, b.dims, needed)
            return self._node(Product, dtype, dims, (a, b), "matmul", over)
        dims, over, windows = convolution_dims(call, a.dims, b.dims, needed)
        return self._node(Product, dtype, dims, (a, b), call.function, over, windows)


def _expect(call: Call, count: int, hint: str | None = None) -> tuple[Expr, ...]:
    if len(call.args) != count:
        cause = f"{call.function} takes {count} argument{'s' * (count > 1)}, not {len(call.args)}"
        raise Error(cause, call.at, hint or f"write {call.function}({', '.join('ab'[:count])})")
    return call.args


def _nearest_f32(value: float) -> float:
    if abs(value) > F32.largest * (1 + F32.roundoff / 2):
        return math.copysign(math.inf, value)
    return float(struct.unpack("f", struct.pack("f", value))[0])
