from typing import Annotated

from typer import Option

from kgen.cli import options

_SECONDS_A_DAY = 86400


def command(
    older_than: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Remove what no build has used for so long.")
    ] = None,
    max_size: Annotated[
        float | None, Option(min=0, metavar="MB", help="Remove the least recently used until the rest fits.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove everything.")] = False,
    json_file: options.JsonFile = None,
) -> None:
    """Show the cache, and prune it."""
    import math

    from kgen.build.results import write_json
    from kgen.toolchain import cache, pruning

    held = pruning.contents()
    if clear or older_than is not None or max_size is not None:
        max_age_s = -math.inf if clear else math.inf if older_than is None else older_than * _SECONDS_A_DAY
        removed = pruning.prune(held, max_age_s, math.inf if max_size is None else max_size * 1e6)
        print(f"removed {len(removed):,} entries, {sum(item.bytes for item in removed) / 1e6:,.1f} MB")
        held = pruning.contents()
    kinds = {kind: [item.bytes for item in held if item.kind == kind] for kind in sorted({item.kind for item in held})}
    print(cache.cache_dir())
    for kind, sizes in [*kinds.items(), ("total", [item.bytes for item in held])]:
        print(f"  {kind:<10}{len(sizes):>8,} entries{sum(sizes) / 1e6:>10,.1f} MB")
    if json_file:
        rows = [{"kind": kind, "entries": len(sizes), "bytes": sum(sizes)} for kind, sizes in kinds.items()]
        write_json(json_file, {"folder": str(cache.cache_dir()), "kinds": rows})
