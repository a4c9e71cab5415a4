import json

import pytest
from typer.testing import CliRunner

import kgen
from kgen.cli import application
from kgen.sources import load_paths

TABLE = "0\tTensor<[2,3]>, dims: [1, 0]\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(text, *options, name="ops.txt"):
        (tmp_path / name).write_text(text)
        arguments = ["import", name, "--out", "specs", *options]
        return CliRunner().invoke(application(), arguments, catch_exceptions=False)

    return command


def test_an_edited_spec_is_replaced_only_by_force(run, tmp_path):
    spec = tmp_path / "specs/ops.kgen"
    assert run("2x3:3x4").exit_code == run("5x3:3x4").exit_code == 0
    edited = spec.read_text().replace("m=5", "m=6")
    spec.write_text(edited)
    with pytest.raises(kgen.Error, match="--force"):
        run("7x3:3x4")
    assert spec.read_text() == edited
    run("7x3:3x4", "--force")
    assert "m=7" in spec.read_text()


def test_another_file_of_the_same_stem_does_not_replace_a_spec(run):
    run("2x3:3x4")
    with pytest.raises(kgen.Error, match=r"not imported from ops\.tsv"):
        run(TABLE, name="ops.tsv")


def test_the_specs_of_two_files_share_a_folder(run, tmp_path):
    run("2x3:3x4", name="a")
    run("2x3:3x4", name="b")
    assert len(load_paths([tmp_path / "specs"]).problems) == 2


def test_bad_input_writes_nothing(run, tmp_path):
    with pytest.raises(kgen.Error):
        run("2x3:3x4 2x3:4x4")
    assert not (tmp_path / "specs").exists()


def test_unsupported_problems_are_listed_and_the_rest_is_written(run, tmp_path):
    assert run("--wtag=ab,BA16a64b 2x3:3x4", "--json", "result.json").exit_code == 1
    problems = json.loads((tmp_path / "result.json").read_text())["problems"]
    assert [(item["source"], item.get("status")) for item in problems] == [
        ("ops.txt:1", None),
        ("ops.txt:1", "unsupported"),
    ]
    assert len(load_paths([tmp_path / "specs"]).problems) == 1


CONV = "MIOpenDriver conv -F 1"
CALL = (
    "onednn_verbose,exec,cpu,matmul,jit,undef,src:f32::blocked:ab::f0 wei:f32::blocked:ab::f0 dst:f32::blocked:ab::f0"
)
OBJECT = "1\t2\t3\ttensor_operation_instance/gpu/reduce/device_reduce_instance_blockwise_f32_f32_f32_max.cpp.o\tff"


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("2x3:3x4", "2x3:4x4"),
        ("2x3:3x4", "--strides=::1x1 2x3:3x4"),
        ("./benchdnn --matmul 2x3:3x4", "./benchdnn --conv mb1ic3"),
        ("./benchdnn --matmul 2x3:3x4", "./benchdnn --matmul --batch=absent"),
        ("./benchdnn --matmul 2x3:3x4", "./bench --matmul"),
        (CONV, f"{CONV} --novel 1"),
        (CONV, f"{CONV} -y 99"),
        (f"{CALL},,,2x3:3x4,0.1", CALL),
        (TABLE.strip(), "1\tTensor<[2,3]>, dims: [1, 1]"),
        (f"# ninja log v5\n{OBJECT}", OBJECT.replace("reduce/", "novel/")),
    ],
)
def test_an_unreadable_line_is_named_and_the_rest_is_offered(run, tmp_path, good, bad):
    text, number = f"{good}\n{bad}", good.count("\n") + 2
    with pytest.raises(kgen.Error, match=rf"(?s)ops.txt:{number}:.*kgen import ops.txt --out specs --skip-unreadable"):
        run(text)
    result = run(text, "--skip-unreadable")
    assert (result.exit_code, f"ops.txt:{number}: line {number}: " in result.output) == (1, True)
    rest = {spec: spec.read_text() for spec in (tmp_path / "specs").iterdir()}
    assert rest
    assert run(good).exit_code == 0
    assert rest == {spec: spec.read_text() for spec in (tmp_path / "specs").iterdir()}


def test_a_skipped_option_takes_its_problems_with_it(run, tmp_path):
    run("--dt=f17 1x1:1x1\n--dt=f16 2x2:2x2\n--wtga=ba 3x3:3x3\n--dt=f16 4x4:4x4\n--reset 5x5:5x5", "--skip-unreadable")
    assert [problem.sizes["m"] for problem in load_paths([tmp_path / "specs"]).problems] == [2, 5]


def test_skipping_every_line_is_an_error_that_names_them(run):
    with pytest.raises(kgen.Error, match=r"(?s)ops.txt:1:.*--novel.*holds no convolution"):
        run(f"{CONV} --novel 1", "--skip-unreadable")


def test_from_settles_a_file_that_reads_both_ways(run, tmp_path):
    text = "# Tensor<[2,3]>, dims: [1, 0]\n2x3:3x4\n"
    with pytest.raises(kgen.Error, match="both benchdnn and op-table"):
        run(text)
    run(text, "--from", "benchdnn")
    assert "matmul" in (tmp_path / "specs/ops.kgen").read_text()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Dear reader", [], "no format that kgen knows"),
        (" \n", [], "is empty"),
        ("--reset", [], "holds no problem"),
        (TABLE, ["--from", "optable"], "did you mean op-table"),
        (TABLE, ["--dtype", "float16"], "did you mean f16"),
        ("2x3:3x4", ["--dtype", "f16"], "gives its own types"),
    ],
)
def test_errors(run, text, options, message):
    with pytest.raises(kgen.Error, match=message):
        run(text, *options)
