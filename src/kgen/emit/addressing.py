"""Writes the C++ that turns flat indices into addresses."""

from collections.abc import Iterable, Mapping

from kgen.emit.params import Params
from kgen.normal.loops import Access, Affine, Group, Guard, Loop, extent_of
from kgen.symbolic import ONE, ZERO


class Indices:
    """The flat indices that one device function takes, by name, with the loops that each runs through."""

    def __init__(self, params: Params, groups: Mapping[str, Group]) -> None:
        self.params, self.groups = params, groups
        self._names = {
            loop: index if len(group) == 1 else f"{index}{position}"
            for index, group in groups.items()
            for position, loop in enumerate(group)
        }

    def name(self, loop: Loop) -> str:
        return self._names[loop]

    def extent(self, index: str) -> str:
        return self.params.count(index, extent_of(self.groups[index]))

    def declarations(self, accesses: Iterable[Access]) -> list[str]:
        """Statements that split the flat indices into the loop indices that the accesses need."""
        needed = {loop for access in accesses for affine in access.affines for loop in affine.coefficients}
        return [line for index, group in self.groups.items() if needed & set(group) for line in self.split(index)]

    def split(self, index: str) -> list[str]:
        """Statements that declare one flat index's loop indices."""
        group, lines, rest = self.groups[index], [], index
        for position in range(len(group) - 1, 0, -1):
            name, extent = self._names[group[position]], group[position].extent
            outer = self._names[group[0]] if position == 1 else f"above_{name}"
            quotient, size = self.params.quotient(rest, name, extent), self.params.count(name, extent)
            lines.append(f"const int {outer} = {quotient}, {name} = {rest} - {outer} * {size};")
            rest = outer
        return lines

    def _sum(self, name: str, affine: Affine, wide: bool) -> list[str]:
        member = self.params.offset if wide else self.params.count
        terms = [] if affine.constant == ZERO else [member(f"{name}_start", affine.constant)]
        for loop, index in self._names.items():
            if (stride := affine.along(loop)) != ZERO:
                terms.append(index if stride == ONE else f"{index} * {member(f'{name}_{index}', stride)}")
        return terms

    def address(self, name: str, access: Access, writable: bool = False) -> str:
        assert access.is_affine
        pointer, terms = self.params.pointer(name, access, writable), self._sum(name, access.offset, wide=True)
        if len(terms) > 1:
            return f"{pointer} + ({' + '.join(terms)})"
        return " + ".join([pointer, *terms])

    def offset(self, name: str, access: Access) -> str:
        return " + ".join(self._sum(name, access.offset, wide=True)) or "0"

    def value(self, name: str, affine: Affine) -> str:
        """An index that fits in 32 bits."""
        return " + ".join(self._sum(name, affine, wide=False)) or "0"

    def test(self, guard: Guard) -> str:
        return f"u32({self.value('window', guard.position)}) < u32({self.params.count('limit', guard.limit)})"

    def guards(self, accesses: Iterable[Access]) -> list[str]:
        """The tests that say whether the accesses' elements exist."""
        return list(dict.fromkeys(self.test(guard) for access in accesses for guard in access.guards))
