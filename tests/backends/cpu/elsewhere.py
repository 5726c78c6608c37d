"""Runs the kernels' tests as another processor, and compares its seeded answers with this one's.

`record` saves models and this processor's answers in a folder. The other processor then runs
`python -m tests.backends.cpu.elsewhere FOLDER [PYTEST ARGUMENTS]`.
"""

import json
import sys
from pathlib import Path

import pytest

from inkstream import load
from inkstream.backends.choice import PRECISIONS
from inkstream.backends.cpu.simd.instruction_sets.choice import HOST

SUITES = [
    "tests/backends/test_decoder.py",
    "tests/backends/test_draws.py",
    "tests/backends/cpu/test_attention.py",
    "tests/backends/cpu/test_products.py",
]
PROMPT = "The same seed gives the same answer. " * 8  # as bytes, more than a segment of attention
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": 5, "top_p": 0.95, "min_p": 0.001}


def save_models(folder):
    """Between them, they use everything that is computed at load: tables, rates and an adapter."""
    import peft  # here, so that an emulated processor need not import these
    import torch

    from inkstream.checkpoints.native import write_checkpoint
    from tests.support.checkpoints import save_random
    from tests.support.families import FAMILIES, YARN
    from tests.support.models import VARIANTS, byte_tokenizer, random_gpt

    long = {"max_position_embeddings": 512}
    save_random(folder / "gpt2", n_positions=512)
    save_random(folder / "qwen2", "qwen2", rope_parameters=YARN, **long)
    for kind in ("gemma4_text", "qwen3_5_text"):
        save_random(folder / kind, kind, **FAMILIES[kind], **long)

    llama3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 128}
    base = save_random(folder / "llama", "llama", head_dim=64, rope_parameters=llama3, **long)
    base.name_or_path = base.config.name_or_path = str(folder / "llama")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=24, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(base, lora).save_pretrained(folder / "adapter")

    config = VARIANTS["sinusoidal"]
    write_checkpoint(folder / "sinusoidal", random_gpt(config), byte_tokenizer())


def answers(folder, threads):
    """By model and precision, each drawn token with the exact log-probabilities beside it."""
    found, settings = {}, {"device": "cpu", "threads": threads, "weight_cache_mb": 0}
    for path in sorted(each for each in folder.iterdir() if each.is_dir()):
        for precision in sorted({*PRECISIONS["cpu"]} - {32}):
            with load(path, precision=precision, **settings) as model:
                tokens = model.generate(PROMPT, seed=7, **OPTIONS).tokens
            found[f"{path.name} at {precision} bits"] = repr(tokens)
    return found


def record(folder):
    save_models(folder)
    (folder / "answers.json").write_text(json.dumps(answers(folder, threads=1)))


def main(folder, *pytest_arguments):
    expected = json.loads(Path(folder, "answers.json").read_text())
    found = answers(Path(folder), threads=2)
    different = [name for name in expected if found[name] != expected[name]]
    print(f"{HOST.name}: {len(expected) - len(different)} of {len(expected)} answers are the same")
    print(*(f"different: {name}" for name in different), sep="\n", flush=True)
    plain = ["-q", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    failed = pytest.main([*plain, "-k", "cpu", *pytest_arguments])
    return bool(different or failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
