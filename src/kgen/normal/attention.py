"""Attention: for each (batch, m), an epilogue of the sum over n of softmax(logit of q . k) * v[batch, n, e]."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kgen.model import build
from kgen.model.graph import Apply, Cast, Collective, Const, Extent, Node, Pick, Product, Reduce, rewrite, uncast, walk
from kgen.model.program import Program
from kgen.normal.contraction import Operand
from kgen.normal.leaves import addressed
from kgen.normal.loops import Access, Dimensions, Group, Loop, Merger, dims_of
from kgen.normal.precision import operand_types
from kgen.symbolic import Int, Values
from kgen.tables.dtypes import BF16, BOOL, F16, F32, DType

# Each operand's rows and channels. Only weighted sums have `r`, which is to v as q is to k.
AXES = {"q": "md", "k": "nd", "v": "ne", "r": "me"}


@dataclass(frozen=True)
class Chain:
    """A product, elementwise work, a softmax, perhaps a cast, and a product that sums over the softmax's rows."""

    scores: Product
    softmax: Reduce
    mixed: Product
    q: Node
    k: Node
    v: Node

    @property
    def logsumexp(self) -> Node:
        logits, *keep = self.softmax.args
        return build.reduce("logsumexp", logits, self.softmax.over, *keep)

    @property
    def masked_logit(self) -> tuple[Node, Iterable[Node]]:
        """The logit where some tests hold, and those tests. Elsewhere the weight is 0."""
        logit, *keep = self.softmax.args
        return (logit, keep) if keep else _unmasked(logit, self.scores)


def chain_to(mixed: Node) -> Chain | None:
    if not isinstance(mixed, Product) or mixed.windows:
        return None
    for weights, v in (mixed.args, mixed.args[::-1]):
        softmax = uncast(weights)
        if isinstance(softmax, Cast) and softmax.dtype in (F16, BF16):
            softmax = uncast(softmax.args[0])
        if not isinstance(softmax, Reduce) or softmax.reduction.name != "softmax":
            continue
        keys = set(softmax.over)
        reached = walk(softmax.args[:1], stop=lambda node: isinstance(node, Collective | Pick))
        chains = [
            Chain(scores, softmax, mixed, q, k, v)
            for scores in reached
            if isinstance(scores, Product) and not scores.windows and scores.dtype == softmax.dtype == mixed.dtype
            if keys == set(mixed.over) and not set(scores.over) & set(softmax.dims)
            for q, k in (scores.args, scores.args[::-1])
            if keys <= set(k.dims) and not keys & set(q.dims)
        ]
        if chains:
            return max(reversed(chains), key=lambda chain: len(chain.scores.dims))
    return None


@dataclass(frozen=True, eq=False)
class Scored(ABC):
    """For each batch, a matrix of scores, m by n, that never reaches memory."""

    batch: Group
    m: Group  # the rows that share k and v
    n: Group  # the keys
    d: Group  # the channels of q and k
    e: Group  # those of v
    q: Operand
    k: Operand
    keep: Node | None
    leaves: Mapping[Node, Access]
    conditions: tuple[Int, ...]
    math: frozenset[str]

    @property
    @abstractmethod
    def operands(self) -> Mapping[str, Operand]:
        """By the names that `AXES` has."""

    @property
    @abstractmethod
    def products(self) -> tuple[Node, ...]:
        """Where the scores stand in the formulas."""

    @property
    @abstractmethod
    def formulas(self) -> tuple[Node, ...]:
        """What is worked out for each score, besides the mask."""

    @property
    @abstractmethod
    def stores(self) -> tuple[tuple[Node, Access], ...]: ...

    @property
    def accumulator(self) -> DType:
        return self.products[0].dtype

    @property
    def accesses(self) -> list[Access]:
        return [*self.leaves.values(), *(access for _, access in self.stores)]

    def is_scored(self, node: Node) -> bool:
        return not set(self.products).isdisjoint(walk([node]))


@dataclass(frozen=True, eq=False)
class Attention(Scored):
    """The logit is `scale * logit`, and only `logit` varies along n."""

    v: Operand
    scores: Node  # these three are where their values stand in the expressions
    mixed: Node
    logsumexp: Node
    logit: Node
    scale: Node
    has_members: bool  # `keep` is the softmax's `where`; else it only stands for logits of -inf
    outputs: tuple[tuple[Node, Access], ...]
    row_outputs: tuple[tuple[Node, Access], ...]  # those that lack e

    @property
    def operands(self) -> Mapping[str, Operand]:
        return {"q": self.q, "k": self.k, "v": self.v}

    @property
    def products(self) -> tuple[Node, ...]:
        return (self.scores,)

    @property
    def formulas(self) -> tuple[Node, ...]:
        return (self.logit,)

    @property
    def stores(self) -> tuple[tuple[Node, Access], ...]:
        return (*self.outputs, *self.row_outputs)

    def along(self, rows: Loop) -> Attention:
        """With one loop as m, and the others of m as the fastest of the batch."""
        return replace(self, m=(rows,), batch=(*self.batch, *(loop for loop in self.m if loop is not rows)))


def varies(node: Node, group: Group) -> bool:
    return bool(set(node.dims) & set(dims_of(group)))


def merged_channels(merger: Merger, d: Group, e: Group) -> tuple[Group, Group]:
    """The two may go by the same names, and a loop can be merged only once."""
    if d == e:
        return (both := merger.group(d)), both
    return (d, e) if set(d) & set(e) else (merger.group(d), merger.group(e))


def attention_form(program: Program, sizes: Values) -> Attention:
    dimensions = Dimensions.of(program, sizes)
    found = addressed(program, program.results, dimensions, sizes)
    (chain,) = filter(None, map(chain_to, walk(found.results)))
    scores, softmax, mixed = chain.scores, chain.softmax, chain.mixed
    stores = [dimensions.access(tensor, tensor.dims) for tensor in program.outputs]
    kept = max((tensor.dims for tensor in program.outputs), key=len)
    shared = {*chain.k.dims, *chain.v.dims}
    merger = Merger([*found.leaves.values(), *stores])
    batch = merger.group(dimensions.group(dim for dim in kept if dim in softmax.dims and dim in shared))
    m = merger.group(dimensions.group(dim for dim in kept if dim in softmax.dims and dim not in shared))
    n = merger.group(dimensions.group(dim for dim in chain.k.dims if dim in softmax.over))
    d = dimensions.group(dim for dim in chain.k.dims if dim in scores.over)
    d, e = merged_channels(merger, d, dimensions.group(dim for dim in kept if dim not in softmax.dims))
    leaves = {node: merger.access(access) for node, access in found.leaves.items()}

    def operand(node: Node, product: Product) -> Operand:
        dtype = operand_types(product)[0]
        loads = {x: leaves[x] for x in walk([node]) if x in leaves}
        return Operand(uncast(node), F16 if dtype.bits == 8 else dtype, loads)

    logit, tests = chain.masked_logit
    logit, scale = _unscaled(rewrite([logit], without_division, {scores: scores})[0], scores, n)
    outputs = list(zip(found.results, map(merger.access, stores), strict=True))
    return Attention(
        *(batch, m, n, d, e),
        q=operand(chain.q, scores),
        k=operand(chain.k, scores),
        v=operand(chain.v, mixed),
        scores=scores,
        mixed=mixed,
        logsumexp=chain.logsumexp,
        logit=logit,
        scale=scale,
        keep=functools.reduce(functools.partial(build.apply, "and"), tests) if tests else None,
        has_members=len(softmax.args) > 1,
        outputs=tuple(pair for pair in outputs if set(pair[0].dims) == set(mixed.dims)),
        row_outputs=tuple(pair for pair in outputs if set(pair[0].dims) != set(mixed.dims)),
        leaves=leaves,
        conditions=found.conditions,
        math=program.math,
    )


def applies(node: Node, *names: str) -> bool:
    return isinstance(node, Apply) and node.function.name in names


def _number(node: Node) -> float:
    """NaN unless it is a literal."""
    if applies(node, "neg"):
        return -_number(node.args[0])
    return node.value if isinstance(node, Const) else math.nan


def _unmasked(logit: Node, scores: Node, depth: int = 8) -> tuple[Node, Iterable[Node]]:
    """A logit that is -inf unless some tests hold, as what it is where they do, and those tests."""
    if depth and applies(logit, "where") and scores not in walk(logit.args[:1]):
        test, x, y = build.cast(uncast(logit.args[0]), BOOL), *logit.args[1:]
        for holds, value, other in ((test, x, y), (build.apply("not", test), y, x)):
            if _number(other) == -math.inf:
                value, tests = _unmasked(value, scores, depth - 1)
                return value, [holds, *tests]
    if depth and applies(logit, "+"):
        (x, of_x), (y, of_y) = (_unmasked(arg, scores, depth - 1) for arg in logit.args)
        return x if _number(y) == 0 else y if _number(x) == 0 else build.apply("+", x, y), [*of_x, *of_y]
    return logit, []


def is_positive(root: Node) -> bool:
    """Whether a value is above 0 and far from the ends of f32's range, at any sizes that have work."""
    nodes = walk([root])
    return len(nodes) < 12 and all(
        (isinstance(x, Const) and 1e-6 < x.value < 1e6)
        or (isinstance(x, Extent) and (x.value.op == "var" or x.value.value > 0))
        or (isinstance(x, Cast) and x.dtype.holds(F32))
        or applies(x, "*", "/", "sqrt", "rsqrt")
        for x in nodes
    )


def _reciprocal(node: Node) -> Node:
    return build.apply("/", build.constant(1, node.dtype), node)


def without_division(node: Node) -> Node:
    """A division costs more than all the rest of a score's work, and a reciprocal stays within its error."""
    if applies(node, "/") and node.dims and is_positive(node.args[1]):
        return build.apply("*", node.args[0], _reciprocal(node.args[1]))
    return node


def _unscaled(logit: Node, scores: Node, keys: Group) -> tuple[Node, Node]:
    """A logit without its outermost factors that are the same for all keys, and their product."""
    factors = []
    while applies(logit, "*", "/"):
        x, y = logit.args
        for rest, factor in ((x, y), (y, x))[: 1 + applies(logit, "*")]:
            if not varies(factor, keys) and scores not in walk([factor]):
                factors.append(factor if applies(logit, "*") else _reciprocal(factor))
                logit = rest
                break
        else:
            break
    return logit, functools.reduce(functools.partial(build.apply, "*"), factors or [build.constant(1, logit.dtype)])
