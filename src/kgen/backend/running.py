"""Makes one function of a script. It reads no tensor on the host, so a CUDA graph can capture it."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate

from kgen.api.kernel import Kernel
from kgen.aten.kernels import Operand, sizes_in
from kgen.backend.scripts import Launch, Made, Script


def assembled(script: Script, kernels: Mapping[str, Kernel]) -> Callable[[list[Any]], Any]:
    graph, device = torch.fx.Graph(), script.device
    args = graph.placeholder("args")
    made = [graph.call_function(operator.getitem, (args, place)) for place in range(script.inputs)]
    graph.call_method("clear", (args,))  # so that a backward pass frees each saved tensor after its last use

    def found(value: Any) -> Any:
        return map_aggregate(value, lambda x: made[x.place] if isinstance(x, Made) else x)

    for call in script.calls:
        target = _launcher(call.target, kernels, device) if isinstance(call.target, Launch) else call.target
        made.append(graph.create_node(call.op, target, found(call.args), found(call.keywords)))
    graph.output(found(script.results))
    forward = torch.fx.GraphModule(dict(script.constants), graph).forward
    index = device.index if device.type == "cuda" else -1

    def run(args: list[Any]) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast(), torch.cuda.device(index):  # its casts have been traced
            return forward(args)

    return run


def _launcher(step: Launch, kernels: Mapping[str, Kernel], device: Any) -> Callable[..., list[Any]]:
    kernel, sizes = kernels[step.kernel.name], sizes_in(step.kernel)

    def launch(*tensors: Any) -> list[Any]:
        made = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in step.results
        ]
        given = {x.name: _read(x, tensor) for x, tensor in zip(step.inputs, tensors, strict=True)}
        given |= {x.name: tensor.as_strided(x.shape, x.strides) for x, tensor in zip(step.outputs, made, strict=True)}
        kernel(**given, **sizes)
        return made

    launch.__name__ = step.kernel.name
    return launch


def _read(operand: Operand, tensor: Any) -> Any:
    """One of PyTorch's operators may give other strides than it promised while the graph was traced."""
    is_misaligned = tensor.data_ptr() % tensor.itemsize  # as a weight that is mapped from a file may be
    if is_misaligned or tensor.stride() != operand.their_strides:
        dropped = [place for place in range(tensor.ndim) if place not in operand.places]
        tensor = tensor.permute((*dropped, *operand.places))[(0,) * len(dropped)]
        axes = zip(operand.strides, tensor.stride(), operand.shape, strict=True)
        if is_misaligned or any(ours != theirs and size > 1 for ours, theirs, size in axes):
            return tensor.new_empty_strided(operand.shape, operand.strides).copy_(tensor)
    return tensor.as_strided(operand.shape, operand.strides)
