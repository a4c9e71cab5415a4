"""Declare a GPU kernel; get flat CUDA or HIP that is compiled, validated and timed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kgen.errors import Error

if TYPE_CHECKING:
    from kgen.api.kernel import Kernel

__all__ = ["Error", "Kernel", "load", "loads"]

# The functions import what they need when called, so that `kgen --help` and worker processes start quickly.


def load(path: str | os.PathLike[str]) -> Mapping[str, Kernel]:
    """The kernels of a spec, a folder of specs or a file that `kgen import` reads, by name."""
    from pathlib import Path

    from kgen.api.kernel import kernels_of
    from kgen.sources import load_paths

    if not isinstance(path, str | os.PathLike):
        raise Error(f"the path must be a str or a Path, not {type(path).__name__}", hint="give one file or folder")
    if not path or "\n" in str(path):
        raise Error(f"{str(path)[:40]!r} is not a path", hint="kgen.load takes a path, and kgen.loads a spec's text")
    return kernels_of(load_paths([Path(path)]))


def loads(text: str) -> Mapping[str, Kernel]:
    """The kernels of a spec's text, by name."""
    from kgen.api.kernel import kernels_of
    from kgen.sources import load_text

    if not isinstance(text, str):
        raise Error(f"the text must be a str, not {type(text).__name__}", hint="decode bytes; kgen.load takes a path")
    return kernels_of(load_text(text))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "Kernel":
            raise AttributeError(f"module 'kgen' has no attribute {name!r}")
        from kgen.api.kernel import Kernel

        return Kernel
