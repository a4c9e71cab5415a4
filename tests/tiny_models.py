"""Models that are small enough for the emulator."""

import torch
from torch import nn
from torch.nn import functional as F


class Encoder(nn.Module):
    """A layer of BERT: one packed projection, a mask of padding, LayerNorm and GELU."""

    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, x, keep=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, None if keep is None else keep[:, None, None])
        x = self.norms[0](x + self.out(mixed.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.mlp(x))


class Decoder(nn.Module):
    """A Llama of one layer: grouped queries, rotary positions, RMSNorm and a gated MLP."""

    def __init__(self, words=24, width=32, head=8):
        super().__init__()
        self.head, self.embed, self.norm = head, nn.Embedding(words, width), nn.RMSNorm(width, 1e-6)
        sizes = {"q": width, "k": width // 2, "v": width // 2, "o": width, "gate": width, "up": width, "down": width}
        self.linear = nn.ModuleDict({name: nn.Linear(width, size, bias=False) for name, size in sizes.items()})

    def rotated(self, x):
        rates = 100.0 ** -(torch.arange(0, self.head, 2, device=x.device) / self.head)
        angle = (torch.arange(x.shape[2], device=x.device)[:, None] * rates).repeat(1, 2)
        low, high = x.chunk(2, -1)
        return x * angle.cos().to(x.dtype) + torch.cat((-high, low), -1) * angle.sin().to(x.dtype)

    def forward(self, ids):
        x, linear = self.embed(ids), self.linear
        normal = self.norm(x)
        q, k, v = (linear[name](normal).unflatten(-1, (-1, self.head)).transpose(1, 2) for name in "qkv")
        mixed = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + linear["o"](mixed.transpose(1, 2).flatten(2))
        x = x + linear["down"](F.silu(linear["gate"](x)) * linear["up"](x))
        return x @ self.embed.weight.T


class ResNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=2, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5))

    def forward(self, image):
        x = self.stem(image)
        return self.head(F.relu(x + self.block(x)))
