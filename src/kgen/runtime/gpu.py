"""Runs instances on a GPU, NVIDIA's or AMD's. CuPy's RawModule loads them."""

from collections.abc import Callable
from typing import Any, Literal

from kgen.errors import Error, Failure
from kgen.plan import Choice, Instance, Launch
from kgen.runtime.device import Arguments
from kgen.runtime.launcher import Launcher
from kgen.tables.functions import Array
from kgen.tables.targets import TARGETS, Target
from kgen.toolchain.binary import compile_instance


def is_present() -> bool:
    try:
        import cupy

        return bool(cupy.cuda.is_available())
    except (ImportError, RuntimeError):
        return False


class Gpu:
    """The GPU that is current in CuPy."""

    kind: Literal["gpu", "cpu"] = "gpu"

    def __init__(self) -> None:
        if not is_present():
            raise Error("no GPU was found", hint="it needs a driver and CuPy; `kgen doctor` says what is missing")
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
            return target == mine  # each generation has its own matrix instructions
        return (
            target.dialect == mine.dialect
            and target.features <= mine.features
            and target.shared_bytes <= mine.shared_bytes
        )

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
            module = self.xp.RawModule(path=str(compile_instance(instance, self.target).path))
            function = module.get_function(launch.entry)
            if self.target.dialect == "cuda":  # AMD's limit needs no raising
                function.max_dynamic_shared_size_bytes = launch.shared_bytes
            self._functions.setdefault(key, function)
        return self._functions[key]

    def bind(self, choice: Choice, arguments: Arguments) -> Launcher:
        return Launcher(choice, arguments, self.sm_count, self.function)

    def prepare(self, choice: Choice, arguments: Arguments, reverse: bool = False) -> Callable[[], None]:
        launcher, addresses = self.bind(choice, arguments), [buffer.address for buffer in arguments.buffers.values()]
        return lambda: launcher(addresses, arguments.scalars, self.xp.cuda.get_current_stream().ptr)


def _architecture(properties: dict[str, Any]) -> str:
    """Only ROCm's CuPy has the first key. Its value reads like gfx942:sramecc+:xnack-."""
    if "gcnArchName" in properties:
        return str(properties["gcnArchName"].decode().partition(":")[0])
    return f"sm_{properties['major']}{properties['minor']}"
