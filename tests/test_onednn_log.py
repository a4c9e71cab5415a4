import pytest
from importing import load, summary

import kgen

TENSORS = "src:f16::blocked:ab::f0 wei:f16::blocked:ba::f0 bia:f16::blocked:ab::f0_mask2 dst:f16::blocked:ab::f0"
OLD_TENSORS = "src_f16::blocked:ab:f0 wei_f16::blocked:ba:f0 bia_f16::blocked:ab:f0_mask2 dst_f16::blocked:ab:f0"
BATCH = "--dt=f16 --wtag=ba --bia-dt=f16 --attr-post-ops=relu 64x32:32x16"


def line(tensors=TENSORS, attributes="attr-post-ops:eltwise_relu", problem="64x32:32x16", start="v1,primitive,exec"):
    return f"onednn_verbose,{start},gpu:0,matmul,jit:gemm:any,undef,{tensors},{attributes},,{problem},0.021\n"


@pytest.mark.parametrize(
    ("logged", "batch"),
    [
        (line(), BATCH),
        *((line().replace(",", separator), BATCH) for separator in (";", "\t", ", ")),
        ('"' + line().strip().replace(",", '","') + '"', BATCH),
        ("[worker 3] " + line(start="v1,1693533460193.346924,primitive,exec").replace("\n", "\r\n"), BATCH),
        (
            line(OLD_TENSORS, "attr-post-ops:eltwise_relu ", "64x32:32x16:64x16", "exec").replace("onednn", "dnnl"),
            BATCH,
        ),
        (line(TENSORS.replace("::blocked:ba", ":ap:blocked:BA16a64b")), BATCH.replace("--wtag=ba", "")),
        (line(TENSORS.replace("ab::f0 wei", "ab:40x1:f0 wei")), f"--strides=40x1:: {BATCH}"),
        (line(attributes="attr-post-ops:eltwise_clip:-inf:1e+06"), BATCH.replace("relu", "clip:-inf:1e6")),
        (
            line(
                "src:f16::blocked:abc::f0 wei:u4::blocked:cab::f0 dst:f16::blocked:abc::f0",
                "attr-scratchpad:user attr-fpmath:f16:true attr-acc:relaxed attr-scales:src0:0:f32+wei:6:f16:16x1 "
                "attr-zero-points:wei:0:u8 attr-post-ops:binary_add:f16:4+sum",
                "8x1x32:1x32x16",
            ),
            "--dt=f16:u4:f16 --wtag=cab --attr-fpmath=f16:true --attr-scales=src:common+wei:per_ocic:f16:16x1 "
            "--attr-zero-points=wei:common:u8 --attr-post-ops=add:f16:4+sum 8x1x32:1x32x16",
        ),
    ],
)
def test_a_logged_call_is_its_batch_line(tmp_path, logged, batch):
    assert summary(load(tmp_path, logged)) == summary(load(tmp_path, batch))


@pytest.mark.parametrize(
    ("logged", "batch"),
    [
        ("attr-scales:src0:0:f32:host_scalar+wei:2:f32", "scales=src:common+wei:per_oc"),
        ("attr-zero-points:dst:0:s32:host_scalar", "zero-points=dst:common"),
        ("attr-post-ops:binary_select:f32:3:ba", "post-ops=select:f32.3.ba"),
        ("attr-post-ops:binary_select:f32:0", "post-ops=select:f32:per_tensor"),
        ("attr-post-ops:binary_add:f16:3:ab:48x1+sum", "post-ops=add:f16:3:any:48x1+sum"),
        ("attr-post-ops:binary_mul:f16:1:48x1", "post-ops=mul:f16:1:any:48x1"),
        ("attr-post-ops:eltwise_relu:0:0:2", "post-ops=relu+linear:2"),
        ("attr-oscale:0:nan ", "oscale=common"),
        ("post_ops:'sum:2;eltwise_relu;binary_add:f32:2;';", "post-ops=sum:2+relu+add:f32:per_oc"),
        ("post_ops:'eltwise_soft_relu;eltwise_gelu;';", "post-ops=soft_relu:1+gelu_tanh"),
        ("post_ops:'eltwise_hardswish:0:0:3;';", f"post-ops=hardswish:{1 / 6}:0.5+linear:3"),
        (
            "scratchpad_mode:user;oscale:0:0.5;zero_points:'src:0:3_dst:0:*';",
            "oscale=common:0.5 --attr-zero-points=src:common:3+dst:common",
        ),
    ],
)
def test_attributes_as_each_version_logs_them(tmp_path, logged, batch):
    expected = summary(load(tmp_path, f"{BATCH} ".replace("post-ops=relu", batch)))
    assert summary(load(tmp_path, line(attributes=logged))) == expected


def test_a_select_operand_may_have_gaps(tmp_path):
    (problem,) = load(tmp_path, line(attributes="attr-post-ops:binary_select:f32:3:ab:48x1")).problems
    assert (problem.sizes["select_src_m"], problem.program.tensors["condition"].dims) == (48, ("m", "n"))


def test_the_first_logs_give_sizes_by_letter(tmp_path):
    tensors = OLD_TENSORS.replace(":ab:", ":abc:").replace(":ba:", ":abc:")
    library = load(tmp_path, line(OLD_TENSORS, "", "m2n3k4") + line(tensors, "", "b5m2n3k4"))
    assert [dict(p.sizes) for p in library.problems] == [{"m": 2, "n": 3, "k": 4}, {"b": 5, "m": 2, "n": 3, "k": 4}]


@pytest.mark.parametrize(
    ("logged", "reason"),
    [
        (line(attributes="attr-scales:src0:3:e8m0:1x32:dynamic_mx"), "only the scales of dst"),
        (line(attributes="attr-post-ops:binary_add:f16:3:AB8a8b:48x1"), "blocked"),
        (line(problem="64x32:4x32x16"), "grouped"),
    ],
)
def test_an_unsupported_call_leaves_the_rest(tmp_path, logged, reason):
    library = load(tmp_path, line() + logged)
    assert (len(library.problems), [reason in item.reason for item in library.skipped]) == (1, [True])


def test_two_threads_may_print_on_one_line(tmp_path):
    assert [problem.repeat for problem in load(tmp_path, line().strip() + line()).problems] == [2]


@pytest.mark.parametrize("other", [line()[:40], line()[20:], line(start="v1,graph,exec").replace("matmul", "100002")])
def test_what_looks_like_a_call_is_named(tmp_path, other):
    with pytest.warns(UserWarning, match="sample.txt:2: .* left out"):
        assert len(load(tmp_path, line() + other).problems) == 1


def test_equal_calls_are_counted_among_other_lines(tmp_path):
    log = [
        "loading the model\n",
        "onednn_verbose,v1,info,oneDNN v3.9.0\n",
        line(start="v1,primitive,create:cache_miss"),
        line(),
        line(problem="1x32:32x16"),
        line().replace("0.021", "0.5"),
        line(attributes="attr-scratchpad:user attr-post-ops:eltwise_relu"),
        line().replace("matmul", "reorder"),
    ]
    with pytest.warns(UserWarning, match=":8: reorder is not a matmul"):
        problems = load(tmp_path, "".join(log)).problems
    assert [(problem.sizes["m"], problem.repeat, problem.at.line) for problem in problems] == [(64, 3, 4), (1, 1, 5)]


def test_a_scale_that_is_not_logged_is_left_to_the_caller(tmp_path):
    (program,) = load(tmp_path, line(attributes="attr-scales:dst:0:f32")).programs
    assert [(scalar.name, scalar.default) for scalar in program.scalars] == [("dst_scale", None)]


def test_unsupported_calls_are_counted_too(tmp_path):
    log = line(TENSORS.replace(":ba:", ":BA16a64b:")) * 2 + line(problem="*x32:32x16")
    first, second = load(tmp_path, log).skipped
    assert (first.repeat, "blocked" in first.reason, "run-time sizes" in second.reason) == (2, True, True)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (line() + line()[:-8], ":2:1: this line is cut short"),
        (line("src:f16"), ":1:1: cannot read this line's tensors"),
        (line(attributes="attr-novel:1"), ":1:1: unknown option --attr-novel"),
        ("onednn_verbose,v1,info,cpu\n", "executes no matmul"),
    ],
)
def test_errors(tmp_path, log, message):
    with pytest.raises(kgen.Error, match=message):
        load(tmp_path, log)
