"""What a build is asked to do, and the device that it does it on."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kgen.build.shards import Shard
from kgen.errors import Error
from kgen.runtime import gpu
from kgen.tables.targets import DEFAULT_TARGET, Target
from kgen.toolchain import host


@dataclass(frozen=True)
class Machine:
    """Where checks run."""

    target: Target
    device: Literal["gpu", "cpu", "none"]
    name: str | None = None
    identity: str = ""  # a pass holds only on a device that has the same
    gpu_bytes: int = 0  # free


@dataclass(frozen=True)
class Settings:
    machine: Machine
    out: Path
    jobs: int
    limit_s: float
    tuned: bool = True
    shard: Shard | None = None
    scheduler: str | None = None
    whole: bool = False  # nothing was filtered out, so any other source under `out` is stale
    edges: bool = True
    recheck: bool = False  # cached passes and times are not used

    @property
    def target(self) -> Target:
        return self.machine.target

    @property
    def device(self) -> Literal["gpu", "cpu", "none"]:
        return self.machine.device

    @property
    def device_name(self) -> str | None:
        return self.machine.name


def this_machine(device: str, named: Target | None) -> Machine:
    """What `--device` and `--target` come to here."""
    looks = (device == "auto" or not named) and _has_driver()
    card = gpu.Gpu() if device == "gpu" or (looks and gpu.is_present()) else None
    target = named or (card.target if card else DEFAULT_TARGET)
    if card and device in ("auto", "gpu") and card.can_run(target):
        runtime = card.xp.cuda.runtime
        identity = f"{card.name}, {card.sm_count} SMs, driver {runtime.driverGetVersion()}, CuPy {card.xp.__version__}"
        return Machine(target, "gpu", card.name, identity, runtime.memGetInfo()[0])
    if card and device == "gpu":
        raise Error(f"the {card.name} cannot run code for {target.name}", hint="use --device cpu")
    if device == "none":
        return Machine(target, "none")
    return Machine(target, "cpu", "emulator", f"{host.compiler_version()} {host.emulator_digest()}")


def _has_driver() -> bool:
    """NVIDIA's or AMD's. Asking CuPy takes most of a second."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return any(Path(node).exists() for node in ("/dev/kfd", "/dev/dxg"))
    return True
