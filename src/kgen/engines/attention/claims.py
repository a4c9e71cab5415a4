"""The regions that attention, and weighted sums, take round their first product."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kgen.model.graph import Load, Node, Pick, uncast, walk
from kgen.normal.attention import Chain, chain_to
from kgen.normal.outline import Claim, Outline, is_direct, storable
from kgen.normal.repeats import MOST_STORED_WEIGHTS, Repeated, Weighing, is_foreign, weighing_of
from kgen.normal.strips import cut_of
from kgen.normal.weighted import roles_of

# Past both this many scores and this multiple of the operands' elements, memory matters more than time.
_MOST_STORED_SCORES, _MOST_GROWTH = 1 << 24, 4


def attention(outline: Outline, anchor: Node) -> Iterator[Claim]:
    for chain in map(chain_to, outline.anchors):
        if chain and chain.scores is anchor:
            yield from _claims(outline, chain)


def _claims(outline: Outline, chain: Chain) -> Iterator[Claim]:
    sources = [chain.mixed, *({chain.logsumexp} & set(outline.program.nodes))]
    epilogue, stores = outline.epilogue(chain.mixed, sources), list[Node]()
    for source in sources:
        stores += [x for x in outline.handed(epilogue, [source], known=stores) if x not in stores]
    owned = frozenset([chain.scores, chain.softmax, *sources])
    if _leaks(outline, [chain.scores], sources, owned, stores, [chain.v, *chain.softmax.args[1:]]):
        return
    channels = [dim for dim in chain.mixed.dims if dim not in chain.softmax.dims]
    order = (*(dim for dim in (*chain.q.dims, *chain.mixed.dims) if dim in chain.softmax.dims), *channels)
    claim = Claim(owned, tuple(stores), order=order, fuses=True, runs_at=chain.mixed)
    yield from _reading(outline, claim, (chain.q, chain.k, chain.v), chain.softmax)


def weighted(outline: Outline, anchor: Node) -> Iterator[Claim]:
    sums = _sums_at(outline, anchor)
    if len({(frozenset(x.weights.dims), frozenset(x.mixed.over)) for x in sums}) != 1:
        return
    roles, first = roles_of(sums), sums[0]
    if max(len(roles.passing), len(sums)) <= 2 and (claim := _claim_of(outline, sums)):
        rows = (dim for dim in (*roles.held[0].dims, *first.mixed.dims) if dim in first.weights.dims)
        yield from _reading(outline, replace(claim, order=tuple(rows)), (*roles.held, *roles.passing), first.weights)


def strips(outline: Outline, anchor: Node) -> Iterator[Claim]:
    sums = _sums_at(outline, anchor)
    if len({x.weights for x in sums}) != 1 or not all(x.suits_strips(outline.sizes) for x in sums):
        return
    weights, operands = sums[0].weights, [*anchor.args, *(x.values for x in sums)]
    if (claim := _claim_of(outline, sums)) and cut_of(weights, walk(claim.stores), outline.sizes):
        reads = tuple(storable(x) for x in operands if not is_direct(uncast(x)))
        yield replace(claim, reads=reads, insists=_elements(outline, weights) > MOST_STORED_WEIGHTS)


def _claim_of(outline: Outline, sums: Sequence[Weighing]) -> Claim | None:
    scores, sources = roles_of(sums).scores, [one.mixed for one in sums]
    stores = [x for mixed in sources for x in outline.handed(outline.epilogue(sources[0], [mixed]), [mixed])]
    operands = [*(arg for x in scores for arg in x.args), *(one.values for one in sums)]
    claim = Claim(frozenset([*scores, *sources]), tuple(stores), fuses=True, runs_at=sources[0])
    return None if _leaks(outline, scores, sources, claim.owned, stores, operands) else claim


def _elements(outline: Outline, node: Node) -> int:
    return math.prod(outline.sizes[dim] for dim in node.dims)


def _sums_at(outline: Outline, anchor: Node) -> list[Weighing]:
    """Those that share their copies of the scores, if this is the first of the copies."""
    if not isinstance(anchor, Repeated):
        return []
    every = list(filter(None, map(weighing_of, outline.anchors)))
    scores = {x for one in every if anchor in one.scores for x in one.scores}
    sums = [one for one in every if scores.intersection(one.scores)]
    return sums if sums and next(x for x in outline.anchors if x in roles_of(sums).scores) is anchor else []


def _leaks(
    outline: Outline,
    scores: Sequence[Node],
    sources: Sequence[Node],
    owned: frozenset[Node],
    stores: Sequence[Node],
    others: Iterable[Node],
) -> bool:
    """The scores never reach memory, so nothing may need them but the sources, of which the first is a product."""
    inside = walk(stores, stop=lambda node: is_foreign(node) and node not in owned)
    needed, later = set(walk(stores)) - owned, itertools.dropwhile(lambda x: x not in scores, outline.anchors)
    others = [*others, *(x for x in inside if is_foreign(x) and x not in owned)]
    others += [x for anchor in later if anchor in needed for x in outline.epilogue(anchor, [anchor])]
    reached = {*walk(others), *walk(stores, stop=sources.__contains__)}
    return not reached.isdisjoint(scores) or outline.needs(scores, stores) or sources[0] not in inside


def _reading(outline: Outline, claim: Claim, operands: Sequence[Node], weights: Node) -> Iterator[Claim]:
    most = max(_MOST_STORED_SCORES, _MOST_GROWTH * sum(_elements(outline, x) for x in operands))
    insists = _elements(outline, weights) > most
    reads = tuple(storable(x) for x in operands if not is_direct(uncast(x)))
    yield replace(claim, reads=reads, insists=insists)
    # TMA copies an operand as it is, so one that is worked out may be better stored first.
    computed = tuple(storable(x) for x in operands if not isinstance(uncast(x), Load | Pick))
    if computed != reads:
        yield replace(claim, reads=computed, insists=insists)
