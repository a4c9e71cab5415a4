"""The normal form of a product in groups: a batch of products, each of which has only some of one side's rows."""

from dataclasses import replace

from kgen.errors import Unsupported
from kgen.model import build
from kgen.model.graph import Apply, Cast, Const, Load, Node, Pick, Product, Segment, rewrite, uncast, walk
from kgen.model.program import Program
from kgen.normal.contraction import Contraction, Groups, Operand, assemble, matmul_form
from kgen.normal.fields import with_fields_loaded
from kgen.normal.grouping import Grouping, grouping_of
from kgen.normal.leaves import addressed
from kgen.normal.loops import NO_BUFFER, Access, Dimensions, Loop, dense_access, extent_of
from kgen.symbolic import ONE, Values, var
from kgen.tables.dtypes import BOOL, S32

_TRUE = Const(BOOL, (), (), 1)


def product_form(program: Program, sizes: Values) -> Contraction:
    """Of a matmul, in groups or not."""
    grouping, *others = (grouping_of(product, sizes) for product in program.products)
    if any(isinstance(node, Segment) for node in program.nodes):
        if not grouping or not grouping.is_sorted:
            raise Unsupported("the product's groups are lost in a value that another region stores")
        return _grouped_form(program, sizes, grouping)
    if not grouping or grouping.weights is None or not set(grouping.position.dims) <= set(program.products[0].dims):
        return replace(matmul_form(program, sizes), program=program)
    if any(other != grouping for other in others):
        return matmul_form(program, sizes)
    form = matmul_form(program, sizes, picked=grouping.weights)
    return replace(form, by_choice=_grouped_form(program, sizes, grouping))


def _grouped_form(program: Program, sizes: Values, grouping: Grouping) -> Contraction:
    position, dimensions = grouping.position, Dimensions.of(program, sizes)
    segment = position if isinstance(position, Segment) else None
    for dim in dimensions.loops.keys() & position.dims if segment else ():
        dimensions.loops[dim] = replace(dimensions.loops[dim], is_ragged=True)
    groups = dimensions.loops.get(grouping.dim) or Loop(ONE)
    # The epilogue also runs for the rows that no group has, so it tests its group as it would any position.
    own_group = Load(S32, position.dims, (), "<group>")
    known: dict[Node, Node] = {product: _within_a_group(product, grouping) for product in program.products}
    if segment and grouping.weights is not None:
        known[segment] = build.cast(own_group, segment.dtype)
    roots = [*rewrite(program.results, known=known), segment.args[0] if segment else position]
    if segment in walk(roots):
        raise Unsupported("the product uses its groups in a way that no loader can")
    given: dict[Node, Access] = {own_group: dense_access(NO_BUFFER, S32, [groups])}
    found = with_fields_loaded(addressed(program, roots, dimensions, sizes, given=given), sizes)
    *results, table = found.results

    sides = dict(zip(("batch", "m", "n", "k"), map(dimensions.group, _sides(program, grouping)), strict=True))
    rows = dimensions.group(position.dims) or (Loop(ONE, is_ragged=True),) * bool(segment)
    side = {0: "n", 1: "m", None: "k"}[grouping.weights] if segment else "batch"
    sides[side] = rows + sides[side]
    as_many = [var(dim).equals(var(grouping.dim)) for dim in (segment.over if segment else ())]
    form = assemble(
        replace(program, results=tuple(results)),
        batch=(groups, *sides["batch"]),
        m=sides["m"],
        n=sides["n"],
        k=sides["k"],
        accesses=(found.leaves, found.leaves, found.leaves),
        stores=tuple(dimensions.access(tensor, tensor.dims) for tensor in program.outputs),
        conditions=(*found.conditions, *as_many, ONE.at_most(groups.extent)),
        picked=grouping.weights,
    )
    operand = Operand(table, table.dtype, {node: found.leaves[node] for node in walk([table]) if node in found.leaves})
    loops = dimensions.group(segment.over) if segment else sides["batch"]
    return replace(form, groups=Groups(operand, loops, groups.extent, extent_of(rows)))


def _sides(program: Program, grouping: Grouping) -> list[list[str]]:
    """The dimensions of the batch, m, n and k, but for those of the groups and of their rows."""
    product = program.products[0]
    (a, b), special = product.args, {grouping.dim, *grouping.position.dims}
    kept = dict.fromkeys((*max((tensor.dims for tensor in program.outputs), key=len), *product.dims))
    m, n = ([dim for dim in kept if dim in own.dims and dim not in other.dims] for own, other in ((a, b), (b, a)))
    larger = max((a, b), key=lambda node: len(node.dims))
    sides = ([dim for dim in kept if dim not in m + n], m, n, [dim for dim in larger.dims if dim in product.over])
    return [[dim for dim in side if dim not in special] for side in sides]


def _within_a_group(product: Product, grouping: Grouping) -> Node:
    """There every test of the group holds, and a pick by it is a step along the batch."""

    def rule(node: Node) -> Node:
        if isinstance(node, Pick) and node.positions.get(grouping.dim) is grouping.position:
            positions = node.positions | {grouping.dim: build.index(grouping.dim)}
            return replace(node, args=(node.args[0], *positions.values()))
        if isinstance(node, Apply) and node.function.name == "and" and _TRUE in node.args:
            return node.args[node.args[0] is _TRUE]
        if isinstance(node, Apply) and node.function.name == "where" and uncast(node.args[0]) is _TRUE:
            return node.args[1]
        return uncast(node.args[0]) if isinstance(node, Cast) and uncast(node.args[0]).dtype == node.dtype else node

    within = rewrite(product.args, rule, dict.fromkeys(grouping.tests(grouping.position), _TRUE))
    args = (within[place] if grouping.weights in (None, place) else arg for place, arg in enumerate(product.args))
    return replace(product, args=tuple(args))
