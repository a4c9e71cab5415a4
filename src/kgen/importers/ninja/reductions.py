"""CK's reduce, softmax and normalisation families.

CK picks the reduced axes at run time. Here they are part of the kernel: those that networks most often reduce.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

from kgen.importers.ninja.members import Form, Line, Member, layout, stored
from kgen.importers.ninja.names import Name
from kgen.tables.dtypes import DTYPES

_SCHEDULES = {
    "threadwise": {"lanes": "1", "split": "1", "cluster": "1"},
    "blockwise": {"lanes": "256", "split": "1", "cluster": "1"},
    "multiblock_atomic_add": {"split": "4", "cluster": "1"},
}
# With its NaN switch off, CK's extremes skip NaN.
_OPERATIONS = {"add": "sum", "avg": "mean", "norm2": "norm2", "max": "nanmax", "min": "nanmin", "amax": "nanamax"}
# They start from a finite value, which is the result of a row that holds nothing else.
_STARTS = {"nanmax": "fmax({}, -{})", "nanmin": "fmin({}, {})", "nanamax": "fmax({}, 0)"}
_SHAPES = {
    1: {"n": 65536},
    2: {"n": 4096, "c": 256},
    3: {"n": 16, "w": 49, "c": 128},
    4: {"n": 8, "h": 14, "w": 14, "c": 64},
    5: {"n": 2, "d": 4, "h": 14, "w": 14, "c": 64},
    6: {"n": 2, "d": 4, "h": 14, "w": 14, "g": 2, "c": 32},
}
# (rank, the reduced axes)
_REDUCED = ((2, "c"), (4, "c"), (4, "nhw"), (4, "nhwc"))
_MORE_REDUCED = ((1, "n"), (2, "nc"), (3, "nwc"), (5, "dhw"), (5, "ndhwc"), (6, "dhw"), (6, "ndhwgc"))
_SOFTMAX_SHAPES = {3: {"b": 64, "i": 128, "j": 128}, 4: {"b": 8, "h": 8, "i": 128, "j": 128}}
_ROWS_SIZE = "m=4096, n=1024"


def _size(shape: dict[str, int]) -> str:
    return ", ".join(f"{dim}={extent}" for dim, extent in shape.items())


def _reduce(name: Name) -> Iterator[Member]:
    name.expect("reduce", "its family's name")
    knobs = name.choose(_SCHEDULES, "a schedule")
    dtypes, operation = name.dtypes(3), name.choose(_OPERATIONS, "an operation")
    # This one object has more ranks, and kernels that let NaN through as well.
    more = knobs is _SCHEDULES["blockwise"] and operation == "nanamax" and set(dtypes) == {"f32"}
    for function, (rank, reduced) in itertools.product((operation, *["amax"] * more), _REDUCED + _MORE_REDUCED * more):
        shape = _SHAPES[rank]
        axes = layout(dim for dim in shape if dim not in reduced), layout(reduced)
        for form in _reductions(function, dtypes, rank):
            yield Member(form, ((function,), tuple(dtypes), axes), (_size(shape),), (Line.of(knobs),), name.at)


def _reductions(function: str, dtypes: list[str], rank: int) -> Iterator[Form]:
    accumulator, value = DTYPES[dtypes[1]], "F(TA(x) over R)"
    if accumulator.is_float and function in _STARTS:
        value = _STARTS[function].format(value, accumulator.largest)
    elif not accumulator.is_float and function == "mean":
        value = "TA(trunc(F(f64(x) over R)))"  # a truncating division, which f64 does exactly
    output = f"out y: TY[K] = {stored(f'alpha * {value} + beta * old(y)', dtypes[2], not accumulator.is_float)}"
    statements = (f"x: TX{layout(_SHAPES[rank])}", "alpha: TA = 1", "beta: TA = 0", output)
    variables = (("F",), ("TX", "TA", "TY"), ("K", "R"))
    yield Form("reduce", f"reduce{rank}d", variables, statements)
    if function.endswith(("max", "min")):
        position = function.replace("nan", "nanarg") if function.startswith("nan") else f"arg{function}"
        index = f"out index: s32[K] = {position}(TA(x) over R)"
        yield Form("reduce", f"reduce{rank}d_indexed", variables, (*statements, index))


def _softmax(name: Name) -> list[Member]:
    name.expect("softmax", "its family's name")
    dtypes, rank = name.dtypes(2), name.choose({f"rank{x}": x for x in _SOFTMAX_SHAPES}, "a rank")
    count = name.choose({f"reduce{x}": x for x in range(1, rank + 1)}, "a count of reduced axes")
    dims = list(_SOFTMAX_SHAPES[rank])
    value = stored(f"alpha * softmax(x over {', '.join(dims[-count:])}) + beta * old(y)", dtypes[1])
    statements = (f"x: TX{layout(dims)}", "alpha: f32 = 1", "beta: f32 = 0", f"out y: TY{layout(dims)} = {value}")
    form = Form(name.family, f"softmax_rank{rank}_reduce{count}", (("TX", "TY"),), statements)
    return [Member(form, (tuple(dtypes),), (_size(_SOFTMAX_SHAPES[rank]),), (), name.at)]


def _normalize(name: Name) -> list[Member]:
    name.expect("normalize", "normalize")
    statements = (
        *("x: f16[m, n]", "mean: f32[m]", "mean_square: f32[m]", "gamma: f16[n]", "beta: f16[n]", "eps: f32 = 1e-4"),
        "out y: f16[m, n] = (x - mean) * rsqrt(mean_square - mean * mean + eps) * gamma + beta",
    )
    form = Form(name.family, "normalize", (), statements, "After gemm_reduce, this completes a layer norm.")
    return [Member(form, (), (_ROWS_SIZE,), (), name.at)]


def _layer_norm(name: Name) -> list[Member]:
    name.expect(name.family, "its family's name")
    statements = (
        *("p: T[m, n]", "q: T[m, n]", "gamma: T[n]", "beta: T[n]", "eps: f32 = 1e-4", "let x = T(p + q)"),
        "out y: T[m, n] = (x - mean(x over n)) * rsqrt(var(x over n) + eps) * gamma + beta",
    )
    form = Form(name.family, name.family, (("T",),), statements)
    return [Member(form, (tuple(name.dtypes(1)),), (_ROWS_SIZE,), (), name.at)]


READERS: dict[str, Callable[[Name], Iterable[Member]]] = {
    "reduce": _reduce,
    "softmax": _softmax,
    "elementwise": _normalize,
    "elementwise_normalization": _layer_norm,
}
