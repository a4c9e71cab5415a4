from typing import Annotated

from typer import Option

from kgen.cli import options


def command(
    paths: options.Paths,
    target: options.TargetName = None,
    only: options.Only = None,
    grad: options.Grad = False,
    no_tuning: options.NoTuning = False,
    alternatives: Annotated[int, Option(min=0, help="How many of the schedules that lost to show.")] = 5,
) -> None:
    """Show each problem's schedule, what it costs, and what lost or was rejected, and why."""
    import typer

    from kgen.build import settings
    from kgen.cli.explaining import explain
    from kgen.cli.loading import load
    from kgen.tables.targets import target_named

    library = load(paths, only, grad)
    chip = settings.this_machine("none", target_named(target) if target else None).target
    refused = bool(library.skipped)
    for problem in library.problems:
        lines, built = explain(problem, chip, not no_tuning, alternatives)
        print(*lines, sep="\n", end="\n\n", flush=True)
        refused |= not built
    for item in library.skipped:
        print(f"{item.name}\n  unsupported: {item.reason}\n")
    raise typer.Exit(int(refused))
