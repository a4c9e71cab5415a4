"""CUDA source to a cubin, with no GPU and no driver."""

import functools
import re
from typing import Any

from kgen.errors import Error, Failure
from kgen.installation import install_command

# NVRTC's own cache drops ptxas's report.
OPTIONS = ("-std=c++17", "--ptxas-options=-v", "--no-cache")


@functools.cache
def version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise Error(f"NVRTC cannot be loaded: {error}", hint=install_command()) from None
    return f"NVRTC {major}.{minor}"


def compile_source(source: str, architecture: str) -> tuple[bytes, dict[str, Any]]:
    """The cubin, and what its kernels use."""
    from cuda.bindings import nvrtc

    options = [option.encode() for option in (f"-arch={architecture}", *OPTIONS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        # Serialised wgmmas are right but several times slower, which is a fault of the template.
        if status != 0 or "instructions are serialized" in log:
            raise Failure(f"NVRTC refused the source:\n{log.strip()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
    # An array that is indexed at run time is on the stack too, though ptxas calls that no spill.
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    spills = sum(max(map(int, frame)) for frame in frames)
    shared = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
    return bytes(cubin), {"registers": registers, "spill_bytes": spills, "static_shared_bytes": shared}
