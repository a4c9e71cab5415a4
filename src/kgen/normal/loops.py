"""Loops, and the affine way in which they address a tensor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.model.program import Tensor
from kgen.plan import WORKSPACE, Pointer, misalignment
from kgen.symbolic import ONE, ZERO, Int, Values, product, var
from kgen.tables.dtypes import DType


@dataclass(frozen=True, eq=False)
class Loop:
    extent: Int
    dims: tuple[str, ...] = ()  # the kernel's dimensions that set its extent, slowest first


Group = tuple[Loop, ...]  # loops that one flat index runs through, slowest first


def extent_of(group: Group) -> Int:
    return product(loop.extent for loop in group)


def format_extents(group: Group, values: Values) -> str:
    """As a tuning table's signatures spell them."""
    return "*".join(str(loop.extent(values)) for loop in group) or "1"


def without_units(group: Group) -> Group:
    return tuple(loop for loop in group if loop.extent != ONE)


def dims_of(group: Group) -> tuple[str, ...]:
    return tuple(dim for loop in group for dim in loop.dims)


@dataclass(frozen=True, eq=False)
class Affine:
    """constant + the sum of coefficient * index."""

    coefficients: Mapping[Loop, Int]
    constant: Int = ZERO

    def along(self, loop: Loop | None) -> Int:
        return ZERO if loop is None else self.coefficients.get(loop, ZERO)


def substituted(affine: Affine, indices: Mapping[Loop, Affine]) -> Affine:
    """Write some loops in terms of others. Loops of one step drop out."""
    coefficients: dict[Loop, Int] = {}
    constant = affine.constant
    for loop, factor in affine.coefficients.items():
        index = indices.get(loop, Affine({loop: ONE}))
        constant += factor * index.constant
        coefficients |= {inner: factor * x for inner, x in index.coefficients.items() if inner.extent != ONE}
    return Affine({loop: x for loop, x in coefficients.items() if x != ZERO}, constant)


@dataclass(frozen=True, eq=False)
class Guard:
    """An element exists only where 0 <= position < limit, as in a convolution's padded image."""

    position: Affine
    limit: Int


@dataclass(frozen=True, eq=False)
class Access:
    pointer: Pointer
    dtype: DType
    offset: Affine  # in elements
    span: Int  # elements in the buffer
    guards: tuple[Guard, ...] = ()

    def stride(self, loop: Loop | None) -> Int:
        return self.offset.along(loop)

    @property
    def affines(self) -> list[Affine]:
        return [self.offset, *(guard.position for guard in self.guards)]

    def aligned(self, along: Loop | None, width: int) -> list[Int]:
        """The conditions under which each run of `width` elements along a loop can move in the widest words."""
        if width == 1:
            return []
        count = min(width, 128 // self.dtype.bits)
        others = [stride for loop, stride in self.offset.coefficients.items() if loop is not along]
        conditions = [self.stride(along).equals(1), *(x.multiple_of(count) for x in (self.offset.constant, *others))]
        if self.pointer.buffer != WORKSPACE:
            conditions.append(misalignment(self.pointer.buffer).multiple_of(count * self.dtype.bits // 8))
        return conditions


def dense_access(pointer: Pointer, dtype: DType, loops: Sequence[Loop], pitch: Int | None = None) -> Access:
    """A buffer laid out in the order of the loops. `pitch` pads the last one."""
    extents = [loop.extent for loop in loops]
    extents[-1:] = extents[-1:] if pitch is None else [pitch]
    strides = {loop: product(extents[i + 1 :]) for i, loop in enumerate(loops)}
    return Access(pointer, dtype, Affine(strides), product(extents))


class Dimensions:
    """A problem's dimensions as loops. Those of size 1 get none, which binds a plan to their being 1."""

    def __init__(self, dims: Iterable[str], sizes: Values) -> None:
        names = list(dict.fromkeys(dims))
        self.units = {dim: ONE for dim in names if sizes[dim] == 1}
        self.loops = {dim: Loop(var(dim), (dim,)) for dim in names if dim not in self.units}
        self.conditions = tuple(var(dim).equals(1) for dim in self.units)

    def group(self, dims: Iterable[str]) -> Group:
        return tuple(self.loops[dim] for dim in dims if dim in self.loops)

    def access(self, tensor: Tensor, dims: Sequence[str]) -> Access:
        """`dims` name the tensor's declared dimensions, one for one."""
        known = {declared: var(dim).substitute(self.units) for declared, dim in zip(tensor.dims, dims, strict=True)}
        pairs = zip(dims, tensor.strides, strict=True)
        strides = {self.loops[dim]: stride.substitute(known) for dim, stride in pairs if dim in self.loops}
        return Access(Pointer(tensor.name, ZERO), tensor.dtype, Affine(strides), tensor.span.substitute(known))


class Merger:
    """Merges neighbouring loops wherever every access runs through them as through one."""

    def __init__(self, accesses: Iterable[Access]) -> None:
        self._affines = [affine for access in accesses for affine in access.affines]
        self._merged: dict[Loop, Loop | None] = {}  # an innermost loop to its merged one; the outer ones to None

    def group(self, group: Group) -> Group:
        runs: list[list[Loop]] = []
        for loop in group:
            if runs and all(x.along(runs[-1][-1]) == x.along(loop) * loop.extent for x in self._affines):
                runs[-1].append(loop)
            else:
                runs.append([loop])
        merged = tuple(Loop(extent_of(tuple(run)), dims_of(tuple(run))) for run in runs)
        for run, loop in zip(runs, merged, strict=True):
            self._merged |= dict.fromkeys(run[:-1]) | {run[-1]: loop}
        return merged

    def access(self, access: Access) -> Access:
        """The access in terms of the loops that `group` has returned."""
        guards = tuple(replace(guard, position=self._affine(guard.position)) for guard in access.guards)
        return replace(access, offset=self._affine(access.offset), guards=guards)

    def _affine(self, affine: Affine) -> Affine:
        pairs = ((self._merged.get(loop, loop), value) for loop, value in affine.coefficients.items())
        return Affine({loop: value for loop, value in pairs if loop and value != ZERO}, affine.constant)


def innermost(group: Group) -> Loop | None:
    return group[-1] if group else None
