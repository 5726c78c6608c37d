"""Tiny random models of every kind, and engines around them."""

from dataclasses import replace

import tokenizers
import torch

from inkstream import GPT, GptConfig, LanguageModel
from inkstream.backends.choice import create_backend
from inkstream.engine.engine import Engine
from inkstream.layer_kinds import RotaryScaling
from inkstream.spec import layer_spec_of, spec_of
from inkstream.text.tokenizer import Tokenizer

END_OF_TEXT = 256
VOCABULARY = 257

TINY = GptConfig(vocab_size=VOCABULARY, max_positions=512, layers=2, heads=2, dimension=32)
_LLAMA = replace(
    TINY,
    heads=6,
    kv_heads=2,
    dimension=48,
    mlp_dimension=100,
    positions="rotary",
    norm="rms",
    activation="silu",
    gated_mlp=True,
    qkv_bias=False,
    projection_bias=False,
    mlp_bias=False,
)
VARIANTS = {
    "gpt2": TINY,
    "exact-gelu": replace(TINY, tanh_gelu=False, scale_by_layer=True, heads=1, dimension=80),
    "sinusoidal": replace(
        TINY,
        heads=3,
        dimension=39,
        mlp_dimension=7,
        positions="sinusoidal",
        activation="relu",
        attention_projection=False,
        tied_head=False,
        head_bias=True,
    ),
    "llama": replace(_LLAMA, rotary_scaling=RotaryScaling(8.0, 1.0, 4.0, 64)),
    "qwen3": replace(_LLAMA, qk_norm=True, head_dimension=64, heads=4, tied_head=False),
}


def random_gpt(config=TINY, seed=0):
    """Weights large enough, biases and gains included, that a slip anywhere moves the logits."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = GPT(config).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                spread = parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 0.2
                parameter += torch.randn_like(parameter) * spread
    return model


def uneven_gpt():
    """A module whose layers differ in every way that a spec allows, and that spec."""
    llama = replace(VARIANTS["llama"], head_dimension=8, norm_epsilon=0.1)
    layers = [
        replace(llama, heads=5, kv_heads=1, head_dimension=24, rotary_base=50.0, qk_norm=True),
        replace(TINY, dimension=48, heads=3, activation="relu", attention_projection=False),
        replace(llama, norm="layer", mlp_dimension=20, activation="gelu", qk_norm=True),
        llama,
    ]
    config = replace(llama, layers=len(layers))
    model = random_gpt(config)
    model.blocks = torch.nn.ModuleList(
        random_gpt(own, seed).blocks[0] for seed, own in enumerate(layers)
    )
    specs = list(map(layer_spec_of, layers))
    model.blocks[2].ln2.bias = None  # still a layer norm
    specs[2] = replace(specs[2], mlp_norm=replace(specs[2].mlp_norm, bias=False))
    return model.requires_grad_(False), replace(spec_of(config), layers=tuple(specs))


def module_and_spec(variant):
    """`variant` is one of `VARIANTS`, or "uneven"."""
    if variant == "uneven":
        return uneven_gpt()
    return random_gpt(VARIANTS[variant]).requires_grad_(False), spec_of(VARIANTS[variant])


def with_windows(spec, *windows):
    layers = zip(spec.layers, windows, strict=True)
    layers = (replace(layer, mixer=replace(layer.mixer, window=own)) for layer, own in layers)
    return replace(spec, layers=tuple(layers))


def byte_tokenizer():
    """A byte-level `tokenizers.Tokenizer` with no merges, and GPT-2's end-of-text token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens(["<|endoftext|>"])
    return raw


def tiny_model(config=TINY, *, max_queue=None, chat_template=None, wrap=None, **backend_settings):
    """A `LanguageModel` with random weights. `wrap` may put something around its back end."""
    backend = create_backend(spec_of(config), random_gpt(config).state_dict(), **backend_settings)
    tokenizer = Tokenizer(
        byte_tokenizer(), config.vocab_size, END_OF_TEXT, [END_OF_TEXT], chat_template
    )
    return LanguageModel("tiny", Engine(wrap(backend) if wrap else backend, tokenizer, max_queue))
