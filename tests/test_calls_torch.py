"""PyTorch's tensors and compiler, and streams and graphs."""

import copy
import ctypes

import numpy as np
import pytest
from test_calls import KERNELS, linear, operands, whole

import kgen
from kgen.tables.dtypes import DTYPES

torch = pytest.importorskip("torch")
gpu = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def place(request):
    return request.param


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to("meta"), "x is not a plain strided tensor"),
        (lambda x: x.to_sparse(), "x is not a plain strided tensor"),
    ],
)
def test_tensors_that_cannot_be_used(change, message):
    x, w, bias = map(torch.tensor, operands())
    with pytest.raises(kgen.Error, match=message):
        linear(change(x), w, bias)


@gpu
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_tensors_on_two_devices_are_refused(first, second):
    x, w, bias = (torch.tensor(array, device=first) for array in operands())
    linear(x, w, bias)
    with pytest.raises(kgen.Error, match=f"w is on {second}, and this call runs on {first}"):
        linear(x, w.to(second), bias)


@pytest.mark.parametrize("dtype", ["bf16", "f8e4m3", "bool"])
def test_types_that_numpy_lacks_or_holds_otherwise(place, dtype):
    kernel = kgen.loads(f"kernel copy {{ x: {dtype}[n]; out y: {dtype}[n] = x }}")["copy"]
    x = torch.arange(5, device=place).to(getattr(torch, DTYPES[dtype].numpy))
    y = kernel(x)
    assert (y.dtype, y.device, y.float().tolist()) == (x.dtype, x.device, x.float().tolist())


def test_autograd_learns_of_a_write_in_place(place):
    a, b, c = (torch.tensor(whole(*shape), device=place) for shape in ((5, 6), (6, 4), (5, 4)))
    loss = (torch.ones_like(c, requires_grad=True) * c).sum()
    KERNELS["accumulate"](a, b, c=c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_op_is_traced_whole_with_symbolic_sizes():
    op = KERNELS["grouped"].torch_op("kgen_tests::traced", stride=2)
    graphs = []
    compiled = torch.compile(
        lambda x, f: op(x, f) + 1, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for width in (19, 31):
        y = compiled(torch.empty(5, 6, width, device="meta"), torch.empty(8, 3, 4, device="meta"))
        assert y.shape == (5, 8, (width - 4) // 2 + 1)
    assert len(graphs) == 1


def test_the_ops_schema_follows_the_kernel():
    linear.torch_op("kgen_tests::schema")
    KERNELS["accumulate"].torch_op("kgen_tests::in_place")
    assert str(torch.ops.kgen_tests.schema.default._schema).endswith("Tensor bias, *, float? alpha=None) -> Tensor")
    assert str(torch.ops.kgen_tests.in_place.default._schema).endswith("Tensor(a2!) c) -> ()")
    with pytest.raises(kgen.Error, match="namespace::name"):
        linear.torch_op("no_namespace")


def test_a_second_op_of_one_kernel_leaves_the_first_alone(place):
    x, f = (torch.tensor(whole(*shape), device=place) for shape in ((1, 6, 9), (2, 3, 3)))
    one, two = (KERNELS["grouped"].torch_op(stride=stride) for stride in (1, 2))
    for op, stride in ((one, 1), (two, 2), (torch.ops.kgen.grouped, 1)):
        assert torch.equal(op(x, f).cpu(), torch.conv1d(x.cpu(), f.cpu(), stride=stride, groups=2))
    assert copy.deepcopy(KERNELS["grouped"]).torch_op(stride=2) is two


def test_a_name_that_is_asked_for_is_never_taken_from_another_op():
    op = linear.torch_op("kgen_tests::taken")
    assert linear.torch_op("kgen_tests::taken") is op
    torch.library.custom_op("kgen_tests::theirs", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    for name in ("kgen_tests::taken", "kgen_tests::theirs"):
        with pytest.raises(kgen.Error, match=f"{name} is taken"):
            KERNELS["packed"].torch_op(name)


def test_operands_may_be_called_by_pythons_keywords(place):
    kernels = kgen.loads("""
    kernel scale { if: f32[n]; lambda: f32 = 1; lambda_: f32 = 0; out y: f32[n] = lambda * if + lambda_ }
    kernel decay { from: f32[n]; lambda: f32 = 1; out return: f32[n] = lambda * old(return) + from }
    """)
    scale, decay = kernels["scale"].torch_op(), kernels["decay"].torch_op()

    def model(x):
        y = scale(x, **{"lambda": 2.0, "lambda_": 1.0})
        decay(x, y, **{"lambda": 10.0})
        return y

    x = torch.arange(3.0, device=place)
    assert model(x).tolist() == torch.compile(model, fullgraph=True, backend="aot_eager")(x).tolist() == [10, 31, 52]
    assert isinstance(scale, torch.library.CustomOpDef)


def test_an_op_that_returns_its_outputs_can_be_given_a_gradient(place):
    op = kgen.loads("kernel thrice { x: f32[n]; out y: f32[n] = 3 * x }")["thrice"].torch_op()
    op.register_autograd(lambda context, gradient: op(gradient.contiguous()))
    x = torch.ones(4, device=place, requires_grad=True)
    op(x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_the_op_runs_under_torch_compile(place):
    op, add_to = linear.torch_op("kgen_tests::linear"), KERNELS["accumulate"].torch_op("kgen_tests::add_to")
    x, w, bias = (torch.tensor(array, device=place) for array in operands())

    def model(x):
        y, total = op(x + 1, w, bias, alpha=2.0).float(), torch.ones(24, 32, device=place)
        add_to(y, w.float(), total)
        return total

    expected = (2 * (x + 1) @ w.T + bias).double() @ w.double() + 1
    backend = "aot_eager" if place == "cpu" else "inductor"  # Inductor's C++ would take half a minute to build
    assert torch.equal(torch.compile(model, fullgraph=True, backend=backend)(x).double(), expected)


def test_a_parameter_beside_a_given_output_is_taken_only_while_gradients_are_off(place):
    x, w, bias = (torch.tensor(array, device=place) for array in operands())
    parameter = torch.nn.Parameter(w)
    with torch.no_grad():
        y = linear(x, parameter, bias)
    assert torch.equal(y, x @ w.T + bias)
    with pytest.raises(kgen.Error, match="w needs a gradient"):
        linear(x, parameter, bias, y=y)


@gpu
def test_calls_are_ordered_on_the_current_stream():
    x, w, bias = (torch.tensor(array).cuda() for array in operands(512, 256, 256))
    linear(x, w, bias)
    results = []
    for factor in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # a launch on any other stream would overtake the multiplication
            results.append(linear(x * factor, w, bias))
    torch.cuda.synchronize()
    assert all(torch.equal(y, (x * factor) @ w.T + bias) for factor, y in enumerate(results))


@gpu
def test_a_pytorch_graph_replays_a_call_with_its_workspace():
    a, b = (torch.tensor(whole(rows, 512)).cuda() for rows in (16, 24))
    KERNELS["split"](a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = KERNELS["split"](a, b)
    a *= 3
    graph.replay()
    assert torch.equal(c, a @ b.T)


@gpu
def test_a_cupy_graph_keeps_its_workspace():
    import cupy

    with cupy.cuda.Stream() as stream:
        a, b = (cupy.array(whole(rows, 512)) for rows in (16, 24))
        KERNELS["split"](a, b)
        stream.begin_capture()
        c = KERNELS["split"](a, b)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(128, "float32") for _ in range(200)]
        a *= 3
        graph.launch()
        np.testing.assert_array_equal(c.get(), a.get() @ b.get().T)
        assert not any(array.get().any() for array in bystanders)


@gpu
def test_the_launch_that_rocm_uses_works_here_too(monkeypatch):
    from kgen.runtime import cuda_driver, launcher

    def starter(function, launch, blocks, address, target):
        params = (ctypes.c_char * (sum(field.bytes for field in launch.fields) + 64)).from_address(address)
        return launcher.cupy_starter(function, launch, blocks, memoryview(params))

    monkeypatch.setattr(cuda_driver, "starter", starter)
    a, b = (torch.tensor(whole(rows, 320)).cuda() for rows in (17, 25))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(KERNELS["split"](a, b), a @ b.T)
