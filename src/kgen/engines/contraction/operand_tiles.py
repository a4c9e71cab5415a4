"""How one step's tile of an operand lies in shared memory, so that neither its stores nor its loads meet in a bank."""

import math
from dataclasses import dataclass

from kgen.engines.contraction.facts import Layout
from kgen.engines.contraction.grid import power_of_two
from kgen.engines.contraction.multipliers import WIDEST_READ, Multiplier
from kgen.engines.contraction.operands import can_copy
from kgen.normal.contraction import Operand
from kgen.symbolic import ceil_div, round_up
from kgen.tables.targets import Target

_BANK_CYCLE = 256  # bytes after which the banks repeat, on the chip that has the most


@dataclass(frozen=True)
class Placement:
    offset: str  # in bytes, as C over `row` and `k`
    bytes: int
    widest_store: int  # bytes
    row_run: int = 1  # a lane reads this many neighbouring rows at once, each for another instruction


@dataclass(frozen=True)
class OperandTile:
    k_major: bool  # as in global memory
    placement: Placement
    width: int  # elements in one load
    loads: int  # by each thread, for each step
    copied: bool  # by cp.async; otherwise through registers
    element_bytes: int
    registers: float  # that a thread's loads take while they are in flight
    turned: bool = False  # it is contiguous along k in global memory, and along its rows in shared memory

    @property
    def lies_along_k(self) -> bool:
        return self.k_major and not self.turned

    @property
    def bytes(self) -> int:
        return self.placement.bytes


def operand_tile(
    target: Target,
    multiplier: Multiplier,
    operand: Operand,
    layout: Layout,
    tile: tuple[int, int],  # rows and k
    warp_tile: tuple[int, int],
    threads: int,
) -> OperandTile:
    size, op = operand.dtype.bytes, multiplier.instruction
    fast, slow = reversed(tile) if layout.k_major else tile
    if op is None or target.has("ldmatrix"):
        placement = _padded(fast, slow, size, layout.k_major, op is not None)
    elif layout.k_major:
        placement = _in_planes(*tile, size)
    else:
        row_run = math.gcd(warp_tile[0] // op.m, WIDEST_READ // size)
        placement = _skewed(*tile, size, op.a.count * multiplier.repeats(warp_tile[1]), row_run, op.m)
    width = min(layout.width, fast & -fast, placement.widest_store // size)
    copied = target.has("cp_async") and can_copy(operand, width)
    loads, words = ceil_div(fast * slow, width * threads), width * size / 4
    # AMD's compiler keeps each load's address, and its place in each window, for the whole loop.
    kept = 1.5 + max((len(access.guards) for access in operand.loads.values()), default=0)
    each = 0.5 if copied else max(1.25, words) if target.dialect == "cuda" else max(1, words) + kept
    return OperandTile(
        layout.k_major, placement, width, loads, copied=copied, element_bytes=size, registers=loads * each
    )


def turned_tile(
    operand: Operand, layout: Layout, tile: tuple[int, int], threads: int, copied: bool
) -> OperandTile | None:
    """For FMA, which then holds one k of its rows at a time instead of four: about a tenth faster on large tiles.

    It is copied element by element, or goes through registers in vectors where there are registers to spare.
    """
    (rows, block_k), width = tile, 1 if copied else min(layout.width, 4)
    regular = all(x == power_of_two(x) for x in (rows, threads)) and block_k % 8 == 0
    if not (layout.k_major and regular and rows * block_k % (width * threads) == 0):
        return None
    if operand.dtype.bytes != 4 or operand.plain is None or operand.plain.guards:
        return None
    pitch, loads = 4 * rows + 16, rows * block_k // (width * threads)
    placement = Placement(f"k * {pitch} + row * 4", block_k * pitch, 4)
    held = 0 if width == 1 else loads * width
    return OperandTile(True, placement, width, loads, copied=width == 1, element_bytes=4, registers=held, turned=True)


def _padded(fast: int, slow: int, size: int, k_major: bool, fragments: bool) -> Placement:
    # Four lanes read a line's f64 elements side by side.
    pitch = round_up(fast * size, 16) + (16 if size < 4 or (k_major and not (fragments and size == 8)) else 32)
    return Placement(f"row * {pitch} + k * {size}" if k_major else f"k * {pitch} + row * {size}", slow * pitch, 32)


def _in_planes(rows: int, block_k: int, size: int) -> Placement:
    """Each 16 bytes of k have a plane of their own, so the 16 rows that an instruction reads fill the banks.

    Neighbouring lanes store one row to several planes, so each plane permutes its rows, in eights, differently.
    AMD's chips serve a 16-byte read to four lanes of an even plane and four of the next together; those two planes
    agree on which half of the eight a row is in.
    """
    per_plane, planes = WIDEST_READ // size, ceil_div(block_k * size, WIDEST_READ)
    plane = f"k / {per_plane}"
    permuted = f"(row ^ {plane} * {max(1, 8 // power_of_two(planes))} % 8)"
    offset = f"({plane} * {rows} + {permuted}) * {WIDEST_READ} + k % {per_plane} * {size}"
    return Placement(offset, planes * rows * WIDEST_READ, WIDEST_READ)


def _skewed(rows: int, block_k: int, size: int, k_run: int, row_run: int, op_rows: int) -> Placement:
    """Lines along the rows. Lanes that hold different runs of k find them as if their reads lay end to end."""
    skew = op_rows * row_run * size % _BANK_CYCLE
    offset = f"(k * {rows} + row) * {size}" + (f" + k / {k_run} * {skew}" if skew else "")
    return Placement(offset, block_k * rows * size + (block_k // k_run - 1) * skew, WIDEST_READ, row_run)
