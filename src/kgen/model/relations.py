"""How a kernel's sizes depend on each other: which are free, which follow, and what else must hold of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kgen.errors import Error
from kgen.symbolic import Int, Values, var


@dataclass(frozen=True)
class Rule:
    """`left` is at most `right`, or equals it. `cause` has places for the two values."""

    left: Int
    right: Int
    equal: bool
    cause: str
    hint: str

    @property
    def condition(self) -> Int:
        return self.left.equals(self.right) if self.equal else self.left.at_most(self.right)

    def check(self, sizes: Values) -> None:
        if not self.condition(sizes):
            raise Error(self.cause.format(self.left(sizes), self.right(sizes)), hint=self.hint)


@dataclass(frozen=True)
class Relations:
    dims: tuple[str, ...]  # the declared ones first
    strides: tuple[str, ...] = ()  # the named ones
    definitions: tuple[tuple[str, Int], ...] = ()  # a name may have several, which must then agree
    ties: tuple[tuple[str, str], ...] = ()  # dimensions that a renaming makes equally long
    limits: tuple[Rule, ...] = ()


@dataclass(frozen=True)
class Solution:
    free: tuple[str, ...]
    derived: Mapping[str, Int]  # each in terms of the free names and of those before it
    rules: tuple[Rule, ...]


def variables(value: Int) -> list[str]:
    return [value.name] if value.op == "var" else [name for arg in value.args for name in variables(arg)]


def solve(relations: Relations) -> Solution:
    """Tied dimensions follow one of them: the first whose definition does not go round in a circle, or the first."""
    groups = _groups([*relations.dims, *(name for name, _ in relations.definitions)], relations.ties)
    defined: dict[tuple[str, ...], tuple[str, Int]] = {}
    needs: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    rules = list(relations.limits)

    def reach(names: Iterable[str]) -> list[tuple[str, ...]]:
        """The groups that some names depend on, each after those that it depends on."""
        found: dict[tuple[str, ...], None] = {}
        pending = [(groups[name], False) for name in reversed(list(names)) if name in groups]
        while pending:
            group, entered = pending.pop()
            if entered:
                found[group] = None
            elif group not in found:
                pending += [(group, True), *((other, False) for other in sorted(needs.get(group, ())))]
        return list(found)

    for name, extent in dict.fromkeys(relations.definitions):
        group = groups[name]
        if group in defined or group in reach(variables(extent)):
            cause = f"{name} works out as {{0}}, and must be {{1}}"
            others = ", ".join(other for other in group if other != name)
            hint = f"a renaming makes it as long as {others}" if others else "give one of its uses another name"
            rules.append(Rule(extent, var(name), True, cause, hint))
        else:
            defined[group] = name, extent
            needs[group] = {groups[other] for other in variables(extent) if other in groups}
    leaders = {name: defined[group][0] if group in defined else group[0] for name, group in groups.items()}
    tied = {name: var(leader) for name, leader in leaders.items() if name != leader}
    ordered = (defined[group] for group in reach(name for name, _ in defined.values()) if group in defined)
    derived = {name: extent.substitute(tied) for name, extent in ordered} | tied
    return Solution((*(dim for dim in relations.dims if dim not in derived), *relations.strides), derived, tuple(rules))


def _groups(names: Sequence[str], ties: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """For each name, those that are tied to it, in their order."""
    order = {name: place for place, name in enumerate(dict.fromkeys(names))}
    groups: dict[str, tuple[str, ...]] = {name: (name,) for name in order}
    for one, other in ties:
        merged = tuple(sorted({*groups[one], *groups[other]}, key=order.__getitem__))
        groups |= dict.fromkeys(merged, merged)
    return groups
