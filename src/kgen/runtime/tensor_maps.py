"""Tensor maps with numbers in place of expressions, held to the limits that the driver documents."""

from dataclasses import dataclass

from kgen.errors import Failure
from kgen.plan import TensorMap
from kgen.runtime.device import Arguments
from kgen.symbolic import Int, Values
from kgen.tables.dtypes import DType


@dataclass(frozen=True)
class MapValues:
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
        strides = (self.dtype.bytes, *self.strides_bytes)
        return self.address + self.dtype.bytes + sum((n - 1) * s for n, s in zip(self.extents, strides, strict=True))


def evaluate_map(tensor_map: TensorMap, arguments: Arguments, values: Values) -> MapValues:
    def numbers(expressions: tuple[Int, ...]) -> tuple[int, ...]:
        return tuple(expression(values) for expression in expressions)

    window = tensor_map.im2col
    result = MapValues(
        arguments.address(tensor_map.base, values),
        tensor_map.dtype,
        numbers(tensor_map.extents),
        numbers(tensor_map.strides_bytes),
        tensor_map.box,
        tensor_map.swizzle_bytes,
        *((numbers(window.lower), numbers(window.upper), numbers(window.steps)) if window else ((), (), ())),
    )
    row_bytes = result.box[0] * result.dtype.bytes
    corner = {3: 1 << 15, 4: 1 << 7}.get(len(result.extents), 1 << 4)
    if not (
        len(result.extents) <= 5
        and all(1 <= extent < 1 << 32 for extent in result.extents)
        and all(x % 16 == 0 for x in (result.address, row_bytes, *result.strides_bytes))
        and all(0 <= stride < 1 << 40 for stride in result.strides_bytes)
        and all(1 <= side <= (1024 if window and axis else 256) for axis, side in enumerate(result.box))
        and result.swizzle_bytes in (0, row_bytes)
        and all(-corner <= x < corner for x in (*result.lower, *result.upper))
        and all(1 <= step <= 8 for step in result.steps)
    ):
        raise Failure(f"TMA cannot describe {result}")
    return result
