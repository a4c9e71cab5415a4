"""What it costs that a few instances serve a whole range of sizes, beside choosing one for each size.

    python benchmarks/changing_sizes.py

It needs a GPU. The sizes that are timed are a seeded draw, even in their logarithm.
"""

import random
import statistics

from kgen.check.timing import operand_sets, race
from kgen.dispatch.choosing import Chooser
from kgen.dispatch.dispatcher import Dispatcher
from kgen.runtime.gpu import Gpu
from kgen.sources import load_text

SPEC = """
kernel linear {
  x: bf16[m, k]
  w: bf16[n, k]
  bias: bf16[n]
  out y: bf16[m, n] = matmul(x, w) + bias
  size m=1 to 4096, n=4096, k=4096
}
kernel decoding {
  q: bf16[b, (g, u), d]
  k: bf16[b, j, g, d]
  v: bf16[b, j, g, e]
  let p = softmax(matmul(q, k over d) * rsqrt(size(d)) over j)
  out o: bf16[b, (g, u), e] = matmul(bf16(p), v over j)
  size b=4, j=1 to 8192, g=8, u=4, d=128, e=128
}
"""
TIMED = 24


def serving(problem, chooser, dim):
    """The dispatcher of a kernel that was prepared, and of one that was called with each size in turn."""
    prepared, called = Dispatcher(chooser, [(problem.sizes, problem.ranges)]), Dispatcher(chooser)
    for name, dispatcher in {"prepared": prepared, "called": called}.items():
        options = {x: dispatcher.option(chooser.values({**problem.sizes, dim: x})) for x in problem.ranges[dim]}
        yield name, {size: option.choice for size, option in options.items()}


def report(gpu, problem):
    (dim,), program, draw = problem.ranges, problem.program, random.Random(0)
    chooser = Chooser(program, gpu.target, dict.fromkeys(program.tensors, 0))
    ways, ratios = dict(serving(problem, chooser, dim)), []
    for size in sorted(round(problem.sizes[dim] ** draw.random()) for _ in range(TIMED)):
        sizes = {**problem.sizes, dim: size}
        choices = [chooser.best(sizes, is_listed=True).choice, *(way[size] for way in ways.values())]
        hungriest = max(choices, key=lambda choice, sizes=sizes: choice.workspace_bytes(chooser.values(sizes)))
        sets = operand_sets(gpu, program, hungriest, sizes, {})
        own, *shared = race(gpu, [[gpu.prepare(x, memory.arguments({})) for memory in sets] for x in choices])
        ratios.append([time_us / own for time_us in shared])
    for (name, way), column in zip(ways.items(), zip(*ratios, strict=True), strict=True):
        compiles = len({instance.name for choice in way.values() for instance in choice.instances})
        mean = statistics.geometric_mean(column)
        print(f"{program.name}, {name}: {compiles} compiles; {mean:.3f} times as long, and {max(column):.2f} at worst")


if __name__ == "__main__":
    card = Gpu()
    for listed in load_text(SPEC).problems:
        report(card, listed)
