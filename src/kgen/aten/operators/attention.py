"""The fused forms of `scaled_dot_product_attention`, and their backward passes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kgen.aten.attending import BACKWARD
from kgen.aten.operators.products import contracted
from kgen.aten.operators.reductions import is_kept
from kgen.aten.operators.rows import Rows
from kgen.aten.values import Axes, Names, Value, is_true, number, require, spread
from kgen.gradient.broadcasts import masked, total
from kgen.model import build
from kgen.model.build import apply
from kgen.model.graph import Apply, Cast, Const, Node
from kgen.tables.dtypes import BOOL

ROWS = Rows()
_KINDS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


def _test_of(bias: Node) -> Node | None:
    """PyTorch may turn a mask of bools into 0 and -inf. Only as a test does it let tiles be skipped."""
    if bias.dtype == BOOL:
        return bias
    bias = _beneath_float_casts(bias)
    if not isinstance(bias, Apply) or bias.function.name != "where":
        return None
    options = [x.value for x in map(_beneath_float_casts, bias.args[1:]) if isinstance(x, Const)]
    return bias.args[0].args[0] if options == [0, -math.inf] else None


def _beneath_float_casts(node: Node) -> Node:
    while isinstance(node, Cast) and node.dtype.is_float:
        node = node.args[0]
    return node


@dataclass(frozen=True)
class _Scores:
    axes: Axes  # the batch, the heads of keys, the queries' heads for each, queries, keys, and both kinds of channels
    q: Node
    k: Node
    v: Node
    scale: Node
    logit: Node
    keep: Node | None


def _scores(
    names: Names, q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | None
) -> _Scores:
    require(len(q.axes) == 4 and k.axes[2], "a single key")
    (batch, heads, length, width), groups = names.shape(q), names.size(k.axes[1])
    q = names.reshaped(q, (batch, groups, heads // groups, length, width))
    b, g, u, i, d = q.axes
    j = names.apart(k.axes[2], q.dims)
    e = names.apart(v.axes[3], q.dims + j)
    keys, factor = names.under(k, (b, g, j, d)), number(width**-0.5 if scale is None else scale, names.dtype)
    logit = apply("*", contracted(q.node, keys, d), factor)
    tests = [apply("<=", names.index(j), names.index(i))] if causal else []
    if mask and (test := _test_of(mask.node)):
        tests += [] if is_true(test) else [names.under(Value(test, mask.axes), (b, g + u, i, j))]
    elif mask:
        logit = apply("+", logit, bias := names.under(mask, (b, g + u, i, j)))
        tests.append(is_kept(bias))
    keep = functools.reduce(functools.partial(apply, "and"), tests) if tests else None
    return _Scores((b, g, u, i, j, d, e), q.node, keys, names.under(v, (b, g, j, e)), factor, spread(logit, j), keep)


def _attention(
    names: Names, q: Value, k: Value, v: Value, mask: Value | None, dropout: float, causal: bool, scale: float | None
) -> list[Value]:
    """The result and the logsumexp. What else these operators give is for dropout, and for packed sequences."""
    require(not dropout, "dropout")
    found = _scores(names, q, k, v, mask, causal, scale)
    b, g, u, i, j, _, e = found.axes
    weights, logsumexp = (build.reduce(name, found.logit, j, found.keep) for name in ("softmax", "logsumexp"))
    result = Value(contracted(build.cast(weights, names.dtype), found.v, j), (b, g + u, i, e))
    # One operator pads the rows of the logsumexp, and another gives it an axis more. Either may leave it out.
    shape: Sequence[int] = getattr(names.result[1], "shape", ())
    if len(shape) < 3 or shape[2] < names.size(i):
        return [result]
    if shape[2] > names.size(i):
        padded = names.axis(shape[2])
        logsumexp, i = build.pick(logsumexp, names.positions(i, names.index(padded))), padded
    return [result, Value(logsumexp, (b, g + u, i, *[()] * (len(shape) - 3)))]


@ROWS.of("kgen.attention")
def _own_attention(
    names: Names, q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | None, order: Any
) -> list[Value]:
    return _attention(names, q, k, v, mask, 0, causal, scale)


@ROWS.of("_scaled_dot_product_flash_attention_for_cpu")
def _attention_on_cpu(
    names: Names, q: Value, k: Value, v: Value, dropout_p: float = 0, is_causal: bool = False, *,
    attn_mask: Value | None = None, scale: float | None = None,
) -> list[Value]:  # fmt: skip
    return _attention(names, q, k, v, attn_mask, dropout_p, is_causal, scale)


@ROWS.of("_scaled_dot_product_flash_attention.default")
def _flash_attention(
    names: Names, q: Value, k: Value, v: Value, dropout_p: float = 0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> list[Value]:  # fmt: skip
    require(not is_causal or names.shape(q)[-2] == names.shape(k)[-2], "a causal mask that is not square")
    return _attention(names, q, k, v, None, dropout_p, is_causal, scale)


@ROWS.of("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _attention_with_bias(
    names: Names, q: Value, k: Value, v: Value, attn_bias: Value | None, compute_log_sumexp: bool,
    dropout_p: float = 0, is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> list[Value]:  # fmt: skip
    return _attention(names, q, k, v, attn_bias, dropout_p, is_causal, scale)


@ROWS.of("kgen.attention_backward")
def _attention_backward(
    names: Names, given: Value, q: Value, k: Value, v: Value, result: Value, logsumexp: Value, mask: Value | None,
    causal: bool, scale: float | None,
) -> list[Value]:  # fmt: skip
    """As `gradient/attention.py` derives it."""
    found = _scores(names, q, k, v, mask, causal, scale)
    b, g, u, i, j, d, e = found.axes
    do, o = (names.under(x, (b, g + u, i, e)) for x in (given, result))
    p = apply("exp", apply("-", found.logit, names.under(logsumexp, (b, g + u, i))))
    ds = apply("*", apply("*", p, apply("-", contracted(do, found.v, e), total(apply("*", do, o), e))), found.scale)
    p, ds = (build.cast(masked(x, found.keep) if found.keep else x, names.dtype) for x in (p, ds))
    return [
        Value(contracted(ds, found.k, j), (b, g + u, i, d)),
        Value(contracted(ds, found.q, u + i), (b, g, j, d)),
        Value(contracted(p, do, u + i), (b, g, j, e)),
    ]


def _decomposed(operator: Any, *args: Any, **keywords: Any) -> Any:
    """PyTorch's backward operators also take the state of dropout, which the forward one would then have to give."""
    named = dict(zip((x.name for x in operator._schema.arguments), args, strict=False)) | keywords
    q, k, causal, wanted = named["query"], named["key"], named.get("is_causal", False), named.get("grad_input_mask")
    # On a GPU, Flash aligns a causal mask with the last key.
    is_shifted = causal and "max_q" in named and "attn_bias" not in named and q.shape[-2] != k.shape[-2]
    if named["dropout_p"] or q.dim() != 4 or k.shape[2] == 1 or is_shifted or (wanted and wanted[3]):
        return NotImplemented
    rows, mask = named["logsumexp"].flatten(2)[..., : q.shape[2]], named.get("attn_mask", named.get("attn_bias"))
    gradients = BACKWARD(args[0], q, k, named["value"], named["out"], rows, mask, causal, named.get("scale"))
    return (*gradients, None) if wanted else gradients


def decompositions() -> dict[Any, Any]:
    operators = (getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_backward").default for kind in _KINDS)
    return {operator: functools.partial(_decomposed, operator) for operator in operators}
