"""The order of a grouped product's tiles. Only the device knows the groups' ends, so it counts the tiles itself."""

from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.engines.contraction.operands import value_lines
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.pipeline.order import BAND_ROWS, Bands, TileOrder
from kgen.normal.contraction import Contraction, Groups
from kgen.normal.loops import extent_of
from kgen.symbolic import ONE, Values, ceil_div, lift, maximum, minimum, round_up

_TABLE_STEP = 32  # groups, so that one instance serves many counts
_ENTRY_BYTES = 8


def table_groups(form: Contraction, values: Values) -> int:
    """How many groups a persistent block has room for in shared memory."""
    return round_up(form.groups.count(values), _TABLE_STEP) if form.groups and form.ragged else 0


def table_bytes(groups: int) -> int:
    return (groups + 2) * _ENTRY_BYTES if groups else 0


@dataclass(frozen=True)
class GroupOrder(TileOrder):
    """What `contraction/groups.j2` spells out."""

    template = "contraction/groups.j2"
    prepares = True
    side: str
    stacked: int  # the blocks that take neighbouring tiles along m, as one job
    band: int
    table: int  # the groups that shared memory has room for; with none, each block goes through the ends by itself
    end: list[str]  # these declare `value`, the end of `group`
    end_type: str
    counts: dict[str, str]
    quotients: dict[str, str]


@dataclass(frozen=True)
class ChosenOrder(TileOrder):
    """What `contraction/chosen.j2` spells out."""

    template = "contraction/chosen.j2"
    bands: Bands
    groups: str
    choice: list[str]  # these declare `value`, the group of the matrix `batch`


def chosen_order(draft: Draft, params: Params, groups: Groups, bands: Bands) -> ChosenOrder:
    indices = Indices(params, {"batch": groups.loops})
    lines = [
        *indices.declarations(groups.table.accesses),
        *value_lines(draft, indices, "choice", groups.table, None, 1),
    ]
    return ChosenOrder(bands.most_jobs, bands.jobs, bands, params.count("groups", groups.count), lines)


def group_order(
    draft: Draft,
    params: Params,
    form: Contraction,
    tile: tuple[int, int],
    *,
    parts: int = 1,
    stacked: int = 1,
    table: int = 0,
) -> GroupOrder:
    """A *strip* is all the jobs that have the same rows of one group."""
    assert form.groups
    side, count, job = form.ragged or "", form.groups.count, {"m": tile[0] * stacked, "n": tile[1]}
    tiled, across = ("n", "m") if side == "n" else ("m", "n")
    unit, rows = form.groups.unit(getattr(form, side)), form.groups.rows
    lines, columns = (ceil_div(extent_of(getattr(form, x)), job[x]) for x in (tiled, across))
    others = form.groups.others(form.batch)
    strip = columns * others * parts
    # The rows past the last end count as a group too, since their results must be stored.
    strips = count * lines if side == "k" else lines + minimum(count, maximum(rows - 1, 0))
    draft.require([(strips * strip).at_most(INDEX_LIMIT), ((count + 1) * others).at_most(INDEX_LIMIT)])
    draft.require([count.at_most(table)] if table else [])
    sizes = {"groups": count, "rows": rows, "unit": unit, "others": others}
    sizes |= {"columns": columns, "strip_jobs": strip, **({"strips": lines} if side == "k" else {})}
    indices, ends = Indices(params, {"group": form.groups.loops}), form.groups.table
    quotients = {
        "strip": params.quotient("job", "strip_jobs", strip),
        "matrix": params.quotient("column", "columns", columns) if others * parts != ONE else "0",
        "part": params.quotient("matrix", "others", others) if parts > 1 else "0",
        "group": params.quotient("strip", "strips", lines) if side == "k" else "",
    }
    return GroupOrder(
        most_jobs=strips * strip,
        jobs=params.count("jobs", strips * strip) if side == "k" or not table else "job_count(p)",
        side=side,
        stacked=stacked,
        band=max(1, BAND_ROWS // job[tiled]),
        table=table,
        end=value_lines(draft, indices, "ends", ends, None, 1),
        end_type=ends.dtype.name,
        counts={name: params.count(name, x) for name, x in (sizes | {"parts": lift(parts)}).items()},
        quotients=quotients,
    )
