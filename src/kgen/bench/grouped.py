"""The peer of a product in groups: `torch._grouped_mm`, on rows that PyTorch sorts once if they are not sorted."""

import functools
import math
from dataclasses import replace

import torch

from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.operations import torch_dtype
from kgen.bench.products import beneath_widening
from kgen.bench.quantised import DENSE, once_for_operands
from kgen.model import build
from kgen.model.graph import Cast, Load, Node, Pick, Product, Segment, Sort, rewrite, walk
from kgen.model.program import Program
from kgen.normal.grouping import Grouping, grouping_of, unmasked
from kgen.symbolic import Values
from kgen.tables.dtypes import BF16

CALL = "_grouped_mm"
_MOST_COPIED = 1 << 28  # elements, for the peers that copy each row's weights


def groupings(program: Program, sizes: Values) -> dict[Product, Grouping]:
    """Of the products whose rows are sorted."""
    return {x: found for x in program.products if (found := grouping_of(x, sizes)) and found.is_sorted}


def copies_little(program: Program, sizes: Values) -> bool:
    return all(math.prod(sizes[dim] for dim in arg.dims) <= _MOST_COPIED for x in program.products for arg in x.args)


def grouped_mm(eager: Eager, node: Node) -> Named | None:
    """It makes the products known before another rule can take one with the work that follows it."""
    found = eager.remembered(CALL, groupings, eager.program, eager.sizes)
    for product in walk([node]):
        if isinstance(product, Product) and product in found and product not in eager.known:
            eager.known[product] = _multiplied(eager, product, found[product])
    ends = node.args[0] if isinstance(node, Segment) else node
    if isinstance(ends, Sort):
        _sort(eager, ends)
    return eager.known.get(node)


def _sort(eager: Eager, sort: Sort) -> None:
    """All that follows from one sort is made known."""
    if sort in eager.known:
        return
    rows, count, shape = sort.over, eager.sizes[sort.to], eager.shape(sort.over)
    keys = eager.value(sort.args[0]).expanded(rows, eager).flatten()
    if not eager.remembered(("chosen", sort.args), lambda: bool(((keys >= 0) & (keys < count)).all())):
        keys = torch.where((keys >= 0) & (keys < count), keys, count)
    keys, order = keys.sort(stable=True)
    eager.calls.append("sort")
    places = functools.cache(
        lambda: torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    )
    for node in eager.program.nodes:
        own = node.args[0] if isinstance(node, Segment) else node
        if not isinstance(own, Sort) or (own.args, own.to) != (sort.args, sort.to):
            continue
        if isinstance(node, Segment):
            eager.known[node] = Named(keys.view(shape), rows)
        elif own.gives == "ends":
            groups = eager.positions(own.to).tensor.to(keys.dtype)
            eager.known[node] = Named(torch.searchsorted(keys, groups, right=True, out_int32=True), own.dims)
        else:
            flat, axis = order if own.gives == "sources" else places(), rows.index(own.along)
            flat = flat // math.prod(shape[axis + 1 :]) if shape[axis + 1 :] else flat
            eager.known[node] = Named((flat % shape[axis] if axis else flat).view(shape), rows)


def _multiplied(eager: Eager, product: Product, grouping: Grouping) -> Named:
    rows, groups = grouping.position.dims, (grouping.dim,)
    if grouping.weights is None:
        x, w = (unmasked(arg, grouping) or arg for arg in product.args)
    else:
        x, w = product.args[1 - grouping.weights], _of_all_groups(product.args[grouping.weights], grouping)
    m, n = (tuple(dim for dim in y.dims if dim in product.dims and dim not in rows + groups) for y in (x, w))
    k = tuple(dim for dim in w.dims if dim in product.over and dim not in rows)
    if set(m) & set(n):
        raise NotImplementedError(f"{CALL} has no batch besides its groups")
    dtype = next((y.dtype for y in map(beneath_widening, (x, w)) if y.dtype.is_float and y.dtype.bits == 16), None)
    dtype = dtype or (product.dtype if eager.is_wide else BF16)

    def matrices(node: Node, *sides: Dims) -> torch.Tensor:
        def laid_out() -> torch.Tensor:
            whole = eager.value(beneath_widening(node)).expanded(sum(sides, ()), eager)
            return whole.to(torch_dtype(dtype)).reshape([eager.extent(side) for side in sides])

        is_stored = isinstance(source := beneath_widening(node), Load) and source.dtype == dtype
        if is_stored or node is not w or grouping.weights is None or any(isinstance(y, Product) for y in walk([node])):
            return laid_out()
        eager.calls.append(DENSE)
        return once_for_operands(eager, node, [node], laid_out)

    ends, is_short = _ends(eager, grouping)
    eager.calls.append(CALL)
    if grouping.weights is None:
        offsets = ends * eager.extent(k) if k else ends
        result = torch._grouped_mm(matrices(x, rows + k, m).T, matrices(w, rows + k, n), offsets)
        return Named(result.view(eager.shape(groups + m + n)), groups + m + n)
    offsets = ends * eager.extent(m) if m else ends
    result = torch._grouped_mm(matrices(x, rows + m, k), matrices(w, groups, n, k).mT, offsets)
    if is_short:  # PyTorch leaves the rows past the last end unwritten
        result = torch.where(torch.arange(len(result), device=eager.device)[:, None] < offsets[-1], result, 0)
    return Named(result.reshape(eager.shape(rows + m + n)), rows + m + n)


def _ends(eager: Eager, grouping: Grouping) -> tuple[torch.Tensor, bool]:
    """As PyTorch must have them, and whether they stop short, in the data that is timed."""
    ends, rows = eager.value(grouping.position.args[0]).tensor, eager.extent(grouping.position.dims)

    def look() -> tuple[bool, bool]:
        return bool((ends.diff() >= 0).all() and ends[0] >= 0 and ends[-1] <= rows), bool(ends.max() < rows)

    are_orderly, is_short = eager.remembered(("ends", grouping.position), look)
    return (ends if are_orderly else ends.cummax(0).values.clamp(0, rows)).to(torch.int32), is_short


def _of_all_groups(weights: Node, grouping: Grouping) -> Node:
    """With the groups' dimension in place of the rows'."""
    rows = grouping.position.dims

    def rule(node: Node) -> Node:
        if isinstance(node, Pick) and node.positions.get(grouping.dim) is grouping.position:
            return build.pick(node.args[0], {dim: at for dim, at in node.positions.items() if dim != grouping.dim})
        if not set(node.dims) & set(rows):
            return node
        dims = dict.fromkeys(grouping.dim if dim in rows else dim for dim in node.dims)
        return replace(node, dims=node.args[0].dims if isinstance(node, Cast) else tuple(dims))

    return rewrite([weights], rule, {grouping.position: grouping.position})[0]
