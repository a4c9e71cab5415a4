"""The ways to multiply quantised operands with no copy of them: widened in registers, scaled after a step, or both."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.engines.contraction.wgmma.arithmetic import PLAIN, SCALED, WIDENED, Arithmetic, arithmetic_of
from kgen.engines.contraction.wgmma.feeds import MatrixFeed, Wiring, matrix_feed, wirings
from kgen.engines.contraction.wgmma.scaling import Scaling, scaling_of
from kgen.engines.contraction.wgmma.widening import Widening, widening_of
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution

QUANTISED_LOADERS = ("widen", "scale")


@dataclass(frozen=True)
class Way:
    wiring: Wiring
    arithmetic: Arithmetic
    widening: Widening | None = None
    scaling: Scaling | None = None

    @property
    def depths(self) -> tuple[int, ...]:
        """The steps in k that it can take, deepest first."""
        return tuple(depth for depth in self.arithmetic.depths if not self.scaling or depth <= self.scaling.run)

    @property
    def deeper(self) -> tuple[int, ...]:
        """Steps of several lines. Memory is quicker when more of a row is asked for at once."""
        wiring, deepest = self.wiring, self.arithmetic.depths[0]
        if wiring.depth or wiring.windows or wiring.form.ragged == "k" or deepest not in self.depths:
            return ()
        if self.widening:
            return () if self.scaling else (2 * deepest,)
        is_plain = self.arithmetic.transform is PLAIN and any(feed.k_major for feed in wiring.feeds)
        return (2 * deepest, 4 * deepest) if is_plain else ()

    @property
    def may_share_a(self) -> bool:
        """Among blocks along n."""
        form = self.wiring.form
        is_plain = self.arithmetic.transform is PLAIN and not (self.scaling or form.groups or form.epilogue.row_folds)
        return is_plain and all(isinstance(feed, MatrixFeed) for feed in self.wiring.feeds)

    @property
    def column_step(self) -> int:
        """A tile's n is a multiple of this. Steps of 8 fill one wave better, and 16 bits keep their starts aligned."""
        return 8 if self.may_share_a and self.arithmetic.b_type.bits == 16 and not self.wiring.twin else 16

    @property
    def least_columns(self) -> int:
        """wgmma can take 8, which spares TMA the zeros that it fills a tile with, slowly, beyond a few rows of x."""
        return 8 if self.widening and self.wiring.b.k_major and not self.wiring.form.epilogue.row_folds else 16


def quantised_ways(form: Contraction, request: Request) -> Iterator[Way]:
    """A schedule that gives a tile gets one of these only by naming its loader."""
    wanted = request.options("loader", () if "tile" in request.pins else QUANTISED_LOADERS)
    if isinstance(form, Convolution) or (form.a.plain and form.b.plain):
        return
    scaling = scaling_of(form, request)
    form = scaling.form if scaling else form
    if isinstance(arithmetic := arithmetic_of(form), str) or arithmetic.transform is not PLAIN:
        return
    arithmetic, half = replace(arithmetic, fold=SCALED) if scaling else arithmetic, arithmetic.b_type
    ways = []
    if "widen" in wanted and half.bits == 16 and (widening := widening_of(form, half, request)):
        a, *twins = (each.feed for each in widening.halves)
        b = matrix_feed(form, form.b, form.n, half, 1, request)
        wiring = Wiring(form, a, b, {"loader": "widen"}, twin=next(iter(twins), None))
        ways.append(Way(wiring, replace(arithmetic, transform=WIDENED), widening, scaling))
    if "scale" in wanted and scaling:
        wiring = replace(next(wirings(form, arithmetic, request)), knobs={"loader": "scale"})
        ways.append(Way(wiring, arithmetic, scaling=scaling))
    yield from (way for way in ways if way.depths)
