"""Random kernels on random schedules and targets. `--seeds 1000:1500` hunts further afield."""

import random

import pytest
from random_kernels import KINDS

from kgen.check.edges import edge_sizes, reduced_sizes
from kgen.check.validate import validate
from kgen.partition.memory import joined
from kgen.partition.search import Search
from kgen.plan import plan_values
from kgen.sources import load_text
from kgen.tables.targets import TARGETS
from kgen.toolchain.binary import compile_instance

_TARGETS = ["sm_90a"] * 6 + ["sm_80", "sm_89", "gfx942", "gfx1100", "gfx1201"]


def pytest_generate_tests(metafunc):
    first, end = map(int, metafunc.config.getoption("seeds").split(":"))
    metafunc.parametrize("seed", range(first, end))


def draw_choice(draw, problem, target, offsets):
    """Any engine that takes the problem, even one that would not offer itself, and any of its schedules."""
    program = problem.program
    addresses = {name: offsets.get(name, 0) * tensor.dtype.bytes for name, tensor in program.tensors.items()}
    search = Search(program, problem.sizes, target, addresses)
    cover = search.cover({})
    parts = [draw_part(draw, problem, search, region) for region in cover.regions]
    return joined(parts, cover.temporaries, parts[0].schedule, plan_values(problem.sizes, target.sm_count, {}))


def draw_part(draw, problem, search, region):
    program, found = problem.program, search.survey(region, {})
    assert found.candidates, "every valid problem has an instance"
    if not all(problem.sizes[dim] for tensor in program.tensors.values() for dim in tensor.dims):
        return found.best()
    engine = draw.choice(sorted({name for name, _ in (*found.candidates, *found.rejections)}))
    pins = {"engine": engine}
    knobs = draw.choice([{"split": 3}, {"cluster": 2}, {"stages": 2}, {"pingpong": "yes"}, {}, {}])
    for wanted in (pins | knobs, pins):
        if (pinned := search.survey(region, wanted)).candidates:
            return pinned.lower(*draw.choice(pinned.candidates))
    return found.lower(*draw.choice(found.candidates))


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_kernel_is_right(device, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    text, target = KINDS[kind](draw), TARGETS[draw.choice(_TARGETS)]
    if device.kind == "gpu" and not device.can_run(target):
        target = device.target
    (problem,) = load_text(text).problems
    offsets = {name: 1 for name in problem.program.tensors if draw.random() < 0.08}
    print(text, target.name, offsets)
    choice = draw_choice(draw, problem, target, offsets)
    print(choice.schedule)
    if target.dialect == "cuda":
        compile_instance(choice.instance)
    request = (problem.program, choice.plan, problem.sizes)
    for sizes in (reduced_sizes(*request), *edge_sizes(*request)):
        print(sizes)
        validate(device, problem.program, choice, sizes, problem.scalars, offsets)
