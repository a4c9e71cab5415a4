"""The arithmetic that kgen writes out where a chip has no instruction, or its compiler no library."""

import math

import numpy as np
import pytest
from support import choices

from kgen.check.data import bits_type, decode
from kgen.check.memory import Memory
from kgen.runtime.device import numpy_dtype
from kgen.runtime.emulator import Emulator
from kgen.tables.dtypes import DTYPES, F32
from kgen.tables.functions import FUNCTIONS
from kgen.tables.targets import TARGETS
from kgen.toolchain.binary import compile_instance

NARROW = ["bf16", "f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz"]
APPROXIMATED = ["exp", "expm1", "log", "log1p", "tanh", "erf", "rsqrt", "pow"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(target, lines, **arrays):
    size = len(next(iter(arrays.values())))
    ((problem, choice),) = choices(f"kernel k {{ {'; '.join(lines)}; size n={size} }}", target)
    compile_instance(choice.instance)
    types = {name: tensor.dtype for name, tensor in problem.program.tensors.items()}
    bits = {
        name: np.array(x).astype(numpy_dtype(types[name])).view(bits_type(types[name])) for name, x in arrays.items()
    }
    outputs = Memory(Emulator(), problem.program, problem.sizes, choice, xp=np).run(choice, {}, bits)
    return {name: decode(np, x, types[name]) for name, x in outputs.items()}


def every_value(dtype):
    return np.arange(1 << dtype.bits, dtype=f"uint{dtype.bits}").view(numpy_dtype(dtype)).astype(float)


def assert_same(got, wanted):
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("name", NARROW)
def test_conversions_in_integer_arithmetic_agree_with_ml_dtypes(name):
    dtype = DTYPES[name]
    assert not TARGETS["gfx90a"].converts(dtype)
    values = every_value(dtype)
    finite = np.unique(values[np.isfinite(values)])
    ties = ((finite[1:] + finite[:-1]) / 2).astype("float32")
    near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    wide = np.concatenate([values, ties, *near, [-0.0, np.inf, -np.inf, F32.largest, 1.2 * finite[-1], -1e-40]])
    wide, narrow = wide.astype("float32"), np.resize(values, wide.size)
    lines = ["x: f32[n]", f"y: {name}[n]", f"out narrowed: {name}[n] = x", "out widened: f32[n] = y"]
    got = run("gfx90a", lines, x=wide, y=narrow)
    limited = np.clip(wide, dtype.lowest, dtype.largest) if dtype.saturates else wide
    assert_same(got["narrowed"], limited.astype(numpy_dtype(dtype)).astype(float))
    assert_same(got["widened"], narrow)


def test_one_flavour_of_fp8_is_converted_to_the_other():
    lines = ["x: f8e4m3[n]", "out y: f8e4m3fnuz[n] = x"]
    assert list(run("gfx942", lines, x=[1, -1.5, 448, 2**-9])["y"]) == [1, -1.5, 240, 2**-9]


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_hips_functions_are_as_accurate_as_the_table_says(name):
    dtype, random = DTYPES[name], np.random.default_rng(0)
    special = [0, 0.5, 1, 2, 3, 6, 88, 700, 1e30, 1e-30, np.inf, np.nan]
    special = np.array([*special, *(-x for x in special)])
    sizes = np.concatenate([np.exp(random.uniform(-30, 7, 20000)), random.uniform(0, 4, 20000)])
    x = np.concatenate([sizes, -sizes, special.repeat(special.size)]).astype(dtype.numpy).astype(float)
    y = np.concatenate(
        [random.uniform(-9, 9, sizes.size), random.integers(-9, 9, sizes.size), *[special] * len(special)]
    )
    y = y.astype(dtype.numpy).astype(float)
    calls = [f"out {f}: {name}[n] = {f}({'x, y' if f == 'pow' else 'x'})" for f in APPROXIMATED]
    got = run("gfx1201", [f"x: {name}[n]", f"y: {name}[n]", *calls], x=x, y=y)
    for row in map(FUNCTIONS.get, APPROXIMATED):
        wanted = row.reference(np, *(x, y)[: row.arity]).astype(dtype.numpy).astype(float)
        tiniest = math.ldexp(1, 1 - dtype.exponent_bias - dtype.mantissa_bits)
        np.testing.assert_allclose(got[row.name], wanted, row.roundoffs * dtype.roundoff, tiniest, err_msg=row.name)
