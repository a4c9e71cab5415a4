from pathlib import Path
from typing import Annotated

from typer import Argument, Option

# Each file of a new library, and its template.
_FILES = {
    "specs/kernels.kgen": "kernels.kgen",
    "requirements.txt": "requirements.txt",
    ".github/workflows/kernels.yml": "workflow.yml",
    ".gitignore": "gitignore",
}


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the library goes. No file there is replaced.")],
    requirement: Annotated[
        str | None,
        Option(metavar="TEXT", help="What the workflow tells pip to install. Default: kgen, from where this one came."),
    ] = None,
) -> None:
    """Start a library of kernels: a spec, a workflow and a .gitignore."""
    import os
    import shlex

    from kgen.doctor import installed_from
    from kgen.emit.templates import render
    from kgen.errors import Error, cannot

    requirement = requirement or installed_from()
    if not requirement.isprintable():
        raise Error("the requirement must be one line of text", hint="such as: kgen @ git+URL")
    try:
        for file, template in _FILES.items():
            path = folder / file
            if os.path.lexists(path):
                print(f"kept  {path}")
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(f"init/{template}", requirement=requirement), encoding="utf-8")
            print(f"wrote {path}")
    except OSError as error:
        raise cannot(f"write to {folder}", error) from None
    if "file://" in requirement:
        print("requirements.txt names a place on this machine; for CI, change it to one that CI can reach")
    print(f"next: kgen build {shlex.quote(str(folder / 'specs'))}")
