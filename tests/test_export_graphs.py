"""Kernels with several regions, picks, geometry of their own and rules on their sizes, in an exported library."""

import pytest
from test_export import INVALID_SIZE, OK, Exported, addresses_in, python_launches, random_calls

from kgen.partition.search import choose
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET

LIBRARY = load_text("""
kernel chain {
  table: f16[v, c]
  ids: s32[t]
  w: f16[two=2, o, c]
  let h = f16(relu(matmul(table[v=ids], w[two=0] over c)))
  out y: f16[t, c] = matmul(h, w[two=1] over o)
  size v=1000, t=512, c=256, o=128
}
kernel append {
  a: f16[t, i]
  b: f16[t, j]
  slot: s32[t]
  out cache: f16[s, d] = scatter(old(cache), concat(a, b over i, j to d), slot over t to s)
  size t=32, s=4096, i=512, j=64
}
kernel pool {
  x: f16[w, c]
  out y: f16[q, c] = max(window(x, -inf, pad=1 over w to q, s) over s)
  size w=4096, c=64, s=3, stride=2
}
kernel sliced {
  x: f16[t, c]
  places: f16[p, c]
  out y: f16[t, c] = softmax(x + places[p=index(t)] over c)
  size t=384, p=512, c=1024
}
kernel best {
  x: f32[t, e]
  out y: f32[t, r] = cumsum(topk(x over e to r) over r)
  size t=64, e=256, r=8
}
""")
PROBLEMS = {problem.program.name: problem for problem in LIBRARY.problems}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("export"), library=LIBRARY)


def addresses_of(name):
    return addresses_in(PROBLEMS[name].program)


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_listed_size_gets_the_plan_that_build_chooses(exported, name):
    problem = PROBLEMS[name]
    choice = choose(problem.program, problem.sizes, DEFAULT_TARGET, {}, tuned=False)
    assert exported.call(name, problem.sizes, addresses_of(name)) == OK
    assert exported.launches == python_launches(choice, problem.sizes, addresses_of(name))


@pytest.mark.parametrize("name", PROBLEMS)
def test_any_valid_call_is_launched_as_python_would_launch_it(exported, name):
    def adjust(rng, given):
        geometry = {"s": rng.randint(1, 7), "stride": rng.choice([1, 2, 9]), "dilation": rng.choice([1, 3])}
        return geometry if name == "pool" else {}

    assert random_calls(exported, PROBLEMS[name].program, 150, adjust) > 50


def test_only_the_open_sizes_are_parameters(exported):
    parameters = {name: [size.name for size in signature.sizes] for name, signature in exported.signatures.items()}
    assert parameters["chain"] == ["v", "c", "t", "o"]
    assert parameters["append"] == ["t", "i", "j", "s"]
    assert parameters["pool"] == ["w", "c", "s", "stride_w", "dilation_w"]


@pytest.mark.parametrize(("name", "change"), [("best", {"r": 257}), ("pool", {"s": 4099}), ("pool", {"stride.0": 0})])
def test_sizes_that_break_a_rule_launch_nothing(exported, name, change):
    assert exported.call(name, {**PROBLEMS[name].sizes, **change}, addresses_of(name)) == INVALID_SIZE
    assert not exported.launches
