"""oneDNN's tags, masks, groups and strides as named dimensions."""

import itertools
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

from kgen.errors import Error, Unsupported
from kgen.importers.benchdnn.case import Case, Mask, Quantity, Shape
from kgen.model.syntax import Axis

GROUPS = "g"  # the dimension that counts those of a grouped matmul
QUANTITY_POLICIES = ("per_oc", "per_dim_1", "per_ocic", "per_tensor")
POST_OP_POLICIES = (
    *("per_oc", "per_ocic", "per_tensor"),
    *(f"per_dim_{axes}" for axes in ("0", "1", "2", "3", "01", "03", "23", "023")),
)
_ALIASES = {
    "any": "abx",
    "undef": "abx",
    "grouped": "ab",
    "nc": "ab",
    "oi": "ab",
    "tn": "ab",
    "cn": "ba",
    "io": "ba",
    "nt": "ba",
}
_ALIASES |= {"ncw": "abc", "oiw": "abc", "tnc": "abc", "nwc": "acb", "owi": "acb", "ntc": "bac", "iow": "bac"}
_ALIASES |= {"wio": "cba", "nchw": "abcd", "oihw": "abcd", "nhwc": "acdb", "ohwi": "acdb", "iohw": "bacd"}
_ALIASES |= {"chwn": "bcda", "ihwo": "bcda", "hwio": "cdba", "ncdhw": "abcde", "oidhw": "abcde", "ndhwc": "acdeb"}
_ALIASES |= {"odhwi": "acdeb", "dhwio": "cdeba"}


def check_tag(text: str) -> str:
    if re.fullmatch(r"[a-zA-Z]+([0-9]+[a-z])+", text):
        raise Unsupported(f"kgen has no blocked layouts ({text})")
    tag = text.lower()
    if tag not in _ALIASES and not (re.fullmatch("[a-lx]+", tag) and len(set(tag)) == len(tag)):
        raise Error(f"unknown tag {text!r}", hint="name each axis once, slowest first, as in ab, ba or acb")
    return tag


def axis_order(tag: str, strides: Shape, rank: int, tensor: str) -> list[int]:
    """The logical axes, from slowest to fastest in memory."""
    if strides:
        if tag not in ("any", "undef"):
            raise Error(f"{tensor} has both strides and the tag {tag}", hint="keep one of them")
        if len(strides) != rank:
            raise Error(f"{tensor} has {len(strides)} strides and rank {rank}", hint="give one for each axis")
        return sorted(range(rank), key=lambda axis: -strides[axis])
    letters, written = string.ascii_lowercase[:rank], _ALIASES.get(tag, tag)
    if "x" in written:
        last = max("b" + written.replace("x", ""))
        written = "".join(c for c in written.replace("x", letters[ord(last) - ord("a") + 1 :]) if c in letters)
    if sorted(written) != list(letters):
        raise Error(f"the tag {tag} does not fit {tensor}, which has rank {rank}", hint=f"give an order of {letters}")
    return [letters.index(letter) for letter in written]


def quantity_bits(mask: Mask, rank: int) -> int:
    """Here, `per_oc` is the last axis, and `per_ocic` the last two."""
    last: dict[Mask, int] = {"per_oc": 1 << (rank - 1), "per_dim_1": 1 << (rank - 1), "per_ocic": 3 << (rank - 2)}
    return last.get(mask) or post_op_bits(mask, rank)


def post_op_bits(mask: Mask, rank: int) -> int:
    """Here, `per_oc` is axis 1 at every rank, and `per_ocic` axes 0 and 1."""
    if isinstance(mask, int):
        return mask
    if mask.startswith("per_dim_"):
        return sum(1 << int(axis) for axis in mask.removeprefix("per_dim_"))
    return {"per_oc": 2, "per_ocic": 3, "per_tensor": (1 << rank) - 1}[mask]


@dataclass(frozen=True)
class Dimension:
    """A logical axis. Groups cut it into parts, so that a table can have only the outer ones."""

    name: str
    extent: int
    groups: tuple[int, ...] = ()  # largest first, and each divides the one before

    @property
    def parts(self) -> dict[str, int]:
        if not self.groups:
            return {self.name: self.extent}
        suffixes = ("g", *(f"g{level}" for level in range(2, len(self.groups) + 1)), "i")
        extents = (outer // inner for outer, inner in itertools.pairwise((self.extent, *self.groups, 1)))
        return {self.name + suffix: extent for suffix, extent in zip(suffixes, extents, strict=True)}

    def axis(self, group: int = 1) -> Axis:
        """The axis of a table that has one value for each group."""
        names = tuple(self.parts)
        return Axis(names if group == 1 else names[: self.groups.index(group) + 1] if group in self.groups else ())


Frame = tuple[Dimension | None, ...]  # a tensor's logical axes; None where it is broadcast


def frames(case: Case) -> dict[str, Frame]:
    """Of src, wei and dst."""
    batch = ["b"] if case.rank == 3 else [f"b{axis}" for axis in range(case.rank - 2)]
    names = {"src": (*batch, "m", "k"), "wei": (*batch, "k", "n"), "dst": (*batch, "m", "n")}
    if case.grouped:
        names["dst" if case.grouped.axis else "wei"] = (GROUPS, *names["dst" if case.grouped.axis else "wei"])
    extents = dict(zip(names["dst"], case.dst, strict=True)) | {"k": case.src[-1]}
    extents |= {GROUPS: case.grouped.count} if case.grouped else {}
    groups: dict[str, set[int]] = {name: set() for name in extents}
    for quantity in (*case.scales, *case.zero_points):
        own = names[quantity.argument]
        for name, group in zip(own, _groups(quantity, len(own)), strict=True):
            groups[name] |= {group} - {0, 1, extents[name]}
    dimensions = {name: _dimension(name, extent, groups[name]) for name, extent in extents.items()}
    return {
        tensor: tuple(
            dimensions[name] if size == extents[name] else None for name, size in zip(names[tensor], shape, strict=True)
        )
        for tensor, shape in case.shapes.items()
    }


def _dimension(name: str, extent: int, groups: Iterable[int]) -> Dimension:
    nested = tuple(sorted(groups, reverse=True))
    for outer, inner in itertools.pairwise((extent, *nested)):
        if outer % inner:
            raise Unsupported(f"invalid in benchdnn too: along {name}, groups of {inner} do not divide {outer}")
    return Dimension(name, extent, nested)


def _groups(quantity: Quantity, rank: int) -> list[int]:
    """For each axis, the elements that share a value; 0 if all do."""
    bits, groups = quantity_bits(quantity.mask, rank), (1,) * (rank - len(quantity.groups)) + quantity.groups
    return [group * (bits >> axis & 1) for axis, group in enumerate(groups)]


def table_axes(quantity: Quantity, frame: Frame) -> tuple[Axis, ...]:
    """A table is row-major, whatever its tensor's tag."""
    groups = _groups(quantity, len(frame))
    return tuple(dim.axis(group) if dim else Axis(()) for dim, group in zip(frame, groups, strict=True))


def masked(frame: Frame, mask: Mask) -> Frame:
    bits = post_op_bits(mask, len(frame))
    return tuple(dim if bits >> axis & 1 else None for axis, dim in enumerate(frame))


def layout(tensor: str, frame: Frame, tag: str, strides: Shape) -> tuple[tuple[Axis, ...], dict[str, int]]:
    """A tensor's axes, and the values of the strides that leave gaps."""
    axes, gaps, dense = [], {}, 1
    for index in reversed(axis_order(tag, strides, len(frame), tensor)):
        if (dim := frame[index]) is None:
            axes.append(Axis(()))
            continue
        name = None
        if strides and strides[index] != dense:
            name = f"{tensor}_{dim.name}"
            gaps[name] = dense = strides[index]
        axes.append(Axis(dim.axis().dims, name))
        dense *= dim.extent
    return tuple(reversed(axes)), dict(reversed(gaps.items()))
