"""The table that lowers ATen's operators, and PyTorch's own decompositions for those that it lacks."""

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from kgen.aten.operators import attention, elementwise, layouts, products, reductions
from kgen.aten.operators.rows import Row

ROWS = attention.ROWS | elementwise.ROWS | layouts.ROWS | products.ROWS | reductions.ROWS
COLLECTIVE_ROWS = frozenset([*attention.ROWS.values(), *products.ROWS.values(), *reductions.ROWS.values()])
_ALSO_DECOMPOSED = """native_layer_norm native_group_norm native_batch_norm native_batch_norm_backward
_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
_batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward _fused_rms_norm_backward
cudnn_batch_norm cudnn_batch_norm_backward _adaptive_avg_pool2d hardtanh elu linalg_vector_norm repeat"""


@functools.lru_cache(maxsize=1024)
def row_of(operator: Any) -> Row | None:
    """A row is for one overload, as `max.dim`, or for all of an operator's."""
    if not isinstance(operator, torch._ops.OpOverload) or operator._schema.is_mutable:
        return None
    name = str(operator).removeprefix("aten.")
    return ROWS.get(name) or ROWS.get(name.rpartition(".")[0])


@functools.cache
def decompositions() -> dict[Any, Any]:
    more = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split() if hasattr(torch.ops.aten, name)]
    table = dict(core_aten_decompositions().items()) | get_decompositions(more) | attention.decompositions()
    # Autograd detaches the results that it saves, and the partitioner would never work those out again.
    detaching: dict[Any, Any] = get_decompositions([torch.ops.aten.detach])
    return {operator: rule for operator, rule in table.items() if not row_of(operator)} | detaching
