"""A checked kernel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from kgen.model import syntax
from kgen.model.graph import Load, Node, Product, Unfold, Window, walk
from kgen.model.relations import Relations, Rule, Solution, solve
from kgen.symbolic import ONE, Int, lift, minimum, product, total, var
from kgen.tables.dtypes import DType

GEOMETRY = ("stride", "pad", "dilation")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType
    axes: tuple[syntax.Axis, ...]

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return tuple(dim for axis in self.axes for dim in axis.dims)

    @cached_property
    def shape(self) -> tuple[Int, ...]:
        return tuple(product(map(var, axis.dims)) for axis in self.axes)

    @cached_property
    def axis_strides(self) -> tuple[Int, ...]:
        """In elements. An axis with no stride of its own follows on from the next one."""
        strides, dense = [], ONE
        for axis, extent in zip(reversed(self.axes), reversed(self.shape), strict=True):
            stride = (
                dense
                if axis.stride is None
                else var(axis.stride)
                if isinstance(axis.stride, str)
                else lift(axis.stride)
            )
            strides.append(stride)
            dense = stride * extent
        return tuple(reversed(strides))

    @cached_property
    def strides(self) -> tuple[Int, ...]:
        """One for each of `dims`."""
        return tuple(
            stride * product(map(var, axis.dims[i + 1 :]))
            for axis, stride in zip(self.axes, self.axis_strides, strict=True)
            for i in range(len(axis.dims))
        )

    @property
    def is_dense(self) -> bool:
        return all(axis.stride is None for axis in self.axes)

    @cached_property
    def span(self) -> Int:
        """Elements from the first to the last, gaps included."""
        count = product(self.shape)
        if self.is_dense:
            return count
        last = total((extent - 1) * stride for extent, stride in zip(self.shape, self.axis_strides, strict=True))
        return (last + 1) * minimum(count, 1)

    @property
    def span_bytes(self) -> Int:
        return (self.span * self.dtype.bits + 7) // 8


@dataclass(frozen=True)
class Scalar:
    name: str
    dtype: DType
    default: int | float | None


@dataclass(frozen=True, eq=False)
class Program:
    """A whole kernel, or one region of it."""

    kernel: syntax.Kernel  # one member of its family
    inputs: tuple[Tensor, ...]
    scalars: tuple[Scalar, ...]
    outputs: tuple[Tensor, ...]
    results: tuple[Node, ...]  # one for each output, of that output's type
    math: frozenset[str]
    relations: Relations
    labels: Mapping[Node, str] = field(default_factory=dict)  # what the user calls a value: a `let` or an output
    idle: tuple[Node, ...] = ()  # values that are not computed, though their inputs and windows count

    def __getstate__(self) -> dict[str, Any]:
        """Arguments first, so that pickling never has to recurse down a deep graph."""
        return {"_checked": self._checked} | {f.name: getattr(self, f.name) for f in fields(self)} | {"labels": {}}

    def computing(self, stores: Mapping[Tensor, Node], temporaries: Iterable[Tensor] = ()) -> "Program":
        """A step of this one, which may read its tensors and these others."""
        loaded = {node.tensor for node in walk(stores.values()) if isinstance(node, Load)}
        inputs = tuple(x for x in (*self.tensors.values(), *temporaries) if x.name in loaded and x not in stores)
        return replace(self, inputs=inputs, outputs=tuple(stores), results=tuple(stores.values()))

    @property
    def name(self) -> str:
        return self.kernel.name

    @cached_property
    def _solution(self) -> Solution:
        return solve(self.relations)

    @property
    def free(self) -> tuple[str, ...]:
        """The dimensions and strides that a problem must give."""
        return self._solution.free

    @property
    def derived(self) -> Mapping[str, Int]:
        """The other dimensions, each in terms of those before it."""
        return self._solution.derived

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self._solution.rules

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {tensor.name: tensor for tensor in (*self.inputs, *self.outputs)}

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(walk(self.results))

    @cached_property
    def _checked(self) -> list[Node]:
        return walk([*self.results, *self.idle])

    @cached_property
    def products(self) -> tuple[Product, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Product))

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        return tuple(dict.fromkeys(window for node in self._sliding for window in node.windows))

    @cached_property
    def _sliding(self) -> list[Product | Unfold]:
        return [node for node in self._checked if isinstance(node, Product | Unfold) and node.windows]

    @cached_property
    def open_geometry(self) -> Mapping[str, tuple[str, Window]]:
        """The variables of geometry that a problem sets, each with its part of a `Geometry` and a window it is of."""
        found: dict[str, tuple[str, Window]] = {}
        for window in self.windows:
            for part, variable in vars(window.geometry).items():
                if variable.name not in self.derived:
                    found.setdefault(variable.name, (part, window))
        return found

    @cached_property
    def geometry_settings(self) -> tuple[str, ...]:
        """Those of stride, pad and dilation that some window leaves to the problem."""
        return tuple(name for name in GEOMETRY if any(part.startswith(name) for part, _ in self.open_geometry.values()))

    @property
    def spatial_rank(self) -> int:
        """How many axes those settings have."""
        is_open = self.open_geometry.__contains__
        followers = (x for x in self._sliding if any(is_open(v.name) for v in vars(x.windows[0].geometry).values()))
        return max((len(node.windows) for node in followers), default=0)

    @property
    def stride_names(self) -> tuple[str, ...]:
        return self.relations.strides

    @cached_property
    def loaded(self) -> frozenset[str]:
        """The tensors that are read, outputs under `old` among them."""
        return frozenset(node.tensor for node in self.nodes if isinstance(node, Load))
