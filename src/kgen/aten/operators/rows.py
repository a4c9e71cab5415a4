"""A row takes the kernel's `Names`, and then the operator's arguments under ATen's names, with a `Value` for a tensor.

It gives a value for each result, or for the first few, and raises `Unsupported` for arguments that it
cannot take. The caller rounds each result to PyTorch's type.
"""

from collections.abc import Callable, Sequence

from kgen.aten.values import Value

Row = Callable[..., Value | Sequence[Value]]


class Rows(dict[str, Row]):
    def of(self, operators: str) -> Callable[[Row], Row]:
        def add(row: Row) -> Row:
            self.update(dict.fromkeys(operators.split(), row))
            return row

        return add
