"""Times whole models in bf16 under `torch.compile`, by kgen and by Inductor, all in CUDA graphs.

    python benchmarks/whole_models.py [MODEL ...] > models.tsv

It needs a GPU, `transformers` and `timm`. Weights are random. An error is the norm of the difference from eager f32,
over that result's norm. A compile's time is cold only if the caches were empty.
"""

import copy
import statistics
import sys
import time

import torch

from kgen.backend.entry import compile_graph

ROWS = [
    ("bert-base", 1),
    ("bert-base", 32),
    ("convnext_tiny", 64),
    ("gpt2", 8),
    ("mobilenetv2_100", 64),
    ("resnet50", 1),
    ("resnet50", 64),
    ("vit_base_patch16_224", 64),
    ("llama-1b", 8),
    ("llama-1b", 1),
]
# These were written down before any had been tried, to show what a model that kgen was not made for can expect.
OTHER_TRANSFORMERS = "roberta deberta-v2 modernbert t5 bart gpt_neox qwen3 gemma2 mixtral mamba whisper wav2vec2 clip"
OTHER_TIMM = """efficientnet_b0 regnety_002 densenet121 inception_v3 swin_tiny_patch4_window7_224 mixer_s16_224
maxvit_tiny_rw_224"""
SIDES = {
    "eager": lambda model: model,
    "inductor": lambda model: torch.compile(model, dynamic=False),
    "autotuned": lambda model: torch.compile(model, dynamic=False, mode="max-autotune-no-cudagraphs"),
    "kgen": lambda model: torch.compile(model, dynamic=False, backend=compile_graph),
}
ROUNDS, REPLAYS = 9, 10


def text_model(name):
    """With the length of its sequences."""
    import transformers

    if name == "bert-base":
        return transformers.BertModel(transformers.BertConfig()), 384
    if name == "gpt2":
        return transformers.GPT2Model(transformers.GPT2Config(use_cache=False)), 1024
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    return transformers.LlamaModel(config), 512


def model_and_input(name, batch):
    if name in ("bert-base", "gpt2", "llama-1b"):
        model, length = text_model(name)
        return model, torch.randint(model.config.vocab_size, (batch, length))
    import timm

    image = torch.randn(batch, 3, 224, 224).to(torch.bfloat16, memory_format=torch.channels_last)
    return timm.create_model(name).to(memory_format=torch.channels_last), image


def result(model, x):
    found = model(x)
    return found if isinstance(found, torch.Tensor) else found[0]


def captured(model, x):
    """The graph, its result, and the seconds that the first call took."""
    started = time.perf_counter()
    result(model, x)
    torch.cuda.synchronize()
    first_s = time.perf_counter() - started
    result(model, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = result(model, x)
    graph.replay()
    return graph, found, first_s


def replay_us(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / REPLAYS


@torch.no_grad()
def measure(name, batch):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = model_and_input(name, batch)
    model = model.eval().bfloat16()
    expected = result(copy.deepcopy(model).float(), x.float() if x.is_floating_point() else x)
    torch.compiler.reset()
    sides = {side: captured(make(model), x) for side, make in SIDES.items()}
    # The sides take turns, so that a change in the GPU's clock reaches them all.
    rounds = [{side: replay_us(graph) for side, (graph, _, _) in sides.items()} for _ in range(ROUNDS)]
    row = {f"{side}_us": statistics.median(times[side] for times in rounds) for side in sides}
    row["ratio"] = min(row["inductor_us"], row["autotuned_us"]) / row["kgen_us"]
    row |= {
        f"{side}_error": ((sides[side][1] - expected).norm() / expected.norm()).item() for side in ("eager", "kgen")
    }
    return row | {f"{side}_compile_s": sides[side][2] for side in ("inductor", "kgen")}


def main(names):
    if unknown := set(names) - {name for name, _ in ROWS}:
        sys.exit(f"unknown model {min(unknown)}; there are {', '.join(dict(ROWS))}")
    torch.backends.cudnn.allow_tf32 = False
    ratios = []
    for name, batch in ROWS:
        if name in names or not names:
            row = measure(name, batch)
            if not ratios:
                print("model", "batch", *row, sep="\t")
            print(name, batch, *(f"{value:.5g}" for value in row.values()), sep="\t", flush=True)
            ratios.append(row["ratio"])
    print(f"# {torch.cuda.get_device_name()}; geometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
