from typing import Annotated

from typer import Option

from kgen.cli import options


def command(
    paths: options.Paths,
    out: options.Out,
    name: Annotated[str, Option(help="The library's name, which starts its functions' names.")] = "kernels",
    target: Annotated[
        list[str] | None, Option(help="A GPU to serve, such as sm_90a (the default). Repeat it for several.")
    ] = None,
    only: options.Only = None,
    grad: options.Grad = False,
    jobs: options.Jobs = None,
    no_tuning: options.NoTuning = False,
) -> None:
    """Write a C library with its binaries and a CMake project. It needs no GPU."""
    from kgen.build.workers import core_count
    from kgen.cli import display
    from kgen.cli.loading import load
    from kgen.export.library import Export, export
    from kgen.tables.targets import DEFAULT_TARGET, target_named

    library = load(paths, only, grad)
    targets = tuple(dict.fromkeys(map(target_named, target or [DEFAULT_TARGET.name])))
    count = export(library, Export(name, targets, not no_tuning), out, jobs or core_count(), display.track)
    what = f"{display.counted(len(library.programs), 'kernel')} as {display.counted(count, 'instance')}"
    display.console.print(f"wrote {what} for {', '.join(x.name for x in targets)} to {out}; none was run")
