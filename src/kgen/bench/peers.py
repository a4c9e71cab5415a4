"""The ways in which a skilled PyTorch user could compute a problem. docs/bench.md lists them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kgen.bench.convolution import convolution
from kgen.bench.cublaslt import Heats
from kgen.bench.eager import Eager, Rule, Tensors
from kgen.bench.matmul import DIRECT_CALL, direct_matmul, matmul, pure_matmul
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
_COMPILER_MODES = ("default", "max-autotune-no-cudagraphs")  # the race makes the graphs


@dataclass(frozen=True)
class Peer:
    name: str
    role: Role
    calls: str  # the library calls that it makes
    run: Callable[[Tensors], Sequence[Any]]  # to the outputs, if its role is "whole" or "compiled"


@dataclass(frozen=True)
class Refusal:
    """A way that did not work. It says nothing about kgen."""

    way: str
    role: Role
    error: str


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class only for its allocator's error. CUDA's and the libraries' come as text."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def configure(program: Program) -> None:
    """Give PyTorch the liberties that the kernel takes, and no others."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in program.math
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.benchmark_limit = 0  # all of its plans, and not the first ten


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


def peers_of(
    program: Program, sizes: Values, scalars: Scalars, sample: Tensors, compiled: bool, heats: Heats | None = None
) -> Iterator[Peer | Refusal]:
    """`sample` is one set of operands, on which each peer is run once. With `heats`, cuBLASLt is called directly."""
    peer = functools.partial(_peer, program, sizes, scalars, sample)
    on_gpu = all(tensor.is_cuda for tensor in sample.values())
    plain: list[Rule] = [norm, matmul, convolution]
    roles: list[Role] = ["whole", "bare"] if program.products and not is_bare(program) else ["whole"]
    for role in roles:
        yield (first := _tried("PyTorch", role, peer, plain, "cublas" if on_gpu else None))
        if not program.products or program.windows or (isinstance(first, Peer) and first.name == "torch.einsum"):
            continue
        if on_gpu:
            yield _tried("PyTorch, preferring cuBLASLt", role, peer, plain, "cublaslt")
        if heats:
            yield from _making(DIRECT_CALL, role, peer, [functools.partial(direct_matmul, heats), *plain])
    if program.windows and on_gpu:
        fusing = functools.partial(convolution, fuse=True)
        yield from _making("cudnn_convolution_relu", "whole", peer, [fusing, *plain])
    if compiled:
        yield from compiled_peers(program, sizes, scalars, sample)


def compiled_peers(program: Program, sizes: Values, scalars: Scalars, sample: Tensors) -> Iterator[Peer | Refusal]:
    """The compiler is given the eager peer's trace, since it could not follow the interpreter that makes the calls."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def compiled(role: Role, mode: str) -> Peer:
        eager = _peer(program, sizes, scalars, sample, role, [norm, pure_matmul, convolution])
        trace = make_fx(lambda *tensors: eager.run(dict(zip(sample, tensors, strict=True))))(*sample.values())
        function = torch.compile(trace, fullgraph=True, dynamic=False, mode=mode)
        function(*sample.values())
        return Peer("torch.compile", role, mode, lambda tensors: function(*tensors.values()))

    torch.compiler.reset()  # not between the modes, where it would discard the first
    for mode in _COMPILER_MODES:
        yield _tried(f"torch.compile, {mode}", "compiled", compiled, mode)


def _tried(way: str, role: Role, make: Callable[..., Peer], *arguments: Any) -> Peer | Refusal:
    try:
        return make(role, *arguments)
    except Exception as error:  # Inductor and Triton have classes of their own
        if is_out_of_memory(error):
            raise
        return Refusal(way, role, first_line(error))


def _making(call: str, role: Role, make: Callable[..., Peer], rules: Sequence[Rule]) -> Iterator[Peer | Refusal]:
    """The peer with these rules, unless they found no use for this call."""
    peer = _tried(call, role, make, rules)
    if isinstance(peer, Refusal) or call in peer.calls:
        yield peer


def _peer(
    program: Program,
    sizes: Values,
    scalars: Scalars,
    sample: Tensors,
    role: Role,
    rules: Sequence[Rule],
    blas: str | None = None,
) -> Peer:
    outputs = [(node, tensor.dims) for node, tensor in zip(program.results, program.outputs, strict=True)]
    bare = [(node, _layout(program, node)) for node in program.products]
    # A lone number is better had on the host, where it can become a GEMM's alpha.
    scalars = {**scalars, **{tensor.name: sample[tensor.name].item() for tensor in program.inputs if not tensor.axes}}
    notes = [f"{dtype} stands in for {program.tensors[name].dtype}" for name, dtype in stand_ins(program).items()]
    # Converting a stand-in's product to the output's type would be work that the real thing does not have.
    as_made = role == "bare" or (bool(notes) and is_bare(program))
    notes += ["preferring cuBLASLt"] * (blas == "cublaslt")

    def evaluate(tensors: Tensors) -> tuple[Eager, list[Any]]:
        if blas:
            torch.backends.cuda.preferred_blas_library(blas)
        eager = Eager(program, sizes, scalars, tensors, rules)
        if as_made:
            return eager, [eager.value(node).aligned(dims) for node, dims in bare]
        return eager, [eager.output(node, dims) for node, dims in outputs]

    calls = evaluate(sample)[0].calls
    return Peer(_name(program, calls), role, ", ".join(dict.fromkeys(calls + notes)), lambda x: evaluate(x)[1])


def _layout(program: Program, node: Node) -> tuple[str, ...]:
    return next((tensor.dims for tensor in program.outputs if set(tensor.dims) == set(node.dims)), node.dims)


def _name(program: Program, calls: Sequence[str]) -> str:
    if program.windows:
        return "cuDNN"
    if "einsum" in calls:
        return "torch.einsum"
    return "cuBLASLt" if program.products and len(program.outputs) == 1 else "PyTorch"
