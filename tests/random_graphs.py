"""Draws kernels of several products, with maps, reductions and renamings between them."""

import math

from random_kernels import UNARY

_EXTENTS = [1, 3, 8, 8, 16, 17, 24, 32, 40, 64, 72]
_MOST_ELEMENTS = 1 << 15


class Graph:
    """`values` has the dimensions of each `let`, in the order of their making."""

    def __init__(self, random):
        self.random, self.lines, self.sizes, self.values, self.unused = random, [], {}, {}, []
        self.dtype = random.choice(["f16", "bf16", "bf16", "f32"])
        self.follows = {}  # dimensions whose size is another's, or follows from others

    def extent(self, dim):
        return self.sizes[dim] if dim in self.sizes else self.follows[dim]

    def dim(self, beside=(), extent=None):
        room = _MOST_ELEMENTS // math.prod(map(self.extent, beside))
        name = f"d{len(self.sizes) + len(self.follows)}"
        if extent is None:
            self.sizes[name] = self.random.choice([x for x in _EXTENTS if x <= max(1, room)])
        else:
            self.follows[name] = extent
        return name

    def input(self, dims, dtype=None):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name}: {dtype or self.dtype}[{', '.join(dims)}]")
        return name

    def let(self, text, dims):
        name = f"v{len(self.lines)}"
        self.lines.append(f"let {name} = {text}")
        self.values[name] = list(dims)
        self.unused.append(name)
        return name

    def use(self, name):
        self.unused = [other for other in self.unused if other != name]
        return name

    def operand(self, name):
        return f"{self.dtype}({self.use(name)})" if self.random.random() < 0.8 else self.use(name)

    def weighted(self, name, over, new):
        dims = self.random.choice([[new, *over], [*over, new]])
        pair = [self.operand(name), self.input(dims)]
        return f"matmul({', '.join(pair[:: self.random.choice([1, 1, -1])])} over {', '.join(over)})"

    def linear(self, name):
        dims = self.values[name]
        over = dims[-2:] if len(dims) > 2 and self.random.random() < 0.4 else [self.random.choice(dims[-2:])]
        kept = [dim for dim in dims if dim not in over]
        # A dimension that is used again lets a later value meet an earlier one.
        earlier = [dim for dim in self.sizes if dim not in dims and self.sizes[dim] <= min(map(self.extent, over))]
        new = self.random.choice(earlier) if earlier and self.random.random() < 0.5 else self.dim(kept)
        return over, new, [*kept, new]

    def add_linear(self, name):
        over, new, dims = self.linear(name)
        return self.let(self.weighted(name, over, new), dims), 1

    def add_gated(self, name):
        over, new, dims = self.linear(name)
        return self.let(f"silu({self.weighted(name, over, new)}) * {self.weighted(name, over, new)}", dims), 2

    def add_attention(self, name):
        *batch, i, d = dims = self.values[name]
        if math.prod(map(self.extent, [*batch, i, i])) > _MOST_ELEMENTS:
            return self.add_gated(name)
        j, x = self.dim(extent=self.extent(i)), self.let(self.operand(name), dims)
        mask = self.random.choice(["", f" where index({j}) <= index({i})"])
        scores = f"matmul({self.use(x)}, {x}[{i} to {j}] over {d}) * rsqrt(size({d}))"
        weights = self.let(f"softmax({scores} over {j}{mask})", [*batch, i, j])
        return self.let(f"matmul({self.operand(weights)}, {x}[{i} to {j}] over {j})", dims), 2

    def add_convolution(self, name):
        *batch, w, c = self.values[name]
        stride, taps = self.random.choice([1, 1, 2]), self.random.choice([1, 3])
        s, k = f"s{len(self.lines)}", self.dim([*batch, w])
        q = self.dim(extent=(self.extent(w) - 1) // stride + 1)
        call = f"{self.operand(name)}, {self.input([k, f'{s}={taps}', c])}, stride={stride}, pad={taps // 2}"
        return self.let(f"conv({call} over {w}, {s}, {c} to {q})", [*batch, q, k]), 1

    def add_between(self, name):
        random, dims = self.random, self.values[self.use(name)]
        over = random.choice([dims[-1], dims[-1], dims[0]])
        others = [other for other, own in self.values.items() if set(own) <= set(dims) and other != name]
        forms = [
            lambda: f"{random.choice(UNARY)}({name})",
            lambda: f"{name} + {self.input(random.choice([dims[-1:], dims]), random.choice([None, 'f32']))}",
            lambda: f"{name} + {self.use(random.choice(others or [name]))}",
            lambda: f"{name} * rsqrt(mean({name} * {name} over {over}) + 0.01)",
            lambda: f"({name} - mean({name} over {over})) * rsqrt(var({name} over {over}) + 0.01)",
            lambda: f"softmax({name} over {over}) * 4",
            lambda: f"{name} - max({name} over {over}) / 2",
        ]
        return self.let(random.choice(forms)(), dims)

    def add_output(self, name):
        dims, value = self.values[name], name
        if self.random.random() < 0.25:
            over = self.random.choice(dims)
            dims, value = [x for x in dims if x != over], f"{self.random.choice(['sum', 'amax'])}({name} over {over})"
        dims = self.random.sample(dims, len(dims)) if self.random.random() < 0.2 else dims
        dtype = self.random.choice([self.dtype, "f32"])
        self.lines.append(f"out y{len(self.lines)}: {dtype}[{', '.join(dims)}] = {value}")


def graph(random):
    drawn, dims = Graph(random), []
    for _ in range(random.choice([2, 2, 3])):
        dims.append(drawn.dim(dims))
    last, left = drawn.let(drawn.input(dims), dims), random.randint(2, 6)
    while left:
        steps = [drawn.add_linear] * 3 + [drawn.add_convolution] + [drawn.add_gated, drawn.add_attention] * (left > 1)
        source = random.choice(list(drawn.values)) if random.random() < 0.2 else last
        last, count = random.choice(steps)(source) if len(drawn.values[source]) > 1 else drawn.add_linear(source)
        left -= count
        for _ in range(random.choice([0, 1, 1, 2])):
            last = drawn.add_between(last)
    for name in dict.fromkeys([*drawn.unused, *random.sample(list(drawn.values), random.random() < 0.3)]):
        drawn.add_output(name)
    sizes = ", ".join(f"{name}={extent}" for name, extent in drawn.sizes.items())
    return "\n  ".join(["kernel drawn {", *drawn.lines, f"size {sizes}"]) + "\n}"
