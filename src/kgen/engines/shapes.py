"""The shapes of region. Of those that claim the same anchor, the plainest comes first."""

from kgen.engines import contraction, maps, reductions
from kgen.engines.contraction import folding

SHAPES = {shape.name: shape for shape in (contraction.SHAPE, folding.SHAPE, maps.SHAPE, reductions.SHAPE)}
