"""The region round a scatter, a running sum or a top-k: its operands, and the elementwise work that follows it."""

from collections.abc import Iterator, Sequence

from kgen.model.graph import Cast, Load, Node, Scan, Scatter, Sort, Top, walk
from kgen.normal.outline import Claim, Outline


def _claim(outline: Outline, owned: Sequence[Node], epilogue: Sequence[Node] | None = None) -> Claim:
    stores = outline.handed(epilogue or outline.epilogue(owned[0], owned), owned)
    return Claim(frozenset(owned), tuple(stores))


def of_scan(outline: Outline, anchor: Node) -> Iterator[Claim]:
    if isinstance(anchor, Scan):
        yield _claim(outline, [anchor])


def of_top(outline: Outline, anchor: Node) -> Iterator[Claim]:
    """The values and their positions are found together."""
    if isinstance(anchor, Top):
        tops = (x for x in outline.anchors if isinstance(x, Top))
        yield _claim(outline, [x for x in tops if (x.args, x.over, x.to) == (anchor.args, anchor.over, anchor.to)])


def of_sort(outline: Outline, anchor: Node) -> Iterator[Claim]:
    if isinstance(anchor, Sort):
        yield Claim(frozenset(outline.alike(anchor)), tuple(outline.alike(anchor)))


def of_scatter_sum(outline: Outline, anchor: Node) -> Iterator[Claim]:
    if isinstance(anchor, Scatter) and anchor.base is None:
        yield _claim(outline, [anchor])


def of_scatter(outline: Outline, anchor: Node) -> Iterator[Claim]:
    """The base is stored first, so an epilogue that reads an output's previous value would come too late."""
    if not isinstance(anchor, Scatter) or anchor.base is None:
        return
    epilogue, outputs = outline.epilogue(anchor, [anchor]), {tensor.name for tensor in outline.outputs}
    read = walk(epilogue, stop=lambda node: node is anchor)
    if any(isinstance(node, Load) and node.tensor in outputs for node in read):
        casts: list[Node] = [anchor]
        casts += (node for node in epilogue if isinstance(node, Cast) and node.args[0] in casts)
        epilogue = casts
    yield _claim(outline, [anchor], epilogue)
