"""Device functions that work out a run of a formula, or finish and store a run of results."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kgen.emit.expression import vector_code
from kgen.engines.draft import Draft
from kgen.engines.maps.accessors import Accessors, Ends, Run
from kgen.engines.maps.body import fetches, finish
from kgen.model.graph import Load, Node
from kgen.normal.indexed import Ending, Formula
from kgen.normal.loops import Access, Group, dense_access, extent_of
from kgen.normal.nest import Nest
from kgen.symbolic import Int
from kgen.tables.dtypes import DType


@dataclass(frozen=True)
class Routine:
    work: Formula | Ending
    indices: tuple[str, ...]  # that it takes. Its runs lie along the last.
    width: int = 1
    given: Mapping[Node, str] = field(default_factory=dict)  # the runs that it takes after those, by name


@dataclass(frozen=True)
class Function:
    """What `indexed/routines.j2` spells out."""

    result: str
    name: str
    parameters: list[str]
    lines: list[str]


class Routines:
    """One kernel's, by name. At most one of them stores."""

    def __init__(self, draft: Draft, groups: Mapping[str, Group], **routines: Routine) -> None:
        self._draft = draft
        # Two routines may read one tensor in runs of different widths, so each has names of its own for its leaves.
        own: dict[str, dict[Node, Node]] = {
            name: {leaf: Load(leaf.dtype, (), (), f"<{name} {at}>") for at, leaf in enumerate(routine.work.leaves)}
            for name, routine in routines.items()
        }
        loads = {own[name][leaf]: x for name, routine in routines.items() for leaf, x in routine.work.leaves.items()}
        stores = next((x.work.stores for x in routines.values() if isinstance(x.work, Ending)), ())
        self._nest = Nest((), (), loads, stores)
        self.accessors = Accessors(draft, self._nest, groups)
        self.params, self.types = self.accessors.params, self.accessors.types
        self.functions = [self._function(name, routine, own[name]) for name, routine in routines.items()]

    def _function(self, name: str, routine: Routine, own: Mapping[Node, Node]) -> Function:
        along, width, work = routine.indices[-1], routine.width, routine.work
        is_even = self._draft.assume([extent_of(self.accessors.groups[along]).multiple_of(width)])
        run = Run(along, width, Ends.EVEN if is_even else Ends.RAGGED)
        fetched = fetches(self.accessors, list(own.values()), run)
        vectors = {**routine.given, **{leaf: fetch.name for leaf, fetch in zip(own, fetched, strict=True)}}
        parameters = [f"{self.types[index]} {index}" for index in routine.indices]
        parameters += [f"Vec<{node.dtype}, {width}> {given}" for node, given in routine.given.items()]
        lines = [f"const int {index} = 0;" for index in self.types if index not in routine.indices]
        lines += [f"const {fetch.type} {fetch.name} = {fetch.call};" for fetch in fetched]
        if isinstance(work, Ending):
            return Function("void", name, parameters, lines + finish(self.accessors, self._nest, vectors, run))
        lines += [*vector_code({"y": work.value}, vectors, width, self.params), "return y;"]
        return Function(f"Vec<{work.value.dtype}, {width}>", name, parameters, lines)

    def extent(self, index: str) -> str:
        return self.accessors.extent(index)


def scratch(draft: Draft, dtype: DType, count: Int) -> Access:
    """An array in the workspace, which a kernel addresses by itself."""
    return dense_access(draft.scratch(count * dtype.bytes), dtype, ())
