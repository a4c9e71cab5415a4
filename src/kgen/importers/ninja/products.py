"""CK's GEMM and contraction families."""

from collections.abc import Callable

from kgen.importers.ninja import convolutions
from kgen.importers.ninja.members import Form, Line, Member, layout, stored
from kgen.importers.ninja.names import Name
from kgen.importers.ninja.schedules import wish_of

_GEMM_SIZE = "m=4096, n=1024, k=512"
_BATCHED_SIZE = "g=16, m=512, n=512, k=256"
_SPLIT_SIZE = "m=256, n=1024, k=4096"
# The extents of the axes of m, n and k, by how many each has.
_EXTENTS = {2: ((30, 64), (32, 32), (16, 32)), 6: ((2, 3, 4, 5, 2, 8), (2, 2, 4, 2, 4, 8), (2, 2, 2, 2, 4, 8))}


def _lines(name: Name) -> tuple[Line, ...]:
    wish = wish_of(name)
    if wish.problems != "general":
        raise name.error("its schedule is one of a convolution")
    return wish.lines


def _gemm(name: Name, stem: str, dtypes: dict[str, str], statements: tuple[str, ...], size: str) -> list[Member]:
    """`statements` declare all but a and b."""
    g = "g" * name.family.startswith("batched")
    layouts = name.expect(f"{g}(?:mk|km)_{g}(?:kn|nk)_{g}mn", "layouts").split("_")[:2]
    form = Form(name.family, stem, (tuple(dtypes), ("A", "B")), ("a: TA[A]", "b: TB[B]", *statements))
    return [Member(form, (tuple(dtypes.values()), tuple(map(layout, layouts))), (size,), _lines(name), name.at)]


def _statistics(name: Name) -> list[Member]:
    batched, adds = name.family.startswith("batched"), "bias_add" in name.family
    name.expect("gemm_bias_add_mean_squaremean" if adds else name.family, "its family's name")
    a, b, c, first, second = name.dtypes(5)
    if first != second:
        raise name.error("its two statistics have different types")
    rows, reduction = ("g, m", "sum") if batched else ("m", "mean")
    statements = (
        *(("bias: TC[n]", "addend: TC[m, n]") if adds else ()),
        f"let v = matmul(a, b){' + bias + addend' * adds}",
        f"out c: TC[{rows}, n] = v",
        f"out r0: TR[{rows}] = {reduction}(v over n)",
        f"out r1: TR[{rows}] = {reduction}(v * v over n)",
    )
    dtypes = {"TA": a, "TB": b, "TC": c, "TR": first}
    return _gemm(name, name.family, dtypes, statements, _BATCHED_SIZE if batched else _GEMM_SIZE)


def _split(name: Name) -> list[Member]:
    name.expect("gemm", "its family's name")
    a, b, c = name.dtypes(3)
    output = f"out c: TC[m, n] = {stored('matmul(a, b)', c, whole=True)}"
    return _gemm(name, name.family, {"TA": a, "TB": b, "TC": c}, (output,), _SPLIT_SIZE)


def _quantised(name: Name) -> list[Member]:
    name.expect("quantization", "its family's name")
    if name.expect("gemm|conv2d", "gemm or conv2d") == "conv2d":
        return convolutions.quantised(name)
    name.expect("i8_i8_i8", "its three int8 types")
    statements = ("scale: f32", f"out c: s8[m, n] = {stored('scale * matmul(a, b)', 's8')}")
    return _gemm(name, "gemm_quantization", {"TA": "s8", "TB": "s8"}, statements, f"{_GEMM_SIZE}, scale=0.001")


def _contraction(name: Name) -> list[Member]:
    bilinear = name.expect(name.family, "its family's name") == "contraction_bilinear"
    rank = name.choose({f"m{x}_n{x}_k{x}": x for x in _EXTENTS}, "its ranks")
    compute, (dtype, *others) = name.compute_type(), name.dtypes(3 + bilinear)
    if set(others) != {dtype}:
        raise name.error("its tensors have different types")
    fast_a, fast_b, *_ = list(name.expect("[km][kn]n" + "n" * bilinear, "layouts"))
    m, n, k = (", ".join(f"{group}{axis}" for axis in range(rank)) for group in "mnk")
    statements = (
        f"a: T[{m}, {k}]" if fast_a == "k" else f"a: T[{k}, {m}]",
        f"b: T[{n}, {k}]" if fast_b == "k" else f"b: T[{k}, {n}]",
        *[f"d: T[{m}, {n}]"] * bilinear,
        "alpha: f32 = 1",
        *["beta: f32 = 1"] * bilinear,
        f"out e: T[{m}, {n}] = {stored('alpha * matmul(C(a), C(b))' + ' + beta * d' * bilinear, dtype)}",
    )
    extents = zip("mnk", _EXTENTS[rank], strict=True)
    size = ", ".join(f"{group}{axis}={x}" for group, each in extents for axis, x in enumerate(each))
    form = Form(name.family, f"{name.family}_{rank}d_{fast_a}{fast_b}", (("T", "C"),), statements)
    return [Member(form, ((dtype, compute or dtype),), (size,), _lines(name), name.at)]


READERS: dict[str, Callable[[Name], list[Member]]] = {
    **dict.fromkeys(("gemm_reduce", "batched_gemm_reduce", "gemm_bias_add_reduce"), _statistics),
    "gemm_universal_reduce": _split,
    "quantization": _quantised,
    **dict.fromkeys(("contraction_scale", "contraction_bilinear"), _contraction),
}
