"""What the schedule tokens of a matrix product's name ask of kgen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kgen.importers.ninja.members import Line
from kgen.importers.ninja.names import Name

# The problems that a schedule is for. All but the first get a kernel of their own, with a size of that kind.
Problems = Literal["general", "pointwise", "strided_pointwise", "odd", "odd_m", "odd_n", "depthwise"]


@dataclass(frozen=True)
class _Token:
    knobs: Mapping[str, str] = field(default_factory=dict)
    amd: Mapping[str, str] | None = None  # if they differ: no copy is asynchronous there, and shared memory is smaller
    problems: Problems = "general"


def _tile(shape: str) -> _Token:
    return _Token({"tile": shape})


# A name has at most one token of each table.
_TILINGS = {
    "": _Token(),
    "16x16": _tile("32x32x32"),
    "comp": _tile("128x128x32"),
    "comp_2x": _tile("128x128x64"),
    **dict.fromkeys(("mem_intra", "mem_inter", "mem_v1", "mem_v2"), _tile("16x32x128")),
    "irregular": _tile("64x96x32"),
    "nongroup_ported": _tile("256x128x32"),
    "optimized_loads": _tile("64x64x64"),
    "vec_transpose": _tile("128x64x32"),
    "direct_load": _Token({"engine": "mma", "stages": "4"}, {"stages": "1"}),
    "wave_transfer": _Token({"engine": "mma", "tile": "128x64x64"}, {"tile": "128x64x64"}, "pointwise"),
    "merged_groups": _Token({"engine": "stencil"}, problems="depthwise"),
}
_PIPELINES = {
    "": _Token(),
    "pipev1": _Token({"stages": "2"}, {"stages": "1"}),
    "pipev2": _Token({"stages": "3"}, {"stages": "2"}),
    "pipev5": _Token({"stages": "5"}, {"stages": "3"}),
}
_EXTRAS = {
    "": _Token(),
    "two_stage": _Token({"split": "16", "cluster": "1"}),
    "universal": _Token({"split": "4", "cluster": "1"}),  # in this library, always with split-k
    "large_tensor": _Token({"tile": "64x128x32", "offsets": "wide"}),
}
_RESTRICTIONS = {
    "": _Token(),
    **dict.fromkeys(("1x1s1p0", "pad0"), _Token(problems="pointwise")),
    "1x1p0": _Token(problems="strided_pointwise"),
    **dict.fromkeys(("oddc", "generic", "odd_mn"), _Token(problems="odd")),
    "odd_m": _Token(problems="odd_m"),
    "odd_n": _Token(problems="odd_n"),
}
# Every kernel of kgen's has a ring of stages, stores whole sectors and takes partial tiles.
_ALWAYS = ("cshuffle", "v3", "default|kpadding|mnpadding|mnkpadding")
_MATRIX_UNITS = {"xdl": ("mfma", "cdna"), "wmma": ("wmma", "rdna")}


@dataclass(frozen=True)
class Wish:
    lines: tuple[Line, ...]
    plain: tuple[Line, ...]  # the matrix unit alone
    problems: Problems


def wish_of(name: Name) -> Wish:
    engine, family = name.choose(_MATRIX_UNITS, "a matrix unit")
    tokens = [name.choose(table, "a schedule") for table in (_TILINGS, _PIPELINES, _EXTRAS, _RESTRICTIONS)]
    for pattern in _ALWAYS:
        name.take(pattern)
    nvidia: dict[str, str] = {}
    amd = {"engine": engine}
    for token in tokens:
        nvidia |= token.knobs
        amd |= token.knobs if token.amd is None else token.amd
    restricted = {token.problems for token in tokens} - {"general"}
    if len(restricted) > 1:
        raise name.error("its tokens are for different problems")
    auto = Line.of({"engine": "auto"}, "nvidia")
    lines = (Line.of(nvidia, "nvidia") if nvidia else auto, Line.of(amd, family))
    return Wish(
        (Line.of(amd),) if amd == nvidia else lines,
        (auto, Line.of({"engine": engine}, family)),
        restricted.pop() if restricted else "general",
    )
