import pytest
from support import check, choices

from kgen.errors import Unsupported
from kgen.normal.stages import stages_of
from kgen.sources import load_text


def gemm(*statements, size="m=70, n=72, k=40"):
    return f"kernel staged {{ a: f16[m, k]; b: f16[k, n]; {'; '.join(statements)}; size {size} }}"


STATISTICS = (
    "let v = matmul(a, b)",
    "out c: f16[m, n] = v",
    "out mu: f32[m] = mean(v over n)",
    "out sq: f32[m] = mean(v * v over n)",
)
KERNELS = {
    "statistics": gemm(*STATISTICS),
    "softmax": gemm("out y: f16[m, n] = softmax(matmul(a, b) * 0.125 over n)"),
    "rows_and_columns": gemm(
        "out c: f16[m, n] = matmul(a, b)", "out rows: f32[m] = amax(c over n)", "out columns: f32[n] = sum(c over m)"
    ),
    "norm_first": gemm("out y: f16[m, n] = matmul(f16(a * rsqrt(mean(a * a over k) + 1e-6)), b)"),
    "statistic_in_the_epilogue": gemm("out y: f32[m, n] = matmul(a, b) - 3 * sum(b over k)"),
    "convolution": """kernel staged {
        x: f16[n, h, c]; f: f16[k, r, c]
        let v = conv(x, f to p)
        out y: f16[n, p, k] = v
        out mu: f32[k] = mean(v over n, p)
        size n=3, h=20, c=8, k=24, r=3, pad=1
    }""",
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_product_with_reductions_is_right(device, name):
    check(device, KERNELS[name], edges=name == "statistics")


def test_knobs_bind_the_product(device):
    (choice,) = check(device, gemm(*STATISTICS, "schedule engine=wgmma, tile=64x64x64, stages=3"), edges=False)
    assert "tile=64x64x64" in choice.schedule
    assert choice.plan.launches[0].entry == "kgen_wgmma"


FUSED = {
    "statistics": gemm(*STATISTICS, "schedule fuse=yes, tile=128x64x64"),
    "layer_norm_of_a_biased_batch": """kernel staged {
        a: bf16[g, m, k]; b: bf16[g, n, k]; bias: f32[n]
        out c: f32[g, m, n] = matmul(a, b) + bias
        out y: bf16[g, m, n] = c * rsqrt(sum(c * c over n) + 1)
        size g=2, m=70, n=100, k=40
        schedule fuse=yes, tile=128x32x64, consumers=1
    }""",
}


@pytest.mark.parametrize("name", FUSED)
def test_sums_along_rows_fuse_into_the_epilogue(device, name):
    (choice,) = check(device, FUSED[name])
    assert choice.instance.name.startswith("fused_wgmma")


def test_a_large_gemm_fuses_its_statistics_unasked():
    ((problem, choice),) = choices(gemm(*STATISTICS, size="m=4096, n=1024, k=1024"))
    assert choice.plan.workspace_bytes(problem.sizes) <= 4096 * 1024 // 8


@pytest.mark.parametrize("statistic", ["f32[n] = sum(v over m)", "f32[m] = amax(v over n)"])
def test_other_statistics_refuse_to_fuse(statistic):
    with pytest.raises(Unsupported, match="fuses"):
        choices(gemm(*STATISTICS[:2], f"out r: {statistic}", "schedule engine=wgmma, fuse=yes"))


@pytest.mark.parametrize(
    ("name", "temporaries", "stages"),
    [("statistics", ["f32"], 2), ("rows_and_columns", [], 2), ("norm_first", ["f16"], 2)],
)
def test_as_little_as_possible_goes_through_the_workspace(name, temporaries, stages):
    cut = stages_of(load_text(KERNELS[name]).programs[0])
    assert [tensor.dtype.name for tensor in cut.temporaries] == temporaries
    assert len(cut.programs) == stages


def test_an_overwritten_output_is_not_read_as_old():
    text = gemm("let v = matmul(a, b)", "out c: f32[m, n] = v", "out r: f32[m] = sum(v * v + v * old(c) over n)")
    with pytest.raises(Unsupported, match=r"old\(c\)"):
        choices(text)


@pytest.mark.parametrize(("dtype", "compute"), [("f16", "f16"), ("f32", "bf16"), ("f64", "f32"), ("f64", "f64")])
def test_six_interleaved_dimensions_in_each_group(device, dtype, compute):
    def weave(first, second):
        return ", ".join(f"{first}{i}, {second}{i}" for i in range(6))

    size = ", ".join(f"{group}{i}={3 if i == 5 else 2}" for group in "mnk" for i in range(6))
    text = f"""kernel woven {{
        a: {dtype}[{weave("m", "k")}]; b: {dtype}[{weave("k", "n")}]
        out e: {dtype}[{weave("m", "n")}] = matmul({compute}(a), {compute}(b))
        size {size}
    }}"""
    check(device, text, edges=False)
