from typing import Annotated

from typer import Option

from kgen.cli import options


def command(
    paths: options.Paths,
    only: options.Only = None,
    grad: options.Grad = False,
    compiled: Annotated[
        bool, Option("--compile", help="Race torch.compile too, also with max-autotune. It takes seconds a problem.")
    ] = False,
    no_autotune: Annotated[
        bool, Option("--no-autotune", help="With --compile, race only its default mode, which compiles much sooner.")
    ] = False,
    target: options.TargetName = None,
    jobs: options.Jobs = None,
    out: options.Out = options.DEFAULT_OUT,
    json_file: options.JsonFile = None,
    timeout: options.TimeLimit = options.DEFAULT_TIME_LIMIT,
    no_tuning: options.NoTuning = False,
    no_edges: Annotated[bool, Option("--no-edges", help="Check each problem, but not edge sizes.")] = False,
) -> None:
    """Race cuBLASLt, cuDNN and PyTorch on the GPU, and check that they agree with kgen."""
    import importlib.util
    from dataclasses import replace

    from kgen.bench import run, summary
    from kgen.cli import display, settings
    from kgen.cli.loading import load
    from kgen.errors import Error

    if no_autotune and not compiled:
        raise Error("--no-autotune is about torch.compile, which is not raced", hint="add --compile")
    library = load(paths, only, grad)
    resolved = settings.resolve(target, options.DeviceChoice.GPU, out, jobs, timeout, not no_tuning)
    if not importlib.util.find_spec("torch"):
        raise Error("the peers are reached through PyTorch, which is not installed", hint="pip install torch")
    modes = run.COMPILER_MODES[: 1 if no_autotune else None] if compiled else ()
    results = run.bench(library, replace(resolved, edges=not no_edges), display.track, modes)
    figures = summary.summary(results["problems"])
    try:
        display.conclude(results | {"summary": figures}, json_file)
    finally:
        for line in (*summary.describe(figures), *summary.describe_refusals(results["problems"])):
            display.console.print(line)
