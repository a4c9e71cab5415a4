"""Each line of the manual's page means what its PyTorch does, by the reference that kernels are validated against."""

import re

import numpy as np
import pytest
from support import ROOT

from kgen.check.data import encode
from kgen.check.reference import Reference
from kgen.sources import load_text

torch = pytest.importorskip("torch")

PAGE = (ROOT / "docs/from-pytorch.md").read_text(encoding="utf-8")
INPUTS = dict(re.findall(r"(?m)^(\w+): (\w+\[.*\])$", PAGE))
LINES = re.findall(r"(?m)^\| `(.*)` \| `(.*)` \|$", PAGE)
POSITIONS = {"ids": [7, 0, 3, 8], "columns": [[0, 8, 2], [5, 1, 7], [3, 4, 6], [8, 7, 0]], "ends": [2, 2, 7]}


def tensor_of(name):
    shape = [int(size) for size in re.findall(r"=(\d+)", INPUTS[name])]
    generator = torch.Generator().manual_seed(list(INPUTS).index(name))
    return torch.tensor(POSITIONS[name]) if name in POSITIONS else torch.randn(shape, generator=generator)


def spec_of(line):
    used = [name for name in INPUTS if re.search(rf"\b{name}\b", line)]
    return "kernel k {\n" + "".join(f"{name}: {INPUTS[name]}\n" for name in used) + line + "\n}"


def pytorchs(expression):
    return eval(expression, {"torch": torch, "F": torch.nn.functional}, {name: tensor_of(name) for name in INPUTS})


def test_no_line_is_missed():
    assert len(LINES) == PAGE.count("`out y") > 0


@pytest.mark.parametrize(("expression", "line"), LINES, ids=[expression for expression, _ in LINES])
def test_a_line_gives_pytorchs_result(expression, line):
    (problem,) = load_text(spec_of(line)).problems
    program, (output,) = problem.program, problem.program.outputs
    bits = {tensor.name: encode(tensor_of(tensor.name).numpy(), tensor.dtype) for tensor in program.inputs}
    value = Reference(np, program, problem.sizes, {}, bits).value(program.results[0], {}).aligned(output.dims).exact
    found = np.broadcast_to(value, [problem.sizes[dim] for dim in output.dims])
    found = found.reshape([extent(problem.sizes) for extent in output.shape])
    np.testing.assert_allclose(found, pytorchs(expression).double(), rtol=1e-5, atol=1e-5, strict=True)
