"""Collects a kernel's operands, and a problem's values, while its expression is written."""

import itertools

from kgen.importers.benchdnn.case import Shape
from kgen.importers.benchdnn.layouts import Frame, layout
from kgen.model.syntax import Axis, Call, Expr, Input, Let, Name, Output


def call(function: str, *args: Expr) -> Call:
    return Call(function, args)


class Draft:
    def __init__(self) -> None:
        self.operands: dict[str, Input] = {}
        self.lets: dict[str, Let] = {}
        self.outputs: list[Output] = []  # besides dst
        self.values: dict[str, int | float] = {}
        self.features: list[str] = []  # the words of the kernel's name

    def scalar(self, name: str, value: float | None, dtype: str = "f32") -> Name:
        """A run-time argument, so that problems that differ only in a constant share a kernel.

        Where the file gives no value, the kernel's caller must.
        """
        declared = self.declare(name, dtype, None)
        if value is not None:
            self.values[declared.name] = int(value) if value % 1 == 0 and abs(value) < 1e10 else value
        return declared

    def tensor(self, name: str, dtype: str, frame: Frame, tag: str = "any", strides: Shape = ()) -> Name:
        name = self._unused(name)
        return self.declare(name, dtype, self.axes(name, frame, tag, strides))

    def axes(self, name: str, frame: Frame, tag: str, strides: Shape) -> tuple[Axis, ...]:
        axes, gaps = layout(name, frame, tag, strides)
        self.values |= gaps
        return axes

    def declare(self, name: str, dtype: str, axes: tuple[Axis, ...] | None) -> Name:
        name = self._unused(name)
        self.operands[name] = Input(name, dtype, axes)
        return Name(name)

    def let(self, name: str, value: Expr) -> Name:
        name = self._unused(name)
        self.lets[name] = Let(name, value)
        return Name(name)

    def _unused(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}{serial}" for serial in itertools.count(2)))
        return next(
            candidate for candidate in candidates if candidate not in self.operands and candidate not in self.lets
        )
