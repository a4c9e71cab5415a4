"""Draws shapes like those of real models, for judging the cost model on problems that it was not fitted to.

python benchmarks/shapes.py DIR SEED [MATMULS CONVOLUTIONS]    writes matmuls.kgen and convolutions.txt
"""

import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

WIDTHS = (256, 384, 512, 640, 768, 896, 1024, 1152, 1280, 1536, 1600, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192)
VOCABULARIES = (1000, 30522, 32000, 32128, 50257, 51865, 128256, 151936)
LENGTHS = (49, 64, 77, 128, 197, 256, 257, 384, 512, 577, 729, 1024, 1500, 2048)
HEAD_SIZES = (32, 40, 64, 80, 96, 128)
CHANNELS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 2048)
IMAGES = (7, 8, 13, 14, 16, 20, 28, 32, 40, 56, 64, 80, 112, 128, 160, 224, 256)
MOST_FLOPS, MOST_ELEMENTS = 2e12, 1 << 29  # so that a race of the whole draw takes minutes
POST_OPS = {"plain": "{}", "bias": "{} + bias", "relu": "relu({} + bias)", "gelu": "gelu_tanh({} + bias)"}


@dataclass(frozen=True)
class Matmul:
    """A layout such as `mk_nk` is the operands' orders."""

    layout: str
    m: int
    n: int
    k: int
    b: int = 1
    post_op: str = "plain"
    dtype: str = ""

    @property
    def fits(self) -> bool:
        largest = self.b * max(self.m * self.n, self.m * self.k, self.n * self.k)
        return largest <= MOST_ELEMENTS and 2 * self.b * self.m * self.n * self.k <= MOST_FLOPS


def between(rng: random.Random, least: int, most: int) -> int:
    """Each doubling is as likely as any other."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def tokens(rng: random.Random) -> int:
    return rng.choice((between(rng, 100, 16384), rng.choice(LENGTHS) << rng.randrange(7)))


def projection(rng: random.Random) -> tuple[int, int]:
    """The widths out of and into one of a transformer's linear layers."""
    width = rng.choice(WIDTHS)
    hidden = rng.choice((4 * width, round(width * 8 / 3 / 256) * 256, width * 7 // 2))
    pairs = (width, width), (3 * width, width), (width * 3 // 2, width), (hidden, width), (width, hidden)
    return rng.choice((*pairs, (rng.choice(VOCABULARIES), width)))


def linear(rng: random.Random) -> Matmul:
    return Matmul(rng.choice(("mk_nk", "mk_kn")), tokens(rng), *projection(rng), post_op=rng.choice(list(POST_OPS)))


def decoding(rng: random.Random) -> Matmul:
    return Matmul("mk_nk", between(rng, 1, 128), *projection(rng), post_op=rng.choice(("plain", "bias")))


def one_wave(rng: random.Random) -> Matmul:
    return replace(linear(rng), m=between(rng, 100, 800))


def weight_gradient(rng: random.Random) -> Matmul:
    return Matmul("km_kn", *rng.choice((projection(rng), rng.choices(CHANNELS, k=2))), max(tokens(rng), tokens(rng)))


def heads(rng: random.Random) -> Matmul:
    length, size, count = rng.choice(LENGTHS), rng.choice(HEAD_SIZES), rng.choice((8, 12, 16, 32)) << rng.randrange(6)
    return rng.choice((Matmul("mk_nk", length, length, size, count), Matmul("mk_kn", length, size, length, count)))


def tall(rng: random.Random) -> Matmul:
    sizes = between(rng, 10_000, 1_000_000), rng.choice((16, 24, 32, 48, 64)), between(rng, 3, 100)
    return Matmul(rng.choice(("mk_nk", "mk_kn")), *sizes, post_op=rng.choice(("plain", "relu")))


def matmul(rng: random.Random) -> Matmul | None:
    (kind,) = rng.choices((linear, decoding, one_wave, weight_gradient, heads, tall), (6, 3, 3, 3, 3, 2))
    drawn = replace(kind(rng), dtype=rng.choice(("f16", "f16", "bf16", "bf16", "f32")))
    return drawn if drawn.fits else None


def spec_of(matmuls: list[Matmul]) -> str:
    sizes = defaultdict(list)
    for x in matmuls:
        batch = f"b={x.b}, " if x.b > 1 else ""
        sizes[x.dtype, x.layout, x.post_op, bool(batch)].append(f"size {batch}m={x.m}, n={x.n}, k={x.k}")
    kernels = []
    for (dtype, layout, post_op, is_batched), lines in sorted(sizes.items()):
        x, w, y = (f"{dtype}[{', '.join('b' * is_batched + dims)}]" for dims in (*layout.split("_"), "mn"))
        bias = [f"bias: {dtype}[n]"] if post_op != "plain" else []
        body = f"x: {x}", f"w: {w}", *bias, f"out y: {y} = {POST_OPS[post_op].format('matmul(x, w)')}", *lines
        name = f"fresh_{'batched_' * is_batched}{dtype}_{layout}_{post_op}"
        kernels.append("\n  ".join((f"kernel {name} {{", *body)) + "\n}\n")
    return "\n".join(kernels)


def convolution(rng: random.Random) -> str | None:
    """A MIOpenDriver command."""
    kinds = ("pointwise", "square", "depthwise", "grouped", "stem", "patches", "volume")
    (kind,) = rng.choices(kinds, (5, 6, 2, 1, 1, 1, 2))
    n, side, c, g = 1 << rng.randrange(9), rng.choice(IMAGES), rng.choice(CHANNELS), 1
    k = rng.choice([x for x in CHANNELS if c / 4 <= x <= 4 * c])
    taps, stride, rank = 1 if kind == "pointwise" else 3, rng.choice((1, 1, 1, 2)), 3 if kind == "volume" else 2
    if kind == "depthwise":
        k, g, taps = c, c, rng.choice((3, 3, 5, 7))
    elif kind == "grouped":
        k, g = c, rng.choice([x for x in (2, 4, 8, 32) if c % x == 0])
    elif kind == "stem":
        c, k, side, (taps, stride) = 3, rng.choice((32, 64, 96)), 224, rng.choice(((3, 2), (7, 2), (11, 4)))
    elif kind == "patches":
        c, k, side, taps = 3, rng.choice((96, 384, 768, 1024)), 224, (stride := rng.choice((4, 14, 16, 32)))
    pad, points = 0 if kind == "patches" else taps // 2, n * side**rank
    flops = 2 * points / stride**rank * k * c / g * taps**rank
    if points * max(c, k / stride**rank) > MOST_ELEMENTS / 4 or not 1e7 < flops < MOST_FLOPS / 8:
        return None
    flags = f"-n {n} -c {c} -H {side} -W {side} -k {k} -y {taps} -x {taps} -p {pad} -q {pad} -u {stride} -v {stride}"
    if rank == 3:
        flags += f" --spatial_dim 3 --in_d {side} --fil_d {taps} --pad_d {pad} --conv_stride_d {stride}"
    layout = rng.choice(("NHWC", "NCHW") if rank == 2 else ("NDHWC", "NCDHW"))
    layouts = " ".join(f"--{tensor}_layout {layout}" for tensor in ("in", "fil", "out"))
    command = rng.choice(("convfp16", "convfp16", "convbfp16", "convbfp16", "conv"))
    return f"MIOpenDriver {command} {flags} {layouts} -g {g} -F {rng.choice((1, 2, 4))}  # {kind}"


def distinct(draw: Callable[[random.Random], T | None], seed: int, count: int) -> list[T]:
    rng, found = random.Random(seed), dict[T, None]()
    while len(found) < count:
        if drawn := draw(rng):
            found[drawn] = None
    return list(found)


def main(folder: Path, seed: int, matmuls: int = 500, convolutions: int = 150) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "matmuls.kgen").write_text(spec_of(distinct(matmul, seed, matmuls)))
    (folder / "convolutions.txt").write_text("".join(f"{x}\n" for x in distinct(convolution, seed, convolutions)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
