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
    with pytest.warns(UserWarning, match="1 reorder"):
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
