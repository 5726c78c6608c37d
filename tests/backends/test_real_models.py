"""Real checkpoints on real text, against transformers in float32."""

from contextlib import closing
from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from inkstream import GPT, GenerateOptions, generate, load
from inkstream.backends.choice import create_backend
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.checkpoints.hub import locate
from tests.support.backends import TOLERANCES, logits_of

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The lighthouse keeper climbed the stairs and"
TEXT_TOKENS = 384
NEW_TOKENS = 16
LOOSER_KL = {(SMOLLM2, 8): 3e-3}


def oracle(name):
    read_checkpoint(name)  # downloads the weights
    folder = locate(name).folder
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@cache
def scored_text(name):
    text = " ".join(topics["execmodel"].split())
    ids = read_checkpoint(name).tokenizer.encode(text)[:TEXT_TOKENS]
    assert len(ids) == TEXT_TOKENS
    return ids, oracle(name)(torch.tensor([ids])).logits[0]


def mean_kl(name, **settings):
    (ids, expected), checkpoint = scored_text(name), read_checkpoint(name)
    backend = create_backend(checkpoint.spec, checkpoint.weights, speculation="off", **settings)
    with closing(backend):
        logits = logits_of(backend, ids)
    ours, theirs = logits.double().log_softmax(-1), expected.double().log_softmax(-1)
    return kl_div(ours, theirs, log_target=True, reduction="batchmean").item()


@pytest.fixture(scope="module")
def gpt2_oracle():
    return oracle(GPT2)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2], ids=["gpt2", "smollm2"])
def test_mean_kl_from_float32(name, any_backend):
    precision = any_backend["precision"]
    limit = LOOSER_KL.get((name, precision), TOLERANCES[precision].mean_kl)
    assert mean_kl(name, **any_backend) <= limit


@pytest.mark.parametrize(
    ("name", "limit"), [(GPT2, 0.03), (SMOLLM2, 0.07)], ids=["gpt2", "smollm2"]
)
def test_mean_kl_at_4_bits(name, limit):
    assert mean_kl(name, device="cpu", precision=4) <= limit


def test_the_engine_gives_transformers_greedy_tokens(gpt2_oracle, any_backend):
    with load(GPT2, **any_backend) as model:
        completion = model.generate(PROMPT, temperature=0, max_new_tokens=NEW_TOKENS)
    new = [token.id for token in completion.tokens]
    ids = model.tokenizer.encode(PROMPT) + new
    logits = gpt2_oracle(torch.tensor([ids[:-1]])).logits[0, -NEW_TOKENS:]
    shortfalls = logits.amax(-1) - logits[range(NEW_TOKENS), new]
    assert shortfalls.max() <= TOLERANCES[any_backend["precision"]].near_tie
    assert PROMPT + completion.text == model.tokenizer.decode(ids)


def test_the_module_gives_transformers_greedy_tokens(gpt2_oracle):
    checkpoint = read_checkpoint(GPT2)
    with torch.device("meta"):
        model = GPT(checkpoint.config)
    model.load_state_dict(checkpoint.weights, assign=True)
    prompt = torch.tensor([checkpoint.tokenizer.encode(PROMPT)])
    expected = gpt2_oracle.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
    for use_cache in (True, False):
        options = GenerateOptions(temperature=0, max_new_tokens=NEW_TOKENS, use_cache=use_cache)
        assert torch.equal(generate(model, prompt, options), expected)
