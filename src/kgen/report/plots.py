"""Lays out the page's plots. The template only draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kgen.check.floor import LAUNCH_US
from kgen.report.reading import Row
from kgen.tables.targets import Target

WIDTH, HEIGHT = 480, 250  # of the area inside the axes


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    kind: str
    name: str


@dataclass(frozen=True)
class Roof:
    label: str
    corners: list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[Point]
    roofs: list[Roof]


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, from one power of ten to another."""

    low: int
    high: int
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self.low, self.high + 1, 1 + (self.high - self.low) // 9)
        return [(self.place(10.0**power), _short(power)) for power in powers]


def plots(problems: Sequence[Row], target: Target | None) -> list[Plot]:
    """A roofline for products, and its like for what only moves data."""
    timed = [problem for problem in problems if problem["time_us"] and problem["bytes"]]
    products = [_point(p, p["flops"] / p["bytes"], p["flops"] / p["time_us"] / 1e6) for p in timed if p["flops"]]
    movers = [_point(p, p["bytes"], p["bytes"] / p["time_us"] / 1e3) for p in timed if not p["flops"]]
    compute, memory = {}, {}
    if target:
        slope = target.bytes_per_us / 1e6
        compute["16-bit tensor cores"] = (slope, target.tensor_flops_per_us / 1e6)
        compute["f32 FMA"] = (slope, target.fma_flops_per_us / 1e6)
        memory["memory"] = (1e-3 / LAUNCH_US, target.bytes_per_us / 1e3)
    return [
        *([_plot(("Roofline", "operations per byte", "TFLOP/s"), products, compute)] if products else []),
        *([_plot(("Maps and reductions", "bytes moved", "GB/s"), movers, memory)] if movers else []),
    ]


def _point(problem: Row, x: float, y: float) -> Point:
    return Point(x, y, problem["kind"] or "", problem["name"])


def _plot(words: tuple[str, str, str], points: list[Point], roofs: dict[str, tuple[float, float]]) -> Plot:
    """A roof is y = min(slope * x, peak)."""
    x = _Axis(*_powers([p.x for p in points] + [3 * peak / slope for slope, peak in roofs.values()]), 0, WIDTH)
    y = _Axis(*_powers([p.y for p in points] + [1.2 * peak for _, peak in roofs.values()]), HEIGHT, 0)
    drawn = []
    for label, (slope, peak) in roofs.items():
        corners = (max(10.0**x.low, 10.0**y.low / slope), max(10.0**x.low, peak / slope), 10.0**x.high)
        drawn.append(Roof(label, [(x.place(at), y.place(min(slope * at, peak))) for at in corners]))
    placed = [Point(x.place(p.x), y.place(p.y), p.kind, p.name) for p in points]
    return Plot(*words, x.ticks(), y.ticks(), placed, drawn)


def _powers(values: list[float]) -> tuple[int, int]:
    low = math.floor(math.log10(min(values)))
    return low, max(low + 1, math.ceil(math.log10(max(values))))


def _short(power: int) -> str:
    if not 4 <= power < 15:
        return f"{10.0**power:g}"
    return f"{10 ** (power % 3)}{' kMGT'[power // 3]}"
