import json

import pytest
import yaml
from importing import load

import kgen
from kgen.lang.parser import parse
from kgen.lang.yaml_spec import parse_yaml
from kgen.sources import load_text

YAML = """kernels:
  - name: linear_relu
    for: {T: [f16, bf16], "(X, L)": [[f32, "[m, n]"], "(f16, [n, m])"]}
    inputs: {x: "T[m, k]", w: "T[n, k]", bias: "T[n]", alpha: "f32 = 1"}
    let: {v: "matmul(x, w)"}
    outputs: {y: "X[L] = relu(alpha * v + bias)"}
    math: tf32
    defaults: {k: 1024}
    sizes: [{m: 4096, n: 1024, repeat: 12}, {m: 1, n: 2, alpha: -.inf}]
    schedules: [{tile: 128x128x64, stages: [3, 4], target: sm_90a}]
"""
KGEN = """kernel linear_relu for T in f16, bf16 for (X, L) in (f32, [m, n]), (f16, [n, m]) {
  x: T[m, k]; w: T[n, k]; bias: T[n]; alpha: f32 = 1
  let v = matmul(x, w)
  out y: X[L] = relu(alpha * v + bias)
  math tf32
  default k=1024
  size m=4096, n=1024 repeat 12
  size m=1, n=2, alpha=-inf
  schedule tile=128x128x64, stages=3 | 4 on sm_90a
}"""


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        f"```yaml\n{YAML}```\n",
        "\ufeff# Größen\n---\n" + YAML.replace("\n", "  \r\n\r\n"),
        yaml.safe_dump(yaml.safe_load(YAML), sort_keys=False, width=20),
        json.dumps(yaml.load(YAML, yaml.BaseLoader)),
    ],
)
def test_both_spellings_are_one_kernel(tmp_path, text):
    expected = [program.kernel for program in load_text(KGEN).programs]
    assert [program.kernel for program in load(tmp_path, text, "a.yml").programs] == expected
    assert [program.kernel for program in load_text(text).programs] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML.replace("name: ", "name:\xa0"), r":2:10: a no-break space \(U\+00A0\)"),
        (YAML.replace("    math", "\xa0\xa0\xa0\xa0math"), ":7:1: a no-break space"),
        (YAML.replace("k: 1024", "k:\u202f1024"), ":8:18: a narrow no-break space"),
        (YAML.replace("  - name", "\t- name"), ":2:1: a tab"),
        (YAML.replace('"T[n]"', "\u201cT[n]\u201d"), ":4:48: a left double quotation mark"),
        (KGEN.replace("math", "ma\u200bth"), ":5:5: a zero width space"),
        (KGEN.replace("-inf", "\u2212inf"), ":8:24: a minus sign"),
        (KGEN.replace("math ", "math\ufffd"), ":5:7: a byte that is not UTF-8"),
        (KGEN.replace(" ", "\xa0").replace("matmul(x,", "matmul(x,,"), "did not expect ','"),
        ("# \u201cnote\u201d\n" + YAML.replace("math:", "maths:"), "unknown key maths"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_pasted_character_is_named_if_it_is_at_fault(text, message):
    with pytest.raises(kgen.Error, match=message):
        load_text(text)


def test_odd_spaces_may_separate_words():
    assert load_text(KGEN.replace(" ", "\xa0\t")).programs[0].kernel == load_text(KGEN).programs[0].kernel


def test_words_that_yaml_takes_for_values_stay_names():
    text = """kernels:
      - name: no
        inputs: {on: "f32[n, y, on, null]"}
        outputs: {y: "f32[null, on, y, n] = on"}
        sizes: [{n: 010, y: 2, on: 3, null: 4}]"""
    (problem,) = load_text(text).problems
    assert problem.name == "no[n=10,y=2,on=3,null=4]"


def test_geometry_aliases_merges_and_documents():
    text = """kernels:
      - &first
        name: a
        outputs: {y: "f32[] = 1"}
        sizes: [&small {h: 8, stride: [2, 1], pad: [[0, 1], [1, 1]]}, {<<: *small, h: 9}]
      - {<<: *first, name: b, sizes: }
---
kernels: [{name: c, outputs: {y: "f32[] = 1"}}]"""
    rest = "stride=(2, 1), pad=((0, 1), (1, 1))"
    expected = f"""kernel a {{ out y: f32[] = 1; size h=8, {rest}; size h=9, {rest} }}
                   kernel b {{ out y: f32[] = 1 }} kernel c {{ out y: f32[] = 1 }}"""
    assert parse_yaml(text, "") == parse(expected, "")
