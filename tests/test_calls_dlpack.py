"""Arrays of libraries that kgen knows only through DLPack. PyTorch plays one, since it has every type."""

import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from test_calls import BIAS, KERNELS, W, X, linear, whole

import kgen
from kgen.tables.dtypes import DTYPES

gpu = pytest.mark.gpu


class Foreign:
    """An array with only DLPack and the array API. `take` is its library's `from_dlpack`."""

    def __init__(self, array, take=np.from_dlpack):
        self.array, self.take, self.__dlpack_device__ = array, take, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda source: Foreign(self.take(source), self.take))


class Immutable(Foreign):
    """Like JAX, it gives the form of DLPack that cannot say whether memory may be written."""

    def __dlpack__(self, stream=None, **options):
        return self.array.__dlpack__(stream=stream)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def place(request):
    return request.param


def twice(dtype):
    return kgen.loads(f"kernel twice {{ x: {dtype}[n]; out y: {dtype}[n] = 2 * x }}")["twice"]


def test_another_librarys_arrays_come_back_as_its_own():
    y = linear(*map(Foreign, (X, W, BIAS)))
    assert isinstance(y, Foreign)
    np.testing.assert_array_equal(y.array, X @ W.T + BIAS)


@pytest.mark.parametrize("form", [Foreign, Immutable])
@pytest.mark.parametrize("dtype", ["f64", "bf16", "f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz"])
def test_types_that_numpy_lacks_go_in_and_come_out(torch, place, form, dtype):
    x = torch.tensor([-1.5, 0.25, 3.0]).to(getattr(torch, DTYPES[dtype].numpy)).to(place)
    y = twice(dtype)(form(x, torch.from_dlpack)).array
    assert (y.dtype, y.device, y.cpu().float().tolist()) == (x.dtype, x.device, [-3.0, 0.5, 6.0])


def test_an_output_that_the_library_cannot_hold_is_an_error():
    widen = kgen.loads("kernel widen { x: f32[n]; out y: bf16[n] = x }")["widen"]
    with pytest.raises(kgen.Error, match="y cannot be returned as Foreign"):
        widen(Foreign(whole(4)))
    with pytest.raises(kgen.Error, match="y is float64, which Foreign would narrow to float32"):
        twice("f64")(Foreign(np.ones(4), lambda source: np.from_dlpack(source).astype(np.float32)))


def test_only_an_array_that_says_so_is_written(torch, place):
    x, y = torch.ones(4, device=place), torch.zeros(4, device=place)
    with pytest.raises(kgen.Error, match="y is an output, and the array is read-only"):
        twice("f32")(Foreign(x), y=Immutable(y))
    assert y.tolist() == [0] * 4
    assert twice("f32")(Immutable(x), y=Foreign(y)).array.tolist() == [2] * 4


def test_an_array_that_is_marked_read_only_is_not_written():
    a, b, c = whole(2, 3), whole(3, 4), whole(2, 4)
    c.flags.writeable = False
    with pytest.raises(kgen.Error, match=r"(?s)c is an output, and the array is read-only.*one that can be written"):
        KERNELS["accumulate"](Foreign(a), Foreign(b), c=Foreign(c))


@gpu
def test_a_temporary_is_held_until_the_kernel_has_read_it(torch):
    import cupy

    kernel, y = twice("f32"), torch.zeros(1024, device="cuda")
    kernel(Foreign(torch.ones(1024, device="cuda")), y=Foreign(y))
    x = torch.full((1024,), 3.0, device="cuda")
    alive = weakref.ref(x.untyped_storage())
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(1_000_000_000)
        kernel(Foreign(x), y=Foreign(y))
    del x
    successors = [torch.zeros(1024, device="cuda") for _ in range(8)]  # one would get its memory, were it free
    torch.cuda.synchronize()
    assert (y.unique().tolist(), len(successors)) == ([6.0], 8)
    deadline = time.monotonic() + 10
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None
