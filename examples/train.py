"""Trains a small GPT twice from one start: on kgen's kernels, and on PyTorch's. It fails if their losses part.

On a GPU it takes 200 steps. With none it takes a few, of a tiny model, on the emulator.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional as F

import kgen

TOLERANCE = 0.03  # of PyTorch's loss; the two round to bf16 at different places


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    words: int
    heads: int
    head: int
    layers: int
    steps: int
    rate: float


SMALL = Shape(batch=16, length=256, words=512, heads=4, head=64, layers=4, steps=200, rate=1e-3)
TINY = Shape(batch=2, length=16, words=16, heads=2, head=8, layers=1, steps=8, rate=1e-2)


def attention(q, k, v, w, skip):
    o = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    return F.linear(o.transpose(1, 2).flatten(2), w.flatten(1)) + skip


PYTORCH = {
    "embed": lambda ids, table, places: F.embedding(ids, table) + places,
    "norm": lambda x, gain: F.layer_norm(x, gain.shape, gain),
    "project": lambda x, w: F.linear(x, w.flatten(0, 1)).unflatten(2, w.shape[:2]),
    "attention": attention,
    "mlp": lambda x, up, down, skip: F.linear(F.gelu(F.linear(x, up), approximate="tanh"), down) + skip,
    "loss": lambda x, w, label: F.cross_entropy(F.linear(x, w).flatten(0, 1).float(), label.flatten().long()),
}


def initial_weights(shape, device):
    width, heads = shape.heads * shape.head, (shape.heads, shape.head)
    shapes = {"table": (shape.words, width), "places": (shape.length, width), "last": (width,)}
    layer = {"first": (width,), **dict.fromkeys("qkv", (*heads, width)), "out": (width, *heads)}
    layer |= {"second": (width,), "up": (4 * width, width), "down": (width, 4 * width)}
    shapes |= {(n, name): size for n in range(shape.layers) for name, size in layer.items()}
    torch.manual_seed(0)
    weights = {name: torch.ones(size) if len(size) == 1 else 0.02 * torch.randn(size) for name, size in shapes.items()}
    return {name: weight.to(device).requires_grad_() for name, weight in weights.items()}


def loss_of(kernels, shape, w, ids, labels):
    x = kernels["embed"](ids, w["table"], w["places"])
    for n in range(shape.layers):
        normed = kernels["norm"](x, w[n, "first"])
        x = kernels["attention"](*(kernels["project"](normed, w[n, name]) for name in "qkv"), w[n, "out"], x)
        x = kernels["mlp"](kernels["norm"](x, w[n, "second"]), w[n, "up"], w[n, "down"], x)
    return kernels["loss"](kernels["norm"](x, w["last"]), w["table"], labels)


def batches(shape, device):
    """Text in which each word is followed by one of two others, so the loss can fall from log(words) to log(2)."""
    random = torch.Generator().manual_seed(1)
    followers = torch.randint(shape.words, (shape.words, 2), generator=random)
    for _ in range(shape.steps):
        words = [torch.randint(shape.words, (shape.batch,), generator=random)]
        for choice in torch.randint(2, (shape.length, shape.batch), generator=random):
            words.append(followers[words[-1], choice])
        text = torch.stack(words, 1).to(device, torch.int32)
        yield text[:, :-1].contiguous(), text[:, 1:].contiguous()


def train(kernels, shape, device):
    """Gives each step's loss. The optimiser keeps the weights in f32."""
    weights = initial_weights(shape, device)
    optimiser = torch.optim.AdamW(weights.values(), lr=shape.rate)
    for ids, labels in batches(shape, device):
        loss = loss_of(kernels, shape, {name: weight.bfloat16() for name, weight in weights.items()}, ids, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    shape, device = (SMALL, "cuda") if torch.cuda.is_available() else (TINY, "cpu")
    kernels, worst = kgen.load(Path(__file__).with_suffix(".kgen")), 0.0
    print(f"on {torch.cuda.get_device_name() if device == 'cuda' else 'the emulator'}\nstep    kgen  PyTorch")
    losses = zip(train(kernels, shape, device), train(PYTORCH, shape, device), strict=True)
    for step, (ours, theirs) in enumerate(losses, 1):
        worst = max(worst, apart := abs(ours - theirs) / theirs)
        if step % max(1, shape.steps // 20) == 0:
            print(f"{step:4} {ours:7.4f} {theirs:8.4f}", flush=True)
        if not apart <= TOLERANCE:
            raise SystemExit(f"at step {step} the losses are {ours:.4f} and {theirs:.4f}")
    print(f"the losses differ by at most {worst:.2%}")


if __name__ == "__main__":
    main()
