"""Makes one function of a graph's steps. It reads no tensor on the host, so a CUDA graph can capture it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kgen.api.kernel import Kernel
from kgen.aten.cutting import Step
from kgen.aten.kernels import Operand, Stretch, sizes_in
from kgen.aten.lowering import FxNode, is_plain, is_pure, is_view, results_of
from kgen.aten.values import is_dense


def assembled(
    module: Any, steps: Sequence[Step], kernels: Mapping[str, Kernel], device: Any
) -> Callable[[list[Any]], Any]:
    """Views are made by PyTorch, where they are first needed, so results alias what they would in eager mode."""
    graph = torch.fx.Graph()
    args, inputs = graph.placeholder("args"), module.graph.find_nodes(op="placeholder")
    made = {node: graph.call_function(operator.getitem, (args, place)) for place, node in enumerate(inputs)}
    graph.call_method("clear", (args,))  # so that a backward pass frees each saved tensor after its last use

    def find(node: FxNode) -> FxNode:
        assert node in made or node.op == "get_attr" or is_view(node) or node.target is operator.getitem
        if node not in made:
            made[node] = graph.node_copy(node, find)
        return made[node]

    for step in steps:
        if isinstance(step, Stretch):
            launch = _launcher(step, kernels[step.kernel.name], device)
            results = graph.call_function(launch, tuple(find(node) for node, _ in step.inputs))
            for place, (node, _) in enumerate(step.outputs):
                made[node] = graph.call_function(operator.getitem, (results, place))
        else:
            made[step.node] = graph.node_copy(step.node, find)
            for result in results_of(step.node) if is_pure(step.node) else ():
                traced = result.meta.get("val")
                if any(map(is_view, result.users)) and is_plain(traced, device) and is_dense(traced):
                    made[result] = graph.call_function(_with_strides, (find(result), traced.stride()))
    graph.output(torch.fx.node.map_arg(module.graph.output_node().args[0], find))
    forward = torch.fx.GraphModule(module, graph).forward
    index = device.index if device.type == "cuda" else -1

    def run(args: list[Any]) -> Any:
        with torch.no_grad(), torch.cuda.device(index):
            return forward(args)

    return run


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """A view that was traced may be impossible with the strides that one of PyTorch's operators really gave."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _launcher(stretch: Stretch, kernel: Kernel, device: Any) -> Callable[..., list[Any]]:
    inputs, outputs = ([operand for _, operand in some] for some in (stretch.inputs, stretch.outputs))
    layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in (node.meta["val"] for node, _ in stretch.outputs)]
    sizes = sizes_in(stretch.kernel)

    def launch(*tensors: Any) -> list[Any]:
        made = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
        given = {x.name: _read(x, tensor) for x, tensor in zip(inputs, tensors, strict=True)}
        given |= {x.name: tensor.as_strided(x.shape, x.strides) for x, tensor in zip(outputs, made, strict=True)}
        kernel(**given, **sizes)
        return made

    launch.__name__ = stretch.kernel.name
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
