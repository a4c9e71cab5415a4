"""Random kernels on random schedules and targets, drawn anew for each commit. `--seeds 0:500` draws more of them."""

import random

import pytest
import support
from random_graphs import graph
from random_kernels import KINDS, mixed_convolution, mixed_matmul, quantised_matmul

from kgen.check.edges import edge_sizes, reduced_sizes
from kgen.check.validate import validate
from kgen.engines.schedule import FUSE, SORT
from kgen.engines.shapes import SHAPES
from kgen.errors import Unsupported
from kgen.partition.memory import joined
from kgen.partition.search import Search, choose
from kgen.plan import plan_values
from kgen.sources import load_text
from kgen.tables.targets import TARGETS
from kgen.toolchain.binary import compile_instance

_TARGETS = ["sm_90a"] * 6 + ["sm_80", "sm_89", "gfx942", "gfx1100", "gfx1201"]
_ONLY_ON = {"mfma": ["gfx942", "gfx950"], "wmma": ["gfx1100", "gfx1201"]}
_ONLY_ON |= dict.fromkeys(("wgmma", "direct_mma", "flash", "weighted"), ("sm_90a",))
_ONLY_ON |= dict.fromkeys(("mma", "patch"), ("sm_80", "sm_89", "sm_90a"))
_PATIENCE = 3000  # draws, nearly all of which an engine refuses at once


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))


class Case:
    """One drawn problem on one target."""

    def __init__(self, draw, kind, targets, device):
        self.draw, self.device, self.text, self.target = draw, device, kind(draw), TARGETS[draw.choice(targets)]
        if device.kind == "gpu" and not device.can_run(self.target):
            if targets is not _TARGETS and not any(device.can_run(TARGETS[name]) for name in targets):
                pytest.skip("it is for another chip")
            self.target = device.target
        (self.problem,) = load_text(self.text).problems
        tensors = self.problem.program.tensors
        self.offsets = {name: 1 for name in tensors if draw.random() < 0.08}
        addresses = {name: self.offsets.get(name, 0) * tensor.dtype.bytes for name, tensor in tensors.items()}
        self.search = Search(self.problem.program, self.problem.sizes, self.target, addresses)
        may_sort = "# a choice" in self.text and not self.is_empty
        self.pins = {SORT: "yes"} if may_sort and draw.random() < 0.7 else {}

    @property
    def is_empty(self):
        return not all(
            self.problem.sizes[dim] for tensor in self.problem.program.tensors.values() for dim in tensor.dims
        )

    def any_part(self, region):
        """Any engine that takes the region, even one that would not offer itself, and any of its schedules."""
        found = self.search.survey(region, {})
        assert found.candidates, "every valid problem has an instance"
        if self.is_empty:
            return found.best()
        surveys = (self.search.survey(region, {"engine": engine.name}) for engine in SHAPES[region.shape].engines)
        found = self.draw.choice([survey for survey in surveys if survey.candidates])
        return found.lower(*self.draw.choice(found.candidates))

    def check(self, cover, given=()):
        """The regions that the `given` parts are not for get any schedule."""
        given = {part.region: part for part in given}
        parts = [given.get(region) or self.any_part(region) for region in cover.regions]
        program, sizes = self.problem.program, self.problem.sizes
        choice = joined(parts, cover.temporaries, "", plan_values(sizes, self.target.sm_count, {}))
        print(self.text, self.target.name, self.offsets, *(part.schedule for part in parts), sep="\n")
        self.compile(choice)
        request = (program, choice.plan, sizes)
        for each in (reduced_sizes(*request), *edge_sizes(*request)):
            print(each)
            validate(self.device, program, choice, each, self.problem.scalars, self.offsets)

    def compile(self, choice):
        for instance in () if support.only_emulated or self.target.dialect != "cuda" else choice.instances:
            compile_instance(instance)

    def part_with(self, shape, pins):
        """A cover with a region of this shape, and one of its schedules that has the pins; or None."""
        for fuse in ("no", "yes"):
            try:
                cover = self.search.cover({FUSE: fuse, **self.pins})
                for region in (region for region in cover.regions if region.shape == shape and not self.is_empty):
                    if (found := self.search.survey(region, pins)).candidates:
                        engine, candidate = self.draw.choice(found.candidates)
                        return cover, found.lower(engine, candidate), candidate.knobs
            except Unsupported:
                continue
        return None


def drawn_for(*names):
    return random.Random(" ".join(map(str, (support.commit(), *names))))


@pytest.mark.parametrize(
    "kind", list({kind: 0 for kinds in KINDS.values() for kind in kinds}), ids=lambda kind: kind.__name__
)
def test_a_random_kernel_is_right(device, kind, seed):
    case = Case(drawn_for(kind.__name__, seed), kind, _TARGETS, device)
    case.check(case.search.cover(case.pins))


def goals_of(engine):
    """Each word that a knob takes, and for a number, something other than 1."""
    words = {(name, word) for name, kind in engine.knobs.items() if isinstance(kind, tuple) for word in kind}
    return words | {(name, None) for name, kind in engine.knobs.items() if not isinstance(kind, tuple)}


def goals_met(knobs):
    return {(name, value if isinstance(value, str) else None) for name, value in knobs.items() if value != 1}


ENGINES = [(shape.name, engine) for shape in SHAPES.values() for engine in shape.engines]


@pytest.mark.parametrize(("shape", "engine"), ENGINES, ids=[f"{shape}-{engine.name}" for shape, engine in ENGINES])
def test_random_kernels_reach_every_knob(device, shape, engine):
    """Shapes that share an engine share its knobs, so the first reaches them all, and the others any."""
    draw, is_first = drawn_for(shape, engine.name), shape == next(s for s, x in ENGINES if x.name == engine.name)
    left = goals_of(engine) if is_first and engine.knobs else {("engine", engine.name)}
    targets = _ONLY_ON.get(engine.name, _TARGETS)
    left -= set() if any(TARGETS[name].has("cluster") for name in targets) else {("cluster", None)}
    for _ in range(_PATIENCE):
        case = Case(draw, draw.choice(KINDS[shape]), targets, device)
        wanted = draw.sample(sorted(left, key=str), draw.randint(1, min(3, len(left))))
        pins = {name: word or draw.choice([2, 3, 4]) for name, word in wanted if word or engine.knobs[name] == 1}
        if found := case.part_with(shape, {"engine": engine.name, **pins}):
            cover, part, knobs = found
            if met := left & goals_met({"engine": engine.name, **pins, **knobs}):
                case.check(cover, [part])
                left -= met
        if not left:
            return
    pytest.fail(f"no kernel reached {sorted(left, key=str)}")


@pytest.mark.parametrize("engine", [engine.name for engine in SHAPES["contraction"].engines])
def test_any_types_and_casts_multiply(device, engine, seed):
    draw = drawn_for("types", engine, seed)
    kinds = [mixed_matmul, quantised_matmul if engine == "direct_mma" else mixed_convolution]
    for _ in range(_PATIENCE):
        case = Case(draw, draw.choice(kinds), _ONLY_ON.get(engine, _TARGETS), device)
        if found := case.part_with("contraction", {"engine": engine}):
            return case.check(found[0], [found[1]])
    pytest.fail("no kernel reached it")


def test_a_random_graph_is_right(device, seed):
    draw = drawn_for("graph", seed)
    case = Case(draw, graph, _TARGETS, device)
    print(case.text, case.target.name)
    problem = case.problem
    choice = choose(problem.program, problem.sizes, case.target, {}, tuned=False)
    case.compile(choice)
    validate(device, problem.program, choice, problem.sizes, problem.scalars)
