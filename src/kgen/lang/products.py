"""Works out which dimensions a matmul, a convolution or a window sums, keeps and slides over."""

from dataclasses import replace

from kgen.errors import Error, suggest
from kgen.lang.scope import Form, Scope, require_dims, require_new
from kgen.model import build
from kgen.model.graph import Dims, Node, Window, shared_geometry
from kgen.model.problem import geometry_values
from kgen.model.program import GEOMETRY
from kgen.model.syntax import Call, Value
from kgen.symbolic import lift, var

MAX_SPATIAL = 3


def _matmul(scope: Scope, call: Call) -> Node:
    a, b = map(scope.build, call.args)
    shared = [dim for dim in a.dims if dim in b.dims]
    over = call.over or tuple(dim for dim in shared if dim not in scope.needed.get(id(call), ()))
    for dim in over:
        if dim not in shared:
            raise Error(f"both operands must have {dim} for matmul to sum it", call.at, _both(a, b))
    if not over:
        raise Error("this matmul has no dimension to sum", call.at, f"{_both(a, b)}; name one with `over`, or use *")
    return build.matmul(a, b, over)


def _convolution(scope: Scope, call: Call) -> Node:
    left, right = map(scope.build, call.args)
    a, b, needed, named = left.dims, right.dims, scope.needed.get(id(call), ()), call.over or ()
    require_new(call, a + b)
    require_dims(call, named, a + b, "an operand")
    spatial = call.to or tuple(dim for dim in needed if dim not in a and dim not in b)
    own_a = [dim for dim in a if dim not in b and dim in named] or [x for x in a if x not in b and x not in needed]
    summed = named or [dim for dim in b if dim not in needed]
    own_b = [dim for dim in b if dim not in a and dim in summed]
    if not len(own_a) == len(own_b) == len(spatial) or not 1 <= len(spatial) <= MAX_SPATIAL:
        found = "; ".join(f"[{', '.join(dims)}]" for dims in (own_a, own_b, spatial))
        raise Error(
            f"the operands and the result must each have 1 to {MAX_SPATIAL} spatial dimensions, and equally many",
            call.at,
            f"the dimensions that only one of them has are {found}; "
            "`over h, w, r, s, c` names those that it sums, and `to p, q` the result's",
        )
    image, tap, convolved = {
        "conv": (own_a, own_b, spatial),
        "conv_bwd_data": (spatial, own_b, own_a),
        "conv_bwd_weight": (own_a, spatial, own_b),
    }[call.function]
    over = tuple(dim for dim in a if dim in b and dim in summed)
    kept = tuple(dim for dim in dict.fromkeys(a + b) if dim not in (*own_a, *own_b, *over))
    windows = _windows(scope, call, tuple(image), tuple(tap), tuple(convolved))
    # Values that are worked out from an image go through memory in its order, and channels are best last.
    channels = () if call.function == "conv_bwd_weight" else tuple(dim for dim in kept if dim in b)
    dims = (*(dim for dim in kept if dim not in channels), *spatial, *channels)
    return build.product(call.function, left, right, dims, over, windows)


def _window(scope: Scope, call: Call) -> Node:
    (x, fill), image, names = map(scope.build, call.args), call.over or (), call.to or ()
    require_dims(call, image, x.dims)
    require_new(call, x.dims)
    if len(names) != 2 * len(image):
        cause = f"over {len(image)} dimensions a window makes {2 * len(image)}, not {len(names)}"
        raise Error(cause, call.at, "after `to`, name the windows' places and then their taps: over h, w to p, q, r, s")
    if set(fill.dims) & set(image):
        raise Error("a window's fill cannot vary along the image", call.args[1].at, "give a number, such as 0 or -inf")
    return build.unfold(x, fill, _windows(scope, call, image, names[len(image) :], names[: len(image)]))


def _windows(scope: Scope, call: Call, image: Dims, tap: Dims, convolved: Dims) -> tuple[Window, ...]:
    """The call's own settings become variables of fixed value, so it shares instances with one that has none."""
    own: dict[str, Value] = {}
    for setting in call.settings:
        if setting.name not in GEOMETRY:
            raise Error(f"{call.function} has no {setting.name}", setting.at, suggest(setting.name, GEOMETRY))
        if setting.name in own:
            raise Error(f"{setting.name} is set twice", setting.at, "keep one")
        own[setting.name] = setting.value
    try:
        values = geometry_values(len(image), own)
    except Error as error:
        raise Error(error.cause, call.settings[0].at, error.hint) from None
    windows = []
    for axis, dims in enumerate(zip(image, tap, convolved, strict=True)):
        geometry = shared_geometry(axis)
        for part, shared in vars(shared_geometry(axis)).items():
            if part.startswith(tuple(own)):
                fixed = f"{shared.name}={values[shared.name]}"
                scope.definitions.append((fixed, lift(values[shared.name])))
                geometry = replace(geometry, **{part: var(fixed)})
        windows.append(Window(*dims, geometry))
        scope.definitions.append((windows[-1].convolved, windows[-1].convolved_extent))
    return tuple(windows)


def _both(a: Node, b: Node) -> str:
    return f"the operands have [{', '.join(a.dims)}] and [{', '.join(b.dims)}]"


FORMS = {
    "matmul": Form(_matmul, "matmul(a, b)", 2, allows="over"),
    **{
        name: Form(_convolution, f"{name}(a, b)", 2, allows="over to settings")
        for name in ("conv", "conv_bwd_data", "conv_bwd_weight")
    },
    "window": Form(_window, "window(x, 0 over h, w to p, q, r, s)", 2, requires="over to", allows="settings"),
}
