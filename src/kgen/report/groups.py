"""The page's two summaries: the ratio to the peer by class, and the compile time by family."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from kgen.report.reading import Row

_BANDS = ((3, "under 3 us"), (50, "3 to 50 us"), (float("inf"), "over 50 us"))  # by the floor


@dataclass(frozen=True)
class PeerClass:
    name: str
    peers: list[str]
    count: int
    ratio: float  # the geometric mean of the peer's time over kgen's
    least: float
    most: float


@dataclass(frozen=True)
class Family:
    name: str
    instances: int
    seconds: float
    slowest_s: float


def peer_classes(problems: Sequence[Row]) -> list[PeerClass]:
    """A problem that repeats another counts once."""
    classes: dict[tuple[str, int], list[Row]] = {}
    for problem in problems:
        if problem["status"] == "passed" and problem["time_us"] and problem["peer_us"] and not problem.get("same_as"):
            band = next(index for index, (limit, _) in enumerate(_BANDS) if (problem["floor_us"] or 0) < limit)
            classes.setdefault((problem["kind"] or "other", band), []).append(problem)
    result = []
    for (kind, band), members in sorted(classes.items()):
        ratios = [member["peer_us"] / member["time_us"] for member in members]
        peers = sorted({member["peer"] or "" for member in members})
        spread = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        result.append(PeerClass(f"{kind}, floor {_BANDS[band][1]}", peers, len(members), *spread))
    return result


def families(problems: Sequence[Row], instances: Sequence[Row]) -> list[Family]:
    """A family is a spec file. An instance that several use counts for the first."""
    owners = {
        run["instance"]: problem["source"].rpartition(":")[0]
        for problem in reversed(problems)
        for run in (problem, *problem["runs"])
    }
    seconds: dict[str, list[float]] = {}
    for instance in instances:
        if instance["compile_s"] is not None:
            seconds.setdefault(owners.get(instance["name"], ""), []).append(instance["compile_s"])
    found = (Family("/".join(PurePath(f).parts[-2:]), len(each), sum(each), max(each)) for f, each in seconds.items())
    return sorted(found, key=lambda family: -family.seconds)
