"""Keeps a graph's script in the cache, so that a second process neither traces it to ATen nor lowers it.

That is sound only where AOTAutograd would do nothing but call the script.
"""

import functools
import io
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import check_cacheable
from torch._functorch._aot_autograd.schemas import OutputType
from torch.utils._pytree import tree_leaves

from kgen.aten.lowering import is_symbolic
from kgen.backend.scripts import Script
from kgen.build.fingerprints import generator_digest
from kgen.toolchain import cache

_KIND = "traced"
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


@dataclass(frozen=True)
class Trace:
    script: Script
    said: tuple[int, str]  # the level and the line of its log


def key_of(module: Any, inputs: Sequence[Any]) -> str | None:
    """Of a graph that Dynamo has captured. There is none unless its text and its tensors say all that it does."""
    try:
        check_cacheable(module)
    except Exception:  # it has its own for a graph that is unsafe, and raises others for some that it cannot read
        return None
    if torch._inductor.config.force_disable_caches:
        return None
    are_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in inputs)
    if not are_plain or any(x.is_nested for x in inputs) or not all(map(_is_fixed, module.graph.nodes)):
        return None
    tensors = [
        (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad, x.is_neg(), x.is_conj())
        for x in inputs
    ]
    return cache.digest([generator_digest(), torch.__version__, module.code, repr(tensors), repr(_settings())])


def _is_fixed(node: Any) -> bool:
    """A constant or a subgraph is not in the text, and the owner of an operator may change what it decomposes to."""
    is_foreign = isinstance(node.target, _OPERATORS) and not str(node.target).startswith(("aten.", "prims."))
    is_dynamic = any(map(is_symbolic, tree_leaves(node.meta.get("example_value"))))
    return not (node.op in ("get_attr", "call_module") or is_foreign or is_dynamic)


def _settings() -> list[Any]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return [
        gpus and (gpus, torch.cuda.current_device()),
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    ]


def stands_alone(module: Any, inputs: int) -> bool:
    """Whether the graph for inference that AOTAutograd is handing over takes and gives just what Dynamo's does."""
    traced = torch._guards.TracingContext.get().fw_metadata
    nodes = module.graph.nodes
    return (
        sum(node.op == "placeholder" for node in nodes) == inputs
        and not any(x.mutates_data or x.mutates_metadata for x in traced.input_info)
        and all(x.output_type == OutputType.non_alias for x in traced.output_info)
        and len(module.graph.output_node().args[0]) == len(traced.output_info)
        and traced.grad_enabled_mutation is None
        and not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in nodes)
    )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # a tensor's own pickle cannot be read back for the newer dtypes
            torch.save(value, saved := io.BytesIO())
            return torch.load, (io.BytesIO(saved.getvalue()),)
        return (pkgutil.resolve_name, (f"torch:ops.{value}",)) if isinstance(value, _OPERATORS) else NotImplemented


def keep(key: str, trace: Trace) -> None:
    _Pickler(stream := io.BytesIO()).dump(trace)
    cache.store(_KIND, key, stream.getvalue(), {})


def find(key: str) -> Callable[[], Trace] | None:
    """Load it once Dynamo has ended. Until then, PyTorch would give fake tensors for its constants."""
    entry = cache.find(_KIND, key)
    return functools.partial(pickle.loads, entry.path.read_bytes()) if entry else None
