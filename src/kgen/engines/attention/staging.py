"""What the portable kernels share: warps that multiply units of 16 by 16 out of shared memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.engines import cost
from kgen.engines.attention.facts import Facts
from kgen.engines.attention.loads import Load
from kgen.engines.attention.writing import Writer
from kgen.engines.draft import KernelCode
from kgen.normal.attention import Scored
from kgen.normal.loops import Loop, extent_of
from kgen.symbolic import Int, ceil_div, lift, round_up
from kgen.tables.dtypes import DType
from kgen.tables.matrix import MatrixInstruction

KNOBS = {"tile": 2, "channels": 2, "warps": 1, "stages": 1, "split": 1}
UNIT = 16  # a warp multiplies this many rows by this many columns at a time
SIDES = (16, 32, 64, 128)
LATENCY_US = 0.3  # that a load leaves a block idle
_PADDING_BYTES = 16  # after each line in shared memory, which spreads a column over the banks
_MOST_SUM_REGISTERS = 160

Places = dict[str, tuple[int, int]]  # each tile's start and pitch


@dataclass(frozen=True)
class Multiplier:
    dtype: DType  # that is multiplied
    op: MatrixInstruction | None  # None: FMA
    held: DType  # of k or v in shared memory. fp8 is copied there as it is, and widened on its way out.
    call: str = ""


@dataclass(frozen=True, kw_only=True)
class StagedCode(KernelCode):
    tile: tuple[int, int]
    head: tuple[int, int]
    warps: tuple[int, int]
    stages: int
    chunked: bool
    places: Places
    stage_bytes: int
    tile_lines: list[str]
    loads: list[Load]
    score: Multiplier
    mix: Multiplier


@dataclass(frozen=True)
class Staged(ABC):
    facts: Facts
    copies: bool  # k and v go to shared memory without passing through registers
    rows: int
    keys: int
    warps: int
    head: tuple[int, int]  # the channels of k, and of v, that are held at once
    stages: int

    @property
    @abstractmethod
    def chunked(self) -> bool:
        """Whether the scores are summed over parts of a head in turn."""

    @property
    @abstractmethod
    def sum_registers(self) -> int: ...

    @property
    @abstractmethod
    def layout(self) -> tuple[Places, int, int]:
        """With the bytes of a stage, and all bytes."""

    @property
    def threads(self) -> int:
        return self.warps * self.facts.target.lanes

    @property
    def grid(self) -> tuple[int, int]:
        """Of warps, down and across."""
        down = min(self.rows // UNIT, 2 if self.warps < 8 else 4, self.warps)
        return down, self.warps // down

    @property
    def resident(self) -> int:
        registers = min(self.facts.target.thread_registers, round_up(self.sum_registers + 88, 8))
        return cost.resident_blocks(self.facts.target, self.threads, self.layout[2], registers)

    @property
    def is_on_menu(self) -> bool:
        return self.rows in SIDES and self.keys in SIDES and self.warps in (1, 2, 4, 8)

    def refusal(self) -> str | None:
        room = self.facts.target.shared_bytes
        if not self.is_on_menu:
            return "its tile's sides are 16, 32, 64 or 128, and it has 1, 2, 4 or 8 warps"
        if any(side % UNIT for side in self.head) or (self.chunked and self.stages > 1):
            return "its channels are multiples of 16, and more than one stage needs all those of k"
        if self.sum_registers > _MOST_SUM_REGISTERS:
            return "its sums do not fit the registers"
        if self.layout[2] > room:
            return f"it needs {self.layout[2]} bytes of shared memory, and there are {room}"
        return None

    def registers_for(self, widths: Iterable[int], accumulator: DType) -> int:
        units = sum(ceil_div(side // UNIT, self.grid[1]) for side in widths)
        return units * self.rows // self.grid[0] * UNIT // self.facts.target.lanes * accumulator.bytes // 4

    def laid_out(self, tiles: Mapping[str, tuple[int, int]]) -> tuple[Places, int, int]:
        """Each tile has some lines of some bytes. Those from k on are a stage."""
        places, end = {}, 0
        for name, (lines, line_bytes) in tiles.items():
            places[name] = end, line_bytes + _PADDING_BYTES
            end += lines * places[name][1]
        stage_bytes = end - places["k"][0]
        return places, stage_bytes, end + (self.stages - 1) * stage_bytes

    def multiply_us(self, product: Multiplier, channels: int) -> float:
        """An SM's time for one step's."""
        target = self.facts.target
        rate = 0.4 * target.fma_flops_per_us * 4 / product.dtype.bytes
        rate = 0.6 * target.tensor_flops_per_us if product.op and product.dtype.bits == 16 else rate
        return 2 * self.rows * self.keys * channels * target.sm_count / rate

    def bounds(self, blocks: int, steps: float, work_us: float, waits_us: float, loaded: int) -> dict[str, float]:
        """Each step takes an SM `work_us`, and loads so many elements, which takes `waits_us` to begin."""
        target = self.facts.target
        per_sm = ceil_div(blocks, target.sm_count)
        # A block's own time for a step, in which it waits for barriers, and for loads that it began too late.
        alone_us = work_us * (0.65 + 1.7 / self.warps) + 0.07
        loading_us = waits_us + loaded * target.sm_count / target.bytes_per_us
        step_us = max(alone_us, (alone_us + loading_us) / self.stages)
        return {
            "memory_bound": 1.08 * self.facts.moved_us(min(blocks, target.sm_count)),
            "work_bound": per_sm * steps * work_us,
            "latency_bound": ceil_div(per_sm, self.resident) * (steps * step_us + LATENCY_US),
        }


def tile_of(writer: Writer[Scored], staged: Staged, parts: int, chunks: Int, chunk: str) -> tuple[Indices, str]:
    """The index `block`, and what makes a `tile` of it once it is split. `chunk` spells the tile's last member."""
    m_tiles = ceil_div(extent_of(writer.form.m), staged.rows)
    loops = tuple(map(Loop, (lift(parts), extent_of(writer.form.batch), chunks, m_tiles)))
    indices = writer.indices(block=loops)
    part, batch, e, m = map(indices.name, loops)
    if staged.facts.kept[-1] > staged.facts.kept[0]:
        m = f"({writer.params.count('m_tiles', m_tiles)} - 1 - {m})"  # the longest rows first
    return indices, f"const Tile tile = {{{part}, {batch}, {m} * BM, {chunk.format(e)}}};"
