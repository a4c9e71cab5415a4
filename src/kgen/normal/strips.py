"""Weighted sums whose channels no tile could hold, as the gradient of a loss has. Their weights go through memory.

One dimension is cut into strips, so that the weights of only one strip are there at a time. Each strip is a few plain
products on views of the tensors. A sum that runs along the cut builds up in the accumulator's type.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kgen.model import build
from kgen.model.graph import Collective, Dims, Index, Load, Node, Pick, rewrite, walk
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.normal.repeats import weighing_of
from kgen.normal.weighted import quicker
from kgen.symbolic import ONE, Int, Values, round_up, var

STRIP, FIRST = "<strip>", "<first>"  # the dimension of one strip, and where in the whole it starts
_PITCH = "<pitch>"
_PITCH_GRANULE = 64


@dataclass(frozen=True)
class View:
    tensor: Tensor  # the one that it is a part of
    stride: Int  # along the cut


@dataclass(frozen=True)
class Strips:
    dim: str
    products: tuple[Program, ...]  # for each strip: the weights, and then each sum
    endings: tuple[Program, ...]  # maps, for the sums that have built up
    temporaries: tuple[Tensor, ...]
    views: Mapping[str, View]
    strides: Mapping[str, Int]  # the variables that the views and the temporaries have
    weights: Dims


def cut_of(weights: Node, nodes: Iterable[Node], sizes: Values) -> str | None:
    """The longest dimension, if nothing picks along it."""
    dim = max(weights.dims, key=sizes.__getitem__)
    return None if any(isinstance(node, Pick) and dim in node.picked for node in nodes) else dim


def strips_form(program: Program, sizes: Values) -> Strips:
    sums = list(filter(None, map(weighing_of, program.nodes)))
    weights, (scores,) = sums[0].weights, sums[0].scores
    dim = cut_of(weights, program.nodes, sizes)
    assert dim
    cutter = _Cutter(program, dim)
    *outer, last = (Axis((x,)) for x in cutter.renamed(tuple(dict.fromkeys((*scores.dims, *weights.dims)))))
    held = Tensor("<weights>", weights.dtype, (*outer[:-1], *(replace(x, stride=_PITCH) for x in outer[-1:]), last))
    cutter.strides[_PITCH] = round_up(var(last.dims[0]), _PITCH_GRANULE)
    temporaries, endings = [held], []
    products = [cutter.program({held: cutter.cut(rewrite([weights], quicker, {scores: scores})[0], {})}, temporaries)]
    known = {weights: Load(held.dtype, held.dims, (), held.name)}
    for one in sums:
        outputs = {t: x for t, x in zip(program.outputs, program.results, strict=True) if one.mixed in walk([x])}
        if dim in one.mixed.dims:
            stores = {cutter.view(tensor, tensor.dims): cutter.cut(node, known) for tensor, node in outputs.items()}
        else:
            axes = tuple(Axis((x,)) for x in next(iter(outputs)).dims)
            temporaries.append(total := Tensor(f"<sum {len(temporaries)}>", one.mixed.dtype, axes))
            so_far = Load(total.dtype, total.dims, (), total.name)
            goes_on = build.apply(">", build.extent(var(FIRST)), build.literal(0))
            earlier = build.apply("where", goes_on, so_far, build.literal(0))
            stores = {total: build.apply("+", cutter.cut(one.mixed, known), earlier)}
            results = rewrite(outputs.values(), known={one.mixed: so_far})
            endings.append(cutter.program(dict(zip(outputs, results, strict=True)), temporaries))
        products.append(cutter.program(stores, temporaries))
    return Strips(dim, tuple(products), tuple(endings), tuple(temporaries), cutter.views, cutter.strides, weights.dims)


class _Cutter:
    def __init__(self, program: Program, dim: str) -> None:
        self._program, self._dim = program, dim
        self._tensors: dict[tuple[str, Dims], Tensor] = {}
        self.views: dict[str, View] = {}
        self.strides: dict[str, Int] = {}

    def renamed(self, dims: Dims) -> Dims:
        return tuple(STRIP if dim == self._dim else dim for dim in dims)

    def view(self, tensor: Tensor, dims: Dims) -> Tensor:
        """An axis that follows on from the next still does, so that their loops can merge."""
        if (tensor.name, dims) not in self._tensors:
            name, place = f"<view {len(self.views)}>", dims.index(self._dim)
            dense = [*(x * var(dim) for x, dim in zip(tensor.strides[1:], tensor.dims[1:], strict=True)), ONE]
            own = {at: x for at, x in enumerate(tensor.strides) if x != dense[at] or at + 1 == place}
            self.strides |= {f"{name}.{at}": stride for at, stride in own.items()}
            axes = (Axis((dim,), f"{name}.{at}" if at in own else None) for at, dim in enumerate(self.renamed(dims)))
            self._tensors[tensor.name, dims] = Tensor(name, tensor.dtype, tuple(axes))
            self.views[name] = View(tensor, tensor.strides[place])
        return self._tensors[tensor.name, dims]

    def cut(self, root: Node, known: Mapping[Node, Node]) -> Node:
        def rule(node: Node) -> Node:
            dims = self.renamed(node.dims)
            if isinstance(node, Collective):
                return replace(node, dims=dims, over=self.renamed(node.over))
            if isinstance(node, Index) and STRIP in dims:
                return build.apply("+", replace(node, dims=dims), build.extent(var(FIRST), node.dtype))
            if isinstance(node, Load) and STRIP in dims:
                return Load(node.dtype, dims, (), self.view(self._program.tensors[node.tensor], node.dims).name)
            return replace(node, dims=dims)

        return rewrite([root], rule, known)[0]

    def program(self, stores: Mapping[Tensor, Node], temporaries: Iterable[Tensor]) -> Program:
        return self._program.computing(stores, [*self._tensors.values(), *temporaries])
