"""The validator on kernels of several products and on positions: what is right passes, and what is wrong does not."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from planting import in_arguments, in_launches, in_region
from support import check, choices

from kgen.check import products
from kgen.check.bounds import uniform
from kgen.check.compare import compare, expectations
from kgen.check.data import decode, encode
from kgen.check.inputs import data_kinds, make_inputs
from kgen.check.memory import Memory
from kgen.check.reference import Reference
from kgen.check.validate import validate
from kgen.check.whole import norms
from kgen.errors import Failure
from kgen.plan import WORKSPACE
from kgen.runtime.emulator import Emulator
from kgen.sources import load_text
from kgen.tables.dtypes import BF16, F16

LAYER = """kernel layer {
    x: f16[i, d]; mask: f16[j]
    wq: f16[h, e, d]; wk: f16[h, e, d]; wv: f16[h, e, d]; wo: f16[d, h, e]; w1: f16[f, d]; w2: f16[d, f]
    b1: f16[f]; gain: f16[d]
    let q = f16(matmul(x, wq over d))
    let k = f16(matmul(x[i to j], wk over d))
    let v = f16(matmul(x[i to j], wv over d))
    let p = softmax(matmul(q, k over e) * rsqrt(size(e)) + mask over j)
    let a = matmul(f16(matmul(f16(p), v over j)), wo over h, e) + x
    let n = f16((a - mean(a over d)) * rsqrt(var(a over d) + 1e-12) * gain)
    let z = matmul(f16(gelu_tanh(matmul(n, w1 over d) + b1)), w2 over f) + n
    out y: f16[i, d] = (z - mean(z over d)) * rsqrt(var(z over d) + 1e-12)
    size i=16, d=32, h=2, e=16, f=64
    schedule engine=direct, split=1, fuse=no
}"""


@functools.cache
def layer():
    ((problem, choice),) = choices(LAYER, "sm_80")
    judge(problem, choice)
    return problem, choice


def judge(problem, choice):
    return validate(Emulator(), problem.program, choice, problem.sizes, problem.scalars)


def test_the_bound_on_a_layer_of_eight_products_is_tight():
    problem, choice = layer()
    program, sizes = problem.program, problem.sizes
    tensors = make_inputs(np, program, sizes, {}, "normal")
    bits = Memory(Emulator(), program, sizes, choice).run(choice, {}, tensors)["y"]
    with np.errstate(all="ignore"):
        error, bound = norms(Reference(np, program, sizes, {}, tensors), program.outputs[0], program.results[0], bits)
    assert len(program.products) == 8
    assert error < bound < 0.005 * np.linalg.norm(decode(np, bits, F16))


class Tampering(Emulator):
    """After one part has run, one element of what it stored is 1% too large."""

    def __init__(self, part, address):
        self.part, self.address_in = part, address

    def prepare(self, choice, arguments, reverse=False):
        run = super().prepare(choice, arguments, reverse)

        def tampered():
            run()
            if choice.parts[0].region is self.part.region and len(choice.parts) == 1:
                tensor = self.part.region.program.outputs[0]
                kind = np.ctypeslib.as_ctypes_type(f"uint{tensor.dtype.bits}")
                bits = np.ctypeslib.as_array((kind * 8).from_address(self.address_in(tensor.name, arguments)))
                values = decode(np, bits, tensor.dtype)
                values[np.abs(values).argmax()] *= 1.01
                bits[...] = encode(values, tensor.dtype)

        return tampered


def test_one_element_off_by_a_hundredth_is_caught_in_each_region_of_a_layer():
    problem, choice = layer()

    def address(name, arguments):
        if name in arguments.buffers:
            return arguments.buffers[name].address
        return arguments.buffers[WORKSPACE].address + dict(choice.places)[name](arguments.values(4))

    assert len(choice.parts) >= 11
    for at, part in enumerate(choice.parts):
        with pytest.raises(Failure, match=rf"in region {at + 1} of .*; the reference is"):
            validate(Tampering(part, address), problem.program, choice, problem.sizes, {})


def test_a_lost_block_is_caught_in_each_region_of_a_layer():
    problem, choice = layer()
    for at in range(len(choice.parts)):
        with pytest.raises(Failure, match=rf"in region {at + 1} of "):
            judge(problem, in_region(at, in_launches(lambda x: replace(x, blocks=x.blocks - 1)))(choice))


def test_any_two_temporaries_that_are_needed_at_once_cannot_share_a_place():
    problem, choice = layer()
    places, users = dict(choice.places), defaultdict(list)
    for at, part in enumerate(choice.parts):
        for name in places.keys() & part.region.program.tensors.keys():
            users[name].append(at)
    pairs = [(a, b) for a in users for b in users if users[a][0] < users[b][0] <= users[a][-1]]
    assert len(pairs) >= 5
    for kept, intruder in pairs:
        moved = replace(choice, places=tuple((places | {intruder: places[kept]}).items()))
        with pytest.raises(Failure, match=r"was overwritten while it was still needed|out-of-bounds|the reference is"):
            judge(problem, replace(moved, workspace_bytes=choice.workspace_bytes * 2))


def test_too_small_a_workspace_for_the_temporaries_is_caught():
    problem, choice = layer()
    with pytest.raises(Failure, match=r"out-of-bounds|does not fit"):
        judge(problem, replace(choice, workspace_bytes=choice.workspace_bytes - 256))


def test_a_read_past_a_temporary_is_out_of_bounds_though_the_workspace_goes_on():
    problem, choice = layer()
    part = choice.parts[-1]
    name = part.region.program.inputs[-1].name
    shift = in_arguments(
        lambda x: replace(x, offset_bytes=x.offset_bytes + 16) if getattr(x, "buffer", 0) == name else x
    )
    with pytest.raises(Failure, match=f"out-of-bounds read .* of {name}"):
        validate(Emulator(), part.region.program, shift(part.alone), problem.sizes, {})


@pytest.mark.parametrize(
    ("written", "cut"),
    [("rsqrt(size(e)) + mask", "rsqrt(size(e) + 1) + mask"), ("w1 over d) + b1", "w1 over d) + 0.97 * b1")],
)
def test_right_regions_of_another_graph_are_caught_by_the_norm(written, cut):
    (problem,) = load_text(LAYER.replace(written, cut)).problems
    with pytest.raises(Failure, match="each region is right, yet y is not what the kernel says"):
        judge(problem, layer()[1])


@pytest.mark.parametrize(
    "result",
    [
        "s32[m] = argmax(bf16(z) over o)",
        "f32[m, o] = (z > 0) * z + (round(z) == 0)",
        "f32[m, n] = w[k=argmax(z over o)]",
        "s8[m, o] = z * 40",
        "f32[m] = 1 / sum(z over o)",
    ],
)
def test_ties_and_comparisons_after_two_products_do_not_fail_a_right_kernel(result):
    text = f"""kernel k {{
        x: f16[m, k]; w: f16[n, k]; u: f16[o, n]
        let h = f16(relu(matmul(x, w over k))); let z = matmul(h, u over n)
        out y: {result}; size m=200, k=24, n=16, o=24; schedule engine=direct, split=1
    }}"""
    check(Emulator(), text, "sm_80", edges=False)


def test_a_bound_that_zeros_would_pass_is_an_error(monkeypatch):
    text = "kernel k { a: f16[m, k]; b: f16[n, k]; out y: f16[m, n] = matmul(a, b) * 0.3; size m=8, n=8, k=8 }"
    ((problem, choice),) = choices(text, "sm_80")
    monkeypatch.setattr(products, "_rounding_slack", lambda xp, node, operands, exact, *_: uniform(abs(exact) * 2))
    monkeypatch.setattr(products, "EXACT_SUM_LIMIT", 0)
    with pytest.raises(Failure, match="y cannot be validated"):
        judge(problem, choice)


@pytest.mark.parametrize(("dtype", "value"), [("s32", "logistic(x)"), ("s8", "tanh(x)"), ("f32", "erf(8 * x)")])
def test_a_position_among_values_at_their_limit_is_still_checked(dtype, value):
    text = f"kernel k {{ x: {dtype}[m, n]; out y: s32[m] = argmax({value} over n); size m=32, n=128 }}"
    ((problem, choice),) = choices(text, "sm_80")
    judge(problem, choice)
    ((_, opposite),) = choices(text.replace("argmax", "argmin"), "sm_80")
    with pytest.raises(Failure, match="the reference is"):
        judge(problem, opposite)


@pytest.mark.parametrize(
    "result", ["sum(x - mean(x over n) over n)", "relu(-1 - sum(x * x over n))", "trunc(tanh(50 + sum(x over n)))"]
)
def test_an_output_may_rightly_be_zero(result):
    check(
        Emulator(), f"kernel k {{ x: f32[m, n]; out y: f32[m] = {result}; size m=40, n=7; size m=0, n=7 }}", edges=False
    )


ATTENTION = """kernel k {{
    q: {0}[i, d]; k: {0}[j, d]; v: {0}[j, e]; length: s32[]
    let p = softmax(matmul(q, k over d) * rsqrt(size(d)) over j where index(j) < length and index(j) <= index(i) + 200)
    out o: {0}[i, e] = matmul({0}(p), v over j)
    size i=48, j=320, d=32, e=16
}}"""


def flash(q, k, v, length, dtype, fault):
    """Keys come 64 at a time, and their weights are rounded before the sum is known."""
    top, total, sums = np.full((len(q), 1), -1e30, "f4"), np.zeros((len(q), 1), "f4"), np.zeros((len(q), 16), "f4")
    for start in range(0, len(k), 64):
        j = np.arange(start, start + 64)
        keep = (j < length) & (j <= np.arange(len(q))[:, None] + 200 + (fault == "a key too many"))
        s = np.where(keep, q @ k[j].T * np.float32((32 + (fault == "a wrong scale")) ** -0.5), -np.inf)
        before, top = top, np.maximum(top, s.max(1, keepdims=True))
        p, decay = np.exp(s - top), np.exp(before - top)
        rounded = decode(np, encode(p, dtype), dtype).astype("f4")
        if fault == "weights in fp8":
            rounded = (rounded.view("u4") + 0x80000 & 0xFFF00000).view("f4")
        values = v[j] if fault == "unused values multiplied" else np.where(keep.any(0)[:, None], v[j], 0)
        total = total * decay + p.sum(1, keepdims=True)
        sums = sums * (1 if fault == "sums not rescaled" else decay) + rounded @ values
    return np.where(total > 0, sums / total, 0)


@np.errstate(all="ignore")
def judge_flash(dtype, fault=None):
    (problem,) = load_text(ATTENTION.format(dtype)).problems
    program, sizes = problem.program, problem.sizes
    for kind in data_kinds(program, sizes, {}):
        bits = make_inputs(np, program, sizes, {}, kind)
        given = {name: decode(np, x, program.tensors[name].dtype).astype("f4") for name, x in bits.items()}
        expected = expectations(
            Reference(np, program, sizes, {}, bits, kind == "whole"), *program.outputs, *program.results
        )
        compare(np, program.outputs[0], encode(flash(**given, dtype=dtype, fault=fault), dtype), expected)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_flash_attention_passes_and_its_faults_do_not(dtype):
    judge_flash(dtype)
    for fault in ("a key too many", "a wrong scale", "weights in fp8", "unused values multiplied", "sums not rescaled"):
        with pytest.raises(Failure):
            judge_flash(dtype, fault)
            pytest.fail(f"{fault} passed")


@pytest.mark.parametrize(
    ("written", "computed"),
    [
        ("x[v=ids]", "x[v=ids % size(v)]"),
        ("x[v=ids]", "x[v=max(ids, 0)]"),
        ("x[v=ids]", "x[v=wrap(s32(ids))]"),
        ("sum(x over v where index(v) < ids)", "sum(x * (index(v) < ids) over v)"),
        ("sum(x over v where index(v) < ids)", "sum(x over v where index(v) <= ids)"),
        ("scatter(0, x[v=index(t)], ids over t to s)[s to t]", "scatter_sum(x[v=index(t)], ids over t to s)[s to t]"),
    ],
)
def test_what_only_awkward_positions_show_is_caught(written, computed):
    def spec(result):
        return f"kernel k {{ x: f32[t, v]; ids: s64[t]; out y: f32[t] = {result}; size t=200, v=200 }}"

    ((problem, choice),) = choices(spec(written))
    judge(problem, choice)
    with pytest.raises(Failure, match="the reference is"):
        judge(problem, choices(spec(computed))[0][1])


@pytest.mark.parametrize(("engine", "allowed"), [("mfma", True), ("fma", False)])
def test_only_flushing_instructions_may_lose_subnormal_operands(engine, allowed):
    def spec(engine):
        return f"""kernel k {{ a: f16[m, k]; b: f16[n, k]; out y: f32[m, n] = matmul(f16(a * 0.0009765625), b)
            size m=16, n=16, k=32; schedule engine={engine} }}"""

    ((problem, choice),) = choices(spec(engine), "gfx90a")
    judge(problem, choice)
    ((_, flushing),) = choices(spec("mfma"), "gfx90a")
    device = Emulator()
    device.prepare = lambda _, *arguments, **order: Emulator().prepare(flushing, *arguments, **order)
    with contextlib.nullcontext() if allowed else pytest.raises(Failure, match="the reference is"):
        validate(device, problem.program, choice, problem.sizes, {})
