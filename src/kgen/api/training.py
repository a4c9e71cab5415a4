"""The kernels that one kernel's forward and backward passes run, made when they are first needed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kgen.api.kernel import Kernel
from kgen.gradient.backward import sources
from kgen.gradient.saving import Saving, saving, worth_storing
from kgen.model.problem import keywords_of
from kgen.model.program import Program
from kgen.symbolic import Values
from kgen.tables.targets import DEFAULT_TARGET


class Pass(NamedTuple):
    """Says which kernel to run."""

    wanted: tuple[str, ...]  # the inputs that need gradients
    storing: tuple[bool, ...]  # for each product, whether its result is worth storing
    through: tuple[str, ...] = ()  # the outputs whose gradients a backward pass has; none for the forward pass


class Step:
    def __init__(self, program: Program) -> None:
        self.program, self._kernel, self._keywords = program, Kernel(program), frozenset(keywords_of(program))

    def run(self, arrays: Mapping[str, Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        """Keywords that only the other pass has, such as an output's stride, are left out."""
        outputs = self._kernel(**arrays, **{name: x for name, x in keywords.items() if name in self._keywords})
        return outputs if isinstance(outputs, tuple) else (outputs,)


class Training:
    def __init__(self, program: Program) -> None:
        self.program, self.sources = program, frozenset(sources(program))
        self.floats = tuple(tensor.name for tensor in program.outputs if tensor.dtype.is_float)
        self._savings: dict[Pass, Saving] = {}
        self._steps: dict[Pass, Step] = {}
        self._reaching: dict[tuple[str, ...], frozenset[str]] = {}

    def storing(self, sizes: Values) -> tuple[bool, ...]:
        """A tracer has no device to ask, and chips differ little in their ratio of arithmetic to memory."""
        return worth_storing(self.program, sizes, DEFAULT_TARGET)

    def reached(self, which: Pass) -> tuple[str, ...]:
        """The inputs whose gradients a backward pass gives."""
        if which.through not in self._reaching:
            self._reaching[which.through] = frozenset(sources(self.program, which.through))
        return tuple(name for name in which.wanted if name in self._reaching[which.through])

    def step(self, which: Pass) -> Step:
        if which not in self._steps:
            if (forward := which._replace(through=())) not in self._savings:
                self._savings[forward] = saving(self.program, which.wanted, which.storing)
            chosen = self._savings[forward]
            program = chosen.backward(self.reached(which), which.through) if which.through else chosen.forward
            self._steps[which] = Step(program)
        return self._steps[which]
