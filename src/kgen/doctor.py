"""Finds out which kgen this is, and which of its tools this machine has."""

import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kgen.errors import Error
from kgen.installation import install_command


@dataclass(frozen=True)
class Finding:
    subject: str
    use: str
    found: bool
    detail: str  # what was found, or why nothing was
    hint: str | None = None
    needed: bool = False  # `kgen build` cannot do without it


def version(package: str = "kgen") -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"


def findings() -> Iterator[Finding]:
    from kgen.toolchain import hip, host, nvrtc

    yield Finding("kgen", "", True, f"{version()}, on Python {platform.python_version()}")
    yield _look("NVRTC", "compiles for NVIDIA", nvrtc.version, needed=True)
    yield _look("HIP compiler", "compiles for AMD", hip.version)
    yield (gpu := _look("GPU", "validates at full size, times and tunes", _gpus))
    yield _look("C++ compiler", "builds the emulator", host.compiler_version, needed=not gpu.found)
    yield _look("PyTorch", "reaches the peers of kgen bench", lambda: _package("torch", "torch"))
    yield _look("Dask", "builds on a cluster", lambda: _package("distributed", "cluster"))
    yield _look("cache", "keeps binaries and passes", _cache, needed=True)


def _look(subject: str, use: str, probe: Callable[[], str], needed: bool = False) -> Finding:
    try:
        return Finding(subject, use, True, probe().partition("\n")[0], needed=needed)
    except Error as error:
        return Finding(subject, use, False, error.cause.partition("\n")[0], error.hint, needed)


def _package(name: str, extra: str) -> str:
    if not importlib.util.find_spec(name):
        raise Error("it is not installed", hint=install_command(extra))
    return version(name)


def _gpus() -> str:
    from kgen.runtime import gpu

    count, card = gpu.device_count(), gpu.Gpu()
    card.check_driver()
    return f"{card.name} ({card.target.name}), of {count} in all, through CuPy {card.xp.__version__}"


def _cache() -> str:
    from kgen.toolchain import cache

    cache.store("doctor", "probe", b"", {})
    cache.forget("doctor", "probe")
    return str(cache.cache_dir())
