from pathlib import Path
from typing import Annotated

import typer

from kgen.cli import options


def command(
    files: Annotated[list[Path], typer.Argument(metavar="RESULTS...", help="What --json wrote: all of the shards.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", callback=options.check_output, help="Write the page to this file.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Earlier results. Exit 1 only for what broke or slowed since.")
    ] = None,
    noise: Annotated[float, typer.Option(min=0, metavar="PERCENT", help="By how much a time may grow.")] = 10.0,
    json_file: options.JsonFile = None,
    junit_file: options.JunitFile = None,
) -> None:
    """Merge results into a page, and compare them with earlier ones."""
    from kgen.cli import display
    from kgen.errors import Error
    from kgen.files import write_file
    from kgen.report.baseline import compare
    from kgen.report.merge import merge
    from kgen.report.page import render_page

    inputs = {path.resolve() for path in (*files, baseline) if path}
    if clash := next((path for path in (html, junit_file) if path and path.resolve() in inputs), None):
        raise Error(f"{clash} holds results, and would be overwritten", hint="name another file")
    results = merge(files)
    comparison = compare(merge([baseline]), results, noise / 100) if baseline else None
    if html:
        write_file(html, render_page(results, comparison))
    status = display.present(results, json_file, junit_file)
    if comparison:
        for line in (*(f"{item.name}: {item.what}" for item in comparison.regressions), *comparison.notes):
            display.console.print(line)
        display.console.print(f"{display.counted(len(comparison.regressions), 'regression')} since {baseline}")
        status = int(bool(comparison.regressions))
    raise typer.Exit(status)
