"""The same specs on every target: compiled by its real compiler, and run on the emulator with its lanes and layouts."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support import check, choices, compute

from kgen.emit.source import source
from kgen.errors import Error, Unsupported
from kgen.runtime.emulator import Emulator
from kgen.tables.dtypes import DTYPES
from kgen.tables.matrix import INSTRUCTIONS
from kgen.tables.targets import TARGETS, target_named
from kgen.toolchain import hip
from kgen.toolchain.binary import compile_instance

AMD = [name for name, target in TARGETS.items() if target.dialect == "hip" and not target.twin_of]
TWINS = [name for name, target in TARGETS.items() if target.twin_of]
LAYOUTS = [("m, k", "n, k"), ("k, m", "k, n"), ("m, k", "k, n"), ("k, m", "n, k")]


def matmul(types, schedule="engine=auto", layout=LAYOUTS[0], size="m=80, n=48, k=208", math=""):
    a, b, y = types.split()
    return f"""kernel linear {{
      a: {a}[{layout[0]}]; b: {b}[{layout[1]}]; bias: f32[n]
      out y: {y}[m, n] = matmul(a, b) + bias
      size {size}
      schedule {schedule}
      {math and "math " + math}
    }}"""


# Operands, and what each family's instruction takes them as: - is FMA.
TAKEN = {
    "f16 f16 f16": {"gfx90a gfx942 gfx950 gfx1100 gfx1201 sm_80 sm_86 sm_89 sm_100 sm_120": "f16"},
    "bf16 bf16 bf16": {"gfx90a gfx942 gfx950 gfx1100 gfx1201 sm_80": "bf16"},
    "f32 f32 f32": {"gfx90a gfx942 gfx950": "f32", "gfx1201 sm_80": "-"},
    "f64 f64 f64": {"gfx90a gfx942 gfx950": "f64", "gfx1100": "-"},
    "u8 s8 s8": {"gfx90a gfx942": "s8", "gfx1100 gfx1201 sm_80": "u8"},
    "u8 u8 s32": {"gfx950": "s8"},
    "s8 u4 u8": {"gfx942 gfx1201": "s8"},
    "f8e4m3 f8e5m2 f8e4m3": {"gfx950 gfx1201 sm_100": "f8e4m3", "gfx942 gfx1100 sm_80 sm_89 sm_120": "f16"},
    "f8e5m2fnuz f8e4m3fnuz f8e5m2fnuz": {"gfx942": "f8e5m2fnuz", "gfx950 sm_89": "f16"},
}
ENGINES = {"nvidia": "mma", "cdna": "mfma", "rdna": "wmma"}
CASES = [(name, types, taken) for types, by in TAKEN.items() for names, taken in by.items() for name in names.split()]


@pytest.mark.parametrize(("case", "layout"), list(zip(CASES, itertools.cycle(LAYOUTS))), ids=lambda x: " ".join(x))
def test_each_type_gets_the_best_instruction_that_the_chip_has(case, layout):
    name, types, taken = case
    engine = "fma" if taken == "-" else ENGINES[TARGETS[name].families[-1]]
    schedule = f"engine={engine}, tile=64x32x{512 // DTYPES[types.split()[0]].bits}, stages=2, split=1"
    (choice,) = check(Emulator(), matmul(types, schedule, layout), name, edges=False)
    (large,) = (choice for _, choice in choices(matmul(types, size="m=2048, n=2048, k=2048"), name))
    for instance in (choice.instance, large.instance):
        assert [op.a_type.name for _, op in instance.instructions] == [taken][: taken != "-"]
    assert compile_instance(choice.instance).spill_bytes == 0


@pytest.mark.parametrize("name", AMD)
def test_a_large_matmul_is_built_from_the_right_instructions(name):
    ((_, choice),) = choices(matmul("f16 f16 f16", size="m=4096, n=4096, k=4096"), name)
    assembly, is_cdna = hip.assembly(source(choice.instance), name), TARGETS[name].is_called("cdna")
    cdna = ("v_mfma_f32_16x16x16", "global_load_dwordx4", "ds_write_b128", "ds_read_b128", ".wavefront_size: 64")
    rdna = ("v_wmma_f32_16x16x16_f16", "global_load_b128", "ds_store_b128", "ds_load_b128", ".wavefront_size: 32")
    assert [word for word in (cdna if is_cdna else rdna) if word not in assembly] == []
    assert "stages=2" in choice.schedule
    binary = compile_instance(choice.instance)
    assert binary.path.read_bytes()[:4] == b"\x7fELF"
    assert f".vgpr_count:     {binary.registers}\n" in assembly
    assert (binary.spill_bytes, binary.static_shared_bytes) == (0, 0)


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_gets_the_same_source_and_its_own_binary(name):
    twin_of = TARGETS[name].twin_of
    text = matmul("bf16 bf16 bf16", f"tile=64x32x32, stages=2, warps=2x1x1, split=1 on {twin_of}")
    ((_, own),), ((_, other),) = choices(text, name), choices(text, twin_of)
    assert (own.schedule, own.plan) == (other.schedule, other.plan)
    assert source(own.instance).partition("\n")[2] == source(other.instance).partition("\n")[2]
    binary = compile_instance(own.instance)
    assert (name.encode() in binary.path.read_bytes(), binary.spill_bytes) == (True, 0)


@pytest.mark.parametrize(
    ("name", "dtype", "a", "b", "flushed"),
    [
        ("gfx90a", "f16", 2**-15, 1, True),
        ("gfx90a", "f16", 1, 2**-15, True),
        ("gfx90a", "f16", 2**-14, 2**-14, False),
        ("gfx90a", "bf16", 2**-127, 2**100, True),
        ("gfx90a", "bf16", 2**-70, 2**-70, True),  # normal operands, and a subnormal sum
        ("gfx90a", "f32", 2**-127, 1, False),
        ("gfx942", "f16", 2**-15, 1, False),
    ],
)
def test_gfx90a_flushes_16_bit_subnormals_in_products(name, dtype, a, b, flushed):
    schedule = f"engine=mfma, tile=64x32x{512 // DTYPES[dtype].bits}, stages=2, split=1"
    ((problem, choice),) = choices(matmul(f"{dtype} {dtype} f32", schedule, size="m=16, n=16, k=32"), name)
    operands = {"a": np.full((16, 32), float(a)), "b": np.full((16, 32), float(b)), "bias": np.zeros(16)}
    np.testing.assert_array_equal(compute(Emulator(), problem, choice, **operands)["y"], 0 if flushed else 32 * a * b)


@pytest.mark.parametrize("name", [*AMD, *TWINS])
def test_the_compiler_knows_every_instruction_in_the_table(name):
    ((_, choice),) = choices(matmul("f16 f16 f16"), name)
    rows = [row for row in INSTRUCTIONS if any(map(TARGETS[name].is_called, row.targets))]
    kernels = [
        f"KERNEL k{i}(Vec<{x.d_type}, {x.d.count}>* d, Vec<{x.a_type}, {x.a.count}>* a,"
        f" Vec<{x.b_type}, {x.b.count}>* b) {{ op{i}(*d, *a, *b); }}"
        for i, x in enumerate(rows)
    ]
    wrappers = tuple((f"op{i}", row) for i, row in enumerate(rows))
    instance = replace(choice.instance, body="\n".join(kernels).replace("<tf32", "<f32"), instructions=wrappers)
    if TARGETS[name].dialect == "hip":
        assert hip.assembly(source(instance), name).count(f"\tv_{rows[0].engine}_") == len(rows)
    else:
        assert f"k{len(rows) - 1}".encode() in compile_instance(instance).path.read_bytes()


def test_spills_and_static_shared_memory_are_read_from_the_object():
    text = """extern "C" __attribute__((global)) void k(int* p) {
      __attribute__((shared)) volatile int tile[100];
      volatile int scratch[64];
      tile[p[0]] = scratch[p[1]];
    }"""
    _, used = hip.compile_source(text, "gfx942")
    assert used["static_shared_bytes"] == 400
    assert used["spill_bytes"] >= 256


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("gfx942", "tile=256x128x32, warps=2x2x1, split=1"),
        ("gfx1201", "tile=128x96x48, warps=4x2x1, split=1"),
        ("gfx90a", "tile=32x32x32, warps=1x1x2, split=3"),
    ],
)
def test_sums_leave_in_several_passes_and_k_need_not_fill_a_read(name, schedule):
    check(Emulator(), matmul("f16 f16 f32", schedule, LAYOUTS[2], "m=264, n=136, k=104"), name, edges=False)


@pytest.mark.parametrize(
    ("name", "types", "schedule", "reason"),
    [
        ("gfx942", "f16 f16 f16", "engine=wgmma", "gfx942 has no"),
        ("gfx942", "f16 f16 f16", "engine=wmma", "gfx942 has no such instruction for f16"),
        ("sm_80", "f16 f16 f16", "engine=mfma", "sm_80 has no such instruction for f16"),
        ("gfx1100", "f32 f32 f32", "engine=wmma", "gfx1100 has no such instruction for f32"),
        ("sm_89", "f16 f16 f16", "engine=mma, split=2, cluster=2", "sm_89 has no clusters"),
        ("gfx942", "f16 f16 f16", "engine=mfma, tile=128x128x64, stages=3", "98304 bytes of shared memory"),
        ("sm_86", "f16 f16 f16", "engine=mma, tile=128x128x64, stages=3", "and there are 101376"),
        ("gfx1201", "f16 f16 f16", "engine=wmma, tile=256x256x32, warps=2x2x1", "does not fit its registers"),
    ],
)
def test_a_schedule_that_needs_what_the_chip_lacks_is_refused(name, types, schedule, reason):
    with pytest.raises(Unsupported, match=reason):
        choices(matmul(types, schedule), name)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(Error, match="unknown target") as raised:
        target_named("gfx908")
    assert all(name in raised.value.hint for name in TARGETS)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("gfx1100", "a: bf16[k, m]; b: bf16[k, n]; out y: bf16[m, n] = matmul(a, b); size m=1024, n=1024, k=32768"),
        ("gfx1201", "a: f16[g, m, k]; b: f16[g, k, n]; out y: f16[g, m, n] = matmul(a, b); size g=999,m=49,n=32,k=49"),
        ("gfx1201", "a: f64[k, m]; b: f64[n, k]; out y: s8[m, n] = matmul(a, b); size m=16, n=1024, k=1024"),
        (
            "gfx1201",
            "a: f32[m, k]; b: f32[n, k]; c: f32[m, n]; d: f32[m, n]; e: f32[m, n]; f: f32[m, n]; g: f32[m, n]\n"
            "out y: f32[m, n] = (matmul(a, b) + c - d) * e * f + g; size m=2048, n=2048, k=2048",
        ),
        (
            "gfx1201",
            "x: s8[n, d, h, w, c]; f: s8[k, t, r, s, c]; out y: s8[n, o, p, q, k] = conv(x, f)\n"
            "size n=2, d=8, h=14, w=14, c=3, k=63, t=3, r=3, s=3, pad=1; schedule engine=wmma",
        ),
    ],
    ids=["transposed fragments", "narrow loads", "many slices", "a wide epilogue", "bytes through three windows"],
)
def test_default_schedules_that_press_on_the_registers_do_not_spill(name, lines):
    ((_, choice),) = choices(f"kernel crowded {{ {lines} }}", name)
    assert compile_instance(choice.instance).spill_bytes == 0, choice.schedule
