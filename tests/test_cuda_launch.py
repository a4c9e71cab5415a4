"""The path that CUDA takes, through NVIDIA's own bindings, against a stand-in for the driver."""

import ctypes
import multiprocessing
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import choices

from kgen.plan import WORKSPACE
from kgen.runtime.device import Arguments, Buffer, pack_params
from kgen.runtime.launcher import Binder
from kgen.runtime.tensor_maps import evaluate_map

SPEC = """
kernel linear {
  x: f16[m, k]; w: f16[n, k]; a: f32 = 2
  out y: f16[m, n] = a * matmul(x, w)
  size m=64, n=512, k=4096; schedule engine=wgmma, split=2, combine=launch
}
kernel convolution {
  x: f16[m, h, i, c]; w: f16[k, r, s, c]; a: f32 = 2
  out y: f16[m, p, q, k] = a * conv(x, w)
  size m=64, h=9, i=11, c=64, k=64, r=3, s=3, pad=1, stride=2; schedule engine=wgmma
}
kernel rows {
  x: f16[n, m]; w: f16[m]; a: f32 = 2
  out y: f16[m, n] = a * x + w
  size m=64, n=40
}"""
SM_COUNT, STREAM, ROWS = 132, 77, (64, 320, 0, 128)


def arguments(problem, m, start, a):
    buffers = {name: Buffer(start << at, 0, True) for at, name in enumerate(("x", "w", "y", WORKSPACE))}
    return Arguments({**problem.sizes, "m": m}, {"a": a}, buffers)


def size_of(launch):
    return sum(field.bytes for field in launch.fields)


def launch_all(driver, plans):
    ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
    for problem, choice in plans:
        first = arguments(problem, 64, 1 << 30, 2.0)
        binder = Binder(choice, first, lambda _, launch: SimpleNamespace(kernel=SimpleNamespace(ptr=size_of(launch))))
        for m in ROWS:
            later = arguments(problem, m, 1 << 40, 5.0)
            binder(later.values(SM_COUNT))([x.address for x in later.buffers.values()], later.scalars, STREAM)


def as_the_stand_in_encodes(described):
    fields = zip(("extents", "strides_bytes", "box", "lower", "upper", "steps"), (5, 4, 5, 3, 3, 3), strict=True)
    numbers = [x for name, count in fields for x in (*getattr(described, name), *[0] * count)[:count]]
    return struct.pack("<QI14I9i", described.address, len(described.extents), *numbers).ljust(128, b"\0")


def wanted_lines(choice, later):
    values = later.values(SM_COUNT)
    for _, launch in choice.launches:
        if blocks := launch.blocks(values):
            params = pack_params(
                launch, later, values, lambda x: as_the_stand_in_encodes(evaluate_map(x, later, values))
            )
            content = bytes(params)[: size_of(launch)].hex()
            yield f"{blocks} {launch.threads} {launch.shared_bytes} {STREAM} 1 {content}"


def test_the_driver_gets_each_new_size_as_if_it_were_packed_from_nothing(tmp_path, capfd):
    pytest.importorskip("cuda.bindings")
    driver, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("recording_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver, source], check=True)
    plans = list(choices(SPEC, "sm_90a"))
    # A process loads only one driver.
    process = multiprocessing.get_context("spawn").Process(target=launch_all, args=(str(driver), plans))
    process.start()
    process.join()
    printed = capfd.readouterr()
    assert process.exitcode == 0, printed.err
    wanted = [x for p, choice in plans for m in ROWS for x in wanted_lines(choice, arguments(p, m, 1 << 40, 5.0))]
    assert len(wanted) >= 12
    assert printed.out.splitlines() == wanted
