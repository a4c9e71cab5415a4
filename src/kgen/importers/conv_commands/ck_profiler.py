"""`ckProfiler grouped_conv_<direction> <type> <layout> ... <shape>`: every argument is positional."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from kgen.errors import Error, Unsupported, suggest
from kgen.importers.conv_commands.calls import CONVOLVED, IMAGE, TAPS, Call, Direction, Kind, SpatialSize, Stored, whole
from kgen.importers.shell import Word

T = TypeVar("T")
_F8, _BF8 = "f8e4m3", "f8e5m2"
# Of x, w and y. A star stands for the spatial axes.
_GROUP_FIRST = ("gn*c", "gk*c", "gn*k")
_CHANNELS_LAST = ("n*gc", "gk*c", "n*gk")
_MIXED = ("ngc*", "gk*c", "ngk*")
_CHANNELS_FIRST = ("ngc*", "gkc*", "ngk*")
_LAYOUTS = (_GROUP_FIRST, _CHANNELS_LAST, _MIXED, _CHANNELS_FIRST)
_F32, _F16, _BF16, _S8 = ((dtype,) * 3 for dtype in ("f32", "f16", "bf16", "s8"))
_TF32 = ("f32", "f32", "f32", "tf32")


@dataclass(frozen=True)
class _Operation:
    direction: Direction
    options: tuple[str, ...]  # between the layout and the shape
    types: tuple[tuple[str, ...], ...]  # of x, w and y; after a colon, what one is rounded to; then any math mode
    layouts: tuple[tuple[str, str, str], ...]
    split_k: bool  # may follow the shape


_RUN = ("verify", "init", "log", "time")
OPERATIONS = {
    "grouped_conv_fwd": _Operation(
        "fwd",
        ("index", *_RUN),
        (_F32, _F16, _BF16, _S8, (_F8, _F8, _F8), (_BF8, _BF8, _F8), (_F8, _BF8, _F8), (_BF8, _F8, _F8), _TF32),
        _LAYOUTS,
        split_k=False,
    ),
    "grouped_conv_bwd_data": _Operation("bwd_data", _RUN, (_F32, _F16, _BF16, _TF32), _LAYOUTS, split_k=True),
    "grouped_conv_bwd_weight": _Operation(
        "bwd_weight",
        _RUN,
        (_F32, _F16, ("bf16", "f32", "bf16"), (f"f16:{_F8}", "f16", f"f16:{_BF8}"), _S8, _BF16, _TF32),
        (("gnc*", "gkc*", "gnk*"), *_LAYOUTS),
        split_k=True,
    ),
}
_PER_AXIS = (("a filter's size", 1), ("an input's size", 1), ("a stride", 1), ("a dilation", 1), *[("a pad", 0)] * 2)


def calls(words: Sequence[Word]) -> list[Call]:
    name = words[0].text.lower()
    if name not in OPERATIONS:
        if name.startswith(("conv", *(f"{known}_" for known in OPERATIONS))):
            raise Unsupported(f"of ckProfiler's convolutions, kgen reads {', '.join(OPERATIONS)}", words[0].at)
        raise Error(f"unknown operation {words[0].text!r}", words[0].at, suggest(name, OPERATIONS))
    operation, words = OPERATIONS[name], _positional(words)
    usage = (
        f"write {name} type layout {' '.join(operation.options)} ndim G N K C, then for each axis in turn the filter, "
        f"the input, the stride, the dilation, the left pad and the right pad{', then split_k' * operation.split_k}"
    )
    options = _RUN if name == "grouped_conv_fwd" and _lacks_index(words) else operation.options
    start = 3 + len(options)
    if len(words) <= start:
        raise Error("this command ends before its shape", words[-1].at, usage)
    for option, word in zip(options, words[3:start], strict=True):
        whole(word, option)
    rank = whole(words[start], "ndim", 1)
    if rank > len(IMAGE):
        raise Error(f"ndim cannot be {rank}", words[start].at, f"it is 1, 2 or 3; {usage}")
    end = start + 5 + len(_PER_AXIS) * rank
    if not end <= len(words) <= end + operation.split_k:
        cause = f"a {rank}-D shape has {end - start} numbers, and here are {len(words) - start}"
        raise Error(cause, words[start].at, usage)
    for word in words[end:]:  # how to split k is kgen's choice
        if word.text.lower() != "all":
            whole(word, "split_k", -1)
    g, n, k, c = (whole(word, what, 1) for word, what in zip(words[start + 1 : start + 5], "GNKC", strict=True))
    axes = []
    for axis in range(rank):
        column = zip(words[start + 5 + axis : end : rank], _PER_AXIS, strict=True)
        taps, image, stride, dilation, before, after = (whole(word, *rule) for word, rule in column)
        axes.append(SpatialSize(image, taps, stride, dilation, (before, after)))
    types, layouts = _numbered(words[1], "type", operation.types), _numbered(words[2], "layout", operation.layouts)
    return [Call(_kind(operation.direction, types, layouts, rank), n, g, c, k, tuple(axes))]


def _positional(words: Sequence[Word]) -> list[Word]:
    """Without `--instance N` and `--list-instances`, which choose among CK's own kernels."""
    before = ["", *(word.text for word in words)]
    return [
        word
        for word, previous in zip(words, before, strict=False)
        if word.text not in ("--instance", "--list-instances") and previous != "--instance"
    ]


def _lacks_index(words: Sequence[Word]) -> bool:
    """As a forward command did until August 2024. Its ndim is then a word earlier, and agrees with its length."""
    start = 3 + len(_RUN)
    rank, spare = divmod(len(words) - start - 5, len(_PER_AXIS))
    return rank > 0 and not spare and words[start].text == str(rank)


def _numbered(word: Word, what: str, table: Sequence[T]) -> T:
    if whole(word, f"the {what}") >= len(table):
        raise Error(f"there is no {what} {word.text}", word.at, f"this operation has 0 to {len(table) - 1}")
    return table[int(word.text)]


def _kind(direction: Direction, types: Sequence[str], layouts: Sequence[str], rank: int) -> Kind:
    types, modes = types[:3], types[3:]
    spelled = [
        layout.replace("*", axes[-rank:]) for layout, axes in zip(layouts, (IMAGE, TAPS, CONVOLVED), strict=True)
    ]
    x, w, y = (
        Stored(dtype.partition(":")[0], tuple(layout), dtype.partition(":")[2] or None)
        for dtype, layout in zip(types, spelled, strict=True)
    )
    name = [f"grouped_conv{rank}d_{direction}", *(types[:1] if len(set(types)) == 1 else types), *spelled[:2], *modes]
    return Kind("_".join(name).replace(":", "_as_"), direction, x, w, y, wraps=x.dtype == "s8", tf32=bool(modes))
