"""`generate`: the plain token-by-token loop over a live `GPT`, for use around training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from inkstream.cache import KvCache
from inkstream.errors import LogitsError, RequestError
from inkstream.gpt import GPT
from inkstream.lengths import Lengths
from inkstream.options import GenerateOptions
from inkstream.sampling.draw import NO_TOKEN
from inkstream.sampling.reference import draw_token
from inkstream.sampling.rules import Sampler, SamplingRules

NEED_A_TOKENIZER = ("stop", "stop_token_ids", "logprobs", "json_schema", "regex")


def generate(
    model: GPT,
    ids: Tensor,
    options: GenerateOptions | None = None,
    on_token: Callable[[Tensor], object] | None = None,
) -> Tensor:
    """Continue each row of `ids` [B, T], and return the prompt with the new ids after it.

    `on_token` gets each new [B, 1] tensor. If it returns False, that token is the last.
    Without a seed in `options`, one is taken from torch's generator.
    """
    options = options or GenerateOptions()
    context, vocabulary = model.config.max_positions, model.config.vocab_size
    _check(ids, options)
    new_tokens = Lengths(context, context).new_tokens(ids.shape[1], options)
    seed = int(torch.randint(2**53, ())) if options.seed is None else options.seed
    rules = SamplingRules(options, vocabulary)
    rows = [Sampler(rules, prompt, seed, choice) for choice, prompt in enumerate(ids.tolist())]
    longest = min(context, ids.shape[1] + new_tokens)
    cache = KvCache(longest) if options.use_cache else None
    window, pieces = ids[:, -context:], [ids]

    with evaluating(model):
        for generated in range(new_tokens):
            if cache and cache.length == context:
                cache.clear()  # the window has moved, and with it every token's position
            logits = model(window[:, cache.length if cache else 0 :], cache, last_only=True)
            tokens = [
                _next_token(row[0], sampler, generated)
                for row, sampler in zip(logits, rows, strict=True)
            ]
            column = ids.new_tensor(tokens)[:, None]  # [B, 1]
            pieces.append(column)
            window = torch.cat([window, column], dim=1)[:, -context:]
            if on_token and on_token(column) is False:
                break
    return torch.cat(pieces, dim=1)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off, and give each module its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _check(ids: Tensor, options: GenerateOptions) -> None:
    if ids.dim() != 2 or ids.numel() == 0:
        raise RequestError(
            f"generate needs a prompt of shape [B, T] with tokens in it, got {list(ids.shape)}",
            "prompt",
        )
    for name in NEED_A_TOKENIZER:
        if getattr(options, name) is not None:
            raise RequestError(f"{name} needs a model with a tokenizer: use inkstream.load", name)


def _next_token(logits: Tensor, sampler: Sampler, generated: int) -> int:
    token = draw_token(logits, sampler.draw(generated)).token
    if token == NO_TOKEN:
        raise LogitsError
    sampler.accept(token)
    return token
