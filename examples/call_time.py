"""The host's time for one call, beside PyTorch's. The GPU's share is kept out: the product is tiny.

With no GPU it runs against a stand-in for the driver, and so measures only kgen's own Python.
"""

import ctypes
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

import kgen

SPEC = """
kernel linear {
  x: f16[m, k]
  w: f16[n, k]
  bias: f16[n]
  out y: f16[m, n] = matmul(x, w) + bias
  schedule engine=wgmma on sm_90a  # the dearest kind to launch, since it has tensor maps
}
"""
CALLS = 200  # too few to fill the launch queue
ROWS = 1024
ON_GPU = torch.cuda.is_available()


def stand_in_for_the_driver() -> None:
    """Tensors on the CPU take a GPU's path, up to the driver's functions, which do nothing."""
    from cuda.bindings import driver

    from kgen.api import arrays
    from kgen.runtime.gpu import Gpu
    from kgen.tables.targets import TARGETS

    memory = ctypes.create_string_buffer(128)
    encoded = (0, SimpleNamespace(getPtr=lambda: ctypes.addressof(memory)))
    driver.cuTensorMapEncodeTiled = lambda *_: encoded
    driver.cuTensorMapReplaceAddress = driver.cuLaunchKernelEx = lambda *_: (0,)
    driver.cuDriverGetVersion = lambda: (0, 13000)
    gpu: Any = object.__new__(Gpu)
    gpu.target, gpu.sm_count = TARGETS["sm_90a"], 132
    gpu.function = lambda *_: SimpleNamespace(kernel=SimpleNamespace(ptr=0))
    arrays._EMULATOR = gpu


def host_us(call: Callable[[], object], count: int = CALLS) -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - started) / count * 1e6


def new_size_us(linear: kgen.Kernel, w: torch.Tensor, bias: torch.Tensor) -> float:
    """The median over rows that it has never seen. The few calls that choose or compile are among them."""
    rows = w.new_zeros((ROWS, w.shape[1]))
    return statistics.median(host_us(lambda x=rows[:m]: linear(x, w, bias), 1) for m in range(1, ROWS + 1))  # type: ignore[misc]


def main() -> None:
    if not ON_GPU:
        stand_in_for_the_driver()
    linear, device = kgen.loads(SPEC)["linear"], "cuda" if ON_GPU else "cpu"
    x, w, bias, y = (torch.randn(shape, device=device).half() for shape in ((256, 64), (256, 64), 256, (256, 256)))
    op, turned = linear.torch_op(), w.T
    calls = {
        "kgen, PyTorch": lambda: linear(x, w, bias),
        "kgen, PyTorch, by keyword": lambda: linear(x=x, w=w, bias=bias),
        "kgen, PyTorch, into y": lambda: linear(x, w, bias, y=y),
        "kgen, torch_op": lambda: op(x, w, bias),
        "kgen, torch.ops": lambda: torch.ops.kgen.linear(x, w, bias),
    }
    if ON_GPU:
        import cupy

        arrays = [cupy.from_dlpack(tensor) for tensor in (x, w, bias)]
        calls = {
            "F.linear": lambda: torch.nn.functional.linear(x, w, bias),
            "torch.addmm": lambda: torch.addmm(bias, x, turned),
            **calls,
            "kgen, CuPy": lambda: linear(*arrays),
        }
    rounds = [[host_us(call) for call in calls.values()] for _ in range(31)]
    medians = {name: statistics.median(times) for name, *times in zip(calls, *rounds[1:], strict=True)}
    medians["kgen, a new size"] = new_size_us(kgen.loads(SPEC)["linear"], w, bias)
    print(f"on {torch.cuda.get_device_name() if ON_GPU else 'the CPU, with a stand-in for the driver'}")
    first = next(iter(medians))
    for name, median in medians.items():
        print(f"{name:<28}{median:6.1f} us  {median / medians[first]:.2f} of {first}")


if __name__ == "__main__":
    main()
