"""A Llama on the kernels of specs/llm: prefill, batched decoding from a paged cache, and sampling.

    python examples/llama.py llama-3-8b --bits 4             # random weights of that shape
    python examples/llama.py FOLDER --prompt "Once upon a"   # a Hugging Face folder; needs safetensors and tokenizers

PyTorch only holds the tensors, counts positions and draws random numbers. With no GPU, the emulator runs the kernels.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from torch import Tensor

import kgen

KERNELS = kgen.load(Path(__file__).resolve().parents[1] / "specs/llm")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGE, GROUP = 16, 128  # the slots of a page; the most 4-bit weights that share a scale
Weights = Callable[[str, tuple[int, ...]], Tensor]  # by a checkpoint's name, and the shape


@dataclass(frozen=True)
class Config:
    """Under the names of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool = False
    rms_norm_eps: float = 1e-5
    rope_theta: float = 500000
    rope_scaling: dict | None = None


SHAPES = {
    "tiny": Config(96, 64, 128, 2, 4, 2, 16),
    "llama-3.2-1b": Config(128256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True),
    "llama-3-8b": Config(128256, 4096, 14336, 32, 32, 8, 128),
}


def random_weights(name: str, shape: tuple[int, ...]) -> Tensor:
    noise = torch.randn(shape, device=DEVICE)
    return 1 + noise / 4 if len(shape) == 1 else noise * shape[1] ** -0.5


def checkpoint(folder: Path) -> tuple[Config, Weights]:
    from safetensors import safe_open

    said = {key: x for key, x in json.loads((folder / "config.json").read_text()).items() if x is not None}
    rope = said.get("rope_parameters") or said.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    plain = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    for key, value in (plain | {"quantization_config": None}).items():
        if said.get(key, value) != value:
            sys.exit(f"{folder}: this example takes only {key}={value}, not {said[key]}")
    if kind not in ("default", "llama3"):
        sys.exit(f"{folder}: this example does not scale rotary positions by {kind}")
    heads = said["num_attention_heads"]
    implied = {"num_key_value_heads": heads, "head_dim": said["hidden_size"] // heads, "rope_theta": 10000}
    said = implied | {"rms_norm_eps": 1e-6} | said | rope | {"rope_scaling": rope if kind == "llama3" else None}
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]

    def weights(name: str, shape: tuple[int, ...]) -> Tensor:
        found = [file.get_tensor(name) for file in files if name in file.keys()]  # noqa: SIM118
        if not found or found[0].shape != shape:
            sys.exit(f"{folder}: no .safetensors file has a {name} of shape {shape}")
        return found[0]

    return Config(**{x.name: said[x.name] for x in fields(Config) if x.name in said}), weights


def rotations(config: Config, positions: int) -> tuple[Tensor, Tensor]:
    """The cosines and sines of specs/llm/decoder.kgen."""
    rates = config.rope_theta ** -(torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim)
    if scaling := config.rope_scaling:  # Llama 3.1 slows the channels that turned few times within its first context
        turns = rates * scaling["original_max_position_embeddings"] / math.tau
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        rates = torch.lerp(rates / scaling["factor"], rates, ((turns - low) / (high - low)).clamp(0, 1))
    angles = torch.outer(torch.arange(positions), torch.cat([-rates, rates]))
    return angles.cos().float().to(DEVICE), angles.sin().float().to(DEVICE)


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounded to the nearest of 15 levels: words of eight nibbles, and the scales."""
    groups = weight.float().unflatten(1, (-1, math.gcd(GROUP, weight.shape[1])))
    scales = (groups.abs().amax(2) / 7).clamp(min=1e-30).bfloat16()
    nibbles = ((groups / scales[..., None]).round() + 8).flatten(1).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32), scales


class Llama:
    def __init__(self, config: Config, weights: Weights, bits: int, batch: int, positions: int) -> None:
        def read(name: str, *shape: int) -> Tensor:
            return weights(f"{name}.weight", shape).to(DEVICE, torch.bfloat16, copy=True)

        def packed(*matrices: Tensor) -> list[Tensor]:
            return [part for matrix in matrices for part in (quantised(matrix) if bits == 4 else [matrix])]

        def layer(at: str) -> dict[str, list[Tensor]]:
            qkv = [read(f"{at}.self_attn.{name}_proj", count * d, c) for name, count in (("q", h), ("k", g), ("v", g))]
            mlp = [read(f"{at}.mlp.{name}_proj", f, c) for name in ("gate", "up")]
            return {
                "gains": [read(f"{at}.{name}_layernorm", c) for name in ("input", "post_attention")],
                "qkv": packed(torch.cat(qkv)),
                "out": packed(read(f"{at}.self_attn.o_proj", c, h * d)),
                "mlp": packed(*mlp, read(f"{at}.mlp.down_proj", c, f)),
            }

        c, f, words = config.hidden_size, config.intermediate_size, config.vocab_size
        h, g, d = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.config, self.embedding, self.gain = config, read("model.embed_tokens", words, c), read("model.norm", c)
        self.head = self.embedding if config.tie_word_embeddings else read("lm_head", words, c)
        self.layers = [layer(f"model.layers.{number}") for number in range(config.num_hidden_layers)]
        self.linear = KERNELS["compressed_tensors" if bits == 4 else "linear_bf16"]
        self.mlp = KERNELS["gated_mlp_int4" if bits == 4 else "gated_mlp"]
        pages = batch * math.ceil(positions / PAGE)
        # A server hands pages out as sequences grow, so they come in any order.
        self.table = torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(batch, -1)
        self.caches = [self.head.new_empty(2, pages, PAGE, g, d) for _ in self.layers]
        self.zeros = self.head.new_zeros(max(batch, positions), c)
        self.rotations = rotations(config, positions)

    def weight_bytes(self) -> int:
        """What a step reads, however few its tokens."""
        return self.head.nbytes + sum(x.nbytes for layer in self.layers for some in layer.values() for x in some)

    def logits(self, ids: Tensor, table: Tensor, length: Tensor) -> Tensor:
        """Of the token that follows each row of `ids`. The lengths count those rows, which join the cache."""
        config, norm, places = self.config, KERNELS["add_rms_norm"], (*self.rotations, table, length)
        h, g, eps = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
        x, stream = KERNELS["embedding"](self.embedding, ids.flatten()), self.zeros[: ids.numel()]
        for layer, cache in zip(self.layers, self.caches, strict=True):
            stream, x = norm(x, stream, layer["gains"][0], eps=eps)
            qkv = self.linear(x, *layer["qkv"]).view(*ids.shape, h + 2 * g, -1)
            KERNELS["rope_append"](qkv[:, :, h:].unflatten(2, (2, g)), *places, cache=cache.flatten(1, 2))
            x = KERNELS["rope_attention"](qkv[:, :, :h], *cache, *places).view(ids.numel(), -1)
            stream, x = norm(self.linear(x, *layer["out"]), stream, layer["gains"][1], eps=eps)
            x = self.mlp(x, *layer["mlp"])
        last = (rows.view(*ids.shape, -1)[:, -1] for rows in (x, stream))
        return KERNELS["linear_f32"](norm(*last, self.gain, eps=eps)[1], self.head)

    def prefill(self, prompts: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The logits and the lengths. It takes one sequence at a time, so that none is padded."""
        length = torch.tensor([len(prompt) for prompt in prompts], dtype=torch.int32, device=DEVICE)
        rows = zip(prompts, self.table, length, strict=True)
        return torch.cat([self.logits(*(x[None] for x in row)) for row in rows]), length


def sample(logits: Tensor, temperature: float, top: int) -> Tensor:
    kept = min(top, logits.shape[1]) if temperature else 1
    likeliest = KERNELS["top_tokens"](logits, temperature=temperature or 1, r=kept)
    return KERNELS["draw_token"](*likeliest, torch.rand(len(logits), device=DEVICE))


def replayable(step: Callable[[], object]) -> Callable[[], object]:
    """Runs it once, which compiles. On a GPU, later runs replay a CUDA graph."""
    step()
    if DEVICE == "cpu":
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def seconds(run: Callable[[], object], count: int) -> float:
    """For one of so many runs."""
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(count):
        run()
    wait()
    return (time.perf_counter() - started) / count


def generate(model: Llama, prompts: list[Tensor], count: int, temperature: float, top: int) -> tuple[Tensor, float]:
    """At least three new tokens for each prompt, and the seconds that a step took."""
    logits, length = model.prefill(prompts)
    token = sample(logits, temperature, top)
    tokens = [token.clone()]

    def advance() -> None:
        token.copy_(sample(model.logits(token[:, None], model.table, length.add_(1)), temperature, top))

    step = replayable(advance)
    tokens.append(token.clone())
    step_s = seconds(lambda: (step(), tokens.append(token.clone())), count - 2)
    return torch.stack(tokens, 1), step_s


def copy_rate() -> float:
    """The bytes that PyTorch reads and writes in a second. It negates, since a graph's own copy is far slower."""
    source, target = torch.randn(2, 1 << (28 if DEVICE == "cuda" else 22), device=DEVICE)
    return 2 * source.nbytes / seconds(replayable(lambda: torch.neg(source, out=target)), 20)


def arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a Hugging Face folder, or one of {', '.join(SHAPES)}")
    parser.add_argument("--bits", type=int, choices=(16, 4), default=16, help="of the layers' weights")
    parser.add_argument("--prompt", action="append", help="text for a folder's tokenizer; several make a batch")
    parser.add_argument("--batch", type=int, default=1, help="copies of the prompts")
    parser.add_argument("--length", type=int, default=512, help="of a prompt of random tokens, if none is given")
    parser.add_argument("--tokens", type=int, default=128, help="to generate for each prompt")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--top", type=int, default=64, help="how many of the likeliest tokens are drawn from")
    args = parser.parse_args(words)
    for name, least in {"batch": 1, "length": 1, "tokens": 3, "temperature": 0, "top": 1}.items():
        if not getattr(args, name) >= least:
            parser.error(f"--{name} must be at least {least}")
    if args.model not in SHAPES and not Path(args.model, "config.json").is_file():
        parser.error(f"{args.model} is neither a folder with a config.json nor one of {', '.join(SHAPES)}")
    if args.prompt and not (all(args.prompt) and Path(args.model, "tokenizer.json").is_file()):
        parser.error("--prompt needs some text, and a folder with a tokenizer.json")
    return args


def main(words: list[str] | None = None) -> None:
    args = arguments(words)
    torch.manual_seed(0)
    config, weights = (SHAPES[args.model], random_weights) if args.model in SHAPES else checkpoint(Path(args.model))
    ids = torch.randint(config.vocab_size, (1, args.length)).tolist()
    if args.prompt:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(args.model, "tokenizer.json")))
        ids = [tokenizer.encode(text).ids for text in args.prompt]
    prompts = [torch.tensor(row, dtype=torch.int32, device=DEVICE) for row in ids * args.batch]
    model = Llama(config, weights, args.bits, len(prompts), max(map(len, prompts)) + args.tokens)
    tokens, step_s = generate(model, prompts, args.tokens, args.temperature, args.top)
    for text, row in zip((args.prompt or []) * args.batch, tokens.tolist(), strict=False):
        print(repr(text), "->", repr(tokenizer.decode(row, skip_special_tokens=False)))
    prefill_s = seconds(lambda: model.prefill(prompts), 1)
    rate, copied = model.weight_bytes() / step_s, copy_rate()
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else "the emulator"
    print(f"{place}: batch {len(prompts)}, {args.bits}-bit weights, {model.weight_bytes() / 1e9:.3g} GB a step")
    print(f"prefill   {sum(map(len, prompts)) / prefill_s:10.1f} tokens/s")
    print(f"decoding  {len(prompts) / step_s:10.1f} tokens/s")
    print(f"weights   {rate / 1e9:10.4g} GB/s, {rate / copied:.2f} of a copy's {copied / 1e9:.4g} GB/s")


if __name__ == "__main__":
    main()
