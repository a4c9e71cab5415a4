"""Runs instances on a GPU, NVIDIA's or AMD's. CuPy's RawModule loads them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from kgen.errors import Error, Failure
from kgen.installation import install_command
from kgen.plan import Choice, Instance, Launch
from kgen.runtime.device import Arguments
from kgen.runtime.launcher import Binder, Launcher
from kgen.tables.functions import Array
from kgen.tables.targets import TARGETS, Target
from kgen.toolchain.binary import compile_instance

_LEAST_DRIVER = 13000  # as CUDA numbers it; NVRTC 13's binaries load on no earlier one
_DRIVER = "NVIDIA's driver 580 or later"


def device_count() -> int:
    """At least one: if there is none, the error says what is missing."""
    try:
        import cupy

        # Not `is_available`: while one thread is finding out, it tells the others that there is none.
        count: int = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            hint = f"if there is one: {install_command('rocm' if Path('/dev/kfd').exists() else 'cuda13')}"
            raise Error("no GPU was found: CuPy is not installed", hint=hint) from None
        raise Error(f"no GPU was found: {str(error).strip()}", hint=f"kgen needs {_DRIVER}, or ROCm 7") from None
    if not count:
        raise Error("no GPU was found", hint="see whether CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES hides it")
    return count


def is_present() -> bool:
    try:
        device_count()
    except Error:
        return False
    return True


class Gpu:
    """The GPU that is current in CuPy."""

    kind: Literal["gpu", "cpu"] = "gpu"

    def __init__(self) -> None:
        device_count()
        import cupy

        self.xp: Any = cupy
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        self.name: str = properties["name"].decode()
        self.sm_count: int = properties["multiProcessorCount"]
        architecture = _architecture(properties)
        target = TARGETS.get(architecture) or TARGETS.get(f"{architecture}a")
        if target is None:
            raise Error(f"{self.name} is {architecture}, which is no target", hint=f"they are {', '.join(TARGETS)}")
        self.target: Target = target
        self._functions: dict[tuple[str, str], Any] = {}

    def can_run(self, target: Target) -> bool:
        """Whether source for `target` works here, once it is compiled for this chip."""
        mine = self.target
        if mine.dialect == "hip":
            return (target.twin_of or target.name) == (mine.twin_of or mine.name)  # each has its own instructions
        return (
            target.dialect == mine.dialect
            and target.features <= mine.features
            and target.shared_bytes <= mine.shared_bytes
        )

    def check_driver(self) -> None:
        """CuPy for CUDA 12 is content with an older driver, whose own refusal of a binary names no cause."""
        if self.target.dialect == "cuda" and (version := self.xp.cuda.runtime.driverGetVersion()) < _LEAST_DRIVER:
            cause = (
                f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}, and kgen's binaries are for CUDA 13"
            )
            raise Error(cause, hint=f"install {_DRIVER}; the cuda12 extra needs it too")

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def synchronise(self) -> None:
        try:
            self.xp.cuda.get_current_stream().synchronize()
        except self.xp.cuda.runtime.CUDARuntimeError as error:
            raise Failure(f"the GPU reported {error}") from None

    def function(self, instance: Instance, launch: Launch) -> Any:
        """Modules are never unloaded, since a captured graph may launch their kernels at any time."""
        key = (instance.name, launch.entry)
        if key not in self._functions:
            self.check_driver()
            module = self.xp.RawModule(path=str(compile_instance(instance, self.target).path))
            function = module.get_function(launch.entry)
            if self.target.dialect == "cuda":  # AMD's limit needs no raising
                function.max_dynamic_shared_size_bytes = launch.shared_bytes
            self._functions.setdefault(key, function)
        return self._functions[key]

    def load(self, choice: Choice) -> None:
        for instance, launch in choice.launches:
            self.function(instance, launch)

    def binder(self, choice: Choice, arguments: Arguments) -> Binder:
        return Binder(choice, arguments, self.function)

    def bind(self, choice: Choice, arguments: Arguments) -> Launcher:
        return self.binder(choice, arguments)(arguments.values(self.sm_count))

    def prepare(self, choice: Choice, arguments: Arguments, reverse: bool = False) -> Callable[[], None]:
        launcher, addresses = self.bind(choice, arguments), [buffer.address for buffer in arguments.buffers.values()]
        return lambda: launcher(addresses, arguments.scalars, self.xp.cuda.get_current_stream().ptr)


def _architecture(properties: dict[str, Any]) -> str:
    """Only ROCm's CuPy has the first key. Its value reads like gfx942:sramecc+:xnack-."""
    if "gcnArchName" in properties:
        return str(properties["gcnArchName"].decode().partition(":")[0])
    return f"sm_{properties['major']}{properties['minor']}"
