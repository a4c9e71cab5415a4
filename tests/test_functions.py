"""Every row of the function table, as the device computes it, against its reference."""

import functools
import itertools

import numpy as np
import pytest
from support import choices

from kgen.check.compare import compare, expectations
from kgen.check.data import encode
from kgen.check.memory import Memory
from kgen.check.reference import Reference
from kgen.tables.dtypes import DTYPES
from kgen.tables.functions import FUNCTIONS

_GROUP = 16  # rows that share a kernel
_TYPED_ROWS = {
    dtype: [row for row in FUNCTIONS.values() if row.kind != ("float" if dtype == "s32" else "whole")]
    for dtype in ("f32", "f64", "s32")
}


def arguments(dtype):
    """Each of many values as the first argument, beside each of a few as the others."""
    if dtype == "s32":
        first, others = [-(2**31), -46341, -7, -1, 0, 1, 3, 46341, 2**31 - 1], [-1000, -1, 0, 3, 31, 32, 2**20]
    else:
        magnitudes = [0, 0.5, 1, 2.5, 12, 88, 96, 1e4, 2**23 + 1, 1e30, 1e-30, np.inf, *np.geomspace(1e-4, 40, 150)]
        first, others = [np.nan, *magnitudes, *(-x for x in magnitudes)], [-2, 0.125, 0.5, 1, 3, np.nan]
    return dict(zip("xyz", np.array(list(itertools.product(first, others, others))).T, strict=True))


def call(row):
    names = [*"xyz", *"yz" * row.arity][: row.arity]
    return f" {row.name} ".join(names) if not row.name.isidentifier() else f"{row.name}({', '.join(names)})"


@functools.cache
def computed(device, dtype, group):
    rows = _TYPED_ROWS[dtype][group * _GROUP :][:_GROUP]
    values = arguments(dtype)
    lines = [f"{name}: {dtype}[n]" for name in values] + [f"out sum: {dtype}[n] = x + y + z"]
    lines += [f"out r{index}: {dtype}[n] = {call(row)}" for index, row in enumerate(rows)]
    ((problem, choice),) = choices(f"kernel rows {{ {'; '.join(lines)}; size n={values['x'].size} }}")
    tensors = {name: encode(array, DTYPES[dtype]) for name, array in values.items()}
    outputs = Memory(device, problem.program, problem.sizes, choice, xp=np).run(choice, {}, tensors)
    return Reference(np, problem.program, problem.sizes, {}, tensors), outputs


@np.errstate(all="ignore")
@pytest.mark.parametrize(
    ("dtype", "index"),
    [pytest.param(t, i, id=f"{t} {row.name}") for t, rows in _TYPED_ROWS.items() for i, row in enumerate(rows)],
)
def test_a_function_is_within_its_bound(device, dtype, index):
    reference, outputs = computed(device, dtype, index // _GROUP)
    tensor, node = (items[1 + index % _GROUP] for items in (reference.program.outputs, reference.program.results))
    assert compare(np, tensor, outputs[tensor.name], expectations(reference, tensor, node)) <= 1
