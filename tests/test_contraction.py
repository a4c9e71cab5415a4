"""Each matmul engine, in each layout and with each of its options."""

import pytest
from support import check

LAYOUTS = [("m, k", "n, k"), ("m, k", "k, n"), ("k, m", "n, k"), ("k, m", "k, n")]


def linear(schedule, types="f16 f16 f16", layout=LAYOUTS[0], size="b=2, m=72, n=80, k=144", math=""):
    a, w, y = types.split()
    return f"""kernel linear {{
      a: {a}[b, {layout[0]}]; w: {w}[b, {layout[1]}]; bias: f32[n]; alpha: f32 = 0.5
      out y: {y}[b, m, n] = relu(alpha * matmul(a, w) + bias)
      size {size}
      schedule {schedule}
      {math and "math " + math}
    }}"""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("engine", "types", "math"),
    [
        ("mma", "bf16 bf16 bf16", ""),
        ("mma", "u8 s8 s8", ""),
        ("mma", "f32 f32 f32", "tf32"),
        ("fma", "f32 f32 f32", ""),
    ],
)
def test_tiled_engines_take_every_layout(device, engine, types, math, layout):
    check(device, linear(f"engine={engine}, tile=32x32x32", types, layout, math=math))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_streaming_takes_every_layout(device, layout):
    check(device, linear("engine=direct", layout=layout, size="b=2, m=4, n=80, k=144"))


@pytest.mark.parametrize("engine", ["mma", "fma", "direct"])
@pytest.mark.parametrize("split", ["split=4, cluster=4", "split=11, cluster=1", "split=6, cluster=2"])
def test_k_is_split_in_clusters_and_through_the_workspace(device, engine, split):
    check(device, linear(f"engine={engine}, {split}", size="b=1, m=19, n=23, k=3001"))


@pytest.mark.parametrize("types", ["f8e4m3 f8e5m2 f8e4m3", "f64 f64 f64", "bf16 s8 bf16", "s32 s8 s32", "f16 bf16 f32"])
def test_other_types(device, types):
    check(device, linear("split=1", types))
