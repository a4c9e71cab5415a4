"""Resolves the options that depend on the machine."""

from pathlib import Path

from kgen.build.settings import Settings, this_machine
from kgen.build.shards import parse_shard
from kgen.build.workers import core_count
from kgen.cli.options import DeviceChoice
from kgen.tables.targets import target_named


def resolve(
    target: str | None,
    device: DeviceChoice,
    out: Path,
    jobs: int | None,
    limit_s: float,
    tuned: bool,
    shard: str | None = None,
    scheduler: str | None = None,
) -> Settings:
    named, part = target_named(target) if target else None, None if shard is None else parse_shard(shard)
    if scheduler is None:
        machine = this_machine(device.value, named)
    else:
        from kgen.build.cluster import cluster_machine

        machine = cluster_machine(scheduler, device.value, named)
    return Settings(machine, out, jobs or core_count(), limit_s, tuned, part, scheduler)
