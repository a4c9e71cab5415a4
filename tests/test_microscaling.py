"""f4e2m1 and f8e8m0."""

import numpy as np
import pytest
from support import check, choices, compute

import kgen
from kgen.runtime.emulator import Emulator
from kgen.tables.dtypes import F4E2M1, F8E8M0
from kgen.tables.numbers import round_to

SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_every_code_from_python():
    text = "kernel k { w: f4e2m1[j]; s: f8e8m0[i]; out y: f64[i, j] = f64(w) * s }"
    codes = np.arange(16, dtype=np.uint8)
    y = kgen.loads(text)["k"](w=codes[0::2] | codes[1::2] << 4, s=np.arange(256, dtype=np.uint8))
    scales = np.append(2.0 ** np.arange(-127, 128), np.nan)
    np.testing.assert_array_equal(y, np.outer(scales, [*SIZES, *np.negative(SIZES)]))


@pytest.mark.parametrize("dtype", [F4E2M1, F8E8M0], ids=str)
def test_casts_at_and_beside_every_tie(device, dtype):
    values = np.array(SIZES) if dtype == F4E2M1 else 2.0 ** np.arange(-127, 128)
    ties = ((values[1:] + values[:-1]) / 2).astype("float32")
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [0, 3e38, np.inf, np.nan]])
    x = np.concatenate([x, -x]).astype("float32").astype(float)
    ((problem, choice),) = choices(f"kernel k {{ x: f32[i]; out y: f32[i] = {dtype}(x); size i={x.size} }}")
    np.testing.assert_array_equal(compute(device, problem, choice, x=x)["y"], round_to(np, x, dtype))


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_products_picks_and_outputs(target):
    text = """kernel k {
      x: bf16[m, (kg, ki=32)]; w: f4e2m1[n, (kg, ki)]; s: f8e8m0[e, kg]; row: s32[n]
      let z = matmul(x, bf16(w * s[e=row]))
      out y: bf16[m, n] = z
      out power: f8e8m0[m, n] = abs(z)
      size m=5, n=24, kg=3, e=4
    }"""
    check(Emulator(), text, target, edges=False)
