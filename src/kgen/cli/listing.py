"""What `list` and `import` say of the problems that they read."""

from typing import Any

from kgen.build.results import listed
from kgen.cli.display import counted
from kgen.sources import Library


def listed_problems(library: Library) -> list[dict[str, Any]]:
    return [
        *(listed(problem.name, problem.program.name, problem.repeat, problem.at) for problem in library.problems),
        *(
            listed(item.name, None, item.repeat, item.at) | {"status": "unsupported", "reason": item.reason}
            for item in library.skipped
        ),
    ]


def describe_totals(library: Library) -> str:
    unsupported = f" ({len(library.skipped)} more unsupported)" if library.skipped else ""
    return f"{counted(len(library.problems), 'problem')} of {counted(len(library.programs), 'kernel')}{unsupported}"


def describe_skipped(library: Library) -> list[str]:
    return [f"{item.at.file}:{item.at.line}: {item.name}: unsupported: {item.reason}" for item in library.skipped]
