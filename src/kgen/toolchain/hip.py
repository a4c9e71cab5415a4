"""HIP source to a code object, with no GPU. The compiler is a child process: it aborts on some faults."""

import functools
import importlib.util
import os
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.errors import Error, Failure
from kgen.installation import install_command
from kgen.toolchain.tether import run_tethered

# Version 5 loads on ROCm 6 and later.
OPTIONS = ("-std=c++17", "-O3", "-nogpuinc", "-nogpulib", "-mcode-object-version=5", "-w")
_NOTE_SEGMENT, _METADATA_NOTE = 4, 32  # PT_NOTE, NT_AMDGPU_METADATA


@dataclass(frozen=True)
class _Tools:
    clang: tuple[str, ...]
    linker: tuple[str, ...]


@functools.cache
def _tools() -> _Tools:
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm") / "llvm" / "bin"
    if (rocm / "clang").is_file():
        return _Tools((str(rocm / "clang"),), (str(rocm / "ld.lld"),))
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        zig = str(Path(package.origin).with_name("zig"))
        return _Tools((zig, "clang"), (zig, "ld.lld"))
    raise Error(f"AMD targets need a compiler, and there is none in {rocm}", hint=_how_to_get())


def _how_to_get() -> str:
    return f"set ROCM_PATH, or {install_command('hip')}"


def _run(*command: str, given: str = "") -> str:
    try:
        result = run_tethered(command, given)
    except OSError as error:
        raise Error(f"{command[0]} does not run: {error.strerror}", hint=_how_to_get()) from None
    if result.returncode:
        raise Failure(f"the HIP compiler refused the source:\n{result.stderr.strip()[:4000]}")
    return result.stdout


@functools.cache
def version() -> str:
    return _run(*_tools().clang, "--version").partition("\n")[0]


def assembly(source: str, architecture: str) -> str:
    device = (f"--offload-arch={architecture}", "--offload-device-only", "-cuid=kgen")
    return _run(*_tools().clang, "-x", "hip", *device, *OPTIONS, "-S", "-", "-o", "-", given=source)


def compile_source(source: str, architecture: str) -> tuple[bytes, dict[str, Any]]:
    """The code object, and what its kernels use. Zig's clang finds no linker by itself, hence the separate steps."""
    chip = ("-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}")
    with tempfile.TemporaryDirectory() as folder:
        unlinked, linked = Path(folder) / "kernel.o", Path(folder) / "kernel.hsaco"
        text = assembly(source, architecture)
        _run(*_tools().clang, "-x", "assembler", *chip, "-c", "-", "-o", str(unlinked), given=text)
        _run(*_tools().linker, "-shared", "--no-undefined", str(unlinked), "-o", str(linked))
        content = linked.read_bytes()
    kernels = _metadata(content)["amdhsa.kernels"]
    return content, {
        "registers": max(kernel[".vgpr_count"] for kernel in kernels),
        "spill_bytes": sum(kernel[".private_segment_fixed_size"] for kernel in kernels),
        "static_shared_bytes": max(kernel[".group_segment_fixed_size"] for kernel in kernels),
    }


def _metadata(elf: bytes) -> Any:
    """The MessagePack document in a code object's notes."""
    try:
        import msgpack
    except ImportError:
        raise Error("AMD targets need the package msgpack", hint=install_command("hip")) from None

    table, entry_bytes, count = struct.unpack_from("<32xQ14xHH", elf)
    for index in range(count):
        kind, at, size = struct.unpack_from("<I4xQ16xQ", elf, table + index * entry_bytes)
        end = at + size
        while kind == _NOTE_SEGMENT and at < end:
            name_bytes, body_bytes, note = struct.unpack_from("<3I", elf, at)
            body = at + 12 + name_bytes + -name_bytes % 4
            if note == _METADATA_NOTE:
                return msgpack.unpackb(elf[body : body + body_bytes])
            at = body + body_bytes + -body_bytes % 4
    raise Failure("the code object has no metadata")
