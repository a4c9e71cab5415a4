"""The peers of a matmul on quantised operands: dense 16-bit weights, and PyTorch's own 8-bit and 4-bit kernels.

Each gets its operands in the form that it wants. They are made on its first run with them, which is not timed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kgen.bench.eager import Dims, Eager, Named, Rule
from kgen.bench.operations import torch_dtype
from kgen.bench.products import beneath_widening
from kgen.model.graph import Apply, Cast, Collective, Load, Node, Product, walk
from kgen.model.program import Program
from kgen.tables.dtypes import BF16, F8E4M3, F16, S8

DENSE = "dense weights"
_BLOCK = 128  # of `_scaled_mm`'s scales
_GROUPS, _INNER_TILES = (256, 128, 64, 32), 8  # that `_weight_int4pack_mm` takes


def quantised_operands(program: Program) -> list[Node]:
    """Those that follow from inputs alone, of which the largest is narrow or is taken apart."""

    def is_quantised(operand: Node) -> bool:
        nodes = walk([operand])
        loads = [node for node in nodes if isinstance(node, Load)]
        if len(loads) < 2 or any(isinstance(node, Collective) for node in nodes):
            return False
        has_fields = any(isinstance(node, Apply) and node.function.name == "shift_right" for node in nodes)
        return has_fields or any(x.dtype.bits <= 8 and len(x.dims) == len(operand.dims) for x in loads)

    is_short = all(tensor.dtype.bits <= 16 for tensor in program.outputs)
    operands = (beneath_widening(arg) for node in program.products if not node.windows for arg in node.args)
    return [x for x in operands if is_quantised(x) and (is_short or x.dtype.bits == 16)]


def once_for_operands(eager: Eager, key: Node, nodes: list[Node], prepare: Callable[[], Any]) -> Any:
    addresses = tuple(eager.value(x).tensor.data_ptr() for x in walk(nodes) if isinstance(x, Load) and x.dims)
    timed = len(eager.calls)
    prepared = eager.remembered((key, addresses), prepare)
    del eager.calls[timed:]
    return prepared


def dense_weights(eager: Eager, node: Node) -> None:
    """A rule that answers nothing. It only makes the quantised operands known, as 16-bit tensors."""
    if DENSE in eager.calls:
        return
    eager.calls.append(DENSE)
    program = eager.program
    has_f16 = F16 in (x.dtype for x in (*program.results, *(x for each in program.products for x in each.args)))

    def widened(operand: Node) -> Named:
        product = next(x for x in program.products if operand in map(beneath_widening, x.args))
        dims = (*(dim for dim in eager.layout(product) if dim in operand.dims), *_summed(eager, product))
        dtype = torch_dtype(operand.dtype if operand.dtype.bits == 16 else F16 if has_f16 else BF16)
        return Named(eager.value(operand).expanded(dims, eager).to(dtype).contiguous(), dims)

    for operand in quantised_operands(program):
        eager.known[eager.simplified(operand)] = once_for_operands(
            eager, operand, [operand], functools.partial(widened, operand)
        )


def _summed(eager: Eager, product: Product) -> Dims:
    """In the order of the first operand."""
    return tuple(dim for dim in product.args[0].dims if dim in product.over)


class _Sides:
    """A product with no batch, as rows of a by rows of b."""

    def __init__(self, eager: Eager, product: Product) -> None:
        self._eager, self.k = eager, _summed(eager, product)
        self.a, self.b = sorted(product.args, key=lambda x: eager.layout(product)[-1] in x.dims)
        self.m, self.n = (tuple(dim for dim in eager.layout(product) if dim in x.dims) for x in (self.a, self.b))

    @classmethod
    def of(cls, eager: Eager, node: Node) -> "_Sides | None":
        sides = cls(eager, node) if isinstance(node, Product) and not node.windows and node.dims else None
        return sides if sides and set(sides.m).isdisjoint(sides.n) else None

    def matrix(self, nodes: list[Node], rows: Dims) -> Any:
        """Of the product of some values; ones if there are none."""
        eager, dims = self._eager, rows + self.k
        values = [eager.value(node).aligned(dims) for node in nodes]
        whole = functools.reduce(torch.mul, values) if values else torch.ones((), device=eager.device)
        return whole.expand(eager.shape(dims)).reshape(eager.extent(rows), eager.extent(self.k))

    def result(self, call: str, matrix: Any) -> Named:
        self._eager.calls.append(call)
        return Named(matrix.view(self._eager.shape(self.m + self.n)), self.m + self.n)


def _int_mm(eager: Eager, node: Node) -> Named | None:
    sides = _Sides.of(eager, node)
    if not sides or not all(isinstance(x, Load) and x.dtype == S8 for x in node.args):
        return None

    def prepare() -> list[Any]:
        return [
            sides.matrix([x], rows).to(torch.int8).contiguous() for x, rows in ((sides.a, sides.m), (sides.b, sides.n))
        ]

    a, b = once_for_operands(eager, node, [node], prepare)
    return sides.result("_int_mm", torch._int_mm(a, b.t()))


def _scaled_mm(eager: Eager, node: Node) -> Named | None:
    """Its scales are the factors of the operands, and those of the product that either operand could have had."""
    outer = eager.flattened(node, "*")
    product = next((x for x in outer if isinstance(x, Product)), None)
    if not product or not (sides := _Sides.of(eager, product)) or eager.is_wide:
        return None
    parts = []
    outer.remove(product)
    for operand, rows in ((sides.a, sides.m), (sides.b, sides.n)):
        own = [x for x in outer if set(x.dims) <= set(rows)]
        outer, factors = [x for x in outer if x not in own], eager.flattened(operand, "*")
        codes = next((x for x in factors if isinstance(x, Load) and x.dtype == F8E4M3 and x.dims), None)
        if not codes or set(codes.dims) != set(operand.dims):
            return None
        parts.append((codes, [*own, *(x for x in factors if x is not codes)], rows))
    if outer:
        return None

    def prepare() -> list[Any] | None:
        a, b = (sides.matrix([codes], rows).to(torch_dtype(F8E4M3)).contiguous() for codes, _, rows in parts)
        of_a, of_b = (sides.matrix(scales, rows).float() for _, scales, rows in parts)
        if (left := _blocks(of_a, 1, a.shape[1])) is not None and (right := _blocks(of_b, 1, a.shape[1])) is not None:
            return [a, b.t(), left, right.view(1, -1)]
        if (left := _blocks(of_a, 1, _BLOCK)) is not None and (right := _blocks(of_b, _BLOCK, _BLOCK)) is not None:
            return [a, b.t(), left.t().contiguous().t(), right.t()]
        return None

    operands = once_for_operands(eager, node, [node], prepare)
    return sides.result("_scaled_mm", torch._scaled_mm(*operands, out_dtype=torch.bfloat16)) if operands else None


def _blocks(matrix: Any, rows: int, columns: int) -> Any:
    """One value for each block, if the matrix is constant in them."""
    corners = matrix[::rows, ::columns].clone(memory_format=torch.contiguous_format)
    spread = corners.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return corners if torch.equal(spread[: matrix.shape[0], : matrix.shape[1]], matrix) else None


def _int4pack_mm(eager: Eager, node: Node) -> Named | None:
    """For bf16 by (q - zero) * scale. The kernel itself works out (q - 8) * scale + offset."""
    sides = _Sides.of(eager, node)
    if not sides or sides.a.dtype != BF16 or not isinstance(sides.b, Cast) or sides.b.dtype != BF16:
        return None
    *scales, core = sorted(eager.flattened(sides.b.args[0], "*"), key=lambda x: len(x.dims))
    whole = core.args[0] if isinstance(core, Cast) else core
    codes, *zeros = eager.operands(whole, "-") or [whole]
    if whole.dtype.is_float:
        return None

    def prepare() -> tuple[Any, int, Any] | None:
        q, scale = sides.matrix([codes], sides.n).int(), sides.matrix(scales, sides.n).float()
        lift = 8 * bool(q.min() < 0)
        offset = (8 - lift - (sides.matrix(zeros, sides.n).float() if zeros else 0)) * scale
        for group in _GROUPS if -lift <= q.min() <= q.max() < 16 - lift else ():
            tables = [_blocks(x, 1, group) for x in (scale, offset)]
            if q.shape[1] % group == 0 and all(table is not None for table in tables):
                return _packed(q + lift), group, torch.stack(tables, 2).transpose(0, 1).bfloat16().contiguous()
        return None

    if not (weights := once_for_operands(eager, node, [sides.b], prepare)):
        return None
    x = sides.matrix([sides.a], sides.m).contiguous()
    multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return sides.result("_weight_int4pack_mm", multiply(x, *weights))


def _packed(q: Any) -> Any:
    if not q.is_cuda:
        return torch._convert_weight_to_int4pack_for_cpu(q.contiguous(), _INNER_TILES)
    return torch._convert_weight_to_int4pack((q[:, ::2] << 4 | q[:, 1::2]).to(torch.uint8).contiguous(), _INNER_TILES)


def kernels_for(program: Program) -> dict[str, Rule]:
    """Those that may take a kernel's one matmul, by their calls."""
    if len(program.products) != 1 or program.products[0].windows:
        return {}
    (product,) = program.products
    stored = [{x.dtype for x in walk([arg]) if isinstance(x, Load)} for arg in product.args]
    found: dict[str, Rule] = {"_int_mm": _int_mm} if stored == [{S8}, {S8}] else {}
    found |= {"_scaled_mm": _scaled_mm} if all(F8E4M3 in dtypes for dtypes in stored) and "fp8" in program.math else {}
    return found | ({"_weight_int4pack_mm": _int4pack_mm} if {BF16} in stored and quantised_operands(program) else {})
