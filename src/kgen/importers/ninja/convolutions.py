"""CK's convolution families. Names list types and layouts as input image, weight and output image."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from kgen.importers.conv_commands.calls import CONVOLVED, IMAGE, TAPS
from kgen.importers.ninja.fusions import FUSIONS, Fusion, quantisations
from kgen.importers.ninja.members import Form, Member, layout, stored
from kgen.importers.ninja.names import BF8, F8, Name
from kgen.importers.ninja.schedules import Problems, Wish, wish_of

_FAMILY = re.compile(r"(grouped_)?conv([123n])d_(fwd|bwd_data|bwd_weight)_?(.*)")
# A star stands for the spatial axes.
_UNGROUPED = ("n*c", "k*c", "n*k")
_CHANNELS_LAST = ("n*gc", "gk*c", "n*gk")
_GROUPED = (_CHANNELS_LAST, ("gn*c", "gk*c", "gn*k"), ("ngc*", "gkc*", "ngk*"), ("ngc*", "gk*c", "ngk*"))
# The product, its operands as indices into (x, w, y), and its result.
_DIRECTIONS = {
    "fwd": ("conv", {"x": 0, "w": 1}, ("y", 2)),
    "bwd_data": ("conv_bwd_data", {"dy": 2, "w": 1}, ("dx", 0)),
    "bwd_weight": ("conv_bwd_weight", {"x": 0, "dy": 2}, ("dw", 1)),
}
# What the two operands are rounded to before they are multiplied.
_ROUNDINGS: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "fwd": {"": (), "comp_f8": (F8, F8)},
    "bwd_data": {"": (), "comp_bf8_f8": (BF8, F8)},
    "bwd_weight": {"": (), "comp_bf8_f8": (F8, BF8)},
}

# Layers such as those of an audio encoder, ResNet and a video network, with batches that are quick to validate.
_IMAGES = {1: "n=8, w=1500", 2: "n=8, h=28, w=28", 3: "n=2, d=8, h=14, w=14"}
_CHANNELS: Mapping[Problems, tuple[int, int, int]] = {  # g, c and k
    "general": (2, 64, 128),
    "pointwise": (2, 256, 128),
    "strided_pointwise": (2, 256, 512),
    "odd": (1, 3, 63),
    "odd_m": (1, 256, 255),
    "odd_n": (1, 255, 256),
    "depthwise": (256, 1, 1),
}


@dataclass(frozen=True)
class _Convolution:
    name: str
    direction: str
    rank: int
    layouts: tuple[str, ...]
    dtypes: tuple[str, ...]
    wish: Wish
    roundings: tuple[str, ...] = ()
    pointwise: bool = False  # its filter is 1 whatever the schedule is for

    @property
    def grouped(self) -> bool:
        return "g" in self.layouts[0]

    def size(self) -> str:
        problems = self.wish.problems
        g, c, k = _CHANNELS[problems]
        pointwise = self.pointwise or "pointwise" in problems
        taps = ", ".join(f"{tap}={1 if pointwise else 3}" for tap in TAPS[-self.rank :])
        geometry = ", stride=2" if problems == "strided_pointwise" else "" if pointwise else ", pad=1"
        return f"{_IMAGES[self.rank]}, {f'g={g}, ' * self.grouped}c={c}, k={k}, {taps}{geometry}"


def _spelled(layouts: tuple[str, ...], rank: int, axes: tuple[str, ...]) -> list[str]:
    return [text.replace("*", spatial[-rank:]) for text, spatial in zip(layouts, axes, strict=True)]


def _token(layouts: tuple[str, ...], rank: int) -> str:
    return "_".join(_spelled(layouts, rank, ("dhw", "zyx", "dhw")))


def _layouts(name: Name, grouped: bool, rank: int) -> tuple[str, ...]:
    # Two objects of this family are named after the 2-D layout.
    ranks = (2, 3) if name.family == "grouped_conv3d_fwd_bias_bnorm_clamp" else (rank,)
    known = _GROUPED if grouped else (_UNGROUPED,)
    return name.choose({_token(x, r): x for x in known for r in ranks}, "a layout")


def _dtypes(name: Name, direction: str) -> tuple[str, ...]:
    dtypes = name.dtypes(1, 2, 3)
    if len(dtypes) < 3 and {*dtypes} <= {F8, BF8} and direction == "fwd":
        return dtypes[0], dtypes[-1], F8
    if len(dtypes) == 2:
        raise name.error("only a forward convolution of 8-bit floats has two data types")
    return tuple(dtypes * 3)[:3]


def _members(name: Name, conv: _Convolution, fusion: Fusion) -> Iterator[Member]:
    product, operands, (result, index) = _DIRECTIONS[conv.direction]
    uniform = len(set(conv.dtypes)) == 1
    types = ("T",) * 3 if uniform else ("X", "W", "Y")
    layouts = list(map(layout, _spelled(conv.layouts, conv.rank, (IMAGE, TAPS, CONVOLVED))))
    statements, factors = [], []
    for (operand, role), rounding in zip(operands.items(), conv.roundings or ("", ""), strict=True):
        tensors = [f"{operand}0", f"{operand}1"] if fusion.scales_operands else [operand]
        statements += [f"{tensor}: {types[role]}{layouts[role]}" for tensor in tensors]
        scaled = stored(f"{operand}_scale * {operand}0 + {operand}1", conv.dtypes[role])
        factor = f"{types[role]}({scaled})" if fusion.scales_operands else operand
        factors.append(f"{rounding}({factor})" if rounding else factor)
    channel = "[g, k]" if conv.grouped else "[k]"
    words = {"v": f"{product}({', '.join(factors)})", "T": types[index], "full": layouts[index], "channel": channel}
    words["D"] = "f32" if conv.dtypes[index] == "s8" else types[index]
    value = stored(fusion.value, conv.dtypes[index], whole=fusion.value == "{v}")
    texts = [*fusion.statements, f"out {result}: {{T}}{{full}} = {value}"]
    texts += [f"default {conv.size()}"] * (len(fusion.settings) > 1)
    sizes = fusion.settings if len(fusion.settings) > 1 else (", ".join([conv.size(), *fusion.settings]),)
    problems = conv.wish.problems
    ending = "" if problems == "general" else f"_{problems}"
    ending += "".join(f"_as_{dtype}" for dtype in dict.fromkeys(conv.roundings))
    variants = {ending: (channel, conv.wish.lines)}
    if fusion.broadcasts and problems == "general":
        variants[f"{ending}_full"] = (layouts[index], conv.wish.plain)
    for variant, (either, lines) in variants.items():
        body = (*statements, *(text.format(either=either, **words) for text in texts))
        stem = f"{conv.name}{variant}_{_token(conv.layouts, conv.rank)}"
        form = Form(name.family, stem, (tuple(dict.fromkeys(types)),), body, fusion.comment)
        yield Member(form, (conv.dtypes[: 1 if uniform else 3],), sizes, lines, name.at)


def _convolution(name: Name) -> list[Member]:
    found = _FAMILY.fullmatch(name.family)
    assert found
    grouped, rank, direction, fused = found.groups()
    stem = name.expect(f"{grouped or ''}conv{rank}d_{direction}", "its family's name")
    known = {key: key for key in (fused, f"comb{fused}") if key in FUSIONS}
    fused = name.choose(known, "its family's fusion")
    if roundings := name.choose(_ROUNDINGS[direction], "a compute type"):
        name.take("input")
    dtypes, wish = _dtypes(name, direction), wish_of(name)
    if rank == "n":
        # One object serves both ranks. It is a batched GEMM.
        name.expect("exp", "exp")
        convs = [_Convolution(stem, direction, x, _CHANNELS_LAST, dtypes, wish, roundings, True) for x in (2, 3)]
    else:
        layouts = _layouts(name, bool(grouped), int(rank))
        convs = [_Convolution(f"{stem}_{fused}".rstrip("_"), direction, int(rank), layouts, dtypes, wish, roundings)]
    return [member for conv in convs for member in _members(name, conv, FUSIONS[fused])]


def quantised(name: Name) -> list[Member]:
    bias, scales = name.take("bias"), name.expect("perlayer|perchannel", "perlayer or perchannel")
    name.expect("i8", "int8")
    stem = "_".join(["conv2d", *["bias"] * bool(bias), scales, "quantization"])
    conv = _Convolution(stem, "fwd", 2, _CHANNELS_LAST, ("s8",) * 3, wish_of(name))
    return [
        member
        for ending, fusion in quantisations(bool(bias), scales == "perchannel").items()
        for member in _members(name, replace(conv, name=stem + ending), fusion)
    ]


def _families() -> Iterator[str]:
    for stem in (f"{grouped}conv{rank}d" for grouped in ("", "grouped_") for rank in "123"):
        for direction in _DIRECTIONS:
            fusions = FUSIONS if direction == "fwd" else ("", "scale", "bilinear")
            yield from (f"{stem}_{direction}_{fused}".rstrip("_") for fused in fusions)
    yield "grouped_convnd_bwd_weight"


READERS: dict[str, Callable[[Name], list[Member]]] = dict.fromkeys(_families(), _convolution)
