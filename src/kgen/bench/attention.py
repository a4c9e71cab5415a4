"""Finds attention in a graph, and computes it by `scaled_dot_product_attention` on one of its back ends."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.products import beneath_widening, factors, terms_of
from kgen.check.kept import beneath_casts, unmasked
from kgen.model import build
from kgen.model.graph import Apply, Cast, Node, Product, Reduce, walk
from kgen.symbolic import Values
from kgen.tables.dtypes import DType

BACKENDS = {
    "cuDNN attention": SDPBackend.CUDNN_ATTENTION,
    "Flash attention": SDPBackend.FLASH_ATTENTION,
    "efficient attention": SDPBackend.EFFICIENT_ATTENTION,
}
MOST_SCORES = 1 << 27  # that a peer may hold in memory, as scores or as a bias
_MOST_MASKED = 1 << 29  # elements of a mask that is looked at, to see whether it is causal
_WIDEST_HEAD = 256  # that Flash takes
_MOST_GROUPED = 128  # query heads for one head of keys


@dataclass(frozen=True)
class Attention:
    """The dimensions are grouped as PyTorch's axes are. Queries have the heads `heads + group`."""

    result: Product
    softmax: Reduce
    scores: Product
    logits: Node  # what the softmax takes of the scores
    keep: Node | None
    batch: Dims
    heads: Dims
    group: Dims
    queries: Dims

    @property
    def keys(self) -> Dims:
        return tuple(dim for dim in self.scores.dims if dim in self.softmax.over)

    @property
    def axes(self) -> tuple[Dims, Dims, Dims, Dims]:
        """Of the scores."""
        return self.batch, self.heads + self.group, self.queries, self.keys

    def is_small(self, sizes: Values) -> bool:
        return math.prod(sizes[dim] for dim in self.scores.dims) <= MOST_SCORES


def attention_at(node: Node) -> Attention | None:
    """The attention whose second product this is."""
    if not isinstance(node, Product) or node.windows:
        return None
    for weights, values in (node.args, node.args[::-1]):
        softmax = beneath_casts(weights)
        if not isinstance(softmax, Reduce) or softmax.reduction.name != "softmax" or {*softmax.over} != {*node.over}:
            continue
        reached = walk(softmax.args[:1], stop=lambda part: not isinstance(part, Apply | Cast))
        products = [x for x in reached if isinstance(x, Product) and set(x.dims) == set(softmax.dims)]
        if len(products) == 1 and not products[0].windows:
            return _with_roles(node, softmax, products[0], values)
    return None


def _with_roles(result: Product, softmax: Reduce, scores: Product, values: Node) -> Attention | None:
    q, k = scores.args[::-1] if softmax.over[0] in scores.args[0].dims else scores.args
    shared, own = (tuple(x for x in q.dims if x in scores.dims and (x in k.dims) == both) for both in (True, False))
    if set(k.dims) != {*shared, *softmax.over, *scores.over} or set(own) & set(values.dims):
        return None
    if set(softmax.over) & set(q.dims):
        return None
    logits, masks = unmasked(softmax)
    keep = _folded("and", masks)
    heads = () if shared == q.dims[:1] else shared[-1:]
    # Of several dimensions that only the queries have, the one that follows the heads is their group.
    after = q.dims[q.dims.index(heads[0]) + 1 :][:1] if heads else own[-1:]
    group = after if len(own) > 1 and set(after) <= set(own) else ()
    batch, queries = (tuple(dim for dim in dims if dim not in heads + group) for dims in (shared, own))
    return Attention(result, softmax, scores, logits, keep, batch, heads, group, queries)


def _folded(operator: str, parts: list[Node]) -> Node | None:
    return functools.reduce(functools.partial(build.apply, operator), parts) if parts else None


def as_decoding(found: Attention, sizes: Values) -> Attention | None:
    """A few queries for each head of keys may be one token's query heads."""
    is_few = not found.group and found.queries and math.prod(sizes[dim] for dim in found.queries) <= _MOST_GROUPED
    return replace(found, group=found.queries, queries=()) if is_few else None


def operands(eager: Eager, found: Attention) -> tuple[Any, Any, Any]:
    """Views of the queries, the keys and the values, each as [batch, heads, tokens, channels]."""
    q, k = factors(eager, found.scores)
    q, k = (k, q) if found.keys[0] in q.dims else (q, k)
    v, summed = eager.value(beneath_widening(_values(found))), tuple(x for x in q.dims if x in found.scores.over)
    batch, heads, keys = found.batch, found.heads, found.keys
    return (
        grouped(eager, q, (batch, heads + found.group, found.queries, summed)),
        grouped(eager, k, (batch, heads, keys, summed)),
        grouped(eager, v, (batch, heads, keys, _channels(found))).to(q.tensor.dtype),
    )


def named_result(eager: Eager, found: Attention, tensor: Any) -> Named:
    dims = found.batch + found.heads + found.group + found.queries + _channels(found)
    return Named(tensor.reshape(eager.shape(dims)), dims)


def grouped(eager: Eager, x: Named, axes: tuple[Dims, ...]) -> Any:
    """An axis for each group of dimensions."""
    return x.expanded(sum(axes, ()), eager).reshape([eager.extent(dims) for dims in axes])


def _values(found: Attention) -> Node:
    first, second = found.result.args
    return second if beneath_casts(first) is found.softmax else first


def _channels(found: Attention) -> Dims:
    return tuple(dim for dim in _values(found).dims if dim not in found.scores.dims)


def scale_and_biases(eager: Eager, found: Attention) -> tuple[float, list[tuple[float, Node]]] | None:
    """None unless the logits are a multiple of the scores, and terms that do not depend on them."""
    terms = terms_of(eager, found.logits)
    scales = [factor for factor, term in terms if term is found.scores]
    biases = [(factor, term) for factor, term in terms if term is not found.scores and term.dims]
    return (scales[0], biases) if len(scales) == 1 and found.scores not in walk(x for _, x in biases) else None


def mask_kind(eager: Eager, found: Attention) -> str:
    """Whether, in the data that is timed, it keeps "all" scores, the "causal" ones, or some "other" set."""

    def look(keep: Node) -> str:
        if found.scores in walk([keep]) or eager.extent(keep.dims) > _MOST_MASKED:
            return "other"
        mask = _broadcastable(eager, found, eager.value(keep))
        rows, columns = (torch.arange(eager.extent(dims), device=eager.device) for dims in found.axes[2:])
        return "all" if mask.all() else "causal" if (mask == (columns <= rows[:, None])).all() else "other"

    return eager.remembered(("mask", found), look, found.keep) if found.keep else "all"


def is_plain(eager: Eager, found: Attention) -> bool:
    """Whether cuDNN and Flash take it with nothing but their arguments."""
    terms = scale_and_biases(eager, found)
    return terms is not None and not terms[1] and mask_kind(eager, found) != "other"


def _broadcastable(eager: Eager, found: Attention, x: Named) -> Any:
    return grouped(eager, x, tuple(dims if set(dims) & set(x.dims) else () for dims in found.axes))


def takes_sdpa(eager: Eager, found: Attention) -> bool:
    terms = scale_and_biases(eager, found)
    if terms is None or (found.keep and found.scores in walk([found.keep])):
        return False
    parts = [term for _, term in terms[1]] + ([found.keep] if found.keep and not is_plain(eager, found) else [])
    spanned = {dim for part in parts for dim in part.dims}
    return math.prod(eager.extent(dims) for dims in found.axes if spanned & set(dims)) <= MOST_SCORES


def backends_for(eager: Eager, found: list[Attention]) -> list[str]:
    """On a GPU, Flash takes no mask and only 16 bits. Where it does run, the efficient kernel is slower."""
    if eager.device.type != "cuda":
        return ["Flash attention"]
    is_usual = all(eager.extent(x.scores.over) == eager.extent(_channels(x)) <= _WIDEST_HEAD for x in found)
    if any(_type_of(one).bits > 16 for one in found):
        return ["efficient attention"]
    has_flash = is_usual and all(is_plain(eager, one) for one in found)
    return ["cuDNN attention", "Flash attention" if has_flash else "efficient attention"]


def sdpa(eager: Eager, node: Node, backend: str | None, decoding: bool = False) -> Named | None:
    """With no back end named, PyTorch chooses among the fused ones."""
    found = attention_at(node)
    found = as_decoding(found, eager.sizes) if found and decoding else found
    if not found or not takes_sdpa(eager, found) or not (terms := scale_and_biases(eager, found)):
        return None
    (scale, biases), (q, k, v) = terms, operands(eager, found)
    is_causal = not biases and mask_kind(eager, found) == "causal"
    parts = [x if factor == 1 else build.apply("*", build.literal(factor), x) for factor, x in biases]
    if found.keep and not is_causal and mask_kind(eager, found) != "all":
        parts.append(build.apply("where", found.keep, build.literal(0.0), build.literal(-math.inf)))
    bias = None
    if total := _folded("+", parts):
        bias = _broadcastable(eager, found, eager.value(build.cast(total, _type_of(found))))
        bias = bias.to(q.dtype).expand(*bias.shape[:3], k.shape[2]).contiguous()
    eager.calls.append((backend or "scaled_dot_product_attention") + " of one token" * decoding)
    with sdpa_kernel([BACKENDS[backend]] if backend else list(BACKENDS.values()), set_priority=True):
        result = functional.scaled_dot_product_attention(
            q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return named_result(eager, found, result)


def _type_of(found: Attention) -> DType:
    dtype = beneath_widening(found.scores.args[0]).dtype
    return dtype if dtype.is_float and dtype.bits >= 16 else found.scores.dtype
