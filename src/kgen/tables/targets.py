"""The GPUs that kgen generates for."""

from dataclasses import dataclass
from typing import Literal

from kgen.errors import Error
from kgen.tables.dtypes import BF16, DType

MAX_CLUSTER = 8  # the most blocks in a cluster that is portable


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

    @property
    def thread_registers(self) -> int:
        """The most that a thread may have. CDNA's matrix instructions have as many again for their sums."""
        return 512 if self.is_called("cdna") else 255

    @property
    def sm_registers(self) -> int:
        return 65536 if self.dialect == "cuda" else 131072

    def most_blocks(self, threads: int) -> int:
        """In one launch. HIP counts a grid's threads, not its blocks, in 32 bits."""
        return (1 << 31) - 1 if self.dialect == "cuda" else ((1 << 32) - 1) // threads

    def has(self, feature: str) -> bool:
        return feature in self.features

    def converts(self, dtype: DType) -> bool:
        """Whether instructions convert between f32 and this narrower float. If not, integer arithmetic does."""
        if dtype.bits == 8:
            return self.has("fnuz_convert" if dtype.unsigned_zero else "fp8_convert")
        return dtype != BF16 or self.dialect == "cuda"

    def is_called(self, name: str) -> bool:
        return name == self.name or name in self.families


_AMPERE = frozenset({"cp_async", "ldmatrix"})
_ADA = _AMPERE | {"fp8_convert"}
_BLACKWELL = _ADA | {"cluster", "dependent_launch"}
_HOPPER = _BLACKWELL | {"tma", "wgmma"}
_NVIDIA, _CDNA, _RDNA = ("nvidia",), ("amd", "cdna"), ("amd", "rdna")

_ROWS = (
    Target("sm_80", "cuda", _NVIDIA, 32, 166912, _AMPERE, 108, 1.8e6, 19e6, 280e6),  # A100
    Target("sm_86", "cuda", _NVIDIA, 32, 101376, _AMPERE, 84, 0.7e6, 37e6, 150e6),  # A40
    Target("sm_89", "cuda", _NVIDIA, 32, 101376, _ADA, 142, 0.86e6, 91e6, 362e6),  # L40S
    Target("sm_90a", "cuda", _NVIDIA, 32, 232448, _HOPPER, 132, 3.0e6, 60e6, 800e6),  # H100
    Target("sm_100", "cuda", _NVIDIA, 32, 232448, _BLACKWELL, 148, 7.7e6, 75e6, 2250e6),  # B200
    Target("sm_120", "cuda", _NVIDIA, 32, 101376, _BLACKWELL, 170, 1.8e6, 105e6, 210e6),  # RTX 5090
    Target("gfx90a", "hip", _CDNA, 64, 65536, frozenset(), 104, 1.6e6, 23e6, 181e6),  # MI210
    Target("gfx942", "hip", _CDNA, 64, 65536, frozenset({"fnuz_convert"}), 304, 5.3e6, 163e6, 1307e6),  # MI300X
    Target("gfx950", "hip", _CDNA, 64, 163840, frozenset({"fp8_convert"}), 256, 8.0e6, 157e6, 2500e6),  # MI355X
    # HIP counts RDNA's pairs of compute units, since a block runs on a pair.
    Target("gfx1100", "hip", _RDNA, 32, 65536, frozenset(), 48, 0.96e6, 61e6, 123e6),  # RX 7900 XTX
    Target("gfx1201", "hip", _RDNA, 32, 65536, frozenset({"fp8_convert"}), 32, 0.64e6, 49e6, 195e6),  # RX 9070 XT
)
TARGETS = {row.name: row for row in _ROWS}
DEFAULT_TARGET = TARGETS["sm_90a"]


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"unknown target {name!r}", hint=f"the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
