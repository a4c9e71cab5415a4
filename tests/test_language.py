"""What each construct of the language means, against NumPy."""

import numpy as np
import pytest
from importing import evaluate, load, summary

from kgen.engines.pins import pinned
from kgen.sources import load_text
from kgen.tables.targets import target_named


def one(body):
    (problem,) = load_text(f"kernel k {{ {body} }}").problems
    return problem


def whole(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(float)


A, B, T = whole(2, 3), whole(3, 4), whole(2, 3, 4)
SHIFTED = np.exp(A - A.max(1, keepdims=True))
AB = "a: f32[m, k]; b: f32[k, n]; size m=2, k=3, n=4; out y: f32"
MK = "a: f32[m, k]; size m=2, k=3; out y: "


@pytest.mark.parametrize(
    ("body", "arrays", "expected"),
    [
        (f"{AB}[n, m] = matmul(a, b)", {"a": A, "b": B}, (A @ B).T),
        (f"{AB}[m, n] = matmul(a * 2, f16(b - 1) over k)", {"a": A, "b": B}, 2 * A @ (B - 1)),
        (f"{AB}[m] = max(matmul(a, b) over n)", {"a": A, "b": B}, (A @ B).max(1)),
        (f"{AB}[m, k, n] = a * b", {"a": A, "b": B}, A[:, :, None] * B),
        (f"{MK}f32[m, n] = matmul(a, a[n, k])", {"a": A}, A @ A.T),
        ("t: f32[b, m, k]; size b=2, m=3, k=4; out y: f32[b] = matmul(t, t)", {"t": T}, (T * T).sum((1, 2))),
        (
            "t: f32[b, m, k]; size b=2, m=3, k=4; out y: f32[m] = max(matmul(t, t) over b)",
            {"t": T},
            (T * T).sum(2).max(0),
        ),
        (
            "t: f32[(a, b), 1, c]; size a=2, b=3, c=4; out y: f32[b, (c, a)] = t",
            {"t": T.reshape(6, 1, 4)},
            T.transpose(1, 2, 0).reshape(3, 8),
        ),
        (f"{MK}f32[m] = sum(a over k) - mean(a over m, k)", {"a": A}, A.sum(1) - A.mean()),
        (f"{MK}f32[m] = var(a over k) + norm2(a over k)", {"a": A}, A.var(1) + np.linalg.norm(A, axis=1)),
        (f"{MK}f32[k] = amax(a over m) * min(a over m)", {"a": A}, abs(A).max(0) * A.min(0)),
        (f"{MK}s32[m] = argmax(a * 0 over k) + 10 * argmin(a over k)", {"a": A}, 10 * A.argmin(1)),
        (f"{MK}f32[m] = nanmax(a over k)", {"a": [[np.nan, 1, 2], [4, 3, np.nan]]}, [2, 4]),
        (f"{MK}f32[m] = max(a over k)", {"a": [[np.nan, 1, 2], [4, 3, 0]]}, [np.nan, 4]),
        (f"{MK}f32[m, k] = softmax(a over k)", {"a": A}, SHIFTED / SHIFTED.sum(1, keepdims=True)),
        (f"{MK}f32[m, k] = exp(log_softmax(a over k))", {"a": A}, SHIFTED / SHIFTED.sum(1, keepdims=True)),
        (f"z: f32 = 2; r: f32[]; {MK}f32[m, k] = z * a + r", {"a": A, "r": 3.0}, 2 * A + 3),
        ("z: f32; size z=-3; out y: f32[] = 1 - z - -2 * 3 / 4", {}, 5.5),
        (f"{MK}f32[m, k] = a + 2 * old(y)", {"a": A, "y": -A}, -A),
        (f"z: f32 = 0; {MK}f32[m, k] = a + z * old(y)", {"a": A, "y": A * np.nan}, A),
        (f"{MK}f32[m, k] = where(a >= 0, a, a / 2)", {"a": A}, np.where(A >= 0, A, A / 2)),
        (f"op: s32 = 1; {MK}f32[m, k] = choose(op, a, relu(a), tanh(a))", {"a": A}, np.maximum(A, 0)),
        ("mean: f32[mean]; size mean=3; out out: f32[] = mean(mean over mean)", {"mean": [1, 2, 6]}, 3),
        ("x: f32[n]; size n=4; out y: s8[n] = x", {"x": [2.5, 3.5, 300, -300]}, [2, 4, 127, -128]),
        ("x: s32[n]; size n=2; out y: s8[n] = wrap(x)", {"x": [200, -129]}, [-56, 127]),
        ("x: f32[n]; size n=2; out y: f8e4m3[n] = x", {"x": [1e6, 17]}, [448, 16]),
        ("x: s32[n]; size n=1; out y: s32[n] = x * 2 + 1", {"x": [2**24]}, [2**25 + 1]),
        ("x: s32[n]; size n=1; out y: f32[n] = x / 2", {"x": [3]}, [1.5]),
        ("x: f32[n]; size n=1; out y: f32[n] = f16(x)", {"x": [2049]}, [2048]),
        ("x: f32[n]; size n=1; out y: f32[n] = clamp(x, 0, 6)", {"x": [np.nan]}, [np.nan]),
        (
            "x: f32[h]; f: f32[r]; default pad=((1, 0)), stride=2; size h=4, r=2; out y: f32[p] = conv(x, f)",
            {"x": [1, 2, 3, 4], "f": [10, 1]},
            [1, 23],
        ),
        (
            "x: f32[h]; f: f32[r]; size h=4, r=2, dilation=2; out y: f32[] = sum(conv(x, f to p) over p)",
            {"x": [1, 2, 3, 4], "f": [10, 1]},
            37,
        ),
        (
            "dy: f32[p]; f: f32[r]; size h=3, r=2; out dx: f32[h] = conv_bwd_data(dy, f)",
            {"dy": [1, 2], "f": [10, 1]},
            [10, 21, 2],
        ),
        (
            "x: f32[h]; dy: f32[p]; size h=3, r=2; out df: f32[r] = conv_bwd_weight(x, dy)",
            {"x": [1, 2, 3], "dy": [10, 1]},
            [12, 23],
        ),
    ],
)
def test_meaning(body, arrays, expected):
    np.testing.assert_allclose(evaluate(one(body), **arrays), expected, rtol=1e-6, atol=1e-6)


def test_a_stride_leaves_gaps():
    problem = one("a: f16[b, m stride lda, k]; out y: f16[b, m, k] = a; size b=2, m=3, k=4, lda=7")
    assert [stride(problem.sizes) for stride in problem.program.inputs[0].strides] == [21, 7, 1]


def test_families_vary_types_layouts_functions_and_numbers():
    library = load_text(
        """kernel k for (X, Y) in (f16, f16), (f8e4m3, f32) for L in [m, n], [n, m] for (F, Z) in (relu, -0.5) {
             x: X[L]; out y: Y[m, n] = F(x * Z) }"""
    )
    assert [(p.name, p.inputs[0].dtype.name, p.inputs[0].dims) for p in library.programs[1:3]] == [
        ("k_f16_f16_nm_relu_m0p5", "f16", ("n", "m")),
        ("k_f8e4m3_f32_mn_relu_m0p5", "f8e4m3", ("m", "n")),
    ]
    assert [problem.sizes for problem in library.problems] == [{"m": 1024, "n": 1024}] * 4


def test_alternatives_multiply_on_their_targets():
    lines = "schedule tile=128x128x64 on sm_90a; schedule tile=64x128x64 | 64x64x64, stages=3 | 6 on sm_90a"
    kernel = one(f"{AB}[m, n] = matmul(a, b); {lines}").program.kernel
    assert len(pinned(kernel, target_named("sm_90a"))) == 5
    assert pinned(kernel, target_named("gfx942")) == [{}]


CLEAN = """kernel k {
  a: f16[m, k]
  b: f16[k, n]
  out y: f16[m, n] = relu(matmul(a, b) + 1)
  size m=1000, n=8, k=8 repeat 2
}
"""


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff\n\n" + CLEAN.rstrip(),
        CLEAN.replace("\n", "  # Größe\n\n"),
        CLEAN.replace("\n", "  # Größe\n").encode("cp1252"),
        CLEAN.replace("\n", ";\n"),
        CLEAN.replace(" ", "\t\u00a0"),
        CLEAN.replace(", ", ",\n").replace(" + ", "\n+ ").replace(" = ", " =\n").replace(" {", "\n{"),
        CLEAN.replace("1000", "1_000"),
    ],
)
def test_ordinary_variants_read_alike(tmp_path, variant):
    assert summary(load(tmp_path, variant, "a.KGEN")) == summary(load_text(CLEAN))
