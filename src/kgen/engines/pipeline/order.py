"""The order in which blocks take tiles."""

from dataclasses import dataclass
from typing import ClassVar

from kgen.emit.params import Params
from kgen.symbolic import Int, ceil_div, maximum, minimum

BAND_ROWS = 2048  # tiles that run together then cover a square, which reads the least from memory


@dataclass(frozen=True)
class TileOrder:
    """Its template defines `Tile`, with at least `batch`, `m` and `n`, and `tile_at(p, job, rank)`."""

    template: ClassVar[str]
    prepares: ClassVar[bool] = False  # it also defines `prepare_order(p)`, which one warp runs before any tile
    most_jobs: Int  # a job is a tile for each block of a cluster
    jobs: str  # how many there are, which the device may be the first to know


@dataclass(frozen=True)
class Bands(TileOrder):
    """Every tile of a batch of matrices, once for each part of a split."""

    template = "pipeline/bands.j2"
    counts: dict[str, str]
    matrix: str
    part: str
    band: str
    last_starts: tuple[str, ...] = ()  # along m and n, if a tile that would start later starts there instead


def bands(
    params: Params, *, batch: Int, rows: Int, columns: Int, job_rows: int, parts: int = 1, batched: bool
) -> Bands:
    """A matrix has `rows` by `columns` jobs."""
    band, jobs = maximum(1, minimum(rows, ceil_div(BAND_ROWS, job_rows))), rows * columns * batch * parts
    sizes = {"batch": batch, "matrix_tiles": rows * columns, "band_tiles": band * columns}
    counts = {name: params.count(name, x) for name, x in (sizes | {"jobs": jobs, "rows": rows, "band": band}).items()}
    return Bands(
        most_jobs=jobs,
        jobs=counts["jobs"],
        counts=counts,
        matrix=params.quotient("job", "matrix_tiles", sizes["matrix_tiles"]) if batched or parts > 1 else "0",
        part=params.quotient("matrix", "batch", batch) if parts > 1 else "0",
        band=params.quotient("within", "band_tiles", sizes["band_tiles"]),
    )
