"""What the checks of the different calls share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from kgen.errors import Error, suggest
from kgen.model.graph import Dims, Node
from kgen.model.relations import Rule
from kgen.model.syntax import Call, Expr
from kgen.symbolic import Int


@dataclass
class Scope:
    """One kernel's. The lists collect what its expressions say of the sizes."""

    build: Callable[[Expr], Node]
    dims: Collection[str]  # every name that a dimension has somewhere in the kernel
    needed: dict[int, Dims]  # for each call, by id: the dimensions that an output or an `over` further out still needs
    definitions: list[tuple[str, Int]] = field(default_factory=list)
    ties: list[tuple[str, str]] = field(default_factory=list)
    limits: list[Rule] = field(default_factory=list)


@dataclass(frozen=True)
class Form:
    """A call that is no elementwise function."""

    check: Callable[[Scope, Call], Node]
    example: str
    arity: int | None  # None: it counts its arguments itself
    requires: str = ""  # its clauses, with spaces between: over, to, where, and settings for a window's geometry
    allows: str = ""


def expect(call: Call, count: int, hint: str | None = None) -> tuple[Expr, ...]:
    if len(call.args) != count:
        cause = f"{call.function} takes {count} argument{'s' * (count > 1)}, not {len(call.args)}"
        raise Error(cause, call.at, hint or f"write {call.function}({', '.join('ab'[:count])})")
    return call.args


def require_dims(call: Call, wanted: Dims, dims: Dims, whose: str = "the operand") -> None:
    for dim in wanted:
        if dim not in dims:
            raise Error(f"{whose} of {call.function} has no dimension {dim}", call.at, suggest(dim, dims))


def require_new(call: Call, taken: Collection[str]) -> None:
    for dim in call.to or ():
        if dim in taken:
            raise Error(f"{dim} already belongs to an operand", call.at, "after `to`, give new names")
