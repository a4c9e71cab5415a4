"""The means by which maps and reductions make picks quick: each is right, and is used where it should be."""

import re

import numpy as np
import pytest
from support import check, choices, compute

from kgen.plan import plan_values

ROPE = """kernel rope {{
    x: f32[{layout}]; pos: s32[t]; base: f32 = 10000
    let angle = pos * pow(base, -index(r) / size(r))
    out y: f32[{layout}] = x * cos(angle) + x[half = 1 - index(half)] * (2 * index(half) - 1) * sin(angle)
    size t=5, h=7, r={r}; schedule threads=64, width=4, unroll=2
}}"""


@pytest.mark.parametrize(
    ("layout", "r", "target"),
    [
        ("t, h, (half=2, r)", 16, "sm_90a"),
        ("h, t, (half=2, r)", 32, "gfx942"),
        ("t, h, (r, half=2)", 12, "sm_90a"),
        ("t, h, (half=2, r)", 6, "sm_90a"),
    ],
)
def test_a_block_shares_its_angles(device, layout, r, target):
    if device.kind == "gpu" and target != "sm_90a":
        pytest.skip("it is for another chip")
    text = ROPE.format(layout=layout, r=r)
    ((problem, choice),) = choices(text, target)
    assert choice.plan.launches[0].shared_bytes
    x, pos = np.random.default_rng(0).integers(-4, 5, (5, 7, 2, r)), np.array([0, 1, 77, 3, 500])
    angle = (pos[:, None] * 10000 ** (-np.arange(r) / r))[:, None, None]
    expected = x * np.cos(angle) + x[:, :, ::-1] * [[-1], [1]] * np.sin(angle)
    order = [["t", "h", "half", "r"].index(dim) for dim in problem.program.outputs[0].dims]
    found = compute(device, problem, choice, x=x.transpose(order), pos=pos)["y"]
    np.testing.assert_allclose(found, expected.transpose(order), atol=1e-3)


def test_a_shared_table_at_its_edges(device):
    check(device, "kernel k { x: f16[m, n]; a: f32[n]; out y: f16[m, n] = x * pow(abs(a), 0.3); size m=70, n=24 }")


@pytest.mark.parametrize(
    ("dtype", "fill", "function", "layout"),
    [("f16", "-inf", "max", "n, {}, c"), ("s8", "100", "min", "n, c, {}"), ("f32", "0", "mean", "n, {}, c")],
)
def test_a_small_window_has_constant_taps_and_no_tests_of_its_own(device, dtype, fill, function, layout):
    text = f"""kernel k {{
        x: {dtype}[{layout.format("h, w")}]
        out y: {dtype}[{layout.format("p, q")}] = {function}(window(x, {fill} over h, w to p, q, r, s) over r, s)
        size n=2, h=7, w=6, c=8, r=3, s=2, stride=2, pad=1
    }}"""
    (choice,) = check(device, text)
    assert "op_where" not in choice.instance.body
    assert "divide(column" not in choice.instance.body


def test_a_fill_that_the_data_cannot_hold_is_not_rounded(device):
    check(
        device,
        "kernel k { x: f16[w]; out y: f32[q] = sum(window(x, 0.1 over w to q, s) over s); size w=9, s=3, pad=2 }",
    )


@pytest.mark.parametrize(
    ("statements", "loads"),
    [
        ("a: bf16[m, i]; b: bf16[m, j]; out y: bf16[m, n] = concat(a, b over i, j to n); size m=3, i=16, j=8", 2),
        ("a: bf16[i, d]; b: bf16[j, d]; out y: bf16[n, d] = concat(a, b over i, j to n); size d=16, i=5, j=1", 2),
        ("a: bf16[m, n]; out y: bf16[m, n] = a[n=size(n) - 1 - index(n)]; size m=3, n=24", 1),
        ("a: bf16[m, two=2]; out y: bf16[m, two] = a[two=1 - index(two)]; size m=20", 1),
    ],
)
def test_halves_move_sixteen_bytes_at_a_time_and_unconverted(device, statements, loads):
    (choice,) = check(device, f"kernel k {{ {statements}; schedule engine=elementwise, width=8, unroll=2 }}")
    assert len(re.findall(r"load<8>|load_if", choice.instance.body)) == loads
    assert not re.search("gather|from_bf16|load<1>", choice.instance.body)


@pytest.mark.parametrize("knobs", ["lanes=1, unroll=4", "lanes=2, unroll=2, offsets=wide"])
def test_no_position_leads_outside(device, knobs):
    """The last three would be inside if they, or their products with the pitch, were cut to 32 bits."""
    ids = np.array([[0, 2, -1, 3, -(2**63), 2**62], [1, 1, 2**31, 2**32 + 1, 2**29, 1 - 2**32]])
    ((problem, choice),) = choices(f"""kernel k {{
        table: f32[v, d]; ids: s64[t, l]; out y: f32[t, d] = sum(table[v=ids] over l)
        size v=3, d=8, t=2, l=6; schedule {knobs}
    }}""")
    table = np.arange(24.0).reshape(3, 8) + 1
    assert (compute(device, problem, choice, table=table, ids=ids)["y"] == [table[0] + table[2], 2 * table[1]]).all()


def test_offsets_have_64_bits_where_row_times_pitch_needs_them():
    text = "kernel k { table: bf16[v, d]; ids: s32[t]; out y: bf16[t, d] = table[v=ids]; size d=4096, t=8, v=%d }"
    ((_, small),), ((problem, large),) = choices(text % 1000), choices(text % 600000)
    pitch = re.search(r"u64\(x0_at\) \* p\.(\w+)", large.instance.body)[1]
    assert f"s64 {pitch};" in large.instance.body
    assert "u32(x0_at)" in small.instance.body
    values = plan_values(problem.sizes, 132, dict.fromkeys(problem.program.tensors, 0))
    assert not all(condition(values) for condition in small.plan.conditions)
