"""The device functions that turn finished sums into outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kgen.emit.addressing import Indices
from kgen.emit.expression import vector_code
from kgen.emit.params import Params
from kgen.emit.vectors import load_text, run_conditions, store_text
from kgen.engines.draft import Draft
from kgen.model.graph import Apply, Node, walk
from kgen.normal.contraction import Contraction, Epilogue
from kgen.normal.loops import Access, Group, innermost
from kgen.tables.dtypes import DType


@dataclass(frozen=True)
class Destination:
    """Where a kernel's sums go: the user's epilogue, or the workspace of a split."""

    epilogue: Epilogue
    groups: Mapping[str, Group]  # part, batch, m and n
    handed: Mapping[Node, str] = field(default_factory=dict)  # the members of `Extras` that sinks fill in
    ragged: str | None = None  # m or n, if a tile stops along it at its own `end`

    @property
    def accesses(self) -> list[Access]:
        return self.epilogue.accesses


@dataclass(frozen=True)
class Finisher:
    """What `contraction/epilogue.j2` spells out."""

    accumulator: DType
    width: int
    members: list[str]  # of `Extras`
    fetch: list[str]
    finish: list[str]
    returns: DType | None  # the type of the one result, if the caller stores it
    batch: str  # the member of `Tile` that has it


def final_destination(form: Contraction) -> Destination:
    groups = {"part": (), "batch": form.batch, "m": form.m, "n": form.n}
    return Destination(form.epilogue, groups, ragged=form.ragged_rows)


def _extras(epilogue: Epilogue) -> dict[Node, str]:
    return {node: f"x{index}" for index, node in enumerate(epilogue.loads)}


def leaves_of(epilogue: Epilogue) -> dict[Node, str]:
    """The C++ of the vectors that an epilogue starts from."""
    return {epilogue.product: "sum"} | {node: f"extras.{name}" for node, name in _extras(epilogue).items()}


def _uniform_parts(epilogue: Epilogue, others: Collection[Node]) -> list[Node]:
    """The largest expressions over scalars alone, such as `1 / scale`.

    They are worked out while fetching. Between stores, the compiler would work them out again for every output.
    """
    if not epilogue.product.dims:
        return []
    given = {epilogue.product, *others}
    nodes = walk(epilogue.results, stop=lambda node: node in given or not node.dims)
    return [node for node in nodes if isinstance(node, Apply) and not node.dims and given.isdisjoint(walk([node]))]


def _taken_apart(product: Node, width: int) -> list[str]:
    """Statements that declare the sums of each of two interleaved products."""
    return [
        f"Vec<{product.dtype}, {width}> even, odd;",
        f"UNROLL for (int i = 0; i < {width}; ++i) even.set(i, sum[2 * i]), odd.set(i, sum[2 * i + 1]);",
    ]


def finisher(draft: Draft, params: Params, destination: Destination, run: int, stores: bool = True) -> Finisher:
    """It takes a `run` of sums along n."""
    epilogue, indices, columns = destination.epilogue, Indices(params, destination.groups), destination.groups["n"]
    odd = epilogue.interleaved
    along, width = (innermost(columns[:-1]), run // 2) if odd else (innermost(columns), run)
    halves = {epilogue.product: "even", odd: "odd"} if odd else {}
    draft.require(run_conditions(epilogue.main, destination.accesses, along, width))
    m, n = indices.extent("m"), indices.extent("n")
    names = _extras(epilogue)
    uniform = {f"u{index}": node for index, node in enumerate(_uniform_parts(epilogue, [*destination.handed, *halves]))}
    others = {node: name for name, node in uniform.items()} | dict(destination.handed)
    fetch = []
    if names:
        # Past an edge it reads the last elements again: with no test, the compiler merges and hoists the loads.
        fetch = [
            f"m = minimum(m, {m} - 1), n = minimum(n, {n} - {run});",
            *indices.declarations(epilogue.loads.values()),
        ]
        fetch += [f"if (!({test})) return {{}};" for test in indices.guards(epilogue.loads.values())]
    loads = {node: load_text(draft.assume, indices, names[node], x, along, width) for node, x in epilogue.loads.items()}
    if loads or uniform:
        fetch += vector_code(uniform, loads, width, params)
        fetch.append(f"return {{{', '.join([*loads.values(), *uniform])}}};")
    leaves = leaves_of(epilogue) | {node: f"extras.{name}" for node, name in others.items()}
    results = {f"y{index or ''}": node for index, node in enumerate(epilogue.results)}
    finish = (_taken_apart(odd, width) if odd else []) + vector_code(results, leaves | halves, width, params)
    if stores:
        ends = {"m": m, "n": n} | ({destination.ragged: "tile.end"} if destination.ragged else {})
        exists = " && ".join([*(f"{side} < {end}" for side, end in ends.items()), *indices.guards(epilogue.stores)])
        finish = [*indices.declarations(epilogue.stores), f"if (!({exists})) return;", *finish]
        pairs = zip(results, epilogue.stores, strict=True)
        finish += [store_text(draft.assume, indices, name, access, along, width, name) for name, access in pairs]
    else:
        finish.append("return y;")
    members = [f"Vec<{node.dtype}, {width}> {name};" for node, name in (names | others).items()]
    returns, batch = None if stores else epilogue.stores[0].dtype, "group" if destination.ragged else "batch"
    return Finisher(epilogue.product.dtype, run, members, fetch, finish, returns, batch)
