"""Writes the bodies of device functions over an attention's indices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from kgen.emit.addressing import Indices
from kgen.emit.expression import scalar_code, vector_code
from kgen.emit.params import Params
from kgen.emit.vectors import load_text, store_text
from kgen.engines.draft import Draft
from kgen.model.graph import Node, walk
from kgen.normal.attention import Scored
from kgen.normal.loops import Access, Group, Lookup, Loop, extent_of, innermost

Form = TypeVar("Form", bound=Scored, covariant=True)


@dataclass(frozen=True)
class Writer(Generic[Form]):
    """For one kernel. A function's flat indices are called as the form's groups are: batch, m, n, d and e."""

    draft: Draft
    params: Params
    form: Form

    def indices(self, *names: str, **others: Group) -> Indices:
        return Indices(self.params, {name: getattr(self.form, name) for name in names} | others)

    def extent(self, name: str) -> str:
        return self.params.count(name, extent_of(getattr(self.form, name)))

    def vectors(
        self,
        indices: Indices,
        roots: Iterable[Node],
        known: Mapping[Node, str],
        *,
        run: tuple[Loop | None, int] = (None, 1),
        also: Iterable[Access] = (),
    ) -> tuple[list[str], dict[Node, str]]:
        """Statements that split the indices, for `also` too, and load a run of each leaf; and the runs' names."""
        leaves = self.form.leaves
        loads = {x: leaves[x] for x in walk(roots, stop=known.__contains__) if x in leaves and x not in known}
        names = {node: f"x{number}" for number, node in enumerate(loads)}
        lines = indices.declarations([*loads.values(), *also])
        for node, name in names.items():
            lines.append(f"const auto {name} = {load_text(self.draft.assume, indices, name, loads[node], *run)};")
        return lines, names

    def scalars(
        self, indices: Indices, roots: Sequence[Node], known: Mapping[Node, str], also: Iterable[Access] = ()
    ) -> tuple[list[str], list[str]]:
        """Statements, and an expression for each root."""
        loads, names = self.vectors(indices, roots, known, also=also)
        lines, values = scalar_code(roots, {**known, **{x: f"{name}[0]" for x, name in names.items()}}, self.params)
        return loads + lines, values

    def positions(
        self, indices: Indices, lookups: Sequence[Lookup], also: Iterable[Access] = ()
    ) -> tuple[list[str], list[str]]:
        leaves = {node: leaf for lookup in lookups for node, leaf in lookup.leaves.items()}
        finder = replace(self, form=replace(self.form, leaves=leaves))
        return finder.scalars(indices, [lookup.position for lookup in lookups], {}, also)

    def function(self, indices: Indices, root: Node, known: Mapping[Node, str]) -> list[str]:
        lines, (value,) = self.scalars(indices, [root], known)
        return [*lines, f"return {value};"]

    def finish(
        self,
        outputs: Sequence[tuple[Node, Access]],
        known: Mapping[Node, str],
        channels: str = "",
        width: int = 1,
        stores: bool = True,
    ) -> list[str]:
        """Statements that work out a run of each output along some channels. The first is called `y`."""
        along = innermost(getattr(self.form, channels)) if channels else None
        results = {f"y{number or ''}": node for number, (node, _) in enumerate(outputs)}
        written = [access for _, access in outputs if stores]
        indices = self.indices("batch", "m", *channels)
        lines, names = self.vectors(indices, results.values(), known, run=(along, width), also=written)
        lines += vector_code(results, {**known, **names}, width, self.params)
        for name, access in zip(results, written, strict=False):
            lines.append(store_text(self.draft.assume, indices, name, access, along, width, name))
        return lines


def outermost(roots: Iterable[Node], accepts: Callable[[Node], bool], ends: Iterable[Node] = ()) -> list[Node]:
    """The largest parts of some expressions that a test accepts. Nothing is looked for under the `ends`."""
    ends = set(ends)
    return [x for x in walk(roots, stop=lambda node: node in ends or accepts(node)) if x not in ends and accepts(x)]
