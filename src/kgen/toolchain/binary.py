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

    entry = cache.find_or_make("binary", _key(text, chip or instance.target), make)
    return Binary(entry.path, entry.cached, **entry.facts)


def find_binary(text: str, chip: Target) -> Binary | None:
    """What the cache holds for an instance's source."""
    entry = cache.find("binary", _key(text, chip))
    return Binary(entry.path, entry.cached, **entry.facts) if entry else None


def _key(text: str, chip: Target) -> str:
    compiler = _COMPILERS[chip.dialect]
    return cache.digest([text, chip.name, compiler.version(), *compiler.OPTIONS, *(x.name for x in fields(Binary))])
