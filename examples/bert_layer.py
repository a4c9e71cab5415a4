"""One encoder layer of BERT-large on kgen's kernels, checked against PyTorch and timed beside it in CUDA graphs."""

import copy
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import kgen

BATCH, TOKENS, FEATURES, HEADS, HIDDEN = 32, 384, 1024, 16, 4096
KERNELS = kgen.load(Path(__file__).with_suffix(".kgen"))
WHOLE = kgen.load(Path(__file__).resolve().parents[1] / "specs/llm/bert.kgen")["bert_layer"]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(FEATURES, 3 * FEATURES), nn.Linear(FEATURES, FEATURES)
        self.up, self.down = nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, FEATURES)
        self.norms = nn.ModuleList(nn.LayerNorm(FEATURES, eps=1e-12) for _ in range(2))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter, mean=0.5, std=0.5)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        x = self.norms[0](x + self.out(context.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.down(functional.gelu(self.up(x), approximate="tanh")))

    def with_kgen(self, x: Tensor, mask: Tensor) -> Tensor:
        linear, add_norm = KERNELS["linear"], KERNELS["add_norm"]
        heads = (3, HEADS, FEATURES // HEADS)
        q, k, v = KERNELS["project"](x, self.qkv.weight.view(*heads, FEATURES), self.qkv.bias.view(heads))
        context = KERNELS["attend"](q, k, v, mask)
        x = add_norm(linear(context, self.out.weight, self.out.bias), x, *self.norms[0].parameters())
        hidden = KERNELS["linear_gelu"](x, self.up.weight, self.up.bias)
        return add_norm(linear(hidden, self.down.weight, self.down.bias), x, *self.norms[1].parameters())

    def as_one_kernel(self, x: Tensor, mask: Tensor) -> Tensor:
        modules = (self.qkv, self.out, self.norms[0], self.up, self.down, self.norms[1])
        return WHOLE(x, mask, *(parameter for module in modules for parameter in module.parameters()), h=HEADS)


def captured(run: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    run()  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return graph, result


def replay_us(graph: torch.cuda.CUDAGraph, count: int = 5) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / count


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    layer = Layer().cuda().half()
    x = torch.randn(BATCH, TOKENS, FEATURES, device="cuda").half()
    lengths = torch.randint(TOKENS // 2, TOKENS + 1, (BATCH, 1))
    mask = torch.where(torch.arange(TOKENS) < lengths, 0.0, -torch.inf).cuda().half()
    exact = copy.deepcopy(layer).double()(x.double(), mask.double())
    compiled = torch.compile(layer, fullgraph=True)
    graphs = {
        "kgen": captured(lambda: layer.with_kgen(x, mask)),
        "kgen, as one kernel": captured(lambda: layer.as_one_kernel(x, mask)),
    }
    # Flash takes no mask. These are PyTorch's other two fused kernels.
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        graphs["eager"] = captured(lambda: layer(x, mask))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        graphs["eager, cuDNN first"] = captured(lambda: layer(x, mask))
        graphs["torch.compile"] = captured(lambda: compiled(x, mask))
    rounds = [[replay_us(graph) for graph, _ in graphs.values()] for _ in range(8)]
    errors = {name: float((result - exact).norm() / exact.norm()) for name, (_, result) in graphs.items()}
    print(f"{torch.cuda.get_device_name()}: batch {BATCH}, {TOKENS} tokens, f16; errors are against float64")
    for (name, error), times in zip(errors.items(), zip(*rounds[1:], strict=True), strict=True):
        print(f"{name:<24}{statistics.median(times):8.0f} us   error {error:.1e}")
    return 0 if max(errors["kgen"], errors["kgen, as one kernel"]) <= 1.5 * errors["eager"] else 1


if __name__ == "__main__":
    sys.exit(main())
