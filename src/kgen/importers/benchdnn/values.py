"""Parses the small values of benchdnn's syntax. The caller knows where they stand, and adds that to an error."""

import re
from collections.abc import Collection

from kgen.errors import Error, Unsupported, suggest
from kgen.importers.benchdnn.case import Case, Shape
from kgen.tables.dtypes import F32

MAX_RANK = 12
_TYPES = {name: name for name in ("f64", "f32", "f16", "bf16", "s32", "s8", "u8", "s4", "u4")}
_TYPES |= {"f8_e5m2": "f8e5m2", "f8_e4m3": "f8e4m3", "f4_e2m1": "f4e2m1", "e8m0": "f8e8m0"}
_FOREIGN_TYPES = {"f4_e3m0": "fp4 without a mantissa"}
_FOREIGN_TYPES |= dict.fromkeys(("s2", "u2", "u3"), "integers under 4 bits")
_WHOLE = re.compile(r"[+-]?[0-9]{1,15}")
_REAL = re.compile(r"[+-]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})(e-?[0-9]{1,3})?|-?inf")
_RUN_TOGETHER = re.compile("|".join(_TYPES))


def one_of(text: str, known: Collection[str], what: str) -> str:
    if text not in known:
        raise Error(f"unknown {what} {text!r}", hint=suggest(text, known))
    return text


def fields(text: str, most: int, form: str, separator: str = ":") -> list[str]:
    """Exactly `most` fields, of which the missing ones are empty."""
    parts = text.split(separator)
    if len(parts) > most:
        raise Error(f"{text!r} has too many fields", hint=f"write {form}")
    return parts + [""] * (most - len(parts))


def whole(text: str, what: str, least: int = 0) -> int:
    if not _WHOLE.fullmatch(text) or int(text) < least:
        raise Error(f"{what} cannot be {text!r}", hint=f"give a whole number, {least} or more")
    return int(text)


def is_real(text: str) -> bool:
    return bool(_REAL.fullmatch(text))


def real(text: str, what: str) -> float:
    if not is_real(text) or ("inf" not in text and abs(float(text)) > F32.largest * (1 + F32.roundoff)):
        raise Error(f"{what} cannot be {text!r}", hint="give a number that fits f32, such as 0.5 or 1e-3")
    return int(text) if _WHOLE.fullmatch(text) else float(text)


def shape(text: str, what: str, least: int = 0) -> Shape:
    if text.count("x") >= MAX_RANK:
        raise Error(f"the rank is more than {MAX_RANK}", hint="oneDNN has the same limit")
    return tuple(whole(part, what, least) for part in text.split("x")) if text else ()


def dtype(text: str) -> str:
    """kgen's name for one of oneDNN's types."""
    if text in _FOREIGN_TYPES:
        raise Unsupported(f"kgen has no {_FOREIGN_TYPES[text]} ({text})")
    return _TYPES[one_of(text, _TYPES, "type")]


def dtypes(text: str) -> tuple[str, ...]:
    names = text.split(":")
    if len(names) not in (1, 3):
        raise Error(f"{text!r} has {len(names)} types", hint="give one, or SRC:WEI:DST")
    return tuple(map(dtype, names)) * (3 // len(names))


def configuration(text: str) -> tuple[str, ...]:
    """The types of the former `--cfg=u8s8f32`."""
    names = _RUN_TOGETHER.findall(text)
    if "".join(names) != text:
        raise Error(f"unknown configuration {text!r}", hint="give one type or three, as in f32 or u8s8f32")
    return dtypes(":".join(names))


def strides(text: str) -> tuple[Shape, ...]:
    if text.count(":") != 2:
        raise Error("strides need both colons", hint="write SRC:WEI:DST, of which any may be empty, as in ::13x1")
    return tuple(shape(part, "a stride") for part in text.split(":"))


def runtime_masks(text: str) -> tuple[int, ...]:
    return tuple(whole(part or "0", "a mask") for part in fields(text, 2, "SRC:WEI"))


def dimensions(text: str) -> tuple[Shape, Shape]:
    """The shapes of src and wei. Old files give that of dst too."""
    src, wei, dst = (shape(part, "a size") for part in fields(text, 3, "MxK:KxN"))
    if (len(src), len(wei)) == (2, 3) and src[-1] == wei[-2]:
        if dst not in ((), (src[0], wei[-1])):
            raise Error(f"dst must be {src[0]}x{wei[-1]}", hint="correct the third shape, or leave it out")
        return src, wei  # of a grouped matmul
    if len(src) != len(wei) or len(src) < 2:
        hint = "write MxK:KxN or BxMxK:BxKxN, with 1 where an operand is broadcast"
        raise Error(f"src has rank {len(src)} and wei has rank {len(wei)}", hint=hint)
    if src[-1] != wei[-2]:
        raise Error(f"src has K={src[-1]} and wei has K={wei[-2]}", hint="write MxK:KxN, whatever the tags are")
    for a, b in zip(src[:-2], wei[:-2], strict=True):
        if a != b and 1 not in (a, b):
            raise Error(f"the batch sizes {a} and {b} do not broadcast", hint="make them equal, or one of them 1")
    if dst and dst != (expected := Case(src, wei).dst):
        raise Error(f"dst must be {'x'.join(map(str, expected))}", hint="correct the third shape, or leave it out")
    return src, wei
