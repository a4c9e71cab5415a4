from pathlib import Path
from typing import Annotated

import typer

from kgen.cli import options


def command(
    paths: options.Paths,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; name what has drifted, and exit 1.")] = False,
    target: Annotated[str | None, typer.Option("--target", help="The GPU to generate for. Default: sm_90a.")] = None,
    only: options.Only = None,
    grad: options.Grad = False,
    shard: options.ShardText = None,
    jobs: options.Jobs = None,
    out: options.Out = options.DEFAULT_OUT,
    json_file: options.JsonFile = None,
    no_tuning: options.NoTuning = False,
    keep: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Have git keep only these specs' sources. The lock remembers it."),
    ] = None,
) -> None:
    """Write the sources and their lock, and nothing else."""
    from kgen.build.shards import parse_shard
    from kgen.build.workers import core_count
    from kgen.cli import generating
    from kgen.cli.loading import load
    from kgen.errors import Error
    from kgen.tables.targets import DEFAULT_TARGET, target_named

    if keep and (only or shard):
        raise Error("--keep is about the whole lock", hint="leave out --only and --shard")
    request = generating.Request(
        target_named(target) if target else DEFAULT_TARGET,
        out,
        jobs or core_count(),
        tuned=not no_tuning,
        shard=None if shard is None else parse_shard(shard),
        whole=not only and not shard,
        keep=keep or (),
    )
    raise typer.Exit(generating.generate(load(paths, only, grad), request, check, json_file))
