"""Compiles an instance for a GPU, through the cache."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.emit.source import source
from kgen.plan import Instance
from kgen.tables.targets import Target
from kgen.toolchain import cache, nvrtc


@dataclass(frozen=True)
class Binary:
    path: Path
    cached: bool
    compile_s: float  # when it was made
    registers: int
    spill_bytes: int


def compile_instance(instance: Instance, chip: Target | None = None) -> Binary:
    """`chip` is the GPU that will run it, where that is a later one than the instance's target."""
    text, architecture = source(instance), (chip or instance.target).name

    def make() -> tuple[bytes, dict[str, Any]]:
        started = time.perf_counter()
        content, resources = nvrtc.compile_source(text, architecture)
        return content, {"compile_s": round(time.perf_counter() - started, 3), **resources}

    entry = cache.find_or_make("binary", cache.digest([text, architecture, nvrtc.version(), *nvrtc.OPTIONS]), make)
    return Binary(entry.path, entry.cached, **entry.facts)
