"""Compiles an instance for a GPU, through the cache."""

import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kgen.emit.source import source
from kgen.plan import Instance
from kgen.tables.targets import Target
from kgen.toolchain import cache, hip, nvrtc

_COMPILERS = {"cuda": nvrtc, "hip": hip}


@dataclass(frozen=True)
class Binary:
    path: Path
    cached: bool
    compile_s: float  # when it was made
    registers: int
    spill_bytes: int
    static_shared_bytes: int  # what the compiler reserved, beyond what a launch asks for


def compiler_version(target: Target) -> str:
    return str(_COMPILERS[target.dialect].version())


def compile_instance(instance: Instance, chip: Target | None = None) -> Binary:
    """`chip` is the GPU that will run it, where that is a later one than the instance's target."""
    text, architecture = source(instance), (chip or instance.target).name
    compiler = _COMPILERS[instance.target.dialect]

    def make() -> tuple[bytes, dict[str, Any]]:
        started = time.perf_counter()
        content, resources = compiler.compile_source(text, architecture)
        return content, {"compile_s": round(time.perf_counter() - started, 3), **resources}

    key = cache.digest([text, architecture, compiler.version(), *compiler.OPTIONS, *(x.name for x in fields(Binary))])
    entry = cache.find_or_make("binary", key, make)
    return Binary(entry.path, entry.cached, **entry.facts)
