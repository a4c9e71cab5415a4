from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the library goes. No file there is replaced.")],
    requirement: Annotated[
        str | None,
        Option(metavar="TEXT", help="What the workflow tells pip to install. Default: this kgen's address, or a copy."),
    ] = None,
) -> None:
    """Start a library of kernels: a spec, a workflow and a .gitignore."""
    import os
    import re
    import shlex

    from kgen.errors import Error, cannot
    from kgen.export.starter import REQUIREMENTS, is_local, starter_files
    from kgen.files import clear_partials, write_atomically

    if requirement and not requirement.isprintable():
        raise Error("the requirement must be one line of text", hint="such as: kgen @ git+URL")
    try:
        for file, content in starter_files(requirement, vendor=not os.path.lexists(folder / REQUIREMENTS)).items():
            path = folder / file
            if os.path.lexists(path):
                print(f"kept  {path}" + "; the workflow needs it to install kgen" * (file == REQUIREMENTS))
                continue
            clear_partials(path.parent)
            write_atomically(path, content)
            print(f"wrote {path}")
    except OSError as error:
        raise cannot(f"write to {folder}", error) from None
    if requirement and is_local(requirement):
        print("the requirement names a place on this machine; for CI, change it to one that CI can reach")
    elif requirement and re.match(r"\s*kgen(?![\w.-])[^@]*$", requirement, re.IGNORECASE):
        print("on PyPI, kgen is another project; unless your own index serves this one, write kgen @ git+URL")
    # Builds write below the working directory, where the library's .gitignore and workflow expect it.
    inside = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(re.sub('^-', './-', str(folder)))} && "
    print(f"next: {inside}kgen build specs")
