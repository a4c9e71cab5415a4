"""The shapes of region. Of those that claim the same anchor, the plainest comes first."""

from kgen.engines import attention, indexed, maps, reductions
from kgen.engines.contraction import shapes as contraction

_ALL = (*contraction.SHAPES, *attention.SHAPES, *indexed.SHAPES, maps.SHAPE, reductions.SHAPE, reductions.TALLIED)
SHAPES = {shape.name: shape for shape in _ALL}
