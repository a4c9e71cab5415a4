"""Scatters, running sums and top-k."""

from kgen.engines.schedule import Shape

SHAPES: tuple[Shape, ...] = ()
