"""One `cublasLtMatmul`, by the fastest of the algorithms that cuBLASLt suggests. Names and values are cublasLt.h's.

PyTorch takes the first suggestion, and leaves out epilogues that the library has.
"""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import torch

from kgen.bench.environment import WORKSPACE_BYTES
from kgen.check.timing import Call

_SUGGESTIONS = 8
_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_EPILOGUE_DEFAULT, _EPILOGUE_BIAS = 1, 4
_EPILOGUES = {None: 0, "relu": 2, "gelu_tanh": 32}
_DESC_TRANSA, _DESC_TRANSB, _DESC_EPILOGUE, _DESC_BIAS_POINTER = 3, 4, 7, 8
_LAYOUT_BATCH_COUNT, _LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
_PREF_MAX_WORKSPACE_BYTES, _PREF_MIN_ALIGNMENT_A_BYTES = 1, 5  # those of B, C and D follow
_FULL_ALIGNMENT = 256


class _Suggestion(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


@dataclass(frozen=True)
class Heats:
    """How algorithms are timed against each other: as the race will time the winner, on as many sets of operands."""

    sets: int
    race: Callable[[Sequence[Sequence[Call]]], list[float]]


@dataclass(frozen=True)
class Gemm:
    """out = activation(alpha * a @ b + beta * c + bias), for matrices or stacks of them."""

    a: Any
    b: Any
    out: Any
    c: Any  # its memory is laid out as `out` is, and may be the same
    bias: Any  # None, or a dense vector along the columns
    alpha: float
    beta: float
    activation: str | None


@dataclass(frozen=True)
class _Matrix:
    """As cuBLASLt has it: column by column."""

    dtype: Any
    rows: int
    columns: int
    leading: int
    batch: int
    batch_stride: int
    transposed: bool


@dataclass(frozen=True)
class _Form:
    """All that decides which algorithms there are, and which is fastest."""

    swapped: bool  # it is the transposed product, b.T @ a.T
    matrices: tuple[_Matrix, _Matrix, _Matrix]  # A, B, and both C and D
    alignments: tuple[int, ...]  # of A, B, C, D and the bias
    compute: int
    epilogue: int
    reads_c: bool


_Launch = Callable[[Gemm], None]
_winners: dict[tuple[_Form, ...], _Launch] = {}


def multiply(gemm: Gemm, heats: Heats) -> bool:
    """Launches it on the current stream, unless its strides are no GEMM's.

    The first call of each form runs the heats, and so must not be captured.
    """
    forms = tuple(_forms(gemm))
    if not forms:
        return False
    if forms not in _winners:
        _winners[forms] = _fastest(forms, gemm, heats)
    _winners[forms](gemm)
    return True


def _forms(gemm: Gemm) -> Iterator[_Form]:
    """A bias runs along D's rows, so only the transposed product can have ours. A vector may go either way."""
    tf32 = gemm.a.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32
    compute = _COMPUTE_64F if gemm.a.dtype == torch.float64 else _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F
    epilogue = _EPILOGUES[gemm.activation] | _EPILOGUE_BIAS * (gemm.bias is not None) or _EPILOGUE_DEFAULT
    for swapped in (True, False) if gemm.bias is None else (True,):
        a, b, d = (gemm.b.mT, gemm.a.mT, gemm.out.mT) if swapped else (gemm.a, gemm.b, gemm.out)
        of_a, of_b, of_d = _operand(a), _operand(b), _matrix(d, transposed=False)
        if of_a and of_b and of_d:
            pointers = (x.data_ptr() for x in (a, b, gemm.c, d, gemm.bias) if x is not None)
            alignments = tuple(math.gcd(pointer, _FULL_ALIGNMENT) for pointer in pointers)
            yield _Form(swapped, (of_a, of_b, of_d), alignments, compute, epilogue, gemm.beta != 0)


def _operand(x: Any) -> _Matrix | None:
    """A vector is best called one long column, which can be loaded in wide pieces."""
    ways = filter(None, (_matrix(x, transposed=False), _matrix(x.mT, transposed=True)))
    return max(ways, key=lambda matrix: matrix.rows, default=None)


def _matrix(x: Any, transposed: bool) -> _Matrix | None:
    """The stride of an axis of length 1 means nothing in PyTorch."""
    rows, columns = x.shape[-2:]
    leading = x.stride(-1) if columns > 1 else rows
    if (rows > 1 and x.stride(-2) != 1) or leading < rows:
        return None
    batch, batch_stride = (len(x), x.stride(0)) if x.dim() == 3 else (1, 0)
    return _Matrix(x.dtype, rows, columns, leading, batch, batch_stride, transposed)


def _fastest(forms: Sequence[_Form], gemm: Gemm, heats: Heats) -> _Launch:
    # The heats have outputs of their own, since ours may be read.
    sets = [_copy(gemm, ["out"]), *(_copy(gemm, ["a", "b", "out", "bias"]) for _ in range(heats.sets - 1))]
    launches = []
    for launch in (launch for form in forms for launch in _suggested(form, gemm)):
        with contextlib.suppress(NotImplementedError):
            launch(sets[0])
            launches.append(launch)
    if not launches:
        raise NotImplementedError("cuBLASLt has no algorithm for it")
    times = heats.race([[functools.partial(launch, operands) for operands in sets] for launch in launches])
    return launches[times.index(min(times))]


def _copy(gemm: Gemm, names: Sequence[str]) -> Gemm:
    """With `c` and these tensors in other memory, at the same strides."""

    def copied(x: Any) -> Any:
        span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
        return x.as_strided([span], [1]).clone().as_strided(x.shape, x.stride())

    copies = {name: copied(x) for name in names if (x := getattr(gemm, name)) is not None}
    return replace(gemm, **copies, c=copies["out"] if gemm.c is gemm.out else copied(gemm.c))


def _suggested(form: _Form, sample: Gemm) -> list[_Launch]:
    """The descriptors take a few hundred bytes, and are kept as long as the process lives."""
    scale_type, scalar = (torch.float64, c_double) if form.compute == _COMPUTE_64F else (torch.float32, c_float)
    description = _create("MatmulDesc", form.compute, _TYPES[scale_type])
    _set("MatmulDesc", description, _DESC_TRANSA, c_int32(form.matrices[0].transposed))
    _set("MatmulDesc", description, _DESC_TRANSB, c_int32(form.matrices[1].transposed))
    _set("MatmulDesc", description, _DESC_EPILOGUE, c_uint32(form.epilogue))
    of_a, of_b, of_d = map(_layout, form.matrices)

    def point_at_bias(gemm: Gemm) -> None:
        if gemm.bias is not None:
            _set("MatmulDesc", description, _DESC_BIAS_POINTER, _pointer(gemm.bias))

    def launch(suggestion: _Suggestion, gemm: Gemm) -> None:
        point_at_bias(gemm)
        a, b = (gemm.b, gemm.a) if form.swapped else (gemm.a, gemm.b)
        product = byref(scalar(gemm.alpha)), _pointer(a), of_a, _pointer(b), of_b
        result = byref(scalar(gemm.beta)), _pointer(gemm.c), of_d, _pointer(gemm.out), of_d
        workspace = _pointer(_workspace(gemm.out.device)), c_size_t(WORKSPACE_BYTES)
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call("Matmul", _handle(), description, *product, *result, byref(suggestion.algo), *workspace, stream)

    point_at_bias(sample)  # the heuristic looks at its alignment
    preference = _create("MatmulPreference")
    _set("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
    for attribute, alignment in enumerate(form.alignments[:4], _PREF_MIN_ALIGNMENT_A_BYTES):
        _set("MatmulPreference", preference, attribute, c_uint32(alignment))
    suggestions, count = (_Suggestion * _SUGGESTIONS)(), c_int()
    with contextlib.suppress(NotImplementedError):
        question = _handle(), description, of_a, of_b, of_d, of_d, preference
        _call("MatmulAlgoGetHeuristic", *question, _SUGGESTIONS, suggestions, byref(count))
    return [functools.partial(launch, found) for found in suggestions[: count.value] if found.state == 0]


def _layout(matrix: _Matrix) -> c_void_p:
    extents = c_uint64(matrix.rows), c_uint64(matrix.columns), c_int64(matrix.leading)
    layout = _create("MatrixLayout", _TYPES[matrix.dtype], *extents)
    if matrix.batch > 1:
        _set("MatrixLayout", layout, _LAYOUT_BATCH_COUNT, c_int32(matrix.batch))
        _set("MatrixLayout", layout, _LAYOUT_STRIDED_BATCH_OFFSET, c_int64(matrix.batch_stride))
    return layout


def _pointer(tensor: Any) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _create(kind: str, *arguments: Any) -> c_void_p:
    made = c_void_p()
    _call(f"{kind}Create", byref(made), *arguments)
    return made


def _set(kind: str, owner: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", owner, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _call(name: str, *arguments: Any) -> None:
    """A bare Python number goes as a C `int`."""
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        cause = _library().cublasLtGetStatusName(status).decode()
        kind = MemoryError if cause == "CUBLAS_STATUS_ALLOC_FAILED" else NotImplementedError
        raise kind(f"cublasLt{name} returned {cause}")


@functools.cache
def _library() -> Any:
    """The very copy that PyTorch has loaded."""
    library = ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}", os.RTLD_NOLOAD)
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


@functools.cache
def _handle() -> c_void_p:
    return _create("")


@functools.cache
def _workspace(device: Any) -> Any:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
