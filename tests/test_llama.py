"""examples/llama.py, beside a Llama in plain PyTorch."""

import dataclasses
import functools
import runpy

import pytest
from support import ROOT

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=PLACES)
def llama(request):
    """The example's own globals, on that device."""
    names = runpy.run_path(str(ROOT / "examples/llama.py"))["main"].__globals__
    names["DEVICE"] = request.param
    return names


@functools.cache
def weight(name, shape):
    """Four bits hold it exactly, since every group has a 7."""
    draw = torch.Generator().manual_seed(sum(at * letter for at, letter in enumerate(name.encode())))
    levels = torch.randint(-7, 8, shape, generator=draw)
    levels[..., ::32] = 7
    return 1 + levels / 16 if len(shape) == 1 else levels / 2 ** torch.randint(5, 7, (shape[0], 1), generator=draw)


def reference(config, ids):
    """The logits after each token."""
    c, d, f = config.hidden_size, config.head_dim, config.intermediate_size
    angles = torch.arange(len(ids))[:, None] * config.rope_theta ** -(torch.arange(0, d, 2) / d)

    def linear(x, name, size):
        return x @ weight(f"{name}.weight", (size, x.shape[-1])).T

    def norm(x, name):
        return F.rms_norm(x, (c,), weight(f"{name}.weight", (c,)), config.rms_norm_eps)

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    x = weight("model.embed_tokens.weight", (config.vocab_size, c))[ids]
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
    for at in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
        y = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            linear(y, f"{at}.self_attn.{a}_proj", n * d).view(-1, n, d).transpose(0, 1) for a, n in heads.items()
        )
        y = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(y.transpose(0, 1).flatten(1), f"{at}.self_attn.o_proj", c)
        y = norm(x, f"{at}.post_attention_layernorm")
        y = F.silu(linear(y, f"{at}.mlp.gate_proj", f)) * linear(y, f"{at}.mlp.up_proj", f)
        x = x + linear(y, f"{at}.mlp.down_proj", c)
    return linear(norm(x, "model.norm"), "lm_head", config.vocab_size)


@pytest.mark.parametrize("bits", [16, 4])
def test_prefill_and_decoding_give_the_references_logits(llama, bits, monkeypatch):
    torch.manual_seed(0)
    config, seen, sample = dataclasses.replace(llama["SHAPES"]["tiny"], rope_theta=100), [], llama["sample"]
    model = llama["Llama"](config, weight, bits, batch=2, positions=20)
    for cache in model.caches:
        cache.fill_(torch.nan)
    # The first sequence crosses into its second page as it is decoded.
    prompts = [torch.randint(config.vocab_size, (n,), dtype=torch.int32, device=llama["DEVICE"]) for n in (15, 13)]
    monkeypatch.setitem(llama, "sample", lambda logits, *rest: seen.append(logits) or sample(logits, *rest))
    tokens, _ = llama["generate"](model, prompts, 4, 0, 8)
    for row, prompt in enumerate(prompts):
        expected = reference(config, torch.cat([prompt, tokens[row, :-1]]).cpu())[-4:]
        for step in (0, 1, -1):  # a CUDA graph keeps only its last step's
            assert (seen[step][row].cpu() - expected[step]).norm() < 0.02 * expected[step].norm()
            assert tokens[row, step] == seen[step][row].argmax()


@pytest.mark.parametrize("llama", PLACES[1:], indirect=True)  # so many rows are slow on the emulator
def test_tokens_are_drawn_by_their_probabilities(llama):
    torch.manual_seed(0)
    logits = torch.tensor([0.05, 0.4, 0.1, 0.2], device=llama["DEVICE"]).log().repeat(1000, 1)
    shares = llama["sample"](logits, 0.5, 3).cpu().bincount(minlength=4) / 1000
    assert shares[0] == 0
    torch.testing.assert_close(shares, torch.tensor([0, 16, 1, 4]) / 21, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("words", "message"),
    [("nothing", "neither a folder"), ("tiny --tokens 0", "at least 3"), ("tiny --prompt a", "tokenizer.json")],
)
def test_a_wrong_argument_is_named(llama, words, message, capsys):
    with pytest.raises(SystemExit):
        llama["main"](words.split())
    assert message in capsys.readouterr().err
