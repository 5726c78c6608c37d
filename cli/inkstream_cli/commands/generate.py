"""`inkstream generate`."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import inkstream
from inkstream.errors import InkstreamError
from inkstream.options import UNLIMITED, GenerateOptions
from inkstream.settings import DEFAULT_CHAT_MODEL, DEFAULT_MODEL
from inkstream_cli.flags import MODEL_HELP, Flags, Given, SoloLoadFlags, check_options
from inkstream_cli.replies import print_chunks
from inkstream_cli.terminal import remark, write

if TYPE_CHECKING:
    from inkstream import LanguageModel

DEFAULT_TOKENS = 256
WARM_UP_TOKENS = 4

_MODEL_HELP = f"{MODEL_HELP}  [default: {DEFAULT_MODEL}; with --chat, {DEFAULT_CHAT_MODEL}]"
_SHOWN_DEFAULTS = {"max_new_tokens": f"up to {DEFAULT_TOKENS}; with --chat, the whole turn"}


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read stdin.")],
    model: Annotated[str | None, typer.Option(envvar="INKSTREAM_MODEL", help=_MODEL_HELP)] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt, through the chat template.")
    ] = False,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --chat, a JSON list of tools.")
    ] = None,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Print tokens/s with and without the KV cache.")
    ] = False,
    *,
    fields: Annotated[Given, Flags(GenerateOptions, shown_defaults=_SHOWN_DEFAULTS)],
    loading: SoloLoadFlags,
) -> None:
    options = check_options(fields)
    if not chat and (tools or "chat_template" in loading):
        raise InkstreamError("--tools and --chat-template are for a chat. Add --chat")
    prints = chat or options.logprobs is not None
    if benchmark and (prints or not options.use_cache or not options.max_new_tokens):
        raise InkstreamError(
            "--benchmark times new tokens both with and without the cache, and prints none. "
            "Leave out --chat, --no-use-cache, --logprobs and --max-new-tokens 0"
        )
    offered = _read_tools(tools) if tools else None
    prompt = _read_stdin() if prompt == "-" else prompt
    model = model or (DEFAULT_CHAT_MODEL if chat else DEFAULT_MODEL)
    with inkstream.load(model, max_batch=1, **loading) as loaded:
        if benchmark:
            _benchmark(loaded, prompt, GenerateOptions(**fields))
        elif chat:
            chunks = loaded.stream_chat(prompt, offered, **fields)
            print_chunks(chunks, as_tokens=options.logprobs is not None)
        else:
            _continue(loaded, prompt, options)


def _read_stdin() -> str:
    """Without the line end that `echo` and editors add, which would change the continuation."""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeError as error:
        raise InkstreamError(f"stdin is not UTF-8 text: {error}") from None


def _read_tools(file: Path) -> list[Any]:
    try:
        tools = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InkstreamError(f"cannot read {file} as JSON: {error}") from None
    if not isinstance(tools, list):
        raise InkstreamError(f"{file} must hold a JSON list of tools")
    return tools


def _continue(model: "LanguageModel", prompt: str, options: GenerateOptions) -> None:
    ids = model.encode(prompt, options)
    if options.max_new_tokens == UNLIMITED:
        # Sliding the window is slow, so the default does little of it.
        room = min(DEFAULT_TOKENS, model.context - len(ids))
        limit = max(room, GenerateOptions().max_new_tokens, options.min_new_tokens)
        options = options.model_copy(update={"max_new_tokens": limit})
    silent, ended = True, False
    for token in model.stream(ids, options):
        write(token.text if options.logprobs is None else f"{json.dumps(asdict(token))}\n")
        silent, ended = silent and not token.text.strip(), token.id in model.tokenizer.end_tokens
    if options.logprobs is None:
        write("\n")
    if silent and ended and model.tokenizer.chat_template:
        remark(
            "The model ended at once: it is a chat model, and took the prompt for a finished "
            "message. Add --chat to have it answer."
        )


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
