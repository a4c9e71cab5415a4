"""Checks `schedule` lines, and expands them into the sets of knobs that they pin."""

import functools
import itertools
import math

from kgen.engines.schedule import AUTO, COMMON_KNOBS, SEARCH_KNOBS, YES_NO, KnobKind, Knobs
from kgen.engines.shapes import SHAPES
from kgen.errors import Error, suggest
from kgen.model import syntax
from kgen.model.syntax import format_knob
from kgen.tables.targets import TARGETS, Target

MAX_ALTERNATIVES = 10_000
MAX_KNOB_VALUE = 1 << 20


def pinned(kernel: syntax.Kernel, target: Target) -> list[Knobs]:
    """One set of pins for each instance that the kernel asks for on this target; an empty one if it asks for none."""
    lines = [line for line in kernel.schedules if not line.targets or any(map(target.is_called, line.targets))]
    return [
        {knob.name: value for knob, value in zip(line.knobs, values, strict=True) if value != AUTO}
        for line in lines
        for values in itertools.product(*(knob.options for knob in line.knobs))
    ] or [{}]


def check_schedule(line: syntax.Schedule) -> None:
    known_targets = {name for target in TARGETS.values() for name in (target.name, *target.families)}
    for name in line.targets:
        if name not in known_targets:
            raise Error(f"unknown target {name}", line.at, f"the targets are {', '.join(sorted(known_targets))}")
    if math.prod(len(knob.options) for knob in line.knobs) > MAX_ALTERNATIVES:
        raise Error(f"this line asks for more than {MAX_ALTERNATIVES:,} instances", line.at, "list fewer alternatives")
    kinds = _knob_kinds()
    for index, knob in enumerate(line.knobs):
        if knob.name not in kinds:
            raise Error(f"unknown knob {knob.name}", knob.at, suggest(knob.name, kinds))
        if any(earlier.name == knob.name for earlier in line.knobs[:index]):
            raise Error(f"{knob.name} is set twice", knob.at, "separate alternatives with |")
        for value in knob.options:
            if not any(fits(value, kind) for kind in kinds[knob.name]):
                hint = " or ".join(dict.fromkeys(map(describe, kinds[knob.name])))
                raise Error(f"{knob.name} cannot be {format_knob(value)}", knob.at, f"it takes {hint}")


@functools.cache
def _knob_kinds() -> dict[str, list[KnobKind]]:
    engines = [engine for shape in SHAPES.values() for engine in shape.engines]
    kinds: dict[str, list[KnobKind]] = {"engine": [(*(engine.name for engine in engines), AUTO)]}
    kinds |= {name: [YES_NO] for name in SEARCH_KNOBS}
    for name, kind in (item for engine in engines for item in {**engine.knobs, **COMMON_KNOBS}.items()):
        kinds.setdefault(name, []).append(kind)
    return kinds


def fits(value: syntax.KnobValue, kind: KnobKind) -> bool:
    if isinstance(kind, tuple) or isinstance(value, str):
        return isinstance(kind, tuple) and value in kind
    sides = value if isinstance(value, tuple) else (value,)
    return len(sides) == kind and all(1 <= side <= MAX_KNOB_VALUE for side in sides)


def describe(kind: KnobKind) -> str:
    if isinstance(kind, tuple):
        return f"one of {', '.join(dict.fromkeys(kind))}"
    return "a positive number" if kind == 1 else f"a shape such as {'x'.join(['64'] * kind)}"
