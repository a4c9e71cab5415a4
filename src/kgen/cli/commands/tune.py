from pathlib import Path
from typing import Annotated

from typer import Option

from kgen.cli import options


def command(
    paths: options.Paths,
    only: options.Only = None,
    grad: options.Grad = False,
    budget: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Start no problem after this long. A second run goes on.")
    ] = 600,
    candidates: Annotated[int, Option(min=1, help="How many schedules to time for each problem.")] = 12,
    again: Annotated[bool, Option("--again", help="Also tune the problems that the table already has.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write DIR/tuning/TARGET.tsv. Default: the table nearest to the first path."),
    ] = None,
    target: options.TargetName = None,
    jobs: options.Jobs = None,
    json_file: options.JsonFile = None,
    timeout: options.TimeLimit = options.DEFAULT_TIME_LIMIT,
) -> None:
    """Time the most promising schedules on the GPU, and keep the fastest in a tuning table."""
    from kgen.build.workers import core_count
    from kgen.cli import tuning
    from kgen.cli.loading import load
    from kgen.engines.tuning import nearest_table, table_path
    from kgen.errors import Error
    from kgen.runtime.gpu import Gpu
    from kgen.tables.targets import target_named
    from kgen.tune import search

    library, gpu = load(paths, only, grad), Gpu()
    if target and target_named(target) != gpu.target:
        raise Error(f"the {gpu.name} is {gpu.target.name}", hint=f"tune for {target} on such a card")
    table = table_path(out, gpu.target) if out else nearest_table(paths[0], gpu.target)
    settings = search.Search(gpu.target, gpu.name, table, candidates, budget, jobs or core_count(), timeout)
    subjects = search.pending(library.problems, settings, again)
    tuning.show(search.tune(subjects, settings), len(subjects), settings, json_file)
