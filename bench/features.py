"""What each option costs, and how speed changes with clients and context, through the library.

python bench/features.py [MODEL] [--text FILE] [--part options|clients|context]...
"""

import time
from pathlib import Path
from typing import Any

import typer

from inkstream import GenerateOptions, LanguageModel, load
from inkstream.settings import DEFAULT_MODEL
from inkstream_cli.benchmarking.workloads import SAMPLING, Workload, read_corpus

PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}
OPTIONS: dict[str, dict[str, Any]] = {
    "top-k 40": {},
    "no filter": {"top_k": 0, "temperature": 1},
    "top-p 0.95 alone": {"top_k": 0, "temperature": 1, "top_p": 0.95},
    "all penalties": {
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.2,
        "no_repeat_ngram_size": 3,
    },
    "logprobs 20": {"logprobs": 20},
    "32 stop strings": {"stop": [f" the {number}th never" for number in range(32)]},
    "json_schema": {"json_schema": PEOPLE},
}
CONTEXTS = (256, 1000, 4000, 8000)


def rate(model: LanguageModel, text: list[int], clients: int, new: int, **fields: Any) -> float:
    options = GenerateOptions.model_validate({**SAMPLING, "max_new_tokens": new, **fields})
    prompts = Workload(clients, clients, 8, new).prompts(text)
    began = time.perf_counter()
    futures = [model.engine.submit(prompt, options) for prompt in prompts]
    tokens = sum(len(future.result().tokens) for future in futures)
    return tokens / (time.perf_counter() - began)


def time_options(model: LanguageModel, text: list[int]) -> None:
    rate(model, text, 1, 1, json_schema=PEOPLE)  # indexes the vocabulary
    for name, fields in OPTIONS.items():
        print(f"{name}: {rate(model, text, 32, 48, **fields):,.0f} tokens/s for 32 clients")


def time_clients(model: LanguageModel, text: list[int]) -> None:
    for clients in (1, 4, 16, 64, 256):
        print(f"{clients} clients: {rate(model, text, clients, 32):,.0f} tokens/s")


def time_context(model: LanguageModel, text: list[int]) -> None:
    for length in (length for length in CONTEXTS if length < model.context):
        (prompt,), began = Workload(1, 1, length, 0).prompts(text), time.perf_counter()
        tokens = model.stream(prompt, max_new_tokens=24, ignore_eos=True, presence_penalty=0.1)
        first, *_, last = (time.perf_counter() for _ in tokens)
        speeds = f"{length / (first - began):,.0f} tokens/s, and then {23 / (last - first):,.0f}"
        print(f"a prompt of {length} tokens: {speeds}")


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    text: Path | None = None,
    part: list[str] | None = None,
) -> None:
    parts = {"options": time_options, "clients": time_clients, "context": time_context}
    with load(model, device="cpu") as loaded:
        tokens = loaded.tokenizer.encode(read_corpus(text))
        for name in part or parts:
            parts[name](loaded, tokens)


if __name__ == "__main__":
    typer.run(main)
