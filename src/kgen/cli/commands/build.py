from kgen.cli import options


def command(
    paths: options.Paths,
    target: options.TargetName = None,
    device: options.DeviceKind = options.DeviceChoice.AUTO,
    only: options.Only = None,
    jobs: options.Jobs = None,
    out: options.Out = options.DEFAULT_OUT,
    json_file: options.JsonFile = None,
    timeout: options.TimeLimit = options.DEFAULT_TIME_LIMIT,
    no_tuning: options.NoTuning = False,
) -> None:
    """Generate, compile, validate and time."""
    from kgen.build import pipeline, runs
    from kgen.cli import display, settings
    from kgen.sources import load_paths

    library = runs.only(load_paths(paths), only or ())
    outcome = pipeline.build(
        library, settings.resolve(target, device, out, jobs, timeout, not no_tuning), display.track
    )
    display.conclude(outcome, json_file)
