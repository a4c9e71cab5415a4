"""Writes a graph as a kernel's syntax, which checks back to the same graph.

Conversions are left out wherever the checker would put them back. The writer knows none of its rules: it has the
checker read each spelling, and keeps the plainest that means the same as the fullest.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from kgen.errors import Error
from kgen.lang.builder import CONSTANTS
from kgen.lang.checker import IDLE
from kgen.lang.expressions import GraphBuilder
from kgen.lang.spelling import Speller, chained, index, spatial_dims
from kgen.model import build, syntax
from kgen.model.graph import Apply, Cast, Collective, Const, Dims, Load, Node, Product, walk
from kgen.model.program import Program, Scalar, Tensor
from kgen.model.syntax import Call, Expr, Name, Number, parts_of
from kgen.tables.dtypes import BOOL

_MOST_OPERATIONS = 12  # in one statement, which then mostly fits a line


def write(program: Program) -> syntax.Kernel:
    """All but operands, values and math modes stays as `program.kernel` has it, and so does the order of its inputs."""
    declared = {operand.name: operand for operand in program.kernel.inputs}
    inputs = {t.name: syntax.Input(t.name, t.dtype.name, t.axes) for t in program.inputs}
    inputs |= {s.name: syntax.Input(s.name, s.dtype.name, None, s.default) for s in program.scalars}
    lets, outputs = _Writer(program).statements()
    return replace(
        program.kernel,
        inputs=tuple(inputs[name] for name in dict.fromkeys([*declared, *inputs]) if name in inputs),
        lets=lets,
        outputs=outputs,
        math=tuple(Name(mode) for mode in sorted(program.math)),
    )


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


class _Reader(GraphBuilder):
    """The checker, for expressions whose parts it has read before."""

    def __init__(self, program: Program) -> None:
        inputs: list[Tensor | Scalar] = [*program.inputs, *program.scalars]
        super().__init__(syntax.Kernel("", (), ()), {x.name: x for x in inputs}, {x.name: x for x in program.outputs})
        self.scope.dims = program.relations.dims
        self._read: dict[int, tuple[Expr, Node]] = {}  # holds on to each expression, so that its id stays its own

    def remember(self, expr: Expr, node: Node) -> Expr:
        self._read[id(expr)] = expr, node
        return expr

    def _build(self, expr: Expr) -> Node:
        if id(expr) not in self._read:
            self.remember(expr, super()._build(expr))
        return self._read[id(expr)][1]


@dataclass(frozen=True)
class _Spelled:
    plain: Expr  # converted to the node's type, it is the node
    exact: Expr


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._speller, self._reader = program, Speller(program), _Reader(program)
        self._read = self._reader.scope.build
        self._nodes = walk([*program.results, *program.idle])
        used = {*program.results, *(arg for node in self._nodes for arg in node.args)}
        self._idle = [node for node in dict.fromkeys(program.idle) if node not in used]
        self._taken = {*program.tensors, *(scalar.name for scalar in program.scalars), *CONSTANTS}
        self._spelled: dict[Node, _Spelled] = {}
        self._lets: list[syntax.Let] = []

    def statements(self) -> tuple[tuple[syntax.Let, ...], tuple[syntax.Output, ...]]:
        outputs, uses = {}, self._uses()
        stored = list(zip(self._program.outputs, self._program.results, strict=True))
        for node in self._nodes:
            self._spelled[node] = self._spell(node)
            tensors = [tensor for tensor, result in stored if result is node]
            for tensor in tensors:
                value = self._spelled[node].plain
                outputs[tensor] = syntax.Output(tensor.name, tensor.dtype.name, tensor.axes, value)
                if node.args:
                    name = self._reader.remember(Name(tensor.name), self._read(self._spelled[node].exact))
                    self._spelled[node] = _Spelled(name, name)
            if not tensors and uses[node] and self._deserves_name(node, uses[node]):
                self._name(node)
        idle = [syntax.Let(self._idle_name(node), self._spelled[node].exact) for node in self._idle]
        lets = _used(self._lets, [*(out.value for out in outputs.values()), *(let.value for let in idle)])
        return (*lets, *idle), tuple(outputs[tensor] for tensor in self._program.outputs)

    def _uses(self) -> Counter[Node]:
        """A conversion that goes unwritten repeats its argument wherever it is used."""
        uses: Counter[Node] = Counter()
        for node in reversed(self._nodes):
            for arg in node.args:
                uses[arg] += max(1, uses[node]) if self._is_unwritten(node) else 1
        return uses

    def _is_unwritten(self, node: Node) -> bool:
        return isinstance(node, Cast) and node.dtype in (node.dtype.work, BOOL) and node not in self._program.labels

    def _deserves_name(self, node: Node, uses: int) -> bool:
        if node in self._program.labels:
            return bool(node.args) or isinstance(node, Const)
        count = _operations(self._spelled[node].plain)
        is_large = count > 1 or isinstance(node, Collective)
        return not self._is_unwritten(node) and ((uses > 1 and is_large) or count > _MOST_OPERATIONS)

    def _name(self, node: Node) -> None:
        numbered = (f"v{number}" for number in itertools.count(1))
        name = self._new(self._program.labels.get(node) or next(x for x in numbered if x not in self._taken))
        value = self._spelled[node].exact if isinstance(node, Cast) else self._spelled[node].plain
        self._lets.append(syntax.Let(name, value))
        self._spelled[node] = self._with_exact(self._reader.remember(Name(name), self._read(value)), node)

    def _idle_name(self, node: Node) -> str:
        name = node.tensor if isinstance(node, Load) else self._program.labels.get(node, "")
        return self._new(IDLE + name.removeprefix(IDLE))

    def _new(self, wanted: str) -> str:
        self._taken.add(name := unused_name(wanted, self._taken))
        return name

    def _with_exact(self, plain: Expr, node: Node) -> _Spelled:
        return _Spelled(plain, plain if self._read(plain).dtype == node.dtype else Call(node.dtype.name, (plain,)))

    def _spell(self, node: Node) -> _Spelled:
        args = [self._spelled[arg] for arg in node.args]
        if isinstance(node, Apply) and node.function.name == "where":
            args[0] = self._spelled[node.args[0].args[0]]  # the test, before it is converted to the node's type
        if isinstance(node, Product) and node.windows:
            args = [self._in_order(arg, dims) for arg, dims in zip(args, spatial_dims(node), strict=False)]
        fullest = self._with_exact(self._speller.spell(node, [arg.exact for arg in args]), node)
        meaning = self._read(fullest.exact)
        for plain in self._plainer(node, args):
            with contextlib.suppress(Error):
                if build.cast(self._read(plain), node.dtype) in (node, meaning):
                    return self._with_exact(plain, node)
        return fullest

    def _plainer(self, node: Node, args: Sequence[_Spelled]) -> Iterator[Expr]:
        """Spellings that may mean the node, the plainest first."""
        if isinstance(node, Const):
            yield from [Number(int(node.value))] if abs(node.value) < 1e6 else map(Name, CONSTANTS)
        if isinstance(node, Cast):
            yield from (args[0].plain, args[0].exact)
        plain = [arg.plain for arg in args]
        if isinstance(node, Apply):
            if node.function.name == "where" and isinstance(scaled := node.args[1], Apply):
                # The checker itself puts `beta * old(y)` in a `where`.
                yield self._speller.spell(scaled, [self._spelled[arg].plain for arg in scaled.args])
            for count in range(len(args) - len(node.function.defaults), len(args)):
                yield self._speller.spell(node, plain[:count])
        yield self._speller.spell(node, plain)
        for place, arg in enumerate(args):
            yield self._speller.spell(node, [*plain[:place], arg.exact, *plain[place + 1 :]])

    def _in_order(self, arg: _Spelled, spatial: Dims) -> _Spelled:
        """A convolution pairs spatial dimensions in its operands' order. A test that always holds can set that."""
        node = self._read(arg.exact)
        if tuple(dim for dim in node.dims if dim in spatial) == spatial:
            return arg
        always = Call(">=", (chained("+", list(map(index, dict.fromkeys(spatial + node.dims)))), Number(0)))
        ordered = Call(node.dtype.name, (Call("where", (always, arg.exact, Number(0))),))
        return _Spelled(ordered, ordered)


def _operations(expr: Expr) -> int:
    return bool(parts := parts_of(expr)) + sum(map(_operations, parts))


def _used(lets: Sequence[syntax.Let], roots: Sequence[Expr]) -> list[syntax.Let]:
    """A plainer spelling may have passed over a value that had been named."""
    unseen, pending = {let.name: let.value for let in lets}, list(roots)
    while pending:
        expr = pending.pop()
        if isinstance(expr, Name) and expr.name in unseen:
            pending.append(unseen.pop(expr.name))
        elif not (isinstance(expr, Call) and expr.function in ("index", "size")):
            pending += parts_of(expr)
    return [let for let in lets if let.name not in unseen]
