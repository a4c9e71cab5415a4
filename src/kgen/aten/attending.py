"""Attention as operators of kgen's own, which stay whole in a traced graph.

Left to itself, PyTorch decides while it traces which of its own kernels could take a call. It rewrites the mask for
that one, and where none could, it leaves products in f32 with the scores between them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def keep_attention_whole(module: Any) -> None:
    """Changes the calls of `scaled_dot_product_attention` in a graph that Dynamo has captured."""
    for part in (x for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
            given = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
            if (result := node.meta.get("example_value")) is not None and _is_usual(given, result):
                operands = (given.get(name) for name in _ARGUMENTS[:4])
                settings = given.get("is_causal", False), given.get("scale"), result.dtype, result.dim_order()
                node.target, node.args, node.kwargs = _attend, (*operands, *settings), {}
        part.recompile()


def _is_usual(given: dict[str, Any], result: Any) -> bool:
    q, k, v = (given[name].meta["example_value"] for name in _ARGUMENTS[:3])
    mask = given["attn_mask"].meta["example_value"] if given.get("attn_mask") else None
    if given.get("dropout_p", 0) != 0 or any(isinstance(given.get(x), torch.fx.Node) for x in _ARGUMENTS[4:]):
        return False
    if any(x.is_nested or x.ndim != 4 for x in (q, k, v)) or (mask is not None and mask.requires_grad):
        return False
    return bool(q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:2] and q.shape[1] == result.shape[1])


def _attend(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, dtype: Any, order: Sequence[int]) -> Any:
    """The result has the type that autocast would give it, and the layout that later views count on."""
    mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    return _FORWARD(q.to(dtype), k.to(dtype), v.to(dtype), mask, causal, scale, order)[0]


def _results(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, order: Sequence[int]) -> tuple[Any, Any]:
    result = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)
    return result, q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _logits(queries: Any, keys: Any, mask: Any, causal: bool, scale: float) -> Any:
    logits = queries @ keys.mT * scale
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.where(mask, -math.inf)
    return logits.where(torch.ones_like(logits, dtype=torch.bool).tril(), -math.inf) if causal else logits


def _weights(logits: Any, logsumexp: Any) -> Any:
    return torch.where(logits == -math.inf, 0, (logits - logsumexp[..., None]).exp())


def _forward_in_pytorch(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None, order: Sequence[int]
) -> tuple[Any, Any]:
    """For where its row is refused. It holds the scores, as the backward one does."""
    result, logsumexp = _results(q, k, v, mask, causal, scale, order)
    keys, values = (x.to(logsumexp.dtype).repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = _logits(q.to(keys.dtype), keys, mask, causal, q.shape[-1] ** -0.5 if scale is None else scale)
    logsumexp.copy_(logits.logsumexp(-1))
    return result.copy_(_weights(logits, logsumexp) @ values), logsumexp


def _backward_in_pytorch(
    given: Any, q: Any, k: Any, v: Any, result: Any, logsumexp: Any, mask: Any, causal: bool, scale: float | None
) -> tuple[Any, ...]:
    scale, group = q.shape[-1] ** -0.5 if scale is None else scale, q.shape[1] // k.shape[1]
    do, o, queries = (x.to(logsumexp.dtype) for x in (given, result, q))
    keys, values = (x.to(logsumexp.dtype).repeat_interleave(group, 1) for x in (k, v))
    p = _weights(_logits(queries, keys, mask, causal, scale), logsumexp)
    ds = p * (do @ values.mT - (do * o).sum(-1, keepdim=True)) * scale
    gradients = ds @ keys, *(x.unflatten(1, (-1, group)).sum(2) for x in (ds.mT @ queries, p.mT @ do))
    return tuple(torch.empty_like(x).copy_(gradient) for x, gradient in zip((q, k, v), gradients, strict=True))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.settings = inputs[4:6]


_FORWARD = torch.library.custom_op(
    "kgen::attention",
    _forward_in_pytorch,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, int[] order) -> (Tensor, Tensor)",
)
BACKWARD = torch.library.custom_op(
    "kgen::attention_backward",
    _backward_in_pytorch,
    mutates_args=(),
    schema="(Tensor given, Tensor q, Tensor k, Tensor v, Tensor result, Tensor logsumexp, Tensor? mask, bool causal, "
    "float? scale) -> (Tensor, Tensor, Tensor)",
)
_FORWARD.register_fake(_results)
_FORWARD.register_autograd(
    lambda ctx, given, _: (*BACKWARD(given, *ctx.saved_tensors, *ctx.settings), *[None] * 4), setup_context=_save
)
BACKWARD.register_fake(lambda given, q, k, v, *others: tuple(map(torch.empty_like, (q, k, v))))
