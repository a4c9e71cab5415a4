"""One convolution that a command runs, and the kernel and the size that stand for it."""

from dataclasses import dataclass
from typing import Literal

from kgen.errors import Error
from kgen.importers.shell import Word
from kgen.lang.parser import parse
from kgen.model.syntax import Kernel, Setting, Value

Direction = Literal["fwd", "bwd_data", "bwd_weight", "bwd_bias"]
IMAGE, TAPS, CONVOLVED = "dhw", "trs", "opq"  # fewer axes take the last names
_MAX_DIGITS = 15


def whole(word: Word, what: str, least: int = 0) -> int:
    digits = word.text.removeprefix("-")
    if not (digits.isascii() and digits.isdigit()) or len(digits) > _MAX_DIGITS or int(word.text) < least:
        raise Error(f"{what} cannot be {word.text!r}", word.at, f"give a whole number, {least} or more")
    return int(word.text)


@dataclass(frozen=True)
class Stored:
    dtype: str
    axes: tuple[str, ...]
    rounded_to: str | None = None  # before multiplying

    def declare(self, name: str, dtype: str | None = None) -> str:
        return f"{name}: {dtype or self.dtype}[{', '.join(self.axes)}]"

    def factor(self, name: str) -> str:
        return f"{self.rounded_to}({name})" if self.rounded_to else name


@dataclass(frozen=True)
class Kind:
    """The forward pass takes x to y. In a transposed convolution, y is the image and x is the convolved tensor."""

    name: str
    direction: Direction
    x: Stored
    w: Stored
    y: Stored
    result: str | None = None  # its type, if that differs from the operand's
    transposed: bool = False
    bias: bool = False
    wraps: bool = False
    tf32: bool = False

    def kernel(self) -> Kernel:
        forward, backward = ("conv_bwd_data", "conv") if self.transposed else ("conv", "conv_bwd_data")
        x, w, dy = self.x.factor("x"), self.w.factor("w"), self.y.factor("dy")
        channels = "c" if self.transposed else "k"
        per_channel = f"{self.result or self.y.dtype}[(g, {channels})]"
        if self.direction == "fwd":
            inputs = [self.x.declare("x"), self.w.declare("w"), *[f"bias: {per_channel}"] * self.bias]
            output, value = self.y.declare("y", self.result), f"{forward}({x}, {w}){' + bias' * self.bias}"
        elif self.direction == "bwd_data":
            inputs = [self.y.declare("dy"), self.w.declare("w")]
            output, value = self.x.declare("dx", self.result), f"{backward}({dy}, {w})"
        elif self.direction == "bwd_weight":
            inputs, pair = [self.x.declare("x"), self.y.declare("dy")], (dy, x) if self.transposed else (x, dy)
            output, value = self.w.declare("dw", self.result), f"conv_bwd_weight({', '.join(pair)})"
        else:
            inputs, summed = [self.y.declare("dy")], (axis for axis in self.y.axes if "g" not in axis)
            output, value = f"dbias: {per_channel}", f"sum(dy over {', '.join(summed)})"
        lines = [*inputs, f"out {output} = {f'wrap({value})' if self.wraps else value}", *["math tf32"] * self.tf32]
        return parse(f"kernel {self.name} {{ {'; '.join(lines)} }}", f"<{self.name}>")[0]


@dataclass(frozen=True)
class SpatialSize:
    image: int
    taps: int
    stride: int
    dilation: int
    pad: tuple[int, int]

    @property
    def convolved(self) -> int:
        return (self.image + sum(self.pad) - self.dilation * (self.taps - 1) - 1) // self.stride + 1


@dataclass(frozen=True)
class Call:
    """In terms of the ordinary convolution, which takes c channels to k in each of g groups."""

    kind: Kind
    n: int
    g: int
    c: int
    k: int
    axes: tuple[SpatialSize, ...]

    def settings(self) -> tuple[Setting, ...]:
        def extents(names: str, field: str) -> dict[str, Value]:
            return {name: getattr(axis, field) for name, axis in zip(names[-len(self.axes) :], self.axes, strict=True)}

        values: dict[str, Value]
        if self.kind.direction == "bwd_bias" and self.kind.transposed:
            values = {"n": self.n, **extents(IMAGE, "image"), "g": self.g, "c": self.c}
        elif self.kind.direction == "bwd_bias":
            values = {"n": self.n, **extents(CONVOLVED, "convolved"), "g": self.g, "k": self.k}
        else:
            values = {"n": self.n, **extents(IMAGE, "image"), "g": self.g, "c": self.c, "k": self.k}
            values |= extents(TAPS, "taps") | self._geometry()
        return tuple(Setting(name, value) for name, value in values.items())

    def _geometry(self) -> dict[str, Value]:
        even = all(axis.pad[0] == axis.pad[1] for axis in self.axes)
        each_axis: dict[str, tuple[tuple[Value, ...], int]] = {
            "stride": (tuple(axis.stride for axis in self.axes), 1),
            "pad": (tuple(axis.pad[0] if even else axis.pad for axis in self.axes), 0),
            "dilation": (tuple(axis.dilation for axis in self.axes), 1),
        }
        return {
            name: values[0] if len(set(values)) == 1 and (even or name != "pad" or len(values) == 1) else values
            for name, (values, default) in each_axis.items()
            if set(values) != {default}
        }
