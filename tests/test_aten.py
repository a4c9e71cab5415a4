"""The table of ATen's operators, on PyTorch's own samples. Kernels are evaluated by the reference, not compiled."""

import functools
import itertools
import operator
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import support

from kgen.check.reference import Reference
from kgen.sources import check_kernels

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.fx.passes.fake_tensor_prop import FakeTensorProp  # noqa: E402
from torch.utils._pytree import tree_flatten, tree_unflatten  # noqa: E402

from kgen.aten.cutting import steps_of  # noqa: E402
from kgen.aten.kernels import Stretch  # noqa: E402
from kgen.aten.operators import decompositions  # noqa: E402
from kgen.backend.building import Builder, Options  # noqa: E402
from kgen.backend.running import assembled  # noqa: E402
from kgen.backend.scripts import script_of  # noqa: E402

CPU = torch.device("cpu")
FUNCTIONAL = """avg_pool2d max_pool2d conv1d conv2d conv3d conv_transpose1d conv_transpose2d linear embedding gelu silu
mish relu relu6 elu leaky_relu hardswish hardsigmoid hardtanh softplus layer_norm group_norm rms_norm batch_norm
pad.constant pad.reflect cross_entropy nll_loss mse_loss glu normalize pixel_shuffle interpolate.nearest
scaled_dot_product_attention adaptive_avg_pool2d"""
OPERATORS = """abs neg sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid floor ceil trunc round fmax
fmin mul maximum minimum clamp clamp_min clamp_max div.no_rounding_mode div.floor_rounding floor_divide remainder
fmod bitwise_and bitwise_or bitwise_not eq ne lt le gt ge isnan logical_and logical_or logical_not logical_xor add sub
reciprocal pow where masked_fill clone contiguous float long byte bool half full_like new_full fill view reshape squeeze
unsqueeze permute transpose expand narrow select split split_with_sizes chunk unbind flip roll repeat slice_scatter
select_scatter constant_pad_nd cat stack __getitem__ index_select gather index_put index_add scatter scatter_add tril
sum mean amax amin argmax argmin max.reduction_with_dim min.reduction_with_dim max.reduction_no_dim any all var var_mean
std softmax log_softmax cumsum topk mm bmm addmm baddbmm matmul einsum arange full unfold diagonal rsub
sort histc div.trunc_rounding sign isinf log10 bitwise_xor"""
NAMES = [*OPERATORS.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())]
TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool]
OPERATORS_DRAWN, SAMPLES_DRAWN = 60, 3  # of each commit
MOST_TRIED = 24  # of one type's samples: there may be thousands, and all left to PyTorch


def evaluated(spec):
    """What a `Kernel` would do with the same arguments."""
    (problem,) = check_kernels([spec]).problems
    program, sizes = problem.program, problem.sizes

    def call(**given):
        bits = {}
        for tensor in program.inputs:
            array = given[tensor.name].contiguous().flatten().view(torch.uint8).numpy()
            bits[tensor.name] = array.view(f"u{tensor.dtype.bytes}").reshape([sizes[dim] for dim in tensor.dims])
        reference = Reference(np, program, sizes, {}, bits)
        for tensor, result in zip(program.outputs, program.results, strict=True):
            exact = reference.value(result, {}).aligned(tensor.dims).exact
            exact = np.array(np.broadcast_to(exact, [sizes[dim] for dim in tensor.dims]))
            given[tensor.name].copy_(torch.from_numpy(exact).reshape(given[tensor.name].shape))

    return call


def traced(function, tensors):
    trace = functools.partial(make_fx, tracing_mode="fake", _allow_non_fake_inputs=True)
    return trace(torch.func.functionalize(trace(function)(*tensors)), decompositions())(*tensors)


def run(function, tensors, compiles=False):
    """The function's results through the table, and whether kernels did all of the work."""
    module = traced(function, tensors)
    steps = steps_of(module.graph)
    specs = {step.kernel.name: step.kernel for step in steps if isinstance(step, Stretch)}
    kernels = {name: evaluated(spec) for name, spec in specs.items()}
    steps, kernels = Builder(Options()).built(steps, CPU) if compiles else (steps, kernels)
    left = {step.name for step in steps if not isinstance(step, Stretch)}
    is_whole = bool(kernels) and left <= {"aten.empty", "aten.copy_"}  # BatchNorm's, for its statistics
    with np.errstate(all="ignore"):
        return assembled(script_of(module, steps, CPU), kernels)(list(tensors)), is_whole


@pytest.fixture(scope="module")
def infos():
    # The import would otherwise forbid every later test in this process to set cuDNN's flags.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def check(info, sample, compiles=False):
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        x, args, keywords = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], tree)
        results = tree_flatten(info.op(x, *args, **keywords))[0]
        # The copies bring a view into a kernel. Of equal values, `topk` may give either's position.
        is_loose = info.name == "topk" or (info.name == "sort" and not keywords.get("stable"))
        return [result.clone() for result in results[: 1 if is_loose else None]]

    expected = function(*(leaves[place].clone() for place in places))
    # Cloned, an operand is worked out in the kernel, and else it is read by its strides.
    computed = random.Random(str(sample.summary())).random() < 0.5
    whole = (lambda *tensors: function(*(x.clone() for x in tensors))) if computed else function
    try:
        found, is_whole = run(whole, [leaves[place] for place in places], compiles)
    except (DataDependentOutputException, DynamicOutputShapeException):
        return False
    for ours, theirs in zip(found, expected, strict=True):
        # PyTorch rounds the partial results of 16-bit sums, which the reference does not.
        tolerance = {2: 0.03, 4: 2e-5, 8: 1e-9}[theirs.itemsize] if theirs.is_floating_point() else 0
        scale = theirs.nan_to_num(0, 0, 0).abs().max().item() + 1 if tolerance and theirs.numel() else 0
        message = lambda text: f"{info.full_name}: {sample.summary()}\n{text}"  # noqa: E731
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True, msg=message)
    return is_whole


def samples_of(info, dtype):
    samples = info.sample_inputs("cpu", dtype)
    return [x for x in samples if not x.kwargs.get("dropout_p") and not x.kwargs.get("max_norm")]


def check_drawn(info, count, compiles=False):
    draw = random.Random(f"{support.commit()} {info.full_name} {compiles}")
    dtypes = [dtype for dtype in TYPES if dtype in info.supported_dtypes("cpu")]
    samples = (x for dtype in shuffled(draw, dtypes) for x in shuffled(draw, samples_of(info, dtype))[:MOST_TRIED])
    with warnings.catch_warnings(action="ignore"):
        assert list(itertools.islice((x for x in samples if check(info, x, compiles)), count))


def shuffled(draw, items):
    return draw.sample(items, len(items))


def test_every_name_is_pytorchs(infos):
    assert set(NAMES) <= set(infos)
    assert not torch.backends.flags_frozen()


@pytest.mark.parametrize("name", sorted(random.Random(support.commit()).sample(NAMES, OPERATORS_DRAWN)))
def test_an_operator_means_what_it_does_in_pytorch(infos, name):
    check_drawn(infos[name], SAMPLES_DRAWN)


@pytest.mark.parametrize("name", sorted(random.Random(support.commit()).sample(NAMES, 3)))
def test_and_so_does_its_compiled_kernel(infos, name):
    check_drawn(infos[name], 1, compiles=True)


def first_results(target, count, tensors, *settings, **keywords):
    """Of an operator that a trace on the CPU would not hold. It must become one kernel."""
    graph = torch.fx.Graph()
    nodes = {id(x): graph.placeholder(f"x{place}") for place, x in enumerate(tensors)}
    node = graph.call_function(target, tuple(nodes.get(id(x), x) for x in settings), keywords)
    graph.output([graph.call_function(operator.getitem, (node, place)) for place in range(count)])
    FakeTensorProp(module := torch.fx.GraphModule({}, graph)).propagate(*tensors)
    (step,) = steps_of(graph)
    return assembled(script_of(module, [step], CPU), {step.kernel.name: evaluated(step.kernel)})(list(tensors))


@pytest.mark.parametrize("eps", [None, 0.5])
def test_the_rms_norm_that_gpus_get(eps):
    x, gain, norm = torch.randn(3, 2, 4) * 1e-3, torch.randn(2, 4), torch.ops.aten._fused_rms_norm.default
    found = first_results(norm, 2, [x, gain], x, [2, 4], gain, eps)
    torch.testing.assert_close(tuple(found), norm(x, [2, 4], gain, eps))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attention_that_gpus_get(kind, causal):
    keys, groups = 5 if kind == "flash" else 7, 4 if kind == "efficient" else 2
    tensors = [torch.randn(2, *shape, 8).transpose(1, 2) for shape in ((5, 4), (keys, groups), (keys, groups))]
    bias = None if causal or kind == "flash" else torch.randn(2, 1, 1, 8)[..., :keys].expand(2, 4, 5, keys)
    settings = (*tensors, *(() if kind == "flash" else (bias, False)), 0.0, causal)
    target = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default
    (found,) = first_results(target, 1, tensors if bias is None else [*tensors, bias], *settings, scale=0.3)
    attend = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(found, attend(*tensors, bias, is_causal=causal, scale=0.3, enable_gqa=True))


@pytest.mark.parametrize("ends", [(2, 2, 7), (7,), (0, 3, 5)])
def test_a_grouped_matmul(ends):
    def function(x, w, ends):
        return [torch._grouped_mm(x + 1, w.mT, ends)[:last]]

    x, w, last = torch.randint(4, (7, 8)).bfloat16(), torch.randint(4, (len(ends), 16, 8)).bfloat16(), ends[-1]
    (found,), is_whole = run(function, tensors := [x, w, torch.tensor(ends, dtype=torch.int32)])
    assert is_whole and torch.equal(found, function(*tensors)[0])


def test_group_norm_is_one_kernel():
    module = traced(lambda x, gain: torch.group_norm(x, 2, gain, gain).relu(), [torch.randn(2, 6, 5), torch.randn(6)])
    assert [getattr(step, "name", "kernel") for step in steps_of(module.graph)] == ["kernel"]


@pytest.mark.parametrize(("strides", "offset"), [((3, 9, 1), 0), ((1, 1, 2), 0), ((1, 1, 1), 0), ((1, 1, 1), 2)])
def test_strides_that_are_given_outright_are_obeyed(strides, offset):
    def function(x):
        return [(x + 1).as_strided((2, 1, 3), strides, offset) * 2]

    x = torch.arange(6).view(2, 3)
    assert torch.equal(run(function, [x])[0][0], function(x)[0])


def random_view(draw, x):
    kind = draw.choice(["reshape", "reshape", "permute", "slice", "expand", "fold", "mix"])
    place = draw.randrange(x.ndim)
    if kind == "reshape":
        shape, rest = [], x.numel()
        for _ in range(draw.randrange(4)):
            shape.append(draw.choice([n for n in range(1, rest + 1) if not rest % n]))
            rest //= shape[-1]
        return x.reshape(*shape, rest)
    if kind == "permute":
        return x.permute(draw.sample(range(x.ndim), x.ndim))
    if kind == "slice":
        return x[(slice(None),) * place + (slice(draw.randrange(x.shape[place]), None, draw.choice([1, 2])),)]
    if kind == "expand":
        return x.unsqueeze(place).expand(*x.shape[:place], 2, *x.shape[place:])
    return x - x.amax(place, keepdim=True) if kind == "fold" else x + 2 * x.flatten().flip(0).view(x.shape)


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_views_keeps_its_elements(seed):
    def function(x):
        draw, x = random.Random(f"{support.commit()} {seed}"), x + 1
        for _ in range(7):
            x = random_view(draw, x)
        return [x * 3]

    x = torch.arange(72).view(6, 12)
    (found,), is_whole = run(function, [x])
    assert is_whole and torch.equal(found, function(x)[0])


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("places", [(0, 1), (0, 2), (1, 2, 3), (2,)])
def test_a_write_by_several_indices(places, adds):
    def function(x, values, *given):
        indices = list(map(dict(zip(places, given, strict=True)).get, range(4)))
        return [torch.ops.aten.index_put(x + 1, indices, values, adds)]

    x, given = torch.randn(3, 4, 5, 3), [torch.tensor(at) for at in ([0, -1, 1], [2, 2, -3], [1, 0, 0])[: len(places)]]
    values = torch.randn_like(torch.ops.aten.index(x, [given[0] if at in places else None for at in range(4)]))
    (found,), is_whole = run(function, tensors := [x, values, *given])
    assert is_whole
    torch.testing.assert_close(found, function(*tensors)[0])


def test_a_write_outside_an_inner_axis_is_skipped():
    tensors = [torch.zeros(3, 4), torch.tensor([0, 1, 2]), torch.tensor([4, -5, 3]), torch.ones(3)]
    (found,), _ = run(lambda x, row, column, values: [x.index_put((row, column), values)], tensors)
    assert found.nonzero().tolist() == [[2, 3]]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("batch", "groups"), [(1, 1), (3, 2)])
def test_the_gradients_of_a_convolution(transposed, batch, groups):
    settings = ([2, 1], [1, 0], [1, 2], transposed, [int(transposed), 0], groups)

    def function(dy, x, weight):
        return torch.ops.aten.convolution_backward(dy * 2, x, weight, [4], *settings, [True] * 3)

    x, weight = torch.randn(batch, 4, 5, 6), torch.randn(4, 4 // groups, 3, 2)
    dy = torch.randn_like(torch.convolution(x, weight, None, *settings))
    found, is_whole = run(function, [dy, x, weight])
    assert is_whole
    torch.testing.assert_close(tuple(found), function(dy, x, weight), rtol=1e-4, atol=1e-4)
