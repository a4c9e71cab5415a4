"""Convolutions on each engine and loader, in each direction."""

import numpy as np
import pytest
from support import ROOT, check, choices, compute, launches

from kgen.check.edges import reduced_sizes
from kgen.check.validate import validate
from kgen.errors import Unsupported
from kgen.plan import plan_values
from kgen.sources import load_paths

DIRECTIONS = {
    "forward": "x: {t}[{x}]; f: {t}[{f}]; out y: {out}[{y}] = conv(x, f)",
    "data": "y: {t}[{y}]; f: {t}[{f}]; out x: {out}[{x}] = conv_bwd_data(y, f)",
    "weight": "x: {t}[{x}]; y: {t}[{y}]; out f: {out}[{f}] = conv_bwd_weight(x, y)",
}
LAYOUTS = {
    "last": ("n, {image}, g, c", "g, k, {taps}, c", "n, {convolved}, g, k"),
    "groups": ("g, n, {image}, c", "g, k, {taps}, c", "g, n, {convolved}, k"),
    "first": ("n, g, c, {image}", "g, k, c, {taps}", "n, g, k, {convolved}"),
}
PLAIN = "n=2, h=9, w=11, r=3, s=3, pad=1"
AWKWARD = "n=2, h=9, w=11, r=3, s=3, stride=(2, 1), dilation=(1, 2), pad=((1, 0), (2, 3))"
IM2COL, FOLDED, MERGED = (f"engine=wgmma, loader={name}" for name in ("im2col", "folded", "merged"))
STENCIL, PATCH = "engine=stencil", "engine=patch"


def conv(direction, size, schedule="", layout="last", t="f16", out=None, rank=2):
    names = {"image": "dhw", "taps": "trs", "convolved": "opq"}
    x, f, y = (text.format(**{key: ", ".join(dims[-rank:]) for key, dims in names.items()}) for text in LAYOUTS[layout])
    body = DIRECTIONS[direction].format(t=t, out=out or t, x=x, f=f, y=y)
    return f"kernel k {{ {body}; size {size}; {schedule and 'schedule ' + schedule} }}"


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("engine", "layout", "t", "out"),
    [("mma", "last", "s8", "s32"), ("fma", "first", "f32", "f32"), ("direct", "groups", "f8e4m3", "f16")],
)
def test_the_matmul_engines_read_the_windows_themselves(device, direction, engine, layout, t, out):
    check(device, conv(direction, f"{AWKWARD}, g=2, c=5, k=8", f"engine={engine}", layout, t, out))


@pytest.mark.parametrize("schedule", ["tile=64x32x64, split=1", "tile=64x32x16, split=4, stages=3"])
def test_a_weight_gradient_reads_channels_first_in_place(device, schedule):
    size = "n=3, g=2, h=9, w=8, c=40, k=70, r=1, s=1"
    (choice,) = check(device, conv("weight", size, f"engine=wgmma, {schedule}", "first"))
    assert launches(choice)[0] == "wgmma"


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_filter_that_covers_the_image_is_a_matmul(device, direction, layout):
    check(device, conv(direction, "n=9, g=1, h=3, w=6, c=8, k=24, r=3, s=6, stride=(1, 2)", "engine=wgmma", layout))
    ((_, choice),) = choices(conv(direction, "n=128, g=1, h=7, w=7, c=512, k=4096, r=7, s=7", layout=layout))
    assert choice.estimate_us < 100


@pytest.mark.parametrize(
    ("layout", "t", "size"),
    [
        ("first", "f32", "g=1, c=3, k=24, h=23, w=30, r=11, s=7, stride=(4, 2), pad=((2, 1), (3, 3))"),
        ("last", "bf16", "g=2, c=2, k=16, h=9, w=14, r=3, s=2, stride=(1, 3), pad=1"),
    ],
)
@pytest.mark.parametrize("engine", ["overlap", "turned"])
def test_backward_data_in_two_steps(device, engine, layout, t, size):
    (choice,) = check(device, conv("data", f"n=2, {size}", f"engine={engine}", layout, t))
    assert launches(choice)[-1].startswith(("elementwise", "transpose"))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_gather_loader_takes_f32_with_a_window_of_one_pixel(device, direction):
    size, schedule = "n=2, g=1, h=5, w=7, c=37, k=21", "engine=wgmma, loader=gather, tile=64x32x32, split=1, stages=2"
    (choice,) = check(device, conv(direction, f"{size}, r=1, s=1", schedule, t="f32"), edges=False)
    assert "loader=gather" in choice.schedule
    assert launches(choice) == ["wgmma"]
    with pytest.raises(Unsupported, match="that loader does not take"):
        choices(conv(direction, f"{size}, r=3, s=3, pad=1", schedule, t="f32"))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "schedule",
    ["swap=no, tile=128x64x32, pingpong=yes, cluster=2, split=1", "swap=yes, tile=64x64x32, cluster=2, split=3"],
)
def test_im2col_reads_channels_last_in_place(device, direction, schedule):
    (choice,) = check(device, conv(direction, f"{AWKWARD}, g=2, c=32, k=64", f"{IM2COL}, {schedule}, stages=3"))
    assert launches(choice)[0] == "wgmma"


@pytest.mark.parametrize(
    ("direction", "layout", "t", "out"),
    [
        ("forward", "first", "f32", "f32"),
        ("forward", "groups", "s8", "s32"),
        ("data", "first", "bf16", "bf16"),
        ("data", "last", "f8e5m2", "f16"),
        ("weight", "first", "f32", "f32"),
        ("weight", "groups", "f16", "f32"),
    ],
)
def test_im2col_packs_what_tma_cannot_load(device, direction, layout, t, out):
    check(device, conv(direction, f"{AWKWARD}, g=2, c=24, k=21", f"{IM2COL}, stages=3", layout, t, out))


@pytest.mark.parametrize(
    ("direction", "rank", "size"),
    [
        ("data", 1, "w=41, s=5, stride=4, dilation=2, pad=(3, 1)"),
        ("forward", 3, "d=4, h=5, w=6, t=2, r=3, s=3, stride=(1, 2, 1), pad=1"),
        ("weight", 3, "d=4, h=5, w=6, t=3, r=1, s=2, stride=(2, 1, 3), pad=1"),
    ],
)
@pytest.mark.parametrize("schedule", [f"{IM2COL}, stages=3", STENCIL])
def test_one_and_three_axes(device, direction, rank, size, schedule):
    check(device, conv(direction, f"n=2, g=1, c=16, k=8, {size}", schedule, rank=rank))


@pytest.mark.parametrize(
    ("direction", "layout", "size"),
    [("forward", "last", "c=3, k=24, stride=2"), ("data", "first", "c=24, k=1"), ("weight", "last", "c=3, k=24")],
)
def test_a_few_channels_are_folded_with_the_taps(device, direction, layout, size):
    check(device, conv(direction, f"n=2, g=1, h=9, w=14, r=2, s=7, pad=3, {size}", f"{FOLDED}, stages=3", layout))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("size", "strip", "layout", "target"),
    [
        ("g=24, c=1, k=1, stride=2", "4x8x1", "last", "sm_90a"),
        ("g=3, c=4, k=3", "7x2x2", "last", "gfx942"),
        ("g=5, c=1, k=1, dilation=2", "2x2x1", "first", "sm_90a"),
    ],
)
def test_the_stencil(device, direction, size, strip, layout, target):
    if target != "sm_90a" and device.kind == "gpu":
        pytest.skip("it is another maker's target")
    knob = "split=3" if direction == "weight" else "rounds=2"
    text = conv(direction, f"{PLAIN}, {size}", f"{STENCIL}, strip={strip}, {knob}", layout)
    ((problem, choice),) = choices(text, target)
    if target == "sm_90a":
        check(device, text)
    else:
        validate(device, problem.program, choice, problem.sizes, problem.scalars)


@pytest.mark.parametrize(
    ("direction", "layout", "size", "knobs"),
    [
        ("forward", "last", "g=3, c=8, k=4", "patch=4x5x2, warp_tile=16x8, rounds=2"),
        ("forward", "last", "g=6, c=3, k=4", "patch=5x4x4, warp_tile=32x8"),
        ("forward", "last", "g=3, c=16, k=8, stride=2", "patch=2x3x2"),
        ("forward", "first", "g=1, c=3, k=72", "patch=3x11x1, warp_tile=32x64"),
        ("forward", "groups", "g=2, c=1, k=16", "patch=8x8x1, warp_tile=64x16"),
        ("data", "last", "g=2, c=24, k=40", "patch=2x16x2, warp_tile=32x32"),
    ],
)
def test_the_patch_engine(device, direction, layout, size, knobs):
    size = f"{PLAIN if 'stride' in size else AWKWARD}, {size}"
    check(device, conv(direction, size, f"{PATCH}, {knobs}", layout))


@pytest.mark.parametrize("size", ["g=8, c=16, k=8", "g=32, c=1, k=1"])
def test_small_groups_share_a_tile_in_backward_weight(device, size):
    check(device, conv("weight", f"{AWKWARD}, {size}", f"{MERGED}, stages=3"))


@pytest.mark.parametrize("schedule", ["engine=mma", f"{IM2COL}, stages=3", f"{FOLDED}, stages=3", STENCIL, PATCH])
def test_operands_and_results_are_expressions(device, schedule):
    # The padding is zero after the operand's expression, not before it.
    check(
        device,
        f"""kernel fused {{
          x: f16[n, w, c]; shift: f16[c]; f: s8[k, s, c]; scale: f16[k]; bias: f32[k]; skip: f16[n, q, k]
          out y: f16[n, q, k] = relu(conv(f16(x + shift), f16(f * scale)) + bias) + skip
          size n=2, w=19, c=8, k=16, s=3, pad=2
          schedule {schedule}
        }}""",
    )


@pytest.mark.parametrize(
    ("rank", "fits", "past"),
    [
        (
            2,
            "h=4, w=300, r=1, s=3, dilation=(1, 127), pad=(0, 127)",
            "h=4, w=300, r=1, s=3, dilation=(1, 128), pad=(0, 128)",
        ),
        (
            3,
            "d=3, h=3, w=50, t=1, r=1, s=3, dilation=(1, 1, 15), pad=(0, 0, 15)",
            "d=3, h=3, w=50, t=1, r=1, s=3, dilation=(1, 1, 16), pad=(0, 0, 16)",
        ),
        (2, "h=20, w=40, r=2, s=3, stride=8, pad=1", "h=20, w=40, r=2, s=3, stride=9, pad=1"),
    ],
)
def test_a_window_past_the_limits_of_tma_takes_another_loader(device, rank, fits, past):
    inside, outside = (f"n=2, g=1, c=16, k=16, {size}" for size in (fits, past))
    (choice,) = check(device, conv("forward", inside, f"{IM2COL}, stages=3", rank=rank), edges=False)
    ((problem, _),) = choices(conv("forward", outside, rank=rank))
    assert not choice.plan.accepts(plan_values(problem.sizes, 132, dict.fromkeys("xfy", 0)))
    with pytest.raises(Unsupported, match="that loader does not take"):
        choices(conv("forward", outside, IM2COL, rank=rank))
    check(device, conv("forward", outside, rank=rank), edges=False)


@pytest.mark.parametrize("schedule", ["engine=mma", IM2COL, f"{IM2COL}, pingpong=yes", STENCIL, PATCH])
def test_pixels_that_no_tap_reaches_are_zero_whatever_the_gradient_holds(device, schedule):
    ((problem, choice),) = choices(conv("data", "n=1, g=1, c=16, k=16, h=6, w=7, r=1, s=1, stride=2", schedule))
    x = compute(device, problem, choice, y=np.full((1, 3, 4, 1, 16), np.inf), f=np.ones((1, 16, 1, 1, 16)))["x"]
    expected = np.zeros_like(x)
    expected[:, ::2, ::2] = np.inf
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("schedule", [IM2COL, FOLDED, STENCIL, PATCH])
def test_a_nan_reaches_only_the_windows_and_the_group_that_hold_it(device, schedule):
    ((problem, choice),) = choices(conv("forward", "n=1, g=2, c=8, k=8, w=12, s=3", schedule, rank=1))
    x = np.ones((1, 12, 2, 8))
    x[0, 5, 1, 0] = np.nan
    y = compute(device, problem, choice, x=x, f=np.ones((2, 8, 3, 8)))["y"]
    expected = np.full((1, 10, 2, 8), 24.0)
    expected[0, 3:6, 1] = np.nan
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("schedule", [IM2COL, MERGED, f"{STENCIL}, strip=4x2x2"])
def test_a_nan_that_no_window_holds_stays_out_of_the_filters_gradient(device, schedule):
    ((problem, choice),) = choices(conv("weight", "n=1, g=2, c=8, k=8, w=12, s=3, stride=2", schedule, rank=1))
    x = np.ones((1, 12, 2, 8))
    x[0, 11] = np.nan
    assert (compute(device, problem, choice, x=x, y=np.ones((1, 5, 2, 8)))["f"] == 5).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("empty", ["n=0, c=2, k=3", "n=2, c=0, k=3", "n=2, c=2, k=0"])
def test_nothing_to_compute(device, direction, empty):
    for schedule in ("", STENCIL, *[PATCH] * (direction != "weight")):
        ((problem, choice),) = choices(conv(direction, f"g=1, w=5, s=3, pad=1, {empty}", schedule, rank=1))
        validate(device, problem.program, choice, problem.sizes, problem.scalars)


@pytest.mark.parametrize("schedule", [f"{IM2COL}, stages=3", STENCIL])
def test_gaps_and_odd_strides(device, schedule):
    check(
        device,
        f"""kernel gaps {{
          x: f16[n, w stride 17, c]; f: f16[k, s, c]
          out y: f16[n, q stride 24, k] = conv(x, f)
          size n=2, w=19, c=16, k=16, s=3, pad=1
          schedule {schedule}
        }}""",
        edges=False,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("schedule", ["engine=mma", IM2COL, STENCIL])
def test_an_image_of_more_than_2_to_the_31_elements(device, schedule, most_of_the_gpu):
    size = "n=33, g=1, h=1024, w=1024, c=64, k=8, r=1, s=2, stride=8"
    check(device, conv("forward", size, schedule, t="s8", out="s32"), edges=False)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("g=1, c=128, k=128", "loader=im2col"), ("g=128, c=1, k=1", "engine=stencil")],
)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_default_suits_the_channels(direction, size, expected):
    ((_, choice),) = choices(conv(direction, f"n=32, h=28, w=28, r=3, s=3, pad=1, {size}"))
    assert expected in choice.schedule


def test_the_benchmark_has_each_layer_in_each_direction():
    problems = load_paths([ROOT / "benchmarks" / "conv-dense.kgen"]).problems
    layers = [problem.name.partition("[")[2] for problem in problems]
    assert (len(set(layers)), {layers.count(layer) for layer in layers}) == (28, {4})


@pytest.mark.parametrize(
    ("tensors", "image", "channels"),
    [
        ("x: f16[n, h, w, (a=32, c=10)]", "x", "(a, c)"),
        ("x: f16[n, h, w, a=640]; z: f16[n, h, w, b=320]", "concat(x, z over a, b to c)", "c"),
        ("x: f16[n, h, w, c=320]; z: f16[n, a=32, b=32, c]", "f16(x + z[a=index(h) // 2, b=index(w) // 2])", "c"),
    ],
    ids=["as a group norm leaves it", "joined", "upsampled"],
)
def test_an_image_is_not_copied_for_each_tap(device, tensors, image, channels):
    text = f"""kernel k {{ {tensors}; f: f16[k, r, s, {channels}]; out y: f16[n, p, q, k] = conv({image}, f)
      size n=2, h=64, w=64, k=320, r=3, s=3, pad=1 }}"""
    ((problem, choice),) = choices(text)
    assert "loader=im2col" in choice.schedule
    assert choice.workspace_bytes(plan_values(problem.sizes, 132, {})) <= 2 * 64 * 64 * problem.sizes["c"] * 2
    validate(device, problem.program, choice, reduced_sizes(problem.program, choice.plan, problem.sizes), {})
