"""The region that a contraction takes round a product: its operands, and the elementwise work that follows it."""

from collections.abc import Iterator

from kgen.model.graph import Collective, Dims, Load, Node, Pick, Product, uncast
from kgen.normal.outline import Claim, Outline, is_direct, storable


def plain_claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    if not isinstance(anchor, Product):
        return
    if _is_whole_kernel(outline, anchor):
        yield Claim(frozenset([anchor]), outline.program.results, takes_outputs=True)
        return
    stores = outline.handed(outline.epilogue(anchor, [anchor]), [anchor])
    yield Claim(frozenset([anchor]), tuple(stores), stored_operands(anchor), stored_order(outline, anchor, stores))


def _is_whole_kernel(outline: Outline, product: Product) -> bool:
    """All outputs then go in one epilogue, even those with more dimensions than the product, or that do not need it."""
    program = outline.program
    shapes = {frozenset(tensor.dims) for tensor in program.outputs}
    is_alone = all(x is product for x in program.nodes if isinstance(x, Collective))
    picks_loads = all(
        isinstance(x.args[0], Load) and outline.precedes(x, product) for x in program.nodes if isinstance(x, Pick)
    )
    return is_alone and picks_loads and len(shapes) == 1 and not shapes.pop() & (set(product.space) - set(product.dims))


def stored_operands(product: Product) -> tuple[Node, ...]:
    """An operand that needs a collective is stored whole, so that the product can copy its tiles."""
    return tuple(storable(arg) for arg in product.args if not is_direct(uncast(arg)))


def stored_order(outline: Outline, product: Product, stores: list[Node]) -> Dims:
    """That of an output beside it, or else with the dimensions of b alone last, where a contraction stores best."""
    for tensor, node in outline.outputs.items():
        if node in stores and set(tensor.dims) == set(product.dims):
            return tensor.dims
    a, b = product.args
    return tuple(sorted(product.dims, key=lambda dim: dim in b.dims and dim not in a.dims))
