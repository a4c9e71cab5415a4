"""Gives each leaf of a region's graph its access: loads, positions, and picks, which become loads."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.errors import Unsupported
from kgen.model.build import cast, constant, inside
from kgen.model.graph import Apply, Cast, Const, Extent, Index, Load, Node, Pick, is_join, rewrite, uncast, walk
from kgen.model.program import Program
from kgen.normal.loops import NO_BUFFER, Access, Affine, Dimensions, Lookup, dense_access
from kgen.normal.precision import holders, narrowed_integers
from kgen.symbolic import ONE, ZERO, Int, Values, lift, var
from kgen.tables.dtypes import S32, S64
from kgen.tables.functions import JOIN


@dataclass(frozen=True)
class Addressed:
    results: tuple[Node, ...]
    leaves: Mapping[Node, Access]
    conditions: tuple[Int, ...]  # on the sizes, for which all this holds


def addressed(
    program: Program,
    roots: Sequence[Node],
    dimensions: Dimensions,
    sizes: Values,
    fills: bool = False,
    given: Mapping[Node, Access] | None = None,
) -> Addressed:
    """Every pick must be of a load. `fills` says that the engine's loads can give another value than 0 outside.

    `given` are the loads that are of no tensor.
    """
    finder = _Finder(program, dimensions, sizes, given or {})

    def rule(node: Node) -> Node:
        if isinstance(node, Pick):
            return finder.loaded(node)
        return finder.with_constants(finder.joined(finder.filled(node) if fills else node))

    results = finder.narrowed(rewrite(roots, rule))
    return Addressed(results, finder.leaves(results), tuple(finder.conditions))


class _Finder:
    def __init__(self, program: Program, dimensions: Dimensions, sizes: Values, given: Mapping[Node, Access]) -> None:
        self._tensors, self._dimensions, self._sizes = program.tensors, dimensions, sizes
        self._leaders = {dim: size.name for dim, size in program.derived.items() if size.op == "var"}
        self._picks = dict(given)
        self._inside_tests: dict[Node, set[Node]] = {}  # that say, all together, that a pick finds its element
        self.conditions = list(dimensions.conditions)

    def _assume(self, conditions: Sequence[Int]) -> bool:
        if hold := all(condition(self._sizes) for condition in conditions):
            self.conditions += conditions
        return hold

    def narrowed(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        return narrowed_integers(roots, self._assume)

    def leaves(self, roots: Sequence[Node]) -> dict[Node, Access]:
        return {node: self._access(node) for node in walk(roots) if isinstance(node, Load | Index)}

    def _access(self, node: Load | Index) -> Access:
        if isinstance(node, Load):
            return self._picks.get(node) or self._dimensions.access(self._tensors[node.tensor], node.dims)
        access = dense_access(NO_BUFFER, node.dtype, self._dimensions.group(node.dims))
        if node.dtype == S32 and not self._assume([access.span.at_most(int(S32.largest))]):
            raise Unsupported("an index is an s32, and this one would pass 2^31", hint="reduce in two steps")
        return access

    def loaded(self, pick: Pick) -> Node:
        """A position that the loops alone decide, and that stays inside, costs nothing: it is part of the offset."""
        source = pick.args[0]
        assert isinstance(source, Load)
        whole, loops = self._renamed(self._access(source), pick), self._dimensions.loops
        picked = self._dimensions.group(pick.picked)
        offset = Affine({loop: x for loop, x in whole.offset.coefficients.items() if loop not in picked})
        lookups = []
        for dim, position in pick.positions.items():
            stride, affine, limit = whole.stride(loops.get(dim)), self._affine(position), self._dimensions.extent(dim)
            if affine and self._assume(self._inside(affine, limit)):
                offset += affine * stride
            else:
                (term,) = self.narrowed([position])
                term = (
                    term.args[0] if isinstance(term, Cast) and term.args[0].dtype == S32 and term.dtype == S64 else term
                )
                lookups.append(Lookup(term, self.leaves([term]), stride, limit, affine))
        leaf = self._leaf(pick, replace(whole, offset=offset).looking_up(lookups))
        tests = (test for dim, position in pick.positions.items() for test in inside(position, dim))
        self._inside_tests[leaf] = set(rewrite(tests, self.with_constants))
        return leaf

    def _renamed(self, access: Access, pick: Pick) -> Access:
        """With its strides in terms of the new names, so that loops merge as they would have under the old ones."""
        extent, known = self._dimensions.extent, {}
        for dim, position in pick.positions.items():
            new = position.dims[0] if isinstance(position, Index) else dim
            if new != dim and self._leaders.get(new, new) == self._leaders.get(dim, dim):
                self.conditions.append(var(dim).equals(var(new)))
                known[dim] = extent(new)
        strides = {loop: stride.substitute(known) for loop, stride in access.offset.coefficients.items()}
        return replace(access, offset=Affine(strides), span=access.span.substitute(known))

    def _leaf(self, like: Node, access: Access) -> Node:
        leaf = Load(like.dtype, like.dims, (), f"<pick {len(self._picks)}>")
        self._picks[leaf] = access
        return leaf

    def with_constants(self, node: Node) -> Node:
        if not isinstance(node, Extent):
            return node
        return replace(node, value=node.value.substitute(self._dimensions.constants))

    def filled(self, node: Node) -> Node:
        """A constant that stands in just where a pick is outside needs no test but the pick's own."""
        if not isinstance(node, Apply) or node.function.name != "where":
            return node
        condition, leaf, fill = uncast(node.args[0]), uncast(node.args[1]), _as_constant(node.args[2])
        if not isinstance(fill, Const) or leaf.dtype not in (fill.dtype, *holders(fill)):
            return node
        tests = {x for x in walk([condition], stop=lambda x: not _is_conjunction(x)) if not _is_conjunction(x)}
        if tests != self._inside_tests.get(leaf):
            return node
        return cast(self._leaf(leaf, replace(self._picks[leaf], fill=fill.value)), node.dtype)

    def joined(self, node: Node) -> Node:
        """The pieces of a concat are zeros outside themselves, so their bits can be merged with no test."""
        if isinstance(node, Cast) and is_join(join := uncast(node.args[0])) and join.dtype == node.dtype:
            return join
        if not isinstance(node, Apply) or node.function.name != "where":
            return node
        test, piece, rest = map(uncast, node.args)
        are_pieces = piece in self._picks and piece.dtype == rest.dtype and not piece.dtype.is_packed
        if not (are_pieces and isinstance(test, Apply) and test.function.name == "<"):
            return node
        at, end = map(self._affine, test.args)
        ending, starting = self._only_look_up(piece), self._only_look_up(rest.args[0] if is_join(rest) else rest)
        if not (at and end and ending and ending.affine and starting and starting.affine):
            return node
        # The test fails just where the one piece has ended, and the next begins there.
        past, past_piece = at + end * lift(-1), ending.affine + Affine({}, ending.limit * -1)
        if not (self._are_equal(past_piece, past) and self._are_equal(starting.affine, past)):
            return node
        return cast(Apply(piece.dtype, node.dims, (piece, rest), JOIN), node.dtype)

    def _only_look_up(self, leaf: Node) -> Lookup | None:
        """Of a pick that has just one, outside which it is all zero bits."""
        access = self._picks.get(leaf)
        return access.lookups[0] if access and access.fills_with_zero_bits and len(access.lookups) == 1 else None

    def _are_equal(self, x: Affine, y: Affine) -> bool:
        return dict(x.coefficients) == dict(y.coefficients) and self._assume([x.constant.equals(y.constant)])

    def _inside(self, position: Affine, limit: Int) -> list[Int]:
        least = most = position.constant
        signs = []
        for loop, factor in position.coefficients.items():
            if factor(self._sizes) < 0:
                least += factor * (loop.extent - 1)
                signs.append(factor.at_most(0))
            else:
                most += factor * (loop.extent - 1)
                signs.append(ZERO.at_most(factor))
        return [*signs, ZERO.at_most(least), (most + 1).at_most(limit)]

    def _affine(self, root: Node) -> Affine | None:
        found: dict[Node, Affine | None] = {}
        for node in walk([root]):
            args = [found[arg] for arg in node.args]
            known = [arg for arg in args if arg is not None]
            value = self._linear(node, known) if len(known) == len(args) and node.dtype in (S32, S64) else None
            # Narrower arithmetic wraps, so it counts only where it is seen not to.
            if value and node.dtype == S32 and not (value.constant.is_const and not value.coefficients):
                value = None
            found[node] = value if value and abs(value.constant.value) <= node.dtype.largest else None
        return found[root]

    def _linear(self, node: Node, args: list[Affine]) -> Affine | None:
        match node:
            case Const():
                return Affine({}, lift(int(node.value)))
            case Extent():
                return Affine({}, node.value)
            case Index():
                return self._access(node).offset
            case Cast():
                return args[0]
            case Apply():
                return _combined(node.function.name, args)
        return None


def _as_constant(node: Node) -> Node:
    """A negative number is written as a negation."""
    if isinstance(node, Apply) and node.function.name == "neg" and isinstance(size := node.args[0], Const):
        return (
            constant(-size.value, node.dtype) if abs(size.value) <= node.dtype.largest or node.dtype.is_float else node
        )
    return node


def _is_conjunction(node: Node) -> bool:
    return isinstance(node, Apply) and node.function.name == "and"


def _combined(function: str, args: list[Affine]) -> Affine | None:
    fixed = [not arg.coefficients for arg in args]
    if function in ("+", "-", "neg"):
        return functools.reduce(Affine.__add__, [*args[:-1], args[-1] * (ONE if function == "+" else lift(-1))])
    if function == "*" and any(fixed):
        return args[fixed[0]] * args[not fixed[0]].constant
    if function == "//" and all(fixed) and args[1].constant.is_const and args[1].constant.value > 0:
        return Affine({}, args[0].constant // args[1].constant)
    return None
