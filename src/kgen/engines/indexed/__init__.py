"""Scatters, running sums, top-k and sorts."""

from collections.abc import Callable

from kgen.engines.indexed import claims, counting, scan, scatter, scatter_sum, top
from kgen.engines.schedule import Shape
from kgen.normal.indexed import Indexed, Sorting, rows_form, scatter_form, sorting_form
from kgen.symbolic import Values


def _signature(name: str) -> Callable[[Indexed | Sorting, Values], str]:
    return lambda form, values: f"{name} {form.describe(values)}"


SHAPES = (
    Shape("scatter", scatter_form, _signature("scatter"), (scatter.ENGINE,), claims.of_scatter),
    Shape("scatter_sum", scatter_form, _signature("scatter_sum"), scatter_sum.ENGINES, claims.of_scatter_sum),
    Shape("scan", rows_form, _signature("scan"), (scan.ENGINE,), claims.of_scan),
    Shape("top", rows_form, _signature("top"), top.ENGINES, claims.of_top),
    Shape("sort", sorting_form, _signature("sort"), (counting.ENGINE,), claims.of_sort),
)
