"""Splits a build among machines that do not talk to each other."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kgen.build.runs import Chosen, Run, by_instance
from kgen.errors import Error

MAX_SHARDS = 1024
_SLACK = 1.06  # how far above the mean a shard may be filled; with less, a new instance moves more of the others
_PROBLEM_COST = 1500  # checking one more problem takes about as long as compiling so many more characters


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int

    def holds(self, name: str) -> bool:
        """For what costs nothing, such as a problem with no instance."""
        return _preferences(name, self.count)[0] == self.index


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise Error(f"--shard cannot be {text}", hint=f"write I/N, such as 1/8, with 1 <= I <= N <= {MAX_SHARDS}")
    return Shard(int(found[1]), int(found[2]))


def in_shard(runs: Sequence[Run], shard: Shard) -> list[Run]:
    costs = {
        source.name: len(source.text) + _PROBLEM_COST * len({chosen.key for _, chosen in group})
        for source, group in by_instance(runs).items()
    }
    places = assign(costs, shard.count)

    def is_ours(run: Run) -> bool:
        if isinstance(run.chosen, Chosen):
            return places[run.chosen.source.name] == shard.index
        return shard.holds(run.problem.name)

    return list(filter(is_ours, runs))


def assign(costs: Mapping[str, int], count: int) -> dict[str, int]:
    """Rendezvous hashing with bounded loads: the costliest first, each to the shard it likes best that has room."""
    room = _SLACK * sum(costs.values()) / count
    loads = dict.fromkeys(range(1, count + 1), 0)
    places = {}
    for name, cost in sorted(costs.items(), key=lambda item: (-item[1], item[0])):
        liked = _preferences(name, count)
        places[name] = next((i for i in liked if loads[i] + cost <= room), None) or min(liked, key=loads.__getitem__)
        loads[places[name]] += cost
    return places


def _preferences(name: str, count: int) -> list[int]:
    draws = hashlib.shake_128(name.encode(errors="replace")).digest(8 * count)
    return sorted(range(1, count + 1), key=lambda index: draws[8 * index - 8 : 8 * index])
