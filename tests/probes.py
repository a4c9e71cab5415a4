"""Small kernels that each use a few instructions, on data for which every bit of the result is determined.

On a Hopper GPU, `python tests/probes.py` records the card's results for the machines that have none.
"""

import hashlib
import itertools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kgen.check.data import encode
from kgen.plan import Field, Im2col, Instance, Launch, Part, Plan, Pointer, TensorMap
from kgen.runtime.device import Arguments, Buffer
from kgen.runtime.gpu import Gpu
from kgen.symbolic import ZERO, lift
from kgen.tables.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, S8, S32, TF32, U8
from kgen.tables.matrix import INSTRUCTIONS, WarpgroupInstruction
from kgen.tables.targets import TARGETS

HOPPER = TARGETS["sm_90a"]
RECORD = Path(__file__).with_name("probes.json")
_SHARED_BYTES = 40 << 10
_OUT_BYTES = 256 << 10
_FRAME = """
struct Params {{ {fields} }};
KERNEL {clusters} BOUNDS({threads}, 1) probe(PARAMS p) {{
  const int thread = thread_index(), lane = thread % 32, block = block_index(), THREADS = {threads};
  int written = 0;
  const auto put = [&](u32 x) {{ store(p.out + (written++ * block_count() + block) * THREADS + thread, single(x)); }};
  const auto fill = [&](int first, int words) {{
    for (int i = thread; i < words; i += THREADS) store_shared(4 * i, load<1>(p.in + first + i));
    async_proxy_fence();
    sync_block();
  }};
  const auto dump = [&](int bytes) {{
    for (int at = 0; at < bytes; at += 4 * THREADS) put(load_shared<u32, 1>(at + 4 * thread)[0]);
  }};
  await_previous_kernel();
{body}
}}
"""


def noise(count, dtype="uint8"):
    """The same on every machine and in every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(b"probe").digest(count * np.dtype(dtype).itemsize), dtype)


@dataclass(frozen=True)
class Probe:
    body: str
    data: np.ndarray = field(default_factory=lambda: noise(64 << 10))
    threads: int = 32
    cluster: int = 1
    instructions: tuple = ()
    numbers: dict = field(default_factory=dict)  # run-time arguments, so that several probes share a binary
    tensor_map: TensorMap | None = None

    def choice(self):
        fields = (
            *([Field("map", "TensorMap", 128, self.tensor_map)] if self.tensor_map else []),
            Field("in", "const u32*", 8, Pointer("in", ZERO)),
            Field("out", "u32*", 8, Pointer("out", ZERO)),
            *(Field(name, "int", 4, lift(value)) for name, value in self.numbers.items()),
        )
        text = _FRAME.format(
            fields=" ".join(f"{x.c_type} {x.name};" for x in fields),
            clusters=f"IN_CLUSTERS({self.cluster})" if self.cluster > 1 else "",
            threads=self.threads,
            body=self.body,
        )
        launch = Launch("probe", fields, lift(self.cluster), self.threads, _SHARED_BYTES, self.cluster)
        instance = Instance("probe", "probe", HOPPER, text, self.instructions)
        return Part(None, instance, Plan((launch,), ZERO, (), ()), "", 0).alone

    def run(self, device):
        """The output, which starts as zeros."""
        data, out = device.xp.array(self.data.view("uint8")), device.xp.zeros(_OUT_BYTES // 4, "uint32")
        buffers = {
            "in": Buffer(device.address(data), data.nbytes, False),
            "out": Buffer(device.address(out), out.nbytes, True),
        }
        device.prepare(self.choice(), Arguments({}, {}, buffers))()
        device.synchronise()
        return out if device.kind == "cpu" else out.get()


_THREADS = """
  const u32 mine = load<1>(p.in + thread)[0];
  put(shuffle(mine, mine % 64));
  for (int mask = 1; mask < 32; mask += 3) put(shuffle_xor(mine, mask));
  put(u32(shuffle_xor(f64(mine) * 0x1p20 + 1, 5) * 0x1p-21));
  store_shared(4 * thread, single(mine));
  sync_warp();
  put(load_shared<u32, 1>(4 * (thread ^ 31))[0]);
  if (thread < 64) arrive_group(3, 128); else sync_group(3, 128);
  put(thread < 64 ? 0 : load_shared<u32, 1>(4 * (thread - 64))[0]);
  sync_block();
  put(load_shared<u32, 1>(4 * (127 - thread))[0]);
  atomic_add(p.out + 8192 + mine % 7, mine);
  atomic_add(reinterpret_cast<f32*>(p.out) + 8200 + mine % 5, f32(mine % 256));
"""
_COPIES = """
  fill(4096, 1024);
  copy_async<16>(16 * thread, p.in + 4 * (31 - thread), thread % 3);
  copy_commit();
  copy_async<8>(512 + 8 * thread, p.in + 6 * thread, thread % 4);
  copy_async<4>(768 + 4 * thread, p.in + 5 * thread, thread % 5);
  copy_commit();
  copy_wait<1>();
  put(load_shared<u32, 4>(16 * thread)[3]);
  copy_wait<0>();
  sync_block();
  dump(1024);
"""
_MATRICES = """
  fill(0, 1024);
  const auto plain = load_matrices(lane * 7 % 32 * 48), turned = load_matrices_transposed(lane * 11 % 32 * 80);
  for (int i = 0; i < 4; ++i) put(plain[i]), put(turned[i]);
  sync_block();
  store_matrices(lane * 5 % 32 * 32, load<4>(p.in + 2048 + 4 * lane));
  sync_block();
  dump(1024);
  sync_block();
  if (p.transposed) store_matrices_transposed(lane * 3 % 32 * 32, plain), sync_block(), dump(1024);
"""
_CONDITIONAL = """
  const u32* const at = lane % 3 ? p.in + 8 * lane : nullptr;
  put(load_if<1>(at, reinterpret_cast<const u16*>(at), single(u16(7)))[0]);
  put(load_if<1>(at, at, single(7u))[0]);
  put(load_if<2>(at, at, repeat<2>(single(7u)))[1]);
  put(load_if<8>(at, at, repeat<8>(single(7u)))[6]);
"""
_PAIRS = """
  prefetch_to_l2(p.in + thread);
  for (int i = thread; i < 4096; i += THREADS) {
    const u32 x = load<1>(p.in + i)[0] & 0xBFFFBFFF, y = load<1>(p.in + 4096 + i)[0] & 0xBFFFBFFF;  // all finite
    put(permute_bytes(x, y, x >> 16 & 0x7777)), put(mask_and_flip(x, y, i)), put(f16x2_of_f8e4m3(x & 0xFFBFFFBF));
    put(add_f16x2(x, y)), put(subtract_f16x2(x, y)), put(multiply_f16x2(x, y));
    put(add_bf16x2(x, y)), put(subtract_bf16x2(x, y)), put(multiply_bf16x2(x, y));
  }
"""
_REGISTERS = """
  if (thread < 128) release_registers<40>(); else claim_registers<232>();
  put(thread);
"""
_CLUSTER = """
  fill(block * 64, 1024);
  if (thread == 0) barrier_init(8192, 1), barrier_init(8200, 3), barrier_init_fence();
  cluster_arrive();
  cluster_wait();
  put(load_cluster<u32, 2>(2048 + 8 * thread, 1 - block)[1]);
  if (thread == 0) {
    tma_prefetch_map(p.map);
    barrier_arrive_expecting(8192, 2048);
    tma_multicast_2d(1024 * block, p.map, 8192, {0, 9 * block}, 3);
  }
  barrier_wait(8192, 0);
  dump(2048);
  barrier_wait(8200, 1);
  for (int phase = 0; phase < 3; ++phase) {
    sync_warp();
    cluster_arrive();
    cluster_wait();
    if (thread < 2) barrier_arrive_at(8200, thread);
    if (thread == 2) barrier_arrive(8200);
    barrier_wait(8200, phase & 1);
    put(phase);
  }
  put(shuffle(is_leader() ? thread + 1 : 0, 0));
  cluster_arrive_relaxed();
  cluster_wait();
"""
_SENT = """
  if (thread == 0) tma_prefetch_2d(p.map, {0, 16 * block}), barrier_init(8192, 1), barrier_init_fence();
  cluster_arrive_relaxed();
  cluster_wait();
  send_cluster(16 * (31 - thread), load<4>(p.in + 4 * thread + 128 * block), 8192, 1 - block);
  if (thread == 0) barrier_arrive_expecting(8192, 512);
  barrier_wait(8192, 0);
  dump(512);
"""


def _conversions():
    """Every sign and exponent, with fractions at and around each type's ties."""
    fractions = [
        0,
        0x7FFFFF,
        0x600000,
        *((tie << bit) + d for bit in (12, 15, 19, 20) for tie in (1, 3) for d in (0, 1)),
    ]
    fractions += [0x7FEFFF, 0x7FF000, 0x7F7FFF, 0x7F8000, 0x400000]
    data = np.array([top << 23 | low for top in range(512) for low in fractions], "uint32")
    narrow = [dtype.name for dtype in (F16, BF16, F8E4M3, F8E5M2)]
    results = [
        *(f"pack_{name}(x, -3 * x)" for name in (*narrow, "finite_bf16")),
        *(f"plain(from_{name}({name}(i * 40503u)))" for name in narrow),
        *("plain(round_to_tf32(x))", "round_to_s32(x)", "round_to_s32(f64(x) + 0.5)", "u32(round_to_s64(x) >> 20)"),
        *(f"plain(math_{name}(x))" for name in ("rint", "trunc", "floor", "sqrt", "abs")),
        *(f"plain({name}(x, 1.0f))" for name in ("maximum", "minimum")),
        *(f"plain(from_f16(f16(halves_of_{name}(u16(i * 40503u)) >> i % 2 * 16)))" for name in narrow[2:]),
    ]
    cases = "\n".join(f"      case {index}: put({text}); break;" for index, text in enumerate(results))
    body = f"""
  const auto plain = [](f32 x) {{ return x != x ? ~0u : bit_cast<u32>(x); }};
  for (int i = thread; i < {data.size}; i += THREADS) {{
    const f32 x = bit_cast<f32>(load<1>(p.in + i)[0]);
    switch (p.which) {{
{cases}
    }}
  }}"""
    return {text: Probe(body, data, numbers={"which": index}) for index, text in enumerate(results)}


def _operand(dtype, size_bytes, skip):
    """Numbers whose products and sums are exact. A tf32 has bits set that the instruction must ignore."""
    count = size_bytes // dtype.bytes
    if not dtype.is_float:
        return noise(skip + count)[skip:]
    bits = encode(noise(skip + count)[skip:] % 9 - 4.0, F32 if dtype == TF32 else dtype)
    return (bits | (noise(count, "uint32") & 0x1FFF) * (bits != 0) if dtype == TF32 else bits).view("uint8")


def _mma():
    rows = [row for row in INSTRUCTIONS if any(map(HOPPER.is_called, row.targets))]
    calls, data = [], []
    for index, row in enumerate(rows):
        sizes = [fragment.count * dtype.bytes for fragment, dtype in ((row.a, row.a_type), (row.b, row.b_type))]
        data += [_operand(row.a_type, 2048, 0), _operand(row.b_type, 2048, 77)]
        a, b = (f"load<{n // 4}>(p.in + {1024 * index + 512 * i} + {n // 4} * lane)" for i, n in enumerate(sizes))
        calls.append(f"""  if (p.which == {index}) {{
    Vec<{row.d_type}, {row.d.count}> d;
    for (int e = 0; e < {row.d.count}; ++e) d.set(e, lane + 100 * e);
    mma{index}(d, {a}, {b});
    for (int e = 0; e < {row.d.count}; ++e) put(s32(d[e] * 64));
  }}""")
    wrappers = tuple((f"mma{index}", row) for index, row in enumerate(rows))
    return {
        row.spelling: Probe("\n".join(calls), np.concatenate(data), instructions=wrappers, numbers={"which": index})
        for index, row in enumerate(rows)
    }


def _wgmma():
    pairs = [(TF32, TF32), *itertools.product((S8, U8), repeat=2), *itertools.product((F8E4M3, F8E5M2), repeat=2)]
    rows = [WarpgroupInstruction(24, a, b, F32 if a.is_float else S32) for a, b in pairs]
    rows += [WarpgroupInstruction(16, a, b, F32 if a.is_float else S32, True) for a, b in (pairs[0], pairs[2])]
    rows += [WarpgroupInstruction(80, F16, F16, F32, False, *turned) for turned in itertools.product((0, 1), repeat=2)]
    rows += [WarpgroupInstruction(32, BF16, BF16, F32, True, False, turned) for turned in (0, 1)]
    body = """
  fill(0, 8192);
  const auto descriptor = [&](int at, int leading, int stride) {
    return u64(p.mode) << 62 | u64(stride / 16) << 32 | u64(leading / 16) << 16 | (shared_address(at) >> 4 & 0x3FFF);
  };
  const u64 a = descriptor(0, p.a_leading, p.a_stride), b = descriptor(16384, p.b_leading, p.b_stride);
  const Vec<u32, 4> held = load<4>(p.in + 4 * thread);
"""
    for index, row in enumerate(rows):
        first, second = ("held", "held") if row.a_in_registers else ("a", "a + p.a_step / 16")
        body += f"""  if (p.which == {index}) {{
    {row.d_type} d[{row.n // 2}];
    UNROLL for (auto& x : d) x = 7, pin(x);
    wgmma_fence();
    wgmma{index}(d, {first}, b, false);
    wgmma_commit();
    wgmma{index}(d, {second}, b + p.b_step / 16, true);
    wgmma_commit();
    wgmma_wait<0>();
    UNROLL for (auto& x : d) pin(x), put(s32(x * 64));
  }}
"""
    wrappers, probes = tuple((f"wgmma{index}", row) for index, row in enumerate(rows)), {}
    for (index, row), (mode, width) in itertools.product(enumerate(rows), enumerate((16, 128, 64, 32))):
        if width == 16 and (row.a_transposed or row.b_transposed):
            continue
        numbers = {"which": index, "mode": mode}
        for name, transposed in (("a", row.a_transposed), ("b", row.b_transposed)):
            along_k = (128, 512, 256) if width == 16 else (16, 8 * width, 32 if width > 32 else 4096)
            steps = (32 * width, 8 * width, 16 * width) if transposed else along_k
            numbers |= dict(zip((f"{name}_leading", f"{name}_stride", f"{name}_step"), steps, strict=True))
        data = np.concatenate([_operand(row.a_type, 16384, 0), _operand(row.b_type, 16384, 77)])
        flags = "".join(str(int(x)) for x in (row.a_in_registers, row.a_transposed, row.b_transposed))
        probes[f"{row.spelling} {flags} {width}"] = Probe(body, data, 128, instructions=wrappers, numbers=numbers)
    return probes


def tensor_map(buffer, dtype, extents, box, swizzle, im2col=None):
    """Rows have a gap after them."""
    pitch = (extents[0] * dtype.bytes + 31) // 16 * 16
    strides = tuple(lift(pitch * math.prod(extents[1:axis])) for axis in range(1, len(extents)))
    window = im2col and Im2col(*(tuple(map(lift, part)) for part in im2col))
    return TensorMap(Pointer(buffer, ZERO), dtype, tuple(map(lift, extents)), strides, box, swizzle, window)


def _tma():
    calls = []
    for rank in range(1, 6):
        at = "{" + ", ".join(f"p.at{axis}" for axis in range(rank)) + "}"
        tap = "{" + ", ".join(f"u16(p.tap{axis})" for axis in range(rank - 2)) + "}"
        calls += [
            (f"load {rank}", f"tma_load_{rank}d(0, p.map, 8192, {at})"),
            (f"multicast {rank}", f"tma_multicast_{rank}d(0, p.map, 8192, {at}, 1)"),
            (f"store {rank}", f"tma_store_{rank}d(p.map, 0, {at}), tma_store_commit(), tma_store_wait<0>()"),
            *([(f"im2col {rank}", f"tma_im2col_{rank}d(0, p.map, 8192, {at}, {tap})")] if rank > 2 else []),
        ]
    for rank in range(3, 6):
        call = dict(calls)[f"im2col {rank}"].replace("im2col", "im2col_multicast").removesuffix(")")
        calls.append((f"im2col_multicast {rank}", f"{call}, 1)"))
    cases = "\n".join(f"    if (p.which == {index}) {call};" for index, (_, call) in enumerate(calls))
    body = f"""
  fill(0, 2048);
  if (thread == 0 && block == 0) {{
    barrier_init(8192, 1), barrier_init_fence();
    barrier_arrive_expecting(8192, p.bytes);
{cases}
  }}
  sync_block();
  if (block == 0 && p.bytes) barrier_wait(8192, 0), dump(8192);
"""
    # Fractions at and around tf32's ties, in numbers that are all finite.
    floats = noise(64 << 10, "uint32") & np.uint32(0xBFFFF001)

    def probe(kind, dtype, extents, box, swizzle, at, tap=(), im2col=None):
        numbers = {
            "which": [name for name, _ in calls].index(f"{kind} {len(extents)}"),
            "bytes": 0 if kind == "store" else math.prod(box) * dtype.bytes,
            **{f"at{axis}": (*at, 0, 0, 0, 0)[axis] for axis in range(5)},
            **{f"tap{axis}": (*tap, 0, 0, 0)[axis] for axis in range(3)},
        }
        described = tensor_map("out" if kind == "store" else "in", dtype, extents, box, swizzle, im2col)
        name = f"tma {kind} {dtype} {extents} box {box} swizzle {swizzle} at {at} {tap}"
        return name, Probe(body, floats, cluster=2, numbers=numbers, tensor_map=described)

    probes = [probe("load", TF32, (40, 9), (32, 8), 128, (4, 0))]
    for kind in ("load", "multicast", "store"):
        low = 0 if kind == "store" else -1
        probes += [probe(kind, F16, (72, 13), (w // 2, 16), w, (48, 2 * low)) for w in (32, 64, 128)]
        probes += [probe(kind, F16, (21, 13), (64, 16), 128, (0, 0))]
        probes += [probe(kind, U8, (37, 5), (48, 4), 0, (16 * low, 2))]
        for rank in (1, 3, 4, 5):
            shape = [part[:rank] for part in ((20, 3, 4, 2, 3), (16, 4, 2, 2, 2), (8, low, 3, 0, 1))]
            probes.append(probe(kind, F32, *shape[:2], 64 if rank > 1 else 0, shape[2]))
    for extents, at, tap, window in (
        ((24, 11, 4), (0, -2, 0), (3,), ((-2,), (-1,), (2,))),
        ((40, 7, 5, 3), (32, 1, -1, 1), (2, 1), ((-1, -1), (-1, 0), (1, 2))),
        ((32, 9, 6, 2), (0, 1, 0, 0), (0, 2), ((1, 0), (-2, -2), (3, 1))),
        ((16, 4, 3, 3, 2), (0, -1, 0, 1, 0), (1, 0, 2), ((-1, 0, -1), (0, -1, -1), (2, 1, 1))),
    ):
        probes += [probe(kind, F16, extents, (32, 40), 64, at, tap, window) for kind in ("im2col", "im2col_multicast")]
    return dict(probes)


PROBES = {
    "shuffles, barriers and atomics": Probe(_THREADS, threads=128),
    "cp.async": Probe(_COPIES),
    "ldmatrix and stmatrix": Probe(_MATRICES, numbers={"transposed": 0}),
    "stmatrix, transposed": Probe(_MATRICES, numbers={"transposed": 1}),
    "conditional loads": Probe(_CONDITIONAL),
    "pairs of 16-bit numbers": Probe(_PAIRS),
    "setmaxnreg": Probe(_REGISTERS, threads=384),
    "clusters and mbarriers": Probe(_CLUSTER, cluster=2, tensor_map=tensor_map("in", F16, (64, 20), (64, 8), 128)),
    "stores to another block": Probe(_SENT, cluster=2, tensor_map=tensor_map("in", F16, (64, 20), (64, 8), 128)),
    **_conversions(),
    **_mma(),
    **_wgmma(),
    **_tma(),
}


def fingerprint(output):
    return hashlib.sha256(output.tobytes()).hexdigest()[:16]


def record(card, outputs):
    fingerprints = {name: fingerprint(output) for name, output in outputs.items()}
    RECORD.write_text(json.dumps({"card": card, "fingerprints": fingerprints}, indent=0) + "\n")


if __name__ == "__main__":
    gpu = Gpu()
    record(gpu.name, {name: probe.run(gpu) for name, probe in PROBES.items()})
