from pathlib import Path
from typing import Annotated

import typer

from kgen.cli import options
from kgen.errors import Error


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", callback=options.check_input, help="Another tool's file.")],
    out: options.Out,
    json_file: options.JsonFile = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="The element type of an op table's rows.")] = None,
    format_name: Annotated[
        str | None, typer.Option("--from", metavar="FORMAT", help="The file's format. Default: told from its content.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace specs even if they were edited.")] = False,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="List the lines that cannot be read, and import the rest.")
    ] = False,
) -> None:
    """Write another tool's file as specs."""
    from kgen.build import results
    from kgen.cli.display import console
    from kgen.cli.listing import describe_skipped, describe_totals, listed_problems
    from kgen.importers.omissions import with_offer
    from kgen.importers.writing import write_specs
    from kgen.sources import check_kernels, import_file

    imported = import_file(file, format_name, dtype, skip_unreadable)
    try:
        library = check_kernels(imported.kernels, imported.skipped)
    except Error as error:
        raise error if skip_unreadable else with_offer(error, file) from None
    written = write_specs(imported, file, out, force)
    for line in describe_skipped(library):
        console.print(line)
    where = written[0] if len(written) == 1 else f"{len(written)} specs in {out}"
    console.print(f"wrote {describe_totals(library)} to {where}")
    if json_file:
        content = {"files": list(map(str, written)), "problems": listed_problems(library), **imported.report}
        results.write_json(json_file, content)
    raise typer.Exit(bool(library.skipped))
