"""The normal form of a kernel with no product: loop nests that run in turn. Nearly every kernel is one nest.

Reductions share a nest if they keep the same dimensions and reduce the same ones. Any other is found first, and
waits in a temporary tensor.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kgen.errors import Unsupported
from kgen.model.graph import Load, Node, Reduce, walk
from kgen.model.program import Program
from kgen.normal.folds import NOWHERE, Position, Rewriter, folded
from kgen.normal.loops import Access, Dimensions, Loop, dense_access, extent_of
from kgen.normal.nest import Nest, Store, nest_of
from kgen.plan import Pointer
from kgen.symbolic import ZERO, Int, Values
from kgen.tables.dtypes import S32, DType

_Dims = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Passes:
    nests: tuple[Nest, ...]
    temporaries: Mapping[str, Int]  # bytes, by name
    conditions: tuple[Int, ...] = ()
    math: frozenset[str] = frozenset()

    def describe(self, values: Values) -> str:
        return " ".join(["; ".join(nest.describe(values) for nest in self.nests), *sorted(self.math)])


@dataclass(frozen=True)
class _Space:
    """What the values of one nest have in common."""

    kept: frozenset[str]
    over: frozenset[str] = frozenset()
    fastest: str | None = None  # a map writes along one dimension

    def has(self, dims: Iterable[str]) -> bool:
        return frozenset(dims) in (self.kept, self.kept | self.over)


def temporary(temporaries: dict[str, Int], prefix: str, dtype: DType, loops: Sequence[Loop]) -> Access:
    """Add a dense tensor to `temporaries`."""
    name = f"<{prefix}{len(temporaries)}>"
    temporaries[name] = extent_of(tuple(loops)) * dtype.bytes
    return dense_access(Pointer(name, ZERO), dtype, loops)


def passes_of(program: Program, sizes: Values) -> Passes:
    builder = _Builder(program, sizes)
    builder.add_outputs()
    return Passes(tuple(builder.nests), builder.temporaries, tuple(builder.conditions), program.math)


def _space_of(node: Reduce) -> _Space:
    return _Space(frozenset(node.args[0].dims) - frozenset(node.over), frozenset(node.over))


class _Builder:
    def __init__(self, program: Program, sizes: Values) -> None:
        self._program, self._sizes = program, sizes
        named = [dim for tensor in program.outputs for dim in tensor.dims]
        named += [dim for node in program.nodes for dim in node.dims]
        self._dimensions = Dimensions(named, sizes)
        self._leaves: dict[Node, Access] = {
            node: self._dimensions.access(program.tensors[node.tensor], node.dims)
            for node in program.nodes
            if isinstance(node, Load)
        }
        self._saved: dict[Node, Node] = {}  # a value, and the load of the temporary that holds it
        self.nests: list[Nest] = []
        self.temporaries: dict[str, Int] = {}
        self.conditions = list(self._dimensions.conditions)

    def add_outputs(self) -> None:
        outputs = dict(zip(self._program.outputs, self._program.results, strict=True))
        spaces = {tensor: self._reducing_space(node, tensor.dims) for tensor, node in outputs.items()}
        found = [space for space in spaces.values() if space]
        homes = {
            tensor: space or next((x for x in found if x.has(tensor.dims)), None) or self._map_space(tensor.dims)
            for tensor, space in spaces.items()
        }
        # An output's previous value is copied if it could be overwritten before some other output has read it.
        for tensor, result in outputs.items():
            for node in walk([result]):
                if isinstance(node, Load) and (read := self._program.tensors[node.tensor]) in homes:
                    together = homes[read] == homes[tensor] and set(read.dims) == set(tensor.dims)
                    if not together:
                        self._save(node, self._map_space(node.dims))
        groups: dict[_Space, list[Store]] = {}
        for tensor, node in outputs.items():
            groups.setdefault(homes[tensor], []).append(Store(node, self._dimensions.access(tensor, tensor.dims)))
        self.nests.extend([self._nest(space, stores) for space, stores in groups.items()])

    def _map_space(self, dims: _Dims) -> _Space:
        return _Space(frozenset(dims), fastest=next((d for d in reversed(dims) if d in self._dimensions.loops), None))

    def _reducing_space(self, result: Node, dims: _Dims) -> _Space | None:
        outermost = walk([result], stop=lambda node: isinstance(node, Reduce))
        spaces = (_space_of(node) for node in outermost if isinstance(node, Reduce))
        return next((space for space in spaces if space.has(dims)), None)

    def _save(self, node: Node, space: _Space) -> None:
        if node not in self._saved:
            access = temporary(self.temporaries, "value", node.dtype, self._dimensions.group(node.dims))
            self.nests.append(self._nest(space, [Store(node, access)]))
            self._saved[node] = Load(node.dtype, node.dims, (), access.pointer.buffer)
            self._leaves[self._saved[node]] = access

    def _nest(self, space: _Space, stores: Sequence[Store]) -> Nest:
        def is_foreign(node: Node) -> bool:
            return isinstance(node, Reduce) and _space_of(node) != space

        reached = walk((store.value for store in stores), stop=lambda node: node in self._saved or is_foreign(node))
        for node in reached:
            if isinstance(node, Reduce) and is_foreign(node):
                self._save(node, _space_of(node))
        loops = self._dimensions.loops
        kept, reduced = ([loop for dim, loop in loops.items() if dim in dims] for dims in (space.kept, space.over))
        count = extent_of(tuple(reduced))
        graph = Rewriter(
            lambda graph, node: folded(graph, node, count) if isinstance(node, Reduce) else node, known=self._saved
        )
        stores = [Store(graph(store.value), store.access) for store in stores]
        for node in walk(store.value for store in stores):
            if isinstance(node, Position):
                self.conditions.append(count.at_most(NOWHERE))
                if not self.conditions[-1](self._sizes):
                    raise Unsupported("an index is an s32, and this one would pass 2^31", hint="reduce in two steps")
                self._leaves[node] = dense_access(Pointer("", ZERO), S32, self._dimensions.group(node.over))
        return nest_of(kept, reduced, self._leaves, stores, self._sizes)
