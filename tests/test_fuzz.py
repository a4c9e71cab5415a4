"""Damaged input may only raise `kgen.Error`, and what is accepted prints and parses back to itself."""

import random
import re
import warnings

import pytest
import test_onednn_log
import test_op_table
import test_yaml
from hypothesis import given
from hypothesis import strategies as st
from importing import load
from support import ROOT

import kgen
from kgen.lang.parser import parse
from kgen.lang.printer import print_kernels
from kgen.model.syntax import Call, Kernel, Name, Number, Output

ROUNDS = 200
BATCH = """--reset --dt=u8:s4:f16,bf16 --stag=abx --wtag=acb --bia-dt=undef,f32 --bia_mask=4 --attr-fpmath=f16:true \\
 # c\n --attr-scales=src:common:0.5*+wei:per_ocic:f16:4x1 --attr-zero-points=dst:0:3+wei:per_oc:s4 --match=x
--attr-post-ops=sum:2:1:f16+linear:2:1+ge:f32:per_oc:abc+select:f32.1:2+prelu 2x3x8:1x8x4:2x3x4_n"a*2"
--reset --cfg=f32 --strides=9x1::1x7 --runtime_dims_masks=1:0 --attr-oscale=per_oc:2 --attr-acc-mode=f32 3x8:8x4"""
SAMPLES = {
    "a.kgen": [test_yaml.KGEN, *(path.read_text() for path in sorted((ROOT / "specs/examples").glob("*.kgen")))],
    "a.yaml": [test_yaml.YAML, (ROOT / "specs/examples/linear.yaml").read_text()],
    "batch": [BATCH.replace(" \\\n", "\n")],
    "table": [test_op_table.PASTED, test_op_table.TTNN, test_op_table.ATEN + test_op_table.SWAP, test_op_table.JSON],
    "log": [test_onednn_log.line(attributes="attr-scales:wei:3:f16:16x1 attr-post-ops:eltwise_clip:0:6+sum") * 2],
}
ODD = [
    *"()[]{}<>:;,.=+-*/|\\#&!?'\"\n\t 0é²٣\u2028\x0c",
    "-1",
    "1e99",
    "9" * 30,
    "nan",
    "inf",
    "0.5",
    "over",
    "to",
    "x",
]


def damaged(text, chance):
    pieces = re.findall(r"(?s)[A-Za-z_]+|[0-9]+|.", text)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(pieces))
        alike = [piece for piece in pieces if piece[:1].isalpha() == pieces[at][:1].isalpha()]
        pieces[at : at + chance.choice([0, 1, 1, 1, 3])] = [chance.choice(chance.choice([[""], ODD, alike, alike]))]
    return "".join(pieces)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_input(tmp_path, name):
    chance, accepted = random.Random(name), 0
    warnings.simplefilter("ignore", UserWarning)
    for _ in range(ROUNDS):
        text = damaged(chance.choice(SAMPLES[name]), chance)
        try:
            kernels = [program.kernel for program in load(tmp_path, text, name).programs[:2]]
        except kgen.Error:
            continue
        except Exception as error:
            raise AssertionError(text) from error
        accepted += 1
        printed = print_kernels(kernels)
        assert print_kernels(parse(printed, "")) == re.sub(r"  #.*", "", printed), text
    assert 0 < accepted < ROUNDS


NAMES = st.sampled_from(["x", "größe", "size", "over", "to", "on", "e1", "inf", "kernel"])
DIMS = st.none() | st.lists(NAMES, min_size=1, max_size=3).map(tuple)
LEAVES = st.builds(Name, NAMES, DIMS) | st.builds(
    Number, st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False)
)
EXPRESSIONS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds(Call, st.sampled_from(["+", "-", "*", "/", "<", "=="]), st.tuples(inner, inner))
        | st.builds(Call, st.just("neg"), st.tuples(inner))
        | st.builds(Call, NAMES, st.lists(inner, min_size=1, max_size=3).map(tuple), DIMS, DIMS)
    ),
    max_leaves=30,
)


@given(EXPRESSIONS)
def test_an_expression_prints_and_parses_to_itself(value):
    kernels = [Kernel("k", (), (Output("y", "f32", (), value),))]
    assert parse(print_kernels(kernels), "") == kernels


@pytest.mark.parametrize("text", SAMPLES["a.kgen"])
def test_a_spec_prints_and_parses_to_itself(text):
    assert parse(print_kernels(parse(text, "")), "") == parse(text, "")
