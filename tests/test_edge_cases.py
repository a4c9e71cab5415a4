"""Small matmuls of kinds that broke other kernel libraries, as benchdnn lines."""

import numpy as np
import pytest
from support import compute, region_of

from kgen.check.validate import validate
from kgen.engines.select import survey
from kgen.partition.search import choose
from kgen.sources import load_paths
from kgen.tables.targets import DEFAULT_TARGET


@pytest.fixture
def imported(tmp_path):
    def problem_of(line):
        (tmp_path / "lines.txt").write_text(f"--matmul {line}\n")
        (problem,) = load_paths([tmp_path / "lines.txt"]).problems
        return problem

    return problem_of


def target_of(device):
    return getattr(device, "target", DEFAULT_TARGET)


def every_engine(device, problem):
    """The best instance of each engine that takes the problem, though it may be too small for some to offer."""
    request = (region_of(problem), problem.sizes, target_of(device))
    offered = survey(*request, {})
    surveys = (survey(*request, {"engine": name}) for name in dict([*offered.candidates, *offered.rejections]))
    found = [each.best().alone for each in surveys if each.candidates]
    assert len(found) > 1
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("shape", ["65537x1:1x32769", "65537x32784:32784x2", "2x32784:32784x65552"])
def test_more_than_2_to_the_31_elements(device, imported, shape, most_of_the_gpu):
    problem = imported(f"--dt=s8:s8:s8 {shape}")
    choice = choose(problem.program, problem.sizes, device.target, {})
    validate(device, problem.program, choice, problem.sizes, problem.scalars)


def test_more_batches_than_a_grid_has_rows(device, imported):
    problem = imported("--dt=f16 65537x2x3:65537x3x2")
    src, wei = (np.random.default_rng(0).integers(-4, 5, shape) for shape in [(65537, 2, 3), (65537, 3, 2)])
    choice = choose(problem.program, problem.sizes, target_of(device), {})
    np.testing.assert_array_equal(compute(device, problem, choice, src=src, wei=wei)["dst"], src @ wei)


@pytest.mark.parametrize("operand", ["src", "wei", "bias", "dst"])
def test_an_operand_that_starts_one_element_in(device, imported, operand):
    problem = imported("--dt=f16 --bia-dt=f16 16x16:16x16")
    addresses = dict.fromkeys(problem.program.tensors, 0) | {operand: 2}
    choice = choose(problem.program, problem.sizes, target_of(device), {}, addresses)
    validate(device, problem.program, choice, problem.sizes, problem.scalars, {operand: 1})


def test_gaps_are_not_written(device, imported):
    problem = imported("--dt=f16 --bia-dt=f16 --bia_mask=3 --strides=17x1:9x1:11x1 5x16:16x8")
    assert problem.program.tensors["dst"].span(problem.sizes) == 4 * 11 + 8
    for choice in every_engine(device, problem):
        validate(device, problem.program, choice, problem.sizes, problem.scalars)


@pytest.mark.parametrize(
    ("line", "src", "wei", "expected"),
    [
        pytest.param("--dt=u8:s8:s32 2x521:521x2", 255, 127, 16872585, id="integers never pass through a float"),
        pytest.param("--dt=s8:s8:s8 --attr-scales=dst:common:2 2x4:4x2", 5, 10, 100, id="saturation comes last"),
    ],
)
def test_integer_results(device, imported, line, src, wei, expected):
    problem = imported(line)
    for choice in every_engine(device, problem):
        np.testing.assert_array_equal(compute(device, problem, choice, src=src, wei=wei)["dst"], expected)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("gelu_tanh", [12, 96, 0, 0]),
        ("tanh", [1, 1, -1, -1]),
        ("logistic", [1, 1, 6.144e-6, 0]),
        ("mish", [12, 96, -7.373e-5, 0]),
        ("soft_relu:1", [12, 96, 6.144e-6, 0]),
    ],
)
def test_activations_do_not_overflow(device, imported, activation, expected):
    problem = imported(f"--dt=bf16 --attr-post-ops={activation} 4x1:1x1")
    src = np.reshape([12, 96, -12, -96], [problem.sizes[dim] for dim in problem.program.tensors["src"].dims])
    choice = choose(problem.program, problem.sizes, target_of(device), {})
    got = compute(device, problem, choice, src=src, wei=1)["dst"]
    np.testing.assert_allclose(got.ravel(), expected, rtol=2**-8, atol=1e-37)


def test_no_rows_give_an_empty_output(device, imported):
    problem = imported("--dt=f16 0x8:8x8")
    for choice in every_engine(device, problem):
        assert compute(device, problem, choice, wei=1)["dst"].shape == (0, 8)


def test_an_empty_sum_gives_the_post_ops_of_0(device, imported):
    problem = imported("--dt=f16 --bia-dt=f16 --attr-post-ops=relu+linear:2:1 3x0:0x4")
    for choice in every_engine(device, problem):
        got = compute(device, problem, choice, bias=[-1, 0, 1, 2])["dst"]
        np.testing.assert_array_equal(got, [[1, 1, 3, 5]] * 3)
