"""Compiles the emulator, and instances for it, with the host's C++ compiler."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kgen.emit.source import EMULATOR, source
from kgen.errors import Error, Failure
from kgen.plan import Instance
from kgen.resources import data_dir
from kgen.toolchain import cache
from kgen.toolchain.tether import run_tethered

_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-w")
# An instance finds the emulator's functions, and the standard libraries', in the process that loads it.
# Reading those libraries' symbols would be a sixth of the time to compile it.
_LATE_BINDING = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib", "-lgcc")


def _command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    try:
        return subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        hint = "install g++ or clang++, or name one in CXX; `--device none` compiles without running"
        raise Error(f"the emulator needs a C++ compiler, and `{shlex.join(command)}` does not run", hint=hint) from None


def compiler_version() -> str:
    return _version(_command())


@functools.cache
def emulator_digest() -> str:
    return cache.digest(path.read_bytes() for path in sorted((data_dir("templates") / "emulator").iterdir()))


def _library(text: str, flags: tuple[str, ...]) -> Path:
    def make() -> tuple[bytes, dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            output, include = Path(folder) / "library.so", data_dir("templates") / "emulator"
            command = [*_command(), *_FLAGS, f"-I{include}", "-x", "c++", "-", *flags, "-o", str(output)]
            result = run_tethered(command, text)
            if result.returncode:
                raise Failure(f"the host's compiler refused the source:\n{result.stderr.strip()[:4000]}")
            return output.read_bytes(), {}

    key = cache.digest([text, emulator_digest(), compiler_version(), *_FLAGS, *flags])
    return cache.find_or_make("emulated", key, make).path


def emulator_library() -> Path:
    return _library('#include "runtime.cpp"\n', ("-O3", "-fno-semantic-interposition", "-fno-math-errno"))


def instance_library(instance: Instance) -> Path:
    # The first line names the target, and is often all in which two targets' instances differ.
    _, line_end, rest = source(instance, EMULATOR).partition("\n")
    # Hidden visibility keeps one instance's inline functions from standing in for another's.
    return _library(line_end + rest, ("-O1", "-fvisibility=hidden", *_LATE_BINDING))
