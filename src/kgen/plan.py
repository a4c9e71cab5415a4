"""What lowering produces: an instance for each region, and a plan that launches them for any sizes that it accepts."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.model.program import Program
from kgen.symbolic import ONE, ZERO, Int, Values, var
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

    def placed(self, places: Mapping[str, Int], defined: Mapping[str, Int] | None = None) -> "Plan":
        """With some buffers at these offsets in the workspace, and some variables spelled out."""
        known = {misalignment(name).name: ZERO for name in places} | dict(defined or {})
        return self.moved({name: Pointer(WORKSPACE, offset) for name, offset in places.items()}, known)

    def moved(self, places: Mapping[str, Pointer], known: Mapping[str, Int]) -> "Plan":
        """With some buffers as parts of others, and some variables spelled out."""

        def spelled(values: tuple[Int, ...]) -> tuple[Int, ...]:
            return tuple(value.substitute(known) for value in values)

        def moved(pointer: Pointer) -> Pointer:
            offset = pointer.offset_bytes.substitute(known)
            if pointer.buffer not in places:
                return Pointer(pointer.buffer, offset)
            place = places[pointer.buffer]
            return Pointer(place.buffer, place.offset_bytes.substitute(known) + offset)

        def field(old: Field) -> Field:
            match old.value:
                case Int():
                    return replace(old, value=old.value.substitute(known))
                case Pointer():
                    return replace(old, value=moved(old.value))
                case TensorMap():
                    extents, strides = spelled(old.value.extents), spelled(old.value.strides_bytes)
                    new = replace(old.value, base=moved(old.value.base), extents=extents, strides_bytes=strides)
                    return replace(old, value=new)
            return old

        if not known:
            return self
        launches = (
            replace(x, fields=tuple(map(field, x.fields)), blocks=x.blocks.substitute(known)) for x in self.launches
        )
        conditions = dict.fromkeys(condition.substitute(known) for condition in self.conditions)
        workspace_bytes = self.workspace_bytes.substitute(known)
        return Plan(tuple(launches), workspace_bytes, tuple(x for x in conditions if x != ONE), self.tilings)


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
class Region:
    """The part of a kernel that one instance computes. To its program, temporaries are tensors like any other."""

    shape: str
    program: Program


@dataclass(frozen=True)
class Part:
    """The way that was chosen to compute a region."""

    region: Region
    instance: Instance
    plan: Plan
    schedule: str  # as a `schedule` line would say it
    estimate_us: float

    @property
    def alone(self) -> "Choice":
        """For the region's program, as if it were a whole kernel."""
        return Choice((self,), self.schedule, (), self.plan.workspace_bytes)


def scratch_name(part: int) -> str:
    """Of what a part's own plan calls the workspace."""
    return f"<scratch {part}>"


@dataclass(frozen=True)
class Choice:
    """The way that was chosen to compute a problem: parts that run in turn."""

    parts: tuple[Part, ...]
    schedule: str
    places: tuple[tuple[str, Int], ...]  # where each temporary, and each part's scratch, starts in the workspace
    workspace_bytes: Int

    @property
    def instance(self) -> Instance:
        """That of the part that should take longest."""
        return max(self.parts, key=lambda part: part.estimate_us).instance

    @property
    def instances(self) -> tuple[Instance, ...]:
        return tuple(dict.fromkeys(part.instance for part in self.parts))

    @property
    def estimate_us(self) -> float:
        return sum(part.estimate_us for part in self.parts)

    @cached_property
    def plans(self) -> tuple[Plan, ...]:
        """Each part's, in terms of the kernel's tensors and the one workspace."""
        places = dict(self.places)
        if len(self.parts) == 1:
            return (self.parts[0].plan,)
        return tuple(
            part.plan.placed({**places, WORKSPACE: places.get(scratch_name(at), ZERO)})
            for at, part in enumerate(self.parts)
        )

    @property
    def launches(self) -> list[tuple[Instance, Launch]]:
        return [(part.instance, x) for part, plan in zip(self.parts, self.plans, strict=True) for x in plan.launches]

    @cached_property
    def plan(self) -> Plan:
        """Of all parts together. A dimension's tiling is that of the slowest part that cuts it up."""
        tilings: list[Tiling] = []
        for part in sorted(self.parts, key=lambda part: -part.estimate_us):
            taken = {dim for tiling in tilings for dim in tiling.dims}
            tilings += [tiling for tiling in part.plan.tilings if not taken & set(tiling.dims)]
        conditions = dict.fromkeys(condition for plan in self.plans for condition in plan.conditions)
        launches = tuple(launch for _, launch in self.launches)
        return Plan(launches, self.workspace_bytes, tuple(conditions), tuple(tilings))


def plan_values(sizes: Values, sm_count: int, addresses: Values) -> dict[str, int]:
    """Every variable that a plan may use."""
    low_bits = {misalignment(tensor).name: address % 16 for tensor, address in addresses.items()}
    return {**sizes, SM_COUNT.name: sm_count, **low_bits}
