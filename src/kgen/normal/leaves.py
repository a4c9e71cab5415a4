"""Gives each leaf of a region's graph its access: loads, positions, and picks, which become loads."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.errors import Unsupported
from kgen.model.graph import Apply, Cast, Const, Extent, Index, Load, Node, Pick, rewrite, walk
from kgen.model.program import Program
from kgen.normal.loops import NO_BUFFER, Access, Affine, Dimensions, Lookup, dense_access
from kgen.normal.precision import narrowed_integers
from kgen.symbolic import ONE, ZERO, Int, Values, lift, var
from kgen.tables.dtypes import S32, S64


@dataclass(frozen=True)
class Addressed:
    results: tuple[Node, ...]
    leaves: Mapping[Node, Access]
    conditions: tuple[Int, ...]  # on the sizes, for which all this holds


def addressed(program: Program, roots: Sequence[Node], dimensions: Dimensions, sizes: Values) -> Addressed:
    """Every pick must be of a load."""
    finder = _Finder(program, dimensions, sizes)
    results = finder.narrowed(rewrite(roots, lambda node: finder.loaded(node) if isinstance(node, Pick) else node))
    return Addressed(results, finder.leaves(results), tuple(finder.conditions))


class _Finder:
    def __init__(self, program: Program, dimensions: Dimensions, sizes: Values) -> None:
        self._tensors, self._dimensions, self._sizes = program.tensors, dimensions, sizes
        self._picks: dict[Node, Access] = {}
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
        whole, loops = self._access(source), self._dimensions.loops
        picked = self._dimensions.group(pick.picked)
        offset = Affine({loop: x for loop, x in whole.offset.coefficients.items() if loop not in picked})
        lookups = []
        for dim, position in pick.positions.items():
            stride, affine = whole.stride(loops.get(dim)), self._affine(position)
            if affine and self._assume(self._inside(affine, var(dim))):
                offset += affine * stride
            else:
                (term,) = self.narrowed([position])
                lookups.append(Lookup(term, self.leaves([term]), stride, var(dim), affine))
        leaf = Load(pick.dtype, pick.dims, (), f"<pick {len(self._picks)}>")
        self._picks[leaf] = replace(whole, offset=offset).looking_up(lookups)
        return leaf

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
                return Affine({}, node.value.substitute(self._dimensions.units))
            case Index():
                return self._access(node).offset
            case Cast():
                return args[0]
            case Apply():
                return _combined(node.function.name, args)
        return None


def _combined(function: str, args: list[Affine]) -> Affine | None:
    fixed = [not arg.coefficients for arg in args]
    if function in ("+", "-", "neg"):
        return functools.reduce(Affine.__add__, [*args[:-1], args[-1] * (ONE if function == "+" else lift(-1))])
    if function == "*" and any(fixed):
        return args[fixed[0]] * args[not fixed[0]].constant
    if function == "//" and all(fixed) and args[1].constant.is_const and args[1].constant.value > 0:
        return Affine({}, args[0].constant // args[1].constant)
    return None
