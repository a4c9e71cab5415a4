"""Resolves the options that depend on the machine."""

import os
from pathlib import Path

from kgen.build.pipeline import Settings
from kgen.cli.options import DeviceChoice
from kgen.errors import Error
from kgen.runtime import gpu
from kgen.tables.targets import DEFAULT_TARGET, target_named


def resolve(
    target: str | None, device: DeviceChoice, out: Path, jobs: int | None, limit_s: float, tuned: bool
) -> Settings:
    named = target_named(target) if target else None
    present = gpu.Gpu() if device == DeviceChoice.GPU or gpu.is_present() else None
    chosen = named or (present.target if present else DEFAULT_TARGET)
    rest = (out, jobs or os.cpu_count() or 1, limit_s, tuned)
    if present and device in (DeviceChoice.AUTO, DeviceChoice.GPU) and present.can_run(chosen):
        return Settings(chosen, "gpu", present.name, *rest)
    if present and device == DeviceChoice.GPU:
        raise Error(f"the {present.name} cannot run code for {chosen.name}", hint="use --device cpu")
    if device == DeviceChoice.NONE:
        return Settings(chosen, "none", None, *rest)
    return Settings(chosen, "cpu", "emulator", *rest)
