"""A sink for row statistics: each tile sums its part of a row in registers, and stores that."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.expression import vector_code
from kgen.emit.params import Params
from kgen.engines.contraction.epilogue import leaves_of
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.pipeline.sinks import SinkCode, Store
from kgen.normal.contraction import Contraction
from kgen.normal.loops import Affine, Loop, extent_of
from kgen.symbolic import ZERO, Int


@dataclass(frozen=True)
class _Code(SinkCode):
    template = "contraction/wgmma/row_sums.j2"
    terms: list[str]  # these declare `term0` and so on
    declarations: list[str]
    addresses: list[str]
    m: str
    n: str


@dataclass(frozen=True)
class RowSums:
    form: Contraction

    def refusal(self, store: Store, parts: int, swapped: bool) -> str | None:
        form = self.form
        for _, access in form.epilogue.row_sums:
            summed = tuple(loop for loop in form.batch + form.m + form.n if access.stride(loop) == ZERO)
            if not summed or summed != form.n or swapped:
                return "it fuses only sums along the output's rows"
            if parts > 1 or not store.from_fragments:
                return "it fuses sums only where k is not split, and results leave from the fragments"
        return None

    def lower(self, draft: Draft, params: Params, store: Store, row_tiles: Int) -> SinkCode:
        """Each of a row's tiles has a plane of partial sums, so that neighbouring rows share a sector."""
        form, (terms, accesses) = self.form, zip(*self.form.epilogue.row_sums, strict=True)
        column, plane = Loop(row_tiles), extent_of(form.batch + form.m)
        draft.require([(row_tiles * plane).at_most(INDEX_LIMIT)])
        indices = Indices(params, {"column": (column,), "batch": form.batch, "m": form.m})
        planes = [replace(x, offset=Affine({**x.offset.coefficients, column: plane})) for x in accesses]
        named = {f"term{i}": term for i, term in enumerate(terms)}
        return _Code(
            terms=vector_code(named, leaves_of(form.epilogue), store.width, params),
            declarations=indices.declarations(planes),
            addresses=[indices.address("row_sums", access, writable=True) for access in planes],
            m=indices.extent("m"),
            n=params.count("n", extent_of(form.n)),
        )
