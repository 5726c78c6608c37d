"""Tiny random embedding models, in the files that sentence-transformers reads."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
import torch
import transformers

from inkstream.backends.interface import Span, Step, pages_for
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.sampling.draw import Draw
from tests.support.models import END_OF_TEXT, VOCABULARY, byte_tokenizer

LIMIT = 300
"""Tokens in a text: more than a CPU's chunk, and than a GPU's segment."""
POOLING = {"bert": "mean", "xlm-roberta": "cls", "qwen3": "lasttoken"}
_SIZES = {
    "vocab_size": VOCABULARY + 1,
    "max_position_embeddings": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 48,
    "intermediate_size": 56,
}
_OWN = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
}


def save_embedder(folder, kind="bert", *, pooling=None, steps=("Pooling", "Normalize")):
    """Save a model whose texts end in a special token, and return its transformers module."""
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _OWN[kind])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config).eval()
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
        model.save_pretrained(folder)
    raw, end = byte_tokenizer(), "<|endoftext|>"
    raw.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {end}" if kind == "qwen3" else f"{end} $A {end}", special_tokens=[(end, END_OF_TEXT)]
    )
    raw.save(str(folder / "tokenizer.json"))
    paths = {"Transformer": "", **{step: f"{at}_{step}" for at, step in enumerate(steps, 1)}}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": end},
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "1_Pooling/config.json": {
            "embedding_dimension": config.hidden_size,
            "pooling_mode": pooling or POOLING[kind],
        },
        "modules.json": [
            {"name": step, "path": path, "type": f"sentence_transformers.models.{step}"}
            for step, path in paths.items()
        ],
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return model.requires_grad_(False)


@cache
def tiny_embedder(kind):
    """The module in transformers, its spec and its weights."""
    with TemporaryDirectory() as folder:
        module = save_embedder(Path(folder), kind)
        read = read_checkpoint(folder)
        return module, read.spec, {name: each.clone() for name, each in read.weights.items()}


def expected_vector(kind, ids):
    """What `pooled_by` should give, from transformers."""
    rows = tiny_embedder(kind)[0](torch.tensor([ids])).last_hidden_state[0]
    return {"mean": rows.mean(0), "cls": rows[0], "lasttoken": rows[-1]}[POOLING[kind]]


def pooled_by(backend, texts):
    """The vectors [texts, C] of one step, in which each list of ids is a span."""
    spans, rows, page = [], [], 0
    for ids in texts:
        spans.append(Span(ids, 0, list(range(page, page := page + pages_for(len(ids))))))
        rows.append(sum(len(span.tokens) for span in spans) - 1)
    drawn = backend.launch(Step(spans, rows, [Draw(1)] * len(texts)))()
    return torch.stack([torch.from_numpy(each.vector) for each in drawn])


def text_ids(count, seed=0):
    """Without RoBERTa's padding id, which transformers gives no position."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, END_OF_TEXT, [count], generator=generator).tolist()
