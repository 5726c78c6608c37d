"""`inkstream generate`."""

import json
import sys
import time
from typing import Annotated, Any

import typer

from inkstream.errors import InkstreamError
from inkstream.language_model import LanguageModel, load
from inkstream.options import GenerateOptions
from inkstream.settings import DEFAULT_MODEL
from inkstream_cli.flags import MODEL_HELP, DeviceFlag, PrecisionFlag, ThreadsFlag, setting
from inkstream_server.http.wire import to_json

DEFAULTS = GenerateOptions()
WARM_UP_TOKENS = 4


def _option(field: str) -> Any:
    return typer.Option(help=GenerateOptions.model_fields[field].description)


def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: Annotated[str, setting("model", MODEL_HELP)] = DEFAULT_MODEL,
    max_new_tokens: Annotated[int, _option("max_new_tokens")] = DEFAULTS.max_new_tokens,
    temperature: Annotated[float, _option("temperature")] = DEFAULTS.temperature,
    top_k: Annotated[int, _option("top_k")] = DEFAULTS.top_k,
    top_p: Annotated[float, _option("top_p")] = DEFAULTS.top_p,
    min_p: Annotated[float, _option("min_p")] = DEFAULTS.min_p,
    repetition_penalty: Annotated[
        float, _option("repetition_penalty")
    ] = DEFAULTS.repetition_penalty,
    no_repeat_ngram_size: Annotated[
        int, _option("no_repeat_ngram_size")
    ] = DEFAULTS.no_repeat_ngram_size,
    presence_penalty: Annotated[float, _option("presence_penalty")] = DEFAULTS.presence_penalty,
    frequency_penalty: Annotated[float, _option("frequency_penalty")] = DEFAULTS.frequency_penalty,
    logit_bias: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=BIAS", help="Add to a token's logit. May be repeated."),
    ] = None,
    seed: Annotated[int | None, _option("seed")] = None,
    stop: Annotated[list[str] | None, _option("stop")] = None,
    ignore_eos: Annotated[bool, _option("ignore_eos")] = DEFAULTS.ignore_eos,
    logprobs: Annotated[
        int | None,
        typer.Option(help="Print each token as a line of JSON, with this many alternatives."),
    ] = None,
    json_schema: Annotated[
        str | None, typer.Option(metavar="JSON", help="Generate JSON that fits this schema.")
    ] = None,
    regex: Annotated[str | None, _option("regex")] = None,
    use_cache: Annotated[bool, _option("use_cache")] = DEFAULTS.use_cache,
    overflow: Annotated[str, _option("overflow")] = DEFAULTS.overflow,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Print tokens/s with and without the KV cache.")
    ] = False,
    device: DeviceFlag = "auto",
    precision: PrecisionFlag = 16,
    threads: ThreadsFlag = None,
) -> None:
    """Continue a prompt and stream the new text to stdout. No server is needed."""
    fields = {k: v for k, v in context.params.items() if k in GenerateOptions.model_fields}
    fields |= {"stop": stop, "logit_bias": _biases(logit_bias or [])}
    fields["json_schema"] = None if json_schema is None else _schema(json_schema)
    options = GenerateOptions(**fields)
    if benchmark and not (use_cache and logprobs is None and max_new_tokens):
        raise InkstreamError(
            "--benchmark times new tokens both with and without the cache, and prints none. "
            "Leave out --no-use-cache, --logprobs and --max-new-tokens 0"
        )
    with load(model, device=device, precision=precision, threads=threads, max_batch=1) as loaded:
        if benchmark:
            _benchmark(loaded, prompt, options)
            return
        for token in loaded.stream(prompt, options):
            sys.stdout.write(token.text if logprobs is None else f"{to_json(token)}\n")
            sys.stdout.flush()
    if logprobs is None:
        sys.stdout.write("\n")


def _benchmark(model: LanguageModel, prompt: str, options: GenerateOptions) -> None:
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


def _biases(pairs: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)}
    except ValueError:
        raise typer.BadParameter("write it as 50256=-100", param_hint="--logit-bias") from None


def _schema(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InkstreamError(f"--json-schema is not valid JSON: {error}") from None
