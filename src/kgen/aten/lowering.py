"""Lowers a run of a graph's operators, by the table."""

import functools
import inspect
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from kgen.aten.operators import row_of
from kgen.aten.operators.elementwise import is_arithmetic
from kgen.aten.values import TYPES, Cuts, Names, Value, converted, require

FxNode = Any
_MOST_PASSES = 8  # each carries a factoring past one more renaming
_signature = functools.cache(inspect.signature)


def is_view(node: FxNode) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    is_aten = isinstance(node.target, torch._ops.OpOverload)
    return is_aten and (node.target.is_view or node.target is torch.ops.aten._unsafe_view.default)


def is_pure(node: FxNode) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable


def maker(node: FxNode) -> FxNode:
    """The operator that wrote the memory which a value is in."""
    while is_view(node) or node.target is operator.getitem:
        node = node.args[0]
    return node


def results_of(node: FxNode) -> list[FxNode]:
    """The graph takes an operator's several results apart with `getitem`."""
    return [x for x in node.users if x.users] if isinstance(node.meta.get("val"), tuple | list) else [node]


def readers(node: FxNode) -> Iterator[FxNode]:
    """The operators that read a value, or a view of it."""
    for user in node.users:
        yield from readers(user) if is_view(user) or user.target is operator.getitem else [user]


def is_plain(tensor: Any, device: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_neg():
        return False
    return tensor.dtype in TYPES and tensor.device == device and not is_symbolic(tensor) and 0 not in tensor.shape


def is_symbolic(value: Any) -> bool:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    numbers = (*value.shape, *value.stride()) if is_strided else (value,)
    return any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in numbers)


def specialised(module: Any, args: Sequence[Any]) -> Any:
    """A graph of dynamic shapes, for those of these arguments. Nothing runs, and no tensor is read."""
    distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
    with torch.no_grad():
        return make_fx(lambda *args: module.forward(*args), tracing_mode="fake", _allow_non_fake_inputs=True)(*distinct)


class Lowering:
    """A view of a tensor in memory is left to PyTorch, where it is free, and is read by its strides."""

    def __init__(self, cuts: Cuts, unrounded: Collection[FxNode] = ()) -> None:
        self._unrounded = unrounded
        self.names = Names(cuts)
        self.operators: list[FxNode] = []
        self._values: dict[FxNode, Any] = {}

    def add(self, node: FxNode) -> None:
        """Raises `Unsupported` if the table cannot say it."""
        self._values[node] = self._lowered(node)
        for result in results_of(node):
            self._values[result] = self._rounded(result, node)
        self.operators.append(node)

    def value(self, node: FxNode) -> Any:
        if node not in self._values:
            if maker(node) not in self.operators:
                self.names.begin(node.name, node.meta["val"])
                self._values[node] = self.names.stored(node)
            elif node.target is operator.getitem:
                self._values[node] = self.value(node.args[0])[node.args[1]]
            else:
                self._values[node] = self._lowered(node)
        return self._values[node]

    def _lowered(self, node: FxNode) -> Any:
        row = row_of(node.target)
        require(row, "no row")
        assert row
        args, keywords = map_arg((node.args, node.kwargs), self.value)
        require(_accepts(row, args, keywords), "these arguments")
        self.names.begin(node.name, node.meta["val"])
        return row(self.names, *args, **keywords)

    def _rounded(self, result: FxNode, node: FxNode) -> Value:
        value, tensor = self._values[node], result.meta["val"]
        if result is not node:
            require(result.args[1] < len(value), "a result that is only for the backward pass")
            value = value[result.args[1]]
        require(self.names.shape(value) == tuple(tensor.shape), "this shape")
        if result in self._unrounded and value.node.dtype.holds(TYPES[tensor.dtype]):
            return Value(value.node, value.axes, stands_for=TYPES[tensor.dtype])
        return Value(converted(value.node, TYPES[tensor.dtype]), value.axes)


def _accepts(row: Any, args: Sequence[Any], keywords: Any) -> bool:
    try:
        _signature(row).bind(None, *args, **keywords)
    except TypeError:
        return False
    return True


def _inside_formulas(operators: Sequence[FxNode]) -> set[FxNode]:
    """Those whose results need no rounding to 16 bits, since only more arithmetic of the same shape reads them."""

    def kind(node: FxNode) -> tuple[Any, Any]:
        return node.meta["val"].dtype, node.meta["val"].shape

    steps = {x for x in operators if is_arithmetic(x.target) and kind(x)[0] in (torch.float16, torch.bfloat16)}
    steps = {x for x in steps if not x.kwargs.get("rounding_mode")}
    return {x for x in steps if len(x.users) == 1 and all(user in steps and kind(user) == kind(x) for user in x.users)}


def lowered(operators: Sequence[FxNode]) -> Lowering:
    """Again and again, until the axes are factored as their views want them."""
    cuts: Cuts = {}
    unrounded = _inside_formulas(operators)
    for _ in range(_MOST_PASSES):
        lowering, before = Lowering(cuts, unrounded), sum(map(len, cuts.values()))
        for node in operators:
            lowering.add(node)
        if sum(map(len, cuts.values())) == before:
            break
    return lowering
