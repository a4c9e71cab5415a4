"""Cuts a program that has both a product and reductions into programs that have one or the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.errors import Unsupported
from kgen.model.graph import Apply, Load, Node, Product, Reduce, uncast, walk
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.normal.folds import Extent
from kgen.symbolic import product as times
from kgen.symbolic import var
from kgen.tables.functions import FUNCTIONS, REDUCTIONS

Stores = Mapping[Tensor, Node]
TILES = "<tiles>"  # the dimension of partial sums: the product's tiles along a row


@dataclass(frozen=True)
class Stages:
    """Programs to run in turn. They hand values on in temporaries, or in outputs that hold just those values."""

    before: Program | None
    product: Program
    after: Program | None
    temporaries: tuple[Tensor, ...]
    # The product's last outputs, so many, are to be summed over each tile's part of a row. Their stride there is 0.
    row_sums: int = 0

    @property
    def programs(self) -> list[Program]:
        return [program for program in (self.before, self.product, self.after) if program]


class _Cutter:
    def __init__(self, program: Program) -> None:
        if len(program.products) > 1:
            raise Unsupported("a kernel has at most one matmul or convolution", hint="split it into two kernels")
        self._program, self.product = program, program.products[0]
        self._temporaries: list[Tensor] = []
        self._written: set[str] = set()
        self._found: dict[Node, Node] = {}  # how later stages get a value
        follows = {node for node in program.nodes if self.product in walk([node])}
        # What the product's epilogue could compute.
        self.epilogue = {
            node
            for node in follows
            if set(node.dims) == set(self.product.dims) and not follows.intersection(_reductions([node]))
        }
        outputs = dict(zip(program.outputs, program.results, strict=True))
        self.early = {t: x for t, x in outputs.items() if x in self.epilogue and set(t.dims) == set(x.dims)}
        self.late = {tensor: node for tensor, node in outputs.items() if tensor not in self.early}

    def temporary(self, node: Node, dims: Sequence[str]) -> Tensor:
        name = f"<stage {len(self._temporaries)}>"  # no tensor of a user's has such a name
        self._temporaries.append(Tensor(name, node.dtype, tuple(Axis((dim,)) for dim in dims)))
        return self._temporaries[-1]

    def needs_product(self, known: set[Node]) -> bool:
        """Whether the late outputs depend on the product other than through these values."""
        return self.product not in known and self.product in walk(self.late.values(), stop=known.__contains__)

    def stages(self, stores: Stores, sums: Sequence[Reduce] = ()) -> Stages:
        """The product writes `stores`, and each tile's share of `sums`."""
        terms = [node.args[0] for node in sums]
        # An operand is stored whole, so that the product can copy its tiles. An epilogue needs only the statistics.
        reached = walk([*stores.values(), *terms], stop=lambda node: isinstance(node, Product | Reduce))
        firsts = [uncast(arg) for arg in self.product.args if _reductions([arg])]
        firsts += [node for node in reached if isinstance(node, Reduce)]
        before = self._stage({self.temporary(node, node.dims): node for node in dict.fromkeys(firsts)})
        partials = {self._partial(node): node.args[0] for node in sums}
        product = self._stage(stores, partials)
        assert product
        return Stages(before, product, self._stage(self.late), tuple(self._temporaries), len(sums))

    def _partial(self, node: Reduce) -> Tensor:
        """Add a tensor of partial sums, from which later stages get the node. Returns it as one tile sees it."""
        tensor = self.temporary(node, [TILES, *(dim for dim in next(iter(self.early)).dims if dim in node.dims)])
        parts = Load(node.dtype, tensor.dims, (), tensor.name)
        value: Node = Reduce(node.dtype, node.dims, (parts,), REDUCTIONS["sum"], (TILES,))
        if node.reduction.name == "mean":
            count = Extent(node.dtype, (), (), times(map(var, node.over)))
            value = Apply(node.dtype, node.dims, (value, count), FUNCTIONS["/"])
        self._found[node] = value
        return replace(tensor, axes=(*(Axis((dim,), 0) for dim in node.over), *tensor.axes[1:]))

    def _stage(self, stores: Stores, partials: Stores | None = None) -> Program | None:
        outputs, rebuilt = {**stores, **(partials or {})}, dict(self._found)
        for node in walk(outputs.values(), stop=self._found.__contains__):
            if isinstance(node, Load) and node.tensor in self._written:
                hint = "pass the previous values as an input"
                raise Unsupported(f"old({node.tensor}) is needed after {node.tensor} is written", hint=hint)
            if node not in rebuilt:
                rebuilt[node] = replace(node, args=tuple(rebuilt[arg] for arg in node.args)) if node.args else node
        results = tuple(rebuilt[node] for node in outputs.values())
        loaded = {node.tensor for node in walk(results) if isinstance(node, Load)}
        known = (*self._program.tensors.values(), *self._temporaries)
        inputs = tuple(tensor for tensor in known if tensor.name in loaded and tensor not in outputs)
        self._found |= {node: Load(node.dtype, tensor.dims, (), tensor.name) for tensor, node in stores.items()}
        self._written |= {tensor.name for tensor in stores}
        return replace(self._program, inputs=inputs, outputs=tuple(outputs), results=results) if outputs else None


def stages_of(program: Program) -> Stages:
    """The product stores the cheapest value through which alone the late outputs depend on it."""
    cutter = _Cutter(program)
    stores = dict(cutter.early)
    if cutter.needs_product(known := set(stores.values())):
        gates = (x for x in reversed(program.nodes) if x in cutter.epilogue and not cutter.needs_product({*known, x}))
        handed = min(gates, key=lambda node: max(node.dtype.bits, 8))
        stores[cutter.temporary(handed, next(iter(stores)).dims if stores else _columns_last(cutter.product))] = handed
    return cutter.stages(stores)


def fused_stages_of(program: Program) -> Stages | None:
    """With only partial sums in the workspace, if the late outputs need no more of the product than sums and means."""
    cutter = _Cutter(program)
    sums = [
        node
        for node in _reductions(program.results)
        if node.args[0] in cutter.epilogue and node.reduction.name in ("sum", "mean")
    ]
    if program.windows or not sums or not cutter.early or cutter.needs_product({*sums, *cutter.early.values()}):
        return None
    return cutter.stages(cutter.early, sums) if all(node.dtype == cutter.product.dtype for node in sums) else None


def _reductions(roots: Sequence[Node]) -> list[Reduce]:
    return [node for node in walk(roots) if isinstance(node, Reduce)]


def _columns_last(product: Product) -> list[str]:
    """The product's dimensions, with those of b alone last, where a contraction stores best."""
    a, b = product.args
    return sorted(product.dims, key=lambda dim: dim in b.dims and dim not in a.dims)
