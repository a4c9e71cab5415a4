"""The `kgen` command. Each module in `commands` has a `command`, and imports what it needs only when that runs."""

import gc
import importlib
import io
import pkgutil
import sys
import warnings
from typing import Annotated

import typer

from kgen.cli import commands
from kgen.errors import Error, Failure, Unsupported


def _show_version(asked: bool) -> None:
    if asked:
        from kgen.doctor import version

        print(f"kgen {version()}")
        raise typer.Exit


def _common_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def application() -> typer.Typer:
    app = typer.Typer(
        help="Declare a GPU kernel; get flat CUDA or HIP that is compiled, validated and timed.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_common_options)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name.rstrip("_"))(importlib.import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main() -> None:
    gc.set_threshold(100_000)  # specs become many small objects that all live to the end
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    warnings.formatwarning = lambda message, category, filename, lineno, line=None: f"warning: {message}\n"
    try:
        application()(prog_name="kgen")
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(1 if isinstance(error, Failure | Unsupported) else 2)
    except OSError as error:  # such as a full disk, wherever it shows
        print(error, file=sys.stderr)
        sys.exit(2)
