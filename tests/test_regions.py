import pytest
from support import check, choices

from kgen.check.advice import advice
from kgen.check.validate import validate
from kgen.errors import Error, Unsupported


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


@pytest.mark.parametrize("statistic", ["f32[] = sum(v over m, n)", "f32[m, n] = softmax(v over n)"])
def test_what_no_tile_can_fold_refuses_to_fuse(statistic):
    text = gemm(*STATISTICS[:2], f"out r: {statistic}", "schedule engine=wgmma, fuse=yes", size="m=70, n=520, k=40")
    with pytest.raises(Unsupported, match="fuses"):
        choices(text)


def temporaries(choice):
    stored = (tensor for part in choice.parts for tensor in part.region.program.outputs)
    return [tensor.dtype.name for tensor in stored if tensor.name in dict(choice.places)]


@pytest.mark.parametrize(
    ("name", "dtypes", "regions"), [("statistics", ["f32"], 2), ("rows_and_columns", [], 3), ("norm_first", ["f16"], 2)]
)
def test_as_little_as_possible_goes_through_the_workspace(name, dtypes, regions):
    ((_, choice),) = choices(KERNELS[name], "sm_80")
    assert (temporaries(choice), len(choice.parts)) == (dtypes, regions)


def test_an_output_is_copied_if_it_would_be_overwritten_before_it_is_read(device):
    text = gemm("let v = matmul(a, b)", "out c: f32[m, n] = v", "out r: f32[m] = sum(v * v + v * old(c) over n)")
    (choice,) = check(device, text, edges=False)
    assert choice.parts[0].region.program.loaded == {"c"}


CHAIN = """kernel chain {
    x: f16[m, k]; w: f16[n, k]
    let h1 = f16(relu(matmul(x, w over k)))[n to k]
    let h2 = f16(relu(matmul(h1, w over k)))[n to k]
    let h3 = f16(relu(matmul(h2, w over k)))[n to k]
    let h4 = f16(relu(matmul(h3, w over k)))[n to k]
    out y: f16[m, n] = relu(matmul(h4, w over k))
    size m=4096, k=1024
}"""


def test_the_workspace_is_packed_by_lifetime_and_equal_regions_share_an_instance():
    ((problem, choice),) = choices(CHAIN)
    assert (len(choice.plan.launches), len(choice.instances)) == (5, 1)
    assert choice.workspace_bytes(problem.sizes) == 2 * 4096 * 1024 * 2


def test_a_region_has_the_instance_that_it_would_have_alone():
    ((_, alone),) = choices(
        "kernel k { x: f16[m, k]; w: f16[n, k]; out y: f16[m, n] = relu(matmul(x, w)); size m=4096, n=1024, k=1024 }"
    )
    assert choices(CHAIN)[0][1].instances == alone.instances


def test_a_renamed_value_is_read_as_it_would_be_under_its_own_names():
    def instances(renaming):
        return choices(f"""kernel k {{
            x: f16[b, i, k]; w: f16[n, k]; let h = f16(softmax(x over k))
            out y: f16[b, {renaming[-1]}, n] = matmul(h[{renaming}], w); size b=32, i=100, n=512, k=512
        }}""")[0][1].instances

    assert instances("i to j") == instances("i to i")


@pytest.mark.parametrize(("knob", "bound"), [("tile=64x64x64", "contraction"), ("queries=shared", "attention")])
def test_a_schedule_line_binds_the_products_that_have_its_knobs(knob, bound):
    ((_, choice),) = choices(f"""kernel k {{
        x: f16[i, c]; w: f16[d, c]; let q = f16(matmul(x, w over c))
        out y: f16[i, d] = matmul(f16(softmax(matmul(q, q[i to j] over d) over j)), q[i to j] over j)
        size i=8192, c=64, d=64; schedule {knob}
    }}""")
    assert [part.region.shape for part in choice.parts] == ["contraction", "attention"]
    assert [knob in part.schedule for part in choice.parts if part.region.shape == bound] == [True]


BLOCK = """kernel residual_block {
    x: f16[n, h, w, c]; f1: f16[k, r, s, c]; f2: f16[o, r, s, k]
    let a = f16(relu(conv(x, f1, pad=1 over r, s, c to p, q)))
    out y: f16[n, u, v, o] = relu(conv(a, f2, pad=1) + x[h to u, w to v, c to o])
    size n=2, h=6, w=7, c=8, k=16, o=8, r=3, s=3
}"""
ONCE_REFUSED = {
    "residual_block": BLOCK,
    "an_output_beside_the_product": gemm("out y: f16[m, n] = matmul(a, b)", "out z: f16[m, k] = a * 2"),
    "an_output_with_the_summed_dimension": gemm("out y: f32[m, n, k] = matmul(a, b over k) * a", size="m=5, n=6, k=7"),
    "a_sum_over_a_gradient": """kernel k {
        dy: f16[n, q, k]; f: f16[k, s, c]
        out y: f32[c] = sum(conv_bwd_data(dy, f to w) over n, w)
        size n=2, w=9, s=3, k=8, c=4
    }""",
    "a_shortcut_by_position": """kernel k {
        x: f16[n, h, w, c]; f: f16[k, r, s, c]
        out y: f16[n, u, v, k] = conv(x, f) + x[n, u, v, k]
        size n=2, h=5, w=6, c=8, r=3, s=3, pad=1
    }""",
}


@pytest.mark.parametrize("name", ONCE_REFUSED)
def test_any_graph_is_a_kernel(device, name):
    check(device, ONCE_REFUSED[name], edges=False)


def test_sizes_that_a_renaming_ties_must_agree():
    with pytest.raises(Error, match="u works out as 2, and must be 6"):
        choices(BLOCK.replace("pad=1", "pad=0"))


@pytest.mark.parametrize(
    ("operand", "dtype"),
    [
        ("relu(x)", "bf16"),
        ("-x", "bf16"),
        ("clamp(x, -6, 0.5)", "bf16"),
        ("x * (x > 0.1)", "bf16"),
        ("where(x > 0, q - 8, x)", "bf16"),
        ("clamp(x, 0, 0.1)", "f32"),
        ("x * 3", "f32"),
        ("q * 64 + (x > 0)", "f32"),
    ],
)
def test_an_operand_runs_in_the_narrowest_type_that_holds_it(operand, dtype):
    inputs = "x: bf16[m, k]; w: bf16[n, k]" + "; q: u4[m, k]" * ("q" in operand)
    ((_, choice),) = choices(f"kernel k {{ {inputs}; out y: f32[m, n] = matmul({operand}, w) }}", "sm_80")
    assert f"_{dtype}_" in choice.instance.name


@pytest.mark.parametrize(("cast", "advised"), [("", True), ("bf16", False)])
def test_a_missing_cast_is_named(cast, advised):
    ((problem, choice),) = choices(f"""kernel k {{
        x: bf16[m, k]; w: bf16[n, k]; s: bf16[k]
        let scaled = x * s
        out y: bf16[m, n] = matmul({cast}(scaled), w)
        size m=4096, n=4096, k=4096
    }}""")
    assert ["write bf16(scaled)" in text for text in advice(problem.program, problem.sizes, choice)] == [True] * advised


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


_SCALED = "let v = x * rsqrt(mean(x * x over c) + 1e-5)"
_NORMED = "let v = (x - mean(x over c)) * rsqrt(var(x over c) + 1e-5)"


@pytest.mark.parametrize("work", ["let v = x", "let v = tanh(x)", _SCALED, _NORMED])
@pytest.mark.parametrize("columns", [1024, 200])
def test_sums_down_the_columns_are_found_in_the_same_pass_as_the_rows(device, work, columns):
    outputs = "out dgain: bf16[c] = sum(v * g over t); out y: bf16[t, c] = v; out dbias: f32[c] = sum(g * x over t)"
    spec = f"kernel staged {{ x: bf16[t, c]; g: bf16[t, c]; {work}; {outputs}; size t=100000, c={columns} }}"
    ((problem, choice),) = choices(spec)
    assert [part.region.shape for part in choice.parts] == ["tallied"]
    for rows in (1, 9, 5000 if device.sm_count > 4 else 301):  # the last takes several turns
        validate(device, problem.program, choice, {**problem.sizes, "t": rows}, problem.scalars)


def test_an_operand_of_two_products_is_worked_out_once_unless_it_is_quantised():
    def regions(operand, declared):
        products = f"let d = bf16({operand}); out p: bf16[m, k] = matmul(d, w); out q: bf16[n, k] = matmul(d, x)"
        inputs = f"{declared}; w: bf16[n, k]; x: bf16[m, k]"
        ((_, choice),) = choices(f"kernel staged {{ {inputs}; {products}; size m=8192, n=4096, k=64 }}")
        return [part.region.shape for part in choice.parts]

    assert regions("g * gelu_erf(z)", "g: bf16[m, n]; z: bf16[m, n]") == ["map", "contraction", "contraction"]
    assert regions("g * scale", "g: s4[m, n]; scale: bf16[m]") == ["contraction", "contraction"]


def test_an_output_that_is_picked_from_is_not_worked_out_again(device):
    outputs = "out y: f32[t, v] = log_softmax(x over v); out loss: f32[] = sum(y[v=label] over t)"
    (choice,) = check(device, f"kernel staged {{ x: bf16[t, v]; label: s32[t]; {outputs}; size t=40, v=300 }}")
    assert len(choice.parts) == 2


@pytest.mark.parametrize("value", ["x", "softmax(old(y) over c)"])
def test_a_tally_needs_no_arithmetic_and_no_copy_of_what_its_rows_overwrite(device, value):
    summand = "x" if value == "x" else "old(y) + x"
    outputs = f"out y: f32[t, c] = {value}; out total: f32[c] = sum({summand} over t)"
    ((problem, choice),) = choices(f"kernel staged {{ x: f32[t, c]; {outputs}; size t=100000, c=256 }}")
    assert [part.region.shape for part in choice.parts] == ["tallied"]
    validate(device, problem.program, choice, {"t": 301, "c": 256}, {})
