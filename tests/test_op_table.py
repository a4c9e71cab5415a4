import json
import re

import numpy as np
import pytest
from importing import evaluate, load, summary
from support import ROOT

import kgen
from kgen.importers.writing import write_specs
from kgen.sources import import_file, load_paths

PASTED = (
    "STABLE HLO Input Variations\tttnn op\tTorch Name\tStatus\n"
    "0\tTensor<[2,3,4]>, dims: [2, 0, 1]\tttnn.permute\taten::convolution\t4\n"
    "1\tTensor<[5,6]>, dims: [1, 0]\tttnn.permute\taten::transpose.int\t5"
)
STABLEHLO = """### stablehlo.transpose::ttnn.permute

||STABLE HLO Input Variations|ttnn op|Torch Name|Status|
| :--- | :--- | :--- | :--- | :--- |
|0|Tensor<[2,3,4]>,<br>dims: [2, 0, 1]<br>|ttnn.permute|aten::permute|4|
|1|Tensor<[5,6]>,dims: [1, 0]|ttnn.?|aten::transpose.int|5|
"""
TTNN = """# ttnn.permute

This table is a trace for ttnn.permute op.

| Name | Input Shapes | Input Layouts | Attributes | Output Shapes | Output Layouts | PCC |
|------|--------------|---------------|------------|---------------|----------------|-----|
| ttnn.permute | tensor<[2,3,4,bf16]> | (d0) | permutation: array<i64: 2, 0, 1> | tensor<[4,2,3,bf16]> | (d0) | nan |
| ttnn.transpose | tensor<[5,6,bf16]> | 'tile<32x32, bf16>' | dim0: 1 : si32 <br> dim1: 0 : si32 | tensor<6x5xbf16> |||
"""
ATEN = """### aten.permute.default
|    | ATen Input Variations                                     | Status | Isolated | PCC | Host |
|---:|:----------------------------------------------------------|:-------|:---------|----:|-----:|
|  0 | Tensor<[2, 3, 4]> self = ?,<br>List[int] dims = [-1, 0, 1] | Done   | Done     |   1 |    0 |
"""
SWAP = "### aten.transpose.int\n| 0 | Tensor<[5, 6]> self = ?,<br>int dim0 = -1,<br>int dim1 = -2 | Removed |\n"
TWIN = [
    {"name": "ttnn.permute", "input_shapes": [f"tensor<[{shape},bf16]>"], "attributes": moves, "output_shapes": []}
    for shape, moves in (("2,3,4", {"permutation": "array<i64: 2, 0, 1>"}), ("5,6", {"dim0": "0", "dim1": "1"}))
]
JSON = json.dumps(TWIN, indent=2)
CSV = re.sub(r"(Tensor.*?\])\t", r'"\1"\t', PASTED).replace("\t", ",")


@pytest.mark.parametrize(
    "text",
    [
        STABLEHLO,
        TTNN,
        JSON,
        ATEN + SWAP,
        ATEN + "### aten.t.default\n|  0 | Tensor<[5, 6]> self = ?   | Done |\n",
        CSV,
        "\ufeffOpérations, 2024,,\r\n,,,\r\n" + CSV.replace("\n", "\r\n,,,,\r\n"),
        CSV.replace(", dims", ",\ndims"),
        PASTED.replace("\t", ";"),
        PASTED.replace("\t", "  "),
        PASTED.upper(),
        PASTED.lower().partition("\n")[2],
        "Tensor<[2,3,4]>, dims: [2, 0, 1]\nTensor<[5,6]>, dims: [1, 0]\n",
    ],
)
def test_every_form_reads_alike(tmp_path, text):
    assert summary(load(tmp_path, text)) == summary(load(tmp_path, PASTED))


def test_dims_are_those_of_numpy_transpose(tmp_path):
    x = np.arange(24.0).reshape(2, 3, 4)
    problem = next(p for p in load(tmp_path, PASTED).problems if p.at.line == 2)
    np.testing.assert_array_equal(evaluate(problem, x=x), x.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("text", "option", "dtype"),
    [(PASTED, None, "bf16"), (PASTED, "u8", "u8"), (TTNN.replace("bf16", "ui32"), None, "s32"), (TTNN, "f64", "f64")],
)
def test_types(tmp_path, text, option, dtype):
    (tmp_path / "table").write_text(text)
    assert {kernel.inputs[0].dtype for kernel in import_file(tmp_path / "table", dtype=option).kernels} == {dtype}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (ATEN.replace("[2, 3, 4]", "[2, s0 + 1, 4]"), "the size s0 + 1 is symbolic"),
        (STABLEHLO.replace("transpose::ttnn.permute", "reverse::ttnn.?"), "stablehlo.reverse is not a permute"),
        (PASTED.replace("ttnn.permute", "ttnn.flip"), "ttnn.flip is not a permute"),
        ("0\tTensor<[2,3]>, dims: [1, 0]\t\taten::flip\t4", "aten.flip is not a permute"),
    ],
)
def test_unsupported_rows(tmp_path, text, reason):
    library = load(tmp_path, text)
    assert not library.problems
    assert library.skipped
    assert all(reason in item.reason for item in library.skipped)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("Tensor<[2,3]>, dims: [1, 1]", "is no order of 2 axes"),
        ("Tensor<[2,3,4]>, dims: [1, 0]", "is no order of 3 axes"),
        ("Tensor<[2,3]>, dims: [2, 0]", "has no axis 2"),
        ("Tensor<[2,-3]>, dims: [1, 0]", "a size cannot be '-3'"),
        ("Tensor<[2.5,3]>, dims: [1, 0]", "a size cannot be '2.5'"),
        ("Tensor<[2,3]>", "does not say how its axes move"),
        ("Tensor<[2,3, dims: [1, 0]", "no tensor that kgen can read"),
        ("lost", "no tensor that kgen can read"),
        ("tensor<[2,3,f17]>, dims: [1, 0]", "unknown type f17"),
        ("tensor<[2,3,f32]>, dims: [1, 0]\ttensor<[2,3,f32]>", "the output's shape is"),
        ("Tensor<[2,3]>, dims: [1, 0] Tensor<[3,2]>, dims: [1, 0]", "one order"),
    ],
)
def test_a_bad_row_is_named(tmp_path, cell, message):
    with pytest.raises(kgen.Error, match=rf"sample.txt:4:\d+: .*{message}"):
        load(tmp_path, f"{PASTED}\n2\t{cell}\tttnn.permute\taten::permute\t4")


def test_the_tt_torch_specs_are_the_seed(shared, tmp_path):
    seed = shared / "seeds/permute.tsv"
    (written,) = write_specs(import_file(seed), seed, tmp_path)
    assert written.read_text() == (ROOT / "specs/tt-torch" / written.name).read_text()


def test_the_tt_torch_specs_hold_every_row():
    library = load_paths([ROOT / "specs/tt-torch"])
    assert (len(library.problems), len(library.programs)) == (311, 11)
