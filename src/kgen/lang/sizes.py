"""Turns a kernel's `size` lines into problems."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kgen.errors import Error, raise_all
from kgen.lang.checker import constant
from kgen.lang.printer import print_setting
from kgen.model import syntax
from kgen.model.problem import Problem, bind, check_range, check_setting, contents_of
from kgen.model.program import Program
from kgen.symbolic import product

_DEFAULT_ELEMENTS = 1 << 20  # in the largest tensor
_DEFAULT_TAPS = 3
_DEFAULT_TOP = 8
_MOST_NAMED_VALUES = 16


def problems_of(program: Program) -> list[Problem]:
    _settings(program, program.kernel.defaults)
    problems, errors = [], []
    for size in program.kernel.sizes or (_default_size(program),):
        try:
            problems.append(_problem(program, size))
        except Error as error:
            errors.append(Error(error.cause, error.at or size.at, error.hint))
    raise_all(errors)
    return list(with_unique_names(problems))


def with_unique_names(problems: Iterable[Any]) -> Iterator[Any]:
    """The second problem of a name gets `#2`."""
    seen: Counter[str] = Counter()
    for problem in problems:
        seen[problem.name] += 1
        yield replace(problem, name=f"{problem.name}#{seen[problem.name]}") if seen[problem.name] > 1 else problem


def _problem(program: Program, size: syntax.Size) -> Problem:
    given = _settings(program, size.settings)
    if size.repeat < 1:
        raise Error("repeat must be at least 1", hint="leave it out for 1")
    # A scalar with no value anywhere is still required of a caller; validation just needs some value.
    defaulted = {setting.name for setting in program.kernel.defaults}
    stand_ins = {s.name: 1 for s in program.scalars if s.default is None and s.name not in defaulted}
    defaults = {setting.name: constant(setting.value) for setting in program.kernel.defaults}
    ranges = {setting.name: _range(program, setting) for setting in size.settings if setting.first is not None}
    sizes, scalars = bind(program, {**stand_ins, **defaults, **given})
    if ranges:
        bind(program, {**stand_ins, **defaults, **given, **{name: extents[0] for name, extents in ranges.items()}})
    name = f"{program.name}[{','.join(_in_a_name(setting) for setting in size.settings)}]"
    contents = contents_of(program, defaults | given, sizes)
    return Problem(name, program, sizes, scalars, size.repeat, size.at, contents, ranges)


def _in_a_name(setting: syntax.Setting) -> str:
    """A tensor's values may be hundreds, so a checksum stands for most of them."""
    text = print_setting(setting, ",")
    if not isinstance(setting.value, tuple) or len(setting.value) <= _MOST_NAMED_VALUES:
        return text
    return f"{','.join(text.split(',')[:2])},..{zlib.crc32(text.encode()) & 0xFFFF:04x})"


def _range(program: Program, setting: syntax.Setting) -> range:
    try:
        check_range(program, setting.name)
    except Error as error:
        raise Error(error.cause, setting.at, error.hint) from None
    first, last = setting.first, setting.value
    if not (isinstance(first, int) and isinstance(last, int) and 0 <= first <= last):
        hint = f"give two whole numbers, the smaller first, as in {setting.name}=1 to 4096"
        raise Error(f"{print_setting(setting)} is no range of sizes", setting.at, hint)
    return range(first, last + 1)


def _settings(program: Program, settings: Sequence[syntax.Setting]) -> dict[str, syntax.Value]:
    given: dict[str, syntax.Value] = {}
    for setting in settings:
        if setting.name in given:
            raise Error(f"{setting.name} is set twice", setting.at, "keep one")
        try:
            check_setting(program, setting.name)
        except Error as error:
            raise Error(error.cause, setting.at, error.hint) from None
        given[setting.name] = constant(setting.value)
    return given


def _default_size(program: Program) -> syntax.Size:
    """The same power of two for every dimension, such that the largest tensor has about a million elements."""
    rank = max(1, *(len(tensor.dims) for tensor in program.tensors.values()))
    extent = 1 << max(1, (_DEFAULT_ELEMENTS.bit_length() - 1) // rank)
    taps = {window.tap for window in program.windows}
    given = {setting.name: setting.value for setting in program.kernel.defaults}
    sizes = {name: _DEFAULT_TAPS if name in taps else extent for name in (*program.free, *program.derived)}
    sizes |= {rule.left.name: min(extent, _DEFAULT_TOP) for rule in program.rules if not rule.equal}
    sizes |= {name: value for name, value in given.items() if name in sizes and isinstance(value, int)}
    for tensor in program.tensors.values():
        for index, axis in reversed(list(enumerate(tensor.axes))):
            if axis.stride in program.stride_names and axis.stride not in given:
                sizes[str(axis.stride)] = product(
                    [*tensor.shape[index + 1 : index + 2], *tensor.axis_strides[index + 1 : index + 2]]
                )(sizes)
    settings = tuple(syntax.Setting(name, sizes[name]) for name in program.free if name not in given)
    return syntax.Size(settings, at=program.kernel.at)
