"""What a call does unless it is just like an earlier one: it checks the arrays, and finds how to run on them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kgen.api.arrays import Kind, Layout, Run, Runner, View, current_runner
from kgen.api.binding import UNALLOCATED, Binding, Prepared
from kgen.api.relayout import Strides, cache_slices, copier, in_place, in_place_error, strides_for, with_strides
from kgen.api.size_reader import SizeReader
from kgen.api.sizes import astray_axes, in_elements, plain, sizes_of
from kgen.dispatch.choosing import Chooser
from kgen.dispatch.dispatcher import Dispatcher
from kgen.dispatch.pool import remember
from kgen.errors import Error, Unsupported, suggest
from kgen.lang.sizes import problems_of
from kgen.model.problem import MAX_ELEMENTS, Ranges, check_range, keywords_of
from kgen.model.program import Program
from kgen.partition.cutting import saved_name
from kgen.plan import Choice, plan_values
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import U8, DType
from kgen.tables.targets import Target

_MOST_WAYS = 128  # of anything that is kept for each alignment, or each order of strides
_MOST_READERS = 4  # for arrays that differ only in their shapes and strides
_NO_SCALARS: Scalars = {}


class _Operands(NamedTuple):
    views: Mapping[str, View]  # in the call's order
    addresses: Mapping[str, int]
    keywords: Mapping[str, Any]


class _Copy(NamedTuple):
    """How an input is made dense."""

    caller: Caller
    operands: _Operands
    offset: int  # from its first element to its lowest
    dense: View
    bytes: int


class Caller:
    """For one program, and any thread."""

    def __init__(
        self, program: Program, refusals: Mapping[str, Error] | None = None, chooser: type[Chooser] = Chooser
    ) -> None:
        self.program, self._refusals, self._chooser = program, refusals or {}, chooser
        self._dispatchers: dict[Hashable, Dispatcher] = {}
        self._bindings: dict[Hashable, Binding] = {}
        self._readers: dict[Hashable, tuple[tuple[SizeReader, Binding], ...]] = {}
        self._restrided: dict[Hashable, Caller] = {}
        self._is_better_copied: dict[Hashable, bool] = {}

    def prepared(
        self,
        kind: Kind,
        given: Mapping[str, Any],
        layouts: Sequence[Layout],
        addresses: Sequence[int],
        scalars: Scalars,
    ) -> Prepared:
        """`layouts` and `addresses` are those of the arrays among `given`."""
        kind.runner()  # it gives a thread that is new to the GPU its context
        program, facts = self.program, list[int]()
        style: list[Any] = [kind, kind.device(), *given]
        for layout, address in zip(layouts, addresses, strict=True):
            facts += layout[0]
            facts += layout[1]
            style += len(layout[0]), layout[2:], address % 16 if address else None
        keywords = {name: plain(x) for name, x in given.items() if name not in program.tensors and name not in scalars}
        for name, value in keywords.items():
            if name in program.free and type(value) is int:
                facts.append(value)
                style.append(None)
            else:
                style.append(repr(value))
        for reader, binding in (readers := self._readers.get(key := tuple(style), ())):
            if (read := reader(facts)) is not None:
                return binding.prepared(read, scalars)
        operands = self._operands(kind, given, addresses, keywords)
        strides, copies = self._ways(kind, operands, sizes := sizes_of(program, operands.views, keywords))
        if copies:
            return self._through_copies(kind, operands, copies, scalars)
        caller = self._with(strides)
        sizes = sizes_of(caller.program, operands.views, keywords, warns=False) if strides else sizes
        binding = caller._binding(kind, operands)
        prepared = binding.prepared(sizes, scalars)
        reader = SizeReader(caller.program, program, operands.views, kind.counts_bytes, keywords, sizes)
        if reader(facts) == sizes:
            remember(self._readers, key, ((reader, binding), *readers)[:_MOST_READERS], _MOST_WAYS)
        return prepared

    def prepare(self, given: Mapping[str, Any]) -> None:
        program, runner = self.program, current_runner()
        check_keywords(program, given)
        for name in given.keys() & {*program.tensors, *(scalar.name for scalar in program.scalars)}:
            raise Error(f"prepare takes only sizes, and {name} is an operand", hint=f"leave {name} out")
        ranges = {name: _rising(program, name, x) for name, x in given.items() if isinstance(x, range)}
        keywords = {name: ranges[name][-1] if name in ranges else plain(x) for name, x in given.items()}
        top = sizes_of(program, {}, keywords)
        strides, values = cache_slices(program, top, ranges)
        for caller, sizes in {self._with(strides): {**top, **values}, self: top}.items():
            for option in caller._dispatcher(runner.target, {}).prepare(sizes, ranges):
                runner.load(option.choice)

    def choice(self, runner: Runner, sizes: Values) -> Choice:
        """What a call with these sizes will run, on aligned arrays with the declared strides. Nothing is compiled."""
        values = plan_values(sizes, runner.sm_count, dict.fromkeys(self.program.tensors, 0))
        return self._dispatcher(runner.target, {}).option(values).choice

    def in_place(self, output: str, source: str) -> Caller:
        """For a call in which the two are one array. It does not take the input."""
        refusals = {**self._refusals, saved_name(output): in_place_error(output, source)}
        return Caller(in_place(self.program, output, source), refusals)

    def _operands(
        self, kind: Kind, given: Mapping[str, Any], addresses: Sequence[int], keywords: Mapping[str, Any]
    ) -> _Operands:
        program = self.program
        _check_names(program, given)
        views = {name: kind.view(name, array) for name, array in given.items() if name in program.tensors}
        for (name, view), address in zip(views.items(), addresses, strict=True):
            if view.dtype == program.tensors[name].dtype.numpy and address % program.tensors[name].dtype.bytes:
                raise Error(f"{name} does not start at a multiple of its element's size", hint="make a copy of it")
            if program.tensors[name] in program.outputs and not view.writable:
                raise read_only_error(program, name)
        return _Operands(views, dict(zip(views, addresses, strict=True)), keywords)

    @functools.cached_property
    def _listed(self) -> list[tuple[Values, Ranges]]:
        with contextlib.suppress(Error):  # a kernel that was derived from another may have lines that do not suit it
            return [(x.sizes, x.ranges) for x in problems_of(self.program) if self.program.kernel.sizes]
        return []

    def _dispatcher(self, target: Target, addresses: Values) -> Dispatcher:
        low_bits = {name: addresses.get(name, 0) % 16 for name in self.program.tensors}
        if (found := self._dispatchers.get(key := (target.name, *low_bits.values()))) is None:
            listed = [] if any(low_bits.values()) else self._listed
            found = Dispatcher(self._chooser(self.program, target, low_bits), listed)
            remember(self._dispatchers, key, found, _MOST_WAYS)
        return found

    def _binding(self, kind: Kind, operands: _Operands) -> Binding:
        dispatcher = self._dispatcher(kind.runner().target, operands.addresses)
        if (found := self._bindings.get(key := (dispatcher, kind, kind.device(), *operands.views))) is None:
            found = Binding(dispatcher, kind, list(operands.views), self._refusals)
            remember(self._bindings, key, found, _MOST_WAYS)
        return found

    def _with(self, strides: Mapping[str, Strides]) -> Caller:
        if not strides:
            return self
        if (found := self._restrided.get(key := tuple(sorted(strides.items())))) is None:
            found = Caller(with_strides(self.program, strides), self._refusals)
            remember(self._restrided, key, found, _MOST_WAYS)
        return found

    def _astray(self, operands: _Operands, sizes: Values) -> dict[str, Strides | None]:
        """For each input whose strides are not the declared ones, a declaration that it fits, if there is one."""
        found: dict[str, Strides | None] = {}
        for name, view in operands.views.items():
            tensor = self.program.tensors[name]
            shape, strides = in_elements(tensor, view)
            if astray_axes(tensor, shape, strides, sizes):
                is_split = tensor.dtype.is_packed and strides[-1] != 1
                is_declarable = not is_split and not any(_flipped(view))
                found[name] = strides_for(self.program, name, shape, strides, sizes) if is_declarable else None
        return found

    def _ways(self, kind: Kind, operands: _Operands, sizes: Values) -> tuple[dict[str, Strides], dict[str, _Copy]]:
        """The inputs that are read where they lie, and those that are better copied."""
        strides, copies = {}, {}
        for name, declared in self._astray(operands, sizes).items():
            copy = _copy_of(self.program.tensors[name].dtype, operands.views[name], operands.addresses[name])
            if declared:
                magnitude = sum(tensor.span(sizes) for tensor in self.program.tensors.values()).bit_length()
                key = kind.runner().target.name, name, declared, operands.addresses[name] % 16, magnitude
                if (is_copied := self._is_better_copied.get(key)) is None:
                    is_copied = self._copying_pays(kind.runner().target, operands, name, copy)
                    remember(self._is_better_copied, key, is_copied)
                if not is_copied:
                    strides[name] = declared
                    continue
            copies[name] = copy
        return strides, copies

    def _copying_pays(self, target: Target, operands: _Operands, name: str, copy: _Copy) -> bool:
        copied = _with_copies(operands, {name: copy})
        detour_us = self._estimate_us(target, copied) + copy.caller._estimate_us(target, copy.operands)
        return detour_us < self._estimate_us(target, operands)

    def _as_they_lie(self, operands: _Operands) -> tuple[Caller, Values]:
        sizes = sizes_of(self.program, operands.views, operands.keywords, warns=False)
        caller = self._with({name: x for name, x in self._astray(operands, sizes).items() if x})
        return caller, sizes_of(caller.program, operands.views, operands.keywords, warns=False)

    def _estimate_us(self, target: Target, operands: _Operands) -> float:
        """Infinite if no instance can read them where they lie, or none that obeys the kernel's schedules."""
        with contextlib.suppress(Unsupported):
            caller, sizes = self._as_they_lie(operands)
            best = caller._dispatcher(target, operands.addresses).chooser.best(sizes, is_listed=True)
            return math.inf if best.refusal else best.choice.estimate_us
        return math.inf

    def _prepared_as_they_lie(self, kind: Kind, operands: _Operands, scalars: Scalars) -> Prepared:
        caller, sizes = self._as_they_lie(operands)
        return caller._binding(kind, operands).prepared(sizes, scalars)

    def _through_copies(
        self, kind: Kind, operands: _Operands, copies: Mapping[str, _Copy], scalars: Scalars
    ) -> Prepared:
        main = self._prepared_as_they_lie(kind, _with_copies(operands, copies), scalars)
        steps: list[tuple[Run, int, int, int]] = []
        allocators, count = list(main.allocators), len(main.names)
        for name, copy in copies.items():
            step = copy.caller._prepared_as_they_lie(kind, copy.operands, _NO_SCALARS)
            steps.append((step.run, main.names.index(name), copy.offset, count + 2 * len(steps)))
            allocators += kind.workspace(copy.bytes), step.allocators[-1]

        def run(addresses: Sequence[int], scalars: Scalars, stream: int) -> None:
            own = list(addresses[:count])
            for run_copy, source, offset, made in steps:
                run_copy([own[source] + offset, addresses[made], addresses[made + 1]], _NO_SCALARS, stream)
                own[source] = addresses[made]
            main.run(own, scalars, stream)

        # What is copied has been read before any output is written.
        overlaps = tuple(pair for pair in main.overlaps if main.names[pair[1]] not in copies)
        return replace(main, run=run, allocators=tuple(allocators), overlaps=overlaps)


def _flipped(view: View) -> tuple[bool, ...]:
    return tuple(stride < 0 and extent > 1 for extent, stride in zip(view.shape, view.strides_bytes, strict=True))


@functools.lru_cache(maxsize=_MOST_WAYS)
def _copier(dtype: DType, flipped: tuple[bool, ...]) -> Caller:
    return Caller(copier(dtype, flipped))


def _copy_of(dtype: DType, view: View, address: int) -> _Copy:
    dtype, shape = U8 if view.dtype == U8.numpy else dtype, view.shape
    offset = sum(min(0, (extent - 1) * stride) for extent, stride in zip(shape, view.strides_bytes, strict=True))
    rising = replace(view, strides_bytes=tuple(map(abs, view.strides_bytes)))
    dense = replace(view, strides_bytes=tuple(dtype.bytes * math.prod(shape[at + 1 :]) for at in range(len(shape))))
    operands = _Operands({"x": rising}, {"x": address + offset}, {})
    return _Copy(_copier(dtype, _flipped(view)), operands, offset, dense, dtype.bytes * math.prod(shape))


def _with_copies(operands: _Operands, copies: Mapping[str, _Copy]) -> _Operands:
    views = {**operands.views, **{name: copy.dense for name, copy in copies.items()}}
    return _Operands(views, {**operands.addresses, **dict.fromkeys(copies, UNALLOCATED)}, operands.keywords)


def _rising(program: Program, name: str, extents: range) -> range:
    check_range(program, name)
    extents = extents if extents.step > 0 else extents[::-1]
    if not extents or extents[0] < 0 or extents[-1] > MAX_ELEMENTS:
        raise Error(f"{name}={extents} is no range of sizes", hint=f"give one such as {name}=range(1, 4097)")
    return extents


def read_only_error(program: Program, output: str) -> Error:
    hint = "pass one that can be written" if output in program.loaded else "leave it out to get a new one"
    return Error(f"{output} is an output, and the array is read-only", hint=hint)


def overlap_error(program: Program, output: str, other: str) -> Error:
    hint = f"give {output} memory of its own"
    if program.tensors[other] in program.inputs:
        hint += f"; or, to work in place, pass the very same array as both, with the strides of {output}"
    return Error(f"the output {output} overlaps {other}", hint=hint)


def check_keywords(program: Program, names: Mapping[str, Any]) -> None:
    known = [*program.tensors, *keywords_of(program)]
    for name in names:
        if name not in known:
            raise Error(f"{program.name} has no operand or size called {name}", hint=suggest(name, known))


def _check_names(program: Program, given: Mapping[str, Any]) -> None:
    check_keywords(program, given)
    for name, tensor in program.tensors.items():
        if name in program.loaded and name not in given:
            why = ", whose previous value it reads" if tensor in program.outputs else ""
            raise Error(f"{program.name} needs {name}{why}", hint=f"pass {name}=...")
