"""Positions, picks and masks against NumPy, with none of kgen's own reference in between."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import logsumexp, softmax
from support import choices, compute

from kgen.errors import Error
from kgen.sources import load_text
from kgen.toolchain.binary import compile_instance

RANDOM = np.random.default_rng(0)
WILD = [-1, 2**31 - 1, -(2**31), 1 << 20]


def whole(*shape):
    return RANDOM.integers(-4, 5, shape).astype(float)


def taken(x, at, axis=0):
    at = np.asarray(at, np.int64)
    inside = (at >= 0) & (at < x.shape[axis])
    moved = np.moveaxis(x, axis, 0)[np.where(inside, at, 0)]
    found = np.where(inside.reshape(inside.shape + (1,) * (x.ndim - 1)), moved, 0)
    return np.moveaxis(found, range(at.ndim), range(axis, axis + at.ndim))


def run(device, body, target="sm_90a", **arrays):
    ((problem, choice),) = choices(f"kernel k {{ {body} }}", target)
    for instance in choice.instances:
        compile_instance(instance)
    return compute(device, problem, choice, **arrays)["y"], choice


@pytest.mark.parametrize(("dtype", "d"), [("bf16", 16), ("f32", 5), ("s4", 6)])
def test_a_gather_gives_zero_outside(device, dtype, d):
    table, ids = whole(7, d), [3, 0, 6, 7, 3, *WILD]
    body = f"table: {dtype}[v, d]; ids: s32[t]; out y: f32[t, d] = table[v=ids]; size v=7, d={d}, t=9"
    assert (run(device, body, table=table, ids=ids)[0] == taken(table, ids)).all()


def test_a_pick_along_the_fastest_dimension_and_of_a_pick(device):
    x, at, order = whole(5, 9), RANDOM.integers(-2, 11, (5, 8)), [4, 2, 9, 0, 1, 1, -7, 2**40]
    body = (
        "x: f16[t, e]; at: s8[t, r]; order: s64[j]; out y: f16[t, j] = (x[e=at] + 1)[r=order]; size t=5, e=9, r=8, j=8"
    )
    expected = taken(np.stack([taken(row, own) for row, own in zip(x, at, strict=True)]) + 1, order, axis=1)
    assert (run(device, body, x=x, at=at, order=order)[0] == expected).all()


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ("index(j) + 8", lambda j: j + 8),
        ("index(j) - 8", lambda j: j - 8),
        ("index(j) + 3", lambda j: j + 3),
        ("size(n) - 1 - index(j)", lambda j: 23 - j),
        ("index(j) // 2 * 3 % 25", lambda j: j // 2 * 3 % 25),
        ("index(j) + shift", lambda j: j + 13),
    ],
)
def test_slices_flips_and_upsampling(device, position, expected):
    x, shift = whole(3, 24), "shift: s32 = 13;" * ("shift" in position)
    body = f"x: f16[m, n]; {shift} out y: f16[m, j] = x[n={position}]; size m=3, n=24, j=16"
    assert (run(device, body, x=x)[0] == taken(x, expected(np.arange(16)), axis=1)).all()


def test_an_output_can_be_flipped_in_place(device):
    before = whole(3000)
    y, _ = run(device, "out y: f32[n] = old(y)[n=size(n) - 1 - index(n)]; size n=3000", y=before)
    assert (y == before[::-1]).all()


def test_a_slice_of_an_operand_keeps_tma(device):
    x, w = whole(64, 3, 128), whole(64, 64)
    body = """x: f16[m, three=3, c]; w: f16[n, k]; out y: f32[m, n] = matmul(x[three=1, c=index(k) + 64], w)
        size m=64, n=64, k=64, c=128; schedule engine=wgmma"""
    y, choice = run(device, body, x=x, w=w)
    assert (y == x[:, 1, 64:] @ w.T).all()
    assert [launch.entry for launch in choice.plan.launches] == ["kgen_wgmma"]


@pytest.mark.parametrize(("engine", "target"), [("wgmma", "sm_90a"), ("direct", "sm_90a"), ("mfma", "gfx942")])
def test_picks_in_an_operand_and_an_epilogue(device, engine, target):
    if device.kind == "gpu" and target != "sm_90a":
        pytest.skip("it is for another chip")
    table, w, bias, ids = whole(9, 32), whole(24, 32), whole(4, 24), [8, 1, 1, 9, 2, *WILD]
    body = f"""table: f16[v, k]; w: f16[n, k]; bias: f16[b, n]; ids: s32[m]
        out y: f32[m, n] = matmul(table[v=ids], w) + bias[b=ids] + index(n)
        size v=9, k=32, n=24, b=4, m=9; schedule engine={engine}"""
    y, _ = run(device, body, target, table=table, w=w, bias=bias, ids=ids)
    assert (y == taken(table, ids) @ w.T + taken(bias, ids) + np.arange(24)).all()


def test_a_pick_in_a_convolution(device):
    x, f, ids = whole(4, 9, 8), whole(8, 3, 8), [3, -1, 0]
    body = """x: f16[v, w, c]; f: f16[k, s, c]; ids: s32[n]
        out y: f32[n, q, k] = conv(x[v=ids] + index(w), f, pad=1); size v=4, w=9, c=8, k=8, s=3, n=3"""
    image = np.pad(taken(x, ids) + np.arange(9)[:, None], [(0, 0), (1, 1), (0, 0)])
    expected = np.einsum("nqcs,ksc->nqk", sliding_window_view(image, 3, axis=1), f)
    assert (run(device, body, x=x, f=f, ids=ids)[0] == expected).all()


def test_a_bag_sums_its_rows(device):
    table, ids = whole(7, 16), RANDOM.integers(-1, 8, (5, 6))
    body = "table: f16[v, d]; ids: s32[t, l]; out y: f32[t, d] = sum(table[v=ids] over l); size v=7, d=16, t=5, l=6"
    assert (run(device, body, table=table, ids=ids)[0] == taken(table, ids).sum(1)).all()


def test_a_pick_of_a_large_product_computes_only_what_it_picks():
    ((_, choice),) = choices("""kernel k {
        x: bf16[t, c]; w: bf16[v, c]; label: s32[t]
        out y: f32[t] = matmul(x, w over c)[v=label]; size t=8192, c=4096, v=50000
    }""")
    assert [part.region.shape for part in choice.parts] == ["reduction"]


def test_cross_entropy(device):
    x, w, label = whole(6, 16) / 4, whole(40, 16) / 4, [0, 39, 7, 40, -100, 7]
    body = """x: bf16[t, c]; w: bf16[v, c]; label: s32[t]; let z = matmul(x, w over c)
        out y: f32[t] = logsumexp(z over v) - z[v=label]; size t=6, c=16, v=40"""
    z = x @ w.T
    expected = logsumexp(z, axis=1) - [taken(row, at) for row, at in zip(z, label, strict=True)]
    assert np.allclose(run(device, body, x=x, w=w, label=label)[0], expected, rtol=1e-5)


@pytest.mark.parametrize(("i", "j"), [(16, 8), (3, 6)])
def test_concat(device, i, j):
    a, b = whole(4, i), whole(4, j)
    body = (
        f"a: f16[m, i]; b: f16[m, j]; out y: f16[m, n] = concat(a, b, a * 2 over i, j, i to n); size m=4, i={i}, j={j}"
    )
    assert (run(device, body, a=a, b=b)[0] == np.hstack([a, b, a * 2])).all()


@pytest.mark.parametrize(("dtype", "i"), [("bf16", 16), ("f64", 3), ("s8", 0), ("bool", 5)])
def test_the_pieces_of_a_concat_are_joined_with_no_choice(device, dtype, i):
    a, b = (whole(4, size) if dtype != "bool" else whole(4, size) > 0 for size in (i, 8))
    body = f"a: {dtype}[m, i]; b: {dtype}[m, j]; out y: {dtype}[m, n] = concat(b, a, b over j, i, j to n)"
    y, choice = run(device, f"{body}; size m=4, i={i}, j=8", a=a, b=b)
    assert (y == np.hstack([b, a, b])).all()
    assert not i or "op_where" not in choice.instance.body


@pytest.mark.parametrize(("end", "start"), [(6, 6), (5, 6), (6, 4), (4, 4), (8, 8)])
def test_a_choice_between_slices_that_overlap_or_leave_a_gap(device, end, start):
    a, b, at = whole(6) + 9, whole(6) - 9, np.arange(12)
    value = f"where(index(n) < {end}, a[i=index(n)], b[i=index(n) - {start}])"
    y, _ = run(device, f"a: f32[i]; b: f32[i]; out y: f32[n] = {value}; size i=6, n=12", a=a, b=b)
    assert (y == np.where(at < end, taken(a, at), taken(b, at - start))).all()


def test_a_max_pool_of_negative_data(device):
    x = whole(2, 7, 8, 8) - 9
    body = """x: f16[n, h, w, c]; out y: f16[n, p, q, c] = max(window(x, -inf over h, w to p, q, r, s) over r, s)
        default r=3, s=3, stride=2, pad=1; size n=2, h=7, w=8, c=8"""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
    assert (
        run(device, body, x=x)[0] == sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2].max((4, 5))
    ).all()


def test_segments_with_ends_that_fall_or_overrun(device):
    body = "ends: s32[g]; out y: s32[t] = segment(ends over g to t); size g=6, t=8"
    assert list(run(device, body, ends=[-3, 2, 2, 1, 5, 6])[0]) == [1, 1, 4, 4, 4, 5, 6, 6]


MASKED = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean() if x.size else np.nan,
    "var": lambda x: x.var() if x.size else np.nan,
    "max": lambda x: x.max(initial=-np.inf),
    "logsumexp": lambda x: logsumexp(x) if x.size else -np.inf,
}


def test_masked_reductions_never_see_the_others(device):
    x, length = whole(4, 9), [9, 0, 4, -5]
    hidden = np.where(np.arange(9) < np.array(length)[:, None], x, np.nan)
    keep = "over n where index(n) < length"
    outputs = "; ".join(f"out {name}: f32[m] = {name}(x {keep})" for name in MASKED)
    ((problem, choice),) = choices(f"""kernel k {{
        x: f32[m, n]; length: s32[m]; {outputs}; size m=4, n=9
        out p: f32[m, n] = softmax(x {keep})
        out last: s32[m] = argmax(x * 0 - inf over n where x == x and index(n) > 2)
    }}""")
    found = compute(device, problem, choice, x=hidden, length=length)
    rows = [row[: max(0, count)] for row, count in zip(x, length, strict=True)]
    for name, reference in MASKED.items():
        assert np.allclose(found[name], list(map(reference, rows)), equal_nan=True), name
    assert np.allclose(found["p"], [np.pad(softmax(row) if row.size else row, (0, 9 - row.size)) for row in rows])
    assert list(found["last"]) == [3, 0, 3, 0]


def test_picks_of_picks_do_not_multiply():
    steps = "".join(f"let x{i + 1} = x{i}[n=index(n) + 1] + x{i}[n=index(n) - 1]\n" for i in range(30))
    ((_, choice),) = choices(f"kernel k {{ x0: f32[n]; {steps} out y: f32[n] = x30 }}")
    assert len(choice.parts) <= 30


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (
            "out y: f32[v, d] = table / d * sum(ids over t)",
            r"d is a dimension, not a value(.|\n)*index\(d\).*size\(d\)",
        ),
        ("out y: f32[t, d] = table[ids, d]", r"write table\[v=ids\]"),
        ("out y: f32[t, d] = table[ids]", r"write table\[v=ids\]"),
        ("out y: f32[ids, d] = table[ids, d]", r"write table\[v=ids\]"),
        ("out y: f32[t, d] = table[v=ids / 2]", r"ids / 2 is a float(.|\n)*use //"),
        ("out y: f32[t, d] = table[w=ids]", r"table has no dimension w"),
        ("out y: f32[t, d] = table[v=ids] % 2", r"% takes whole numbers"),
        ("out y: f32[t, d] = table[v=ids] * index(q)", r"there is no dimension q"),
        ("out y: f32[d] = table[0]", r"x\[n=3\]"),
        ("out y: f32[t, d=3] = table[v=ids]; size v=1, t=1, d=4", r"d is fixed at 3"),
        ("out y: f32[t, r] = topk(table[v=ids] over d to r); size v=1, t=1, d=4, r=5", r"cannot take r=5 of d=4"),
        ("out y: f32[t, d] = table[v=ids]; size v=1, t=3, d=4, ids=(1, 2)", r"given 2 values, and its last axis has 3"),
    ],
)
def test_errors_teach(statements, message):
    with pytest.raises(Error, match=rf"(?s):\d+:\d+: .*{message}"):
        load_text(f"kernel k {{ table: f32[v, d]; ids: s32[t]; {statements} }}")


def test_no_word_is_reserved():
    (program,) = load_text("""kernel k {
        and: s32[where]; index: s32[or]
        out let: bool[where, or] = and
        out to: bool[where, or] = and and
            index or index(or) > and
    }""").programs
    assert [tensor.name for tensor in program.outputs] == ["let", "to"]
