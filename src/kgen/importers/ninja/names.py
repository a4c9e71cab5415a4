"""An object's name, as tokens. A family's reader takes those that it knows, and any that are left are an error."""

import re
from collections.abc import Mapping
from typing import TypeVar

from kgen.errors import Error, Location

T = TypeVar("T")
F8, BF8 = "f8e4m3", "f8e5m2"
_SPELLINGS = {
    "fp16": "f16",
    "fp32": "f32",
    "fp64": "f64",
    "fp8": "f8",
    "int8": "i8",
    "b16": "bf16",
    "bn": "bnorm",
    "16_16": "16x16",
    "c_shuffle": "cshuffle",
    "cshufflev3": "cshuffle_v3",
}
_RESPELLED = re.compile(rf"(?<![^_])({'|'.join(_SPELLINGS)})(?![^_])")
_FILING = re.compile(r"^device_|_(instances?|shard_\d+|part\d+)(?![^_])")  # how one list was cut into files
_DTYPES = {x: x for x in ("f64", "f32", "f16", "bf16")} | {"f8": F8, "bf8": BF8, "i8": "s8", "i32": "s32"}
_DTYPE = f"(?:{'|'.join(_DTYPES)})"


class Name:
    def __init__(self, family: str, stem: str, at: Location) -> None:
        self.family, self.at = family, at
        self._stem = stem
        self._left = f"_{_RESPELLED.sub(lambda word: _SPELLINGS[word[0]], _FILING.sub('', stem))}_"

    def take(self, pattern: str) -> str | None:
        """Remove the first run of whole tokens that matches."""
        found = re.search(f"_({pattern})_", self._left)
        if found:
            self._left = self._left[: found.start()] + self._left[found.end() - 1 :]
        return found[1] if found else None

    def expect(self, pattern: str, what: str) -> str:
        if (found := self.take(pattern)) is None:
            raise self.error(f"it lacks {what}")
        return found

    def choose(self, table: Mapping[str, T], what: str) -> T:
        """The entry whose key the name holds. The longest key comes first, and an empty one is the default."""
        for key in sorted(table, key=len, reverse=True):
            if not key or self.take(key):
                return table[key]
        raise self.error(f"it lacks {what} ({', '.join(table)})")

    def dtypes(self, *counts: int) -> list[str]:
        words = self.expect(f"{_DTYPE}(?:_{_DTYPE})*", "a data type").split("_")
        if len(words) not in counts:
            raise self.error(f"it has {len(words)} data types, not {' or '.join(map(str, counts))}")
        return [_DTYPES[word] for word in words]

    def compute_type(self) -> str | None:
        found = self.take(f"compute_{_DTYPE}")
        return found and _DTYPES[found.removeprefix("compute_")]

    def finish(self) -> None:
        if left := self._left.strip("_"):
            raise self.error(f"{left} means nothing there")

    def error(self, cause: str) -> Error:
        hint = "docs/composable-kernel.md lists the tokens that kgen knows; delete the line to import the rest"
        return Error(f"cannot read {self._stem} as an object of {self.family}: {cause}", self.at, hint)
