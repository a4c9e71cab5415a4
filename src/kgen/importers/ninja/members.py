"""Folds the kernels that objects stand for into few declarations, each with `for` and a short list of schedules."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.errors import Location
from kgen.lang.family import expand
from kgen.lang.parser import parse
from kgen.model.syntax import Kernel

Row = tuple[str, ...]  # the values of one `for`, as they are written
_TARGET_ORDER = ("", "nvidia", "cdna", "rdna")


@dataclass(frozen=True, order=True)
class Line:
    """A `schedule` line."""

    target: str
    knobs: tuple[tuple[str, str], ...]

    @staticmethod
    def of(knobs: Mapping[str, str], target: str = "") -> "Line":
        return Line(target, tuple(knobs.items()))

    def __str__(self) -> str:
        knobs = ", ".join(f"{name}={value}" for name, value in self.knobs)
        return f"schedule {knobs} on {self.target}" if self.target else f"schedule {knobs}"


@dataclass(frozen=True, order=True)
class Form:
    """A declaration whose variables have no values yet."""

    file: str
    name: str
    variables: tuple[Row, ...]  # of each `for`
    statements: tuple[str, ...]
    comment: str = ""


Identity = tuple[Form, tuple[Row, ...]]


@dataclass(frozen=True)
class Member:
    """One kernel that an object stands for, and what that object asks of it."""

    form: Form
    rows: tuple[Row, ...]
    sizes: tuple[str, ...]
    lines: tuple[Line, ...]
    at: Location

    @property
    def identity(self) -> Identity:
        return self.form, self.rows


def declarations(members: Iterable[Member]) -> tuple[dict[str, tuple[Kernel, ...]], dict[Identity, str]]:
    """The declarations of each file, and the name of each kernel. Neither depends on the order of the members."""
    wishes: dict[Identity, list[Member]] = defaultdict(list)
    for member in members:
        wishes[member.identity].append(member)
    alike: dict[tuple[Form, tuple[str, ...]], set[tuple[Row, ...]]] = defaultdict(set)
    for (form, rows), group in wishes.items():
        sizes = dict.fromkeys(itertools.chain(*sorted({member.sizes for member in group})))
        lines = _merged({line for member in group for line in member.lines})
        alike[form, (*(f"size {size}" for size in sizes), *map(str, lines))].add(rows)
    specs: dict[str, tuple[Kernel, ...]] = {}
    names: dict[Identity, str] = {}
    blocks = ((form, block, rest) for (form, rest), rows in alike.items() for block in _blocks(rows))
    for form, block, rest in sorted(blocks):
        identities = [(form, rows) for rows in itertools.product(*block)]
        kernel = _declaration(form, block, rest, wishes[identities[0]][0].at)
        specs[form.file] = (*specs.get(form.file, ()), kernel)
        names |= zip(identities, (member.name for member in expand(kernel)), strict=True)
    return specs, names


def _merged(lines: set[Line]) -> list[Line]:
    """Lines that differ in one knob become one, with alternatives. A lone `engine=auto` says nothing."""
    if [line.knobs for line in lines if line.target == "nvidia"] == [(("engine", "auto"),)]:
        lines = {line for line in lines if line.target != "nvidia"}
    for knob in ("tile", "stages"):
        options: dict[Line, list[str]] = defaultdict(list)
        for line in sorted(lines):
            options[Line.of({name: "" if name == knob else x for name, x in line.knobs}, line.target)] += [
                value for name, value in line.knobs if name == knob
            ]
        lines = {
            Line.of({name: value or " | ".join(values) for name, value in line.knobs}, line.target)
            for line, values in options.items()
        }
    return sorted(lines, key=lambda line: (_TARGET_ORDER.index(line.target), len(line.knobs), line))


def _blocks(members: set[tuple[Row, ...]]) -> list[tuple[tuple[Row, ...], ...]]:
    """Cross products, each as its rows for every `for`, that hold each member once."""
    if members == {()}:
        return [()]
    firsts: dict[tuple[tuple[Row, ...], ...], list[Row]] = defaultdict(list)
    for first in sorted({member[0] for member in members}):
        for rest in _blocks({member[1:] for member in members if member[0] == first}):
            firsts[rest].append(first)
    return [(tuple(rows), *rest) for rest, rows in firsts.items()]


def _declaration(form: Form, block: Sequence[Sequence[Row]], rest: Sequence[str], at: Location) -> Kernel:
    families = (
        f"for ({', '.join(variables)}) in {', '.join(_bracketed(row) for row in rows)}"
        for variables, rows in zip(form.variables, block, strict=True)
    )
    (kernel,) = parse(f"kernel {form.name} {' '.join(families)} {{ {'; '.join([*form.statements, *rest])} }}", at.file)
    # A leading `for` with one row reads better written out, and the names stay the same.
    single = len(list(itertools.takewhile(lambda rows: len(rows) == 1, block)))
    (written,) = expand(replace(kernel, families=kernel.families[:single]))
    sizes = tuple(replace(size, at=at) for size in written.sizes)
    return replace(written, families=kernel.families[single:], sizes=sizes, comment=form.comment, at=at)


def _bracketed(row: Row) -> str:
    return f"({', '.join(row)})"


def layout(dims: Iterable[str]) -> str:
    return f"[{', '.join(dims)}]"


def stored(value: str, dtype: str, whole: bool = False) -> str:
    """As CK converts to int8: it keeps an integer's low bits, and cuts a float toward zero."""
    return value if dtype != "s8" else f"wrap({value})" if whole else f"trunc({value})"
