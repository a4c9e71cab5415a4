"""Expands `for` into one kernel for each combination of values."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kgen.errors import Error, Location
from kgen.model import syntax
from kgen.model.syntax import Axis, Call, Expr, FamilyValue, Kernel, Name, Number, Select, Subscript


def member_count(kernel: Kernel) -> int:
    return math.prod(len(family.rows) for family in kernel.families)


def expand(kernel: Kernel) -> list[Kernel]:
    if not kernel.families:
        return [kernel]
    variables: list[str] = []
    for family in kernel.families:
        for variable in family.variables:
            if variable in variables:
                raise Error(f"{variable} is set by `for` twice", family.at, "give each variable its own name")
            variables.append(variable)
        if any(len(row) != len(family.variables) for row in family.rows):
            count = len(family.variables)
            raise Error(f"each entry must have {count} values", family.at, "write for (X, Y) in (f16, f32), (s8, s32)")
    combinations = itertools.product(*(family.rows for family in kernel.families))
    members: dict[str, Kernel] = {}
    for rows in combinations:
        member = _Member(dict(zip(variables, itertools.chain(*rows), strict=True))).kernel(kernel)
        if members.setdefault(member.name, member) is not member:
            raise Error(f"`for` makes two kernels called {member.name}", kernel.at, "list each value once")
    return list(members.values())


def _suffix(value: FamilyValue) -> str:
    if isinstance(value, tuple):
        return "".join("".join(axis.dims) or "1" for axis in value) or "scalar"
    return str(value).replace("-", "m").replace(".", "p").replace("+", "")


@dataclass(frozen=True)
class _Member:
    """Puts one combination of values in place of the variables."""

    values: Mapping[str, FamilyValue]

    def kernel(self, kernel: Kernel) -> Kernel:
        return replace(
            kernel,
            name="_".join([kernel.name, *map(_suffix, self.values.values())]),
            inputs=tuple(map(self.operand, kernel.inputs)),
            outputs=tuple(
                replace(out, dtype=self.word(out.dtype, out.at), axes=self.axes(out.axes), value=self.expr(out.value))
                for out in kernel.outputs
            ),
            lets=tuple(replace(let, value=self.expr(let.value)) for let in kernel.lets),
            math=tuple(replace(mode, name=self.word(mode.name, mode.at)) for mode in kernel.math),
            defaults=tuple(map(self.setting, kernel.defaults)),
            sizes=tuple(replace(size, settings=tuple(map(self.setting, size.settings))) for size in kernel.sizes),
            schedules=tuple(replace(line, knobs=tuple(map(self.knob, line.knobs))) for line in kernel.schedules),
            families=(),
        )

    def operand(self, operand: syntax.Input) -> syntax.Input:
        return replace(
            operand,
            dtype=self.word(operand.dtype, operand.at),
            axes=None if operand.axes is None else self.axes(operand.axes),
            default=None if operand.default is None else self.value(operand.default, operand.at),
        )

    def word(self, word: str, at: Location) -> str:
        if not isinstance(value := self.values.get(word, word), str):
            raise Error(f"{word} must be a name here", at, f"`for` makes it {_suffix(value)}")
        return value

    def dims(self, dims: tuple[str, ...], at: Location) -> tuple[str, ...]:
        return tuple(dim for axis in self.axes(tuple(Axis((dim,), at=at) for dim in dims)) for dim in axis.dims)

    def axes(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        result: list[Axis] = []
        for axis in axes:
            value = self.values.get(axis.dims[0]) if len(axis.dims) == 1 else None
            if isinstance(value, tuple) and axis.stride is None and not axis.fixed:
                result += value
            else:
                dims = (
                    self.dims(axis.dims, axis.at) if len(axis.dims) > 1 else [self.word(d, axis.at) for d in axis.dims]
                )
                fixed = (replace(self.setting(x), name=self.word(x.name, x.at)) for x in axis.fixed)
                result.append(replace(axis, dims=tuple(dims), fixed=tuple(fixed)))
        return tuple(result)

    def value(self, value: syntax.Value, at: Location) -> syntax.Value:
        if isinstance(value, tuple):
            return tuple(self.value(item, at) for item in value)
        member = self.values.get(value, value) if isinstance(value, str) else value
        if isinstance(member, tuple):
            raise Error(f"{value} is a layout, not a number", at, "use it inside [...] or after `over`")
        return member

    def setting(self, setting: syntax.Setting) -> syntax.Setting:
        first = None if setting.first is None else self.value(setting.first, setting.at)
        return replace(setting, value=self.value(setting.value, setting.at), first=first)

    def knob(self, knob: syntax.Knob) -> syntax.Knob:
        def option(value: syntax.KnobValue) -> syntax.KnobValue:
            if not isinstance(value, str):
                return value
            return member if isinstance(member := self.values.get(value), int) else self.word(value, knob.at)

        return replace(knob, options=tuple(map(option, knob.options)))

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Name(name, None) if isinstance(number := self.values.get(name), int | float):
                return Number(number, at=expr.at)
            case Name(name, dims):
                return Name(self.word(name, expr.at), dims and self.dims(dims, expr.at), at=expr.at)
            case Call(function, args, over, to, settings, where):
                return Call(
                    self.word(function, expr.at),
                    tuple(map(self.expr, args)),
                    over and self.dims(over, expr.at),
                    to and self.dims(to, expr.at),
                    tuple(map(self.setting, settings)),
                    where and self.expr(where),
                    at=expr.at,
                )
            case Select(value, subscripts):
                return Select(self.expr(value), tuple(map(self.subscript, subscripts)), at=expr.at)
        return expr

    def subscript(self, item: Subscript) -> Subscript:
        value = self.word(item.value, item.at) if isinstance(item.value, str) else self.expr(item.value)
        return Subscript(self.word(item.dim, item.at), value, at=item.at)
