"""A matmul by cuBLASLt, on the operands as they lie and with what it can fuse; by `torch.einsum` if it is no GEMM."""

import string
from dataclasses import dataclass
from typing import Any

import torch

from kgen.bench.eager import Dims, Eager, Named
from kgen.bench.products import Affine, affine, factors
from kgen.model.graph import Load, Node, Product


@dataclass(frozen=True)
class _Gemm:
    """Views of the three tensors as matrices, or as stacks of them."""

    a: Any
    b: Any
    out: Any
    result: Named
    columns: Dims


def matmul(eager: Eager, node: Node) -> Named | None:
    found = affine(eager, node)
    if not found or found.product.windows:
        return None
    a, b = factors(eager, found.product)
    if gemm := _as_gemm(eager, a, b, found):
        return _fused(eager, gemm, found)
    if node is not found.product:
        return None
    letters = dict(zip(dict.fromkeys(a.dims + b.dims), string.ascii_letters, strict=False))
    left, right, result = ("".join(letters[dim] for dim in dims) for dims in (a.dims, b.dims, node.dims))
    eager.calls.append("einsum")
    return Named(torch.einsum(f"{left},{right}->{result}", a.tensor, b.tensor), node.dims)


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


def _as_gemm(eager: Eager, a: Named, b: Named, found: Affine) -> _Gemm | None:
    """A way to see the product as one GEMM that copies nothing and writes the output's layout."""
    node = found.product
    output = next((t for t in eager.program.outputs if set(t.dims) == set(node.dims)), None)
    dims = output.dims if output else node.dims
    fastest = next((dim for dim in reversed(dims) if eager.sizes[dim] > 1 and (dim in a.dims) != (dim in b.dims)), None)
    if fastest in a.dims and eager.extent(tuple(dim for dim in dims if dim not in a.dims)) > 1:
        a, b = b, a
    rows, columns = (tuple(dim for dim in dims if dim not in other.dims) for other in (b, a))
    summed = tuple(dim for dim in a.dims if dim in node.over)
    old = [term for _, term in found.addends if isinstance(term, Load) and output and term.tensor == output.name]
    wide = a.tensor.is_cuda and not found.addends and found.alpha == 1 and output and output.dtype.name == "f32"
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
    columns = gemm.columns
    a, b, out, result = gemm.a, gemm.b, gemm.out, gemm.result
    is_flat, activation = out.dim() == 2, found.activation
    addends = [(factor, term, eager.operand(term, result.dims)) for factor, term in found.addends]
    old = next((item for item in addends if item[2] is result.tensor), None)
    bias = next((item for item in addends if _is_bias(eager, item[1], item[2], columns, out.dtype)), None)
    if old or not (bias and is_flat):
        bias = None
    addends = [item for item in addends if item is not old and item is not bias]
    if bias:
        vector = eager.value(bias[1]).aligned(tuple(dict.fromkeys(columns + bias[1].dims))).reshape(-1)
        if activation and not addends and (out.is_cuda or activation == "relu"):  # on a CPU its GELU is erf's
            torch._addmm_activation(
                vector, a, b, beta=bias[0], alpha=found.alpha, use_gelu=activation != "relu", out=out
            )
            eager.calls.append(f"addmm with {activation}")
            activation = None
        else:
            torch.addmm(vector, a, b, beta=bias[0], alpha=found.alpha, out=out)
            eager.calls.append("addmm")
    elif old or found.alpha != 1:
        (out.addmm_ if is_flat else out.baddbmm_)(a, b, beta=old[0] if old else 0, alpha=found.alpha)
        eager.calls.append("addmm" if is_flat else "baddbmm")
    else:
        widening = {"out_dtype": out.dtype} if out.dtype != a.dtype else {}
        (torch.mm if is_flat else torch.bmm)(a, b, out=out, **widening)
        eager.calls.append("mm" if is_flat else "bmm")
    for factor, _, addend in addends:
        result.tensor.add_(addend, alpha=factor)
    if activation == "gelu_tanh":
        return Named(torch.nn.functional.gelu(result.tensor, approximate="tanh"), result.dims)
    return Named(result.tensor.relu_(), result.dims) if activation else result


def _is_bias(eager: Eager, node: Node, value: Any, columns: Dims, dtype: Any) -> bool:
    """Whether it is a vector along the columns, which cuBLASLt adds in its epilogue."""
    lengths = [{dim for dim in dims if eager.sizes[dim] > 1} for dims in (node.dims, columns)]
    return bool(torch.is_tensor(value) and value.dtype == dtype and lengths[0] == lengths[1])
