"""Weighted sums: for each (batch, m), sums over n of weights times k or v. The weights follow from q . k and r . v.

That is attention once each row's logsumexp is known, and it is each of attention's gradients. For those of the keys
and the values, the keys are the rows m, and the sum runs over the queries.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.model import build
from kgen.model.graph import Cast, Const, Dims, Node, Product, rewrite, uncast, walk
from kgen.model.program import Program
from kgen.normal.attention import Scored, applies, merged_channels, without_division
from kgen.normal.contraction import Operand
from kgen.normal.folds import FAST_EXP
from kgen.normal.leaves import addressed
from kgen.normal.loops import Access, Dimensions, Group, Merger
from kgen.normal.precision import holders
from kgen.normal.repeats import Weighing, weighing_of
from kgen.symbolic import Values
from kgen.tables.dtypes import BF16, BOOL, F16, F32


@dataclass(frozen=True)
class Mix:
    """One of the sums."""

    operand: str  # k or v
    weights: Node  # in the accumulator's type. They are yet to be rounded to the operand's.
    sum: Node  # where its value stands in the outputs
    outputs: tuple[tuple[Node, Access], ...]


@dataclass(frozen=True, eq=False)
class Weighted(Scored):
    """All operands have one type. Where `keep` fails, all weights are 0."""

    rounds: Group  # the last loops of the batch. They are summed as well, as a group's query heads are for its keys.
    v: Operand | None
    r: Operand | None
    scores: tuple[Node, ...]  # q . k, and r . v if there is an r
    mixes: tuple[Mix, ...]

    @property
    def operands(self) -> Mapping[str, Operand]:
        return {name: x for name, x in (("q", self.q), ("k", self.k), ("v", self.v), ("r", self.r)) if x}

    @property
    def products(self) -> tuple[Node, ...]:
        return self.scores

    @property
    def formulas(self) -> tuple[Node, ...]:
        return tuple(mix.weights for mix in self.mixes)

    @property
    def stores(self) -> tuple[tuple[Node, Access], ...]:
        return tuple(pair for mix in self.mixes for pair in mix.outputs)

    @property
    def summed(self) -> Weighted:
        """With the batch that the outputs have."""
        return replace(self, batch=self.batch[: len(self.batch) - len(self.rounds)], rounds=())


@dataclass(frozen=True)
class Roles:
    """Which operands stay with a tile, and which pass by it."""

    scores: tuple[Product, ...]
    held: tuple[Node, ...]
    passing: tuple[Node, ...]


def roles_of(sums: Sequence[Weighing]) -> Roles:
    scores = tuple(dict.fromkeys(x for one in sums for x in one.scores))
    held, passing = zip(*(map(uncast, sums[0].sides(x)) for x in scores), strict=True)
    return Roles(scores, held, (*passing, *dict.fromkeys(x.values for x in sums if x.values not in passing)))


def weighted_form(program: Program, sizes: Values) -> Weighted:
    dimensions = Dimensions.of(program, sizes)
    found = addressed(program, program.results, dimensions, sizes)
    sums = list(filter(None, map(weighing_of, walk(found.results))))
    roles, space, over = roles_of(sums), sums[0].weights.dims, sums[0].mixed.over
    stores = [dimensions.access(tensor, tensor.dims) for tensor in program.outputs]
    merger = Merger([*found.leaves.values(), *stores])
    kept = [dim for dim in program.outputs[0].dims if dim in space]
    shared = {dim for x in roles.passing for dim in x.dims}

    def parted(dims: Dims) -> tuple[Group, Group]:
        """The longest loop, and the others."""
        loops = merger.group(dimensions.group(dims))
        longest = tuple(sorted(loops, key=lambda loop: loop.extent(sizes))[-1:])
        return longest, tuple(loop for loop in loops if loop not in longest)

    def channels(nodes: Sequence[Node]) -> Group:
        return dimensions.group(dim for node in nodes[:1] for dim in node.dims if dim not in space)

    d, e = merged_channels(merger, channels(roles.passing), channels(roles.passing[1:]))
    batch = merger.group(dimensions.group(dim for dim in kept if dim in shared))
    m, more_rows = parted(tuple(dim for dim in kept if dim not in shared))
    n, rounds = parted(tuple(dim for dim in dict.fromkeys((*roles.passing[0].dims, *over)) if dim in over))
    leaves = {node: merger.access(access) for node, access in found.leaves.items()}
    accumulator, factors = sums[0].mixed.dtype, [*roles.held, *roles.passing, *(x.weights for x in sums)]
    halves = (half for half in (F16, BF16) if accumulator == F32 and all(half in holders(x) for x in factors))
    dtype = next(halves, accumulator)

    def operand(nodes: Sequence[Node]) -> Operand | None:
        return Operand(nodes[0], dtype, {x: leaves[x] for x in walk(nodes[:1]) if x in leaves}) if nodes else None

    tests = [
        x for x in _tests(sums[0].weights, roles.scores) if all(x in _tests(y.weights, roles.scores) for y in sums)
    ]
    outputs = list(zip(found.results, map(merger.access, stores), strict=True))

    def mix(one: Weighing) -> Mix:
        weights = _without(one.weights, tests)
        is_rounding = isinstance(weights, Cast) and weights.dtype == dtype and accumulator.holds(weights.args[0].dtype)
        weights = build.cast(weights.args[0] if is_rounding else weights, accumulator)
        (weights,) = rewrite([weights], quicker, {x: x for x in roles.scores})
        own = tuple(pair for pair in outputs if one.mixed in walk(pair[:1]))
        return Mix("kv"[roles.passing.index(one.values)], weights, one.mixed, own)

    q, k = operand(roles.held), operand(roles.passing)
    assert q and k
    return Weighted(
        *((*batch, *more_rows, *rounds), m, n, d, e, q, k),
        keep=functools.reduce(functools.partial(build.apply, "and"), tests) if tests else None,
        leaves=leaves,
        conditions=found.conditions,
        math=program.math,
        rounds=rounds,
        v=operand(roles.passing[1:]),
        r=operand(roles.held[1:]),
        scores=roles.scores,
        mixes=tuple(map(mix, sums)),
    )


def _test(node: Node) -> Node | None:
    """Of a `where` that gives 0 otherwise."""
    is_mask = applies(node, "where") and isinstance(node.args[2], Const) and node.args[2].value == 0
    return build.cast(uncast(node.args[0]), BOOL) if is_mask else None


def _tests(weights: Node, scores: Sequence[Node]) -> list[Node]:
    """Those that need no score, and without which a weight is 0."""
    tests = []
    while isinstance(weights, Cast) or _test(weights):
        tests.append(_test(weights))
        weights = weights.args[not isinstance(weights, Cast)]
    return [x for x in dict.fromkeys(tests) if x and set(scores).isdisjoint(walk([x]))]


def _without(weights: Node, tests: Sequence[Node]) -> Node:
    """Where the tests hold."""
    if isinstance(weights, Cast):
        return build.cast(_without(weights.args[0], tests), weights.dtype)
    if test := _test(weights):
        kept = _without(weights.args[1], tests)
        return kept if test in tests else build.apply("where", test, kept, weights.args[2])
    return weights


def quicker(node: Node) -> Node:
    """The exponential's error stays within what its row in the table of functions allows."""
    return build.apply(FAST_EXP, *node.args) if applies(node, "exp") else without_division(node)
