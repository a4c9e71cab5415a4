"""Every template on every target, and its generated file under the compilers that a user might give it to."""

import functools
import re
import shutil
import subprocess

import pytest
from support import ROOT, choices

from kgen.check.validate import validate
from kgen.emit.source import EMULATOR, source
from kgen.runtime import gpu
from kgen.runtime.emulator import Emulator
from kgen.tables.targets import TARGETS
from kgen.toolchain.binary import compile_instance

PORTABLE = (ROOT / "tools" / "portable.kgen").read_text()
HOPPERS = (ROOT / "tools" / "templates.kgen").read_text()
OTHERS = [name for name, target in TARGETS.items() if name != "sm_90a" and not target.twin_of]
OTHER_NVIDIA = [name for name in OTHERS if TARGETS[name].dialect == "cuda"]
_emulated = set()


@pytest.mark.parametrize("name", OTHERS)
def test_every_template_compiles_and_is_right(name):
    for problem, choice in choices(PORTABLE, name):
        assert compile_instance(choice.instance).spill_bytes == 0, choice.schedule
        # Targets of one family often differ only in the file's first line.
        text = source(choice.instance, EMULATOR).partition("\n")[2]
        if (key := (text, choice.plan.launches, TARGETS[name].lanes)) not in _emulated:
            validate(Emulator(), problem.program, choice, problem.sizes, problem.scalars)
            _emulated.add(key)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHER_NVIDIA)
def test_other_chips_schedules_run_on_this_one(name):
    device = gpu.Gpu()
    if not device.can_run(TARGETS[name]):
        pytest.skip(f"the {device.name} lacks instructions that {name} has")
    large = """kernel large for T in f16, f32, s8, f8e4m3 {
      a: T[m, k]; w: T[n, k]; out y: f32[m, n] = matmul(a, w)
      size m=2048, n=1536, k=1024
      size m=48, n=1000, k=4099
    }"""
    for problem, choice in choices(PORTABLE + large, name):
        validate(device, problem.program, choice, problem.sizes, problem.scalars)


@functools.cache
def one_file_for_each_set_of_kernels():
    chosen = (part.alone for text in (PORTABLE, HOPPERS) for _, choice in choices(text) for part in choice.parts)
    return list({(x.instance.label.split("_")[1], *(y.entry for y in x.plan.launches)): x for x in chosen}.values())


@pytest.mark.gpu
def test_a_generated_file_compiles_as_it_stands_in_cupy():
    import cupy

    if gpu.Gpu().target.name != "sm_90a":
        pytest.skip("CuPy compiles only for the GPU that is present")
    for choice in one_file_for_each_set_of_kernels():
        module = cupy.RawModule(code=source(choice.instance), options=("-std=c++17", "-arch=sm_90a"))
        for launch in choice.plan.launches:
            assert module.get_function(launch.entry).num_regs > 0


def files_that_cover_every_definition():
    """nvcc takes half a second to read its own headers, whose names are what a file's definitions could clash with."""

    def parts(choice):
        definitions = source(choice.instance).removesuffix(choice.instance.body)
        names = re.findall(r"(?:#define|using|struct|INLINE .*?) (\w+)", definitions)
        return {*names, *(launch.entry for launch in choice.plan.launches)}

    left = [(choice, parts(choice)) for choice in one_file_for_each_set_of_kernels()]
    while left:
        choice, covered = max(left, key=lambda pair: len(pair[1]))
        yield choice
        left = [(other, names - covered) for other, names in left if names - covered]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_generated_file_compiles_as_it_stands_in_nvcc(tmp_path):
    for choice in files_that_cover_every_definition():
        path = tmp_path / f"{choice.instance.name}.cu"
        path.write_text(source(choice.instance))
        subprocess.run(["nvcc", "-std=c++17", "-arch=sm_90a", "-cubin", path.name], cwd=tmp_path, check=True)
        assert all(launch.entry.encode() in path.with_suffix(".cubin").read_bytes() for launch in choice.plan.launches)
