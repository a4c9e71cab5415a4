"""The file language of benchdnn: tokens, sticky options, lists and includes."""

import re

import pytest
from importing import load, summary
from support import ROOT

import kgen
from kgen.importers.writing import write_specs
from kgen.partition.search import choose
from kgen.sources import import_file, load_paths
from kgen.tables.targets import target_named


def names(library):
    return [problem.name.removeprefix("sample_") for problem in library.problems]


def test_options_stick_until_replaced_emptied_or_reset(tmp_path):
    text = "--dt=f16 --wtag=ba 1x2:2x3 4x2:2x3\n--dt=bf16 5x2:2x3 --wtag= 6x2:2x3 --reset 7x2:2x3"
    assert names(load(tmp_path, text)) == [
        "bf16_ab_ab[m=6,n=3,k=2]",
        "bf16_ab_ba[m=5,n=3,k=2]",
        "f16_ab_ba[m=1,n=3,k=2]",
        "f16_ab_ba[m=4,n=3,k=2]",
        "f32_ab_ab[m=7,n=3,k=2]",
    ]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--dt=f32,f16 --stag=ab,ba --attr-post-ops=,relu,tanh", 12),
        ("--bia-dt=undef,f32 --bia_mask=0,1,2", 4),
        ("--bia_mask=0,1,2", 1),
        ("--dt=f32, \\\n # a comment\n bf16", 2),
        ("--dt=f32,\\\n  bf16,\\\nf16", 3),
        ("./benchdnn --matmul \\\n  --dt=f32,f16 \\\n  --stag=ab,ba \\\n", 4),
        ("./benchdnn --matmul --dt=f32,\\\n # a comment\n\n bf16 \\\n", 2),
        ("--strides=3x1:4x1:4x1, \\\n 4x1:4x1:4x1", 2),
        ("--skip-impl=ref,x64 --mode=P -v3 --engine=gpu", 1),
        ("./benchdnn --matmul --dt=f32,f16,bf16 --match=dt=b?f16", 2),
        ("--match=nothing --reset", 1),
    ],
)
def test_lists_multiply(tmp_path, options, count):
    assert len(load(tmp_path, f"{options} 2x3:3x4").problems) == count


def test_names_give_repeats_and_comments(tmp_path):
    library = load(tmp_path, '2x3:3x4_n"Bert:MM_n1x#*48" 2x3:3x4:2x4n"*96" 2x3:3x4nplain # 9x9:9x9')
    assert [problem.repeat for problem in library.problems] == [48, 96, 1]
    assert [size.comment for size in library.programs[0].kernel.sizes] == ["Bert:MM_n1x#", "", "plain"]
    assert [name.partition("]")[2] for name in names(library)] == ["", "#2", "#3"]


def test_match_sees_the_name(tmp_path):
    assert names(load(tmp_path, '--match=.*BERT.* 1x1:1x1n"BERT" 2x2:2x2n"GPT"')) == ["f32_ab_ab[m=1,n=1,k=1]"]


def test_state_flows_into_an_include_and_back_out(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/inner").write_text("1x1:1x1 --batch=last")
    (tmp_path / "sub/last").write_text("--dt=bf16")
    library = load(tmp_path, "--dt=f16 --batch=sub/inner\n2x2:2x2")
    assert names(library) == ["bf16_ab_ab[m=2,n=2,k=2]", "f16_ab_ab[m=1,n=1,k=1]"]
    assert [(p.at.file.rpartition("/")[2], p.at.line) for p in library.problems] == [("sample.txt", 2), ("inner", 1)]


CLEAN = '--dt=f16 --wtag=ba\n--attr-post-ops=relu+add:f32:per_oc\n8x16:16x4n"é*3"\n'


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        "# Größen\n\n" + CLEAN.replace(" ", "\t\u00a0").replace("\n", "  \n\n"),
        CLEAN.upper(),
        ("# Größen\n" + CLEAN).encode("cp1252"),
    ],
)
def test_ordinary_variants_read_alike(tmp_path, variant):
    assert summary(load(tmp_path, variant)) == summary(load(tmp_path, CLEAN))


def test_old_syntax_reads_as_current(tmp_path):
    old = (
        "--cfg=u8s8f32 --bia_dt=f32 --attr-scales=dst:common:0.5*+wei:per_oc:2* --attr-post-ops=eltwise_linear:2:1:1.0"
    )
    new = "--dt=u8:s8:f32 --bia-dt=f32 --attr-scales=wei:per_oc+dst:common:0.5 --attr-post-ops=linear:2:1"
    assert summary(load(tmp_path, f"{old} 2x3:3x4:2x4")) == summary(load(tmp_path, f"{new} 2x3:3x4"))


def test_an_eltwise_scale_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="no effect since oneDNN 3.0"):
        load(tmp_path, "--attr-post-ops=relu:0:0:2 2x3:3x4")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--wtag=BA16a64b", "blocked"),
        ("--attr-post-ops=add:f32:3:AB8a8b", "blocked"),
        ("--grouped=0:2:1+1", "need the shapes MxK:2xKxN"),
        ("--grouped=1:2:60+5", "the groups have 65 in all"),
        ("--encoding=csr+0.9::", "sparsity"),
        ("--attr-dropout=0.5:1", "dropout"),
        ("--attr-rounding-mode=dst:stochastic", "stochastic"),
        ("--dt=f4_e3m0", "fp4"),
        ("--dt=f16:u2:f16", "under 4 bits"),
        ("--attr-post-ops=mul_inplace:f32", "in-place"),
        ("--attr-scales=dst:mx", "block scaling"),
        ("--attr-acc-mode=f16", "accumulates"),
        ("--dt=f16:f16:s4", "cannot write"),
        ("--runtime_dims_masks=1:0", "neither a tag nor strides"),
        ("--stag=ab --wtag=ab --dtag=ab --runtime_dims_masks=2:0", "disagree"),
        ("--attr-scales=wei:per_ocic:f16:48x1", "do not divide"),
        ("--attr-post-ops=clip:2:1", "upper bound"),
    ],
)
def test_an_unsupported_problem_leaves_the_rest(tmp_path, options, reason):
    library = load(tmp_path, f"1x1:1x1\n{options} 2x64:64x4 2x64:64x4")
    assert len(library.problems) == 1
    assert [(item.at.line, reason in item.reason) for item in library.skipped] == [(2, True)] * 2
    assert len({item.name for item in library.skipped}) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--attr-postops=relu 1x1:1x1", "did you mean --attr-post-ops?"),
        ("-dt=f32 1x1:1x1", "did you mean --dt?"),
        ("--dt f32 1x1:1x1", "has no value"),
        ("--dt=f32, bf16 1x1:1x1", "'bf16' is neither a problem nor an option"),
        ("--dt=f32:f32 1x1:1x1", "has 2 types"),
        ("--dt=fp16 1x1:1x1", "did you mean f16?"),
        ("--cfg=u8s8q 1x1:1x1", "unknown configuration"),
        ("--conv mb1ic3", "conv driver"),
        ("2x3:4x5", "K=3 and wei has K=4"),
        ("2x2x3:3x5", "rank 3 and wei has rank 2"),
        ("2x2x3:3x3x5", "do not broadcast"),
        ("2x3:3x5:2x6", "dst must be 2x5"),
        ("2xx3:3x5", "a size cannot be ''"),
        ("--stag=abc 2x3:3x5", "does not fit src"),
        ("--stag=aa 2x3:3x5", "unknown tag"),
        ("--stag=ab --strides=3x1:: 2x3:3x5", "both strides and the tag"),
        ("--strides=3x1 2x3:3x5", "both colons"),
        ("--strides=6x3x1:: 2x3:3x5", "3 strides and rank 2"),
        ("--strides=::4x1 2x3:3x5", "two elements in one place"),
        ("--attr-scales=src:common:-1 1x1:1x1", "cannot be negative"),
        ("--attr-scales=src:per_dim_0 1x1:1x1", "unknown policy"),
        ("--attr-scales=wei:per_ocic:f16:32 1x1:1x1", "last two axes"),
        ("--attr-zero-points=src:common:0.5 1x1:1x1", "whole number"),
        ("--attr-post-ops=gelu_tan 1x1:1x1", "did you mean gelu_tanh?"),
        ("--attr-post-ops=add 1x1:1x1", "needs its operand's type"),
        ("--attr-post-ops=linear:1e+3 1x1:1x1", "alpha cannot be '1e'"),
        ("--attr-post-ops=linear:1:2:3:4 1x1:1x1", "too many fields"),
        ("--grouped=0:3:1+1 2x3:3x3x5", "3 groups and 2 sizes"),
        ("--grouped=0:3:even 2x3:3x3x5", "unknown profile"),
        ("--match=( 1x1:1x1", "not a regular expression"),
        ("--batch=absent", "cannot find the batch file"),
        ("--batch=sample.txt", "includes itself"),
    ],
)
def test_errors_name_the_place_and_the_cause(tmp_path, line, message):
    with pytest.raises(kgen.Error, match=rf"(?s)sample.txt:2:\d+: .*{re.escape(message)}"):
        load(tmp_path, f"--reset\n{line}")


def test_the_shapes_of_a_grouped_matmul_need_its_groups(tmp_path):
    (skipped,) = load(tmp_path, "32x64:4x64x32").skipped
    assert "needs --grouped" in skipped.reason


def test_groups_become_ends(tmp_path):
    groups = "0:4:5+0+2+1:5,0:4:balanced.7,0:4:hot,0:4:hot.100"
    library = load(tmp_path, f"--grouped={groups} 8x6:4x6x3 --grouped=0:4:decode 2x6:4x6x3 --grouped=1:2:2+4 8x6:6x3")
    ends = {problem.contents["ends"] for problem in library.problems}
    assert ends == {(5, 5, 7, 8), (2, 4, 6, 8), (4, 5, 6, 8), (8, 8, 8, 8), (0, 1, 1, 2), (2, 6)}


@pytest.mark.parametrize(
    "text", ["2x3:3x4 --dt=f16 --wtag=ba", "benchdnn 2x3:3x4 --dt=f16 --wtag=ba\nbenchdnn 1x1:1x1"]
)
def test_options_after_the_last_problem_are_named(tmp_path, text):
    with pytest.warns(UserWarning, match=r":1:\d+: --dt=f16 --wtag=ba does nothing"):
        assert names(load(tmp_path, text))[0] == "f32_ab_ab[m=2,n=4,k=3]"


@pytest.mark.filterwarnings("error")
def test_a_file_may_end_by_clearing_its_options(tmp_path):
    assert len(load(tmp_path, '--dt=f16 2x3:3x4n"benchdnn"\n--dt= --mode=P --reset').problems) == 1


@pytest.mark.filterwarnings("error")
def test_each_command_of_a_script_starts_from_the_defaults(tmp_path):
    script = """#!/bin/sh
cd tests/benchdnn
make -j8 benchdnn
./benchdnn --matmul --dt=f16 --attr-post-ops="relu" 1x2:2x3 | tee log
$BENCH --mode=P --matmul 4x2:2x3 && ./benchdnn --matmul '--dt=bf16' 5x2:2x3
echo done"""
    expected = ["bf16_ab_ab[m=5,n=3,k=2]", "f16_ab_ab_relu[m=1,n=3,k=2]", "f32_ab_ab[m=4,n=3,k=2]"]
    assert names(load(tmp_path, script)) == expected


OUTPUT = """create: --matmul --dt=f16:f16:f16 1x2:2x3
run: --matmul --dt=f16:f16:f16 1x2:2x3
[   0][DST][0:0] exp_f32: 1 exp: 1 got: 2 diff: 1 rdiff: 1
0:FAILED (errors:1 total:3) (5 ms) __REPRO: --impl=jit:gemm --matmul --dt=f16:f16:f16 1x2:2x3
1:SKIPPED (Data type not supported) (0 ms) __REPRO: --matmul 1x2:2x3
Output template: perf,%engine%,%impl%,%name%,%prb%,%Gops%,%-time%
perf,cpu,jit:gemm,,--mode=P --matmul --skip-impl=ref,x64 --dt=bf16 1x2:2x3,1.2e-08,0.001
===========================================================
= Failed cases summary (--summary=no-failures to disable) =
0:FAILED (errors:1 total:3) (5 ms) __REPRO: --impl=jit:gemm --matmul --dt=f16:f16:f16 1x2:2x3
tests:2 passed:0 skipped:1 mistrusted:0 unimplemented:0 invalid_arguments:0 failed:1 listed:0
"""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("command", ["", "$ ./benchdnn --matmul --dt=f16,f32,bf16 1x2:2x3\n"])
def test_benchdnns_output_gives_each_problem_once(tmp_path, command):
    assert summary(load(tmp_path, command + OUTPUT)) == summary(load(tmp_path, "--dt=f16,f32,bf16 1x2:2x3"))


def test_one_run_reports_each_bad_line(tmp_path):
    with pytest.raises(kgen.Error, match=r"(?s):1:1: .*:2:1: .*:3:1: "):
        load(tmp_path, "--dt=f17\n--stag=q\n2x3:4x5")


def test_the_onednn_specs_are_the_seed(shared, tmp_path):
    seed = shared / "seeds/matmul.benchdnn.txt"
    (written,) = write_specs(import_file(seed), seed, tmp_path)
    assert written.read_text() == (ROOT / "specs/onednn" / written.name).read_text()


def test_the_onednn_specs_hold_every_problem():
    problems = load_paths([ROOT / "specs/onednn"]).problems
    assert (len(problems), sum(problem.repeat for problem in problems)) == (338, 1949)
    assert sum("bias" in problem.program.tensors for problem in problems) == 91
    assert sum("tf32" in problem.program.math for problem in problems) == 19
    assert sum(problem.scalars.get("dst_scale") == 0.5 for problem in problems) == 4


def test_upstream_files_expand_to_their_counts_and_lower(shared):
    folder, target = shared / "inputs/benchdnn", target_named("sm_90a")
    counts = re.findall(r"(?m)^(\w+) +\d+ +(\d+) ", (folder / "SOURCES.txt").read_text())
    assert len(counts) == 10
    for name, count in counts:
        library = load_paths([folder / name])
        assert len(library.problems) + len(library.skipped) == int(count), name
        assert all("blocked" in item.reason for item in library.skipped), name
        for problem in library.problems[:: 1 + len(library.problems) // 8]:
            assert choose(problem.program, problem.sizes, target, {}, tuned=False).plan
