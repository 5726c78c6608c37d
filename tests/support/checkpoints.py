"""Tiny random checkpoints, as transformers writes them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import END_OF_TEXT, VOCABULARY, byte_tokenizer

REMOVED = object()

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT}
_GPT2 = {"n_positions": 96, "n_layer": 3, "n_head": 4, "n_embd": 32}
_LLAMA = {
    "max_position_embeddings": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 56,
    "pad_token_id": None,
}


def save_random(folder, kind="gpt2", *, dtype=torch.float32, max_shard_size="1GB", **settings):
    """Save a model with the byte tokenizer, and return it in float32 as the oracle."""
    sizes = _GPT2 if kind == "gpt2" else _LLAMA
    config = transformers.AutoConfig.for_model(kind, **_COMMON | sizes | settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * 0.15
            if kind.startswith("gemma4") and "q_norm" in name:
                parameter *= len(parameter) ** -0.5  # Gemma 4 learns its attention's scale here
            parameter.data = parameter.data.to(dtype)  # not `model.to`, which rounds buffers too
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-5, 0)  # or else a delta rule forgets within a few tokens
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
        model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model.float().requires_grad_(False)


def edit_json(path, **changes):
    """Set keys of a JSON file, or take out those given as `REMOVED`."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in settings.items() if v is not REMOVED}))


def edit_weights(folder, change):
    """Replace the stored tensors with `change(tensors)`."""
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)
