"""What imported oneDNN problems compute, against NumPy written from oneDNN's definitions."""

import math

import numpy as np
import pytest
from importing import evaluate, load
from ml_dtypes import float8_e4m3fn
from support import check

from kgen.lang.printer import print_kernels
from kgen.sources import import_file


@pytest.fixture
def one(tmp_path):
    def problem(text):
        (found,) = load(tmp_path, text).problems
        return found

    return problem


def whole(*shape, low=-4, high=5):
    return np.random.default_rng(shape).integers(low, high, shape).astype(float)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("tag", "order"),
    [
        ("abx", "abcd"),
        ("any", "abcd"),
        ("axb", "acdb"),
        ("bax", "bacd"),
        ("xba", "cdba"),
        ("nhwc", "acdb"),
        ("dabc",) * 2,
    ],
)
def test_a_tag_lists_the_axes_slowest_first(one, tag, order):
    src, wei, axes = whole(2, 3, 4, 5), whole(2, 3, 5, 6), ["abcd".index(letter) for letter in order]
    problem = one(f"--stag={tag} --wtag={tag} --dtag={tag} 2x3x4x5:2x3x5x6")
    close(evaluate(problem, src=src.transpose(axes), wei=wei.transpose(axes)), (src @ wei).transpose(axes))


def test_both_operands_broadcast(one):
    src, wei = whole(3, 1, 4, 5), whole(1, 2, 5, 6)
    close(evaluate(one("3x1x4x5:1x2x5x6"), src=src, wei=wei), src @ wei)


@pytest.mark.parametrize(
    ("options", "name", "shape"),
    [
        ("--bia-dt=f32", "bias", (1, 3, 1)),
        ("--bia-dt=f32 --bia_mask=4", "bias", (1, 1, 5)),
        ("--bia-dt=f32 --bia_mask=0", "bias", (1, 1, 1)),
        ("--bia-dt=f32 --bia_mask=5", "bias", (2, 1, 5)),
        ("--attr-post-ops=add:f32:per_oc", "add_src", (1, 3, 1)),
        ("--attr-post-ops=binary_add:f32:per_dim_01", "add_src", (2, 3, 1)),
        ("--attr-post-ops=add:f32:per_tensor", "add_src", (2, 3, 5)),
        ("--attr-post-ops=add:f32:per_ocic", "add_src", (2, 3, 1)),
        ("--attr-zero-points=dst:per_ocic", "dst_zp", (1, 3, 5)),
        ("--attr-zero-points=dst:per_oc", "dst_zp", (1, 1, 5)),
    ],
)
def test_masks_count_axes_from_the_left(one, options, name, shape):
    src, wei, extra = whole(2, 3, 4), whole(2, 4, 5), whole(*shape)
    close(evaluate(one(f"{options} 2x3x4:2x4x5"), src=src, wei=wei, **{name: extra}), src @ wei + extra)


@pytest.mark.parametrize(
    ("strides", "expected"),
    [
        ("17x1:9x1:11x1", {"src": {"m": 17, "k": 1}, "wei": {"k": 9, "n": 1}, "dst": {"m": 11, "n": 1}}),
        ("2x10::1x7", {"src": {"m": 2, "k": 10}, "wei": {"k": 8, "n": 1}, "dst": {"m": 1, "n": 7}}),
    ],
)
def test_strides_are_kept(one, strides, expected):
    problem = one(f"--strides={strides} 5x16:16x8")
    assert expected == {
        name: {dim: stride(problem.sizes) for dim, stride in zip(tensor.dims, tensor.strides, strict=True)}
        for name, tensor in problem.program.tensors.items()
    }


def test_the_order_of_operations(one):
    problem = one(
        "--dt=u8:s8:f32 --bia-dt=f32 --attr-scales=src:common:0.25+wei:per_oc+dst:common:0.5 "
        "--attr-zero-points=src:common:-5+wei:common:2+dst:common:7 --attr-post-ops=sum:1.5:2+relu+sum 3x4:4x5"
    )
    src, wei, bias, old, scale = whole(3, 4, low=0), whole(4, 5), whole(1, 5), whole(3, 5), whole(1, 5, low=1)
    x = (0.25 * (src + 5)) @ (scale * (wei - 2)) + bias
    expected = (np.maximum(x + 1.5 * (old - 2), 0) + old) / 0.5 + 7
    close(evaluate(problem, src=src, wei=wei, bias=bias, dst=old, wei_scale=scale), expected)


def test_groups_of_different_sizes_nest(one):
    problem = one(
        "--dt=s8:s4:f32 --wtag=ba --attr-scales=src:per_ocic:f16:1x8+wei:per_ocic:f16:4x2 "
        "--attr-zero-points=wei:per_ocic:s4:2x1 3x16:16x6"
    )
    src, wei, tables = whole(3, 16), whole(16, 6), {"src_scale": whole(3, 2), "wei_scale": whole(4, 3)}
    zero_point = whole(8, 6)
    weights = (wei - zero_point.repeat(2, 0)) * tables["wei_scale"].repeat(4, 0).repeat(2, 1)
    expected = (src * tables["src_scale"].repeat(8, 1)) @ weights
    close(evaluate(problem, src=src, wei=wei.T, wei_zp=zero_point, **tables), expected)


@pytest.mark.parametrize(("policy", "shape"), [("per_oc", (1, 4)), ("1", (3, 1)), ("per_tensor", (3, 4))])
def test_a_src_scale_follows_src_axes(one, policy, shape):
    src, wei, scale = whole(3, 4), whole(4, 5), whole(*shape)
    close(evaluate(one(f"--attr-scales=src:{policy} 3x4:4x5"), src=src, wei=wei, src_scale=scale), (src * scale) @ wei)


def test_the_old_output_scale_multiplies_before_the_post_ops(one):
    problem = one("--bia_dt=f32 --attr-oscale=common:2 --attr-post-ops=linear:1:1 1x1:1x1")
    close(evaluate(problem, src=[[3]], wei=[[5]], bias=[[1]]), [[33]])


def logistic(x):
    return 1 / (1 + np.exp(-x))


ELTWISE = {
    "relu": lambda x: np.maximum(x, 0),
    "relu_dst:0.25": lambda x: np.where(x > 0, x, x / 4),
    "elu": lambda x: np.maximum(x, 0),
    "eltwise_elu_use_dst_for_bwd:2": lambda x: np.where(x > 0, x, 2 * np.expm1(x)),
    "linear": lambda x: 0 * x,
    "linear:3": lambda x: 3 * x,
    "clip_v2:-1:2": lambda x: np.clip(x, -1, 2),
    "pow:3:2": lambda x: 3 * x**2,
    "abs+sqrt": lambda x: np.sqrt(abs(x)),
    "square+log": lambda x: np.log(x * x),
    "exp+tanh": lambda x: np.tanh(np.exp(x)),
    "round": lambda x: np.array([[-2.0, -0.0, 0.0, 2.0, 3.0]]),
    "logistic:1": logistic,
    "swish": lambda x: x / 2,
    "swish:2": lambda x: x * logistic(2 * x),
    "srelu:2": lambda x: np.log1p(np.exp(2 * x)) / 2,
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "hardsigmoid:0.25:0.5": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "hardswish:0.25:0.5": lambda x: x * np.clip(x / 4 + 0.5, 0, 1),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "brelu:2": lambda x: np.clip(x, 0, 2),
    "logsigmoid": lambda x: np.log(logistic(x)),
}
X = np.array([[-2.5, -0.5, 0.25, 1.5, 3]])


@pytest.mark.parametrize("chain", ELTWISE)
def test_eltwise(one, chain):
    close(evaluate(one(f"--attr-post-ops={chain} 1x1:1x5"), src=[[1]], wei=X), ELTWISE[chain](X))


BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum, "min": np.minimum}
BINARY |= {"ge": np.greater_equal, "gt": np.greater, "le": np.less_equal, "lt": np.less, "eq": np.equal}
BINARY |= {"ne": np.not_equal}


@pytest.mark.parametrize("name", BINARY)
def test_binary_has_x_on_the_left_and_passes_nan_on(one, name):
    y = np.array([[1, -0.5, -2, np.nan, 4]])
    actual = evaluate(one(f"--attr-post-ops={name}:f32:2 1x1:1x5"), src=[[1]], wei=X, **{f"{name}_src": y})
    close(actual, np.where(np.isnan(y), y, BINARY[name](X, y)))


def test_select_and_prelu(one):
    src, wei, other, condition = whole(2, 3, 4), whole(2, 4, 5), whole(1, 1, 5), whole(2, 3, 5, low=0, high=2)
    slope = whole(2, 3, 5)
    problem = one("--attr-post-ops=select:f32.4+prelu:per_tensor 2x3x4:2x4x5")
    x = np.where(condition, src @ wei, other)
    actual = evaluate(problem, src=src, wei=wei, select_src=other, condition=condition, slope=slope.transpose(0, 2, 1))
    close(actual, np.where(x > 0, x, slope * x))


@pytest.mark.parametrize(
    ("line", "src", "wei", "old", "expected"),
    [
        ("--dt=u8:s8:s32 1x521:521x1", 255, 127, None, 16872585),
        ("--dt=s8:s8:s8 --attr-scales=dst:common:2 1x4:4x1", 5, 10, None, 100),
        ("--dt=s8:s8:f32 --attr-post-ops=square 1x64:64x1", 64, 64, None, 2.0**36),
        ("--dt=u8:s8:s8 --attr-post-ops=sum:0.5:0:u8 1x1:1x1", 0, 0, -56, 100),
    ],
)
def test_integers(one, line, src, wei, old, expected):
    problem = one(line)
    k, previous = problem.sizes["k"], {} if old is None else {"dst": [[old]]}
    assert evaluate(problem, src=np.full((1, k), src), wei=np.full((k, 1), wei), **previous) == expected


GROUPED = "--attr-scales=wei:per_ocic:f16:32x1"


@pytest.mark.parametrize(
    ("options", "product", "modes"),
    [
        ("--dt=f32", "matmul(src, wei)", set()),
        ("--dt=f32 --attr-fpmath=bf16", "matmul(src, wei)", {"tf32"}),
        ("--dt=u8:s8:s8 --attr-zero-points=src:common:3", "matmul(f16(src - src_zp), wei)", set()),
        ("--dt=u8:s8:s8 --attr-zero-points=src:common:3000", "matmul(src - src_zp, wei)", set()),
        ("--dt=s8 --attr-zero-points=src:common:3 --attr-fpmath=bf16:true", "matmul(f16(src - src_zp), wei)", set()),
        ("--dt=u8:s8:s32 --attr-zero-points=src:common:3", "matmul(src - src_zp, wei)", set()),
        ("--dt=u8:u4:s32 --attr-zero-points=wei:per_oc:s4", "matmul(src, s8(wei - wei_zp))", set()),
        ("--dt=f16 --attr-fpmath=tf32", "matmul(src, wei)", set()),
        (f"--dt=f16:s4:f16 {GROUPED} --attr-fpmath=f16:true", "matmul(src, f16(wei * wei_scale))", set()),
        (f"--dt=f16:s4:f16 {GROUPED} --attr-fpmath=f16", "matmul(src, wei * wei_scale)", set()),
        (f"--dt=f16:s4:f16 {GROUPED} --attr-fpmath=strict:true", "matmul(src, wei * wei_scale)", set()),
    ],
)
def test_what_a_product_multiplies(one, options, product, modes):
    program = one(f"{options} 2x64:64x4").program
    assert f"= {product}\n" in print_kernels([program.kernel])
    assert program.math == modes


@pytest.mark.parametrize(
    "line",
    [
        "--dt=f16 --bia-dt=f16 --bia_mask=3 --strides=17x1:9x1:11x1 5x16:16x8",
        "--dt=u8:s8:s8 --attr-scales=src:common:0.25:bf16+dst:per_oc --attr-zero-points=src:per_oc+dst:common:-129 "
        "--attr-post-ops=sum:0.5:3:u8+ge:f32:1 5x30:30x7",
        f"--dt=bf16:u4:bf16 {GROUPED} --attr-zero-points=wei:per_ocic:s4:32x1 --attr-fpmath=bf16:true 3x6x96:1x96x24",
    ],
)
def test_imported_kernels_run(device, tmp_path, line):
    (tmp_path / "sample").write_text(line)
    assert check(device, print_kernels(import_file(tmp_path / "sample").kernels), edges=False)


@pytest.mark.parametrize("rule", ["mx:e8m0", "dynamic_fp:f8_e4m3"])
def test_block_scaled_fp4_with_computed_scales(one, device, rule):
    given = "src:per_tensor:e8m0:1x32+wei:per_tensor:e8m0:32x1"
    problem = one(f"--dt=f4_e2m1:f4_e2m1:f8_e4m3 --attr-scales={given}+dst:{rule}:1x16 4x64:64x32")
    src, wei, scales = whole(4, 64), whole(64, 32), (2 ** whole(4, 2, low=-1, high=2), 2 ** whole(2, 32, low=0, high=2))
    blocks = ((src * scales[0].repeat(32, 1)) @ (wei * scales[1].repeat(32, 0))).reshape(4, 2, 16)
    largest = np.abs(blocks).max(2, keepdims=True)
    scale = 2 ** (np.floor(np.log2(largest)) - 8) if "mx" in rule else np.maximum(largest / 448, 0.125)
    scale = scale if "mx" in rule else scale.astype(float8_e4m3fn).astype(float)
    expected = np.clip(blocks * (1 / scale), -448, 448).astype(float8_e4m3fn).astype(float).reshape(4, 32)
    close(evaluate(problem, src=src, wei=wei, src_scale=scales[0], wei_scale=scales[1]), expected)
    check(device, print_kernels([problem.program.kernel]), edges=False)
