"""Times whole models in bf16 under `torch.compile`, by kgen and by Inductor, all in CUDA graphs.

It needs a GPU, `transformers` and `timm`. Weights are random. An error is the norm of the difference from eager f32,
over that result's norm. A compile's time is cold only if the caches were empty.
"""

import argparse
import functools
import logging
import logging.handlers
import re
import sys

import torch
from racing import captured, error, print_table, race_all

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
# Those of `timm` have the arguments of a tiny version, and the width of its image.
OTHER_TRANSFORMERS = "roberta deberta-v2 modernbert t5 bart gpt_neox qwen3 gemma2 mixtral mamba whisper wav2vec2 clip"
OTHER_TIMM = {
    "efficientnet_b0": ({}, 64),
    "regnety_002": ({}, 64),
    "densenet121": ({"growth_rate": 8, "block_config": (2, 2, 2, 2)}, 64),
    "inception_v3": ({}, 75),
    "swin_tiny_patch4_window7_224": ({"img_size": 112, "embed_dim": 24, "depths": (2, 2), "num_heads": (3, 6)}, 112),
    "mixer_s16_224": ({"img_size": 48}, 48),
    "maxvit_tiny_rw_224": ({"img_size": 64, "embed_dim": (32, 32, 64, 64), "depths": (1, 1, 1, 1)}, 64),
}
OTHERS = [*((name, 8) for name in OTHER_TRANSFORMERS.split()), *((name, 64) for name in OTHER_TIMM)]
# Each replaces a setting of a configuration that has it. With the default depths, some models would fit no GPU.
SHALLOW = dict.fromkeys(
    ["num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 4
)
SHORT = {"clip": 64, "mamba": 32}  # tokens: CLIP takes no more, and Mamba is traced token by token
TINY = {
    **dict.fromkeys([*SHALLOW, "num_key_value_heads", "num_conv_pos_embedding_groups", "time_step_rank"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["hidden_size", "d_model", "image_size"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 128),
    **dict.fromkeys(["head_dim", "d_kv", "projection_dim", "max_source_positions"], 16),
    **dict.fromkeys(["sliding_window", "local_attention", "num_conv_pos_embeddings"], 8),
    "conv_dim": (16,) * 7,
}
SIDES = {
    "eager": lambda model: model,
    "inductor": lambda model: torch.compile(model, dynamic=False),
    "autotuned": lambda model: torch.compile(model, dynamic=False, mode="max-autotune-no-cudagraphs"),
    "kgen": lambda model: torch.compile(model, dynamic=False, backend=compile_graph),
}
PEERS = ("inductor", "autotuned")
TRAINING = "gpt2-training"  # the forward and backward pass, with its loss and no dropout
LOG = logging.handlers.BufferingHandler(capacity=1 << 20)


def text_model(name):
    """With the length of its sequences."""
    import transformers

    if name == "bert-base":
        return transformers.BertModel(transformers.BertConfig()), 384
    if name == "gpt2":
        return transformers.GPT2Model(transformers.GPT2Config(use_cache=False)), 1024
    if name == TRAINING:
        config = transformers.GPT2Config(use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        return transformers.GPT2LMHeadModel(config), 1024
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


def other_transformer(name, batch, is_tiny):
    import transformers

    def configured(config, **more):
        settings = {key: x for key, x in (TINY if is_tiny else SHALLOW).items() if config.to_dict().get(key)}
        return type(config)(**settings, **more)

    config, length = transformers.AutoConfig.for_model(name), 12 if is_tiny else SHORT.get(name, 384)
    parts = {part: configured(getattr(config, part)).to_dict() for part in config.sub_configs}
    config = configured(config, **parts, use_cache=False)
    ids = torch.randint(3, config.get_text_config().vocab_size, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long()}
    if name == "whisper":
        inputs = {"input_features": torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "wav2vec2":
        inputs = {"input_values": torch.randn(batch, 320 * length)}
    elif name == "clip":
        inputs["pixel_values"] = torch.randn(batch, 3, *[config.vision_config.image_size] * 2)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, : length // 2]
    return transformers.AutoModel.from_config(config), inputs


def model_and_inputs(name, batch, is_tiny=False):
    if name in ("bert-base", "gpt2", TRAINING, "llama-1b"):
        model, length = text_model(name)
        ids = torch.randint(model.config.vocab_size, (batch, length))
        return model, {"input_ids": ids} | ({"labels": ids} if name == TRAINING else {})
    if name in OTHER_TRANSFORMERS.split():
        return other_transformer(name, batch, is_tiny)
    import timm

    settings, width = OTHER_TIMM[name] if is_tiny else ({}, 224)
    image = torch.randn(batch, 3, width, width).to(memory_format=torch.channels_last)
    return timm.create_model(name, **settings).to(memory_format=torch.channels_last), {"x": image}


@torch.no_grad()
def liven(model, inputs):
    """A weight that starts as 0 would hide all that comes before it, and so would a BatchNorm that has seen no data."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0 if parameter.any() else 0.1)
    if "x" in inputs:
        torch.optim.swa_utils.update_bn([torch.randn(32, *inputs["x"].shape[1:])], model)


def with_floats(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def result(model, inputs):
    found = model(**inputs)
    return found if isinstance(found, torch.Tensor) else found[0]


def coverage():
    """What the back end has logged since the last call."""
    lines = [record.getMessage() for record in LOG.buffer]
    LOG.flush()
    counts = [tuple(map(int, re.findall(r"\d+", line)[:2])) for line in lines]
    ours, total = map(sum, zip(*counts, strict=True))
    names = "; ".join(filter(None, (line.partition("PyTorch runs ")[2] for line in lines)))
    return {"graphs": len(lines), "operators": total, "fell_back": total - ours, "which": names}


def begin():
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    logging.getLogger("kgen").addHandler(LOG)
    logging.getLogger("kgen").setLevel(logging.INFO)


def foreign_kernels(graph):
    """Those in a replay that are not kgen's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
        graph.replay()
        torch.cuda.synchronize()
    names = {event.name[:60] for event in trace.events() if event.device_type.name == "CUDA"}
    return "; ".join(sorted(name for name in names if not name.startswith("kgen_")))


def inferred(model, compiled, inputs):
    with torch.no_grad():
        return result(compiled, inputs)


def trained(model, compiled, inputs):
    """The gradient of the first weights, which all the others' lead to."""
    return torch.autograd.grad(result(compiled, inputs), list(model.parameters()))[0]


def prepare(sides, alone, name, batch):
    begin()
    with torch.device("cuda"):
        model, inputs = model_and_inputs(name, batch)
        liven(model, inputs)
    step = trained if name == TRAINING else inferred
    model, inputs = model.train(name == TRAINING).bfloat16(), with_floats(inputs, torch.bfloat16)
    expected = step(model.float(), model, with_floats(inputs, torch.float32))
    model.bfloat16()  # which gives back the same bits
    torch.backends.cudnn.benchmark = True
    with alone:  # cuDNN times its plans at the first call
        step(model, model, inputs)
        torch.cuda.synchronize()
    found = {side: captured(functools.partial(step, model, SIDES[side](model), inputs)) for side in sides}
    facts = {f"{side}_error": error(found[side][1], expected) for side in ("eager", "kgen")}
    facts |= {f"{side}_compile_s": found[side][2] for side in sides if side != "eager"}
    facts |= coverage() | {"foreign_kernels": foreign_kernels(found["kgen"][0])}
    return {side: graph for side, (graph, _, _) in found.items()}, facts, (model, inputs, found)


@torch.no_grad()
def check(name, batch):
    begin()
    model, inputs = model_and_inputs(name, batch, is_tiny=True)
    liven(model, inputs)
    if name == "mixtral":  # in any other type, `transformers` compiles its experts as an operator of its own
        model = model.bfloat16()
    expected = result(model.eval(), inputs)
    return {"kgen_error": error(result(SIDES["kgen"](model), inputs), expected)} | coverage()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names, or `others` for the 20 other architectures")
    parser.add_argument("--jobs", type=int, default=5, help="the models that are compiled side by side")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="Inductor's two modes")
    parser.add_argument(
        "--tiny", action="store_true", help="with no GPU: check small versions of the others, in f32 (Mixtral in bf16)"
    )
    args = parser.parse_args()
    names, known = set(args.models), [(name, 2) for name, _ in OTHERS] if args.tiny else [*ROWS, (TRAINING, 8), *OTHERS]
    if "others" in names or not names:
        names = names - {"others"} | set(dict(OTHERS if names or args.tiny else ROWS))
    if unknown := names - set(dict(known)):
        parser.error(f"unknown model {min(unknown)}; there are {', '.join(dict(known))}")
    jobs, sides = [row for row in known if row[0] in names], ("eager", "kgen", *args.peers)
    raced = race_all(functools.partial(prepare, sides), jobs, args.jobs)
    rows = print_table(((job, check(*job)) for job in jobs) if args.tiny else raced)
    print(f"# {sum(row['fell_back'] for row in rows)} of {sum(row['operators'] for row in rows)} operators fell back")
    sys.exit(len(rows) < len(jobs))


if __name__ == "__main__":
    main()
