"""Writes a graph's steps as a list of calls, which is plain data and holds none of PyTorch's traced tensors."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx.node import map_arg

from kgen.aten.cutting import Step
from kgen.aten.kernels import Operand, Stretch
from kgen.aten.lowering import FxNode, is_plain, is_pure, is_view, results_of
from kgen.aten.values import is_dense
from kgen.model import syntax


@dataclass(frozen=True)
class Made:
    """One of the inputs, or after those the result of an earlier call."""

    place: int


@dataclass(frozen=True)
class Launch:
    kernel: syntax.Kernel
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    results: tuple[tuple[tuple[int, ...], tuple[int, ...], Any], ...]  # each one's shape, strides and dtype


@dataclass(frozen=True)
class Call:
    op: str  # as `torch.fx` names it
    target: Any  # a `Launch`, or what `torch.fx` takes
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Script:
    device: Any
    inputs: int
    constants: Mapping[str, Any]
    calls: tuple[Call, ...]
    results: Any

    @property
    def kernels(self) -> list[syntax.Kernel]:
        return list(
            {x.target.kernel.name: x.target.kernel for x in self.calls if isinstance(x.target, Launch)}.values()
        )


def script_of(module: Any, steps: Sequence[Step], device: Any) -> Script:
    """Views are made by PyTorch, where they are first needed, so results alias what they would in eager mode."""
    inputs, calls = module.graph.find_nodes(op="placeholder"), list[Call]()
    made = {node: Made(place) for place, node in enumerate(inputs)}

    def call(target: Any, args: Any, keywords: Any = (), op: str = "call_function") -> Made:
        calls.append(Call(op, target, args, dict(keywords)))
        return Made(len(inputs) + len(calls) - 1)

    def copy(node: FxNode) -> Made:
        return call(node.target, map_arg(node.args, find), map_arg(node.kwargs, find), node.op)

    def find(node: FxNode) -> Made:
        assert node in made or node.op == "get_attr" or is_view(node) or node.target is operator.getitem
        if node not in made:
            made[node] = copy(node)
        return made[node]

    for step in steps:
        if isinstance(step, Stretch):
            results = call(_launch(step), tuple(find(node) for node, _ in step.inputs))
            for place, (node, _) in enumerate(step.outputs):
                made[node] = call(operator.getitem, (results, place))
        else:
            made[step.node] = copy(step.node)
            for result in results_of(step.node) if is_pure(step.node) else ():
                traced = result.meta.get("val")
                if any(map(is_view, result.users)) and is_plain(traced, device) and is_dense(traced):
                    made[result] = call(_with_strides, (find(result), traced.stride()))
    returned = map_arg(module.graph.output_node().args[0], find)
    constants = {x.target: operator.attrgetter(x.target)(module) for x in calls if x.op == "get_attr"}
    return Script(device, len(inputs), constants, tuple(calls), returned)


def _launch(stretch: Stretch) -> Launch:
    inputs, outputs = (tuple(operand for _, operand in some) for some in (stretch.inputs, stretch.outputs))
    traced = (node.meta["val"] for node, _ in stretch.outputs)
    return Launch(stretch.kernel, inputs, outputs, tuple((tuple(x.shape), x.stride(), x.dtype) for x in traced))


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """A view that was traced may be impossible with the strides that one of PyTorch's operators really gave."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
