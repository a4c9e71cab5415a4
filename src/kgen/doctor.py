"""Finds out which kgen this is, and which of its tools this machine has."""

import importlib.metadata
import importlib.util
import json
import platform
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kgen.errors import Error
from kgen.resources import PACKAGE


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


def installed_from() -> str:
    """A requirement for this very kgen. The bare name is not enough: an index may hold another project under it."""
    try:
        origin = json.loads(importlib.metadata.distribution("kgen").read_text("direct_url.json") or "null")
    except importlib.metadata.PackageNotFoundError:
        origin = {"url": PACKAGE.parents[1].as_uri()}
    if origin is None:
        return f"kgen=={version()}"
    vcs = origin.get("vcs_info")
    return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else str(origin["url"])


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
        raise Error("it is not installed", hint=f"pip install 'kgen[{extra}]'")
    return version(name)


def _gpus() -> str:
    from kgen.runtime import gpu

    if not importlib.util.find_spec("cupy"):
        extra = "rocm" if shutil.which("rocminfo") else "cuda13"
        raise Error("CuPy is not installed", hint=f"if there is a GPU: pip install 'kgen[{extra}]'")
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        hint = "NVIDIA's need a driver of version 580 or later; without a GPU, kernels run on the emulator"
        raise Error(f"CuPy finds none: {str(error).strip()}", hint=hint) from None
    card = gpu.Gpu()
    return f"{card.name} ({card.target.name}), of {count} in all, through CuPy {cupy.__version__}"


def _cache() -> str:
    from kgen.toolchain import cache

    cache.store("doctor", "probe", b"", {})
    cache.forget("doctor", "probe")
    return str(cache.cache_dir())
