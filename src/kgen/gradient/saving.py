"""Chooses what a forward pass keeps for its backward pass, which works out the rest again.

An output is at hand, and costs nothing. A product's result is stored if that is quicker than a second product.
So is another product's operand that follows from it element by element, such as an MLP's hidden values.
The logsumexp of a product that is not stored is itself stored, since it is small.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.gradient.attention import chains
from kgen.gradient.backward import checked, derive, load
from kgen.gradient.formulas import EXTREMES
from kgen.gradient.rules import rounded_type
from kgen.lang.writer import unused_name
from kgen.model import build
from kgen.model.graph import Apply, Cast, Collective, Node, Product, Reduce, Top, walk
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.normal.repeats import MOST_STORED_WEIGHTS, is_foreign
from kgen.symbolic import Values
from kgen.tables.dtypes import DType
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Saving:
    program: Program
    forward: Program  # its outputs are the program's, and then what it stores
    saved: Mapping[Node, Node]  # how the backward pass reads each value that it does not work out

    def backward(self, wanted: Sequence[str], outputs: Collection[str]) -> Program:
        """It takes the inputs, these outputs' gradients, and all of the forward's outputs, and reads only some."""
        return derive(self.program, wanted, outputs).kernel(self.saved, self.forward.outputs)


def worth_storing(program: Program, sizes: Values, target: Target) -> tuple[bool, ...]:
    """For each product, by the chip's usual rates."""

    def elements(node: Node) -> int:
        return math.prod(sizes[dim] for dim in node.dims)

    # Attention's scores grow with the square of the length, and its result would take two products to repeat.
    settled = {node: node is x.mixed for x in chains(program) for node in (x.scores, x.mixed)}
    # A loss's logits may be the largest thing in a model.
    logits = walk((node.args[0] for node in program.nodes if _is_logsumexp(node)), is_foreign)
    settled |= {node: False for node in logits if isinstance(node, Product) and elements(node) > MOST_STORED_WEIGHTS}

    def is_worth(node: Product) -> bool:
        if node in settled:
            return settled[node]
        width = rounded_type(node).bytes
        rate = target.tensor_flops_per_us if width < 4 else target.fma_flops_per_us
        # A stored element is written and read. In that time the chip could sum this many terms.
        terms = int(width * rate / target.bytes_per_us)
        return bool(node.terms(sizes) > terms or sum(map(elements, node.args)) > 2 * elements(node))

    return tuple(map(is_worth, program.products))


def saving(program: Program, wanted: Sequence[str], storing: Sequence[bool]) -> Saving:
    """`storing` says of each product whether to store its result, should the backward pass need it."""
    roots, outputs = derive(program, wanted).program.results, _outputs(program)
    # A choice, such as a token's experts, must come out as it did, so nothing that it follows from is rounded.
    reached = walk(roots, stop=outputs.__contains__)
    choices = (node for node in reached if _chooses(node) and (node in program.nodes or isinstance(node, Collective)))
    exact = set(walk(choices, stop=outputs.__contains__))
    saved = {x: build.cast(y, x.dtype) for result, y in outputs.items() for x in _unrounded(result) if x not in exact}
    saved |= outputs
    stored: dict[Tensor, Node] = {}

    def needed(values: Sequence[Node]) -> list[Node]:
        return [node for node in walk(values, stop=saved.__contains__) if node not in saved]

    def store(value: Node, dtype: DType) -> None:
        name = unused_name(f"saved{len(stored)}", [*program.tensors, *(s.name for s in program.scalars)])
        tensor = Tensor(name, dtype, _layout(program, value))
        stored[tensor], saved[value] = build.cast(value, dtype), build.cast(load(tensor), value.dtype)

    for product, is_worth in reversed(list(zip(program.products, storing, strict=True))):
        if is_worth and product in (nodes := needed(roots)):
            value = _last_gate(program, product, nodes, roots)
            store(value, rounded_type(product) if value.dtype == product.dtype and value not in exact else value.dtype)
    # The forward pass writes such an operand to memory anyway, and the backward pass would have to do so again.
    for operand in (x for node in needed(roots) if isinstance(node, Product) for x in node.args):
        is_shared = any(operand in product.args for product in program.products)
        if is_shared and _follows_from(operand, needed([operand]), saved):
            store(operand, operand.dtype)
    for total in filter(_is_logsumexp, needed(roots)):
        if any(isinstance(node, Product) for node in needed([total])):
            store(total, total.dtype)
    if not stored:
        return Saving(program, program, saved)
    forward = replace(program, outputs=(*program.outputs, *stored), results=(*program.results, *stored.values()))
    return Saving(program, checked(forward, program), saved)


def _outputs(program: Program) -> dict[Node, Node]:
    """Those that take a collective to work out, each with its load."""
    return {
        result: load(tensor)
        for tensor, result in zip(program.outputs, program.results, strict=True)
        if set(result.dims) == set(tensor.dims) and not _is_extreme(result)
        if any(isinstance(node, Collective) for node in walk([result]))
    }


def _unrounded(result: Node) -> tuple[Node, ...]:
    """The value that a 16-bit output may stand for. Never a logarithm of a sum, whose error `exp` would magnify."""
    if not (isinstance(result, Cast) and result.dtype.is_float and result.dtype.bits >= 16):
        return ()
    (value,) = result.args
    suits = value.reduction.name == "softmax" if isinstance(value, Reduce) else isinstance(value, Apply | Product)
    return (value,) if suits and value.dtype.is_float else ()


def _chooses(node: Node) -> bool:
    is_step = isinstance(node, Apply) and (node.function.kind == "rounding" or node.function.name == "sign")
    return is_step or not node.dtype.is_float or isinstance(node, Top) or _is_extreme(node)


def _is_extreme(node: Node) -> bool:
    return isinstance(node, Reduce) and node.reduction.name in EXTREMES


def _is_logsumexp(node: Node) -> bool:
    return isinstance(node, Reduce) and node.reduction.name == "logsumexp"


def _follows_from(operand: Node, steps: Sequence[Node], saved: Collection[Node]) -> bool:
    """Whether it takes elementwise work on a saved value of its own shape."""
    sources = (x for step in steps for x in step.args if x in saved)
    is_elementwise = any(isinstance(x, Apply) for x in steps) and not any(isinstance(x, Collective) for x in steps)
    return is_elementwise and not operand.dtype.is_packed and any(set(x.dims) == set(operand.dims) for x in sources)


def _last_gate(program: Program, product: Product, needed: Sequence[Node], roots: Sequence[Node]) -> Node:
    """The last value of a product's epilogue through which alone it is needed, such as the sum with its bias."""
    value: Node = product
    while value not in roots and len(users := [node for node in needed if value in node.args]) == 1:
        (user,) = users
        is_epilogue = isinstance(user, Apply | Cast) and user in program.nodes and len(user.dims) == len(value.dims)
        if not is_epilogue or user.dtype.is_packed or user.dtype.bits > value.dtype.bits:
            break
        value = user
    return value


def _layout(program: Program, value: Node) -> tuple[Axis, ...]:
    """That of an operand with the same dimensions, if there is one."""
    like = (tensor.dims for tensor in program.tensors.values() if set(tensor.dims) == set(value.dims))
    return tuple(Axis((dim,)) for dim in next(like, value.dims))
