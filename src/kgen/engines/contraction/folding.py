"""The regions in which a matmul's epilogue also reduces along its rows."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from kgen.engines import reductions
from kgen.engines.contraction.claims import stored_operands, stored_order
from kgen.engines.contraction.facts import signature
from kgen.engines.contraction.wgmma import engine as wgmma
from kgen.engines.contraction.wgmma.blocking import LONGEST_SIDE
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Request, Shape, fastest
from kgen.model.graph import Apply, Cast, Dims, Node, Product, Reduce
from kgen.normal.loops import extent_of
from kgen.normal.outline import Claim, Outline
from kgen.normal.row_folds import TILES, SpanningRows, spanning_rows_form, takes_one_sweep, whole_rows_form
from kgen.plan import misalignment
from kgen.symbolic import Int, Values, ceil_div

_TYPICAL_TILES = 8  # for costing the launch that merges the partial states; their bytes are counted apart


def _rows(outline: Outline, anchor: Product) -> Iterator[Dims]:
    """What the product's elements are reduced over, where a tile's row could lie along that."""
    epilogue, (a, b) = set(outline.epilogue(anchor, [anchor])), (set(arg.dims) for arg in anchor.args)
    reductions = (x for x in outline.program.nodes if isinstance(x, Reduce) and not epilogue.isdisjoint(x.args))
    for row in {frozenset(x.over): x.over for x in reductions}.values():
        if not anchor.windows and _length(outline, row) > 1 and (set(row) <= a - b or set(row) <= b - a):
            yield row


def _length(outline: Outline, row: Dims) -> int:
    return math.prod(outline.sizes[dim] for dim in row)


def _is_along(node: Node, anchor: Node, row: Dims) -> bool:
    return isinstance(node, Reduce) and set(node.over) == set(row) and set(node.space) == set(anchor.dims)


def _follows(outline: Outline, node: Node, anchor: Node, found: dict[Node, None]) -> bool:
    return bool(found.keys() & node.args) and all(x in found or outline.precedes(x, anchor) for x in node.args)


def _claim(outline: Outline, anchor: Product, folds: list[Node], stores: list[Node]) -> Claim:
    order = stored_order(outline, anchor, stores)
    return Claim(frozenset([anchor, *folds]), tuple(stores), stored_operands(anchor), order, fuses=True)


def _whole_claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    """Any reductions along a short row, with all the work between and after them."""
    if not isinstance(anchor, Product):
        return
    for row in (row for row in _rows(outline, anchor) if _length(outline, row) <= 2 * LONGEST_SIDE):
        found: dict[Node, None] = {anchor: None}
        shapes = (set(anchor.dims), set(anchor.dims) - set(row))
        for node in outline.program.nodes:
            fits = _is_along(node, anchor, row) or (isinstance(node, Apply | Cast) and set(node.dims) in shapes)
            if fits and _follows(outline, node, anchor, found):
                found[node] = None
        if folds := [node for node in found if _is_along(node, anchor, row)]:
            yield _claim(outline, anchor, folds, outline.handed(list(found), [anchor, *folds]))


def _spanning_claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    """The reductions that need only the product, and what follows for each row. The product is stored if it must be."""
    if not isinstance(anchor, Product):
        return
    epilogue = dict.fromkeys(outline.epilogue(anchor, [anchor]))
    for row in _rows(outline, anchor):
        folds: list[Node] = [
            x
            for x in outline.program.nodes
            if isinstance(x, Reduce) and _is_along(x, anchor, row) and _follows(outline, x, anchor, epilogue)
            if not x.reduction.keeps_dims and takes_one_sweep(x)
        ]
        if folds:
            elements = outline.handed(list(epilogue), [anchor], known=folds)
            rows = outline.handed(outline.epilogue(anchor, folds), folds, known=elements)
            yield _claim(outline, anchor, folds, elements + rows)


def _ending(form: SpanningRows, request: Request) -> Candidate:
    return fastest(reductions.propose(form.ending_sweep(request.values), request))


def _tiles(form: SpanningRows, answer: Candidate) -> Int:
    tile = answer.knobs["tile"]
    assert isinstance(tile, tuple)
    return ceil_div(extent_of(form.contraction.n), tile[1])


def _propose(form: SpanningRows, request: Request) -> Answers:
    values = {**request.values, TILES: _TYPICAL_TILES} | {misalignment(x.name).name: 0 for x in form.partials}
    ending_us = _ending(form, Request(request.target, values)).estimate_us
    plane_bytes = sum(tensor.span_bytes(values) for tensor in form.partials) / _TYPICAL_TILES
    for answer in wgmma.ENGINE.propose(form.contraction, replace(request, values=values)):
        if isinstance(answer, Candidate):
            planes_us = 2 * _tiles(form, answer)(values) * plane_bytes / request.target.bytes_per_us
            estimate_us = answer.estimate_us + planes_us + ending_us
            yield Candidate(answer.knobs, estimate_us, functools.partial(_lower, form, answer))
        else:
            yield answer


def _lower(form: SpanningRows, answer: Candidate, draft: Draft) -> None:
    draft.define(TILES, _tiles(form, answer))
    for tensor in form.partials:
        draft.temporary(tensor.name, tensor.span_bytes)
    answer.lower(draft)
    label, tilings = draft.label, list(draft.tilings)
    _ending(form, Request(draft.target, draft.values)).lower(draft)
    draft.label, draft.tilings = label, tilings


def _signature(form: SpanningRows, sizes: Values) -> str:
    return f"{signature(form.contraction, sizes)} by tile"


SHAPES = (
    Shape(
        "spanning rows", spanning_rows_form, _signature, (replace(wgmma.ENGINE, propose=_propose),), _spanning_claims
    ),
    Shape("whole rows", whole_rows_form, signature, (wgmma.ENGINE,), _whole_claims),
)
