"""Times the forward and backward pass of single layers, in bf16: kgen's kernels under autograd, and `torch.compile`.

    python benchmarks/training.py [LAYER ...] > training.tsv

It needs a GPU. An error is the worst gradient's difference from eager mode's, over that one's norm.
"""

import sys

import torch
from racing import captured, error, print_table, race_all
from torch.nn import functional as F

import kgen

KERNELS = kgen.loads("""
kernel linear_gelu {
  x: bf16[m, k]
  w: bf16[n, k]
  bias: bf16[n]
  out y: bf16[m, n] = gelu_erf(matmul(x, w) + bias)
}
kernel mlp {
  x: bf16[t, c]
  gate: bf16[f, c]
  up: bf16[f, c]
  down: bf16[o, f]
  let h = bf16(silu(matmul(x, gate over c)) * matmul(x, up over c))
  out y: bf16[t, o] = matmul(h, down over f)
}
kernel rms_norm {
  x: bf16[t, c]
  gain: bf16[c]
  out y: bf16[t, c] = x * rsqrt(mean(x * x over c) + 1e-5) * gain
}
kernel layer_norm {
  x: bf16[t, c]
  gain: bf16[c]
  bias: bf16[c]
  out y: bf16[t, c] = (x - mean(x over c)) * rsqrt(var(x over c) + 1e-5) * gain + bias
}
kernel loss {
  x: bf16[t, c]
  w: bf16[v, c]
  label: s64[t]
  let z = matmul(x, w over c)
  out y: f32[t] = logsumexp(z over v) - z[v=label]
}
kernel grouped {
  x: bf16[t, k]
  w: bf16[e, n, k]
  ends: s32[e]
  out y: bf16[t, n] = matmul(x, w[e=segment(ends over e to t)] over k)
}
kernel convolution {
  x: bf16[n, h, w, c]
  f: bf16[k, r, s, c]
  out y: bf16[n, p, q, k] = conv(x, f)
  default stride=1, pad=1
}
""")
# Each layer in PyTorch, and the shapes of its operands that get gradients.
LAYERS = {
    "linear_gelu": (lambda x, w, bias: F.gelu(F.linear(x, w, bias)), [(12288, 1024), (4096, 1024), (4096,)]),
    "mlp": (
        lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
        [(4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)],
    ),
    "rms_norm": (lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5), [(16384, 4096), (4096,)]),
    "layer_norm": (lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias), [(12288, 1024), (1024,), (1024,)]),
    "loss": (
        lambda x, w, label: F.cross_entropy(F.linear(x, w).float(), label, reduction="none"),
        [(8192, 768), (50304, 768)],
    ),
    "grouped": (lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), [(32768, 2048), (128, 1536, 2048)]),
    "convolution": (
        lambda x, f: F.conv2d(x.permute(0, 3, 1, 2), f.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1),
        [(128, 28, 28, 128), (128, 3, 3, 128)],
    ),
}


def positions(name, rows, choices):
    drawn = torch.randint(choices, (rows,), device="cuda")
    return {"loss": [drawn], "grouped": [drawn.bincount(minlength=choices).cumsum(0).int()]}.get(name, [])


def prepare(alone, name):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    function, shapes = LAYERS[name]
    scales = [1, *(shape[-1] ** -0.5 if shape[1:] else 1 for shape in shapes[1:])]
    values = [(torch.randn(shape, device="cuda") * x).bfloat16() for shape, x in zip(shapes, scales, strict=True)]
    others = positions(name, shapes[0][0], shapes[1][0])

    def step(layer):
        leaves = [x.detach().requires_grad_() for x in values]
        return torch.autograd.grad(layer(*leaves, *others), leaves, given)

    with alone:  # cuDNN times its plans at the first call
        given = torch.randn_like(function(*values, *others))
        step(function)
        torch.cuda.synchronize()
    layers = {"eager": function, "compiled": torch.compile(function, dynamic=False), "kgen": KERNELS[name]}
    sides = {side: captured(lambda layer=layer: step(layer)) for side, layer in layers.items()}
    worst = max(map(error, sides["kgen"][1], sides["eager"][1]))
    return {side: found[0] for side, found in sides.items()}, {"error": worst}, (sides, values, others, given)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(LAYERS):
        sys.exit(f"unknown layer {min(unknown)}; there are {', '.join(LAYERS)}")
    jobs = [(name,) for name in sys.argv[1:] or LAYERS]
    sys.exit(len(print_table(race_all(prepare, jobs, len(jobs)))) < len(jobs))
