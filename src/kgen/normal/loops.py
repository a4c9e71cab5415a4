"""Loops, and the affine way in which they address a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.model.graph import Node
from kgen.model.program import Program, Tensor
from kgen.plan import WORKSPACE, Pointer, misalignment
from kgen.symbolic import ONE, ZERO, Int, Values, lift, product, var
from kgen.tables.dtypes import DType

NO_BUFFER = Pointer("", ZERO)  # of an access whose value is its own offset
# Says whether some conditions hold for the problem at hand, and may record that they were relied on.
Assume = Callable[[Iterable[Int]], bool]


@dataclass(frozen=True, eq=False)
class Loop:
    extent: Int
    dims: tuple[str, ...] = ()  # the kernel's dimensions that set its extent, slowest first
    is_ragged: bool = False  # it is cut into groups that start anywhere, so no run along it is aligned


Group = tuple[Loop, ...]  # loops that one flat index runs through, slowest first


def extent_of(group: Group) -> Int:
    return product(loop.extent for loop in group)


def format_extents(group: Group, values: Values) -> str:
    """As a tuning table's signatures spell them."""
    return "*".join(str(loop.extent(values)) for loop in group) or "1"


def without_units(group: Group) -> Group:
    return tuple(loop for loop in group if loop.extent != ONE)


def is_ragged(group: Iterable[Loop]) -> bool:
    return any(loop.is_ragged for loop in group)


def dims_of(group: Group) -> tuple[str, ...]:
    return tuple(dim for loop in group for dim in loop.dims)


@dataclass(frozen=True, eq=False)
class Affine:
    """constant + the sum of coefficient * index."""

    coefficients: Mapping[Loop, Int]
    constant: Int = ZERO

    def along(self, loop: Loop | None) -> Int:
        return ZERO if loop is None else self.coefficients.get(loop, ZERO)

    def __add__(self, other: Affine) -> Affine:
        sums = {loop: self.along(loop) + other.along(loop) for loop in {**self.coefficients, **other.coefficients}}
        return Affine({loop: x for loop, x in sums.items() if x != ZERO}, self.constant + other.constant)

    def __mul__(self, factor: Int) -> Affine:
        return Affine({loop: x * factor for loop, x in self.coefficients.items()}, self.constant * factor)


def substituted(affine: Affine, indices: Mapping[Loop, Affine]) -> Affine:
    """Write some loops in terms of others. Loops of one step drop out."""
    terms = (indices.get(loop, Affine({loop: ONE})) * factor for loop, factor in affine.coefficients.items())
    whole = sum(terms, Affine({}, affine.constant))
    return Affine({loop: x for loop, x in whole.coefficients.items() if loop.extent != ONE}, whole.constant)


@dataclass(frozen=True, eq=False)
class Guard:
    """An element exists only where 0 <= position < limit, as in a convolution's padded image."""

    position: Affine
    limit: Int


@dataclass(frozen=True, eq=False)
class Lookup:
    """A position that the device works out and checks. The element exists only where 0 <= position < limit."""

    position: Node
    leaves: Mapping[Node, Access]
    stride: Int
    limit: Int
    affine: Affine | None = None  # the position, if the loops alone decide it

    @property
    def loops(self) -> Group:
        return tuple(dict.fromkeys(loop for access in self.leaves.values() for loop in access.offset.coefficients))

    def uniform(self, along: Loop | None, width: int) -> list[Int]:
        """The conditions under which the first element of each run along a loop speaks for the whole run."""
        if along not in self.loops or width == 1:
            return []
        if self.affine is None:
            return [ZERO]
        others = [x for loop, x in self.affine.coefficients.items() if loop is not along]
        whole_runs = (x.multiple_of(width) for x in (self.affine.constant, self.limit, *others))
        return [self.affine.along(along).equals(1), *whole_runs]

    def mapped(self, change: Callable[[Affine], Affine]) -> Lookup:
        leaves = {node: access.mapped(change) for node, access in self.leaves.items()}
        return replace(self, leaves=leaves, affine=self.affine and change(self.affine))


@dataclass(frozen=True, eq=False)
class Access:
    """With lookups, the address is `base` plus each position times its stride, and `offset` only stands in for it:
    it says which loops the element depends on, and guesses their strides for costs and for the order of loops.
    """

    pointer: Pointer
    dtype: DType
    offset: Affine  # in elements
    span: Int  # elements in the buffer
    guards: tuple[Guard, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    base: Affine | None = None
    fill: float = 0  # what a look-up gives outside

    def stride(self, loop: Loop | None) -> Int:
        return self.offset.along(loop)

    @property
    def counts(self) -> bool:
        """Whether it gives a position, and reads nothing."""
        return self.pointer == NO_BUFFER

    @property
    def is_affine(self) -> bool:
        """Whether it reads or writes memory at `offset`."""
        return not self.counts and not self.lookups

    @property
    def fills_with_zero_bits(self) -> bool:
        """Which -0.0 is not."""
        return not self.fill and math.copysign(1, self.fill) > 0

    def touched(self, values: Values) -> int:
        """The most elements that its loops can reach."""
        return min(extent_of(tuple(self.offset.coefficients))(values), self.span(values))

    @property
    def nested(self) -> list[Access]:
        """Itself, and the accesses that its positions need."""
        return [self, *(x for lookup in self.lookups for leaf in lookup.leaves.values() for x in leaf.nested)]

    @property
    def trips(self) -> int:
        """The reads of memory that follow each other before the element is there."""
        leaves = (leaf for lookup in self.lookups for leaf in lookup.leaves.values())
        return (not self.counts) + max((leaf.trips for leaf in leaves), default=0)

    @property
    def affines(self) -> list[Affine]:
        own = [self.offset, *(guard.position for guard in self.guards), *([self.base] if self.base else [])]
        for lookup in self.lookups:
            own += [*(x for leaf in lookup.leaves.values() for x in leaf.affines), *filter(None, [lookup.affine])]
        return own

    def mapped(self, change: Callable[[Affine], Affine]) -> Access:
        """The same access in terms of other loops."""
        return replace(
            self,
            offset=change(self.offset),
            guards=tuple(replace(guard, position=change(guard.position)) for guard in self.guards),
            lookups=tuple(lookup.mapped(change) for lookup in self.lookups),
            base=self.base and change(self.base),
        )

    def looking_up(self, lookups: Sequence[Lookup]) -> Access:
        """An unknown position is guessed to count through the loops that it depends on."""
        guess = self.offset
        for lookup in lookups:
            guess += (lookup.affine or dense_access(NO_BUFFER, self.dtype, lookup.loops).offset) * lookup.stride
        stand_in = {loop: ONE for lookup in lookups for loop in lookup.loops} | dict(guess.coefficients)
        moved = replace(self, offset=Affine(stand_in, guess.constant), lookups=tuple(lookups), base=self.offset)
        return moved if lookups else self

    def uniform(self, along: Loop | None, width: int) -> list[Int]:
        """The conditions under which each run along a loop is found, or is missing, as a whole."""
        return [condition for lookup in self.lookups for condition in lookup.uniform(along, width)]

    def aligned(self, along: Loop | None, width: int) -> list[Int]:
        """The conditions under which each run of `width` elements along a loop can move in the widest words."""
        if width == 1:
            return []
        if along and along.is_ragged:
            return [ZERO]
        count = min(width, 128 // self.dtype.bits)
        offset = sum((x.affine * x.stride for x in self.lookups if x.affine), self.base or self.offset)
        others = [stride for loop, stride in offset.coefficients.items() if loop is not along]
        others += [lookup.stride for lookup in self.lookups if lookup.affine is None]
        conditions = [offset.along(along).equals(1), *(x.multiple_of(count) for x in (offset.constant, *others))]
        if self.pointer.buffer != WORKSPACE:
            conditions.append(misalignment(self.pointer.buffer).multiple_of(count * self.dtype.bits // 8))
        return conditions + self.uniform(along, width)


def widened(access: Access, loop: Loop | None, wider: Loop) -> Access:
    """An access in terms of a loop that runs past the end of its own."""
    index = Affine({wider: ONE})
    renamed = {loop: index} if loop else {}
    guards = [replace(guard, position=substituted(guard.position, renamed)) for guard in access.guards]
    guards.append(Guard(index, loop.extent if loop else ONE))
    return replace(access, offset=substituted(access.offset, renamed), guards=tuple(guards))


def dense_access(pointer: Pointer, dtype: DType, loops: Sequence[Loop], pitch: Int | None = None) -> Access:
    """A buffer laid out in the order of the loops. `pitch` pads the last one."""
    extents = [loop.extent for loop in loops]
    extents[-1:] = extents[-1:] if pitch is None else [pitch]
    strides = {loop: product(extents[i + 1 :]) for i, loop in enumerate(loops)}
    return Access(pointer, dtype, Affine(strides), product(extents))


class Dimensions:
    """A problem's dimensions as loops. Those of size 1 get none, and the `fixed` ones have constant extents.

    Both bind a plan to those sizes.
    """

    def __init__(self, dims: Iterable[str], sizes: Values, fixed: Collection[str] = ()) -> None:
        names = list(dict.fromkeys(dims))
        self.constants = {dim: lift(sizes[dim]) for dim in names if sizes[dim] == 1 or (sizes[dim] and dim in fixed)}
        self.loops = {dim: Loop(self.extent(dim), (dim,)) for dim in names if sizes[dim] != 1}
        self.conditions = tuple(var(dim).equals(size) for dim, size in self.constants.items())

    @classmethod
    def of(cls, program: Program, sizes: Values, fixed: Iterable[str] = ()) -> Dimensions:
        """The sizes that the kernel fixes are fixed as well."""
        layouts = [*(tensor.dims for tensor in program.outputs), *(node.dims for node in program.nodes)]
        declared = (dim for dim, size in program.derived.items() if size.substitute(program.derived).is_const)
        return cls((dim for dims in layouts for dim in dims), sizes, {*fixed, *declared})

    def extent(self, dim: str) -> Int:
        return self.constants.get(dim, var(dim))

    def group(self, dims: Iterable[str]) -> Group:
        return tuple(self.loops[dim] for dim in dims if dim in self.loops)

    def access(self, tensor: Tensor, dims: Sequence[str]) -> Access:
        """`dims` name the tensor's declared dimensions, one for one."""
        known = {declared: self.extent(dim) for declared, dim in zip(tensor.dims, dims, strict=True)}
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
        merged = tuple(Loop(extent_of(tuple(run)), dims_of(tuple(run)), is_ragged(run)) for run in runs)
        for run, loop in zip(runs, merged, strict=True):
            self._merged |= dict.fromkeys(run[:-1]) | {run[-1]: loop}
        return merged

    def access(self, access: Access) -> Access:
        """The access in terms of the loops that `group` has returned."""
        return access.mapped(self._affine)

    def _affine(self, affine: Affine) -> Affine:
        pairs = ((self._merged.get(loop, loop), value) for loop, value in affine.coefficients.items())
        return Affine({loop: value for loop, value in pairs if loop and value != ZERO}, affine.constant)


def innermost(group: Group) -> Loop | None:
    return group[-1] if group else None
