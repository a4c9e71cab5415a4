from typing import Annotated

from typer import Option

from kgen.cli import options


def command(
    paths: options.Paths,
    target: options.TargetName = None,
    device: options.DeviceKind = options.DeviceChoice.AUTO,
    only: options.Only = None,
    grad: options.Grad = False,
    shard: options.ShardText = None,
    jobs: options.Jobs = None,
    out: options.Out = options.DEFAULT_OUT,
    json_file: options.JsonFile = None,
    junit_file: options.JunitFile = None,
    timeout: options.TimeLimit = options.DEFAULT_TIME_LIMIT,
    no_tuning: options.NoTuning = False,
    recheck: Annotated[bool, Option("--recheck", help="Check and time again what has passed before.")] = False,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this dask.distributed cluster.")] = None,
) -> None:
    """Generate, compile, validate and time."""
    from dataclasses import replace

    from kgen.build import pipeline
    from kgen.cli import display, settings
    from kgen.cli.loading import load

    library = load(paths, only, grad)
    resolved = settings.resolve(target, device, out, jobs, timeout, not no_tuning, shard, scheduler)
    results = pipeline.build(library, replace(resolved, whole=not only, recheck=recheck), display.track)
    display.conclude(results, json_file, junit_file)
