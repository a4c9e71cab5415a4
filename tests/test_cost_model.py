"""The engines' terms and the fitted weights are held to each other, since nothing else would show a renamed one."""

import pytest
from support import ROOT, choices, launches, region_of

from kgen.engines import cost
from kgen.engines.pins import pinned
from kgen.engines.select import survey
from kgen.engines.weights import WEIGHTS
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET, TARGETS

SPLITS = """
kernel long_rows { x: f32[m, n]; out y: f32[m, n] = softmax(x over n); size m=4, n=4000000 }
kernel long_columns {
  x: f32[m, n]; out y: f32[n] = sum(x over m); size m=100000, n=64
  schedule engine=auto
  schedule cluster=2
}
kernel deep { a: f16[m, k]; b: f16[n, k]; out y: f16[m, n] = matmul(a, b); size m=64, n=64, k=16384 }
kernel doubles { a: f64[m, k]; b: f64[n, k]; out y: f64[m, n] = matmul(a, b); size m=64, n=64, k=16384 }
kernel gated_widened {
  a: f16[m, k]; b: u4[n, k]; c: u4[n, k]; out y: f16[m, n] = matmul(a, b) * matmul(a, c); size m=64, n=4096, k=4096
}
kernel few_rows { a: f16[m, k]; b: u4[n, k]; out y: f16[m, n] = matmul(a, b); size m=1, n=16, k=65536 }
kernel gathered {
  x: f16[s, k]; row: s32[t]; w: f16[e, n, k]; ends: s32[e]; size s=64, t=512, e=8, n=512, k=512
  out y: f16[t, n] = matmul(x[s=row], w[e=segment(ends over e to t)] over k)
}
kernel deep_conv {
  x: f16[n, w, c]; f: f16[k, s, c]; out y: f16[n, q, k] = conv(x, f); size n=1, w=64, c=4096, k=64, s=3
}
kernel wide_gradient {
  x: f32[n, w, g]; dy: f32[n, q, g]; out df: f32[g, s] = conv_bwd_weight(x, dy); size n=256, w=256, g=16, s=3
}
"""


def test_every_weight_belongs_to_a_term_that_an_engine_counts():
    counted = set()
    for problem in load_text((ROOT / "tools/portable.kgen").read_text() + SPLITS).problems:
        for pins in pinned(problem.program.kernel, DEFAULT_TARGET):
            for _, candidate in survey(region_of(problem), problem.sizes, DEFAULT_TARGET, pins).candidates:
                counted |= {(candidate.model, term) for term in candidate.terms}
    weighed = {(model, term) for table in (WEIGHTS, cost.UNFITTED) for model in table for term in table[model]}
    assert {term for _, term in weighed - counted} == {"sharpness"}, weighed - counted


@pytest.mark.parametrize(("model", "term"), [("wgmma", "lanuch"), ("wgmma", "memroy_bound"), ("wgmmma", "launch")])
def test_an_unknown_term_or_model_is_an_error(model, term):
    with pytest.raises(LookupError, match=f"{model} has no weight for {term}"):
        cost.candidate(model, {}, {term: 1.0}, print)


def test_bounds_are_joined_by_a_norm_and_the_rest_add_up():
    weights = {"sharpness": 2.0, "launch": 0.5, "a_bound": 3.0, "b_bound": 2.0}
    assert cost.estimate_us(weights, {"launch": 2.0, "a_bound": 1.0, "b_bound": 2.0}) == 1 + 5


# From CCCL's cuda/__device/arch_traits.h.
@pytest.mark.parametrize(
    ("names", "threads", "blocks"),
    [("sm_80 sm_90a sm_100 sm_103", 2048, 32), ("sm_86 sm_87", 1536, 16), ("sm_89 sm_110 sm_120 sm_121", 1536, 24)],
)
def test_an_sm_holds_what_its_chip_allows(names, threads, blocks):
    for name in names.split():
        assert cost.resident_blocks(TARGETS[name], 256, 0, 32) == threads // 256
        assert cost.resident_blocks(TARGETS[name], 32, 0, 32) == blocks


def entries(text):
    ((_, choice),) = choices(text)
    return launches(choice)


def test_a_normalised_concat_is_packed_for_a_product():
    assert entries("""kernel dense_layer {
      a: bf16[m, i]; b: bf16[m, j]; c: bf16[m, j]; mean: bf16[k]; var: bf16[k]; w: bf16[n, k]
      let x = bf16(relu((concat(a, b, c over i, j, j to k) - mean) * rsqrt(var + 1e-5)))
      out y: bf16[m, n] = matmul(x, w); size m=50176, n=128, i=128, j=32
    }""") == ["pack_a", "wgmma"]


def test_only_the_rows_that_are_picked_from_a_table_count():
    text = """kernel residual {{
      x: bf16[t, k]; w: bf16[n, k]; table: bf16[v, n]; ids: s32[t]
      out y: bf16[t, n] = table[v=ids] + matmul(x, w); size t=512, n=2048, k=2048, v={}
    }}"""
    ((_, small),), ((_, large),) = (choices(text.format(rows)) for rows in (512, 128256))
    assert small.estimate_us == large.estimate_us


def test_queries_that_take_much_work_are_stored_before_a_long_attention():
    assert entries("""kernel partly_rotary {
      qkv: bf16[b, i, h, c]; k: bf16[b, j, h, f]; v: bf16[b, j, h, e]; cos: bf16[i, r]; sin: bf16[i, r]; kept: s64[b, j]
      let q = qkv[c=index(e)]
      let first = q[e=index(r)]
      let turned = concat(bf16(-first[r=index(s) + 12]), first[r=index(s)] over s, s to r)
      let whole = concat(bf16(first * cos + turned * sin), q[e=index(t) + 24] over r, t to f)
      let weights = softmax(matmul(whole, k over f) over j where index(j) <= index(i) and bool(kept))
      out y: bf16[b, i, h, e] = matmul(bf16(weights), v over j)
      size b=8, h=64, i=384, j=384, c=288, e=96, s=12, t=72
    }""") == ["elementwise", "survey", "flash"]
