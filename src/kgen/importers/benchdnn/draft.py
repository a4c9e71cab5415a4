"""Collects a kernel's operands, and a problem's values, while its expression is written."""

import itertools

from kgen.importers.benchdnn.case import Shape
from kgen.importers.benchdnn.layouts import GROUPS, Frame, layout
from kgen.model.syntax import Axis, Call, Expr, Input, Let, Name, Output, Select, Subscript, Value


def call(function: str, *args: Expr) -> Call:
    return Call(function, args)


class Draft:
    def __init__(self) -> None:
        self.operands: dict[str, Input] = {}
        self.lets: dict[str, Let] = {}
        self.outputs: list[Output] = []  # besides dst
        self.values: dict[str, Value] = {}
        self.features: list[str] = []  # the words of the kernel's name
        self.group: Name | None = None  # of each row, where groups share out the rows
        self.groups: Frame = ()  # and then the axis that they give to a tensor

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

    def of_group(self, tensor: Name) -> Expr:
        """What each row's group has of a tensor, if that has an axis for the groups."""
        axes = self.operands[tensor.name].axes or ()
        if self.group is None or not any(GROUPS in axis.dims for axis in axes):
            return tensor
        return Select(tensor, (Subscript(GROUPS, self.group),))

    def let(self, name: str, value: Expr) -> Name:
        name = self._unused(name)
        self.lets[name] = Let(name, value)
        return Name(name)

    def _unused(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}{serial}" for serial in itertools.count(2)))
        return next(
            candidate for candidate in candidates if candidate not in self.operands and candidate not in self.lets
        )
