"""A kernel as it is written. The parser, the YAML reader and the importers build these; the printer writes them.

Locations never take part in comparisons, so a kernel equals its printed and parsed self.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kgen.errors import NOWHERE, Location


@dataclass(frozen=True)
class Located:
    at: Location = field(default=NOWHERE, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Number(Located):
    value: int | float


@dataclass(frozen=True)
class Name(Located):
    """A tensor, a scalar or a `let`. `x[n, k]` gives a tensor's dimensions other names."""

    name: str
    dims: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Call(Located):
    """A function, an operator (named by its symbol; unary minus is `neg`), a cast, a reduction or a product."""

    function: str
    args: tuple[Expr, ...]
    over: tuple[str, ...] | None = None
    to: tuple[str, ...] | None = None
    settings: tuple[Setting, ...] = ()  # a window's own geometry
    where: Expr | None = None


@dataclass(frozen=True)
class Subscript(Located):
    """`i to j`, whose value is the new name, or `i=...`, whose value is the position."""

    dim: str
    value: str | Expr


@dataclass(frozen=True)
class Select(Located):
    """A value with some of its dimensions renamed or picked."""

    value: Expr
    subscripts: tuple[Subscript, ...]


Expr = Number | Name | Call | Select


def parts_of(expr: Expr) -> list[Expr]:
    """The expressions directly inside one."""
    if isinstance(expr, Select):
        return [expr.value, *(item.value for item in expr.subscripts if not isinstance(item.value, str))]
    return [*expr.args, *([expr.where] if expr.where else [])] if isinstance(expr, Call) else []


@dataclass(frozen=True)
class Axis(Located):
    """One axis of an array: one dimension, several (slowest first), or none for a unit axis."""

    dims: tuple[str, ...]
    stride: str | int | None = None  # in elements; dense if None
    fixed: tuple[Setting, ...] = ()  # the sizes that it gives to some of its dimensions


@dataclass(frozen=True)
class Input(Located):
    """An input. A scalar has no `axes`, and may have a default."""

    name: str
    dtype: str
    axes: tuple[Axis, ...] | None
    default: Value | None = None


@dataclass(frozen=True)
class Let(Located):
    name: str
    value: Expr


@dataclass(frozen=True)
class Output(Located):
    name: str
    dtype: str
    axes: tuple[Axis, ...]
    value: Expr


# A name stands for a family's variable. Tuples are a convolution's geometry.
Value = int | float | str | tuple["Value", ...]


@dataclass(frozen=True)
class Setting(Located):
    name: str
    value: Value
    first: Value | None = None  # of a range on a `size` line, which ends at `value`


@dataclass(frozen=True)
class Size(Located):
    settings: tuple[Setting, ...]
    repeat: int = 1
    comment: str = field(default="", compare=False)  # an importer's note, printed after the line


# A tuple is a shape such as 128x128x64.
KnobValue = int | str | tuple[int, ...]


def format_knob(value: KnobValue) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


@dataclass(frozen=True)
class Knob(Located):
    name: str
    options: tuple[KnobValue, ...]


@dataclass(frozen=True)
class Schedule(Located):
    knobs: tuple[Knob, ...]
    targets: tuple[str, ...] = ()


# A dtype, function or dimension by name, a number, or a layout.
FamilyValue = str | int | float | tuple[Axis, ...]


@dataclass(frozen=True)
class Family(Located):
    """`for (X, Y) in (f16, f16), (f8e4m3, f32)`"""

    variables: tuple[str, ...]
    rows: tuple[tuple[FamilyValue, ...], ...]


@dataclass(frozen=True)
class Kernel(Located):
    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    lets: tuple[Let, ...] = ()
    math: tuple[Name, ...] = ()
    defaults: tuple[Setting, ...] = ()
    sizes: tuple[Size, ...] = ()
    schedules: tuple[Schedule, ...] = ()
    families: tuple[Family, ...] = ()
    comment: str = field(default="", compare=False)  # an importer's note, printed above the kernel
