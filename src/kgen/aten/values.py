"""PyTorch's tensors as nodes: an axis is a run of named dimensions, so a view only regroups names."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kgen.errors import Unsupported
from kgen.model import build
from kgen.model.graph import Cast, Const, Dims, Load, Node
from kgen.symbolic import Int
from kgen.tables.dtypes import BOOL, DTYPES, S64, DType

Axes = tuple[Dims, ...]
Origin = tuple[str, int, int]  # of an axis: the operator that made it, its number there, and its size
Cuts = dict[Origin, set[int]]  # for each axis, the strides at which a new dimension starts

# Not fp8, which saturates in kgen and overflows in PyTorch.
TYPES = {getattr(torch, DTYPES[name].numpy): DTYPES[name] for name in "f64 f32 f16 bf16 s64 s32 s8 u8 bool".split()}  # noqa: SIM905


@dataclass(frozen=True)
class Value:
    """No dimension is in two axes, an axis of size 1 has none, and the node lacks those that it is repeated along."""

    node: Node
    axes: Axes
    source: Any = None  # the graph's node, if this is a tensor in memory
    stands_for: DType | None = None  # its tensor's type, if it has not been rounded to that

    @property
    def dims(self) -> Dims:
        return joined(self.axes)


@dataclass(frozen=True)
class Read:
    """A tensor in memory, under the names that it was first read by."""

    source: Any
    load: Load
    axes: Axes


def joined(axes: Iterable[Dims]) -> Dims:
    return tuple(itertools.chain.from_iterable(axes))


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def converted(node: Node, dtype: DType) -> Node:
    """As PyTorch converts: floats are cut towards zero, and integers keep their low bits."""
    if dtype.is_float or dtype == BOOL or dtype.holds(node.dtype):
        return build.cast(node, dtype)
    return build.cast(build.apply("trunc", node), dtype) if node.dtype.is_float else build.cast(node, dtype, wraps=True)


def number(value: Any, dtype: DType) -> Node:
    """A Python number, in the type that arithmetic on `dtype` is done in."""
    require(isinstance(value, int | float), "a complex number")
    if dtype == BOOL:
        return build.constant(bool(value), dtype.work)
    require(dtype.is_float or dtype.lowest <= value <= dtype.largest, "a number that its type cannot hold")
    return build.constant(value, dtype.work)


def is_true(node: Node) -> bool:
    while isinstance(node, Cast):
        node = node.args[0]
    return isinstance(node, Const) and node.value == 1


def whole(operator: str, left: Node, right: int) -> Node:
    """Arithmetic on a position, left out where it would change nothing."""
    is_neutral = right == {"+": 0, "-": 0, "*": 1, "//": 1}.get(operator)
    return left if is_neutral else build.apply(operator, left, build.literal(right))


class Names:
    """The dimensions of one kernel.

    Where an axis would have to be factored otherwise, it is picked by `//` and `%`, which is right for any shapes,
    and the wish is noted in `cuts`. The next lowering makes the axis with those factors, and only renames them.
    """

    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts
        self.sizes: dict[str, int] = {}
        self.ties: list[tuple[str, str]] = []
        self.geometry: dict[str, Int] = {}  # the variables of windows
        self.reads: dict[tuple[Any, ...], Read] = {}
        self.result: Any = None  # what PyTorch says of the current operator's result
        self._origins: dict[str, tuple[Origin, int]] = {}
        self._operator, self._count = "", itertools.count()

    def begin(self, operator: str, result: Any) -> None:
        self._operator, self._count, self.result = operator, itertools.count(), result

    @property
    def dtype(self) -> DType:
        return TYPES[(self.result[0] if isinstance(self.result, tuple | list) else self.result).dtype]

    def size(self, dims: Dims) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def shape(self, x: Value) -> tuple[int, ...]:
        return tuple(map(self.size, x.axes))

    def dim(self, size: int) -> str:
        """A new dimension that is never factored."""
        self.sizes[name := f"d{len(self.sizes)}"] = size
        return name

    def axis(self, size: int) -> Dims:
        require(size, "an empty axis")
        origin = (self._operator, next(self._count), size)
        dims = []
        for outer, inner in itertools.pairwise(sorted({1, size, *self.cuts.get(origin, ())}, reverse=True)):
            dims.append(self.dim(outer // inner))
            self._origins[dims[-1]] = origin, inner
        return tuple(dims)

    def apart(self, axis: Dims, taken: Dims) -> Dims:
        """The axis, or a new one as long if some of its names are taken."""
        return self.axis(self.size(axis)) if set(axis) & set(taken) else axis

    def single(self, axis: Dims) -> str:
        return axis[0] if len(axis) == 1 else self.dim(self.size(axis))

    def _strides(self, dims: Dims) -> list[int]:
        return [self.size(dims[place + 1 :]) for place in range(len(dims))]

    def _wish(self, dims: Dims, strides: Iterable[int]) -> None:
        for stride, (dim, inner) in itertools.product(strides, zip(dims, self._strides(dims), strict=True)):
            factor, rest = divmod(stride, inner)
            if dim in self._origins and not rest and 1 < factor < self.sizes[dim] and not self.sizes[dim] % factor:
                origin, start = self._origins[dim]
                cuts, cut = self.cuts.setdefault(origin, set()), start * factor
                if all(not cut % other or not other % cut for other in cuts):
                    cuts.add(cut)

    def index(self, axis: Dims) -> Node:
        terms = [whole("*", build.index(dim), stride) for dim, stride in zip(axis, self._strides(axis), strict=True)]
        return functools.reduce(functools.partial(build.apply, "+"), terms) if terms else build.constant(0, S64)

    def positions(self, axis: Dims, position: Node) -> dict[str, Node]:
        """A position outside the axis is outside its first dimension."""
        quotients = {dim: whole("//", position, stride) for dim, stride in zip(axis, self._strides(axis), strict=True)}
        return {dim: at if dim == axis[0] else whole("%", at, self.sizes[dim]) for dim, at in quotients.items()}

    def stored(self, source: Any) -> Value:
        axes = tuple(map(self.axis, source.meta["val"].shape))
        return Value(self._load(source, axes), axes, source)

    def _load(self, source: Any, axes: Axes) -> Node:
        tensor = source.meta["val"]
        layout = zip(axes, tensor.shape, tensor.stride(), strict=True)
        axes = tuple(axis if self.size(axis) == size and (step or size == 1) else () for axis, size, step in layout)
        dims = joined(axes[place] for place in memory_order(tensor))
        load = Load(TYPES[tensor.dtype], dims, (), f"x{len(self.reads)}")
        key = (source, *(tuple(self.sizes[dim] for dim in axis) for axis in axes))
        return replace(self.reads.setdefault(key, Read(source, load, axes)).load, dims=dims)

    def under(self, x: Value, axes: Axes, picked: Mapping[str, Node] | None = None) -> Node:
        """The value under other names, broadcast as in PyTorch. `picked` overrides those for some of its own."""
        axes = axes[len(axes) - len(x.axes) :]
        positions: dict[str, Node] = {}
        for old, new in zip(x.axes, axes, strict=True):
            if not old or old == new:
                continue
            require(self.size(old) == self.size(new), "shapes that do not broadcast")
            if self._strides(old) == self._strides(new):
                self.ties += zip(old, new, strict=True)
                positions |= {one: build.index(other) for one, other in zip(old, new, strict=True) if one != other}
            else:
                self._wish(old, self._strides(new))
                self._wish(new, self._strides(old))
                positions |= self.positions(old, self.index(new))
        if x.source is not None and not picked:
            return self._load(x.source, axes)
        return build.pick(x.node, positions | dict(picked or {}))

    def broadcast(self, values: Sequence[Value]) -> Axes:
        """The value that took most work keeps its names, so that it can fuse with what follows."""
        ranked = sorted(values, key=lambda x: (-self.size(x.node.dims), -x.node.depth))
        axes: list[Dims] = []
        for back in range(max((len(x.axes) for x in values), default=0), 0, -1):
            offered = (x.axes[-back] for x in ranked if len(x.axes) >= back and x.axes[-back])
            axes.append(self.apart(next(offered, ()), joined(axes)))
        return tuple(axes)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        pending, axes = list(x.dims), []
        positions: dict[str, Node] = {}
        old: Dims = ()
        sizes: list[int] = []
        for size in shape:
            sizes.append(size)
            while self.size(old) < math.prod(sizes):
                old += (pending.pop(0),)
            if self.size(old) > math.prod(sizes):
                continue
            new = [old] if len(sizes) == 1 else list(map(self.axis, sizes))
            if len(sizes) > 1:
                self._wish(old, self._strides(joined(new)))
                positions |= self.positions(old, self.index(joined(new)))
            axes += new
            old, sizes = (), []
        return Value(build.pick(x.node, positions), tuple(axes))

    def without_units(self, node: Node, axes: Axes) -> Value:
        units = {dim: build.literal(0) for dim in joined(axes) if self.sizes[dim] == 1}
        return Value(build.pick(node, units), tuple(tuple(dim for dim in axis if dim not in units) for axis in axes))


def spread(node: Node, dims: Dims) -> Node:
    """With all of these dimensions, as what sums or slides over them needs."""
    dtype = node.dtype
    for dim in dims:
        if dim not in node.dims:
            node = build.apply("where", whole(">=", build.index(dim), 0), node, build.literal(0))
    return build.cast(node, dtype)


def memory_order(tensor: Any) -> list[int]:
    """Its axes, slowest first. One of size 1 has no stride to speak of, and stays before its neighbour."""
    strides, last = {}, 1
    for place in reversed(range(tensor.ndim)):
        strides[place] = last = tensor.stride(place) if tensor.shape[place] > 1 else last
    return sorted(range(tensor.ndim), key=lambda place: -strides[place])


def is_dense(tensor: Any) -> bool:
    places = [place for place in memory_order(tensor) if tensor.shape[place] > 1]
    return all(tensor.stride(x) == math.prod(tensor.shape[y] for y in places[i + 1 :]) for i, x in enumerate(places))
