"""Which target a card gets, and what is said of one that cannot be used. A stand-in plays CuPy."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import choices

from kgen import doctor
from kgen.errors import Error
from kgen.runtime import gpu
from kgen.tables.targets import TARGETS


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(chip, driver=13000, count=lambda: 1):
        card = {"name": b"The card", "multiProcessorCount": 8}
        if chip.startswith("gfx"):
            card["gcnArchName"] = f"{chip}:xnack-".encode()
        else:
            card["major"], card["minor"] = divmod(int(chip[3:]), 10)
        runtime = SimpleNamespace(
            getDeviceCount=count, getDevice=int, getDeviceProperties=lambda _: card, driverGetVersion=lambda: driver
        )
        cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime), __version__="14")
        monkeypatch.setitem(sys.modules, "cupy", cupy)

    return plug_in


@pytest.mark.parametrize(
    ("chip", "twin"),
    [
        *(("sm_87", "sm_80"), ("sm_103", "sm_100"), ("sm_110", "sm_100"), ("sm_121", "sm_120")),
        *(("gfx1101", "gfx1100"), ("gfx1151", "gfx1100"), ("gfx1200", "gfx1201")),
    ],
)
def test_a_chip_that_equals_a_target_is_served(plug_in, chip, twin):
    plug_in(chip)
    card = gpu.Gpu()
    assert (card.target.name, card.target.twin_of) == (chip, twin)
    assert [card.can_run(TARGETS[name]) for name in (chip, twin, "sm_90a", "gfx942")] == [True, True, False, False]


@pytest.mark.parametrize("chip", ["sm_75", "gfx1030"])
def test_a_chip_that_lacks_instructions_is_refused(plug_in, chip):
    plug_in(chip)
    with pytest.raises(Error, match=f"The card is {chip}, which is no target"):
        gpu.Gpu()


def test_the_first_call_and_the_doctor_name_the_driver_that_is_needed(plug_in):
    plug_in("sm_90", driver=12080)
    ((_, choice),) = choices("kernel k { x: f32[n]; out y: f32[n] = x }")
    with pytest.raises(Error, match=r"(?s)the driver is for CUDA 12\.8.*driver 580 or later"):
        gpu.Gpu().function(choice.instance, choice.plan.launches[0])
    finding = next(finding for finding in doctor.findings() if finding.subject == "GPU")
    assert not finding.found
    assert "driver 580 or later" in finding.hint


def test_cupys_reason_for_finding_no_gpu_is_passed_on(plug_in):
    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    plug_in("sm_90", count=count)
    assert not gpu.is_present()
    with pytest.raises(Error, match=r"(?s)no GPU was found: cudaErrorInsufficientDriver.*driver 580 or later"):
        gpu.Gpu()


def test_no_thread_is_told_that_there_is_no_gpu_while_another_is_looking(plug_in):
    """CuPy's `is_available` would say so; the stand-in has none."""
    all_looking = threading.Barrier(4, timeout=30)
    plug_in("sm_90", count=lambda: 1 + 0 * all_looking.wait())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: gpu.Gpu().target.name, range(4))) == ["sm_90a"] * 4


FIRST_CALLS = """
import threading
from concurrent.futures import ThreadPoolExecutor
import kgen
{ones}
kernel, start = kgen.loads("kernel k {{ x: f32[n]; out y: f32[n] = 2 * x }}")["k"], threading.Barrier(4)
def call(x):
    start.wait()
    return kernel(x).tolist()
print(*ThreadPoolExecutor(4).map(call, [ones * factor for factor in range(4)]))
"""


@pytest.mark.parametrize(
    "ones",
    [
        "import numpy; ones = numpy.ones(1, 'f4')",
        pytest.param("import torch; ones = torch.ones(1, device='cuda')", marks=pytest.mark.gpu),
    ],
    ids=["numpy", "torch"],
)
def test_a_process_may_make_its_first_calls_from_several_threads(ones):
    if "torch" in ones:
        pytest.importorskip("torch")
    command, environment = (
        [sys.executable, "-c", FIRST_CALLS.format(ones=ones)],
        {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert result.stdout == "[0.0] [2.0] [4.0] [6.0]\n", result.stderr
