"""The loop nest: for each kept index, values that are stored and, if there are reduced loops, folds through those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.model.graph import Apply, Node, walk
from kgen.normal.folds import Fold
from kgen.normal.loops import Access, Group, Loop, Merger, extent_of, format_extents
from kgen.symbolic import Values

_CACHED_BYTES, _LONG_ROW_BYTES = 4e6, 2048


@dataclass(frozen=True, eq=False)
class Store:
    value: Node
    access: Access
    adds: bool = False  # atomically, to what is there
    tallies: bool = False  # the value's sum over all rows


@dataclass(frozen=True, eq=False)
class Nest:
    """A map if it has no folds. A store that does not run through the reduced loops happens once for each row."""

    kept: Group
    reduced: Group
    loads: Mapping[Node, Access]  # for each `Load` and `Index`
    stores: tuple[Store, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(store.value for store in self.stores)

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads.values(), *(store.access for store in self.stores)]

    @cached_property
    def levels(self) -> list[list[Fold]]:
        """The folds, each in the first sweep through a row at which its operands are known."""
        depths: dict[Node, int] = {}
        levels: dict[int, list[Fold]] = {}
        for node in self.nodes:
            depths[node] = max((depths[arg] for arg in node.args), default=0) + isinstance(node, Fold)
            if isinstance(node, Fold):
                levels.setdefault(depths[node], []).append(node)
        return [levels[depth] for depth in sorted(levels)]

    @cached_property
    def varying(self) -> frozenset[Node]:
        """The nodes whose value changes along a row."""
        found = {node for node, access in self.loads.items() if self.sweeps(access)}
        for node in self.nodes:
            if not isinstance(node, Fold) and any(arg in found for arg in node.args):
                found.add(node)
        return frozenset(found)

    @property
    def tallies(self) -> list[Store]:
        return [store for store in self.stores if store.tallies]

    def sweeps(self, access: Access) -> bool:
        return any(loop in access.offset.coefficients for loop in self.reduced)

    def with_values(self, change: Callable[[list[Node]], Sequence[Node]]) -> Nest:
        values = change([store.value for store in self.stores])
        return replace(
            self, stores=tuple(replace(x, value=value) for x, value in zip(self.stores, values, strict=True))
        )

    def volume(self, values: Values) -> int:
        return extent_of(self.kept + self.reduced)(values)

    def describe(self, values: Values) -> str:
        """The nest at some sizes, with no name of the user's."""
        loops = self.kept + self.reduced

        def tensor(access: Access) -> str:
            strides = ",".join(str(access.stride(loop)(values)) for loop in loops)
            return f"{access.dtype}[{strides}]{'@' * len(access.lookups)}"

        steps = [node.function.name for node in self.nodes if isinstance(node, Apply)]
        steps += [fold.kind for level in self.levels for fold in level]
        has_rows = self.levels or self.tallies
        shape = format_extents(self.kept, values) + (f"/{format_extents(self.reduced, values)}" if has_rows else "")
        stores = ("+" * store.tallies + tensor(store.access) for store in self.stores)
        return " ".join([shape, *map(tensor, self.loads.values()), ",".join(steps) + ">", *stores])


def elements(access: Access, values: Values) -> int:
    """How many different elements a nest touches."""
    count = math.prod(loop.extent(values) for loop, stride in access.offset.coefficients.items() if stride(values))
    return count if access.counts else min(count, access.span(values))


def largest(accesses: Iterable[Access], values: Values) -> Access | None:
    """The access that moves the most data."""
    return max(
        (access for access in accesses if not access.counts),
        key=lambda access: (elements(access, values) * access.dtype.bits, len(access.offset.coefficients)),
        default=None,
    )


def in_memory_order(loops: Iterable[Loop], access: Access | None, values: Values) -> Group:
    """Slowest first. Loops that the access is broadcast along come before all others."""
    return tuple(sorted(loops, key=lambda loop: -((access and abs(access.stride(loop)(values))) or math.inf)))


def _sharing_neighbours(kept: Group, reduced: Group, swept: Sequence[Access], values: Values) -> Group:
    """Long rows can be taken in any order, so those that share an operand too large for L2, such as a mask, adjoin."""
    ranked = sorted(swept, key=lambda access: -elements(access, values))
    shared = [x for x in ranked if elements(x, values) * x.dtype.bytes > _CACHED_BYTES and not x.counts]
    if not shared or extent_of(reduced)(values) * ranked[0].dtype.bytes < _LONG_ROW_BYTES:
        return kept
    if any(ranked[0].stride(loop)(values) < extent_of(reduced)(values) for loop in kept):
        return kept
    return tuple(sorted(kept, key=lambda loop: loop not in shared[-1].offset.coefficients))


def nest_of(
    kept: Iterable[Loop], reduced: Iterable[Loop], leaves: Mapping[Node, Access], stores: Sequence[Store], at: Values
) -> Nest:
    """Order the loops as the data lie at these sizes, and merge them. `leaves` may have more than the stores need."""
    reduced = tuple(reduced)
    loads = {node: leaves[node] for node in walk(store.value for store in stores) if node in leaves}
    written = [store.access for store in stores]
    swept = [x for x in (*loads.values(), *written) if any(loop in x.offset.coefficients for loop in reduced)]
    leader = largest(swept or written, at)
    merger = Merger([*loads.values(), *written])
    return Nest(
        merger.group(_sharing_neighbours(in_memory_order(kept, leader, at), reduced, swept, at)),
        merger.group(in_memory_order(reduced, leader, at)),
        {node: merger.access(access) for node, access in loads.items()},
        tuple(replace(store, access=merger.access(store.access)) for store in stores),
    )
