"""The ways in which a skilled PyTorch user could compute a problem. docs/bench.md lists them."""

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from kgen.bench import attention, flex, grouped, picks, pools, quantised, rows
from kgen.bench.convolution import convolution
from kgen.bench.cublaslt import Heats
from kgen.bench.eager import Eager, Named, Rule, Tensors
from kgen.bench.matmul import DIRECT_CALL, direct_matmul, matmul, pure_matmul
from kgen.bench.norms import norm
from kgen.bench.operations import torch_dtype
from kgen.bench.products import beneath_widening
from kgen.bench.scatters import scatter
from kgen.gradient.backward import origin, wanted_by
from kgen.model.graph import Apply, Cast, Load, Node, Pick, Product, Reduce, Scatter, Segment, walk
from kgen.model.program import Program
from kgen.normal.routing import with_rows_sorted
from kgen.runtime.device import Scalars
from kgen.symbolic import Values
from kgen.tables.dtypes import BF16, F16, S64, DType

# "whole" is all of the kernel's work; "bare" is its product alone; "copy" moves as many bytes and computes nothing.
Role = Literal["whole", "bare", "copy", "compiled"]
_INDEXING: list[Rule] = [picks.pick, picks.narrow_factor, scatter, pools.pool, pools.windows, rows.along_rows]
# Other ways to write the same, each by the call that it makes and the kind of node that it may replace.
_ALTERNATIVES: list[tuple[str, type, Rule]] = [
    ("index", Pick, picks.indexed),
    ("interpolate", Pick, picks.interpolated),
    ("rotate_half", Pick, picks.rotated_half),
    ("cross_entropy", Pick, rows.cross_entropy),
    *((way, Scatter, functools.partial(scatter, way=way)) for way in ("index_put_", "embedding_dense_backward")),
]


@dataclass(frozen=True)
class Peer:
    name: str
    role: Role
    calls: str  # the library calls that it makes
    run: Callable[[Tensors], Sequence[Any]]  # to the outputs, if its role is "whole" or "compiled"
    prepares: bool = False  # its first run on a set of operands converts them, and must not be timed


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


def prepared(program: Program, sizes: Values, tensors: Tensors) -> Tensors:
    """Tensors of positions are int64, as PyTorch's users keep them. Converting them is not timed either.

    The ends of a product's groups stay as they are, since `_grouped_mm` takes int32.
    """
    kept = {grouping.position for grouping in grouped.groupings(program, sizes).values()}
    positions = [
        *(arg for node in program.nodes if isinstance(node, Pick) for arg in node.args[1:]),
        *(
            node.args[isinstance(node, Scatter)]
            for node in program.nodes
            if isinstance(node, Scatter | Segment) and node not in kept
        ),
    ]
    reached = walk(positions, stop=lambda node: not isinstance(node, Apply | Cast))
    loads = {node.tensor for node in reached if isinstance(node, Load) and not node.dtype.is_float}
    dtypes = {tensor.name: S64 for tensor in program.inputs if tensor.name in loads} | stand_ins(program)
    return {**tensors, **{name: tensors[name].to(torch_dtype(dtype)) for name, dtype in dtypes.items()}}


def is_bare(program: Program) -> bool:
    """Whether the kernel is a product and nothing more."""
    (result, *others), products = program.results, program.products
    return not others and (result.args if isinstance(result, Cast) else (result,)) == products


def plain_rules() -> list[Rule]:
    return [norm, matmul, convolution, *_INDEXING]


def attentions(program: Program) -> list[attention.Attention]:
    return list(filter(None, map(attention.attention_at, program.products)))


def peers_of(
    program: Program, sizes: Values, scalars: Scalars, sample: Tensors, modes: Sequence[str], heats: Heats | None = None
) -> Iterator[Peer | Refusal]:
    """`sample` is one set of operands, on which each peer is run once. With `heats`, cuBLASLt is called directly.

    `modes` are those of `torch.compile`.
    """
    if forward := _trained(program):
        yield from _with_backward(program, forward, sample, lambda x: peers_of(forward, sizes, scalars, x, modes))
        return
    peer = functools.partial(_peer, program, sizes, scalars, sample)
    on_gpu = all(tensor.is_cuda for tensor in sample.values())
    found, plain = attentions(program), plain_rules()
    if in_order := _in_groups(program, sizes):
        made = functools.partial(_peer, in_order, sizes, scalars, sample)
        tried = _tried(grouped.CALL, "whole", made, [grouped.grouped_mm, *plain])
        yield replace(tried, prepares=quantised.DENSE in tried.calls) if isinstance(tried, Peer) else tried
    if found:
        yield from _attention_peers(Eager(program, sizes, scalars, sample, plain, {}), peer, modes, heats)
    if all(one.is_small(sizes) for one in found) and (not in_order or grouped.copies_little(program, sizes)):
        yield from _eager_peers(program, _dense(peer) if quantised.quantised_operands(program) else peer, on_gpu, heats)
        yield from _quantised_peers(program, peer)
    if modes:
        yield from compiled_peers(program, sizes, scalars, sample, modes)


def _in_groups(program: Program, sizes: Values) -> Program | None:
    """With its rows sorted, if it has products in groups."""
    in_order = with_rows_sorted(program, sizes)
    return in_order if grouped.groupings(in_order, sizes) else None


def _trained(program: Program) -> Program | None:
    """The kernel with attention that this one is the gradient of."""
    return origin(program) if attentions(program) else None


def _with_backward(
    program: Program, forward: Program, sample: Tensors, peers: Callable[[Tensors], Iterator[Peer | Refusal]]
) -> Iterator[Peer | Refusal]:
    """Each of the forward's peers, and then autograd. kgen's gradient also runs the forward pass first."""
    wanted, given = wanted_by(program), [tensor.name for tensor in program.inputs if tensor not in forward.inputs]

    def leaves(tensors: Tensors) -> Tensors:
        return {x.name: tensors[x.name].detach().requires_grad_(x.name in wanted) for x in forward.inputs}

    def both(role: Role, peer: Peer) -> Peer:
        def run(tensors: Tensors) -> Sequence[Any]:
            outputs = peer.run(inputs := leaves(tensors))
            return list(torch.autograd.grad(outputs, [inputs[x] for x in wanted], [tensors[x] for x in given]))

        run(sample)
        return replace(peer, calls=f"{peer.calls}, autograd", run=run)

    for peer in peers(leaves(sample)):
        if isinstance(peer, Refusal) or peer.role != "bare":
            yield peer if isinstance(peer, Refusal) else _tried(peer.name, peer.role, both, peer)


Maker = Callable[..., Peer]  # of a role, some rules, and perhaps the BLAS library to prefer


def _eager_peers(program: Program, peer: Maker, on_gpu: bool, heats: Heats | None) -> Iterator[Peer | Refusal]:
    plain, has_matmul = plain_rules(), any(not node.windows for node in program.products)
    direct: list[Rule] = [functools.partial(direct_matmul, heats)] if heats and has_matmul else []
    roles: list[Role] = ["whole", "bare"] if len(program.products) == 1 and not is_bare(program) else ["whole"]
    for role in roles:
        yield (first := _tried("PyTorch", role, peer, plain, "cublas" if on_gpu else None))
        if not has_matmul or (isinstance(first, Peer) and first.name == "torch.einsum"):
            continue
        if on_gpu:
            yield _tried("PyTorch, preferring cuBLASLt", role, peer, plain, "cublaslt")
        if direct:
            yield from _making(DIRECT_CALL, role, peer, [*direct, *plain])
    if on_gpu and any(node.windows for node in program.products):
        fusing = functools.partial(convolution, fuse=True)
        yield from _making("cudnn_convolution_relu", "whole", peer, [fusing, *direct, *plain])
    for call, kind, rule in _ALTERNATIVES:
        if any(isinstance(node, kind) for node in program.nodes):
            yield from _making(call, "whole", peer, [rule, *plain])


def _dense(peer: Maker) -> Maker:
    def make(role: Role, rules: Sequence[Rule], blas: str | None = None) -> Peer:
        return replace(peer(role, [quantised.dense_weights, *rules], blas), prepares=True)

    return make


def _quantised_peers(program: Program, peer: Maker) -> Iterator[Peer | Refusal]:
    """They get the operands' own bits back, so nothing stands in for those."""
    for call, rule in quantised.kernels_for(program).items():
        for found in _making(call, "whole", peer, [rule, _bare_matmul, *_INDEXING]):
            yield replace(found, name=f"torch.{call}", calls=call, prepares=True) if isinstance(found, Peer) else found


def _bare_matmul(eager: Eager, node: Node) -> Named | None:
    """It leaves all that follows a product to other rules."""
    return matmul(eager, node) if isinstance(node, Product) else None


def _attention_peers(eager: Eager, peer: Maker, modes: Sequence[str], heats: Heats | None) -> Iterator[Peer | Refusal]:
    """FlexAttention takes seconds to compile, so unless that is asked for, it races only where it may well win."""
    program, found = eager.program, attentions(eager.program)
    direct: list[Rule] = [functools.partial(direct_matmul, heats)] if heats else []
    rules = [_without_scores, *direct, *plain_rules()]
    has_totals = any(isinstance(x, Reduce) and x.reduction.name == "logsumexp" for x in program.nodes)
    needs_flex = not all(attention.takes_sdpa(eager, one) for one in found)
    for backend in () if needs_flex else attention.backends_for(eager, found):
        for decoding in {False, all(attention.as_decoding(one, eager.sizes) for one in found)}:
            rule = functools.partial(attention.sdpa, backend=backend, decoding=decoding)
            yield _tried(backend + " of one token" * decoding, "whole", peer, [rule, *rules])
    may_win = has_totals or not all(attention.is_plain(eager, one) for one in found)
    if not modes and (may_win if is_attention(program) else needs_flex):
        torch.compiler.reset()  # or it would soon refuse to compile the same function again
        yield _flex_peer(peer, "default")


def _flex_peer(peer: Maker, mode: str) -> Peer | Refusal:
    rules = [functools.partial(flex.flex, mode=mode), _without_scores, *plain_rules()]
    return _tried(f"FlexAttention, {mode}", "whole", peer, rules)


def _without_scores(eager: Eager, node: Node) -> None:
    if any(node is one.scores and not one.is_small(eager.sizes) for one in attentions(eager.program)):
        raise NotImplementedError("it would have to hold all the scores in memory")


def compiled_peers(
    program: Program, sizes: Values, scalars: Scalars, sample: Tensors, modes: Sequence[str]
) -> Iterator[Peer | Refusal]:
    """The compiler is given the eager peer's trace, since it could not follow the interpreter that makes the calls."""
    from torch.fx.experimental.proxy_tensor import make_fx

    if forward := _trained(program):
        yield from _with_backward(program, forward, sample, lambda x: compiled_peers(forward, sizes, scalars, x, modes))
        return
    in_order = _in_groups(program, sizes)
    program = in_order or program
    peer = functools.partial(_peer, program, sizes, scalars, sample)
    facts = Eager(program, sizes, scalars, sample, plain_rules(), {})
    fused = functools.partial(attention.sdpa, backend=None)
    rules: list[Rule] = [fused, _without_scores, rows.cross_entropy, norm, pure_matmul, convolution, *_INDEXING]
    rules = [grouped.grouped_mm, *rules] if in_order else rules

    def compiled(role: Role, mode: str) -> Peer:
        eager = peer(role, rules)
        trace = make_fx(lambda *tensors: eager.run(dict(zip(sample, tensors, strict=True))))(*sample.values())
        function = torch.compile(trace, fullgraph=True, dynamic=False, mode=mode)
        function(*sample.values())
        return Peer("torch.compile", role, mode, lambda tensors: function(*tensors.values()))

    torch.compiler.reset()  # not between the modes, where it would discard the first
    for mode in modes:
        if is_attention(program) or not all(attention.takes_sdpa(facts, one) for one in attentions(program)):
            yield _flex_peer(peer, mode)
        else:
            yield _tried(f"torch.compile, {mode}", "compiled", compiled, mode)


def is_attention(program: Program) -> bool:
    """Whether that is all its products do. Then FlexAttention is what `torch.compile` has for it."""
    return 0 < len(program.products) == 2 * len(attentions(program))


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
    if isinstance(peer, Refusal) or call in re.split(", | with ", peer.calls):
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
    # A lone number is better had on the host, where it can become a GEMM's alpha.
    scalars = {**scalars, **{tensor.name: sample[tensor.name].item() for tensor in program.inputs if not tensor.axes}}
    notes = [f"{dtype} stands in for {program.tensors[name].dtype}" for name, dtype in stand_ins(program).items()]
    # Converting a stand-in's product to the output's type would be work that the real thing does not have.
    as_made = role == "bare" or (bool(notes) and is_bare(program))
    notes += ["preferring cuBLASLt"] * (blas == "cublaslt")
    memory: dict[Hashable, Any] = {}

    def evaluate(tensors: Tensors) -> tuple[Eager, list[Any]]:
        if blas:
            torch.backends.cuda.preferred_blas_library(blas)
        eager = Eager(program, sizes, scalars, tensors, rules, memory, fuses=role == "compiled")
        if as_made:
            return eager, [eager.value(node).aligned(eager.layout(node)) for node in program.products]
        return eager, [eager.output(node, dims) for node, dims in outputs]

    calls = evaluate(sample)[0].calls
    return Peer(_name(program, calls), role, ", ".join(dict.fromkeys(calls + notes)), lambda x: evaluate(x)[1])


def _name(program: Program, calls: Sequence[str]) -> str:
    if is_attention(program) and flex.CALL in calls:
        return "FlexAttention"
    if is_attention(program) and (backend := next((x for x in attention.BACKENDS if x in ", ".join(calls)), None)):
        return backend
    if grouped.CALL in calls:
        return f"torch.{grouped.CALL}"
    if len(program.products) != 1:
        return "PyTorch"
    if program.products[0].windows:
        return "cuDNN"
    if "einsum" in calls:
        return "torch.einsum"
    return "cuBLASLt" if len(program.outputs) == 1 else "PyTorch"
