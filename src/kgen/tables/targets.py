"""The GPUs that kgen generates for."""

from dataclasses import dataclass, replace
from typing import Any, Literal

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
    # The most that an SM holds at once.
    sm_threads: int = 2048
    sm_blocks: int = 32
    # The dtypes, by name, whose matrix instructions take a subnormal operand or sum as zero.
    flushed_operands: frozenset[str] = frozenset()
    twin_of: str | None = None  # the target whose instructions and shared memory it has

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
        return name in (self.name, self.twin_of, *self.families)


_AMPERE = frozenset({"cp_async", "ldmatrix"})
_ADA = _AMPERE | {"fp8_convert"}
_BLACKWELL = _ADA | {"cluster", "dependent_launch"}
_HOPPER = _BLACKWELL | {"tma", "wgmma"}
_NVIDIA, _CDNA, _RDNA = ("nvidia",), ("amd", "cdna"), ("amd", "rdna")
# MIOpen's manual, "MI200 MFMA behavior specifics". Those for f32 and f64 keep subnormals.
_MI200_FLUSHES = frozenset({"f16", "bf16"})

_ROWS = (
    Target("sm_80", "cuda", _NVIDIA, 32, 166912, _AMPERE, 108, 1.8e6, 19e6, 280e6),  # A100
    Target("sm_86", "cuda", _NVIDIA, 32, 101376, _AMPERE, 84, 0.7e6, 37e6, 150e6, 1536, 16),  # A40
    Target("sm_89", "cuda", _NVIDIA, 32, 101376, _ADA, 142, 0.86e6, 91e6, 362e6, 1536, 24),  # L40S
    Target("sm_90a", "cuda", _NVIDIA, 32, 232448, _HOPPER, 132, 3.0e6, 60e6, 800e6),  # H100
    Target("sm_100", "cuda", _NVIDIA, 32, 232448, _BLACKWELL, 148, 7.7e6, 75e6, 2250e6),  # B200
    Target("sm_120", "cuda", _NVIDIA, 32, 101376, _BLACKWELL, 170, 1.8e6, 105e6, 210e6, 1536, 24),  # RTX 5090
    # MI210
    Target("gfx90a", "hip", _CDNA, 64, 65536, frozenset(), 104, 1.6e6, 23e6, 181e6, flushed_operands=_MI200_FLUSHES),
    Target("gfx942", "hip", _CDNA, 64, 65536, frozenset({"fnuz_convert"}), 304, 5.3e6, 163e6, 1307e6),  # MI300X
    Target("gfx950", "hip", _CDNA, 64, 163840, frozenset({"fp8_convert"}), 256, 8.0e6, 157e6, 2500e6),  # MI355X
    # HIP counts RDNA's pairs of compute units, since a block runs on a pair.
    Target("gfx1100", "hip", _RDNA, 32, 65536, frozenset(), 48, 0.96e6, 61e6, 123e6),  # RX 7900 XTX
    Target("gfx1201", "hip", _RDNA, 32, 65536, frozenset({"fp8_convert"}), 32, 0.64e6, 49e6, 195e6),  # RX 9070 XT
)


def _twin(name: str, of: str, sm_count: int, rates: tuple[float, float, float], **limits: Any) -> Target:
    """`rates` are a microsecond's bytes, f32 flops and tensor flops."""
    (row,) = (row for row in _ROWS if row.name == of)
    row = replace(row, bytes_per_us=rates[0], fma_flops_per_us=rates[1], tensor_flops_per_us=rates[2])
    return replace(row, name=name, twin_of=of, sm_count=sm_count, **limits)


_TWINS = (
    _twin("sm_87", "sm_80", 16, (0.2e6, 5.3e6, 43e6), sm_threads=1536, sm_blocks=16),  # Jetson AGX Orin
    _twin("sm_103", "sm_100", 148, (7.7e6, 75e6, 2250e6)),  # B300
    _twin("sm_110", "sm_100", 20, (0.27e6, 8e6, 258e6), sm_threads=1536, sm_blocks=24),  # Jetson Thor
    _twin("sm_121", "sm_120", 48, (0.27e6, 31e6, 125e6)),  # DGX Spark
    _twin("gfx1101", "gfx1100", 30, (0.62e6, 37e6, 75e6)),  # RX 7800 XT
    _twin("gfx1151", "gfx1100", 20, (0.26e6, 30e6, 59e6)),  # Radeon 8060S
    _twin("gfx1200", "gfx1201", 16, (0.32e6, 26e6, 103e6)),  # RX 9060 XT
)
# A cubin runs on the later minor versions of its major one, Jetsons apart. AMD's code objects are for one chip.
RUNS_BINARIES_OF = {"sm_103": "sm_100", "sm_121": "sm_120"}
TARGETS = {row.name: row for row in (*_ROWS, *_TWINS)}
DEFAULT_TARGET = TARGETS["sm_90a"]


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"unknown target {name!r}", hint=f"the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
