"""The order in which Hopper's blocks take attention's tiles."""

from dataclasses import dataclass

from kgen.engines.attention.facts import Facts
from kgen.engines.attention.writing import Writer
from kgen.engines.pipeline.kernel import hop_of
from kgen.engines.pipeline.order import TileOrder
from kgen.normal.attention import Scored, varies
from kgen.normal.loops import extent_of
from kgen.symbolic import ceil_div, maximum


@dataclass(frozen=True)
class LongestFirst(TileOrder):
    template = "attention/order.j2"
    counts: dict[str, str]
    wave: str
    head: str
    is_uneven: bool  # some rows have more keys than others
    last_first: bool


def longest_first(writer: Writer[Scored], facts: Facts, rows: int, parts: int, resident: int) -> LongestFirst:
    form, params = writer.form, writer.params
    batch, tiles = extent_of(form.batch) * parts, ceil_div(extent_of(form.m), rows)
    is_uneven = form.keep is not None and varies(form.keep, form.m)
    jobs, hop = batch * tiles, hop_of(batch * tiles, 1, resident)
    paired = maximum(0, jobs // (hop * 2) - 1) * hop * 2
    sizes = {"batch": batch, "hop": hop, "waves": ceil_div(jobs, hop), "paired": paired}
    sizes |= {"cut_head": paired // tiles, "taken": paired % tiles}
    return LongestFirst(
        most_jobs=jobs,
        jobs=params.count("jobs", jobs),
        counts={name: params.count(name, x) for name, x in {"rows": tiles, **(sizes if is_uneven else {})}.items()},
        wave=params.quotient("job", "hop", hop) if is_uneven else "",
        head=params.quotient("turn", "rows", tiles),
        is_uneven=is_uneven,
        last_first=facts.kept[-1] >= facts.kept[0],
    )
