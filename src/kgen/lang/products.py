"""Works out which dimensions a matmul or a convolution sums, keeps and slides over."""

from collections.abc import Collection, Sequence

from kgen.errors import Error
from kgen.model.graph import Window
from kgen.model.syntax import Call

Dims = tuple[str, ...]
CONVOLUTIONS = ("conv", "conv_bwd_data", "conv_bwd_weight")
MAX_SPATIAL = 3


def matmul_dims(call: Call, a: Dims, b: Dims, needed: Collection[str]) -> tuple[Dims, Dims]:
    """The result's dimensions, and the summed ones. `needed` are those that an output or a later `over` uses."""
    shared = [dim for dim in a if dim in b]
    over = call.over or tuple(dim for dim in shared if dim not in needed)
    for dim in over:
        if dim not in shared:
            raise Error(f"both operands must have {dim} for matmul to sum it", call.at, _both(a, b))
    if not over:
        raise Error("this matmul has no dimension to sum", call.at, f"{_both(a, b)}; name one with `over`, or use *")
    return tuple(dim for dim in dict.fromkeys(a + b) if dim not in over), over


def convolution_dims(call: Call, a: Dims, b: Dims, needed: Sequence[str]) -> tuple[Dims, Dims, tuple[Window, ...]]:
    """The result's dimensions, the summed channel or batch dimensions, and the windows."""
    spatial = call.to or tuple(dim for dim in needed if dim not in a and dim not in b)
    if clash := [dim for dim in spatial if dim in a or dim in b]:
        raise Error(f"{clash[0]} already belongs to an operand", call.at, "after `to`, give new names")
    kept = tuple(dim for dim in dict.fromkeys(a + b) if dim in needed)
    own_a = [dim for dim in a if dim not in b and dim not in kept]
    own_b = [dim for dim in b if dim not in a and dim not in kept]
    if not len(own_a) == len(own_b) == len(spatial) or not 1 <= len(spatial) <= MAX_SPATIAL:
        found = "; ".join(f"[{', '.join(dims)}]" for dims in (own_a, own_b, spatial))
        raise Error(
            f"the operands and the result must each have 1 to {MAX_SPATIAL} spatial dimensions, and equally many",
            call.at,
            f"the dimensions that only one of them has are {found}; `to p, q` names the result's",
        )
    image, tap, convolved = {
        "conv": (own_a, own_b, spatial),
        "conv_bwd_data": (spatial, own_b, own_a),
        "conv_bwd_weight": (own_a, spatial, own_b),
    }[call.function]
    over = tuple(dim for dim in a if dim in b and dim not in kept)
    return (*kept, *spatial), over, tuple(map(Window, image, tap, convolved))


def _both(a: Dims, b: Dims) -> str:
    return f"the operands have [{', '.join(a)}] and [{', '.join(b)}]"
