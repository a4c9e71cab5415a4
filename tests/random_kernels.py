"""Draws kernels as spec text: types, layouts, sizes and post-ops."""

import math

from kgen.tables.dtypes import DTYPES

FLOATS = ["f32", "f16", "bf16"] * 3 + ["f64", "f8e4m3", "f8e5m2"]
TYPES = [*FLOATS, "s8", "u8", "s8", "s32"]
ALL_TYPES = list(DTYPES)
EXTENTS = [1, 1, 2, 3, 4, 5, 7, 8, 8, 16, 16, 17, 24, 31, 32, 33, 40, 48, 64, 64, 65, 72, 96, 127, 128, 136, 200, 520]
UNARY = ["relu", "abs", "tanh", "gelu_tanh", "logistic", "silu", "leaky_relu", "hardswish", "elu", "neg", "f16", "bf16"]
REDUCTIONS = ["sum", "sum", "mean", "var", "norm2", "min", "max", "amax", "argmax", "argmin", "nanmax"]
ROW_FORMS = ["softmax(x over {0})", "log_softmax(x over {0})", "x * rsqrt(mean(x * x over {0}) + 0.001)"]
ROW_FORMS += ["(x - mean(x over {0})) * rsqrt(var(x over {0}) + 0.001)"]


class Spec:
    def __init__(self, random, dims, limit, is_mixed=False):
        """The extents multiply to `limit` or less, before some are made large enough for other schedules."""
        self.random, self.lines, self.settings, self.is_mixed = random, [], {}, is_mixed
        self.sizes = {dim: random.choice(EXTENTS) for dim in dims}
        if random.random() < 0.3:
            self.sizes = {dim: -(-extent // 8) * 8 for dim, extent in self.sizes.items()}
        if random.random() < 0.03:
            self.sizes[random.choice(dims)] = 0
        while math.prod(self.sizes.values()) > limit:
            dim = random.choice(dims)
            self.sizes[dim] = random.choice([extent for extent in EXTENTS if extent <= self.sizes[dim]])
        self.is_large = random.random() < 0.4
        for dim in random.sample(dims, min(3, len(dims))) if self.is_large else ():
            self.sizes[dim] *= random.choice([1, 4, 8, 16, 33])

    def some(self, items, chance=0.5):
        return [item for item in items if self.random.random() < chance]

    def layout(self, name, dims, shuffled):
        random = self.random
        axes = random.sample(dims, len(dims)) if shuffled else list(dims)
        if axes and all(dim in self.sizes for dim in axes) and random.random() < 0.2:
            at = random.randrange(len(axes))
            dense = math.prod(self.sizes[dim] for dim in axes[at + 1 :])
            self.settings[f"ld_{name}"] = dense + random.choice([0, 1, 3, 8, -dense % 16])
            self.settings[f"ld_{name}"] = max(1, self.settings[f"ld_{name}"])
            axes[at] += f" stride ld_{name}"
        elif len(axes) > 2 and random.random() < 0.1:
            axes[:2] = [f"({axes[0]}, {axes[1]})"]
        if random.random() < 0.05:
            axes.insert(random.randrange(len(axes) + 1), "1")
        return f"[{', '.join(axes)}]"

    def input(self, dtype, dims, shuffled=True):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name}: {dtype}{self.layout(name, dims, shuffled)}")
        return name

    def output(self, dtype, dims, value, shuffled=True):
        name = f"y{len(self.lines)}"
        if self.random.random() < 0.1:
            value = f"{value} + {self.scalar()} * old({name})"
        self.lines.append(f"out {name}: {dtype}{self.layout(name, dims, shuffled)} = {value}")

    def scalar(self):
        name = f"s{len(self.lines)}"
        self.lines.append(f"{name}: f32 = {self.random.choice([0, 0.25, 1, -1.5])}")
        return name

    def post_ops(self, value, dims, most=3):
        random = self.random
        for _ in range(random.randint(0, most)):
            if random.random() < 0.4:
                value = f"{random.choice(UNARY)}({value})"
                continue
            other = self.scalar() if random.random() < 0.2 else self.input(random.choice(TYPES), self.some(dims))
            form = random.choice(["({} + {})", "({} + {})", "({} * {})", "({} - {})", "max({}, {})"])
            value = form.format(value, other)
        return value

    def text(self):
        settings = ", ".join(f"{name}={value}" for name, value in (self.sizes | self.settings).items())
        return "\n  ".join(["kernel drawn {", *self.lines, f"size {settings}"]) + "\n}"


def _operand(spec, dtype, dims, shuffled):
    name, random = spec.input(dtype, dims, shuffled), spec.random
    for _ in range(random.choice([0, 1, 1, 2]) if spec.is_mixed else 0):
        name = f"{random.choice([*ALL_TYPES, 'f16', 'bf16', 'relu', 'neg'])}({name})"
    return name


def _operand_types(spec):
    if spec.is_mixed:
        return spec.random.choices(ALL_TYPES, k=2)
    first = spec.random.choice(TYPES)
    if first == "f32" and spec.random.random() < 0.4:
        spec.lines.append(f"math {spec.random.choice(['tf32', 'fma'])}")
    return first, first if spec.random.random() < 0.8 else spec.random.choice([*TYPES, "s4", "u4"])


def _finish(spec, value, dims, shuffled=True):
    spec.lines.append(f"let v = {value}")
    for _ in range(spec.random.choice([1, 1, 1, 2])):
        spec.output(spec.random.choice(TYPES), dims, spec.post_ops("v", dims), shuffled)
    return spec.text()


def _product(spec, batch, rows, columns, summed):
    random, operands = spec.random, []
    for dtype, own in zip(_operand_types(spec), (rows, columns), strict=True):
        shuffled = random.random() < 0.3
        dims = [*batch, *own, *summed] if random.random() < 0.5 else [*batch, *summed, *own]
        # The second operand may be the same for every batch.
        dims = [dim for dim in dims if dim not in batch or not operands or random.random() < 0.8]
        name = _operand(spec, dtype, dims, shuffled)
        if random.random() < 0.12:
            name = f"{random.choice(['f16', 'bf16', 'f32'])}({name} * {spec.input('f32', spec.some(dims))})"
        operands.append(name)
    return f"matmul({', '.join(operands)} over {', '.join(summed)})"


def matmul(random, is_mixed=False):
    batch, rows, columns, summed = (
        [f"{letter}{i}" for i in range(random.choice(counts))]
        for letter, counts in zip("bmnk", ([0, 0, 1, 2], [1, 1, 1, 2, 0], [1, 1, 1, 2, 0], [1, 1, 1, 2]), strict=True)
    )
    spec = Spec(random, batch + rows + columns + summed, 1 << 20, is_mixed)
    return _finish(spec, _product(spec, batch, rows, columns, summed), batch + rows + columns, random.random() < 0.3)


def quantised_matmul(random, count=1):
    """Narrow weights, with factors for groups along k."""
    spec, half = Spec(random, ["m", "n", "g"], 1 << 12), random.choice(["f16", "bf16"])
    spec.sizes |= {"g": min(spec.sizes["g"], 9), "i": random.choice([16, 32, 64, 128])}
    x = spec.input(half, ["m", "g", "i"], shuffled=False)
    dims = random.choice([["n", "g", "i"], ["g", "i", "n"]])
    codes, cast = random.choice(["u4", "s4", "u8", "s8", "f4e2m1", "f8e4m3"]), random.choice([half, ""])

    def product():
        w = spec.input(codes, dims, shuffled=False)
        if codes[0] != "f" and random.random() < 0.3:
            spec.sizes["z"] = random.choice([5, 16, 256])
            w = f"{spec.input(random.choice([half, 'f32', 's8']), ['z'])}[z={w}]"
        elif random.random() < 0.5:
            w = f"({w} - {spec.input('u4', spec.some(['n', 'g'], 0.8))})"
        scale = spec.input(random.choice([half, "f32", "f8e8m0"]), spec.some(["n", "g"], 0.8))
        return f"matmul({x}, {cast}({w} * {scale}) over g, i)"

    return _finish(spec, " * ".join(product() for _ in range(count)), ["m", "n"], False)


def gated_quantised(random):
    return quantised_matmul(random, count=2)


def plain_matmul(random):
    """Operands as they lie in memory, which the special loaders want."""
    spec, dtype = Spec(random, ["m", "n", "k"], 1 << 20), random.choice(["f32", "f16", "bf16"])
    a, b = (spec.input(dtype, dims) for dims in (["m", "k"], ["n", "k"]))
    return _finish(spec, f"matmul({a}, {b})", ["m", "n"], shuffled=False)


def grouped_matmul(random):
    """Rows that are sorted by group, or that choose one. Each group has weights of its own, or else a sum."""
    rows, columns = ["t", *["r"] * (random.random() < 0.3)], ["n"]
    spec, is_plain = Spec(random, [*rows, "e", "n", "k"], 1 << 18), random.random() < 0.6
    spec.sizes["e"] = min(spec.sizes["e"], random.choice([5, 17, 136]))
    types = [random.choice(["f16", "bf16"])] * 2 if is_plain else _operand_types(spec)
    if random.random() < 0.4:
        spec.lines.append(f"let g = segment({spec.input(random.choice(['s32', 's64']), ['e'])} over e to t)")
    else:
        spec.lines.append(f"let g = {spec.input('s32', rows[: random.randint(1, 2)])}  # a choice")
    x = spec.input(types[0], [*rows, "k"], not is_plain)
    if random.random() < 0.25:
        masked = (f"where(g == index(e), {value}, 0)" for value in (spec.input(types[1], [*rows, *columns]), x))
        return _finish(spec, f"matmul({', '.join(masked)} over {', '.join(rows)})", ["e", *columns, "k"], False)
    if is_plain and random.random() < 0.25:
        spec.sizes["z"] = 16
        w = f"{spec.input(types[1], ['z'])}[z={spec.input('u4', ['e', *columns, 'k'], shuffled=False)}]"
        w = f"{types[1]}({w} * {spec.input('f32', ['e', *columns])})" if random.random() < 0.5 else w
    else:
        w = spec.input(types[1], ["e", *columns, "k"], not is_plain)
    value = f"matmul({x}, {w}[e=g] over k)"
    if random.random() < 0.4:
        value = f"({value} + {spec.input('f32', ['e', *columns])}[e=g])"
    return _finish(spec, value, [*rows, *columns], not is_plain)


def matmul_and_reduction(random):
    batch = ["b"] if random.random() < 0.3 else []
    spec, dims = Spec(random, [*batch, "m", "n", "k"], 1 << 21), [*batch, "m", "n"]
    spec.lines.append(f"let x = {spec.post_ops(_product(spec, batch, ['m'], ['n'], ['k']), dims, 1)}")
    if random.random() < 0.7:
        spec.output(random.choice(TYPES), dims, "x", shuffled=False)
    for over in random.choices(["n", "n", "n", "m"], k=random.randint(1, 2)):
        value = f"{random.choice(['sum', 'mean', 'mean', 'amax'])}({random.choice(['x', 'x * x'])} over {over})"
        spec.output("f32", [dim for dim in dims if dim != over], value)
    return spec.text()


def convolution(random, is_mixed=False):
    rank = random.choice([1, 2, 2, 2, 3])
    image, taps, convolved = list("dhw"[-rank:]), list("trs"[-rank:]), list("opq"[-rank:])
    groups = ["g"] if random.random() < 0.4 else []
    spec = Spec(random, ["n", *groups, "c", "k"], 1 << 11, is_mixed)
    if groups and random.random() < 0.4:
        spec.sizes |= {"g": random.choice([8, 16, 24]), "c": 1, "k": random.choice([1, 1, 2])}
    spec.sizes["n"] = min(spec.sizes["n"], 64 if spec.is_large else 3)
    geometry = {"stride": [], "dilation": [], "pad": []}
    for pixels, tap in zip(image, taps, strict=True):
        spec.sizes[tap], dilation = random.choice([1, 2, 3, 3, 5][: 7 - rank]), random.choice([1, 1, 1, 2, 3])
        pad = (random.randrange(3), random.randrange(3))
        reach = (spec.sizes[tap] - 1) * dilation + 1
        spec.sizes[pixels] = max(1, reach - sum(pad)) + random.randrange(
            (60, 12, 5)[rank - 1] * (1 + 5 * spec.is_large)
        )
        for name, value in zip(geometry, (random.choice([1, 1, 2, 3]), dilation, pad), strict=True):
            geometry[name].append(value)
    spec.settings |= {name: values[0] if rank == 1 else tuple(values) for name, values in geometry.items()}
    last = random.random() < 0.7
    x, f, y = (
        [first, *space, *shared, channels] if last else [first, *shared, channels, *space]
        for first, space, shared, channels in (
            ("n", image, groups, "c"),
            ("k", taps, [], "c"),
            ("n", convolved, groups, "k"),
        )
    )
    f = groups + f
    if random.random() < 0.15:  # channels of two dimensions, as a group norm leaves them
        x, f = ([part for dim in dims for part in (("a", "c") if dim == "c" else (dim,))] for dims in (x, f))
        spec.sizes |= {"a": random.choice([2, 4]), "c": min(spec.sizes["c"], 40)}
    name, *operands, result, names = random.choice(
        [("conv", x, f, y, convolved), ("conv_bwd_data", y, f, x, image), ("conv_bwd_weight", x, y, f, taps)]
    )
    a, b = (_operand(spec, dtype, dims, False) for dtype, dims in zip(_operand_types(spec), operands, strict=True))
    return _finish(spec, f"{name}({a}, {b} to {', '.join(names)})", result, False)


def elementwise(random):
    dims = list("abcde"[: random.randint(1, 5)])
    spec, dtype = Spec(random, dims, 1 << 16), random.choice([*TYPES, "s64", "bool"])
    if random.random() < 0.5:
        spec.output(dtype, dims, spec.input(dtype, dims))
        return spec.text()
    return _finish(spec, spec.input(dtype, dims), dims)


def reduction(random):
    dims = list("abcd"[: random.randint(1, 4)])
    spec = Spec(random, dims, 1 << 16)
    spec.lines += ["math atomic"] * (random.random() < 0.1)
    over = random.sample(dims, random.randint(1, min(2, len(dims))))
    kept, axes = [dim for dim in dims if dim not in over], ", ".join(over)
    spec.lines.append(f"let x = {spec.post_ops(spec.input(random.choice(TYPES), dims), dims, 1)}")
    if random.random() < 0.4:
        return _finish(spec, random.choice(ROW_FORMS).format(axes), dims, random.random() < 0.3)
    name = random.choice(REDUCTIONS)
    if name.startswith("arg"):
        spec.output("s32", kept, f"{name}(x over {axes})")
        return spec.text()
    return _finish(spec, f"{name}(x over {axes})", kept)


def column_sums(random):
    """Work along rows, beside sums down their columns."""
    rows, columns = list("ab"[: random.randint(1, 2)]), list("cd"[: random.randint(1, 2)])
    spec, dims = Spec(random, rows + columns, 1 << 16), rows + columns
    spec.lines.append(f"let x = {spec.post_ops(spec.input(random.choice(FLOATS), dims, False), dims, 1)}")
    spec.lines.append(f"let w = {random.choice(['x', 'tanh(x)', *ROW_FORMS]).format(', '.join(columns))}")
    for summand in random.sample(["w", "x", "w * x"], random.randint(1, 2)):
        spec.output(random.choice(["f32", "bf16"]), columns, f"sum({summand} over {', '.join(rows)})")
    return _finish(spec, "w", dims, False)


def _position(spec, depth):
    random = spec.random
    if not depth:
        loaded = random.random() < 0.15 and spec.input(random.choice(["s8", "s32"]), spec.some(list("bij")))
        return loaded or random.choice(["index(i)", "index(j)", "index(i)", "index(j)", "size(j)", "7", "40"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} // 24)", "({} % 50)", "abs({} - {})", "min({}, {})", "(-{})"]
    form = random.choice(forms)
    return form.format(*(_position(spec, random.randrange(depth)) for _ in range(form.count("{}"))))


def _mask(spec, depth=2):
    random = spec.random
    if depth and random.random() < 0.5:
        form = random.choice(["({} and {})", "({} or {})", "not({})"])
        return form.format(*(_mask(spec, depth - 1) for _ in range(form.count("{}"))))
    test = random.choice(["<", "<=", ">", ">=", "==", "!="])
    return f"({_position(spec, random.randint(0, 2))} {test} {_position(spec, random.randint(0, 2))})"


def attention(random):
    spec = Spec(random, list("bu"), 6)
    spec.sizes = {dim: min(extent, 3) for dim, extent in spec.sizes.items()}
    spec.sizes |= {dim: random.choice([1, 5, 33, 64, 100, 150]) for dim in "ij"}
    spec.sizes |= {dim: random.choice([3, 8, 16, 16, 24, 40]) for dim in "de"}
    dtype, shuffled = random.choice(["f16", "bf16"] * 3 + ["f32"]), random.random() < 0.2
    d, e = random.choice([("d", "e")] * 3 + [("d", "d"), ("cd", "e"), ("cd", "cd"), ("cd", "d"), ("d", "ce")])
    spec.sizes = {dim: extent for dim, extent in (spec.sizes | {"c": 2}).items() if dim in f"buij{d}{e}"}
    q, k, v = (spec.input(dtype, list(dims), shuffled) for dims in (f"bui{d}", f"bj{d}", f"bj{e}"))
    logit = spec.post_ops(f"matmul({q}, {k} over {', '.join(d)}) * 0.25", list("bij"), 1)
    keep = f" where {_mask(spec)}" if random.random() < 0.8 else ""
    return _finish(spec, f"matmul({dtype}(softmax({logit} over j{keep})), {v} over j)", list(f"bui{e}"), shuffled)


def weighted_sums(random):
    """As the gradients of attention's keys and values are."""
    spec = Spec(random, list("b"), 2)
    spec.sizes = {"b": random.choice([1, 2])} | {dim: random.choice([1, 5, 33, 64, 150]) for dim in "ij"}
    spec.sizes |= {dim: random.choice([3, 8, 16, 16, 24, 40]) for dim in "de"}
    dtype, shuffled = random.choice(["f16", "bf16"] * 3 + ["f32"]), random.random() < 0.2
    q, k, do = (spec.input(dtype, list(dims), shuffled) for dims in ("bid", "bjd", "bie"))
    spec.lines.append(f"let p = exp(matmul({q}, {k} over d) * 0.25 - {spec.input('f32', list('bi'))})")
    kept = f"{dtype}(where({_mask(spec)}, {{}}, 0))" if random.random() < 0.8 else f"{dtype}({{}})"
    for values, dims in random.sample([(do, "bje"), (q, "bjd")], random.randint(1, 2)):
        weights = "p" if values == do else f"p * matmul({do}, {spec.input(dtype, list('bje'), shuffled)} over e)"
        spec.output(random.choice(FLOATS), list(dims), f"matmul({kept.format(weights)}, {values} over i)", shuffled)
    return spec.text()


def wide_weighted_sums(random):
    """As the gradients of a loss are."""
    spec = Spec(random, list("t"), 40)
    spec.sizes |= {"c": random.choice([257, 264]), "v": random.choice([256, 300, 421, 520])}
    dtype = random.choice(["f16", "bf16", "f32"])
    x, w = spec.input(dtype, list("tc")), spec.input(dtype, list("vc"))
    spec.lines.append(f"let p = {dtype}(exp(matmul({x}, {w} over c) - {spec.input('f32', ['t'])}))")
    for values, over, dims in random.sample([(w, "v", "tc"), (x, "t", "vc")], random.randint(1, 2)):
        spec.output(random.choice(FLOATS), list(dims), f"matmul(p, {values} over {over})")
    return spec.text()


def mixed_matmul(random):
    return matmul(random, is_mixed=True)


def mixed_convolution(random):
    return convolution(random, is_mixed=True)


def matmul_and_norm(random):
    spec, dims = Spec(random, ["m", "n", "k"], 1 << 20), ["m", "n"]
    spec.lines.append(f"let x = {spec.post_ops(_product(spec, [], ['m'], ['n'], ['k']), dims, 1)}")
    return _finish(spec, random.choice(ROW_FORMS).format("n"), dims, random.random() < 0.3)


def gated_matmul(random):
    spec, dims = Spec(random, ["m", "n", "k"], 1 << 19), ["m", "n"]
    shared, own = _operand_types(spec)
    x, layout = spec.input(shared, ["m", "k"]), random.sample(["n", "k"], 2)
    gate, up = (spec.post_ops(f"matmul({x}, {spec.input(own, layout, False)} over k)", dims, 1) for _ in range(2))
    return _finish(spec, f"{gate} * {up}", dims, random.random() < 0.3)


def _positions(spec, dims):
    return spec.input(spec.random.choice(["s32", "s32", "s64", "u8"]), dims)


def picks(random):
    """Gathers, slices and masks in a map, a reduction or a product's operand."""
    spec = Spec(random, ["t", "v", "d", "j"], 1 << 20)
    table, ids = spec.input(random.choice(TYPES), ["v", "d"]), _positions(spec, ["t", *spec.some(["j"], 0.2)])
    along = random.choice(["index(j)", "index(j) + 8", "size(d) - 1 - index(j)", "index(j) // 2", "index(j) - 3"])
    spec.lines.append(f"let x = {spec.post_ops(table, ['v', 'd'], 1)}[v={ids}, d={along}]")
    form = random.choice(["map", "reduction", "product"])
    if form == "reduction":
        keep = random.choice(["", " where index(j) <= index(t)", " where index(j) < "])
        keep += _positions(spec, ["t"]) if keep.endswith("< ") else ""
        return _finish(spec, f"{random.choice(['sum', 'mean', 'max', 'logsumexp'])}(x over j{keep})", ["t"])
    if form == "product":
        return _finish(spec, f"matmul(f16(x), {spec.input('f16', ['d', 'j'])} over j)", ["t", "d"])
    return _finish(spec, "x", ["t", "j"])


def scatter(random, adds=False):
    others = list("bd"[random.randrange(3) :])
    spec, dtype = Spec(random, ["t", "s", *others], 1 << 18), random.choice(["f32", "bf16", "s32"])
    x, at = spec.input(dtype, ["t", *others], random.random() < 0.3), _positions(spec, ["t", *spec.some(others[:-1])])
    if adds:
        spec.lines += ["math atomic"] * (random.random() < 0.3)
        return _finish(spec, f"scatter_sum({x}, {at} over t to s)", ["s", *others], random.random() < 0.3)
    base = random.choice(["old(y)", "old(y)", "0"])
    spec.lines.append(f"out y: {dtype}[{', '.join(['s', *others])}] = scatter({base}, {x}, {at} over t to s)")
    return spec.text()


def scatter_sum(random):
    return scatter(random, adds=True)


def running_sum(random):
    dims = list("abc"[: random.randint(1, 3)])
    spec = Spec(random, dims, 1 << 14)
    x = spec.post_ops(spec.input(random.choice(TYPES), dims), dims, 1)
    return _finish(spec, f"cumsum({x} over {random.choice(dims)})", dims, random.random() < 0.3)


def top(random):
    kept = list("ab"[: random.randrange(3)])
    spec = Spec(random, [*kept, "e"], 1 << 11)
    spec.settings["r"] = random.randint(min(1, spec.sizes["e"]), min(spec.sizes["e"], random.choice([4, 70, 600])))
    x = spec.input(random.choice(TYPES), [*kept, "e"])
    for dtype, name in random.sample([("f32", "topk"), ("s32", "argtopk")], random.randint(1, 2)):
        spec.output(dtype, [*kept, "r"], f"{name}({x} over e to r)")
    return spec.text()


# By the shape of region that they are likely to have.
KINDS = {
    "attention": [attention],
    "weighted": [weighted_sums],
    "strips": [wide_weighted_sums],
    "contraction": [matmul, plain_matmul, quantised_matmul, grouped_matmul, convolution],
    "gated": [gated_matmul, gated_quantised],
    "spanning rows": [matmul_and_reduction],
    "whole rows": [matmul_and_norm],
    "scatter": [scatter],
    "scatter_sum": [scatter_sum],
    "scan": [running_sum],
    "top": [top],
    "sort": [grouped_matmul],
    "map": [elementwise, picks],
    "reduction": [reduction],
    "tallied": [column_sums],
}
