"""Gradients as users meet them: in calls, in ops, under torch.compile and in commands."""

import pickle

import pytest
from commands import kgen as command

import kgen

torch = pytest.importorskip("torch")

LAYER = """kernel layer {
  x: f32[m, k]; w: f32[n, k]; b: f32[1, n]; lambda: f32 = 1
  let z = matmul(x, w) + b
  out y: f32[m, n] = silu(z) * lambda
  out rank: s32[m, n] = index(n)
  size m=8, n=4, k=16
}"""
layer = kgen.loads(LAYER)["layer"]
pair = kgen.loads("kernel pair { x: f32[n]; c: f32[n]; out y: f32[n] = 3 * x * (c > 0); out z: f32[n] = x + x }")[
    "pair"
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def operands(request):
    torch.manual_seed(0)
    return [torch.randn(shape, device=request.param, requires_grad=True) for shape in ((8, 16), (4, 16), (4,))]


def agree(y, operands):
    x, w, b = operands
    expected = torch.nn.functional.silu(x @ w.T + b) * 2
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), operands) for value in (y, expected)))


def test_a_call_records_its_backward_and_stores_its_product(operands):
    y, rank = layer(*operands, **{"lambda": 2})
    assert not rank.requires_grad
    assert [tuple(x.shape) for x in y.grad_fn.saved_tensors] == [(8, 16), (4, 16), (8, 4)]
    agree(y, operands)


def test_an_op_records_its_backward_also_when_compiled(operands):
    op = layer.torch_op("kgen_tests::layer")
    agree(op(*operands, **{"lambda": 2})[0], operands)
    compiled = torch.compile(lambda *x: op(*x, lambda_=2.0)[0], fullgraph=True, dynamic=True, backend="aot_eager")
    agree(compiled(*operands), operands)


@pytest.mark.parametrize("way", ["call", "op", "torch.ops"])
def test_unused_outputs_and_inputs_with_no_gradient_cost_nothing(way):
    call = {"call": pair, "op": pair.torch_op("kgen_tests::pair"), "torch.ops": torch.ops.kgen_tests.pair}[way]
    x, c = torch.ones(2, requires_grad=True), torch.tensor([1.0, -1], requires_grad=True)
    y, _ = call(x, c)
    assert len(y.grad_fn.saved_tensors) == 1
    y.sum().backward()
    assert (x.grad.tolist(), c.grad) == ([3, 0], None)


def test_a_users_own_backward_wins():
    op = pair.torch_op("kgen_tests::own")
    op.register_autograd(lambda context, dy, dz: (dy * 7, None))
    x = torch.ones(2, requires_grad=True)
    op(x, torch.ones(2))[0].sum().backward()
    assert x.grad.tolist() == [7, 7]


def test_a_second_derivative_is_refused():
    x = torch.ones(2, requires_grad=True)
    (first,) = torch.autograd.grad(pair(x, torch.ones(2))[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()


def test_a_gradient_is_a_kernel():
    gradient = pickle.loads(pickle.dumps(pair.gradient("x")))
    assert repr(gradient) == "<kgen.Kernel pair_grad(x, c, dy, dz) -> dx>"
    ones = torch.ones(2)
    assert gradient(ones, torch.tensor([1.0, -1]), ones, ones).tolist() == [5, 2]


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ([], ["layer", "top", "layer_grad"]),
        (["--only", "layer"], ["layer", "layer_grad"]),
        (["--only", "layer_grad[m=8,*"], ["layer_grad"]),
    ],
)
def test_grad_adds_the_gradients_of_what_is_chosen(tmp_path, only, expected):
    (spec := tmp_path / "a.kgen").write_text(LAYER + "\nkernel top { x: f32[n]; out i: s32[] = argmax(x over n) }")
    lines = command("list", spec, "--grad", *only).output.splitlines()
    assert [line.partition("[")[0] for line in lines if line.endswith("]")] == expected
    assert "layer_grad[m=8,n=4,k=16]" in lines
    assert any("top_grad is not derived" in line for line in lines) == ("top" in expected)
