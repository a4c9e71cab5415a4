"""The sizes at which an instance is checked follow from its schedule."""

import pytest
from support import choices

from kgen.check.edges import edge_sizes, reduced_sizes
from kgen.plan import plan_values
from kgen.runtime.emulator import Emulator


def sizes_of(body):
    """The choice, its edge sizes and its reduced size."""
    ((problem, choice),) = choices(f"kernel k {{ {body} }}")
    edges, reduced = (find(problem.program, choice.plan, problem.sizes) for find in (edge_sizes, reduced_sizes))
    for sizes in (*edges, reduced):
        assert choice.plan.accepts(plan_values(sizes, Emulator.sm_count, dict.fromkeys(problem.program.tensors, 0)))
    return choice, edges, reduced


def matmul(size, schedule):
    return f"a: f16[m, k]; b: f16[n, k]; out y: f16[m, n] = matmul(a, b); size {size}; schedule {schedule}"


def test_one_and_around_a_tile():
    _, edges, _ = sizes_of(matmul("m=4001, n=4001, k=4001", "engine=mma, tile=64x32x16, split=1"))
    found = [(sizes["m"], sizes["n"], sizes["k"]) for sizes in edges]
    assert found[:4] == [(1, 1, 1), (63, 31, 15), (64, 32, 16), (65, 33, 17)]


def test_an_instance_that_needs_alignment_gets_the_nearest_sizes_that_have_it():
    _, edges, _ = sizes_of(matmul("m=4096, n=4096, k=4096", "engine=mma, tile=64x32x16, split=1"))
    assert [sizes["k"] for sizes in edges[:4]] == [8, 8, 16, 24]


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
@pytest.mark.parametrize("split", [1, 12])
def test_each_part_of_a_split_gets_more_steps_than_stages(engine, split):
    schedule = f"engine={engine}, tile=64x64x64, stages=4, split={split}, cluster=1"
    _, edges, _ = sizes_of(matmul("m=64, n=64, k=65536", schedule))
    assert max(sizes["k"] for sizes in edges) > split * 4 * 64


def test_a_persistent_block_gets_several_tiles():
    choice, edges, _ = sizes_of(matmul("m=4096, n=4096, k=4096", "engine=wgmma, tile=128x128x64, cluster=1, split=1"))
    blocks = choice.plan.launches[0].blocks(plan_values(edges[-1], Emulator.sm_count, {}))
    assert -(-edges[-1]["m"] // 128) * -(-edges[-1]["n"] // 128) > 2 * blocks == 8


def test_a_large_problem_keeps_its_remainders_and_a_small_one_its_sizes():
    schedule = "engine=mma, tile=64x32x16, split=1"
    assert sizes_of(matmul("m=6405, n=3207, k=1609", schedule))[2] == {"m": 69, "n": 39, "k": 25}
    assert sizes_of(matmul("m=100, n=70, k=90", schedule))[2] == {"m": 100, "n": 70, "k": 90}


def test_a_convolutions_tiles_count_convolved_pixels():
    _, edges, reduced = sizes_of("""x: f16[n, h, w, c]; f: f16[k, r, s, c]; out y: f16[n, p, q, k] = conv(x, f)
        size n=64, h=224, w=224, c=16, k=64, r=7, s=7, stride=2, pad=3; schedule engine=mma, tile=64x64x32""")
    assert [sizes["n"] * sizes["p"] * sizes["q"] for sizes in edges[1:4]] == [60, 66, 66]
    assert min(reduced["h"], reduced["w"]) >= reduced["r"] == 7, "every tap meets a pixel"


@pytest.mark.parametrize("size", ["b=50, i=1, j=40000, ld=40008", "b=2, i=3, j=5, ld=90000000"])
def test_strides_shrink_with_the_extents(size):
    _, edges, reduced = sizes_of(f"x: f16[b, i stride ld, j]; out y: f16[b, i, j] = -x; size {size}")
    assert all(sizes["j"] <= sizes["ld"] < sizes["j"] + 16 for sizes in (*edges, reduced))


def test_dimensions_that_a_plan_ties_together_shrink_together():
    _, edges, reduced = sizes_of("""a: f16[i, d]; b: f16[j, d]; let s = matmul(a, b over d)
        out y: f32[] = sum(logsumexp(s over j) - s[j=index(i)] over i) + sum(max(s over i) - s[i=index(j)] over j)
        size i=8192, j=8192, d=512""")
    assert all(sizes["i"] == sizes["j"] <= 2048 for sizes in (*edges, reduced))


def test_the_phases_of_a_long_stride_count_towards_a_tile():
    _, edges, _ = sizes_of("""dy: f16[n, k, p, q]; f: f16[k, c, r, s]; out dx: f16[n, c, h, w] = conv_bwd_data(dy, f)
        size n=128, h=224, w=224, c=3, k=768, r=32, s=32, stride=32""")
    assert 1 < max(sizes["c"] for sizes in edges) <= 16
