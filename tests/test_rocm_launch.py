"""The path that ROCm takes, against a stand-in for its CuPy. Nothing here runs on an AMD GPU."""

import sys
from pathlib import Path
from types import SimpleNamespace

from support import choices

from kgen.plan import WORKSPACE
from kgen.runtime.device import Arguments, Buffer, pack_params
from kgen.runtime.gpu import Gpu
from kgen.tables.targets import TARGETS


def test_a_code_object_is_loaded_by_path_and_launched_through_cupy(monkeypatch):
    launches = []

    class Function:
        __slots__ = ()  # so that setting an attribute that only CUDA has would fail

        def kernel(self, grid, block, args, shared_mem, stream):
            (params,) = args
            launches.append((grid, block, params.size, params.tobytes(), shared_mem, stream.ptr))

    def raw_module(path):
        assert Path(path).read_bytes()[18] == 224  # EM_AMDGPU
        return SimpleNamespace(get_function=lambda name: Function())

    card = {"name": b"MI300X", "multiProcessorCount": 304, "major": 9, "minor": 4}
    card["gcnArchName"] = b"gfx942:sramecc+:xnack-"
    runtime = SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0, getDeviceProperties=lambda device: card)
    cuda = SimpleNamespace(runtime=runtime)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, RawModule=raw_module))

    gpu = Gpu()
    assert [name for name, target in TARGETS.items() if gpu.can_run(target)] == ["gfx942"]
    ((problem, choice),) = choices("kernel k {\nx: f32[n]\na: f32 = 2\nout y: f32[n] = a * x\n}", "gfx942")

    def arguments(start, a):
        buffers = {name: Buffer(start << i, 0, True) for i, name in enumerate(("x", "y", WORKSPACE))}
        return Arguments(problem.sizes, {"a": a}, buffers)

    later, (launch,) = arguments(1 << 40, 5.0), choice.plan.launches
    gpu.bind(choice, arguments(1 << 30, 2.0))([x.address for x in later.buffers.values()], later.scalars, 77)
    values, size = later.values(304), sum(field.bytes for field in launch.fields)
    ((grid, block, elements, content, shared_bytes, stream),) = launches
    assert (grid, block, elements, stream) == ((launch.blocks(values),), (launch.threads,), 1, 77)
    assert (content[:size], shared_bytes) == (
        bytes(pack_params(launch, later, values, None))[:size],
        launch.shared_bytes,
    )
