"""The figures that `kgen bench` ends with."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

NO_PEER = "timed with no peer: "  # how the `reason` of such a problem begins
_LOSERS_SHOWN = 10


@dataclass(frozen=True)
class Race:
    problem: str
    repeat: int
    time_us: float
    peer_us: float
    is_distinct: bool

    @property
    def ratio(self) -> float:
        return self.peer_us / self.time_us


def races_by_peer(problems: Sequence[dict[str, Any]]) -> dict[str, list[Race]]:
    """For each kind of peer, the problems that passed, each against the fastest peer of that kind."""
    races: dict[str, list[Race]] = {}
    for row in problems:
        if row["status"] != "passed" or not row["peers"]:
            continue
        fastest = {peer["role"]: peer for peer in sorted(row["peers"], key=lambda peer: -peer["time_us"])}
        if row["peer"] in ("cuBLASLt", "cuDNN"):
            fastest.setdefault("bare", fastest["whole"])  # with no post-ops, the whole is the bare product
        for role, peer in sorted(fastest.items(), reverse=True):
            race = Race(row["name"], row["repeat"], row["time_us"], peer["time_us"], row["same_as"] is None)
            races.setdefault(peer["name"] + (", bare product" if role == "bare" else ""), []).append(race)
    return races


def summary(problems: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Ratios are the peer's time over kgen's. Equal problems count once, except in the total weighted by `repeat`."""
    result = {}
    for peer, races in races_by_peer(problems).items():
        distinct = sorted((race for race in races if race.is_distinct), key=lambda race: race.ratio)
        result[peer] = {
            "problems": len(distinct),
            "geometric_mean": statistics.geometric_mean(race.ratio for race in distinct),
            "median": statistics.median(race.ratio for race in distinct),
            "weighted": sum(x.peer_us * x.repeat for x in races) / sum(x.time_us * x.repeat for x in races),
            "slower": {race.problem: race.ratio for race in distinct if race.ratio < 1},
        }
    return result


def describe_refusals(problems: Sequence[dict[str, Any]]) -> Iterator[str]:
    distinct = [row for row in problems if not row.get("same_as")]
    causes = Counter(x for row in distinct for x in {(y["way"], y["error"]) for y in row.get("refusals", ())})
    for (way, error), count in causes.most_common():
        yield f"{way} was passed over on {count} of {len(distinct)} problems: {error}"


def describe(figures: dict[str, dict[str, Any]]) -> Iterator[str]:
    if figures:
        yield "peer time / kgen time    problems  geomean  median  weighted  kgen slower"
    for peer, row in figures.items():
        ratios = f"{row['geometric_mean']:>9.2f}{row['median']:>8.2f}{row['weighted']:>10.2f}"
        yield f"{peer:<24}{row['problems']:>9}{ratios}{len(row['slower']):>13}"
    for peer, row in figures.items():
        if row["slower"] and peer != "copy" and not peer.endswith("bare product"):
            yield f"furthest behind {peer}:"
            yield from (f"  {ratio:.2f}  {name}" for name, ratio in list(row["slower"].items())[:_LOSERS_SHOWN])
