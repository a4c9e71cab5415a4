"""Arrays as they come: any strides, an output that is an input, autocast, and sizes that differ from call to call."""

import numpy as np
import pytest
from test_calls import library, whole  # noqa: F401

import kgen
from kgen.api import call

SPEC = """
kernel linear { x: f16[m, k]; w: f16[n, k]; out y: f16[m, n] = matmul(x, w) }
kernel add { x: f32[m, n]; b: f32[m, n]; out y: f32[m, n] = 2 * x + b }
kernel centre { x: f32[m, n]; out y: f32[m, n] = x - max(x over n) }
kernel flip { x: f32[m, n]; out y: f32[m, n] = x[n = size(n) - 1 - index(n)] }
kernel convolve { x: f32[n, c, h, w]; f: f32[k, c, r, s]; out y: f32[n, k, p, q] = conv(x, f) }
kernel packed { x: f32[m stride ld, (g, k=8)]; w: u4[n, (g, k)]; out y: f32[m, n] = matmul(x, f32(w)) }
"""
KERNELS = kgen.loads(SPEC)


@pytest.fixture
def copies(monkeypatch):
    made, original = [], call.Caller._through_copies
    monkeypatch.setattr(call.Caller, "_through_copies", lambda *args: made.extend(args[3]) or original(*args))
    return made


def test_a_transposed_view_and_a_slice_are_read_where_they_lie(library, copies):  # noqa: F811
    x, w = whole(40, 64, dtype=np.float16), whole(32, 16, dtype=np.float16)
    for rows in (24, 32, 40):
        y = KERNELS["linear"](library.put(x)[:rows, 16:48], library.put(w).T)
        np.testing.assert_array_equal(library.get(y), x[:rows, 16:48] @ w)
    assert not copies


def test_a_broadcast_is_read_where_it_lies(copies):
    x, row = whole(6, 8), whole(8)
    np.testing.assert_array_equal(KERNELS["add"](x, np.broadcast_to(row, (6, 8))), 2 * x + row)
    assert not copies


def test_channels_last_is_read_where_it_lies(copies):
    x, f = whole(2, 6, 5, 8).transpose(0, 3, 1, 2), whole(4, 8, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    np.testing.assert_array_equal(KERNELS["convolve"](x, f), np.einsum("ncpqrs,kcrs->nkpq", windows, f))
    assert not copies


def test_negative_strides_are_copied_on_every_call(copies):
    x, b = whole(6, 16), whole(8, 6)
    for _ in range(2):
        np.testing.assert_array_equal(KERNELS["add"](x[::-1, ::2], b.T[:, ::-1]), 2 * x[::-1, ::2] + b.T[:, ::-1])
        x += 1
    assert copies == ["x", "b"]


def test_packed_weights_with_gaps_between_their_bytes_are_copied(library, copies):  # noqa: F811
    x, w = whole(3, 16), np.arange(32, dtype=np.uint8).reshape(8, 4) * 7
    values = np.stack([w.T & 15, w.T >> 4], axis=-1).reshape(4, 16)
    np.testing.assert_array_equal(library.get(KERNELS["packed"](library.put(x), library.put(w).T)), x @ values.T)
    assert copies == ["w"]


def test_a_stride_that_a_keyword_gives_is_held_to():
    with pytest.raises(kgen.Error, match="x must have the strides"):
        KERNELS["packed"](whole(3, 16), np.ones((4, 8), np.uint8), ld=32)


def test_a_later_size_is_read_quickly_and_checked_as_closely(monkeypatch):
    packed, x, w = kgen.loads(SPEC)["packed"], whole(9, 32), np.full((4, 16), 0x11, np.uint8)
    packed(x[:3], w)
    with monkeypatch.context() as patch:
        patch.setattr(call, "sizes_of", None)
        np.testing.assert_array_equal(packed(x[:5, :16], w[:, :8].copy()), x[:5, :16] @ np.ones((16, 4)))
    with pytest.raises(kgen.Error, match="w must be"):
        packed(x[:5, :16], w)
    with pytest.raises(kgen.Error, match="no multiple of k=8"):
        packed(x[:5, :12], w[:, :6].copy())


def test_an_output_may_be_the_very_array_of_an_input(library):  # noqa: F811
    x, b = whole(6, 8), whole(6, 8) + 1
    memory = library.put(x)
    assert KERNELS["add"](memory, library.put(b), y=memory) is memory
    KERNELS["centre"](memory, y=memory)
    np.testing.assert_array_equal(library.get(memory), 2 * x + b - (2 * x + b).max(1, keepdims=True))


def test_work_in_place_is_refused_where_an_element_is_read_too_late():
    x = whole(8, 8)
    with pytest.raises(kgen.Error, match="would overwrite elements of it that are still to be read"):
        KERNELS["flip"](x, y=x)
    with pytest.raises(kgen.Error, match="the output y overlaps x"):
        KERNELS["add"](x.T, whole(8, 8), y=x)
    np.testing.assert_array_equal(x, whole(8, 8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", ["kernel", "op", "torch.ops", "compiled"])
def test_autocast_casts_inputs_to_their_declared_types(way, device):
    torch = pytest.importorskip("torch")
    op = KERNELS["linear"].torch_op("kgen_tests::autocast")
    compiled = torch.compile(lambda x, w: op(x, w), backend="aot_eager", fullgraph=True)
    linear = {"kernel": KERNELS["linear"], "op": op, "torch.ops": torch.ops.kgen_tests.autocast}.get(way, compiled)
    x, w = (torch.tensor(whole(rows, 16), device=device) for rows in (8, 24))
    with torch.autocast(device):
        assert torch.equal(linear(x, w).float().cpu(), x.cpu().double().matmul(w.cpu().double().T).float())
        y = linear(x.requires_grad_(), w)
    y.sum().backward()  # its gradient is a broadcast
    assert y.dtype == torch.float16
    assert torch.equal(x.grad, w.sum(0).expand(8, 16))
    if way != "compiled":
        with pytest.raises(kgen.Error, match="x must be float16"):
            linear(x.detach(), w)


def test_an_op_is_still_seen_by_whatever_watches_it():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    op, x = KERNELS["centre"].torch_op("kgen_tests::watched"), torch.tensor(whole(6, 8))
    assert "kgen_tests.watched" in make_fx(lambda x: op(x))(x).code
    assert op(x.to("meta")).is_meta
