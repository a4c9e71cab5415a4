"""The region that attention takes round its first product."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kgen.model.graph import Collective, Load, Node, Pick, uncast, walk
from kgen.normal.attention import Chain, chain_to
from kgen.normal.outline import Claim, Outline, is_direct, storable

# Past both this many scores and this multiple of the operands' elements, memory matters more than time.
_MOST_STORED_SCORES, _MOST_GROWTH = 1 << 24, 4


def claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    for chain in map(chain_to, outline.anchors):
        if chain and chain.scores is anchor:
            yield from _claims(outline, chain)


def _claims(outline: Outline, chain: Chain) -> Iterator[Claim]:
    scores, operands = chain.scores, (chain.q, chain.k, chain.v)
    sources = [chain.mixed, *({chain.logsumexp} & set(outline.program.nodes))]
    stores = outline.handed(outline.epilogue(chain.mixed, sources), sources)
    owned = frozenset([scores, chain.softmax, *sources])
    inside = walk(stores, stop=lambda node: isinstance(node, Collective | Pick) and node not in owned)
    # The scores never reach memory, so nothing but the logits may need them.
    others = [chain.v, *chain.softmax.args[1:]]
    others += [x for x in inside if isinstance(x, Collective | Pick) and x not in owned]
    between = outline.anchors[outline.anchors.index(scores) + 1 : outline.anchors.index(chain.mixed)]
    others += [x for anchor in between for x in outline.epilogue(anchor, [anchor])]
    leaks = scores in walk(others) or scores in walk(stores, stop=sources.__contains__)
    if leaks or outline.needs([scores], stores) or chain.mixed not in inside:
        return

    def elements(node: Node) -> int:
        return math.prod(outline.sizes[dim] for dim in node.dims)

    channels = [dim for dim in chain.mixed.dims if dim not in chain.softmax.dims]
    claim = Claim(
        owned,
        tuple(stores),
        tuple(storable(x) for x in operands if not is_direct(uncast(x))),
        (*(dim for dim in (*chain.q.dims, *chain.mixed.dims) if dim in chain.softmax.dims), *channels),
        fuses=True,
        runs_at=chain.mixed,
        insists=elements(chain.softmax) > max(_MOST_STORED_SCORES, _MOST_GROWTH * sum(map(elements, operands))),
    )
    yield claim
    # TMA copies an operand as it is, so one that is worked out may be better stored first.
    computed = tuple(storable(x) for x in operands if not isinstance(uncast(x), Load | Pick))
    if computed != claim.reads:
        yield replace(claim, reads=computed)
