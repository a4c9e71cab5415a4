"""The formats' own libraries pack the very tensors that test_checkpoints.py gives to kgen.

They are heavy, and pin versions of PyTorch, so `./run test` does not install them. docs/quantised.md says how to.
"""

import importlib.util
import sys
import types

import numpy as np
import pytest
import test_checkpoints as ours
from test_checkpoints import E2M1, GROUP, K, two_to_a_byte, words

torch = pytest.importorskip("torch")
N = 64  # GPTQ and AWQ take whole multiples of 32
Q, ZEROS, SCALES = (x[:N] for x in (ours.Q, ours.ZEROS, ours.SCALES))


@pytest.fixture
def module_of(monkeypatch):
    """Leaves out a package's `__init__`, which imports every model for an older `transformers`."""

    def load(name):
        pytest.importorskip("transformers")
        package = name.partition(".")[0]
        if not (found := importlib.util.find_spec(package)):
            pytest.skip(f"{package} is not installed")
        monkeypatch.setitem(sys.modules, package, bare := types.ModuleType(package))
        bare.__path__ = found.submodule_search_locations
        return importlib.import_module(name)

    return load


def linear_of(zeros):
    weight = torch.tensor((Q - zeros.repeat(GROUP, 1)) * SCALES.repeat(GROUP, 1)).half()
    layer = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = weight
    return layer


def test_gptq(module_of):
    zeros = np.maximum(ZEROS, 1)  # it lets a zero point of 0 borrow from its neighbours
    packed = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(4, GROUP, K, N, bias=False)
    packed.pack(linear_of(zeros), torch.tensor(SCALES), torch.tensor(zeros), None)
    np.testing.assert_array_equal(packed.qweight, words(Q).T)
    np.testing.assert_array_equal(packed.qzeros, words(zeros.T - 1))
    np.testing.assert_array_equal(packed.scales, SCALES.T)


def test_awq(module_of):
    pack, order = module_of("awq.modules.linear.gemm").WQLinear_GEMM.from_linear, (0, 2, 4, 6, 1, 3, 5, 7)
    packed = pack(linear_of(ZEROS), 4, GROUP, scales=torch.tensor(SCALES.T), zeros=torch.tensor(ZEROS.T))
    np.testing.assert_array_equal(packed.qweight, words(Q.T, order))
    np.testing.assert_array_equal(packed.qzeros, words(ZEROS.T, order))
    np.testing.assert_array_equal(packed.scales, SCALES.T)


def test_compressed_tensors():
    pack = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers").pack_to_int32
    np.testing.assert_array_equal(pack(torch.tensor(Q - 8).char(), 4), words(Q))
    np.testing.assert_array_equal(pack(torch.tensor(ZEROS - 8).char(), 4, packed_dim=0), words(ZEROS.T).T)


def test_nvfp4():
    pack = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers").pack_fp4_to_uint8
    np.testing.assert_array_equal(pack(torch.tensor(E2M1[Q]).bfloat16()), two_to_a_byte(Q))


def test_mxfp4():
    """`transformers` packs it only on a GPU, but unpacks it anywhere."""
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    codes = np.random.default_rng(2).integers(2, 250, (N, K // 32)).astype("uint8")
    found = unpack(torch.tensor(two_to_a_byte(Q.reshape(1, N, -1, 32))), torch.tensor(codes[None]))
    np.testing.assert_array_equal(found[0].double().T, E2M1[Q] * 2.0 ** (codes.repeat(32, 1) - 127.0))
