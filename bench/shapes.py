"""Saves models with the shapes of published ones and random weights, which time the same.

python bench/shapes.py PEERS_FOLDER [--model qwen3-0.6b]...
"""

from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models

from inkstream.settings import DEFAULT_MODEL

END_OF_TEXT = 50_256


def _sizes(
    vocabulary: int, layers: int, width: int, mlp_width: int, heads: int, key_heads: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
        "bos_token_id": END_OF_TEXT,
        "eos_token_id": END_OF_TEXT,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {"model_type": "qwen3", **_sizes(151_936, 28, 1024, 3072, 16, 8)},
    "gemma-3-270m": {
        "model_type": "gemma3_text",
        **_sizes(262_144, 18, 640, 2048, 4, 1),
        "sliding_window": 512,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        **_sizes(65_536, 16, 1024, 6656, 16, 8),
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        **_sizes(248_320, 24, 1024, 3584, 8, 2),
        "linear_num_value_heads": 16,
    },
}
"""What is not given here, such as the size of a head, is transformers' default for the family."""


def padded_tokenizer(size: int) -> Tokenizer:
    """GPT-2's tokenizer, with made-up words added until it has `size` tokens."""
    files = (hf_hub_download(DEFAULT_MODEL, name) for name in ("vocab.json", "merges.txt"))
    vocabulary, merges = models.BPE.read_file(*files)
    vocabulary |= {f"word{token}": token for token in range(len(vocabulary), size)}
    tokenizer: Tokenizer = Tokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.model = models.BPE(vocabulary, merges)
    return tokenizer


@torch.no_grad()
def save_shape(settings: dict[str, Any], folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -1)  # faster decays would end in denormals

    # A piece of a character is not to be drawn, since what follows would not complete it.
    tokenizer = padded_tokenizer(config.vocab_size)
    texts = tokenizer.decode_batch([[token] for token in range(config.vocab_size)])
    pieces = [token for token, text in enumerate(texts) if "\N{REPLACEMENT CHARACTER}" in text]
    model.get_input_embeddings().weight[pieces] /= 10

    model.bfloat16().save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=tokenizer.id_to_token(END_OF_TEXT)
    ).save_pretrained(folder)
    print(f"{folder}: {model.num_parameters():,} parameters")


def main(peers: Path, model: list[str] | None = None) -> None:
    for name in model or SHAPES:
        save_shape(SHAPES[name], peers / name)


if __name__ == "__main__":
    typer.run(main)
