"""Two products with a softmax between them, as one kernel."""

from kgen.engines.attention import hopper, portable
from kgen.engines.attention.claims import claims
from kgen.engines.attention.facts import signature
from kgen.engines.schedule import Shape
from kgen.normal.attention import attention_form

SHAPES = (Shape("attention", attention_form, signature, (hopper.ENGINE, portable.ENGINE), claims),)
