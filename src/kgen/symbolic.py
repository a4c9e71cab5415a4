"""Integer expressions over sizes. Plans are made of these, so one plan serves many problems and any host language."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import overload

Values = Mapping[str, int]

_REMEMBERED = 1 << 16  # candidates for one problem build the same few expressions over and over
_OPERATIONS: dict[str, Callable[..., int]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "//": lambda a, b: a // b,  # floors, unlike C
    "%": lambda a, b: a % b,
    "min": min,
    "max": max,
    "==": lambda a, b: int(a == b),
    "<=": lambda a, b: int(a <= b),
}


@dataclass(frozen=True, order=True)
class Int:
    """A constant, a variable or an operation. Sums and products are flat and sorted, so equal ones compare equal."""

    op: str
    args: tuple[Int, ...] = ()
    name: str = ""
    value: int = 0

    def __post_init__(self) -> None:
        self.__dict__["_hash"] = hash((self.op, self.args, self.name, self.value))

    def __hash__(self) -> int:
        return self.__dict__["_hash"]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[type[Int], tuple[object, ...]]:
        return Int, (self.op, self.args, self.name, self.value)  # a hash holds only in one process

    def __call__(self, values: Values) -> int:
        if self.op == "var":
            return values[self.name]
        if self.op == "const":
            return self.value
        return _OPERATIONS[self.op](*[arg(values) for arg in self.args])

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def substitute(self, known: Mapping[str, Int]) -> Int:
        if self.op == "var":
            return known.get(self.name, self)
        return self if self.is_const else _apply(self.op, *(arg.substitute(known) for arg in self.args))

    def equals(self, other: Int | int) -> Int:
        return ONE if self == lift(other) else _apply("==", self, other)

    def at_most(self, other: Int | int) -> Int:
        return _apply("<=", self, other)

    def multiple_of(self, divisor: int) -> Int:
        evident = divisor == 1 or (self.op == "*" and any(a.is_const and a.value % divisor == 0 for a in self.args))
        return ONE if evident else (self % divisor).equals(0)

    def __add__(self, other: Int | int) -> Int:
        return _apply("+", self, other)

    def __sub__(self, other: Int | int) -> Int:
        return self + lift(other) * -1

    def __mul__(self, other: Int | int) -> Int:
        return _apply("*", self, other)

    def __floordiv__(self, other: Int | int) -> Int:
        return self if lift(other) == ONE else _apply("//", self, other)

    def __mod__(self, other: Int | int) -> Int:
        return ZERO if lift(other) == ONE else _apply("%", self, other)

    def __str__(self) -> str:
        if not self.args:
            return self.name or str(self.value)
        if self.op in ("min", "max"):
            return f"{self.op}({', '.join(map(str, self.args))})"
        return f" {self.op} ".join(
            f"({arg})" if arg.args and self.op not in ("==", "<=") else str(arg) for arg in self.args
        )


@functools.lru_cache(maxsize=_REMEMBERED)
def var(name: str) -> Int:
    return Int("var", name=name)


def lift(value: Int | int) -> Int:
    return value if isinstance(value, Int) else _const(value)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def _const(value: int) -> Int:
    return Int("const", value=value)


ZERO, ONE = lift(0), lift(1)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def _apply(op: str, *operands: Int | int) -> Int:
    args = [lift(operand) for operand in operands]
    if all(arg.is_const for arg in args):
        return lift(_OPERATIONS[op](*(arg.value for arg in args)))
    if op not in ("+", "*"):
        return Int(op, tuple(args))
    flat = [part for arg in args for part in (arg.args if arg.op == op else (arg,))]
    constant = _OPERATIONS[op](*(part.value for part in flat if part.is_const))
    if op == "*" and constant == 0:
        return ZERO
    parts = sorted(part for part in flat if not part.is_const)
    if constant != _OPERATIONS[op]():
        parts.append(lift(constant))
    return parts[0] if len(parts) == 1 else Int(op, tuple(parts))


def product(factors: Iterable[Int | int]) -> Int:
    return _apply("*", *factors)


def total(terms: Iterable[Int | int]) -> Int:
    return _apply("+", *terms)


def minimum(*args: Int | int) -> Int:
    return functools.reduce(lambda a, b: _apply("min", a, b), map(lift, args))


def maximum(*args: Int | int) -> Int:
    return functools.reduce(lambda a, b: _apply("max", a, b), map(lift, args))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Int, b: Int | int) -> Int: ...
@overload
def ceil_div(a: int, b: Int) -> Int: ...
def ceil_div(a: Int | int, b: Int | int) -> Int | int:
    """For a positive `b`. Plain integers give a plain integer."""
    if isinstance(a, Int) or isinstance(b, Int):
        return (lift(a) + b - 1) // b
    return (a + b - 1) // b


@overload
def round_up(a: int, multiple: int) -> int: ...
@overload
def round_up(a: Int, multiple: int) -> Int: ...
def round_up(a: Int | int, multiple: int) -> Int | int:
    return ceil_div(a, multiple) * multiple
