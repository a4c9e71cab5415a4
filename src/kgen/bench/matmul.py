"""A matmul by cuBLASLt, on the operands as they lie and with what it can fuse; by `torch.einsum` if it is no GEMM."""

import string
from dataclasses import dataclass
from typing import Any

import torch

from kgen.bench import cublaslt
from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.products import Affine, affine, factors
from kgen.model.graph import Load, Node, Product

DIRECT_CALL = "cublasLtMatmul"


@dataclass(frozen=True)
class _Gemm:
    """Views of the three tensors as matrices, or as stacks of them."""

    a: Any
    b: Any
    out: Any
    result: Named
    columns: Dims


@dataclass(frozen=True, eq=False)
class _Addend:
    factor: float
    node: Node
    value: Any  # a number, or a tensor with the result's axes


def matmul(eager: Eager, node: Node) -> Named | None:
    found = affine(eager, node)
    if not found or found.product.windows:
        return None
    a, b = factors(eager, found.product)
    if gemm := _as_gemm(eager, a, b, found, widens=a.tensor.is_cuda and not found.addends and found.alpha == 1):
        return _fused(eager, gemm, found)
    if node is not found.product:
        return None
    letters = dict(zip(dict.fromkeys(a.dims + b.dims), string.ascii_letters, strict=False))
    left, right, result = ("".join(letters[dim] for dim in dims) for dims in (a.dims, b.dims, node.dims))
    eager.calls.append("einsum")
    return Named(torch.einsum(f"{left},{right}->{result}", a.tensor, b.tensor), node.dims)


def direct_matmul(heats: cublaslt.Heats, eager: Eager, node: Node) -> Named | None:
    """One call of the library itself, which takes a whole matrix, a bias and an activation at once, at any size."""
    found = affine(eager, node)
    if not found or found.product.windows:
        return None
    gemm = _as_gemm(eager, *factors(eager, found.product), found, widens=True)
    if not gemm:
        return None
    addends, result = _addends(eager, gemm, found), gemm.result.tensor
    old = next((x for x in addends if x.value is result), None)
    bias = next((x for x in addends if x is not old and x.factor == 1 and _is_bias(eager, x, gemm)), None)
    matrix = old or next((x for x in addends if x is not bias and _lies_as(x.value, result)), None)
    rest = [x for x in addends if x is not matrix and x is not bias]
    activation = None if rest else found.activation
    c = matrix.value if matrix and not old else gemm.out
    vector = _vector(eager, bias, gemm).contiguous() if bias else None
    beta = matrix.factor if matrix else 0
    if not cublaslt.multiply(cublaslt.Gemm(gemm.a, gemm.b, gemm.out, c, vector, found.alpha, beta, activation), heats):
        return None
    fused = " and ".join(filter(None, ("a matrix" if matrix else None, "bias" if bias else None, activation)))
    eager.calls.append(f"{DIRECT_CALL} with {fused}" if fused else DIRECT_CALL)
    return _finished(gemm.result, rest, found.activation if rest else None)


def pure_matmul(eager: Eager, node: Node) -> Named | None:
    """The product alone, with nothing written in place: the form in which `torch.compile` does its own fusing."""
    if not isinstance(node, Product) or node.windows:
        return None
    a, b = factors(eager, node)
    rows, columns = (tuple(dim for dim in node.dims if dim not in other.dims) for other in (b, a))
    batch = tuple(dim for dim in node.dims if dim not in rows + columns)
    left, right = (
        x.aligned(batch + m + n).reshape([eager.extent(batch)] * bool(batch) + [eager.extent(m), eager.extent(n)])
        for x, m, n in ((a, rows, node.over), (b, node.over, columns))
    )
    return Named((left @ right).view(eager.shape(batch + rows + columns)), batch + rows + columns)


def _as_gemm(eager: Eager, a: Named, b: Named, found: Affine, widens: bool) -> _Gemm | None:
    """A way to see the product as one GEMM that copies nothing and writes the output's layout.

    `widens` says that the call can write f32 from 16-bit operands.
    """
    node = found.product
    output = next((t for t in eager.program.outputs if set(t.dims) == set(node.dims)), None)
    dims = output.dims if output else node.dims
    fastest = next((dim for dim in reversed(dims) if eager.sizes[dim] > 1 and (dim in a.dims) != (dim in b.dims)), None)
    if fastest in a.dims and eager.extent(tuple(dim for dim in dims if dim not in a.dims)) > 1:
        a, b = b, a
    rows, columns = (tuple(dim for dim in dims if dim not in other.dims) for other in (b, a))
    summed = tuple(dim for dim in a.dims if dim in node.over)
    old = [term for _, term in found.addends if isinstance(term, Load) and output and term.tensor == output.name]
    old = old if len(eager.program.products) == 1 else []  # another product may yet read it
    wide = widens and a.tensor.itemsize == 2 and output and output.dtype.name == "f32"
    memory = a.tensor.new_empty(eager.shape(dims), dtype=torch.float32 if wide else None)
    result = eager.value(old[0]) if old and eager.value(old[0]).tensor.dtype == memory.dtype else Named(memory, dims)
    # Dimensions that cannot join the rows or the columns may still be a batch, along which one operand stays put.
    for m, n in ((rows, columns), (rows[-1:], columns), (rows, columns[-1:]), (rows[-1:], columns[-1:])):
        batch = tuple(dim for dim in dims if dim not in m + n)
        views = [
            _matrices(eager, *parts) for parts in ((a, batch, m, summed), (b, batch, summed, n), (result, batch, m, n))
        ]
        if all(view is not None for view in views):
            return _Gemm(views[0], views[1], views[2], result, n)
    return None


def _matrices(eager: Eager, value: Named, batch: Dims, rows: Dims, columns: Dims) -> Any:
    dims = batch + rows + columns
    shape = [eager.extent(group) for group in (batch, rows, columns)]
    try:
        return value.aligned(dims).expand(eager.shape(dims)).view(shape[shape[0] == 1 :])
    except RuntimeError:
        return None


def _fused(eager: Eager, gemm: _Gemm, found: Affine) -> Named:
    """PyTorch's calls take either a bias or the old output."""
    a, b, out = gemm.a, gemm.b, gemm.out
    is_flat, activation = out.dim() == 2, found.activation
    addends = _addends(eager, gemm, found)
    old = next((x for x in addends if x.value is gemm.result.tensor), None)
    bias = next((x for x in addends if is_flat and not old and _is_bias(eager, x, gemm)), None)
    rest = [x for x in addends if x is not old and x is not bias]
    if bias:
        vector = _vector(eager, bias, gemm)
        if activation and not rest and (out.is_cuda or activation == "relu"):  # on a CPU its GELU is erf's
            torch._addmm_activation(
                vector, a, b, beta=bias.factor, alpha=found.alpha, use_gelu=activation != "relu", out=out
            )
            eager.calls.append(f"addmm with {activation}")
            activation = None
        else:
            torch.addmm(vector, a, b, beta=bias.factor, alpha=found.alpha, out=out)
            eager.calls.append("addmm")
    elif old or found.alpha != 1:
        (out.addmm_ if is_flat else out.baddbmm_)(a, b, beta=old.factor if old else 0, alpha=found.alpha)
        eager.calls.append("addmm" if is_flat else "baddbmm")
    else:
        widening = {"out_dtype": out.dtype} if out.dtype != a.dtype else {}
        (torch.mm if is_flat else torch.bmm)(a, b, out=out, **widening)
        eager.calls.append("mm" if is_flat else "bmm")
    return _finished(gemm.result, rest, activation)


def _finished(result: Named, addends: list[_Addend], activation: str | None) -> Named:
    """What the GEMM could not take is left to elementwise kernels."""
    for addend in addends:
        result.tensor.add_(addend.value, alpha=addend.factor)
    if activation == "gelu_tanh":
        return Named(torch.nn.functional.gelu(result.tensor, approximate="tanh"), result.dims)
    return Named(result.tensor.relu_(), result.dims) if activation else result


def _addends(eager: Eager, gemm: _Gemm, found: Affine) -> list[_Addend]:
    return [_Addend(factor, term, eager.operand(term, gemm.result.dims)) for factor, term in found.addends]


def _is_bias(eager: Eager, addend: _Addend, gemm: _Gemm) -> bool:
    """Whether it is a vector along the columns, which cuBLASLt adds in its epilogue."""
    lengths = [{dim for dim in dims if eager.sizes[dim] > 1} for dims in (addend.node.dims, gemm.columns)]
    return bool(torch.is_tensor(addend.value) and addend.value.dtype == gemm.out.dtype and lengths[0] == lengths[1])


def _vector(eager: Eager, bias: _Addend, gemm: _Gemm) -> Any:
    return eager.value(bias.node).aligned(tuple(dict.fromkeys(gemm.columns + bias.node.dims))).reshape(-1)


def _lies_as(value: Any, result: Any) -> bool:
    alike = torch.is_tensor(value) and (value.dtype, value.shape) == (result.dtype, result.shape)
    return bool(alike and value.is_contiguous() and result.is_contiguous())
