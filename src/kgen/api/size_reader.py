"""Reads sizes off arrays that are like those of an earlier call but for their extents, in a few microseconds.

It only ever confirms. Whatever it cannot is left to `sizes_of`, which also says what is wrong.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kgen.api.arrays import View
from kgen.api.sizes import declared_shape, defaults_of, dimensions, ties_of, with_unit_axes
from kgen.errors import Error
from kgen.model.problem import MAX_ELEMENTS, complete
from kgen.model.program import Program, Tensor
from kgen.runtime.evaluator import evaluator
from kgen.symbolic import ONE, ZERO, Int, Values, lift, maximum, product, var

_Layout = tuple[tuple[Int, ...], tuple[Int, ...]]  # a shape and strides, in a tensor's elements


class SizeReader:
    """Its facts are each array's shape and strides, in order, and then the keywords that give free sizes."""

    def __init__(
        self,
        program: Program,
        declared: Program,
        views: Mapping[str, View],
        counts_bytes: bool,
        keywords: Mapping[str, Any],
        sizes: Values,
    ) -> None:
        """`program` has the strides of these arrays. It is not for arrays that have those of `declared`."""
        self._program, self._facts, self._sizes = program, list[str](), tuple(sizes)
        self._is_plain = not program.rules and all(tensor.is_dense for tensor in program.outputs)
        checks: list[Int] = []
        layouts = {name: self._layout(program.tensors[name], x, counts_bytes, checks) for name, x in views.items()}
        given = {name: self._fact() for name in keywords if name in declared.free}
        known = _definitions(program, views, layouts, keywords, sizes, given)
        checks += (ONE.at_most(known[name]) for name in (*program.free, *program.derived) if sizes[name])
        checks += (known[name].equals(0) for name in (*program.free, *program.derived) if not sizes[name])
        checks += (known[name].equals(given.get(name, keywords[name])) for name in keywords if name in known)
        checks += (
            x.substitute(known).at_most(MAX_ELEMENTS) for t in program.tensors.values() for x in (t.span, *t.shape)
        )
        for name, (shape, strides) in layouts.items():
            tensor, plain = program.tensors[name], declared.tensors[name]
            checks += (found.equals(x.substitute(known)) for found, x in zip(shape, tensor.shape, strict=True))
            checks.append(_has_strides(tensor, shape, strides, known))
            # A named stride is not taken from an axis of one element.
            for axis, extent, found in zip(tensor.axes, tensor.shape, shape, strict=True):
                if axis.stride in program.stride_names:
                    checks.append(found.at_most(1).equals(int(extent(sizes) <= 1)))
            if tensor != plain and plain.is_dense:
                checks.append(_has_strides(plain, shape, strides, known).equals(0))
        self._evaluate = evaluator([product(checks), *(known[name] for name in self._sizes)], self._facts)

    def __call__(self, facts: Sequence[int]) -> dict[str, int] | None:
        try:
            confirmed, *values = self._evaluate(facts)
            if not confirmed:
                return None
            sizes = dict(zip(self._sizes, values, strict=True))
            return sizes if self._is_plain else complete(self._program, sizes)
        except (ZeroDivisionError, Error):
            return None

    def _fact(self) -> Int:
        self._facts.append(f"<fact {len(self._facts)}>")
        return var(self._facts[-1])

    def _layout(self, tensor: Tensor, view: View, counts_bytes: bool, checks: list[Int]) -> _Layout:
        """As `in_elements` gives it."""
        shape, strides = ([self._fact() for _ in view.shape] for _ in range(2))
        unit = tensor.dtype.bytes if counts_bytes else 1
        checks += (stride.multiple_of(unit) for stride in strides)
        checks += (ZERO.at_most(stride) for stride in strides)
        shape, strides = (list(map(lift, with_unit_axes(tensor, x))) for x in (shape, [x // unit for x in strides]))
        if tensor.dtype.is_packed and shape:
            shape[-1] *= 2
            strides[:-1] = (stride * 2 for stride in strides[:-1])
        return tuple(shape), tuple(strides)


def _definitions(
    program: Program,
    views: Mapping[str, View],
    layouts: Mapping[str, _Layout],
    keywords: Mapping[str, Any],
    sizes: Values,
    given: Mapping[str, Int],
) -> dict[str, Int]:
    """Each size comes from where it came in this call. One that no fact gives keeps its value."""
    ties, defaults = ties_of(program), defaults_of(program)
    axes = [
        (name, axis, extent, stride)
        for name, layout in layouts.items()
        for axis, extent, stride in zip(program.tensors[name].axes, *layout, strict=True)
    ]
    known = {name: lift(value) for name, value in sizes.items()}
    settled = {*given, *defaults}
    for _, axis, extent, stride in reversed(axes):
        if len(axis.dims) == 1 and (dim := ties.get(axis.dims[0], axis.dims[0])) in program.free:
            known[dim] = extent
        if axis.stride in program.stride_names and any(sizes[dim] > 1 for dim in axis.dims):
            known[str(axis.stride)] = stride
            settled.add(str(axis.stride))
    known |= {name: fact for name, fact in given.items() if name in known}
    shapes = {name: declared_shape(program.tensors[name], view.shape) for name, view in views.items()}
    for division in dimensions(program, shapes, keywords)[1]:
        if division.dim in defaults:  # any other value deserves a warning
            known[division.dim] = lift(defaults[division.dim])
            continue
        own = (x for name, axis, x, _ in axes if name == division.tensor and _tied(axis.dims, ties) == division.dims)
        known[division.dim] = next(own) // product(known[dim] for dim in division.dims if dim != division.dim)
    for tensor in program.tensors.values():
        for index, axis in reversed(list(enumerate(tensor.axes))):
            if axis.stride in program.stride_names and axis.stride not in settled:
                settled.add(str(axis.stride))
                inner = product([*tensor.shape[index + 1 : index + 2], *tensor.axis_strides[index + 1 : index + 2]])
                known[str(axis.stride)] = inner.substitute(_with_derived(program, known))
    return _with_derived(program, known)


def _tied(dims: Sequence[str], ties: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(ties.get(dim, dim) for dim in dims)


def _with_derived(program: Program, known: Mapping[str, Int]) -> dict[str, Int]:
    known = dict(known)
    for name, extent in program.derived.items():
        known[name] = extent.substitute(known)
    return known


def _has_strides(tensor: Tensor, shape: Sequence[Int], strides: Sequence[Int], known: Mapping[str, Int]) -> Int:
    rows = zip(shape, strides, tensor.axis_strides, strict=True)
    return product(maximum(n.at_most(1), found.equals(wanted.substitute(known))) for n, found, wanted in rows)
