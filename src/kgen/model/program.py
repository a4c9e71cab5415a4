"""A checked kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kgen.model import syntax
from kgen.model.graph import Load, Node, Product, Window, walk
from kgen.symbolic import ONE, Int, lift, minimum, product, total, var
from kgen.tables.dtypes import DType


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


@dataclass(frozen=True)
class Geometry:
    """The variables that hold one window's geometry. No name of a user's has a dot."""

    stride: Int
    dilation: Int
    pad_before: Int
    pad_after: Int


def geometry(index: int) -> Geometry:
    return Geometry(*(var(f"{name}.{index}") for name in ("stride", "dilation", "pad_before", "pad_after")))


@dataclass(frozen=True, eq=False)
class Program:
    kernel: syntax.Kernel  # one member of its family
    inputs: tuple[Tensor, ...]
    scalars: tuple[Scalar, ...]
    outputs: tuple[Tensor, ...]
    results: tuple[Node, ...]  # one for each output, of that output's type
    math: frozenset[str]
    free: tuple[str, ...]  # the dimensions and strides that a problem must give
    derived: Mapping[str, Int]  # the other dimensions, each in terms of those before it

    @property
    def name(self) -> str:
        return self.kernel.name

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {tensor.name: tensor for tensor in (*self.inputs, *self.outputs)}

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(walk(self.results))

    @cached_property
    def products(self) -> tuple[Product, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Product))

    @property
    def windows(self) -> tuple[Window, ...]:
        return max((node.windows for node in self.products), key=len, default=())

    @cached_property
    def stride_names(self) -> tuple[str, ...]:
        names = (axis.stride for tensor in self.tensors.values() for axis in tensor.axes)
        dims = {dim for tensor in self.tensors.values() for dim in tensor.dims}
        return tuple(dict.fromkeys(name for name in names if isinstance(name, str) and name not in dims))

    @cached_property
    def loaded(self) -> frozenset[str]:
        """The tensors that are read, outputs under `old` among them."""
        return frozenset(node.tensor for node in self.nodes if isinstance(node, Load))
