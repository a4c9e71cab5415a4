"""Every row of the function table, as the device computes it, against its reference."""

import functools
import itertools

import numpy as np
import pytest
from support import choices, compute

from kgen.check.compare import compare, expectations
from kgen.check.data import encode
from kgen.check.memory import Memory
from kgen.check.reference import Reference
from kgen.tables.dtypes import DTYPES
from kgen.tables.functions import FUNCTIONS
from kgen.toolchain.binary import compile_instance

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


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_angles_of_any_size_and_powers_of_two(device, dtype, target):
    """The validator lets an argument move by a few roundoffs, which for a large angle would allow anything."""
    if device.kind == "gpu" and target != "sm_90a":
        pytest.skip("it is for another chip")
    kind, random = np.finfo(DTYPES[dtype].numpy), np.random.default_rng(0)
    powers = np.arange(kind.minexp, kind.maxexp)
    near_zeros = np.rint(np.geomspace(1, 1e15, 2000)) * (np.pi / 2)
    sizes = [np.ldexp(random.uniform(1, 1.99, powers.size), powers), near_zeros, random.uniform(0, 2**22, 2000)]
    x = (np.concatenate(sizes) * random.choice([-1, 1], powers.size + 4000)).astype(kind.dtype).astype(float)
    outputs = f"out s: {dtype}[n] = sin(x); out c: {dtype}[n] = cos(x); out e: {dtype}[m] = exp2(k)"
    text = f"x: {dtype}[n]; k: {dtype}[m]; {outputs}; out l: {dtype}[m] = log2(exp2(k))"
    ((problem, choice),) = choices(f"kernel k {{ {text}; size n={x.size}, m={powers.size} }}", target)
    assert not any(compile_instance(instance).spill_bytes for instance in choice.instances)
    found = compute(device, problem, choice, x=x, k=powers)
    np.testing.assert_allclose([found["s"], found["c"]], [np.sin(x), np.cos(x)], rtol=3 * kind.eps)
    assert (found["e"] == 2.0**powers).all()
    assert (found["l"] == powers).all()
