"""Tensor maps with numbers in place of expressions, held to the limits that the driver documents."""

import math
import operator
from typing import NamedTuple

from kgen.errors import Failure
from kgen.plan import TensorMap
from kgen.runtime.device import Arguments
from kgen.symbolic import Int, Values
from kgen.tables.dtypes import DType


class MapValues(NamedTuple):
    address: int
    dtype: DType
    extents: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    # These are empty unless it is an im2col map.
    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def end(self) -> int:
        """The address after its last element."""
        outer = sum(map(operator.mul, self.extents[1:], self.strides_bytes)) - sum(self.strides_bytes)
        return self.address + self.extents[0] * self.dtype.bytes + outer


def numbers_of(tensor_map: TensorMap) -> tuple[Int, ...]:
    window = tensor_map.im2col
    corners = (*window.lower, *window.upper, *window.steps) if window else ()
    return (*tensor_map.extents, *tensor_map.strides_bytes, *corners)


def evaluate_map(tensor_map: TensorMap, arguments: Arguments, values: Values) -> MapValues:
    numbers = tuple(number(values) for number in numbers_of(tensor_map))
    return map_with(tensor_map, arguments.address(tensor_map.base, values), numbers)


def map_with(tensor_map: TensorMap, address: int, numbers: tuple[int, ...]) -> MapValues:
    """`numbers` are the values of `numbers_of`."""
    window, rank = tensor_map.im2col, len(tensor_map.extents)
    end = rank + len(tensor_map.strides_bytes)
    corners, sides = numbers[end:], len(window.lower) if window else 0
    result = MapValues(
        address,
        tensor_map.dtype,
        numbers[:rank],
        numbers[rank:end],
        tensor_map.box,
        tensor_map.swizzle_bytes,
        corners[:sides],
        corners[sides : 2 * sides],
        corners[2 * sides :],
    )
    row_bytes = result.box[0] * result.dtype.bytes
    corner = {3: 1 << 15, 4: 1 << 7}.get(len(result.extents), 1 << 4)
    if not (
        rank <= 5
        and 1 <= min(result.extents) <= max(result.extents) < 1 << 32
        and math.gcd(address, row_bytes, *result.strides_bytes) % 16 == 0
        and all(0 <= stride < 1 << 40 for stride in result.strides_bytes)
        and min(result.box) >= 1
        and result.box[0] <= 256
        and max(result.box) <= (1024 if window else 256)
        and result.swizzle_bytes in (0, row_bytes)
        and (not window or all(-corner <= x < corner for x in (*result.lower, *result.upper)))
        and (not window or all(1 <= step <= 8 for step in result.steps))
    ):
        raise Failure(f"TMA cannot describe {result}")
    return result
