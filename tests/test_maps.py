"""Permutes, casts and elementwise kernels."""

import pytest
from support import check, choices

from kgen.check.edges import edge_sizes
from kgen.check.validate import validate
from kgen.errors import Unsupported
from kgen.partition.search import choose
from kgen.runtime.gpu import Gpu
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET
from kgen.toolchain.binary import compile_instance

LETTERS = "abcdefghijkl"


def permute(shape, order, dtype="bf16", schedule=""):
    dims = LETTERS[: len(shape)]
    return f"""kernel permute {{
      x: {dtype}[{", ".join(dims)}]
      out y: {dtype}[{", ".join(dims[axis] for axis in order)}] = x
      size {", ".join(f"{dim}={extent}" for dim, extent in zip(dims, shape, strict=True))}
      {schedule and "schedule " + schedule}
    }}"""


@pytest.mark.parametrize("dtype", ["u8", "bf16", "f32", "f64"])
@pytest.mark.parametrize("shape", [(2, 80, 48), (2, 35, 49)])
def test_transposes_keep_every_bit(device, dtype, shape):
    check(device, permute(shape, (0, 2, 1), dtype, "engine=transpose, tile=32x32"))


@pytest.mark.parametrize("engine", ["elementwise", "transpose"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((9, 12, 64), (1, 0, 2)),
        ((21, 10, 3), (1, 0, 2)),
        ((2, 3, 200), (0, 2, 1)),
        ((2, 200, 3), (0, 2, 1)),
        ((24, 16, 2, 2), (2, 3, 1, 0)),
        ((3, 1, 5, 7), (3, 0, 1, 2)),
        ((2, 3, 2, 2, 2, 2, 2, 3, 2, 2, 2, 2), (11, 0, 9, 2, 7, 4, 5, 6, 3, 8, 1, 10)),
    ],
)
def test_both_engines_take_any_permutation(device, engine, shape, order):
    check(device, permute(shape, order, schedule=f"engine={engine}"), edges=len(shape) < 5)


@pytest.mark.parametrize(("shape", "order"), [((1, 1, 1), (2, 0, 1)), ((1, 1003), (1, 0)), ((4, 0, 3), (2, 1, 0))])
def test_copies_single_elements_and_nothing(device, shape, order):
    check(device, permute(shape, order))


@pytest.mark.parametrize(("dtype", "rows"), [("u8", 202), ("bf16", 201), ("f32", 204)])
def test_tiles_may_overlap_so_as_to_write_whole_sectors(device, dtype, rows):
    check(device, permute((2, rows, 40), (0, 2, 1), dtype, "tile=16x64, overlap=yes"))


@pytest.mark.parametrize("engine", ["elementwise", "transpose"])
@pytest.mark.parametrize("size", ["m=40, n=48", "m=13, n=27"])
def test_operands_of_every_layout_and_type_are_fused(device, engine, size):
    check(
        device,
        f"""kernel fused {{
          x: f16[n, m]; z: f64[n, m]; r: bf16[m, n]; bias: f32[n]; gain: s8[m]; keep: bool[n, m]; beta: f32 = 2
          out y: f16[m, n] = where(keep, gelu_tanh(x + bias), r) * gain + beta * old(y)
          out q: s8[m, n] = z * 20
          size {size}
          schedule engine={engine}
        }}""",
    )


def test_outputs_may_differ_in_shape_and_read_each_other(device):
    check(
        device,
        """kernel several {
          x: f32[m stride lda, n]; v: f32[n]
          out y: f32[m, n] = x + old(t) + old(u)
          out t: f16[n stride ldt, m] = old(y)
          out u: f32[n] = v
          out ones: u8[m] = 1
          size m=19, n=24, lda=28, ldt=21
        }""",
    )


def test_64_lanes(device):
    if device.kind == "gpu":
        pytest.skip("HIP is only emulated")
    check(device, permute((2, 80, 48), (0, 2, 1), schedule="engine=transpose | elementwise"), "gfx942")


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        ("tile=48x32", "powers of two"),
        ("tile=32x32, widths=16x16", "divides"),
        ("tile=8x8, threads=1024", "each thread"),
        ("engine=elementwise, threads=16", "from 32 to 1024"),
        ("engine=elementwise, unroll=200", "at most 16"),
    ],
)
def test_a_schedule_that_cannot_be_obeyed_is_refused(schedule, reason):
    with pytest.raises(Unsupported, match=reason):
        choices(permute((40, 40), (1, 0), schedule=schedule))


def test_more_batches_than_a_grid_has_rows(device):
    check(device, permute((70001, 3, 5), (0, 2, 1)), edges=False)


@pytest.mark.parametrize("engine", ["elementwise", "transpose"])
@pytest.mark.parametrize("tensor", ["x", "y"])
def test_a_tensor_may_start_anywhere(device, engine, tensor):
    (problem,) = load_text(permute((32, 48), (1, 0))).problems
    choice = choose(problem.program, problem.sizes, DEFAULT_TARGET, {"engine": engine}, {"x": 0, "y": 0, tensor: 2})
    validate(device, problem.program, choice, problem.sizes, {}, {tensor: 1})


HUGE_NAMES = ["transpose", "copy", "rows", "row sums", "column sums", "total"]
HUGE = [permute((46341, 46343), order, "u8") for order in ((1, 0), (0, 1))]
HUGE += [permute((70001, 1021, 32), (1, 0, 2), "u8")]
HUGE += [
    f"kernel k {{ x: s8[a, b]; out y: s32[{kept}] = sum(x over {over}); size a=46341, b=46343 }}"
    for kept, over in (("a", "b"), ("b", "a"), ("", "a, b"))
]


@pytest.mark.parametrize("text", HUGE, ids=HUGE_NAMES)
def test_instances_for_more_than_2_to_the_31_elements_at_their_edges(device, text):
    ((problem, choice),) = choices(text)
    assert compile_instance(choice.instance).spill_bytes == 0
    for sizes in edge_sizes(problem.program, choice.plan, problem.sizes)[:4]:
        validate(device, problem.program, choice, sizes, {})


@pytest.mark.gpu
@pytest.mark.parametrize("text", HUGE, ids=HUGE_NAMES)
def test_more_than_2_to_the_31_elements(text, most_of_the_gpu):
    gpu = Gpu()
    if gpu.xp.cuda.Device().mem_info[1] < 60 << 30:
        pytest.skip("the reference needs a larger GPU")
    check(gpu, text, edges=False)
