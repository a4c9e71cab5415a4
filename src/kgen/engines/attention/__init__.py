"""Two products with a softmax between them, as one kernel."""

from kgen.engines.schedule import Shape

SHAPES: tuple[Shape, ...] = ()
