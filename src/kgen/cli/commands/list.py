from kgen.cli import options


def command(
    paths: options.Paths, only: options.Only = None, grad: options.Grad = False, json_file: options.JsonFile = None
) -> None:
    """Parse, and list the problems."""
    from kgen.build import results
    from kgen.cli.display import console
    from kgen.cli.listing import describe_skipped, describe_totals, listed_problems
    from kgen.cli.loading import load

    library = load(paths, only, grad)
    lines = [problem.name + (f" repeat {problem.repeat}" if problem.repeat > 1 else "") for problem in library.problems]
    console.out("\n".join([*lines, *describe_skipped(library), describe_totals(library)]))
    if json_file:
        results.write_json(json_file, {"target": None, "device": None, "problems": listed_problems(library)})
