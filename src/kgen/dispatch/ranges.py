"""Few instances that between them serve ranges of sizes. `build`, `tune`, `export` and `prepare` all get the same."""

from collections.abc import Iterator, Sequence

from kgen.dispatch.cells import cells_of, changed, samples
from kgen.dispatch.choosing import Chooser
from kgen.dispatch.pool import NEARLY, Option, Pool
from kgen.dispatch.variants import Tier, Variant
from kgen.model.problem import Ranges
from kgen.model.program import Program
from kgen.symbolic import Values
from kgen.tables.targets import Target


def covering(chooser: Chooser, top: Values, ranges: Ranges) -> dict[Variant, Option]:
    """The first is for `top`, the sizes at the ranges' upper ends, as if those were listed alone."""
    pool = Pool(chooser)
    first = pool.adopt(chooser.best(top, is_listed=True))
    found = ([x for each in samples(cell) if (x := changed(chooser.program, top, each))] for cell in cells_of(ranges))
    cells = list(filter(None, found))
    for sizes, *_ in cells:
        pool.served(sizes, ranges, NEARLY)
    options = {Variant(first.choice, Tier.LISTED, top): first}
    for cell in cells:  # now that all are known, each cell gets the best of them
        options.update(_variants(pool, cell, ranges))
    return options


def _variants(pool: Pool, cell: Sequence[Values], ranges: Ranges) -> Iterator[tuple[Variant, Option]]:
    """A cell's instance stands at both its ends, so that it is the nearest to all that lies between."""
    top, bottom = cell[0], min(cell, key=lambda sizes: [sizes[dim] for dim in ranges])
    found = [pool.fastest(top)[0] or pool.served(top, ranges, NEARLY)]
    for sizes in [top] if top == bottom else [top, bottom]:
        yield Variant(found[0].choice, Tier.LISTED, sizes), found[0]
    for sizes in cell:
        if not any(pool.accepts(option, sizes) for option in found):
            found.append(pool.served(sizes, ranges, NEARLY))
            yield Variant(found[-1].choice, Tier.IRREGULAR, sizes), found[-1]


def range_variants(program: Program, top: Values, ranges: Ranges, target: Target, tuned: bool) -> list[Variant]:
    """For aligned tensors. Sizes with no range have none."""
    chooser = Chooser(program, target, dict.fromkeys(program.tensors, 0), tuned)
    return list(covering(chooser, top, ranges)) if ranges else []


def each_once(variants: Sequence[Variant]) -> list[Variant]:
    """Each choice, at the largest sizes that it serves."""
    firsts: dict[int, Variant] = {}
    for variant in variants:
        firsts.setdefault(id(variant.choice), variant)
    return list(firsts.values())
