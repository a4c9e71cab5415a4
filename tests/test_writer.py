"""A graph, written as a spec and read again, is the same graph."""

import random
import re

import pytest
import random_graphs
import random_kernels
from support import ROOT

from kgen.lang.printer import print_kernels
from kgen.lang.writer import write
from kgen.sources import load_text


def rewritten(program):
    text = print_kernels([write(program)])
    (again,) = load_text(text).programs
    assert again.results == program.results, text
    assert (again.inputs, again.scalars, again.outputs) == (program.inputs, program.scalars, program.outputs)
    assert (again.math, set(again.free), again.derived) == (program.math, set(program.free), program.derived)
    return text


def program_of(body):
    return load_text(f"kernel k {{ {body} }}").programs[0]


def test_the_manuals_kernels():
    texts = re.findall(r"```kgen\n(.*?)```", (ROOT / "docs/language.md").read_text(), re.DOTALL)
    assert texts
    for text in texts:
        rewritten(load_text(text).programs[0])


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels(seed):
    kinds = (random_kernels.mixed_matmul, random_kernels.mixed_convolution, random_kernels.reduction)
    for draw in (random_graphs.graph, random_kernels.elementwise, *kinds):
        rewritten(load_text(draw(random.Random(seed))).programs[0])


@pytest.mark.parametrize(
    "value",
    [
        "x * 0.1 + 3",
        "x * rsqrt(size(n)) * 1e-40",
        "f64(x) * 0.1 / 3",
        "x + bf16(0.1) + 1 / 3",
        "f32(i) * i + x",
        "s8(wrap(i)) + u8(x)",
        "where(i, x, -inf) * -0.0",
        "leaky_relu(x) + hardswish(i, 0.25)",
        "x + i + 2 * old(y)",
        "x[n=i] + x[n=size(n) - 1 - index(n)]",
        "sum((x + i)[n to m] over m where index(m) < index(n))",
        "scatter(x, x[n to m], i[n to m] over m to n)",
        "scatter_sum(x[n to m], i[n to m] over m to n) + cumsum(x over n)",
        "sum(topk(concat(x, i over n, n to m) over m to r) over r)",
        "sum(segment(i over n to t) * argtopk(x over n to t) over t)",
        "sum(window(x, i[n=0], stride=2, pad=((1, 2)) over n to p, r) over p, r)",
    ],
)
def test_a_value_is_written_as_its_user_wrote_it(value):
    inputs = "x: f32[n]" + "; i: s32[n]" * bool(re.search(r"\bi\b", value))
    assert f"= {value}\n" in rewritten(program_of(f"{inputs}; out y: f64[n] = {value}"))


def test_names_are_kept_and_what_is_shared_is_written_once():
    doubled = "; ".join(f"let a{i + 1} = a{i} * a{i}" for i in range(40))
    program = program_of(
        f"a0: f16[n]; {doubled}; beta: f32; out y: f32[n] = a40 + beta * old(y); out z: f16[n] = y - exp(a0 + 1)"
        " * exp(a0 + 1)"
    )
    lines = rewritten(program).splitlines()
    assert {"  let a7 = a6 * a6", "  let v1 = exp(a0 + 1)", "  out z: f16[n] = y - v1 * v1"} <= set(lines)
    assert "  out y: f32[n] = a40 + beta * old(y)" in lines


def test_an_idle_let_relates_sizes_and_is_not_computed():
    library = load_text("""kernel k { x: f32[w]; f: f32[s]; d: f32[q]; let _y = conv(x, f over w, s to q)
        out total: f32[] = sum(d over q); size w=9, s=3, stride=2 }""")
    (problem,) = library.problems
    assert (problem.sizes["q"], problem.program.loaded, problem.program.products) == (4, {"d"}, ())
