"""The reference for reductions."""

from typing import Any

from kgen.check.bounds import Value
from kgen.errors import Unsupported
from kgen.model.graph import Reduce


def reduce(xp: Any, node: Reduce, arg: Value, whole: bool) -> Value:
    raise Unsupported(f"{node.reduction.name} has no reference")
