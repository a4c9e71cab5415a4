"""What the terminal shows."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import rich.progress
import typer
from rich.console import Console

from kgen.build.results import write_json

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(doing: str, items: Iterable[Any], count: int) -> Iterable[Any]:
    stderr = Console(stderr=True)
    return rich.progress.track(items, doing, count, console=stderr, transient=True, disable=not stderr.is_terminal)


def show_results(results: dict[str, Any]) -> None:
    problems = results["problems"]
    for problem in problems:
        if problem["reason"]:
            console.print(f"{problem['source']}: {problem['name']}: {problem['status']}: {problem['reason']}")
    counts = Counter(problem["status"] for problem in problems)
    console.print(f"{len(problems)} problems: {', '.join(f'{count} {status}' for status, count in counts.items())}")


def conclude(results: dict[str, Any], json_file: Path | None) -> NoReturn:
    """Write the results, show them, and end with the status that they call for."""
    if json_file:
        write_json(json_file, results)
    show_results(results)
    raise typer.Exit(any(problem["status"] in ("failed", "unsupported") for problem in results["problems"]))
