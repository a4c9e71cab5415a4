"""The regions that a contraction takes round a product: its operands, and the elementwise work that follows it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kgen.model.graph import Apply, Cast, Collective, Dims, Load, Node, Pick, Product, uncast, up_to_collectives, walk
from kgen.normal.contraction import twin_of
from kgen.normal.grouping import Grouping, grouping_of, unmasked
from kgen.normal.outline import Claim, Outline, is_direct, storable, stored_parts


def plain_claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    if not isinstance(anchor, Product):
        return
    if _is_whole_kernel(outline, anchor):
        claim = Claim(frozenset([anchor]), outline.program.results, takes_outputs=True)
    else:
        claim = _claim(outline, [anchor], outline.handed(outline.epilogue(anchor, [anchor]), [anchor]))
    yield claim
    # A window slides only over what lies in memory. A picked image, such as a concat, is else copied for each tap.
    operands = anchor.args if anchor.windows else ()
    picked = [storable(x) for x in operands if any(isinstance(y, Pick) for y in up_to_collectives([x]))]
    # An operand that other products have too is else worked out for each of them.
    others = {arg for product in outline.program.products if product is not anchor for arg in product.args}
    shared = [storable(x) for x in anchor.args if x in others and _is_computed(x)]
    if more := [x for x in (*picked, *shared) if x not in claim.reads]:
        yield replace(claim, reads=(*claim.reads, *more))


def _is_computed(operand: Node) -> bool:
    """From values as large as it is. Quantised weights are not: storing them would undo their point."""
    sources = [x for x in up_to_collectives([operand]) if isinstance(x, Load) and set(x.dims) == set(operand.dims)]
    return (
        isinstance(storable(operand), Apply | Cast)
        and sum(x.dtype.bits for x in sources) >= storable(operand).dtype.bits
    )


def gated_claims(outline: Outline, anchor: Node) -> Iterator[Claim]:
    """Two products of one operand, where their elements meet."""
    if not isinstance(anchor, Product):
        return
    for second in outline.anchors[outline.anchors.index(anchor) + 1 :]:
        if not isinstance(second, Product) or not all(outline.precedes(arg, anchor) for arg in second.args):
            continue
        pair = [anchor, second]
        epilogue = (
            outline.epilogue(anchor, pair)
            if twin_of(anchor, second) and _groups(outline, anchor) == _groups(outline, second)
            else []
        )
        if any({*pair} <= {*walk([node], stop=pair.__contains__)} for node in reversed(epilogue)):
            yield _claim(outline, pair, outline.handed(epilogue, pair))


def _groups(outline: Outline, product: Product) -> Grouping | None:
    """Only a product of sorted rows has engines that sum by groups."""
    grouping = grouping_of(product, outline.sizes)
    return grouping if grouping and (grouping.is_sorted or grouping.weights is not None) else None


def _claim(outline: Outline, products: list[Product], stores: list[Node]) -> Claim:
    reads, order = (
        tuple(x for product in products for x in stored_operands(product)),
        stored_order(outline, products[0], stores),
    )
    claim = Claim(frozenset(products), tuple(stores), reads, order, fuses=len(products) > 1)
    if not (grouping := _groups(outline, products[0])):
        return claim
    position = grouping.position
    values = [arg for product in products for place, arg in enumerate(product.args) if place != grouping.weights]
    if not grouping.is_sorted:
        return replace(claim, reads=_stored([*values, position]))
    if grouping.weights is None:
        values = [unmasked(arg, grouping) or arg for arg in values]
    reads, order = _stored([*values, *position.args], position), (grouping.dim, *position.dims, *order)
    return replace(claim, reads=reads, order=order, groups=position)


def _stored(values: Iterable[Node], groups: Node | None = None) -> tuple[Node, ...]:
    """The rows are the same for every group, so any that depend on their `groups` are stored too."""
    parts = (part for value in values for part in stored_parts(value))
    return tuple(part for part in parts if not is_direct(uncast(part)) or groups in up_to_collectives([part]))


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
    return _stored(product.args)


def stored_order(outline: Outline, product: Product, stores: list[Node]) -> Dims:
    """That of an output beside it, or else with the dimensions of b alone last, where a contraction stores best."""
    for tensor, node in outline.outputs.items():
        if node in stores and set(tensor.dims) == set(product.dims):
            return tensor.dims
    a, b = product.args
    return tuple(sorted(product.dims, key=lambda dim: dim in b.dims and dim not in a.dims))
