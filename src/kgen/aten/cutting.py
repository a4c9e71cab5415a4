"""Cuts a graph into kernels, and the operators that PyTorch runs between them."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kgen.aten.constants import fold_uniform_values
from kgen.aten.kernels import Stretch, stretch_of
from kgen.aten.lowering import FxNode, Lowering, is_plain, is_pure, is_symbolic, is_view, maker, readers, results_of
from kgen.aten.masks import is_in_mask, repeat_masks, shared_biases
from kgen.aten.operators import COLLECTIVE_ROWS, row_of
from kgen.aten.placing import put_channels_last
from kgen.aten.values import is_dense, require
from kgen.errors import Error, Unsupported
from kgen.lang.expressions import MAX_DEPTH
from kgen.model.graph import Collective, Node, walk

_MOST_DEPTH = MAX_DEPTH * 3 // 4
# These bound the time that the search for a kernel's regions takes. A transformer's layer fits.
_MOST_COLLECTIVES, _MOST_OPERATORS = 16, 96
_LOOK_AHEAD = 8


@dataclass(frozen=True)
class Fallback:
    node: FxNode
    reason: str

    @property
    def name(self) -> str:
        return str(getattr(self.node.target, "overloadpacket", getattr(self.node.target, "__name__", "")))

    @property
    def is_work(self) -> bool:
        """Unlike an assertion, or arithmetic on sizes."""
        return any(isinstance(x, torch.Tensor) for x in tree_leaves(self.node.meta.get("val")))


Step = Stretch | Fallback


def device_of(graph: Any) -> Any:
    """The graph's first GPU. Work on the CPU beside it is PyTorch's, not the emulator's."""
    tensors = (x for node in graph.nodes for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


def steps_of(graph: Any) -> list[Step]:
    """In an order that they can run in. The graph's shapes are numbers. Views are in no step."""
    _tidy(graph)
    device = device_of(graph)
    calls = (node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem)
    refusals = {node: _refusal(node, device) for node in calls if not is_view(node)}
    put_channels_last({node: None for node, refusal in refusals.items() if refusal is None})
    biases = shared_biases(graph)
    steps: list[Step] = []
    pending: dict[FxNode, None] = {}
    for node, refusal in refusals.items():
        if refusal is None:
            pending[node] = None
            if _is_shared_concat(node) or node in biases:
                steps += _kernels(list(pending))
                pending.clear()
            continue
        if not is_pure(node) or any(maker(x) in pending for x in node.all_input_nodes):
            steps += _kernels(list(pending))
            pending.clear()
        steps.append(Fallback(node, refusal))
    return [*steps, *_kernels(list(pending))]


def _is_shared_concat(node: FxNode) -> bool:
    """It is better stored than put together again by each product and reduction that reads it."""
    is_concat = node.target is torch.ops.aten.cat.default
    return is_concat and sum(row_of(reader.target) in COLLECTIVE_ROWS for reader in readers(node)) > 1


def _tidy(graph: Any) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)  # it held when the graph was traced, and would send its tensor through memory
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        # A cache of keys starts as an empty tensor.
        if is_plain(result := node.meta["val"], result.device):
            node.update_arg(0, [x for x in node.args[0] if x.meta["val"].numel()])
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        # The decompositions of GroupNorm and of a global pool reshape with it.
        if _only_reshapes(node.args[0].meta["val"], node.meta["val"]) and graph.output_node() not in node.users:
            node.target, node.args, node.kwargs = torch.ops.aten.view.default, node.args[:2], {}
    fold_uniform_values(graph)
    repeat_masks(graph)
    for node in reversed(graph.nodes):
        if not node.users and row_of(node.target):
            graph.erase_node(node)


def _only_reshapes(source: Any, view: Any) -> bool:
    both = (source, view)
    if not all(is_plain(x, x.device) and not is_symbolic(x.storage_offset()) for x in both):
        return False
    spans = {(x.storage_offset(), x.numel()) for x in both}
    return len(spans) == 1 and all(x.is_contiguous() for x in both)


def _refusal(node: FxNode, device: Any) -> str | None:
    made = [x.meta.get("val") for x in results_of(node)]
    tensors = [*made, *(x.meta.get("val") for x in node.all_input_nodes)]
    try:
        require(row_of(node.target), "kgen has no such operator")
        require(all(is_plain(x, device) for x in tensors), "an operand is empty, or of another type or device")
        require(all(map(is_dense, made)), "the result is not dense")
        Lowering({}).add(node)
    except Unsupported as refusal:
        return refusal.cause
    return None


def _kernels(operators: Sequence[FxNode]) -> Iterator[Step]:
    while operators:
        count = _fitting(operators)
        count = count if count == len(operators) else _narrowest(operators, count)
        yield from _written(operators[:count])
        operators = operators[count:]


def _fitting(operators: Sequence[FxNode]) -> int:
    """How many one kernel can take. A view that the table lacks ends it, so that PyTorch can make that view."""
    lowering, seen, collectives = Lowering({}), set[Node](), 0
    for count, node in enumerate(operators[:_MOST_OPERATORS]):
        try:
            lowering.add(node)
        except Unsupported:
            return max(1, count)
        roots = [lowering.value(result).node for result in results_of(node)]
        new = set(walk(roots, stop=seen.__contains__)) - seen
        seen |= new
        collectives += sum(isinstance(x, Collective) for x in new)
        if collectives > _MOST_COLLECTIVES or any(x.depth > _MOST_DEPTH for x in roots):
            return max(1, count)
    return len(lowering.operators)


def _narrowest(operators: Sequence[FxNode], most: int) -> int:
    """The late cut that the fewest bytes cross. Of equals, what follows decides, so repeated layers are cut alike.

    Elementwise work is free after a product, and costs a launch before the next.
    """

    def following(count: int) -> tuple[bool, list[str]]:
        is_elementwise = row_of(operators[count].target) not in COLLECTIVE_ROWS
        return is_elementwise, [str(node.target) for node in operators[count : count + _LOOK_AHEAD]]

    def crossing_bytes(count: int) -> int:
        inside = set(operators[:count])
        kept = (x.meta["val"] for node in inside for x in results_of(node) if not inside >= set(readers(x)))
        return sum(tensor.numel() * tensor.itemsize for tensor in kept)

    counts = range(most, most // 3, -1)
    return min(counts, key=lambda count: (is_in_mask(operators[count - 1]), crossing_bytes(count), following(count)))


def _written(operators: Sequence[FxNode]) -> Iterator[Step]:
    """What passes one of the language's limits is halved, down to the operator that does so alone."""
    if {reader for node in operators for reader in readers(node)} <= set(operators):
        return
    try:
        yield stretch_of(operators)
    except Error as error:
        if len(operators) == 1:
            yield Fallback(operators[0], error.cause)
        else:
            yield from _written(operators[: len(operators) // 2])
            yield from _written(operators[len(operators) // 2 :])
