"""The GPUs that kgen generates for."""

from dataclasses import dataclass
from typing import Literal

from kgen.errors import Error


@dataclass(frozen=True)
class Target:
    name: str
    dialect: Literal["cuda", "hip"]
    families: tuple[str, ...]  # other names that `schedule ... on` knows it by
    lanes: int
    shared_bytes: int  # the most that one block may have
    features: frozenset[str]
    # A typical card's figures, for the cost model and the floor.
    sm_count: int
    bytes_per_us: float
    fma_flops_per_us: float  # f32
    tensor_flops_per_us: float  # 16-bit operands

    def has(self, feature: str) -> bool:
        return feature in self.features

    def is_called(self, name: str) -> bool:
        return name == self.name or name in self.families


_AMPERE = frozenset({"cp_async", "ldmatrix"})
_HOPPER = _AMPERE | {"fp8_convert", "cluster", "dependent_launch", "tma", "wgmma"}

_ROWS = (
    Target("sm_80", "cuda", ("nvidia",), 32, 166912, _AMPERE, 108, 1.8e6, 19e6, 280e6),
    Target("sm_90a", "cuda", ("nvidia",), 32, 232448, _HOPPER, 132, 3.0e6, 60e6, 800e6),
)
TARGETS = {row.name: row for row in _ROWS}
DEFAULT_TARGET = TARGETS["sm_90a"]


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"unknown target {name!r}", hint=f"the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
