"""What lowering produces: an instance (source text) and a plan (how to launch it, for any sizes that it accepts)."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from kgen.symbolic import Int, Values, var
from kgen.tables.dtypes import DType
from kgen.tables.matrix import Instruction
from kgen.tables.targets import Target

# Besides a problem's sizes, a plan's expressions use these variables.
SM_COUNT = var("device.sm_count")
WORKSPACE = "<workspace>"  # a buffer beside the tensors; it may hold anything when a plan starts
WORKSPACE_ALIGNMENT = 256


def misalignment(tensor: str) -> Int:
    """The tensor's address modulo 16."""
    return var(f"&{tensor}")


@dataclass(frozen=True)
class Pointer:
    buffer: str  # a tensor's name, or WORKSPACE
    offset_bytes: Int


@dataclass(frozen=True)
class ScalarArgument:
    name: str
    dtype: DType


@dataclass(frozen=True)
class Im2col:
    """The corners of the box that a filter's first tap moves in, fastest axis first, and its steps."""

    lower: tuple[Int, ...]
    upper: tuple[Int, ...]
    steps: tuple[Int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Axes are fastest first; the first has no stride. An im2col box is (channels, pixels)."""

    base: Pointer
    dtype: DType
    extents: tuple[Int, ...]
    strides_bytes: tuple[Int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    im2col: Im2col | None = None


@dataclass(frozen=True)
class Field:
    """A member of the `Params` struct that is a kernel's one argument."""

    name: str
    c_type: str
    bytes: int
    value: Int | Pointer | ScalarArgument | TensorMap

    @property
    def alignment(self) -> int:
        return min(self.bytes, 64)


@dataclass(frozen=True)
class Launch:
    entry: str
    fields: tuple[Field, ...]  # the most aligned first, so that there is no padding between them
    blocks: Int  # the grid has one axis; no launch if it is 0
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@dataclass(frozen=True)
class Tiling:
    """How a schedule cuts up the product of some dimensions, so that validation can find its edges."""

    dims: tuple[str, ...]  # the kernel's own names, slowest first
    tile: int
    many: int  # an extent at which the kernel's loop over this axis wraps around, on a chip of 4 SMs
    summed: bool = False


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    workspace_bytes: Int
    conditions: tuple[Int, ...]
    tilings: tuple[Tiling, ...]

    def accepts(self, values: Values) -> bool:
        return all(condition(values) for condition in self.conditions)


@dataclass(frozen=True)
class Instance:
    """One source file. `body` is the same for the GPU and the emulator; only the wrappers in front of it differ."""

    label: str
    engine: str
    target: Target
    body: str
    instructions: tuple[tuple[str, Instruction], ...] = ()  # matrix instructions, by the name that the body calls

    @cached_property
    def name(self) -> str:
        content = "\n".join([self.target.name, self.body, repr(self.instructions)])
        return f"{self.label}_{hashlib.sha256(content.encode()).hexdigest()[:10]}"


@dataclass(frozen=True)
class Choice:
    """The way that was chosen to compute a problem."""

    instance: Instance
    plan: Plan
    schedule: str  # as a `schedule` line would say it
    estimate_us: float


def plan_values(sizes: Values, sm_count: int, addresses: Values) -> dict[str, int]:
    """Every variable that a plan may use."""
    low_bits = {misalignment(tensor).name: address % 16 for tensor, address in addresses.items()}
    return {**sizes, SM_COUNT.name: sm_count, **low_bits}
