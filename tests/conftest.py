import fcntl
import gc
import math
import random
from collections import defaultdict
from pathlib import Path

import pytest
import support
from hypothesis import HealthCheck, settings

from kgen.runtime import gpu
from kgen.runtime.emulator import Emulator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
ONLY_EMULATED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:1", metavar="FIRST:END", help="of the random kernels")
    parser.addoption(
        "--compile-one-in",
        type=int,
        default=1,
        metavar="N",
        help="have `check` compile for the GPU in one of every N cases of a test that runs on the emulator",
    )


def pytest_collection_modifyitems(config, items):
    """The GPU's compiler costs as much as all the rest of a check. Each test keeps some cases, drawn by the commit."""
    cases, stride = defaultdict(list), config.getoption("--compile-one-in")
    for item in items:
        if not item.get_closest_marker("gpu"):
            cases[item.nodeid.partition("[")[0]].append(item)
    for name, group in cases.items():
        draw = random.Random(f"{support.commit()} {name}")
        for item in draw.sample(group, len(group) - math.ceil(len(group) / stride)):
            item.stash[ONLY_EMULATED] = True


def pytest_collection_finish():
    gc.freeze()  # PyTorch alone is hundreds of thousands of objects, which every full collection would visit


def pytest_runtest_setup(item):
    support.only_emulated = item.stash.get(ONLY_EMULATED, False)
    if item.get_closest_marker("gpu") and not gpu.is_present():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """The emulator, and then the GPU if there is one."""
    return Emulator() if request.param == "cpu" else gpu.Gpu()


@pytest.fixture
def most_of_the_gpu(tmp_path_factory):
    """Tests that need tens of gigabytes take turns, across pytest's workers, and hand the memory back."""
    with (tmp_path_factory.getbasetemp().parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        gpu.Gpu().xp.get_default_memory_pool().free_all_blocks()


@pytest.fixture(scope="session")
def shared():
    """The folder of source documents beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the source documents are not here")
    return folder
