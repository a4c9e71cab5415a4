from pathlib import Path
from typing import Annotated

import typer

from kgen.cli import options


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", callback=options.check_input, help="Another tool's file.")],
    out: options.Out,
    json_file: options.JsonFile = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="The element type of an op table's rows.")] = None,
    format_name: Annotated[
        str | None, typer.Option("--from", metavar="FORMAT", help="The file's format. Default: told from its content.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace specs even if they were edited.")] = False,
) -> None:
    """Write another tool's file as specs."""
    from kgen.build import results
    from kgen.cli.display import console
    from kgen.cli.listing import describe_skipped, describe_totals, listed_problems
    from kgen.importers.writing import write_specs
    from kgen.sources import check_kernels, import_file

    imported = import_file(file, format_name, dtype)
    library = check_kernels(imported.kernels, imported.skipped)
    written = write_specs(imported, file, out, force)
    for line in describe_skipped(library):
        console.print(line)
    where = written[0] if len(written) == 1 else f"{len(written)} specs in {out}"
    console.print(f"wrote {describe_totals(library)} to {where}")
    if json_file:
        content = {"files": list(map(str, written)), "problems": listed_problems(library), **imported.report}
        results.write_json(json_file, content)
    raise typer.Exit(bool(library.skipped))
