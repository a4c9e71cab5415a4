"""Faults planted in generated kernels. Each must be caught by the checks that `kgen build` makes with no GPU."""

import functools
from dataclasses import replace

import pytest
from planting import in_arguments, in_launches, in_plan, in_sizes, in_source, in_tensor_map, without, wrapped
from support import choices

from kgen.check.edges import edge_sizes, reduced_sizes
from kgen.check.validate import validate
from kgen.errors import Failure
from kgen.plan import Pointer
from kgen.runtime.emulator import Emulator
from kgen.symbolic import var

M, K = var("m"), var("k")
WRONG = r"y\[.*\] is \S+; the reference is \S+"


def linear(schedule, types="f16 f16", result="relu(matmul(a, w) + bias)", size="m=4096, n=4096, k=4096", more=""):
    operand, output = types.split()
    return f"""kernel linear {{
      a: {operand}[m, k]; w: {operand}[n, k]; bias: f32[n]; out y: {output}[m, n] = {result}
      size {size}; schedule {schedule}
      {more}
    }}"""


TILED = "engine=mma, tile=32x32x32, warps=2x2x1, stages=3"
HOPPER = "engine=wgmma, tile=128x64x64, stages=3, split=1, swap=no"
MMA = linear(f"{TILED}, split=1")
INT8 = linear(f"{TILED}, split=1", "s8 s8", "matmul(a, w) * 0.01 + bias")
FMA = linear("engine=fma, tile=32x32x32, split=1", "f32 f32", size="m=32, n=32, k=4096")
IN_CLUSTER = linear(f"{TILED}, split=2, cluster=2")
IN_WORKSPACE = linear(f"{TILED}, split=3, cluster=1")
STREAMED = linear("engine=direct, split=1", size="m=2, n=8, k=4096")
WGMMA = linear(f"{HOPPER}, pingpong=no, cluster=1")
PINGPONG = linear(f"{HOPPER}, pingpong=yes, cluster=1")
MULTICAST = linear(f"{HOPPER}, pingpong=no, cluster=2")
SPLIT_F32 = linear(f"{HOPPER}, cluster=1", "f32 f32")

STORE = "template <int N, class T> INLINE void planted(T* at, Vec<T, N> x) {{ {} }}"
TRUNCATING = """template <int N> INLINE Vec<f16, N> planted(Vec<f32, N> x) {
  for (f32& word : x.words) word = bit_cast<f32>(bit_cast<u32>(word) & ~0x1FFFu);
  return to_f16(x);
}"""
AS_TF32 = """template <class T, int N> INLINE Vec<T, N> planted(int at) {
  Vec<T, N> x = load_shared<T, N>(at);
  for (f32& word : x.words) word = round_to_tf32(word);
  return x;
}"""
IN_F16 = """template <class D, class A, class B> INLINE void planted(D& d, A a, B b) {
  multiply_add(d, a, b);
  for (f32& word : d.words) word = from_f16(to_f16(word));
}"""
MORE_BYTES = "INLINE void planted(int at, int bytes) { barrier_arrive_expecting(at, bytes + 16); }"
EARLY_RELEASE = """template <int PENDING> INLINE void planted() { wgmma_wait<PENDING ? PENDING + 1 : 0>(); }"""


def instead(text):
    """The instance of a kernel that says something else."""
    return lambda choice: choices(text)[0][1]


def longer(tensor_map):
    return replace(tensor_map, extents=(tensor_map.extents[0], tensor_map.extents[1] + 8, *tensor_map.extents[2:]))


def moved(tensor, to=None, by=0):
    def change(x):
        return Pointer(to or tensor, x.offset_bytes + by) if isinstance(x, Pointer) and x.buffer == tensor else x

    return in_arguments(change)


FAULTS = {
    # Indexing
    "a dropped k tail": (MMA, in_sizes(k=K // 32 * 32), WRONG),
    "a swapped stride": (
        MMA,
        instead(MMA.replace("w: f16[n, k]", "w: f16[k, n]")),
        f"{WRONG}|out-of-bounds|misaligned",
    ),
    "bias along the wrong axis": (MMA, instead(MMA.replace("bias: f32[n]", "bias: f32[m]")), f"{WRONG}|out-of-bounds"),
    "a tile that no block computes": (MMA, in_launches(lambda x: replace(x, blocks=x.blocks - 1)), "never written"),
    "a store past the end": (MMA, moved("y", by=16), "out-of-bounds write .* of y"),
    "a row too many": (MMA, in_sizes(m=M + 1), "out-of-bounds"),
    "a store before the start": (MMA, moved("y", by=-16), "out-of-bounds write .* of y"),
    "a load past the end of the bias": (MMA, moved("bias", by=16), "out-of-bounds read .* of bias"),
    "a misaligned load": (MMA, moved("a", by=2), "misaligned read"),
    "a store to an input": (MMA, moved("y", to="a"), "write to the input a"),
    "a store into a gap": (
        linear(f"{TILED}, split=1", size="m=9, n=8, k=8").replace("y: f16[m, n]", "y: f16[m stride 16, n]"),
        wrapped("store", STORE.format("store(at, x); if (thread_index() == 0) store(at + 8, x);")),
        "belongs to no output|out-of-bounds",
    ),
    "too little shared memory": (
        MMA,
        in_launches(lambda x: replace(x, shared_bytes=x.shared_bytes // 2)),
        "out-of-bounds .* of shared memory",
    ),
    "too small a workspace": (
        IN_WORKSPACE,
        in_plan(lambda plan: replace(plan, workspace_bytes=plan.workspace_bytes // 2)),
        "out-of-bounds",
    ),
    "partial sums that are not combined": (
        IN_WORKSPACE,
        in_plan(lambda plan: replace(plan, launches=plan.launches[:1])),
        "never written",
    ),
    # Arithmetic
    "post-ops out of order": (MMA, instead(MMA.replace("(matmul(a, w) + bias)", "(matmul(a, w)) + bias")), WRONG),
    "one gelu for the other": (
        FMA.replace("relu", "gelu_erf"),
        instead(FMA.replace("relu", "gelu_tanh")),
        WRONG,
    ),
    "truncation for rounding": (MMA, wrapped("to_f16", TRUNCATING), WRONG),
    "truncation to an integer": (
        INT8,
        wrapped("round_to_s32", "INLINE s32 planted(f32 x) { return round_to_s32(math_trunc(x)); }"),
        WRONG,
    ),
    "ties away from zero": (
        INT8.replace("* 0.01 + bias", "* 0.5").replace("bias: f32[n];", ""),
        wrapped("round_to_s32", "INLINE s32 planted(f32 x) { return round_to_s32(x * 1.0000002f); }"),
        WRONG,
    ),
    "an f16 accumulator": (MMA, wrapped("multiply_add", IN_F16), WRONG),
    "a missing saturation": (
        INT8,
        wrapped("op_clamp", "template <class T> INLINE T planted(T x, T, T) { return x; }"),
        WRONG,
    ),
    "unsigned for signed": (INT8, instead(INT8.replace("a: s8", "a: u8")), WRONG),
    "a split into two pieces only": (
        SPLIT_F32,
        wrapped(
            "split_in_three",
            "INLINE void planted(f32 x, f32 y, u32& a, u32& b, u32& c) { split_in_three(x, y, a, b, c), c = 0; }",
        ),
        WRONG,
    ),
    "a lane left out of a sum": (
        STREAMED,
        wrapped("shuffle_xor", "INLINE f32 planted(f32 x, int mask) { return shuffle_xor(x, mask & ~1); }"),
        WRONG,
    ),
    # Synchronisation
    "a missing barrier in the main loop": (MMA, without("sync_block", 1), "race"),
    "a missing barrier before the ring is reused": (MMA, without("sync_block", 2), "race"),
    "a missing barrier before the sums are read": (MMA, without("sync_block", 0), "race"),
    "a missing cp.async wait": (MMA, without("copy_wait"), WRONG),
    "a barrier that some threads skip": (
        MMA,
        wrapped("sync_block", "INLINE void planted() { if (thread_index() < 64) sync_block(); }"),
        "divergence|race",
    ),
    "a lane that skips a shuffle": (
        STREAMED,
        wrapped("shuffle_xor", "INLINE f32 planted(f32 x, int m) { return thread_index() ? shuffle_xor(x, m) : x; }"),
        "divergence",
    ),
    "no wait for the previous kernel": (MMA, without("await_previous_kernel"), "before await_previous_kernel"),
    "no cluster barrier before a remote read": (IN_CLUSTER, without("cluster_wait", 0), "race"),
    "a block that ends while it is read": (IN_CLUSTER, without("cluster_wait", -1), "has ended"),
    # TMA and wgmma
    "a wrong swizzle": (WGMMA, in_tensor_map("a", lambda x: replace(x, swizzle_bytes=0)), WRONG),
    "a wrong descriptor": (WGMMA, in_source(r"\bshared_address\(", "shared_address(32 + "), WRONG),
    "a load's tensor map longer than its tensor": (WGMMA, in_tensor_map("a", longer), "longer than its tensor, a"),
    "a store's tensor map longer than its tensor": (WGMMA, in_tensor_map("y", longer), "longer than its tensor, y"),
    "a pipeline stage released too early": (WGMMA, wrapped("wgmma_wait", EARLY_RELEASE), "race"),
    "a missing wgmma wait": (WGMMA, without("wgmma_wait", -1), f"{WRONG}|wgmma"),
    "a missing wgmma fence": (WGMMA, without("wgmma_fence"), "no wgmma.fence"),
    "a missing mbarrier wait": (WGMMA, in_source(r"\bbarrier_wait\(", "(void)(", -1), "race"),
    "a wrong byte count": (
        WGMMA,
        wrapped("barrier_arrive_expecting", MORE_BYTES),
        "deadlock",
    ),
    "a missing proxy fence": (WGMMA, without("async_proxy_fence"), "no proxy fence"),
    "a slab reused before its store has read it": (WGMMA, without("tma_store_wait", 0), WRONG),
    "a block that ends before its last store": (WGMMA, without("tma_store_wait", -1), "TMA store still reads"),
    "registers that nobody releases": (
        WGMMA,
        wrapped("release_registers", "template <int N> INLINE void planted() { release_registers<N + 64>(); }"),
        "setmaxnreg",
    ),
    "consumers out of turn": (PINGPONG, in_source(r"\b(sync|arrive)_group\(", "(void)("), "race"),
    "a block that ends before an arrival": (MULTICAST, in_source("last < Ring::STAGES", "false"), "race|has ended"),
    "a relaxed cluster barrier in place of the wait for an arrival": (
        MULTICAST,
        in_source(r"(?s)last < Ring::STAGES(.* consume\(p.*?\})", r"false\1 cluster_arrive_relaxed(); cluster_wait();"),
        "no wait for another block's arrival",
    ),
    "a stage released to one block of two": (
        MULTICAST,
        wrapped("barrier_arrive_at", "INLINE void planted(int at, int) { barrier_arrive(at); }"),
        "race",
    ),
}


def check_as_a_build_does(problem, choice):
    program, plan = problem.program, choice.plan
    for sizes in (reduced_sizes(program, plan, problem.sizes), *edge_sizes(program, plan, problem.sizes)):
        validate(Emulator(), program, choice, sizes, problem.scalars)


@functools.cache
def sound(text):
    """A kernel that passes until the fault is planted."""
    ((problem, choice),) = choices(text)
    check_as_a_build_does(problem, choice)
    return problem, choice


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    text, plant, message = FAULTS[name]
    problem, choice = sound(text)
    with pytest.raises(Failure, match=message) as caught:
        check_as_a_build_does(problem, plant(choice))
    assert "compiler" not in str(caught.value)


def caught_at_full_size(device, text, plant):
    ((problem, choice),) = choices(text)
    validate(device, problem.program, choice, problem.sizes, problem.scalars)
    with pytest.raises(Failure, match=WRONG):
        validate(device, problem.program, plant(choice), problem.sizes, problem.scalars)


def test_tf32_for_f32_is_caught_at_k_4096(device):
    caught_at_full_size(device, FMA, wrapped("load_shared", AS_TF32))


def test_an_f16_accumulator_is_caught_at_k_4096(device):
    text = linear(f"{TILED}, split=1", size="m=32, n=32, k=4096")
    caught_at_full_size(device, text, wrapped("multiply_add", IN_F16))


@pytest.mark.parametrize("types", ["f32 f32", "f16 f16", "bf16 bf16"])
def test_one_term_dropped_from_262144_is_caught(device, types):
    """In a single sum, too, and in an output whose rounding is coarser than a term."""
    text = linear("engine=direct, split=1", types, "matmul(a, w) + bias", "m=1, n=1, k=262145")
    caught_at_full_size(device, text, in_sizes(k=K - 1))


def test_a_result_that_depends_on_the_order_of_blocks_is_caught():
    """Each sum is within its bound, whichever block came first."""
    problem, choice = sound(FMA)
    nudged = "x.words[0] = bit_cast<f32>(bit_cast<u32>(x[0]) + (x[0] > 0 && ++stores % 3 == 0)); store(at, x);"
    plant = wrapped("store", "static int stores;\n" + STORE.format(nudged))
    with pytest.raises(Failure, match=r"y\[m=\d+, n=\d+\] differs between two runs"):
        validate(Emulator(), problem.program, plant(choice), problem.sizes, problem.scalars)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (moved("y", by=16), r"byte \d+ of y, which has 2048, belongs to no output, and was changed from 0xff"),
        (moved("y", by=-16), "byte -16 of y"),
        (moved("y", to="a"), r"the input a\[m=0, k=0\] was changed"),
    ],
)
def test_stray_stores_are_caught_where_no_access_is_checked(device, plant, message):
    """As on a GPU: this store goes round the emulator."""
    ((problem, choice),) = choices(linear(f"{TILED}, split=1", size="m=32, n=32, k=64"))
    unchecked = wrapped("store", STORE.format("*reinterpret_cast<Vec<T, N>*>(at) = x;"))
    with pytest.raises(Failure, match=message):
        validate(device, problem.program, unchecked(plant(choice)), problem.sizes, problem.scalars)


def test_the_emulator_names_the_instance():
    problem, choice = sound(MMA)
    broken = without("await_previous_kernel")(choice)
    with pytest.raises(Failure, match=rf"^{broken.instance.name}: kgen_\w+: .* \(thread 0 of block 0\)$"):
        check_as_a_build_does(problem, broken)
