"""The ways in which a skilled PyTorch user could compute a problem. docs/bench.md lists them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kgen.bench.convolution import convolution
from kgen.bench.eager import Eager, Rule, Tensors
from kgen.bench.matmul import matmul, pure_matmul
from kgen.bench.norms import norm
from kgen.bench.operations import torch_dtype
from kgen.bench.products import beneath_widening
from kgen.model.graph import Cast, Load, Node
from kgen.model.program import Program
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import BF16, F16, DType

# "whole" is all of the kernel's work; "bare" is its product alone; "copy" moves as many bytes and computes nothing.
Role = Literal["whole", "bare", "copy", "compiled"]


@dataclass(frozen=True)
class Peer:
    name: str
    role: Role
    calls: str  # the library calls that it makes
    run: Callable[[Tensors], Sequence[Any]]  # to the outputs, if its role is "whole" or "compiled"


def configure(program: Program) -> None:
    """Give PyTorch the liberties that the kernel takes, and no others."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in program.math
    torch.backends.cudnn.benchmark = True


def stand_ins(program: Program) -> dict[str, DType]:
    """The 16-bit type in which the peers get each 8-bit operand of a product. Converting to it is not timed.

    It holds every value exactly. Where nothing calls for f16 it is bf16, in which sums of bytes cannot overflow.
    """
    operands = [beneath_widening(arg) for node in program.products for arg in node.args]
    dtype = F16 if F16 in (node.dtype for node in (*operands, *program.results)) else BF16
    loads = (node.args[0] if isinstance(node, Cast) and node.dtype == dtype else node for node in operands)
    return {node.tensor: dtype for node in loads if isinstance(node, Load) and node.dtype.bits <= 8}


def prepared(program: Program, tensors: Tensors) -> Tensors:
    return {**tensors, **{name: tensors[name].to(torch_dtype(dtype)) for name, dtype in stand_ins(program).items()}}


def is_bare(program: Program) -> bool:
    """Whether the kernel is a product and nothing more."""
    (result, *others), product = program.results, program.products[:1]
    return not others and (result.args if isinstance(result, Cast) else (result,)) == product


def peers_of(program: Program, sizes: Values, scalars: Scalars, sample: Tensors, compiled: bool) -> Iterator[Peer]:
    """`sample` is one set of operands, on which each peer is run once."""
    outputs = [(node, tensor.dims) for node, tensor in zip(program.results, program.outputs, strict=True)]
    bare = [(node, _layout(program, node)) for node in program.products]
    # A lone number is better had on the host, where it can become a GEMM's alpha.
    scalars = {**scalars, **{tensor.name: sample[tensor.name].item() for tensor in program.inputs if not tensor.axes}}
    notes = [f"{dtype} stands in for {program.tensors[name].dtype}" for name, dtype in stand_ins(program).items()]

    def peer(role: Role, rules: Sequence[Rule], blas: str | None = None) -> Peer:
        # Converting a stand-in's product to the output's type would be work that the real thing does not have.
        as_made = role == "bare" or (bool(notes) and is_bare(program))

        def evaluate(tensors: Tensors) -> tuple[Eager, list[Any]]:
            if blas:
                torch.backends.cuda.preferred_blas_library(blas)
            eager = Eager(program, sizes, scalars, tensors, rules)
            if as_made:
                return eager, [eager.value(node).aligned(dims) for node, dims in bare]
            return eager, [eager.output(node, dims) for node, dims in outputs]

        calls = evaluate(sample)[0].calls
        return Peer(_name(program, calls), role, ", ".join(dict.fromkeys(calls + notes)), lambda x: evaluate(x)[1])

    on_gpu = all(tensor.is_cuda for tensor in sample.values())
    plain: list[Rule] = [norm, matmul, convolution]
    roles: list[Role] = ["whole", "bare"] if program.products and not is_bare(program) else ["whole"]
    for role in roles:
        yield (first := peer(role, plain, "cublas" if on_gpu else None))
        if first.name in ("cuBLASLt", "PyTorch") and program.products and on_gpu:
            second = peer(role, plain, "cublaslt")
            yield Peer(second.name, role, f"{second.calls}, preferring cuBLASLt", second.run)
    if program.windows and on_gpu:
        fused = peer("whole", [functools.partial(convolution, fuse=True), *plain])
        if "cudnn_convolution_relu" in fused.calls:
            yield fused
    if compiled:
        yield _compiled(peer("whole", [norm, pure_matmul, convolution]), sample)


def _layout(program: Program, node: Node) -> tuple[str, ...]:
    return next((tensor.dims for tensor in program.outputs if set(tensor.dims) == set(node.dims)), node.dims)


def _name(program: Program, calls: Sequence[str]) -> str:
    if program.windows:
        return "cuDNN"
    if "einsum" in calls:
        return "torch.einsum"
    return "cuBLASLt" if program.products and len(program.outputs) == 1 else "PyTorch"


def _compiled(eager: Peer, sample: Tensors) -> Peer:
    """The compiler is given the eager peer's trace, since it could not follow the interpreter that makes the calls."""
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.compiler.reset()
    trace = make_fx(lambda *tensors: eager.run(dict(zip(sample, tensors, strict=True))))(*sample.values())
    function = torch.compile(trace, fullgraph=True, dynamic=False)
    return Peer("torch.compile", "compiled", "", lambda tensors: function(*tensors.values()))
