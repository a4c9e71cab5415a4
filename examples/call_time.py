"""The host's time for one warm call, beside `torch.addmm`'s. The GPU's share is kept out: the product is tiny."""

import statistics
import time
from collections.abc import Callable

import cupy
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


def host_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - started) / CALLS * 1e6


def main() -> None:
    linear = kgen.loads(SPEC)["linear"]
    x, w, bias, y = (torch.randn(shape, device="cuda").half() for shape in ((256, 64), (256, 64), 256, (256, 256)))
    arrays, turned = [cupy.from_dlpack(tensor) for tensor in (x, w, bias)], w.T
    calls = {
        "torch.addmm": lambda: torch.addmm(bias, x, turned),
        "kgen, PyTorch": lambda: linear(x, w, bias),
        "kgen, PyTorch, by keyword": lambda: linear(x=x, w=w, bias=bias),
        "kgen, PyTorch, into y": lambda: linear(x, w, bias, y=y),
        "kgen, CuPy": lambda: linear(*arrays),
    }
    rounds = [[host_us(call) for call in calls.values()] for _ in range(31)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    for name, median in zip(calls, medians, strict=True):
        print(f"{name:<28}{median:6.1f} us  {median / medians[0]:.2f} of addmm")


if __name__ == "__main__":
    main()
