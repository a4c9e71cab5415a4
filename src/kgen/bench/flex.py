"""Attention by FlexAttention, whose score function and block mask are made from the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from kgen.bench.attention import Attention, attention_at, mask_kind, named_result, operands, scale_and_biases
from kgen.bench.eager import Eager, Named, arguments
from kgen.bench.operations import apply, convert
from kgen.model import build
from kgen.model.graph import Apply, Cast, Index, Node, Pick, Reduce, walk
from kgen.tables.dtypes import F32, S32

CALL = "flex_attention"


class _Pointwise:
    """A value as a function of one score and its place. What varies with neither query nor key is read from a table."""

    def __init__(self, eager: Eager, found: Attention, root: Node) -> None:
        self._eager, self._found = eager, found
        self._nodes: dict[Node, bool] = {}  # whether each is worked out in the kernel
        self.tables: list[Node] = []
        pending = [root]
        while pending:
            if (node := eager.simplified(pending.pop())) not in self._nodes:
                self._nodes[node] = is_inline = self._is_inline(node)
                if is_inline:
                    pending += arguments(node)[isinstance(node, Pick) :]
                if isinstance(node, Pick) if is_inline else node is not found.scores and eager.number(node) is None:
                    self.tables.append(node.args[0] if is_inline else node)
        self._root, self.tables = root, list(dict.fromkeys(self.tables))

    def _is_inline(self, node: Node) -> bool:
        found = self._found
        varies = set(node.dims) & {*found.queries, *found.keys}
        return bool(varies) and isinstance(node, Apply | Cast | Index | Pick)

    def contents(self, eager: Eager) -> list[Any]:
        """Positions fit 32 bits, which are cheaper in a kernel."""
        tensors = (eager.value(node).tensor for node in self.tables)
        return [x.int() if x.dtype == torch.int64 else x for x in tensors]

    def prepared(self) -> tuple[Callable[..., Any], list[Any]]:
        """A trace, which the compiler can follow, and the tables. It takes the score, its four positions, and those."""
        device, tables = self._eager.device, self.contents(self._eager)
        place = [torch.zeros(1, dtype=torch.int32, device=device) for _ in range(4)]
        return make_fx(lambda *args: self._evaluate(*args))(torch.zeros(1, device=device), *place, *tables), tables

    def _evaluate(self, score: Any, *rest: Any) -> Any:
        eager, found = self._eager, self._found
        tables = dict(zip(self.tables, rest[4:], strict=True))
        known: dict[Node, Any] = {found.scores: score}

        def position(dim: str) -> Any:
            dims, at = next((dims, at) for dims, at in zip(found.axes, rest, strict=False) if dim in dims)
            place = dims.index(dim)
            at = at // eager.extent(dims[place + 1 :]) if dims[place + 1 :] else at
            return at % eager.sizes[dim] if place else at

        def read(node: Node, picked: dict[str, Any]) -> Any:
            at = [picked[dim] if dim in picked else position(dim) for dim in eager.value(node).dims]
            x = torch.ops.aten.index.Tensor(tables[node], at) if at else tables[node]
            return x.float() if x.is_floating_point() else x

        def compute(node: Node) -> Any:
            if (number := eager.number(node)) is not None:
                return number
            if not self._nodes[node]:
                return read(node, {})
            if isinstance(node, Pick):
                at = {dim: value(x) if x.dims else 0 * rest[3] + value(x) for dim, x in node.positions.items()}
                within = {dim: x.clamp(0, eager.sizes[dim] - 1) for dim, x in at.items()}
                result = read(node.args[0], within)
                for dim, x in at.items():
                    result = torch.where(x == within[dim], result, 0)
                return result
            args = list(map(value, arguments(node)))
            if isinstance(node, Cast):
                return convert(args[0], F32 if node.dtype.is_float else S32 if node.dtype.bits > 8 else node.dtype)
            return apply(node.function, args) if isinstance(node, Apply) else position(node.dims[0])

        def value(node: Node) -> Any:
            if (node := eager.simplified(node)) not in known:
                known[node] = compute(node)
            return known[node]

        return value(self._root)


def flex(eager: Eager, node: Node, mode: str) -> Named | None:
    """It also gives the log-sum-exp of the same logits, whichever of the two is asked for first."""
    for found in filter(None, map(attention_at, eager.program.products)):
        total = next((x for x in eager.program.nodes if _is_total(x, found.softmax)), None)
        if node in (found.result, total):
            _attend(eager, found, total, mode)
            return eager.known[node]
    return None


def _is_total(node: Node, softmax: Reduce) -> bool:
    is_total = isinstance(node, Reduce) and node.reduction.name == "logsumexp" and set(node.over) == set(softmax.over)
    return is_total and node.args == softmax.args


def _attend(eager: Eager, found: Attention, total: Node | None, mode: str) -> None:
    q, k, v = operands(eager, found)
    call, scoring = eager.remembered((CALL, found), _compiled, eager, found, total is not None, mode)
    result, sums = call(q, k, v, *scoring.contents(eager) if scoring else ())
    eager.calls.append(CALL)
    eager.known[found.result] = named_result(eager, found, result)
    if total:
        dims = found.batch + found.heads + found.group + found.queries
        eager.known[total] = Named(sums.reshape(eager.shape(dims)), dims)


def _compiled(eager: Eager, found: Attention, gives_totals: bool, mode: str) -> tuple[Any, _Pointwise | None]:
    """The block mask is made once, and is not timed."""
    logits, keep, block_mask = found.logits, found.keep, None
    if keep and found.scores in walk([keep]):
        logits = build.apply("where", keep, logits, build.literal(-torch.inf))
    elif keep and mask_kind(eager, found) != "all":
        test, tables = _Pointwise(eager, found, keep).prepared()
        extents = [eager.extent(dims) for dims in found.axes]
        outer = [n if set(dims) & set(keep.dims) else None for n, dims in zip(extents[:2], found.axes, strict=False)]

        def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
            return test(None, b, h, i, j, *tables)

        block_mask = create_block_mask(mask_mod, *outer, *extents[2:], device=eager.device)
    terms = scale_and_biases(eager, found) if logits is found.logits else None
    scoring = None if terms and not terms[1] else _Pointwise(eager, found, logits)
    scale, score = (1.0, scoring.prepared()[0]) if scoring else (terms[0] if terms else 1.0, None)
    is_grouped, wanted = eager.extent(found.group) > 1, AuxRequest(lse=gives_totals)

    def call(q: Any, k: Any, v: Any, *tables: Any) -> tuple[Any, Any]:
        score_mod = (lambda s, b, h, i, j: score(s, b, h, i, j, *tables)) if score else None
        result, extras = flex_attention(q, k, v, score_mod, block_mask, scale, is_grouped, return_aux=wanted)
        return result, extras.lse

    return torch.compile(call, fullgraph=True, dynamic=False, mode=mode), scoring
