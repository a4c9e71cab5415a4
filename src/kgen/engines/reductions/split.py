"""Shares a row, or a tally's column, among blocks. Each leaves its states in the workspace for later kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kgen.model.build import cast
from kgen.model.graph import Const, Load, Node, rewrite, walk
from kgen.normal.folds import Member, total_of
from kgen.normal.loops import Access, Group, Loop
from kgen.normal.nest import Nest, Store, nest_of
from kgen.normal.sweeps import temporary
from kgen.symbolic import Int, Values, lift


@dataclass(frozen=True)
class Split:
    before: list[Nest]
    first_sweep: Nest
    parts: Group  # the loop through the blocks, which the first sweep's stores may run along
    after: list[Nest]
    temporaries: dict[str, Int]


def can_be_atomic(nest: Nest) -> bool:
    return all(fold.kind == "Total" and fold.dtype.name != "s64" for fold in nest.levels[0])


def split(nest: Nest, count: int, atomic: bool, values: Values) -> Split:
    part, leaves = Loop(lift(count)), dict(nest.loads)
    temporaries: dict[str, Int] = {}
    # A later level may be split in its turn, and its temporaries must not take these names.
    prefix = f"state{len(nest.levels)}."

    def saved(value: Node, loops: Group) -> tuple[Store, Node]:
        access = temporary(temporaries, prefix, value.dtype, loops)
        return Store(value, access, adds=atomic), _read_back(access, leaves)

    partials: list[Store] = []
    merged: dict[tuple[Node, str], Node] = {}
    for fold in nest.levels[0]:
        pairs = [saved(member, nest.kept if atomic else (part, *nest.kept)) for member in fold.members.values()]
        partials += [store for store, _ in pairs]
        loads = tuple(load for _, load in pairs)
        whole = {"value": loads[0]} if atomic else replace(fold, args=loads, merges=True).members
        merged |= {(fold, name): member for name, member in whole.items()}
    results: dict[Node, Node] = {
        x: merged[key] for x in nest.nodes if isinstance(x, Member) and (key := (x.args[0], x.name)) in merged
    }
    first_sweep = Nest(nest.kept, nest.reduced, _used(nest.loads, partials), tuple(partials))

    before, after = [], []
    if atomic:
        zeros = [Store(Const(store.value.dtype, (), (), 0), store.access) for store in partials]
        before.append(nest_of(nest.kept, (), {}, zeros, values))
    elif len(nest.levels) == 1 and not any(nest.sweeps(store.access) for store in nest.stores):
        stores = nest.with_values(partial(rewrite, known=results)).stores
        return Split([], first_sweep, (part,), [nest_of(nest.kept, [part], leaves, stores, values)], temporaries)
    else:
        pairs = [saved(member, nest.kept) for member in results.values()]
        after.append(nest_of(nest.kept, [part], leaves, [store for store, _ in pairs], values))
        results = dict(zip(results, (load for _, load in pairs), strict=True))
    after += _remainder(nest.with_values(partial(rewrite, known=results)), leaves, values)
    return Split(before, first_sweep, (part,), after, temporaries)


def tallied(nest: Nest, count: Int, values: Values) -> Split:
    """Each of so many teams adds up its own rows, and a second kernel adds up the teams."""
    part, leaves = Loop(count), dict[Node, Access]()
    temporaries: dict[str, Int] = {}
    partials, totals = {}, []
    for store in nest.tallies:
        access = temporary(temporaries, "tally", store.value.dtype, (part, *nest.reduced))
        partials[store] = replace(store, access=access)
        totals.append(Store(cast(total_of(_read_back(access, leaves)), store.access.dtype), store.access))
    first_sweep = replace(nest, stores=tuple(partials.get(store, store) for store in nest.stores))
    return Split([], first_sweep, (part,), [nest_of(nest.reduced, [part], leaves, totals, values)], temporaries)


def _read_back(access: Access, leaves: dict[Node, Access]) -> Node:
    """A later kernel's load of a temporary, which is added to `leaves`."""
    load = Load(access.dtype, (), (), access.pointer.buffer)
    leaves[load] = access
    return load


def _used(leaves: Mapping[Node, Access], stores: Sequence[Store]) -> dict[Node, Access]:
    return {node: leaves[node] for node in walk(store.value for store in stores) if node in leaves}


def _remainder(nest: Nest, leaves: Mapping[Node, Access], values: Values) -> list[Nest]:
    """A reduction if folds are left, or else a map for the outputs of each shape."""
    if nest.levels:
        return [nest_of(nest.kept, nest.reduced, leaves, nest.stores, values)]
    shapes = ((nest.kept + nest.reduced, True), (nest.kept, False))
    groups = ((loops, [x for x in nest.stores if nest.sweeps(x.access) == swept]) for loops, swept in shapes)
    return [nest_of(loops, (), leaves, stores, values) for loops, stores in groups if stores]
