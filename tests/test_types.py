"""The reference takes its types from the graph that the generator reads, so here the types are checked on their own."""

import random
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from support import choices, commit

import kgen
from kgen.model.graph import Apply, Const, Load
from kgen.sources import load_text

NUMPY = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
NUMPY |= {"s8": np.int8, "s32": np.int32, "s64": np.int64}


@pytest.mark.parametrize(
    ("source", "result", "given", "expected"),
    [
        ("s32", "s32", 16777217, {f"{name}(x)": 16777217 for name in ("floor", "ceil", "round", "trunc")}),
        ("s64", "s64", 2**53 - 1, {"floor(x) + 2": 2**53 + 1, "x / 1": 2**53 - 1, "x * 1.0": 2**53 - 1}),
        (
            "f64",
            "f64",
            1,
            {
                "x * (1 / 3)": 1 / 3,
                "x * sqrt(2)": 2**0.5,
                "x * (1e25 * 1e25)": 1e25 * 1e25,
                "x * where(x > 0, 0.1, 0.2)": 0.1,
                "x / sqrt(size(n) + 2)": 1 / 3**0.5,
                "x * f32(0.1)": float(np.float32(0.1)),
            },
        ),
        ("s32", "f64", 16777217, {"x / 3": 16777217 / 3, "x * 0.1": 16777217 * 0.1}),
        ("f64", "f16", 1 + 2**-11 + 2**-30, {"x": 1 + 2**-10, "-x": -1 - 2**-10, "x - 2 * 9.313225746154785e-10": 1}),
        ("s32", "bf16", 2**30 + 2**22 + 1, {"x": 2**30 + 2**23, "x - 1": 2**30, "x * 0 + 2147483647": 2**31}),
        ("s64", "bf16", -(2**62) - 2**54 - 1, {"x": -(2**62) - 2**55}),
    ],
)
def test_no_value_passes_through_a_narrower_type(source, result, given, expected):
    outputs = "; ".join(f"out y{at}: {result}[n] = {value}" for at, value in enumerate(expected))
    kernel = kgen.loads(f"kernel k {{ x: {source}[n]; {outputs}; out copy: {source}[n] = x }}")["k"]
    found = kernel(np.array([given], NUMPY[source]))
    assert {value: y.astype(object)[0] for value, y in zip(expected, found, strict=False)} == expected


@dataclass(frozen=True)
class Drawn:
    """An expression, and what the manual says of it. `value` takes the type that a loose float settles as."""

    text: str
    dtype: str  # "loose" for such a float
    value: Any


def working(*parts, as_float=False):
    types = [part.dtype for part in parts]
    if floats := [name for name in types if name[0] in "fb"]:
        return "f64" if "f64" in floats else "f32"
    return "loose" if as_float or "loose" in types else "s64" if "s64" in types else "s32"


def as_type(part, name, loose):
    """The value of a part, converted for arithmetic in a type."""
    numpy = NUMPY[loose if name == "loose" else name]
    return numpy(part.value(loose if name == "loose" else name))


def cast(x, name):
    """NumPy leaves a float that is outside an integer type undefined, so Python's integers do the saturating."""
    if name[0] != "s":
        return NUMPY[name](x)
    limits = np.iinfo(NUMPY[name])
    return NUMPY[name](0 if np.isnan(x) else round(min(max(x.item(), limits.min), limits.max)))


def converted(part, name):
    def value(_):
        return cast(part.value("f64" if name.endswith("64") or part.text[0].isdigit() else "f32"), name)

    return Drawn(f"{name}({part.text})", name, value)


OPERATIONS = {"+": np.add, "*": np.multiply, "/": np.divide, "max": np.maximum, "sqrt": np.sqrt, "floor": np.floor}
INPUTS = {"f16": 1.2998046875, "f32": float(np.float32(2.7)), "f64": 0.3 + 2**-40, "s8": 3, "s32": 29, "s64": 7}


def expression(draw, depth):
    if not depth or draw.random() < 0.15:
        if draw.random() < 0.5:
            name = draw.choice(list(INPUTS))
            return Drawn(f"x_{name}", name, lambda _: NUMPY[name](INPUTS[name]))
        number = draw.choice([2, 3, 0.1, 1.7])
        if isinstance(number, int):
            return Drawn(str(number), "s32", lambda _: np.int32(number))
        return Drawn(str(number), "loose", lambda loose: NUMPY[loose](number))
    if draw.random() < 0.15:
        return converted(expression(draw, depth - 1), draw.choice(["f16", "f32", "f64", "s32", "s64"]))
    name = draw.choice(list(OPERATIONS))
    parts = [expression(draw, depth - 1) for _ in range(OPERATIONS[name].nin)]
    dtype, texts = working(*parts, as_float=name in ("/", "sqrt")), [part.text for part in parts]

    def value(loose):
        args = [as_type(part, dtype, loose) for part in parts]
        return args[0] if name == "floor" and dtype[0] == "s" else OPERATIONS[name](*args)

    return Drawn(f"{name}({', '.join(texts)})" if name.isalpha() else f"({f' {name} '.join(texts)})", dtype, value)


def as_typed(node):
    """A graph's value, with each node rounded to the type that the graph gives it."""
    numpy, args = NUMPY[node.dtype.name], list(map(as_typed, node.args))
    match node:
        case Const():
            return numpy(node.value)
        case Load():
            return numpy(INPUTS[node.tensor.removeprefix("x_")])
        case Apply():
            assert {type(arg) for arg in args} == {numpy}
            return OPERATIONS[node.function.name](*args)
    return cast(args[0], node.dtype.name)


@np.errstate(all="ignore")
def test_the_graph_has_the_types_that_the_manual_gives():
    draw = random.Random(commit())
    for _ in range(300):
        drawn = converted(expression(draw, 3), draw.choice(["f16", "f32", "f64", "s32", "s64"]))
        inputs = "".join(f"x_{name}: {name}[]; " for name in INPUTS if f"x_{name}" in drawn.text)
        (program,) = load_text(f"kernel k {{ {inputs}out y: {drawn.dtype}[] = {drawn.text} }}").programs
        np.testing.assert_equal(as_typed(program.results[0]), drawn.value(None), drawn.text)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942", "gfx1201"])
@pytest.mark.parametrize("cast", ["f16", "bf16", "f32"])
def test_integers_that_are_cast_to_floats_multiply_as_floats(target, cast):
    ((_, choice),) = choices(
        f"kernel k {{ x: s8[m, k]; w: s4[n, k]; out y: f32[m, n] = matmul({cast}(x), {cast}(w)) }}", target
    )
    assert {instruction.a_type.name for _, instruction in choice.instance.instructions} == {"f16"}
