"""The exported C makes the same launches as Python would, for any valid call, and refuses the others."""

import ctypes
import hashlib
import os
import random
import shutil
import struct
import subprocess
import sys
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import pytest
from support import ROOT

from kgen.dispatch.choosing import Chooser
from kgen.dispatch.dispatcher import Dispatcher
from kgen.dispatch.library import variants_of
from kgen.errors import Error
from kgen.export.library import Export, Part, export, files_of
from kgen.export.plans import image_name, kernel_source
from kgen.export.signature import signature_of
from kgen.model.problem import bind
from kgen.partition.search import choose
from kgen.plan import WORKSPACE
from kgen.runtime.device import Arguments, Buffer, pack_params
from kgen.runtime.tensor_maps import evaluate_map
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET, TARGETS

LIBRARY = load_text("""
kernel linear {
  x: f16[m, k]
  int: f16[n, k]
  stream: f32 = 1
  out y: f16[m stride ld, n] = stream * matmul(x, int)
  size m=4096, n=1024, k=1024, ld=1024
  size m=32, n=256, k=8192, ld=256
}
kernel conv {
  x: f16[n, w, c]
  f: f16[k, s, c]
  out y: f16[n, q, k] = conv(x, f)
  size n=64, w=512, c=128, k=128, s=3, pad=1
}
kernel größe {
  x: f32[x, é]
  out y: f32[x, é] = softmax(x over é)
  size x=1024, é=512
}
""")
PROGRAMS = {program.name: program for program in LIBRARY.programs}
OK, INVALID_SIZE, INVALID_POINTER, OVERLAP, INVALID_WORKSPACE, UNSUPPORTED_SIZE, UNSUPPORTED_DEVICE = range(7)
MAP = struct.Struct("<Q5i4x23q")  # kgen_map_shape
LINEAR = {"m": 32, "n": 256, "k": 8192, "ld": 256}


def digest(content):
    return hashlib.shake_128(content).digest(128)


class Exported:
    """The library, built on the recording backend. An instance's name stands for its binary."""

    def __init__(self, folder, targets=(DEFAULT_TARGET,), library=LIBRARY):
        programs = {program.name: program for program in library.programs}
        self.signatures = {name: signature_of(program, "lib") for name, program in programs.items()}
        self.variants, parts, self.launches = {}, [], []
        for name, program in programs.items():
            listed, ranges = zip(*((x.sizes, x.ranges) for x in library.problems if x.program is program), strict=True)
            variants = self.variants[name] = [
                x for t in targets for x in variants_of(program, listed, t, False, ranges)
            ]
            names = (instance.name for variant in variants for instance in variant.choice.instances)
            source = kernel_source("lib", program, self.signatures[name], variants)
            parts.append(Part(source, {image_name(name): name.encode() + b"\0" for name in names}))
        files = files_of(Export("lib", targets), list(self.signatures.values()), parts)
        files["src/cuda.c"] = (ROOT / "tests/recording_backend.c").read_text()
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        checks = ["-Wall", "-Werror", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
        sources = [file for file in files if file.endswith(".c")]
        command = ["cc", "-std=c11", *checks, "-shared", "-fPIC", "-Iinclude", *sources, "-o", "lib.so"]
        subprocess.run(command, cwd=folder, check=True)
        subprocess.run(["c++", "-fsyntax-only", "-x", "c++", "include/lib.h"], cwd=folder, check=True)
        self.c = ctypes.CDLL(str(folder / "lib.so"))
        self.hooks = {
            "on_launch": ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_int64, c_int, c_int, c_void_p)(self.record),
            "on_encode": ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(self.encode),
        }
        for name, hook in self.hooks.items():
            c_void_p.in_dll(self.c, name).value = ctypes.cast(hook, c_void_p).value

    def record(self, image, entry, blocks, threads, shared_bytes, params):
        choices = (variant.choice for variants in self.variants.values() for variant in variants)
        pairs = (pair for choice in choices for pair in choice.launches)
        launch = next(x for instance, x in pairs if (instance.name, x.entry) == (image.decode(), entry.decode()))
        content = ctypes.string_at(params, sum(field.bytes for field in launch.fields))
        self.launches.append((image.decode(), entry.decode(), blocks, threads, shared_bytes, content))

    def encode(self, tensor_map, shape):
        ctypes.memmove(tensor_map, digest(MAP.pack(*MAP.unpack(ctypes.string_at(shape, MAP.size)))), 128)

    def workspace_size(self, name, sizes):
        signature, size = self.signatures[name], c_size_t()
        numbers = (c_int64(sizes[parameter.original]) for parameter in signature.sizes)
        return self.c[f"{signature.function}_workspace_size"](*numbers, ctypes.byref(size)), size.value

    def call(self, name, sizes, addresses, workspace_bytes=1 << 40):
        signature, self.launches = self.signatures[name], []
        return self.c[signature.function](
            *(c_void_p(addresses[parameter.original]) for parameter in signature.tensors),
            *(c_int64(sizes[parameter.original]) for parameter in signature.sizes),
            *(c_float(0.75) for _ in signature.scalars),
            *(c_void_p(addresses[WORKSPACE]), c_size_t(workspace_bytes), None),
        )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("export"))


def addresses_in(program):
    return {buffer: (index + 1) << 52 for index, buffer in enumerate([*program.tensors, WORKSPACE])}


def addresses_of(name):
    return addresses_in(PROGRAMS[name])


def python_launches(choice, sizes, addresses):
    """None if the plan does not accept the call."""
    arguments = Arguments(sizes, {"stream": 0.75}, {name: Buffer(x, 0, True) for name, x in addresses.items()})
    values = arguments.values(132)

    def encode(tensor_map):
        m = evaluate_map(tensor_map, arguments, values)
        head = (m.address, m.dtype.bytes, m.dtype.name == "tf32", len(m.extents), m.swizzle_bytes, bool(m.steps))
        lists = zip((m.extents, m.strides_bytes, m.box, m.lower, m.upper, m.steps), (5, 4, 5, 3, 3, 3), strict=True)
        return digest(MAP.pack(*head, *(x for items, count in lists for x in (*items, *[0] * count)[:count])))

    def described(instance, launch):
        content = bytes(pack_params(launch, arguments, values, encode))[: sum(field.bytes for field in launch.fields)]
        return instance.name, launch.entry, launch.blocks(values), launch.threads, launch.shared_bytes, content

    return [described(*x) for x in choice.launches if x[1].blocks(values)] if choice.plan.accepts(values) else None


@pytest.mark.parametrize("problem", LIBRARY.problems, ids=lambda problem: problem.name)
def test_a_listed_size_gets_the_instance_that_build_chooses(exported, problem):
    name, choice = problem.program.name, choose(problem.program, problem.sizes, DEFAULT_TARGET, {}, tuned=False)
    assert exported.call(name, problem.sizes, addresses_of(name)) == OK
    assert exported.launches == python_launches(choice, problem.sizes, addresses_of(name))


def test_c_and_python_give_a_range_the_same_instances(tmp_path):
    text = "kernel k { x: f16[m, k]; w: f16[n, k]; out y: f16[m, n] = matmul(x, w); size m=1 to 40, n=64, k=24 to 25 }"
    (problem,) = (library := load_text(text)).problems
    exported, addresses = Exported(tmp_path, library=library), addresses_in(problem.program)
    chooser = Chooser(problem.program, DEFAULT_TARGET, dict.fromkeys("xwy", 0), tuned=False)
    dispatcher = Dispatcher(chooser, [(problem.sizes, problem.ranges)])
    for sizes in ({"m": m, "n": 64, "k": k} for m in range(1, 41) for k in (24, 25)):
        assert exported.call("k", sizes, addresses) == OK
        assert exported.launches == python_launches(dispatcher.option(chooser.values(sizes)).choice, sizes, addresses)


def random_calls(exported, program, count, adjust):
    """Checks the valid ones among some random calls, and counts them. `adjust` gives changes to the drawn sizes."""
    name, rng, called = program.name, random.Random(0), 0
    for _ in range(count):
        given = {dim: rng.choice([0, 1, 2, 3, 8, 64, 77, 1024, 4099, 70000]) for dim in program.free}
        try:
            sizes = bind(program, given | adjust(rng, given))[0]
        except Error:
            continue
        addresses = addresses_in(program)
        addresses[rng.choice(list(program.tensors))] += rng.choice([0, 0, 4, 8])
        status, workspace_bytes = exported.workspace_size(name, sizes)
        assert (status, exported.call(name, sizes, addresses, workspace_bytes)) == (OK, OK), sizes
        assert exported.launches in [python_launches(x.choice, sizes, addresses) for x in exported.variants[name]]
        called += 1
    return called


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_valid_call_is_launched_as_python_would_launch_it(exported, name):
    def adjust(rng, given):
        if not PROGRAMS[name].windows:
            return {"ld": given["n"] + rng.choice([0, 1, 8])} if "ld" in given else {}
        changes = {"n": rng.choice([1, 5]), "s": rng.randint(1, 7), "c": min(given["c"], 4099)}
        return changes | {
            "stride": rng.choice([1, 2, 9]),
            "pad": rng.choice([0, 1, 200]),
            "dilation": rng.choice([1, 3]),
        }

    assert random_calls(exported, PROGRAMS[name], 300, adjust) > 150


@pytest.mark.parametrize(
    ("sizes", "addresses", "status"),
    [
        ({"m": -1}, {}, INVALID_SIZE),
        ({"m": 1 << 62}, {}, INVALID_SIZE),
        ({"m": 1 << 48, "k": 1 << 48, "ld": 1 << 48}, {}, INVALID_SIZE),
        ({"ld": 255}, {}, INVALID_SIZE),
        ({"m": 1 << 33, "k": 8}, {}, UNSUPPORTED_SIZE),
        ({}, {"x": 0}, INVALID_POINTER),
        ({}, {"x": 4097}, INVALID_POINTER),
        ({}, {"y": (1 << 52) + 2 * 32 * 8192 - 2}, OVERLAP),
    ],
)
def test_a_bad_call_launches_nothing(exported, sizes, addresses, status):
    assert exported.call("linear", LINEAR | sizes, addresses_of("linear") | addresses) == status
    assert not exported.launches


@pytest.mark.parametrize("change", [{"s": 0}, {"s": 999}, {"stride.0": 0}, {"s": 1 << 48, "dilation.0": 1 << 48}])
def test_a_filter_must_fit(exported, change):
    assert exported.call("conv", {**LIBRARY.problems[2].sizes, **change}, addresses_of("conv")) == INVALID_SIZE


def test_a_workspace_is_checked(exported):
    sizes = {"x": 1, "é": 1 << 26}
    odd = {"m": 4096, "n": 1024, "k": 1025, "ld": 1024}
    name, sizes = next(
        x for x in (("linear", odd), ("linear", LINEAR), ("größe", sizes)) if exported.workspace_size(*x)[1]
    )
    addresses = addresses_of(name)
    assert exported.call(name, sizes, addresses, 0) == INVALID_WORKSPACE
    assert exported.call(name, sizes, addresses | {WORKSPACE: 128}) == INVALID_WORKSPACE
    assert exported.call(name, sizes, addresses | {WORKSPACE: addresses["x"]}) == OVERLAP


def test_another_gpu_is_refused(exported):
    architecture = (ctypes.c_char * 16).in_dll(exported.c, "architecture")
    architecture.value = b"sm_80"
    status = exported.call("linear", LINEAR, addresses_of("linear"))
    architecture.value = b"sm_90"
    assert status == UNSUPPORTED_DEVICE


def test_a_chip_gets_its_own_binaries_or_those_of_a_twin_that_it_can_run(tmp_path):
    twice = load_text("kernel twice { x: f32[n]; out y: f32[n] = 2 * x }")
    library = Exported(tmp_path, tuple(TARGETS[x] for x in ("sm_100", "sm_120", "sm_121")), twice)
    targets = {x.choice.instance.name: x.choice.instance.target.name for x in library.variants["twice"]}
    for chip, served in {"sm_103": ["sm_100"], "sm_120": ["sm_120"], "sm_121": ["sm_121"], "sm_110": []}.items():
        (ctypes.c_char * 16).in_dll(library.c, "architecture").value = chip.encode()
        status = library.call("twice", {"n": 64}, {"x": 1 << 20, "y": 2 << 20, WORKSPACE: 0})
        assert status == (OK if served else UNSUPPORTED_DEVICE)
        assert [targets[launch[0]] for launch in library.launches] == served


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [("a b", ["sm_80"], "cannot be called"), ("lib", ["sm_80", "gfx942"], "both"), ("lib", ["sm_80"], "did not write")],
)
def test_a_bad_export_writes_nothing(tmp_path, name, targets, message):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(Error, match=message):
        export(LIBRARY, Export(name, tuple(TARGETS[x] for x in targets)), tmp_path, 1, lambda _, items, __: items)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("nvcc")), reason="needs CMake and the CUDA toolkit")
def test_cmake_installs_the_library_and_finds_it_again(tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, env={**os.environ, "PYTHONPATH": str(ROOT / "src")})

    Path(tmp_path, "k.kgen").write_text("kernel twice {\n x: f32[n]\n out y: f32[n] = 2 * x\n}")
    run(sys.executable, "-m", "kgen", "export", "k.kgen", "--out", "lib", "--target", "sm_80", "--target", "sm_90a")
    run("cmake", "-S", "lib", "-B", "lib/build", f"-DCMAKE_INSTALL_PREFIX={tmp_path}/prefix")
    run("cmake", "--build", "lib/build", "--target", "install")
    Path(tmp_path, "main.c").write_text(
        "#include <kernels.h>\nint main(void) { return kernels_twice(0, 0, -1, 0, 0, 0) != KERNELS_INVALID_SIZE; }"
    )
    Path(tmp_path, "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(user C)\nfind_package(kernels REQUIRED)\n"
        "add_executable(user main.c)\ntarget_link_libraries(user kernels::kernels)\n"
    )
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    run("cmake", "--build", "build")
    run("build/user")
