"""Collects the members of a kernel's `Params` struct as its code asks for them."""

from kgen.model.graph import Extent, Param
from kgen.normal.loops import Access
from kgen.plan import Field, Pointer, ScalarArgument, TensorMap
from kgen.symbolic import Int, lift, maximum
from kgen.tables.dtypes import S32, S64


class Params:
    """Each method returns the C++ that reads the value. Equal values share a member, and constants need none."""

    def __init__(self, wide: bool) -> None:
        self.offset_type = "s64" if wide else "int"
        self._fields: dict[tuple[str, object], Field] = {}

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(sorted(self._fields.values(), key=lambda field: -field.alignment))

    def _add(self, name: str, c_type: str, size: int, value: Int | Pointer | ScalarArgument | TensorMap) -> str:
        if (c_type, value) not in self._fields:
            taken = {field.name for field in self._fields.values()}
            unique = next(x for x in (name, *(f"{name}_{i + 2}" for i in range(len(taken)))) if x not in taken)
            self._fields[c_type, value] = Field(unique, c_type, size, value)
        return f"p.{self._fields[c_type, value].name}"

    def count(self, name: str, value: Int) -> str:
        """A value that fits in 32 bits."""
        return str(value.value) if value.is_const else self._add(name, "int", 4, value)

    def offset(self, name: str, value: Int) -> str:
        """A stride or an offset, as wide as the tensors need."""
        if self.offset_type == "int":
            return self.count(name, value)
        return f"s64({value.value})" if value.is_const else self._add(name, "s64", 8, value)

    def quotient(self, numerator: str, name: str, divisor: Int) -> str:
        """`numerator / divisor` for numbers under 2^31, with no division on the device."""
        if divisor.is_const:
            return numerator if divisor.value == 1 else f"{numerator} / {divisor.value}"
        inverse = self._add(f"{name}_inverse", "s64", 8, lift(1 << 62) // maximum(divisor, 1) + 1)
        return f"divide({numerator}, {inverse})"

    def pointer(self, name: str, access: Access, writable: bool = False) -> str:
        member = self._add(name, f"{'' if writable else 'const '}{access.dtype}*", 8, access.pointer)
        return f"packed({member})" if access.dtype.is_packed else member

    def scalar(self, node: Param) -> str:
        return self._add("scalar", node.dtype.name, node.dtype.bytes, ScalarArgument(node.name, node.dtype))

    def extent(self, node: Extent) -> str:
        if node.dtype == S64:
            return self._add("size", "s64", 8, node.value)
        return (
            self.count("size", node.value) if node.dtype == S32 else f"{node.dtype}({self.offset('count', node.value)})"
        )

    def tensor_map(self, name: str, value: TensorMap) -> str:
        return self._add(name, "TensorMap", 128, value)
