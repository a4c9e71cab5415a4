"""Reductions, softmax and norms, on each kind of schedule."""

import pytest
from support import check, choices

from kgen.errors import Unsupported
from kgen.normal.loops import dims_of
from kgen.normal.sweeps import sweep_of

STATISTICS = """kernel statistics {{
  x: {dtype}[{layout}]; alpha: f32 = 0.5; beta: f32 = 2
  out total: f32[m] = alpha * sum(x over n) + beta * old(total)
  out spread: f32[m] = var(x over n) + norm2(x over n)
  out top: {dtype}[m] = amax(x over n)
  out place: s32[m] = argmin(x over n)
  size {size}
  {schedule}
}}"""
SOFTMAX = """kernel weights {{
  x: f16[b, {layout}]; mask: f16[{layout}]
  out y: f16[b, {layout}] = softmax(x * 0.3 + mask over n)
  size b=2, {size}
  {schedule}
}}"""
NORM = """kernel add_norm {{
  x: bf16[{layout}]; r: bf16[{layout}]; gain: bf16[n]; shift: f32[m]
  out s: bf16[{layout}] = x + r
  out mu: f32[m] = mean(s over n)
  out y: bf16[{layout}] = (s - mu) * rsqrt(var(s over n) + 1e-5) * gain + shift
  size {size}
  {schedule}
}}"""


@pytest.mark.parametrize("layout", ["m, n", "n, m"])
@pytest.mark.parametrize("schedule", ["lanes=1", "lanes=8", "lanes=128, split=1", "lanes=32, cluster=2", "split=3"])
def test_every_way_to_share_a_row(device, layout, schedule):
    check(device, STATISTICS.format(dtype="f16", layout=layout, size="m=12, n=200", schedule=f"schedule {schedule}"))


@pytest.mark.parametrize("kernel", [SOFTMAX, NORM], ids=["softmax", "norm"])
@pytest.mark.parametrize(
    ("layout", "size", "schedule"),
    [
        ("m, n", "m=5, n=200", "keep=yes, lanes=8"),
        ("m, n", "m=5, n=197", "keep=yes, lanes=16, width=8"),
        ("m, n", "m=3, n=1001", "keep=no, lanes=64, width=8"),
        ("m, n", "m=3, n=1000", "keep=yes, lanes=32, cluster=2"),
        ("m, n", "m=3, n=1000", "split=2, lanes=32"),
        ("n, m", "m=20, n=50", "keep=yes, lanes=16"),
    ],
)
def test_rows_are_held_or_read_again(device, kernel, layout, size, schedule):
    check(device, kernel.format(layout=layout, size=size, schedule=f"schedule {schedule}"))


@pytest.mark.parametrize("dtype", ["f64", "s8"])
def test_other_accumulators(device, dtype):
    check(device, STATISTICS.format(dtype=dtype, layout="m, n", size="m=5, n=333", schedule="schedule lanes=64"))


@pytest.mark.parametrize("size", ["m=1, n=1", "m=7, n=0", "m=0, n=7"])
def test_unit_and_empty_extents(device, size):
    check(device, STATISTICS.format(dtype="f32", layout="m, n", size=size, schedule=""))


def test_any_set_of_dimensions_and_an_index_in_the_written_order(device):
    check(
        device,
        """kernel scattered {
          x: f32[a, b, c, d]
          out y: f32[d, b] = sum(f64(x) over a, c)
          out i: s32[b, d] = argmax(x over c, a)
          out p: f32[a, b, c, d] = log_softmax(x over d, b)
          size a=3, b=5, c=6, d=4
        }""",
    )


def test_reductions_over_different_dimensions_run_in_turn(device):
    check(
        device,
        """kernel nested {
          x: f32[m, n]
          out worst: f32[] = max(mean(x over n) over m)
          out y: f32[m, n] = x - mean(x over m) - min(x over n) + old(worst)
          size m=9, n=20
        }""",
    )


def test_atomic_sums_on_request(device):
    spec = "kernel k {{ x: f16[n, m]; out y: f16[m] = mean(x over n); size m=8, n=900; schedule atomic=yes; {} }}"
    (choice,) = check(device, spec.format("math atomic"))
    assert "atomic_add" in choice.instance.body
    with pytest.raises(Unsupported, match="math atomic"):
        choices(spec.format(""))


@pytest.mark.parametrize(("layout", "schedule"), [("m, n", "lanes=128"), ("n, m", "lanes=32"), ("m, n", "split=2")])
def test_64_lanes(device, layout, schedule):
    if device.kind == "gpu":
        pytest.skip("HIP is only emulated")
    check(device, SOFTMAX.format(layout=layout, size="m=12, n=300", schedule=f"schedule {schedule}"), "gfx942")


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        ("lanes=24", "powers of two"),
        ("lanes=256, threads=128", "one block"),
        ("keep=yes, lanes=1, unroll=2", "longer than"),
        ("keep=yes, split=2", "cannot be kept"),
        ("cluster=16", "up to 8"),
    ],
)
def test_a_schedule_that_cannot_be_obeyed_is_refused(schedule, reason):
    with pytest.raises(Unsupported, match=reason):
        choices(SOFTMAX.format(layout="m, n", size="m=4, n=400", schedule=f"schedule {schedule}"))


@pytest.mark.parametrize(
    "body",
    [
        "out y: f32[m, n] = softmax(old(y) over n); schedule keep=yes, width=4",
        "x: bf16[m, n]; out s: f32[] = amax(x over m, n) / 127; out y: s8[n, m] = x / s; schedule split=2",
        "x: s4[m, n]; out y: s32[m] = sum(x over n)",
        "x: f32[m, n stride 0]; out y: f32[m, n] = sum(x over n)",
    ],
    ids=["in place", "quantise", "packed", "broadcast"],
)
def test_unusual_operands(device, body):
    check(device, f"kernel k {{ {body}; size m=5, n=197 }}", edges=False)


def test_a_norm_with_three_outputs_is_one_kernel_that_reads_its_row_once():
    ((_, choice),) = choices(NORM.format(layout="m, n", size="m=16384, n=4096", schedule=""))
    assert len(choice.plan.launches) == 1
    assert "keep=yes" in choice.schedule


def test_rows_that_share_a_large_mask_adjoin():
    ((problem, _),) = choices(SOFTMAX.format(layout="m, n", size="m=2048, n=2048", schedule=""))
    nest = sweep_of(problem.program, problem.sizes).nest
    assert dims_of(nest.kept) == ("m", "b")


def test_one_thread_sums_a_long_row_of_few_distinct_values_accurately(device):
    text = "kernel k { x: u8[n]; out y: f32[n] = softmax(x over n); size n=3136; schedule lanes=1, keep=no, split=1 }"
    check(device, text, edges=False)
