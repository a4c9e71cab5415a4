"""The cost model: each engine counts what a schedule does, and fitted weights turn the counts into microseconds.

A term whose name ends in `_bound` is a resource that works at the same time as the others, so the slowest of them
sets the pace. The other terms add up. `tools/fit_cost_model.py` fits the weights to timings from `kgen tune`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

from kgen.engines.draft import Draft
from kgen.engines.schedule import Candidate, Knobs
from kgen.engines.weights import WEIGHTS
from kgen.symbolic import Int
from kgen.tables.targets import Target

CYCLES_PER_US = 1700
L2_BYTES = 50e6
DEFAULT_SHARPNESS = 3.0  # the norm that joins the bounds: 1 would add them, infinity would take the largest
# By model, the terms that no timing has reached. They keep the engine's own guess; any other term needs a weight.
UNFITTED = {
    "direct_mma": ("combine", "combine_bytes", "combine_parts"),
    "reduce_across": ("cluster", "cluster_blocks", "cluster_pauses", "cluster_rereads"),
}
_RESERVED_SHARED_BYTES = 1024
_GROUP_SMS = 16
_Count = TypeVar("_Count", int, Int)


def estimate_us(weights: Mapping[str, float], terms: Mapping[str, float]) -> float:
    sharpness, added, bounds = weights["sharpness"], 0.0, 0.0
    for name, count in terms.items():
        if name.endswith("_bound"):
            bounds += (weights[name] * count) ** sharpness
        else:
            added += weights[name] * count
    return float(added + bounds ** (1 / sharpness))


def candidate(model: str, knobs: Knobs, terms: Mapping[str, float], lower: Callable[[Draft], None]) -> Candidate:
    weights = _weights(model)
    if unknown := terms.keys() - weights.keys():
        raise LookupError(
            f"{model} has no weight for {', '.join(sorted(unknown))}: list it in UNFITTED, and then fit it"
        )
    return Candidate(knobs, estimate_us(weights, terms), lower, terms, model)


def guess(model: str, knobs: Knobs, terms: Mapping[str, float], lower: Callable[[Draft], None]) -> Candidate:
    """For an engine that may never have been fitted. Its terms count as they are until it is."""
    if model in WEIGHTS:
        return candidate(model, knobs, terms, lower)
    weights = {"sharpness": DEFAULT_SHARPNESS, **dict.fromkeys(terms, 1.0)}
    return Candidate(knobs, estimate_us(weights, terms), lower, terms, model)


@functools.cache
def _weights(model: str) -> Mapping[str, float]:
    return {"sharpness": DEFAULT_SHARPNESS, **dict.fromkeys(UNFITTED.get(model, ()), 1.0), **WEIGHTS.get(model, {})}


def room_of(target: Target, resident: int) -> int:
    """The shared memory of each of so many blocks on an SM."""
    return (target.shared_bytes + _RESERVED_SHARED_BYTES) // resident - _RESERVED_SHARED_BYTES


def clustered_sms(count: _Count) -> _Count:
    """A cluster lies within one group of SMs, and those of more than 2 blocks leave some of each group idle."""
    return count * 10 // 11


def usable_sms(target: Target, cluster: int) -> int:
    return target.sm_count if cluster <= 2 else clustered_sms(target.sm_count)


def resident_clusters(target: Target, cluster: int, resident: int) -> int:
    """How many the chip is sure to run at once. Its groups of SMs differ from card to card."""
    groups, rest = divmod(usable_sms(target, cluster), _GROUP_SMS)
    return groups * (_GROUP_SMS * resident // cluster) + rest * resident // cluster


def resident_blocks(target: Target, threads: int, shared_bytes: int, registers: int) -> int:
    reserved = _RESERVED_SHARED_BYTES if target.dialect == "cuda" else 0
    by_shared = (target.shared_bytes + reserved) // max(1, shared_bytes + reserved)
    by_registers = target.sm_registers // (threads * registers)
    return max(1, min(target.sm_blocks, target.sm_threads // threads, by_registers, by_shared))
