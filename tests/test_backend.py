"""`torch.compile` with kgen as its back end, and models that `torch.export` has saved."""

import copy
import logging
import pkgutil
import tomllib
from unittest.mock import Mock
from uuid import uuid4

import commands
import pytest
from support import ROOT

import kgen
from kgen.engines.tuning import table_path
from kgen.errors import Failure
from kgen.partition.search import Search
from kgen.runtime.gpu import Gpu
from kgen.tables.targets import DEFAULT_TARGET

torch = pytest.importorskip("torch")

from tiny_models import Decoder, Encoder, ResNet  # noqa: E402

from kgen.aten import cutting  # noqa: E402
from kgen.aten.kernels import Stretch  # noqa: E402
from kgen.backend import building, choosing, entry  # noqa: E402
from kgen.backend.choosing import CachedChooser  # noqa: E402
from kgen.backend.entry import compile_graph  # noqa: E402

MODELS = {
    "encoder": lambda: (Encoder(), torch.randn(2, 6, 16), torch.arange(6) < torch.tensor([[6], [4]])),
    "decoder": lambda: (Decoder(), torch.randint(24, (2, 6))),
    "resnet": lambda: (ResNet(), torch.randn(2, 3, 12, 12)),
}
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def afresh(caplog, monkeypatch):
    monkeypatch.setattr("kgen.backend.traces.generator_digest", uuid4().__str__)
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "kgen")


@pytest.fixture(params=["cpu", ON_GPU])
def place(request):
    return request.param


def compiled(function, dynamic=False, **options):
    return torch.compile(function, backend=compile_graph, fullgraph=True, dynamic=dynamic, options=options)


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "kgen"]


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: calls.append(args) or function(*args, **keywords))
    return calls


def assert_near(found, expected, tolerance=1e-4):
    """`expected` comes from the CPU, since cuDNN takes tf32 for f32."""
    scale = max(expected.abs().max().item(), 0.01)
    torch.testing.assert_close(found.cpu().to(expected.dtype), expected, rtol=0, atol=tolerance * scale)


def test_the_entry_point_names_the_back_end():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert pkgutil.resolve_name(points["torch_dynamo_backends"]["kgen"]) is compile_graph


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_runs_whole(name, place, caplog):
    model, *inputs = MODELS[name]()
    expected = model.eval()(*inputs)
    assert_near(compiled(model.to(place))(*(x.to(place) for x in inputs)), expected)
    (line,) = said(caplog)
    assert line.startswith("kgen runs") and "PyTorch" not in line


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name, place):
    model, *inputs = MODELS[name]()
    ours = copy.deepcopy(model).to(place)
    expected, found = model(*inputs), compiled(ours)(*(x.to(place) for x in inputs))
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    found.backward(gradient.to(place))
    assert_near(found, expected)
    for one, other in zip(ours.parameters(), model.parameters(), strict=True):
        assert_near(one.grad, other.grad, 1e-3)
    for one, other in zip(ours.buffers(), model.buffers(), strict=True):
        assert_near(one, other)


def test_an_activation_is_worked_out_again_and_not_saved():
    x, weight, saved = torch.randn(5, 4, requires_grad=True), torch.randn(4, 7), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        compiled(lambda x: (h := x @ weight) * h.tanh())(x)
    assert saved.count((5, 7)) == 1


def attending(kind, q, k, v, keep):
    """The operators of GPUs have no code for the CPU, but kgen needs only their shapes."""
    aten, bias = torch.ops.aten, torch.where(keep, 0, -torch.inf).expand(*q.shape[:3], -1)
    if kind == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]
    if kind in ("efficient", "cudnn"):
        return getattr(aten, f"_scaled_dot_product_{kind}_attention")(q, k, v, bias, True)[0]
    mask = None if kind == "causal" else bias
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of a row with no key
@pytest.mark.parametrize("kind", ["causal", "masked", "flash", "efficient", "cudnn", "refused"])
def test_attention_is_trained_on_kgens_kernels(kind, caplog, monkeypatch):
    monkeypatch.setattr(building.Builder, "built", lambda _, steps, device: (steps, by_the_reference(steps)))
    if kind == "refused":
        monkeypatch.setattr(cutting, "_refusal", lambda node, device: "of this test")
    groups = 4 if kind in ("efficient", "cudnn") else 2
    inputs = [torch.randn(2, 5, heads, 8).transpose(1, 2).requires_grad_() for heads in (4, groups, groups)]
    keep, given = torch.rand(2, 1, 5, 5) < 0.6, torch.randn(2, 4, 5, 8)
    keep[0, 0, 0] = False
    found = compiled(attending)(kind, *inputs, keep)
    expected = attending("causal" if kind in ("causal", "flash") else "masked", *inputs, keep)
    for pair in zip(*(torch.autograd.grad(x, inputs, given) for x in (found, expected)), strict=True):
        assert_near(*pair)
    assert ["PyTorch" in line for line in said(caplog)] == [kind == "refused"] * 2


def test_a_mask_is_worked_out_in_each_attention_and_never_stored(monkeypatch):
    """PyTorch has no fused kernel for the second mask, which is expanded along the keys."""

    def layers(q, k, v):
        at, attend = torch.arange(6), torch.nn.functional.scaled_dot_product_attention
        keep = (at[None] <= at[:, None]) & (at[None] > at[:, None] - 3)
        for mask in (keep, (at[:, None] >= 1).expand(6, 6), keep):
            q = attend(q, k, v, mask).atan()  # PyTorch runs this one, and so each layer is a kernel
        return q

    calls, inputs = spy(monkeypatch, building.Builder, "built"), torch.randn(3, 1, 2, 6, 8)
    assert_near(compiled(layers)(*inputs), layers(*inputs))
    stretches = [step for step in calls[0][1] if isinstance(step, Stretch)]
    assert [(len(x.inputs), len(x.outputs)) for x in stretches] == [(3, 1)] * 3


def test_a_bias_from_a_table_is_stored_and_the_mask_on_it_is_not(monkeypatch):
    def layers(q, k, v, table, kept):
        at = torch.arange(6)
        bias, keep = table[(at[:, None] - at).abs()].permute(2, 0, 1), kept & (at[:, None] >= at)
        for _ in range(2):
            q = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.where(keep, bias, -1e30)).atan()
        return q

    calls = spy(monkeypatch, building.Builder, "built")
    inputs = *torch.randn(3, 1, 2, 6, 8), torch.randn(6, 2), torch.arange(6) != 3
    assert_near(compiled(layers)(*inputs), layers(*inputs))
    stored = [[x.shape for _, x in step.outputs] for step in calls[0][1] if isinstance(step, Stretch)]
    assert stored == [[(6, 6, 2)], [(2, 6, 8)], [(2, 6, 8)]]


@pytest.mark.parametrize("documents", [1, 2])
def test_a_mask_of_documents_is_dropped_if_the_model_counts_just_one(monkeypatch, documents):
    def layer(q, k, v):
        at = torch.arange(520)
        positions = at % (520 // documents)
        document = (positions.diff(prepend=positions[:1] - 1) != 1).cumsum(0)
        keep = (at[None] <= at[:, None]) & (document[None] == document[:, None])
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)

    calls = []
    monkeypatch.setattr(building.Builder, "built", lambda _, x, device: calls.extend(x) or (x, by_the_reference(x)))
    inputs = [torch.randn(1, 1, 520, 4, requires_grad=True) for _ in "qkv"]
    for pair in zip(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled(layer), layer)), strict=True):
        assert_near(*pair)
    tests = {node.target for step in calls for node in step.operators}
    assert (torch.ops.aten.eq.Tensor in tests) == (documents > 1)


def test_a_formula_in_16_bits_is_rounded_once():
    def gelu(x):
        return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))

    x = torch.linspace(-4, 4, 257).bfloat16()
    torch.testing.assert_close(compiled(gelu)(x).double(), gelu(x.double()), rtol=2**-8, atol=0)


def test_a_concat_that_several_products_read_is_stored_once(monkeypatch):
    def both(parts, w):
        whole = torch.cat([(x * 2).flatten(1) for x in parts], 1)
        return whole @ w, whole.sum(0)

    calls, inputs = spy(monkeypatch, building.Builder, "built"), (list(torch.randn(3, 5, 2, 4)), torch.randn(24, 6))
    for pair in zip(compiled(both)(*inputs), both(*inputs), strict=True):
        assert_near(*pair)
    assert [len(step.outputs) for step in calls[0][1]] == [1, 2]


def test_the_read_outs_of_a_recurrence_share_one_launch(monkeypatch):
    def recurrence(state, decays, probes):
        found = []
        for decay, probe in zip(decays, probes, strict=True):
            state = state * decay + 1
            found.append(state @ probe[:, :, None])
        return found

    calls = spy(monkeypatch, building, "validate")
    inputs = torch.randn(2, 40, 16), list(torch.rand(4, 2, 40, 16)), list(torch.randn(4, 2, 16))
    for pair in zip(compiled(recurrence, validate=True)(*inputs), recurrence(*inputs), strict=True):
        assert_near(*pair)
    assert [len(choice.plan.launches) for _, _, choice, *_ in calls] == [1]


def by_the_reference(steps):
    from test_aten import evaluated

    return {step.kernel.name: evaluated(step.kernel) for step in steps if isinstance(step, Stretch)}


def test_what_kgen_cannot_say_runs_in_pytorch_and_is_named(place, caplog):
    def function(x):
        return torch.atan2(x * 2, x + 1).cumprod(1).T + 1

    x = torch.randn(3, 5)
    assert_near(compiled(function)(x.to(place)), function(x))
    assert said(caplog) == [
        "kgen runs 3 of 5 operators (kernels: 2, distinct: 2); PyTorch runs aten.atan2, aten.cumprod"
    ]


def test_inputs_are_mutated_and_results_alias_as_in_eager_mode(place):
    def function(x, y):
        x[1:].add_(y)
        z = x * 2
        return z, z.T, y[0]

    x, y = torch.randn(3, 5), torch.randn(2, 5)
    ours, other = x.to(place, copy=True), y.to(place)
    found = compiled(function)(ours, other)
    for one, expected in zip((*found, ours), (*function(x, y), x), strict=True):
        assert_near(one, expected)
    assert (found[0].data_ptr(), found[2].data_ptr()) == (found[1].data_ptr(), other.data_ptr())


def test_dynamic_shapes_forwards_and_backwards(place):
    def function(x):
        return (x.flatten(0, 1) * x.shape[1]).softmax(1)[1:]

    ours = compiled(function, dynamic=True)
    for shape in [(2, 3, 5), (4, 7, 5), (2, 3, 5)]:
        x = torch.randn(shape, requires_grad=True)
        y = x.detach().to(place).requires_grad_()
        found, expected = ours(y), function(x)
        assert_near(found, expected)
        assert_near(*(torch.autograd.grad(a.square().sum(), b)[0] for a, b in ((found, y), (expected, x))))


def test_a_tensor_may_start_at_any_byte():
    x = torch.frombuffer(bytearray(61), dtype=torch.float32, offset=1).view(3, 5).copy_(torch.randn(3, 5))
    assert_near(compiled(softmax_of_double)(x), softmax_of_double(x))


def test_slices_of_one_shape_share_a_plan(monkeypatch):
    plans = spy(monkeypatch, building.Builder, "built")
    ours, data = compiled(softmax_of_double, dynamic=True), torch.randn(20, 5)
    for start in (8, 12, 16):
        assert_near(ours(data[start : start + 3]), softmax_of_double(data[start : start + 3]))
    assert len(plans) == 1


def test_a_kernel_is_searched_for_once_and_not_again_from_the_cache(monkeypatch):
    searches, x = spy(monkeypatch, Search, "decide"), torch.randn(3, 5)
    for version, count in zip([first := uuid4(), first, uuid4()], (1, 1, 2), strict=True):
        # Another kgen finds the cache's binaries, and none of its choices.
        monkeypatch.setattr("kgen.backend.choosing.generator_digest", version.__str__)
        torch.compiler.reset()
        assert_near(compiled(softmax_of_double)(x), softmax_of_double(x))
        assert len(searches) == count


def with_a_constant_and_a_fallback(x):
    return (x.atan2(torch.tensor([1.0, 2.0, 4.0], device=x.device)).mT[1:] * 2, x.sum(0))


@torch.no_grad()
@pytest.mark.parametrize("name", ["decoder", "fallback"])
def test_a_graph_is_lowered_once_and_not_again_from_the_cache(name, place, monkeypatch, caplog):
    model, *inputs = MODELS[name]() if name in MODELS else (with_a_constant_and_a_fallback, torch.randn(4, 3))
    lowerings = spy(monkeypatch, entry, "steps_of")
    for _ in range(2):
        torch.compiler.reset()
        for weight in model.parameters() if name in MODELS else inputs:
            weight.mul_(1.5)
        ours = compiled(copy.deepcopy(model).to(place) if name in MODELS else model)
        found = ours(*(x.to(place) for x in inputs))
        for one, expected in zip(found, model(*inputs), strict=True):
            assert_near(one, expected)
    assert len(lowerings) == 1
    assert said(caplog)[0] == said(caplog)[1]


def test_the_cache_tells_graphs_apart(monkeypatch):
    lowerings, x = spy(monkeypatch, entry, "steps_of"), torch.randn(4, 4)
    for factor, given, casts in [(2, x, 0), (3, x, 0), (3, x.mT, 0), (3, x.double(), 0), (3, x, 1), (3, x, 1)]:
        torch.compiler.reset()

        def function(x, factor=factor):
            return (x @ x) * factor

        with torch.autocast("cpu", enabled=bool(casts)):
            found, expected = compiled(function)(given), function(given)
        assert found.dtype == expected.dtype
        assert_near(found, expected, 0.02 if casts else 1e-4)
    assert len(lowerings) == 5


@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
@pytest.mark.parametrize(("are_disabled", "count"), [(False, 1), (True, 2)])
def test_a_constant_of_any_type_comes_back_unless_caches_are_disabled(are_disabled, count, monkeypatch):
    def function(x):
        return x + torch.tensor([1, 2, 3, 4], dtype=torch.float8_e4m3fn).float()

    lowerings, x = spy(monkeypatch, entry, "steps_of"), torch.randn(4)
    for _ in range(2):
        torch.compiler.reset()
        with torch.compiler.config.patch(force_disable_caches=are_disabled):
            assert_near(compiled(function)(x), function(x))
    assert len(lowerings) == count


@pytest.mark.parametrize(
    ("function", "needs_gradient", "dynamic"),
    [
        (lambda x: x.add_(1) * 2, False, False),
        (lambda x: (x[1:], x * 2), False, False),
        (lambda x: x * 2, True, False),
        (lambda x: x * 2, False, True),
        (lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,)), False, False),
    ],
    ids=["mutation", "alias", "training", "dynamic", "subgraph"],
)
def test_a_graph_that_needs_aot_autograd_is_not_kept(function, needs_gradient, dynamic, monkeypatch):
    kept = spy(monkeypatch, entry.traces, "keep")
    compiled(function, dynamic)(torch.randn(3, 5, requires_grad=needs_gradient))
    assert not kept


@pytest.mark.parametrize(
    "fault", [None, ("kgen.backend.choosing._CHILD", "raise SystemExit(1)"), ("sys.executable", "")]
)
def test_a_child_searches_while_this_process_is_busy(fault, monkeypatch):
    monkeypatch.setattr(choosing, "generator_digest", uuid4().__str__)
    monkeypatch.setattr(choosing, "_SEARCHING", Mock(acquire=lambda timeout=None: timeout is None))
    if fault:
        monkeypatch.setattr(*fault)
    searches, x = spy(monkeypatch, Search, "decide"), torch.randn(3, 5)
    assert_near(compiled(softmax_of_double)(x), softmax_of_double(x))
    assert len(searches) == bool(fault)


def test_sizes_that_keep_changing_stop_being_searched_for(monkeypatch):
    searches, ours = spy(monkeypatch, CachedChooser, "best"), compiled(lambda x: x * 2, dynamic=True)
    for size in range(1001, 1020, 2):
        searches.clear()
        assert_near(ours(x := torch.randn(size)), x * 2)
    assert not searches


@torch.no_grad()
def test_images_between_kernels_are_channels_last_unless_pytorch_sees_them(monkeypatch):
    def function(x, f):
        for _ in range(3):
            x = torch.conv2d(x, f, padding=1).relu()
        return x

    monkeypatch.setattr("kgen.aten.cutting._MOST_OPERATORS", 3)
    plans, x, f = spy(monkeypatch, building.Builder, "built"), torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
    assert_near(found := compiled(function)(x, f), function(x, f))
    stores = [(node.target, operand.places) for step in plans[0][1] for node, operand in step.outputs]
    assert stores == [(torch.ops.aten.relu.default, places) for places in [(0, 2, 3, 1), (0, 2, 3, 1), (0, 1, 2, 3)]]
    assert found.is_contiguous()


def test_an_operator_may_give_other_strides_than_it_promised():
    @torch.library.custom_op("test::by_columns", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T

    op.register_fake(torch.empty_like)
    x = torch.randn(3, 5)
    assert_near(compiled(lambda x: op(x).view(15))(x), x.flatten())


@torch.no_grad()
def test_a_weight_is_never_stale(place):
    model, x = torch.nn.Linear(8, 4).to(place), torch.randn(3, 8, device=place)
    ours = compiled(model)
    for change in (
        lambda: None,
        lambda: model.weight.data.mul_(3),
        lambda: setattr(model.bias, "data", model.bias + 1),
    ):
        change()
        assert_near(ours(x), x.cpu() @ model.weight.cpu().T + model.bias.cpu())


@torch.no_grad()
def test_repeated_layers_share_a_kernel(monkeypatch, caplog):
    seen = []

    def uncompiled(builder, steps, device):
        seen.extend(step.kernel.name for step in steps)
        raise kgen.Error("enough")

    monkeypatch.setattr(building.Builder, "built", uncompiled)
    with pytest.raises(kgen.Error, match="enough"):
        compiled(torch.nn.Sequential(*(Encoder() for _ in range(6))))(torch.randn(2, 6, 16))
    assert len(set(seen)) <= 3 < len(seen)


def test_a_chain_deeper_than_the_language_allows_is_cut(caplog):
    def function(x):
        for _ in range(80):
            x = x * 3 % 101
        return x

    x = torch.arange(9, dtype=torch.int32)
    assert torch.equal(compiled(function)(x), function(x))
    assert "160 of 160" in said(caplog)[0]


def softmax_of_double(x):
    return (x * 2).softmax(1)


def test_the_option_validate_finds_a_wrong_kernel(monkeypatch):
    x = torch.randn(3, 5)
    assert_near(compiled(softmax_of_double, validate=True)(x), softmax_of_double(x))
    torch.compiler.reset()
    monkeypatch.setattr(building.Emulator, "prepare", lambda *args, **keywords: lambda: None)
    with pytest.raises(Failure, match=r"^map_\w+: "):
        compiled(softmax_of_double, validate=True)(x)


def test_the_option_specs_writes_kernels_and_reads_their_table(place, tmp_path):
    x = torch.randn(3, 5)
    compiled(softmax_of_double, specs=tmp_path / "new")(x.to(place))
    (kernel,) = kgen.load(tmp_path / "new").values()
    assert_near(kernel(x), softmax_of_double(x))
    table = table_path(tmp_path / "new", DEFAULT_TARGET if place == "cpu" else Gpu().target)
    table.parent.mkdir()
    table.write_text("not a table")
    torch.compiler.reset()
    with pytest.raises(kgen.Error, match="not a tuning table"):
        compiled(softmax_of_double, specs=tmp_path / "new")(x.to(place))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"validat": True}}, "no option validat"),
        ({"options": {"validate": "no"}}, "True or False"),
        ({"options": {"specs": True}}, "give a folder"),
        ({"mode": "reduce-overhead"}, "Inductor's"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(kgen.Error, match=message):
        compile_graph(None, [], **settings)


class Odd(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu().cumprod(1)


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim.AUTO},)])
def test_an_exported_model_is_read_as_specs(tmp_path, shapes):
    model, x = Odd(8, 4, bias=False).requires_grad_(False), torch.randn(3, 8)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), tmp_path / "odd.pt2")
    with pytest.warns(UserWarning, match="aten.cumprod is unsupported"):
        (kernel,) = kgen.load(tmp_path / "odd.pt2").values()
    assert_near(kernel(x, model.weight), (x @ model.weight.T).relu())


def test_the_command_writes_a_models_specs(tmp_path):
    torch.export.save(torch.export.export(Encoder(), (torch.randn(2, 6, 16),)), tmp_path / "layer.pt2")
    outcome = commands.kgen("import", str(tmp_path / "layer.pt2"), "--out", str(tmp_path / "specs"))
    assert outcome.status == 0, outcome.output
    assert len(kgen.load(tmp_path / "specs")) == 1
    assert "softmax(matmul(" in (tmp_path / "specs/layer.kgen").read_text()


@pytest.mark.parametrize("content", [b"", b"text", b"PK\x03\x04" + bytes(60), b"PK\x05\x06" + bytes(18)])
def test_a_damaged_model_gets_a_plain_message(tmp_path, content, capfd):
    (tmp_path / "model.PT2").write_bytes(content)
    with pytest.raises(kgen.Error, match=r"model\.PT2.*damaged"):
        kgen.load(tmp_path / "model.PT2")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
@torch.no_grad()
def test_a_cuda_graph_in_bf16_follows_new_inputs_and_weights(kind, caplog):
    def draw():
        return torch.randn(2, 128, 256).bfloat16() if kind == "encoder" else torch.randint(512, (2, 128))

    model = (Encoder(256, 4) if kind == "encoder" else Decoder(512, 256, 64)).to("cuda", torch.bfloat16)
    ours, x, graph = compiled(model), draw().cuda(), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        found = ours(x)
    x.copy_(draw())
    next(model.parameters()).mul_(0.5)
    graph.replay()
    expected = copy.deepcopy(model).to("cpu", torch.float32)(x.cpu().float() if kind == "encoder" else x.cpu())
    assert_near(found, expected, 0.03)
    assert "PyTorch" not in said(caplog)[0]
