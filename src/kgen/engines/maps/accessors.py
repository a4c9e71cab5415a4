"""Device functions that load and store a run of elements at some flat indices, each as wide as its tensor allows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.emit.vectors import load_code, store_text
from kgen.engines.draft import Draft
from kgen.engines.maps.patterns import Pattern, pattern_of
from kgen.model.graph import Node
from kgen.normal.loops import NO_BUFFER, Access, Assume, Group, Merger, extent_of, innermost
from kgen.normal.nest import Nest, Store
from kgen.plan import misalignment
from kgen.symbolic import ONE, ZERO, Int
from kgen.tables.dtypes import S32, DType

MAX_OVERHANG = 1 << 29  # how far past its extent an index may count
_SHORT_EXTENT = (1 << 31) - 1 - MAX_OVERHANG


_Code = tuple[list[str], str]  # statements, and then a load's expression or a store's statement


class Ends(Enum):
    """How runs meet the ends of their index's range."""

    EVEN = "the extent is a multiple of the width"
    RAGGED = "the last run may be cut short"
    SHIFTED = "runs start where memory is aligned, so the first may be cut short too"


@dataclass(frozen=True)
class Run:
    """`width` neighbouring values of one flat index."""

    index: str
    width: int
    ends: Ends = Ends.EVEN
    leader: Access | None = None  # the access whose alignment shifted runs follow


@dataclass(frozen=True)
class Accessor:
    """What `maps/accessors.j2` spells out. It has the whole run's code, the code for one element, or both."""

    name: str
    dtype: DType
    run: Run
    stores: bool
    declarations: list[str]
    whole: _Code | None
    whole_if: str | None
    element: _Code | None
    element_if: str | None

    @property
    def is_rare(self) -> bool:
        """Code that runs only at a tensor's end stays a loop, which is quicker to compile and to jump over."""
        return bool(self.whole) and not (self.stores and self.run.ends == Ends.SHIFTED)


def alone(access: Access, groups: Mapping[str, Group]) -> tuple[Access, dict[str, Group]]:
    """The access with its loops merged as far as it alone allows, which saves divisions and lengthens runs."""
    merger = Merger([access])
    merged = {index: merger.group(group) for index, group in groups.items()}
    return merger.access(access), merged


def is_linear(holds: Assume, group: Group, run: Run) -> bool:
    """Whether a run stays within the innermost of the merged loops."""
    return len(group) <= 1 or (run.ends != Ends.SHIFTED and holds([group[-1].extent.multiple_of(run.width)]))


def is_whole(holds: Assume, access: Access, group: Group, run: Run) -> bool:
    """Whether one instruction, or a few of 16 bytes, move a run."""
    merged, groups = alone(access, {run.index: group})
    along = innermost(groups[run.index])
    if run.width == 1 or access.counts:
        return True
    if run.ends != Ends.SHIFTED:
        linear = is_linear(holds, groups[run.index], run)
        return linear and (merged.stride(along) == ZERO or holds(merged.aligned(along, run.width)))
    assert run.leader is not None
    in_step = dict(access.offset.coefficients) == dict(run.leader.offset.coefficients)
    contiguous = len(groups[run.index]) == 1 and merged.stride(along) == ONE and not access.dtype.is_packed
    contiguous = contiguous and access.is_affine and access.offset.constant == run.leader.offset.constant == ZERO
    alignment = min(16, run.width * access.dtype.bytes)
    return in_step and contiguous and holds([misalignment(access.pointer.buffer).multiple_of(alignment)])


class _Indices(Indices):
    """Indices of which some may count past 2^31."""

    def __init__(self, params: Params, groups: Mapping[str, Group], types: Mapping[str, str]) -> None:
        super().__init__(params, groups)
        self._types = types

    def split(self, index: str) -> list[str]:
        if self._types[index] == "int":
            return super().split(index)
        lines, rest = [], index
        for position, loop in reversed(list(enumerate(self.groups[index]))[1:]):
            name, size = self.name(loop), self.params.offset(self.name(loop), loop.extent)
            outer = self.name(self.groups[index][0]) if position == 1 else f"above_{name}"
            lines.append(f"const s64 {outer} = u64({rest}) / u64({size}), {name} = {rest} - {outer} * {size};")
            rest = outer
        return lines


class Accessors:
    """One kernel's accessors. Each method returns the C++ that calls one, with the indices under their own names.

    A kernel with two nests tells the first's accessors of the second's accesses (`also`), and hands on their `params`.
    """

    def __init__(
        self,
        draft: Draft,
        nest: Nest,
        groups: Mapping[str, Group],
        params: Params | None = None,
        also: Iterable[Access] = (),
    ) -> None:
        self._draft, self._nest, self.groups = draft, nest, groups
        short = {index: draft.assume([extent_of(group).at_most(_SHORT_EXTENT)]) for index, group in groups.items()}
        self.types = {index: "int" if is_short else "s64" for index, is_short in short.items()}
        self.params = params or (draft.params([*nest.accesses, *also]) if all(short.values()) else Params(wide=True))
        self.functions: dict[str, Accessor] = {}
        self._written = {store.access.pointer.buffer for store in nest.stores}

    def extent(self, index: str) -> str:
        return self.count(index, f"{index}_count", extent_of(self.groups[index]))

    def count(self, index: str, name: str, value: Int) -> str:
        return (self.params.count if self.types[index] == "int" else self.params.offset)(name, value)

    def name(self, node: Node) -> str:
        return f"x{list(self._nest.loads).index(node)}"

    def load(self, node: Node, run: Run) -> str:
        return self._call(self._add(self.name(node), self._nest.loads[node], run, None))

    def store(self, store: Store, run: Run, value: str) -> str:
        return self._call(self._add(f"y{self._nest.stores.index(store)}", store.access, run, store), value) + ";"

    def offset(self, name: str, access: Access) -> str:
        """A function that gives the low 32 bits of an access's offset."""
        return self._add(
            name, Access(NO_BUFFER, S32, access.offset, access.span), Run(next(iter(self.groups)), 1), None
        ).name

    def _call(self, accessor: Accessor, *more: str) -> str:
        return f"{accessor.name}({', '.join(['p', *self.groups, *more])})"

    def _in_pattern(self, name: str, pattern: Pattern, groups: Mapping[str, Group], run: Run) -> _Code:
        """The index is split once for the run. Once the loop is unrolled, all else is constant."""
        assume, dtype, kind = self._draft.assume, pattern.access.dtype, self.types[run.index]
        outer = {index: group for index, group in groups.items() if index != run.index} | {"run": pattern.runs}
        types = {**self.types, "run": kind, "step": "int"}
        lines = [f"const {kind} run = {run.index} / {run.width};"]
        if found := pattern.block(assume):
            block, along, places = found
            indices = _Indices(self.params, outer, types)
            stretch = load_code(assume, indices, name, block, along, along.extent.value)[1]
            return lines + indices.declarations([block]), f"arranged<{', '.join(map(str, places))}>({stretch})"
        indices = _Indices(self.params, outer | {"step": pattern.within}, types)
        finding, element = load_code(assume, indices, name, pattern.access, None, 1)
        body = [*indices.split("step"), *finding, f"y.set(step, {element}[0]);"]
        lines += [
            *_Indices(self.params, outer, types).declarations([pattern.access]),
            f"Vec<{dtype}, {run.width}> y = {{}};",
        ]
        return [
            *lines,
            f"UNROLL for (int step = 0; step < {run.width}; ++step) {{",
            *(f"  {x}" for x in body),
            "}",
        ], "y"

    def _add(self, name: str, access: Access, run: Run, store: Store | None) -> Accessor:
        assume, (merged, groups) = self._draft.assume, alone(access, self.groups)
        indices, along = _Indices(self.params, groups, self.types), innermost(groups[run.index])
        index = run.index

        def text(width: int, value: str) -> _Code:
            if store is None:
                return load_code(assume, indices, name, merged, along, width)
            if store.adds:
                return [], f"atomic_add({indices.address(name, merged, writable=True)}, {value}[0]);"
            return [], store_text(assume, indices, name, merged, along, width, value)

        whole = whole_if = element = element_if = None
        is_even_load = run.ends == Ends.EVEN and not store
        if pattern := is_even_load and pattern_of(assume, merged, groups[index], run.width):
            whole = self._in_pattern(name, pattern, groups, run)
        elif run.width == 1:
            whole = text(1, "y")
        elif (store and store.adds) or (access.counts and run.ends == Ends.SHIFTED):
            pass
        elif run.ends != Ends.SHIFTED:
            whole = text(run.width, "y") if is_linear(assume, groups[index], run) else None
        elif store and is_whole(assume, access, self.groups[index], run):
            whole = [], f"store({indices.address(name, merged, writable=True)}, y);"
        elif access.pointer.buffer not in self._written and is_whole(assume, access, self.groups[index], run):
            # This takes in the end of one row and the start of the next, but nothing outside the tensor.
            whole = [], f"load<{run.width}>({indices.address(name, merged)})"
            whole_if = f"{indices.offset(name, merged)} + {run.width} <= {self.params.offset('span', access.span)}"
        if run.width > 1 and run.ends != Ends.EVEN:
            start = f"{index} >= 0 && " * (run.ends == Ends.SHIFTED)
            whole_if = (whole_if or f"{start}{index} + {run.width} <= {self.extent(index)}") if whole else None
            element_if = f"{start}{index} < {self.extent(index)}"
        if whole is None or whole_if:
            element = text(1, "single(element_of(y, i))")
        function = f"{'store' if store else 'find' if access.counts else 'load'}_{name}"
        self.functions[function] = Accessor(
            function,
            access.dtype,
            run,
            store is not None,
            [] if pattern else indices.declarations([merged]),
            whole,
            whole_if,
            element,
            element_if,
        )
        return self.functions[function]
