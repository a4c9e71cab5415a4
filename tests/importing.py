"""Reads texts as files, and evaluates what they mean."""

import numpy as np

from kgen.check.data import encode
from kgen.check.reference import Reference
from kgen.lang.printer import print_kernels
from kgen.sources import load_paths


def load(folder, text, name="sample.txt"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_paths([folder / name])


def summary(library):
    """What a library means, whatever the lines that it came from."""
    return [
        (problem.name, problem.repeat, problem.scalars, print_kernels([problem.program.kernel]).split("  size")[0])
        for problem in library.problems
    ]


def evaluate(problem, **arrays):
    """The first output, by the reference. An array's axes are the declared ones."""
    program, sizes = problem.program, problem.sizes
    tensors = {}
    for name, values in arrays.items():
        tensor = program.tensors[name]
        assert np.shape(values) == tuple(extent(sizes) for extent in tensor.shape), name
        tensors[name] = encode(values, tensor.dtype).reshape([sizes[dim] for dim in tensor.dims])
    output = program.outputs[0]
    value = Reference(np, program, sizes, problem.scalars, tensors).value(program.results[0], {})
    full = np.broadcast_to(value.aligned(output.dims).exact, [sizes[dim] for dim in output.dims])
    return full.reshape([extent(sizes) for extent in output.shape])
