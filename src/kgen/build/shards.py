"""Splits a build among machines that do not talk to each other."""

import functools
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kgen.build.runs import Chosen, Run, Source, by_instance
from kgen.errors import Error

MAX_SHARDS = 1024
_ALL = None  # among the kinds, all of them together
_SLACK = 1.06  # how far above the mean a shard may be filled; with less, a new instance moves more of the others


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int

    def holds(self, name: str) -> bool:
        """For what costs nothing, such as a problem with no instance."""
        return _preferences(name, self.count)[0] == self.index


@dataclass(frozen=True)
class Load:
    # What a check costs differs tenfold between kinds of product, and by device. So each kind is spread evenly too.
    kind: str
    cost: int  # about the milliseconds that it takes to compile and check


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise Error(f"--shard cannot be {text}", hint=f"write I/N, such as 1/8, with 1 <= I <= N <= {MAX_SHARDS}")
    return Shard(int(found[1]), int(found[2]))


def in_shard(runs: Sequence[Run], shard: Shard) -> list[Run]:
    places = assign({source.name: _load(source, group) for source, group in by_instance(runs).items()}, shard.count)

    def is_ours(run: Run) -> bool:
        if isinstance(run.chosen, Chosen):
            return places[run.chosen.source.name] == shard.index
        return shard.holds(run.problem.name)

    return list(filter(is_ours, runs))


def _load(source: Source, group: list[tuple[Run, Chosen]]) -> Load:
    """It must be the same on every machine, so it is never a measured time."""
    kind = max(("".join(node.kind for node in run.problem.program.products) for run, _ in group))
    return Load(kind, 200 + len(source.text) ** 2 // 400_000 + 50 * len({chosen.key for _, chosen in group}))


def assign(loads: Mapping[str, Load], count: int) -> dict[str, int]:
    """Rendezvous hashing with bounded loads: the costliest first, each to the shard it likes best that has room."""
    totals: Counter[str | None] = Counter()
    for load in loads.values():
        totals.update({load.kind: load.cost, _ALL: load.cost})
    held: defaultdict[int, Counter[str | None]] = defaultdict(Counter)

    def crowding(index: int, load: Load) -> tuple[float, ...]:
        """Least, and the same, for every shard that has room."""
        shares = ((held[index][kind] + load.cost) * count / totals[kind] for kind in (_ALL, load.kind))
        return tuple(max(share, _SLACK) for share in shares)

    places = {}
    for name, load in sorted(loads.items(), key=lambda item: (-item[1].cost, item[0])):
        places[name] = min(_preferences(name, count), key=functools.partial(crowding, load=load))
        held[places[name]].update({load.kind: load.cost, _ALL: load.cost})
    return places


def _preferences(name: str, count: int) -> list[int]:
    draws = hashlib.shake_128(name.encode(errors="replace")).digest(8 * count)
    return sorted(range(1, count + 1), key=lambda index: draws[8 * index - 8 : 8 * index])
