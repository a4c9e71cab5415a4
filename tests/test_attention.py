"""Fused attention: what is recognised, and that each kernel is right at its edges."""

import random

import numpy as np
import pytest
from commands import kgen
from support import check, choices, commit, compute

from kgen.errors import Unsupported
from kgen.plan import plan_values

CAUSAL = "index(j) <= index(i) + size(j) - size(i)"
HOPPER, PORTABLE = "engine=flash", "engine=flash_portable"


def attention(sizes, schedule="", *, logit="s", keep="", more="", dtype="bf16", result="a"):
    where = f"where {keep}" if keep else ""
    return f"""kernel attention {{
      q: {dtype}[b, i, (g, u), d]; k: {dtype}[b, j, g, d]; v: {dtype}[b, j, g, e]
      let s = matmul(q, k over d) * rsqrt(size(d))
      {more}
      let a = matmul({dtype}(softmax({logit} over j {where})), v over j)
      out o: {dtype}[b, i, (g, u), e] = {result}
      size {sizes}
      {f"schedule {schedule}" if schedule else ""}
    }}"""


def engines(choice):
    return [part.instance.engine for part in choice.parts]


@pytest.mark.parametrize(
    ("head", "schedule", "keep"),
    [
        ("d=32, e=32", "tile=64x32, queries=registers", ""),
        ("d=40, e=24", "tile=128x16, queries=shared", CAUSAL),
        ("d=72, e=96", "tile=192x32, queries=shared, stages=2", CAUSAL),
    ],
)
def test_hopper_at_its_edges(device, head, schedule, keep):
    check(device, attention(f"b=1, i=70, j=50, g=2, u=2, {head}", f"{HOPPER}, {schedule}", keep=keep))


@pytest.mark.parametrize("schedule", [f"{HOPPER}, tile=128x80", PORTABLE])
def test_the_largest_head(device, schedule):
    check(device, attention("b=1, i=70, j=100, g=1, u=1, d=256, e=256", schedule, dtype="f16"), edges=False)


@pytest.mark.parametrize("rows", [3, 4])
def test_every_tile_is_dealt_once(device, rows):
    sizes = f"b=1, i={64 * rows}, j=16, g=1, u=23, d=16, e=16"
    check(device, attention(sizes, f"{HOPPER}, tile=64x16", keep="index(j) * 16 <= index(i)"), edges=False)


@pytest.mark.parametrize(
    ("target", "dtype", "schedule"),
    [
        ("sm_80", "bf16", "tile=32x32, warps=4, stages=2, split=1"),
        ("sm_90a", "f16", "tile=16x16, warps=2, stages=3, split=3"),
        ("sm_90a", "f32", "tile=16x32, split=1"),
        ("sm_90a", "f64", "tile=16x16, split=2"),
        ("gfx942", "bf16", "tile=32x32, split=1"),
        ("gfx90a", "f32", "tile=16x32, split=1"),
        ("gfx1100", "f16", "tile=16x32, split=2"),
        ("gfx1201", "bf16", "tile=32x16, split=1"),
    ],
)
def test_the_portable_kernel_on_each_instruction(device, target, dtype, schedule):
    if device.kind == "gpu" and not target.startswith("sm"):
        pytest.skip("for another chip")
    text = attention("b=2, i=19, j=50, g=1, u=2, d=24, e=40", f"{PORTABLE}, {schedule}", keep=CAUSAL, dtype=dtype)
    check(device, text, target, edges=target == "sm_80")


VARIANTS = {
    "window": {"keep": f"{CAUSAL} and index(i) - index(j) < width", "more": "width: s32 = 9"},
    "prefix": {"keep": f"{CAUSAL} or index(j) < 40"},
    "chunks and stripes": {"keep": "index(i) // 24 == index(j) // 24 or not(index(j) % 64 > 2)"},
    "documents": {
        "keep": "segment(ends over n to i) == segment(ends over n to j)",
        "more": "ends: s32[n]; size n=3, ends=(20, 21, 66)",
    },
    "dense mask": {"keep": "allowed", "more": "allowed: bool[b, i, j]"},
    "bias of each head": {"logit": "s + bias", "keep": "bias > -1", "more": "bias: bf16[b, (g, u), i, j]"},
    "soft cap": {"logit": "5 * tanh(s / 5)", "keep": CAUSAL},
    "alibi": {"logit": "s + slope * (index(j) - index(i))", "more": "slope: f32[(g, u)]", "keep": CAUSAL},
    "table": {"logit": "s + bias[r=index(j) - index(i) + 30]", "more": "bias: bf16[g, r]; size r=61"},
    "added mask": {"logit": "s * scale + mask", "more": "mask: bf16[b, j]; scale: f32 = -0.5"},
    "minus infinity": {"logit": "where(index(j) <= index(i), s, -inf)"},
    "sink": {
        "keep": CAUSAL,
        "more": f"sink: f32[(g, u)]; out lse: f32[b, (g, u), i] = logsumexp(s over j where {CAUSAL})",
        "result": "a * sigmoid(lse - sink)",
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(device, name):
    """Both kernels include the same text for these, so the commit draws one of them, and a GPU runs both."""
    schedules = [f"{HOPPER}, tile=64x16", f"{PORTABLE}, tile=16x16, split=2"]
    for schedule in schedules if device.kind == "gpu" else [random.Random(name + commit()).choice(schedules)]:
        check_variant(device, name, schedule)


def check_variant(device, name, schedule):
    variant = dict(VARIANTS[name])
    variant["more"], _, sizes = variant.get("more", "").partition("; size")
    text = attention(f"b=1, i=70, j=75, g=1, u=2, d=16, e=16{sizes and ','}{sizes}", schedule, **variant)
    (choice,) = check(device, text, edges=False)
    assert sum(len(part.region.program.products) for part in choice.parts) == 2
    assert engines(choice)[-1].startswith("flash")


@pytest.mark.parametrize(
    ("cache", "page", "schedule"),
    [
        ("bf16", 8, f"{PORTABLE}, tile=16x16, split=2"),
        ("f8e4m3", 24, f"{PORTABLE}, tile=16x16, split=2"),
        ("f8e5m2", 8, f"{PORTABLE}, tile=16x32, split=1"),
        ("bf16", 24, f"{HOPPER}, tile=64x32, split=2"),
    ],
)
def test_paged_decoding_of_a_few_tokens(device, cache, page, schedule):
    (choice,) = check(
        device,
        f"""kernel decode {{
          q: bf16[b, i, (g, u), d]; k: {cache}[page, z, g, d]; v: {cache}[page, z, g, e]
          table: s32[b, n]; length: s32[b]; scale: f32[g]
          let s = matmul(q, k[page=table] over d) * scale
          let p = softmax(s over n, z where index(n) * size(z) + index(z) <= length - size(i) + index(i))
          out o: bf16[b, i, (g, u), e] = matmul(bf16(p), v[page=table] over n, z)
          size b=2, i=2, n=5, z={page}, page=7, g=2, u=3, d=32, e=32
          schedule {schedule}
        }}""",
    )
    assert len(choice.parts) == 1


def test_latent_attention_loads_its_cache_once(device):
    (choice,) = check(
        device,
        f"""kernel latent {{
          q: bf16[b, h, d]; cache: bf16[page, z, d]; table: s32[b, n]
          let k = cache[page=table]
          let p = softmax(matmul(q, k over d) * 0.07 over n, z)
          out o: bf16[b, h, e] = matmul(bf16(p), k[d=index(e)] over n, z)
          size b=2, h=16, n=3, z=16, page=5, d=576, e=512
          schedule {PORTABLE}
        }}""",
        edges=False,
    )
    assert "LoadV" not in choice.instance.body


@pytest.mark.parametrize("engine", [HOPPER, PORTABLE])
def test_one_tensor_as_all_three_with_wide_offsets_and_a_worked_out_query(device, engine):
    (choice,) = check(
        device,
        f"""kernel own {{
          x: f16[h, i, d]; gain: f32[d]
          let p = softmax(matmul(f16(x * gain), x[i to j] over d) / 4 over j)
          out y: f32[h, i, d] = matmul(f16(p), x[i to j] over j) + x
          size h=2, i=40, d=16
          schedule {engine}, offsets=wide
        }}""",
        edges=False,
    )
    assert engines(choice)[-1] == engine.removeprefix("engine=")


def test_a_huge_head_is_cut_up(device):
    (choice,) = check(device, attention("b=1, i=5, j=20, g=1, u=1, d=4099, e=300", PORTABLE), edges=False)
    assert "channels=64x128" in choice.schedule


@pytest.mark.parametrize(("dtype", "head"), [("f32", 64), ("f64", 64), ("bf16", 1024)])
def test_long_sequences_never_store_their_scores(dtype, head):
    ((problem, choice),) = choices(attention(f"b=1, i=16384, j=16384, g=2, u=1, d={head}, e={head}", dtype=dtype))
    assert choice.workspace_bytes(plan_values(problem.sizes, 132, {})) < 16384**2 // 8


LAYER = """kernel layer {{
  x: f16[b, i, c]; mask: f16[b, j]; wo: f16[o, h, e]
  {projections}
  let p = softmax(matmul(q, k over d) * 0.25 + mask over j)
  out y: f16[b, i, o] = matmul(f16(matmul(f16(p), v over j)), wo over h, e)
  size {sizes}
}}"""
PACKED = """w: f16[three=3, h, d, c]
  let qkv = f16(matmul(x, w over c))
  let q = qkv[three=0]; let k = qkv[three=1][i to j]; let v = qkv[three=2][i to j, d to e]"""
APART = """wq: f16[h, d, c]; wk: f16[h, d, c]; wv: f16[h, e, c]
  let q = f16(matmul(x, wq over c)); let k = f16(matmul(x[i to j], wk over c))
  let v = f16(matmul(x[i to j], wv over c))"""


@pytest.mark.parametrize("projections", [PACKED, APART], ids=["packed", "apart"])
def test_attention_is_found_inside_a_layer(device, projections):
    large, small = "b=32, i=384, c=1024, o=1024, h=16, d=64, e=64", "b=2, i=20, c=8, o=8, h=2, d=16, e=16"
    ((_, choice),) = choices(LAYER.format(projections=projections, sizes=large))
    assert engines(choice)[-2:] == ["flash", "wgmma"] and set(engines(choice)) == {"flash", "wgmma"}
    text = LAYER.format(projections=projections, sizes=f"{small}; schedule fuse=yes")
    assert engines(check(device, text, edges=False)[0])[-2].startswith("flash")


@pytest.mark.parametrize(
    "more",
    [
        "r: bf16[b, j, d]; let logit = s + matmul(q, r over d)",
        "let logit = matmul(bf16(matmul(bf16(softmax(s over j)), v over j))[e to d], k over d)",
    ],
    ids=["two products in the logit", "one after another"],
)
def test_more_products_around_it(device, more):
    text = attention("b=1, i=20, j=24, g=1, u=2, d=16, e=16", "fuse=yes", logit="logit", more=more)
    assert engines(check(device, text, edges=False)[0])[-1].startswith("flash")


def test_a_mask_of_the_scores_themselves(device):
    text = """kernel k {
      q: f32[i, d]; k: f32[j, d]; v: f32[j, e]; bias: f32[j]
      let s = matmul(q, k over d) + bias
      out o: f32[i, e] = matmul(softmax(s over j where s != -inf), v over j)
      size i=6, j=6, d=8, e=8
    }"""
    check(device, text, edges=False)


def test_weights_that_are_needed_elsewhere_are_not_fused():
    more = "out p: f32[b, i, (g, u), j] = softmax(s over j)"
    ((_, choice),) = choices(attention("b=1, i=512, j=512, g=4, u=1, d=64, e=64", more=more))
    assert not any(engine.startswith("flash") for engine in engines(choice))


def test_unfused_attention_is_explained(tmp_path):
    (spec := tmp_path / "a.kgen").write_text(attention("b=1, i=8, j=8, g=1, u=1, d=8, e=8", "fuse=no", keep=CAUSAL))
    assert "an operand: bf16[b, j, g, e]" in kgen("explain", spec).output


def test_a_refusal_names_its_cause():
    with pytest.raises(Unsupported, match="do not fit the registers"):
        choices(attention("b=1, i=512, j=512, g=4, u=1, d=256, e=256", f"{HOPPER}, tile=192x128"))


@pytest.mark.parametrize("channels", ["(z, e)", "(two, r)"])
def test_channels_of_two_dimensions_are_one_run_for_tma(device, channels):
    """As RoPE leaves them. Those of v may have the same names."""
    text = f"""kernel attention {{ q: bf16[i, (two=2, r)]; k: bf16[j, (two, r)]; v: bf16[j, {channels}]
      out o: bf16[i, {channels}] = matmul(bf16(softmax(matmul(q, k over two, r) * 0.25 over j)), v over j)
      size i=70, j=50, r=8{", z=3, e=8" * ("z" in channels)}; schedule engine=flash, tile=64x32, split=1 }}"""
    check(device, text, edges=False)


@pytest.mark.parametrize("fuse", ["no", "yes"])
def test_a_sequence_that_is_left_out_whole_may_hold_nan(device, fuse):
    ((problem, choice),) = choices(f"""kernel k {{ q: bf16[b, i, d]; k: bf16[b, j, d]; v: bf16[b, j, e]; live: s32[b]
      out o: f32[b, i, e] = matmul(bf16(softmax(matmul(q, k over d) over j where live > 0)), v over j)
      size b=2, i=3, j=4, d=8, e=8; schedule fuse={fuse} }}""")
    v = np.stack([np.full((4, 8), np.nan), np.ones((4, 8))])
    found = compute(device, problem, choice, q=np.ones((2, 3, 8)), k=np.ones((2, 4, 8)), v=v, live=np.array([0, 1]))
    np.testing.assert_array_equal(found["o"], np.nan_to_num(v[:, :3]))
