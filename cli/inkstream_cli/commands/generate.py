"""`inkstream generate`."""

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import inkstream
from inkstream.errors import InkstreamError
from inkstream.options import GenerateOptions
from inkstream.settings import DEFAULT_MODEL
from inkstream_cli.flags import Flags, Given, ModelFlag, SoloLoadFlags
from inkstream_cli.terminal import write

if TYPE_CHECKING:
    from inkstream import LanguageModel

WARM_UP_TOKENS = 4


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: ModelFlag = DEFAULT_MODEL,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Print tokens/s with and without the KV cache.")
    ] = False,
    *,
    fields: Annotated[Given, Flags(GenerateOptions)],
    loading: SoloLoadFlags,
) -> None:
    options = GenerateOptions(**fields)
    if benchmark and not (
        options.use_cache and options.logprobs is None and options.max_new_tokens
    ):
        raise InkstreamError(
            "--benchmark times new tokens both with and without the cache, and prints none. "
            "Leave out --no-use-cache, --logprobs and --max-new-tokens 0"
        )
    with inkstream.load(model, max_batch=1, **loading) as loaded:
        if benchmark:
            _benchmark(loaded, prompt, options)
            return
        for token in loaded.stream(prompt, options):
            write(token.text if options.logprobs is None else f"{json.dumps(asdict(token))}\n")
    if options.logprobs is None:
        write("\n")


def _benchmark(model: "LanguageModel", prompt: str, options: GenerateOptions) -> None:
    """Both runs have one seed, and go to the engine directly so that no prefix is reused."""
    ids = model.encode(prompt, options)
    brief = {"max_new_tokens": min(WARM_UP_TOKENS, options.max_new_tokens)}
    seed = model.engine.submit(ids, options.model_copy(update=brief)).result().seed
    rates, answers = [], []
    print(f"{'':13}  {'tokens':>7}  {'seconds':>8}  {'tokens/s':>9}")
    for label, use_cache in [("with cache", True), ("without cache", False)]:
        timed = options.model_copy(update={"seed": seed, "use_cache": use_cache})
        began = time.perf_counter()
        tokens = model.engine.submit(ids, timed).result().tokens
        seconds = time.perf_counter() - began
        rates.append(len(tokens) / seconds)
        answers.append(tokens)
        print(f"{label:13}  {len(tokens):7}  {seconds:8.3f}  {rates[-1]:9.1f}", flush=True)
    agreement = "the same" if answers[0] == answers[1] else "different"
    print(f"With the cache it is {rates[0] / rates[1]:.1f}x as fast, and gives {agreement} tokens.")
