"""s4 and u4, which memory holds two to a byte."""

import numpy as np
import pytest
from support import check, choices

from kgen import Error
from kgen.check.memory import Memory
from kgen.runtime.emulator import Emulator


def quantised(schedule, weights="s4[n, (kg, ki)]", size="m=9, n=48, kg=3, ki=32"):
    return f"""kernel dequantise {{
      x: f16[m, (kg, ki)]; w: {weights}; zp: u4[kg, n]; scale: f16[kg, n]
      out y: f16[m, n] = matmul(x, f16((w - zp) * scale))
      size {size}
      schedule {schedule}
    }}"""


@pytest.mark.parametrize("weights", ["s4[n, (kg, ki)]", "u4[(kg, ki), n]"])
@pytest.mark.parametrize("engine", ["direct", "mma", "wgmma"])
def test_grouped_scales_and_zero_points(device, engine, weights):
    check(device, quantised(f"engine={engine}", weights))


@pytest.mark.parametrize("weights", ["s4[n, (kg, ki)]", "s4[(kg, ki) stride 51, n]"])
def test_rows_may_start_in_the_middle_of_a_byte(device, weights):
    check(device, quantised("split=1", weights, "m=5, n=47, kg=3, ki=7"))


def test_bytes_by_nibbles_use_integer_tensor_cores(device):
    text = """kernel integers {
      x: u8[m, k]; w: s4[n, k]; shift: s4[n]; offset: s4 = -3
      out y: s32[m, n] = matmul(x, w) + shift * offset
      out saturated: s8[m, n] = s4(matmul(x, w) / 999)
      out wrapped: s8[m, n] = wrap(s4(matmul(x, w)))
      size m=32, n=32, k=64
      schedule engine=mma
    }"""
    (choice,) = check(device, text)
    assert choice.instance.instructions[0][1].b_type.name == "s8"


def test_the_first_element_is_in_the_low_bits():
    text = "kernel k { x: s8[m, k]; w: s4[k]; out y: s32[m] = matmul(x, w); size m=1, k=3 }"
    ((problem, choice),) = choices(text)
    memory = Memory(Emulator(), problem.program, problem.sizes, choice)
    memory.fill({"w": np.array([1, -2, 7], np.int8).view(np.uint8)})
    assert list(memory.raw("w")) == [0xE1, 0xF7]


def test_an_output_cannot_be_packed():
    with pytest.raises(Error, match="4-bit types are for inputs"):
        choices("kernel k { x: s8[m, k]; w: s8[k]; out y: s4[m] = matmul(x, w) }")
