"""The sink that folds along a tile's rows, while its sums are in registers.

Each level of folds is one sweep through the sums. After it the four lanes that share a row merge their states, as do
consumers that are abreast, and work out the row's values: those that later sweeps, the store, or the row's own outputs
need. A sweep also replaces each sum by the last value that all later work goes through, so that nothing is done twice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from kgen.emit.addressing import Indices
from kgen.emit.expression import literal, scalar_code, vector_code
from kgen.emit.params import Params
from kgen.engines.contraction.epilogue import Destination, leaves_of
from kgen.engines.contraction.facts import Facts
from kgen.engines.draft import INDEX_LIMIT, Draft
from kgen.engines.pipeline.roles import GROUP_ROWS, Roles
from kgen.engines.pipeline.sinks import SinkCode, Store
from kgen.model.graph import Node, walk
from kgen.normal.contraction import Contraction, Epilogue, RowFolds
from kgen.normal.folds import Fold, Member
from kgen.normal.loops import Affine, Loop, extent_of
from kgen.symbolic import ceil_div


@dataclass(frozen=True)
class _Level:
    folds: list[Fold]
    before: Node  # what the registers of the sums hold
    after: Node
    found: list[Node]  # the row's values that are known once these folds are


@dataclass(frozen=True)
class _State:
    name: str
    type: str
    start: str
    terms: str


@dataclass(frozen=True)
class _Sweep:
    states: list[_State]
    lines: list[str]  # these declare the terms, and `carried` if the sums change
    carries: bool
    conclusion: list[str]  # these set members of `row`


@dataclass(frozen=True)
class _Code(SinkCode):
    template = "contraction/wgmma/row_folds.j2"
    members: dict[str, str]  # of `Row`, with their types
    handed: list[str]  # those that the store needs
    sweeps: list[_Sweep]
    declarations: list[str]
    outputs: dict[str, str]  # the value for each address
    m: str
    n: str


def mail_bytes(epilogue: Epilogue, roles: Roles) -> int:
    """Consumers that are abreast post one state at a time for each of a block's rows."""
    states = (node for node in epilogue.nodes if isinstance(node, Fold))
    return roles.consumers * GROUP_ROWS * max(len(fold.start) * fold.dtype.bytes for fold in states)


@dataclass(frozen=True)
class RowFoldsTaker:
    label: ClassVar[str] = "fused"
    form: Contraction

    @property
    def _sink(self) -> RowFolds:
        assert self.form.epilogue.row_folds
        return self.form.epilogue.row_folds

    def refusal(self, facts: Facts, block_n: int, swapped: bool) -> str | None:
        if swapped:
            return "it fuses only folds along a tile's rows, so the operands keep their places"
        return (
            None if self._sink.by_tile or facts.n <= block_n else "it fuses these folds only where a tile holds a row"
        )

    @cached_property
    def _levels(self) -> list[_Level]:
        return list(_levels(self.form, self._sink.results))

    @cached_property
    def _names(self) -> dict[Node, str]:
        return {node: f"r{index}" for index, node in enumerate(x for level in self._levels for x in level.found)}

    def leaves(self, destination: Destination) -> Destination:
        epilogue = replace(destination.epilogue, product=self._levels[-1].after)
        return replace(destination, epilogue=epilogue, handed={**destination.handed, **self._names})

    def lower(self, draft: Draft, params: Params, store: Store, block_n: int) -> SinkCode:
        """Each of a row's tiles has a plane of outputs, so that neighbouring rows share a sector."""
        form, sink, length = self.form, self._sink, extent_of(self.form.n)
        column, plane = Loop(ceil_div(length, block_n)), extent_of(form.batch + form.m)
        draft.require([(column.extent * plane).at_most(INDEX_LIMIT) if sink.by_tile else length.at_most(block_n)])
        indices = Indices(params, {"column": (column,), "batch": form.batch, "m": form.m})
        stores = [replace(x, offset=x.offset + Affine({column: plane})) if sink.by_tile else x for x in sink.stores]
        return _Code(
            members={name: str(node.dtype) for node, name in self._names.items()},
            handed=[self._names[x] for x in walk(form.epilogue.results, self._names.__contains__) if x in self._names],
            sweeps=[self._sweep(number, params, store.width) for number in range(len(self._levels))],
            declarations=indices.declarations(stores),
            outputs={
                indices.address("rows", access, writable=True): self._names[node]
                for node, access in zip(sink.results, stores, strict=True)
            },
            m=indices.extent("m"),
            n=params.count("n", length),
        )

    def _sweep(self, number: int, params: Params, width: int) -> _Sweep:
        level, states = self._levels[number], []
        known = {x: f"extras.{self._names[x]}" for earlier in self._levels[:number] for x in earlier.found}
        vectors = leaves_of(replace(self.form.epilogue, product=level.before)) | known
        terms = {x: f"term{i}" for i, x in enumerate(dict.fromkeys(arg for fold in level.folds for arg in fold.args))}
        scalars = {node: f"{name}[0]" for node, name in vectors.items()}
        for index, fold in enumerate(level.folds):
            name, start = f"fold{index}", ", ".join(literal(x, fold.type_of(member)) for member, x in fold.start)
            states.append(
                _State(name, f"{fold.kind}<{fold.dtype}>", start, ", ".join(f"{terms[x]}[i]" for x in fold.args))
            )
            scalars |= {node: f"{name}.{member}" for member, node in fold.members.items()}
        carried = {} if level.after is level.before else {"carried": level.after}
        lines, values = scalar_code(level.found, scalars, params)
        lines += [f"row.{self._names[node]} = {value};" for node, value in zip(level.found, values, strict=True)]
        taking = vector_code({name: node for node, name in terms.items()} | carried, vectors, width, params)
        return _Sweep(states, taking, bool(carried), lines)


def _levels(form: Contraction, row_results: Sequence[Node]) -> Iterator[_Level]:
    epilogue, varying = form.epilogue, form.varying
    depths = {epilogue.product: 0}
    nodes = [node for node in epilogue.nodes if node is not epilogue.product]
    for node in nodes:
        depths[node] = max((depths[arg] for arg in node.args), default=0) + isinstance(node, Fold)
    folds = [node for node in nodes if isinstance(node, Fold)]
    swept = {
        *epilogue.results,
        *(arg for node in (*folds, *nodes) if node in varying or node in folds for arg in node.args),
    }
    wanted = [
        node
        for node in nodes
        if node in row_results or isinstance(node, Member) or (node in swept and depths[node] and node not in varying)
    ]
    before = epilogue.product
    for depth in range(1, max(depths.values()) + 1):
        own = [fold for fold in folds if depths[fold] == depth]
        later = [*epilogue.results, *(arg for fold in folds if depths[fold] > depth for arg in fold.args)]
        after = _gate(before, [arg for fold in own for arg in fold.args], later, varying)
        yield _Level(own, before, after, [node for node in wanted if max(1, depths[node]) == depth])
        before = after


def _gate(sums: Node, now: Sequence[Node], later: Sequence[Node], varying: set[Node]) -> Node:
    """The last value on the way to those of `now` that could take the place of the sums, for those needed `later`."""

    def reached(roots: Sequence[Node], known: Node) -> list[Node]:
        return walk(roots, stop=lambda node: node in (known, sums) or node not in varying)

    if sums not in reached(later, sums):
        return sums
    candidates = (node for node in reversed(reached(now, sums)) if node in varying and node.dtype == sums.dtype)
    return next((node for node in candidates if sums not in reached(later, node)), sums)
