"""An instance and its plan while they are being lowered.

For each kernel, an engine takes `params`, makes its `KernelCode`, which asks those for what it reads, and calls
`launch`. It may look at the problem's values, but must `assume` or `require` all that the code then relies on.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from kgen.emit.params import Params
from kgen.emit.templates import render
from kgen.errors import Unsupported
from kgen.normal.loops import Access
from kgen.plan import (
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Instance,
    Launch,
    Plan,
    Pointer,
    Tiling,
    misalignment,
)
from kgen.symbolic import ONE, ZERO, Int, Values, round_up
from kgen.tables.matrix import Instruction
from kgen.tables.targets import Target

# The most that an `int` may count to on the device; the rest of its range is left for the overhang of a last tile.
INDEX_LIMIT = (1 << 31) - (1 << 20)


def _hint(condition: Int) -> str | None:
    if condition.op != "<=" or condition.args[1].value != INDEX_LIMIT:
        return None
    return "a product's batch, rows, columns and summed length must each be under 2^31, as must a launch's blocks"


@dataclass(frozen=True, kw_only=True)
class KernelCode:
    """All that a kernel's template is told, besides `name`, `launch` and `target`. Each template has a subclass."""

    template: ClassVar[str]  # it extends `kernel.j2`
    resident_blocks: int = 1  # that an SM must have the registers for


class Draft:
    def __init__(self, target: Target, values: Values, wide: bool = False) -> None:
        self.target, self.values = target, values
        self._wide = wide
        self._temporaries: dict[str, Int] = {}
        self._defined: dict[str, Int] = {}
        self.label = ""  # starts the instance's name
        self.tilings: list[Tiling] = []
        self._conditions: dict[Int, None] = {}
        self._workspace_bytes = ZERO
        self._launches: list[Launch] = []
        self._texts: list[str] = []
        self._instructions: dict[Instruction, str] = {}

    def assume(self, conditions: Iterable[Int]) -> bool:
        """Whether all the conditions hold. If so, the plan accepts only problems for which they do."""
        conditions = list(conditions)
        if not all(condition(self.values) for condition in conditions):
            return False
        self._conditions |= dict.fromkeys(condition for condition in conditions if condition != ONE)
        return True

    def require(self, conditions: Iterable[Int]) -> None:
        for condition in conditions:
            if not self.assume([condition]):
                raise Unsupported(f"the schedule needs {condition}", hint=_hint(condition))

    def params(self, accesses: Iterable[Access]) -> Params:
        """The parameters of a kernel with these accesses: offsets have 32 bits unless a buffer needs more."""
        spans = (x.span for access in accesses for x in access.nested)
        return Params(wide=self._wide or not self.assume(span.at_most(INDEX_LIMIT) for span in spans))

    def scratch(self, size_bytes: Int) -> Pointer:
        pointer = Pointer(WORKSPACE, self._workspace_bytes)
        self._workspace_bytes += round_up(size_bytes, WORKSPACE_ALIGNMENT)
        return pointer

    def temporary(self, tensor: str, size_bytes: Int) -> None:
        """Keep a tensor that the caller does not know of in the workspace."""
        self._temporaries[tensor] = self.scratch(size_bytes).offset_bytes
        self.define(misalignment(tensor).name, ZERO)

    def define(self, name: str, value: Int) -> None:
        """Add a variable that the caller does not know of. The plan has the value in its place."""
        self._defined[name] = value
        self.values = {**self.values, name: value(self.values)}

    def instruction(self, name: str, instruction: Instruction) -> str:
        """The name of the wrapper that issues a matrix instruction."""
        return self._instructions.setdefault(instruction, name + (str(len(self._instructions) or "")))

    def launch(
        self,
        name: str,
        code: KernelCode,
        params: Params,
        *,
        blocks: Int,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
    ) -> None:
        """Add a kernel to run after those before it. `params` holds all that making the code has asked for."""
        self.require([blocks.at_most(min(INDEX_LIMIT, self.target.most_blocks(threads)))])
        if any(launch.entry == f"kgen_{name}" for launch in self._launches):
            name = f"{name}_{len(self._launches)}"
        launch = Launch(f"kgen_{name}", params.fields, blocks, threads, shared_bytes, cluster)
        self._launches.append(launch)
        self._texts.append(render(code.template, name=name, launch=launch, target=self.target, **vars(code)))

    def repeat(self, turns: Iterable[tuple[Mapping[str, Int], Mapping[str, Pointer]]]) -> None:
        """Make the launches so far once for each turn, which has its own values for some variables and buffers."""
        plan = Plan(tuple(self._launches), ZERO, tuple(self._conditions), ())
        self._launches, self._conditions = [], {}
        for known, places in turns:
            own = plan.moved(places, known)
            self._launches += own.launches
            self.require(own.conditions)

    def finish(self, engine: str) -> tuple[Instance, Plan]:
        wrappers = tuple((name, instruction) for instruction, name in self._instructions.items())
        instance = Instance(self.label, engine, self.target, "\n".join(self._texts), wrappers)
        plan = Plan(tuple(self._launches), self._workspace_bytes, tuple(self._conditions), tuple(self.tilings))
        return instance, plan.placed(self._temporaries, self._defined)
