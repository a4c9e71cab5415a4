"""The cost model: each engine counts what a schedule does, and fitted weights turn the counts into microseconds.

A term whose name ends in `_bound` is a resource that works at the same time as the others, so the slowest of them
sets the pace. The other terms add up. `tools/fit_cost_model.py` fits the weights to timings from `kgen tune`.
"""

from collections.abc import Callable, Mapping

from kgen.engines.draft import Draft
from kgen.engines.schedule import Candidate, Knobs
from kgen.engines.weights import WEIGHTS
from kgen.tables.targets import Target

CYCLES_PER_US = 1700
DEFAULT_SHARPNESS = 3.0  # the norm that joins the bounds: 1 would add them, infinity would take the largest
_THREADS_PER_SM = 2048
_BLOCKS_PER_SM = 32
_RESERVED_SHARED_BYTES = 1024


def estimate_us(weights: Mapping[str, float], terms: Mapping[str, float]) -> float:
    sharpness, added, bounds = weights.get("sharpness", DEFAULT_SHARPNESS), 0.0, 0.0
    for name, count in terms.items():
        if name.endswith("_bound"):
            bounds += (weights.get(name, 1.0) * count) ** sharpness
        else:
            added += weights.get(name, 1.0) * count
    return float(added + bounds ** (1 / sharpness))


def candidate(engine: str, knobs: Knobs, terms: Mapping[str, float], lower: Callable[[Draft], None]) -> Candidate:
    return Candidate(knobs, estimate_us(WEIGHTS.get(engine, {}), terms), lower, terms, engine)


def resident_blocks(target: Target, threads: int, shared_bytes: int, registers: int) -> int:
    reserved = _RESERVED_SHARED_BYTES if target.dialect == "cuda" else 0
    by_shared = (target.shared_bytes + reserved) // max(1, shared_bytes + reserved)
    return max(
        1, min(_BLOCKS_PER_SM, _THREADS_PER_SM // threads, target.sm_registers // (threads * registers), by_shared)
    )
