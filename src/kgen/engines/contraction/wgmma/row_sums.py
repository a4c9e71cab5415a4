"""Row statistics in wgmma's epilogue: each tile sums its part of a row in registers, and stores that."""

from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.expression import vector_code
from kgen.emit.params import Params
from kgen.engines.contraction.epilogue import leaves_of
from kgen.engines.contraction.wgmma.stores import Store
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.normal.contraction import Contraction
from kgen.normal.loops import Affine, Loop, extent_of
from kgen.symbolic import ZERO, Int


@dataclass(frozen=True)
class RowSumsCode:
    """What `contraction/wgmma/row_sums.j2` spells out."""

    terms: list[str]  # these declare `term0` and so on
    declarations: list[str]
    addresses: list[str]
    m: str
    n: str


def row_sums_refusal(form: Contraction, store: Store, parts: int, swap: str) -> str | None:
    for _, access in form.epilogue.row_sums:
        summed = tuple(loop for loop in form.batch + form.m + form.n if access.stride(loop) == ZERO)
        if not summed or summed != form.n or swap == "yes":
            return "it fuses only sums along the output's rows"
        if parts > 1 or store.kind == "staged":
            return "it fuses sums only where k is not split, and results leave from the fragments"
    return None


def row_sums(draft: Draft, params: Params, form: Contraction, width: int, tiles: Int) -> RowSumsCode | None:
    """`tiles` lie along a row. Each has a plane of partial sums, so that neighbouring rows share a sector."""
    if not form.epilogue.row_sums:
        return None
    terms, accesses = zip(*form.epilogue.row_sums, strict=True)
    column, plane = Loop(tiles), extent_of(form.batch + form.m)
    draft.require([(tiles * plane).at_most(INDEX_LIMIT)])
    indices = Indices(params, {"column": (column,), "batch": form.batch, "m": form.m})
    planes = [replace(x, offset=Affine({**x.offset.coefficients, column: plane})) for x in accesses]
    return RowSumsCode(
        vector_code({f"term{i}": term for i, term in enumerate(terms)}, leaves_of(form.epilogue), width, params),
        indices.declarations(planes),
        [indices.address("row_sums", access, writable=True) for access in planes],
        indices.extent("m"),
        params.count("n", extent_of(form.n)),
    )
