"""Tensor maps with numbers in place of expressions, held to the limits that the driver documents."""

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
    result = map_with(tensor_map, arguments.address(tensor_map.base, values), numbers)
    row_bytes = result.box[0] * result.dtype.bytes
    corner = {3: 1 << 15, 4: 1 << 7}.get(len(result.extents), 1 << 4)
    if not (
        len(result.extents) <= 5
        and all(1 <= extent < 1 << 32 for extent in result.extents)
        and all(x % 16 == 0 for x in (result.address, row_bytes, *result.strides_bytes))
        and all(0 <= stride < 1 << 40 for stride in result.strides_bytes)
        and all(1 <= side <= (1024 if tensor_map.im2col and axis else 256) for axis, side in enumerate(result.box))
        and result.swizzle_bytes in (0, row_bytes)
        and all(-corner <= x < corner for x in (*result.lower, *result.upper))
        and all(1 <= step <= 8 for step in result.steps)
    ):
        raise Failure(f"TMA cannot describe {result}")
    return result


def map_with(tensor_map: TensorMap, address: int, numbers: tuple[int, ...]) -> MapValues:
    """`numbers` are the values of `numbers_of`. The limits are left for the driver to check."""
    window, rank = tensor_map.im2col, len(tensor_map.extents)
    end = rank + len(tensor_map.strides_bytes)
    corners, sides = numbers[end:], len(window.lower) if window else 0
    return MapValues(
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
