"""A matmul whose epilogue also sums each tile's part of a row. A second launch adds the parts up, and goes on."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.engines import reductions
from kgen.engines.contraction.claims import stored_operands, stored_order
from kgen.engines.contraction.facts import signature
from kgen.engines.contraction.wgmma import engine as wgmma
from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Request, Shape, fastest
from kgen.model import build
from kgen.model.graph import Load, Node, Product, Reduce, rewrite
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.normal.contraction import Contraction, matmul_form
from kgen.normal.loops import extent_of
from kgen.normal.outline import Claim, Outline
from kgen.normal.sweeps import sweep_of
from kgen.plan import misalignment
from kgen.symbolic import Values, ceil_div, product, var

_TILES = "<tiles>"  # the dimension of partial sums: the product's tiles along a row
_TYPICAL_TILES = 8  # for costing the sum of the partial sums, which is about a launch whatever their count


@dataclass(frozen=True)
class _Form:
    contraction: Contraction
    partials: tuple[Tensor, ...]
    ending: Program


def _claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    if not isinstance(anchor, Product) or anchor.windows:
        return
    epilogue = outline.epilogue(anchor, [anchor])
    outputs = outline.finished(epilogue)
    sums = [
        x
        for x in outline.program.nodes
        if isinstance(x, Reduce) and x.reduction.name in ("sum", "mean") and x.dtype == anchor.dtype
        if len(x.args) == 1 and x.args[0] in epilogue
    ]
    if outputs and len({frozenset(x.over) for x in sums}) == 1 and not outline.needs([anchor], {*sums, *outputs}):
        stores = (*outputs, *outline.handed(outline.epilogue(anchor, sums), sums, outputs))
        order = stored_order(outline, anchor, outputs)
        yield Claim(frozenset([anchor, *sums]), stores, stored_operands(anchor), order, fuses=True)


def _normalise(program: Program, sizes: Values) -> _Form:
    dims = set(program.products[0].dims)
    outputs = dict(zip(program.outputs, program.results, strict=True))
    early = {tensor: node for tensor, node in outputs.items() if set(tensor.dims) == dims}
    partials: list[Tensor] = []
    terms: dict[Tensor, Node] = {}
    totals: dict[Node, Node] = {}
    for node in (node for node in program.nodes if isinstance(node, Reduce)):
        rows = tuple(Axis((dim,)) for dim in next(iter(early)).dims if dim in node.dims)
        tensor = Tensor(f"<partial {len(partials)}>", node.dtype, (Axis((_TILES,)), *rows))
        partials.append(tensor)
        # As one tile sees it.
        terms[replace(tensor, axes=(*(Axis((dim,), 0) for dim in node.over), *rows))] = node.args[0]
        total = build.reduce("sum", Load(node.dtype, tensor.dims, (), tensor.name), (_TILES,))
        count = build.extent(product(map(var, node.over)), node.dtype)
        totals[node] = build.apply("/", total, count) if node.reduction.name == "mean" else total
    stores = early | terms
    form = matmul_form(replace(program, outputs=tuple(stores), results=tuple(stores.values())), sizes)
    epilogue, kept = form.epilogue, len(early)
    sums = tuple(zip(epilogue.results[kept:], epilogue.stores[kept:], strict=True))
    epilogue = replace(epilogue, results=epilogue.results[:kept], stores=epilogue.stores[:kept], row_sums=sums)
    late = {tensor: node for tensor, node in outputs.items() if tensor not in early}
    results = rewrite(late.values(), known=totals)
    ending = replace(program, inputs=(*program.inputs, *partials), outputs=tuple(late), results=results)
    return _Form(replace(form, epilogue=epilogue), tuple(partials), ending)


def _ending(form: _Form, request: Request) -> Candidate:
    return fastest(reductions.propose(sweep_of(form.ending, request.values), request))


def _propose(form: _Form, request: Request) -> Answers:
    values = {**request.values, _TILES: _TYPICAL_TILES} | {misalignment(x.name).name: 0 for x in form.partials}
    ending_us = _ending(form, Request(request.target, values)).estimate_us
    for answer in wgmma.ENGINE.propose(form.contraction, replace(request, values=values)):
        if isinstance(answer, Candidate):
            yield Candidate(answer.knobs, answer.estimate_us + ending_us, functools.partial(_lower, form, answer))
        else:
            yield answer


def _lower(form: _Form, answer: Candidate, draft: Draft) -> None:
    tile = answer.knobs["tile"]
    assert isinstance(tile, tuple)
    draft.define(_TILES, ceil_div(extent_of(form.contraction.n), tile[1]))
    for tensor in form.partials:
        draft.temporary(tensor.name, tensor.span_bytes)
    answer.lower(draft)
    label, tilings = draft.label, list(draft.tilings)
    _ending(form, Request(draft.target, draft.values)).lower(draft)
    draft.label, draft.tilings = f"fused_{label}", tilings


def _signature(form: _Form, sizes: Values) -> str:
    return f"{signature(form.contraction, sizes)} with {len(form.partials)} row sums"


SHAPE = Shape("folding", _normalise, _signature, (replace(wgmma.ENGINE, propose=_propose),), _claims)
