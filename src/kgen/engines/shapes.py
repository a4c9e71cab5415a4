"""The shapes of kernel: every package here has a `SHAPE`."""

import functools
import importlib
import pkgutil

from kgen import engines
from kgen.engines.schedule import Shape
from kgen.errors import Unsupported
from kgen.model.program import Program


@functools.cache
def shapes() -> tuple[Shape, ...]:
    packages = (module.name for module in pkgutil.iter_modules(engines.__path__) if module.ispkg)
    return tuple(importlib.import_module(f"kgen.engines.{name}").SHAPE for name in packages)


def shape_of(program: Program) -> Shape:
    for shape in shapes():
        if shape.covers(program):
            return shape
    raise Unsupported("no engine computes this kind of kernel")
