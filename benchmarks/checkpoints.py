"""Compares the answers of three trained models under the back end with eager PyTorch's, in f32.

It needs `transformers` and `timm`, and downloads the models from Hugging Face. With no GPU it runs on the emulator.
"""

import sys
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image
from racing import error, print_table
from whole_models import begin, coverage, result

from kgen.backend.entry import compile_graph

PICTURE = Path(__file__).parents[1] / "docs/report.png"
MOST_ERROR = 1e-4


def text_model(kind, name, text, place):
    """`place` picks the logits that are its answer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = kind.from_pretrained(name, use_cache=False)
    return model, dict(tokenizer(text, return_tensors="pt")), lambda logits: logits[0, place], tokenizer.decode


def classifier(name):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = transform(Image.open(PICTURE).convert("RGB"))[None]
    return model, {"x": image}, lambda logits: logits[0], timm.data.ImageNetInfo().index_to_description


MODELS = {
    "google-bert/bert-base-uncased": lambda name: text_model(
        transformers.AutoModelForMaskedLM, name, "The capital of France is [MASK].", -3
    ),
    "openai-community/gpt2": lambda name: text_model(transformers.AutoModelForCausalLM, name, "One, two, three,", -1),
    "timm/resnet18.a1_in1k": classifier,
}


@torch.no_grad()
def compare(name):
    begin()
    model, inputs, answer_in, describe = MODELS[name](name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = model.eval().to(device), {key: x.to(device) for key, x in inputs.items()}
    expected, found = (result(side, inputs) for side in (model, torch.compile(model, backend=compile_graph)))
    eager, ours = (answer_in(logits).topk(5).indices.tolist() for logits in (expected, found))
    return {"error": error(found, expected), "answer": describe(ours[0]), "same_five": ours == eager} | coverage()


if __name__ == "__main__":
    rows = print_table(((name,), compare(name)) for name in MODELS)
    sys.exit(not all(row["same_five"] and row["error"] < MOST_ERROR for row in rows))
