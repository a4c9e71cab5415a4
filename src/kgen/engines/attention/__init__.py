"""Two products with a softmax between them, as one kernel; and their gradients, which are weighted sums."""

from kgen.engines.attention import claims, hopper, portable
from kgen.engines.attention.facts import signature
from kgen.engines.attention.weighted import hopper as weighted_hopper
from kgen.engines.attention.weighted import portable as weighted_portable
from kgen.engines.attention.weighted import strips
from kgen.engines.schedule import Shape
from kgen.normal.attention import attention_form
from kgen.normal.strips import strips_form
from kgen.normal.weighted import weighted_form

SHAPES = (
    Shape("attention", attention_form, signature, (hopper.ENGINE, portable.ENGINE), claims.attention),
    Shape("weighted", weighted_form, signature, (weighted_hopper.ENGINE, weighted_portable.ENGINE), claims.weighted),
    Shape("strips", strips_form, strips.signature, (strips.ENGINE,), claims.strips),
)
